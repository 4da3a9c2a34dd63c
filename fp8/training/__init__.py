"""Fine-tuning in the numerics that are served."""
