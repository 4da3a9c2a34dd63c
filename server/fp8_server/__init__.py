"""An LLM inference server for FP8 checkpoints."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fp8_server.llm import LLM
    from fp8_server.sender import WeightSender

__all__ = ["LLM", "WeightSender"]


def __getattr__(name: str) -> Any:
    # Imported on demand, so that the HTTP process and `--help` never wait for torch.
    if name == "LLM":
        from fp8_server.llm import LLM

        return LLM
    if name == "WeightSender":
        from fp8_server.sender import WeightSender

        return WeightSender
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
