"""vLLM's flags for speculative decoding, as ours."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

CONFIG = "speculative-config"
# Flags that set one key of it.
KEYS = {
    "spec-method": "method",
    "spec-model": "model",
    "spec-tokens": "num_speculative_tokens",
    "speculative-model": "model",
    "num-speculative-tokens": "num_speculative_tokens",
}
_WITH_A_MODEL = ("draft_model", "eagle3", "dflash")  # Which of them it is, its config.json tells.
_LOOKUP = ("ngram", "[ngram]", "ngram_gpu")
# They tune vLLM's drafting, and change no reply.
_IGNORED = (
    "prompt_lookup_min",
    "prompt_lookup_max",
    "draft_tensor_parallel_size",
    "draft_sample_method",
    "disable_by_batch_size",
    "num_speculative_tokens_per_batch_size",
    "enable_adaptive_verification",
    "max_model_len",
    "enforce_eager",
)


def read(flag: str, value: str) -> dict[str, Any]:
    """The keys that one flag sets."""
    name, _, key = flag.removeprefix("--").partition(".")
    if key := KEYS.get(name, key):
        return {key.replace("-", "_"): value}
    try:
        config = json.loads(value)
    except (ValueError, RecursionError):
        config = None
    if not isinstance(config, dict):
        raise ValueError(f'--{CONFIG} takes a JSON object, such as {{"method": "ngram", "num_speculative_tokens": 3}}.')
    return config


def as_our_flags(config: Mapping[str, Any], notes: list[str]) -> Iterator[str]:
    keys = {key: value for key, value in config.items() if value is not None}
    method, model = str(keys.pop("method", "")), str(keys.pop("model", ""))
    if "num_speculative_tokens" not in keys:
        raise ValueError(f"--{CONFIG} needs num_speculative_tokens.")
    yield f"--speculate={keys.pop('num_speculative_tokens')}"
    if (method or model) in _LOOKUP:
        yield "--drafter=ngram"
    elif method.endswith("mtp"):  # vLLM once had a name for each family's.
        yield "--drafter=mtp"
        if model:
            notes.append(f"--{CONFIG}: model has no effect. The MTP head is the served checkpoint's own.")
    elif method and method not in _WITH_A_MODEL:
        raise ValueError(
            f"--{CONFIG}: the method {method!r} is not supported. Use ngram, mtp, {', '.join(_WITH_A_MODEL)}."
        )
    elif model:
        yield f"--drafter={model}"
    elif method:
        raise ValueError(f"--{CONFIG}: the method {method} needs a model.")
    for key in keys:
        if key not in _IGNORED:
            raise ValueError(f"--{CONFIG}: {key!r} is not supported. Leave it out.")
        notes.append(f"--{CONFIG}: {key} has no effect.")
