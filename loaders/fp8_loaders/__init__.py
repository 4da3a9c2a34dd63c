"""Checkpoint files: the hub, safetensors, FP8 dialects and the load plan."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fp8_loaders.pretrained import from_pretrained

__all__ = ["from_pretrained"]


def __getattr__(name: str) -> Any:
    # Imported on demand, so that the server never waits for transformers.
    if name == "from_pretrained":
        from fp8_loaders.pretrained import from_pretrained

        return from_pretrained
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
