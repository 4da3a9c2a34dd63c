"""vLLM's flags that have no namesake among ours, and its spellings of values. `flags.py` has the other names."""

import re
from collections.abc import Sequence
from typing import NamedTuple

_UPDATES = "pass --enable-weight-updates, which turns on sleep and all changes of weights"
_NO_TLS = "there is no TLS. Put a proxy in front of the server"
_NO_PLUGINS = "no plug-ins are loaded. Leave the flag out"
_NO_PROMPT_LOG = "prompts are never logged"
_TEXT_ONLY = "models are served for their text only"
_IN_CONFIG = "the model's settings come from the checkpoint. Change config.json in a copy of its folder"
_IN_CHECKPOINT = "the tokenizer comes from the checkpoint. Put tokenizer.json in its folder"
_ANY_CORS = "only the origins can be limited, with --cors-allow-origin"


class Limited(NamedTuple):
    harmless: tuple[str, ...]  # The values that ask for what happens anyway.
    cure: str


# They take no value, and ask for what happens anyway.
ACCEPTED_SWITCHES = {
    "enable-auto-tool-choice": "tools always work",
    "enable-chunked-prefill": "long prompts are always prefilled in chunks",
    "enable-prompt-tokens-details": "usage always counts cached tokens",
    "enable-request-id-headers": "every reply has an x-request-id header",
    "language-model-only": _TEXT_ONLY,
    "async-scheduling": "the next step is always prepared while one runs",
    "disable-log-requests": _NO_PROMPT_LOG,
    "no-enable-log-requests": _NO_PROMPT_LOG,
    "disable-log-stats": "statistics go to /metrics only",
    "disable-custom-all-reduce": "ranks use torch.distributed",
    "no-enforce-eager": "CUDA graphs are on unless --enforce-eager is given",
    "no-trust-remote-code": "no code from a checkpoint is ever run",
}
# They tune a part of vLLM that is not here, and change no reply.
IGNORED = {
    "max-cpu-loras": "every loaded adapter stays in the host's memory",
    "block-size": "the KV cache's pages have a fixed size",
    "swap-space": "a preempted request is recomputed",
    "compilation-config": "nothing is compiled with torch.compile",
    "limit-mm-per-prompt": _TEXT_ONLY,
    "uvicorn-log-level": "LOG_LEVEL sets the log's level",
}
LIMITED = {
    "pipeline-parallel-size": Limited(("1",), "Split the model with --tensor-parallel-size"),
    "data-parallel-size": Limited(("1",), "Start a server for each GPU, or run replicas under Ray Serve"),
    "distributed-executor-backend": Limited(("mp", "uni"), "Start the server with torchrun to span machines"),
    "cpu-offload-gb": Limited(("0",), "Use --quantization fp8 or --tensor-parallel-size to make the model fit"),
    "load-format": Limited(("auto", "safetensors"), "Convert the weights to safetensors"),
    "tokenizer-mode": Limited(("auto", "hf"), "Use a checkpoint that has a tokenizer.json, and leave the flag out"),
    "config-format": Limited(("auto", "hf"), "Use a checkpoint that has a config.json, and leave the flag out"),
    "runner": Limited(("auto", "generate"), "Only generation is served"),
    "task": Limited(("auto", "generate"), "Only generation is served"),
}
REFUSED = {
    "enable-sleep-mode": _UPDATES,
    "weight-transfer-config": _UPDATES,
    "enable-expert-parallel": "experts are split by --tensor-parallel-size alone. Leave the flag out",
    "no-enable-chunked-prefill": "prefill is always chunked. Raise --max-num-batched-tokens for larger chunks",
    "enable-log-requests": f"{_NO_PROMPT_LOG}. The access log has a line for each request",
    "kv-transfer-config": "the KV cache stays in this server. Leave the flag out",
    "num-gpu-blocks-override": "the cache is sized in tokens. Use --max-batch-total-tokens",
    "hf-overrides": _IN_CONFIG,
    "hf-token": "process lists show flags. Set HF_TOKEN or HF_TOKEN_FILE",
    "tokenizer": _IN_CHECKPOINT,
    "tokenizer-revision": _IN_CHECKPOINT,
    "tool-parser-plugin": _NO_PLUGINS,
    "middleware": _NO_PLUGINS,
    "ssl-keyfile": _NO_TLS,
    "ssl-certfile": _NO_TLS,
    "ssl-ca-certs": _NO_TLS,
    "allowed-origins": "give each origin to --cors-allow-origin",
    "allowed-methods": _ANY_CORS,
    "allowed-headers": _ANY_CORS,
    "uds": "the server listens on TCP only. Use --host and --port",
    "root-path": "routes have no prefix. Have the proxy take it off",
    "config": "flags are not read from a file. Give them on the command line or as variables",
}
SHORT_NAMES = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-q": "--quantization",
}

_STORED_FORMATS = ("modelopt", "fbgemm_fp8", "quark", "torchao")  # All are found without being told.
_VALUES = {
    "--dtype": {"half": "float16", "float": "float32"},
    "--kv-cache-dtype": {"fp8": "fp8_e4m3fn", "fp8_e4m3": "fp8_e4m3fn"},
    "--quantization": dict.fromkeys(_STORED_FORMATS, "compressed-tensors"),
}
_MULTIPLES = {"k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20}


def is_foreign(name: str) -> bool:
    return any(name in table for table in (ACCEPTED_SWITCHES, IGNORED, LIMITED, REFUSED))


def review(name: str, values: Sequence[str]) -> str:
    """Refuse what cannot be honoured, or return a note for the log."""
    if name in REFUSED:
        raise ValueError(f"--{name} is not supported: {REFUSED[name]}.")
    if name in LIMITED:
        harmless, cure = LIMITED[name]
        if len(values) != 1 or values[0] not in harmless:
            raise ValueError(f"--{name} is supported only as {' or '.join(harmless)}. {cure}.")
        return f"--{name} has no effect: {values[0]} is what happens anyway."
    if name in ACCEPTED_SWITCHES and values not in ([], ["true"]):
        raise ValueError(f"--{name} cannot be turned off: {ACCEPTED_SWITCHES[name]}.")
    return f"--{name} has no effect: {(ACCEPTED_SWITCHES | IGNORED)[name]}."


def in_our_words(flag: str, value: str) -> str | None:
    """None means the default."""
    if flag == "--max-model-len" and value in ("auto", "-1"):
        return None
    if flag in ("--max-model-len", "--max-num-batched-tokens") and (
        size := re.fullmatch(r"(\d+\.?\d*)([kKmM])", value)
    ):
        return str(round(float(size[1]) * _MULTIPLES[size[2]]))
    return _VALUES.get(flag, {}).get(value, value)
