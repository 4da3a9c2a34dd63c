"""An LLM inference server for FP8 checkpoints."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fp8_server.llm import LLM

__all__ = ["LLM"]


def __getattr__(name: str) -> Any:
    # Imported on demand, so that the HTTP process and `--help` never wait for torch.
    if name == "LLM":
        from fp8_server.llm import LLM

        return LLM
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
