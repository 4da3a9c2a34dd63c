"""Fine-tuning in the numerics that are served. docs/training.md describes it."""

from fp8.training.adamw import AdamW
from fp8.training.conversion import convert, served_weights
from fp8.training.flash import attention
from fp8.training.transformers_attention import register_attention

__all__ = ["AdamW", "attention", "convert", "register_attention", "served_weights"]
