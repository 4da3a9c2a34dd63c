"""How an engine is set up. Importing this needs no torch."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Rendezvous:
    """One rank's place among those that share a model, and how it finds the others."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    address: str  # As torch.distributed takes it.


@dataclass(frozen=True, slots=True)
class EngineOptions:
    model_id: str
    revision: str | None = None
    hub_cache: str | None = None
    device: str = "auto"
    dtype: str = "auto"
    quantize: str | None = None
    backend: str = "auto"
    weight_only: bool = False
    kv_cache_dtype: str = "auto"
    max_total_tokens: int | None = None  # Prompt plus output; None is the smaller of the model's context and the cache.
    max_batch_prefill_tokens: int = 8192  # Prompt tokens per step; longer prompts are chunked.
    max_batch_total_tokens: int | None = None  # The KV cache's size; None sizes it from free memory.
    max_batch_size: int = 256
    cuda_memory_fraction: float = 1.0
    prefix_caching: bool = True
    rendezvous: Rendezvous | None = None


@dataclass(frozen=True, slots=True)
class EngineInfo:
    """What a started engine found out."""

    folder: str  # Holds the tokenizer, chat template and generation config.
    model_sha: str | None
    pipeline_tag: str | None
    device_name: str
    vocab_size: int
    eos_token_ids: tuple[int, ...]
    max_total_tokens: int
    max_batch_total_tokens: int
    summary: dict[str, Any]  # What was loaded and how it runs, as JSON data.
