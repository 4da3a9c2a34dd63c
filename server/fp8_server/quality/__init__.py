"""Making FP8 checkpoints, and measuring what FP8 costs a model."""
