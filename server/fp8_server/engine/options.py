"""How an engine is set up. Importing this needs no torch."""

from dataclasses import Field, dataclass
from typing import Annotated, Any, NamedTuple, get_args, get_origin

from fp8_server.engine.orders import LoadAdapter


class Flag(NamedTuple):
    """Annotates a field, which gives the flag its type and default. A switch inverts its field's default."""

    panel: str  # Of `--help`.
    meaning: str
    metavar: str = "N"
    name: str | None = None  # By default, the field's.
    prefix: str = ""  # Of its variable, which is its name in upper case. TGI's flags have none.
    least: int | None = None
    choices: tuple[str, ...] = ()


def flag_name(field: Field[Any]) -> str:
    """Without its dashes."""
    named = get_args(field.type)[1].name if get_origin(field.type) is Annotated else None
    return named or field.name.replace("_", "-")


OURS = "FP8_SERVER_"
DEFAULT_ADAPTER_SLOTS = 8
_DTYPES = ("auto", "bfloat16", "float16", "float32")
_KV_DTYPES = ("auto", "fp8_e4m3fn", "model")
_BACKENDS = ("auto", "fbgemm", "scaled-mm", "triton", "reference")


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
    model_id: Annotated[str, Flag("Model", "A hub id or a folder.", "ID")]
    revision: Annotated[str | None, Flag("Model", "A branch, tag or commit on the hub.", "REF")] = None
    hub_cache: Annotated[str | None, Flag("Model", "Where downloads go.", "DIR", "huggingface-hub-cache")] = None
    device: Annotated[str, Flag("Model", "cpu, cuda or cuda:N.", "NAME", prefix=OURS)] = "auto"
    dtype: Annotated[str, Flag("Model", "The type of all that is not FP8.", "TYPE", choices=_DTYPES)] = "auto"
    quantize: Annotated[str | None, Flag("Model", "Quantize a 16-bit checkpoint while loading.", "fp8")] = None
    backend: Annotated[str, Flag("Model", "Force a kind of kernel.", "NAME", prefix=OURS, choices=_BACKENDS)] = "auto"
    weight_only: Annotated[bool, Flag("Model", "Leave activations unquantized.", prefix=OURS)] = False
    kv_cache_dtype: Annotated[str, Flag("Model", "Auto is FP8 given KV scales.", "TYPE", choices=_KV_DTYPES)] = "auto"
    max_total_tokens: Annotated[int | None, Flag("Limits", "The most tokens of prompt plus output.", least=2)] = None
    max_batch_prefill_tokens: Annotated[int, Flag("Limits", "The tokens of a prefill chunk.", least=1)] = 8192
    max_batch_total_tokens: Annotated[int | None, Flag("Limits", "The KV cache's size, in tokens.", least=1)] = None
    max_batch_size: Annotated[int, Flag("Limits", "Sequences per step.", least=1)] = 256
    cuda_memory_fraction: Annotated[float, Flag("Limits", "The share of the GPU's memory to use.", "SHARE")] = 1.0
    prefix_caching: Annotated[bool, Flag("Limits", "Reuse no prompt.", name="no-prefix-caching", prefix=OURS)] = True
    enforce_eager: Annotated[bool, Flag("Model", "Record no CUDA graphs.", prefix=OURS)] = False
    fp8_attention: Annotated[
        bool, Flag("Model", "Attend to far keys in 16 bits too.", name="no-fp8-attention", prefix=OURS)
    ] = True
    batch_invariant: Annotated[bool, Flag("Model", "Give the same bits under any load.", prefix=OURS)] = False
    speculate: Annotated[int, Flag("Speculation", "The most tokens to draft in a step.", least=0)] = 0
    drafter: Annotated[str | None, Flag("Speculation", "ngram, mtp, or a hub id or folder.", "NAME", prefix=OURS)] = (
        None
    )
    fixed_drafts: Annotated[bool, Flag("Speculation", "Always draft that many, for measuring.", prefix=OURS)] = False
    max_loras: Annotated[int | None, Flag("Weights", "Adapters in one step.", prefix=OURS, least=1)] = None
    max_lora_rank: Annotated[int | None, Flag("Weights", "The largest rank of an adapter.", prefix=OURS, least=1)] = (
        None
    )
    weight_updates: Annotated[
        bool, Flag("Weights", "Add the routes that change weights.", name="enable-weight-updates", prefix=OURS)
    ] = False
    adapters: tuple[LoadAdapter, ...] = ()
    rendezvous: Rendezvous | None = None

    @property
    def adapter_slots(self) -> int:
        return self.max_loras or min(len(self.adapters), DEFAULT_ADAPTER_SLOTS)

    @property
    def is_live(self) -> bool:
        """Whether its engine takes orders."""
        return self.weight_updates or self.adapter_slots > 0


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
    page_tokens: int = 1  # The KV cache is given out in pages of this many tokens.
    ranks: int = 1
    adapter_slots: int = 0
    adapters: tuple[tuple[str, str], ...] = ()  # The names and sources of those that it began with.
    takes_updates: bool = False
    context_flag: str | None = None  # Raising it lengthens the context. None where that is the model's own.
