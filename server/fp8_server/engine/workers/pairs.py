"""What --fp8-attention and --batch-invariant cannot work with. docs/flags.md lists the same."""

from collections.abc import Iterator

import torch

from fp8.numbers.hardware import hardware_of
from fp8.ops.attention.kv_cache import FP8_OPERAND_HEAD_SIZES
from fp8.ops.recurrent.state import CHUNK
from fp8_server.engine.options import EngineOptions
from fp8_server.model.architecture import Architecture
from fp8_server.model.blocks.latent_state import LatentState
from fp8_server.model.blocks.state import KvState, RecurrentState


def refuse_pairs(options: EngineOptions, architecture: Architecture, device: torch.device, fp8_cache: bool) -> None:
    for flag, wanted, obstacles in (
        ("--fp8-attention", options.fp8_attention, _against_fp8_attention(architecture, device, fp8_cache)),
        ("--batch-invariant", options.batch_invariant, _against_invariance(options, architecture, device)),
    ):
        if wanted and (obstacle := next(obstacles, None)):
            raise ValueError(f"{flag} does not work with {obstacle}. Leave {flag} out, or change that.")


def _against_fp8_attention(architecture: Architecture, device: torch.device, fp8_cache: bool) -> Iterator[str]:
    if not fp8_cache:
        yield "a 16-bit KV cache, as it needs --kv-cache-dtype fp8_e4m3fn"
    if (hardware := hardware_of(device)).is_gpu and hardware.capability != 90:
        yield f"this GPU, which is {hardware.arch} and not sm_90"
    for state in architecture.states().values():
        if isinstance(state, LatentState):
            yield "latent attention"
        elif isinstance(state, KvState) and state.heads.width not in FP8_OPERAND_HEAD_SIZES:
            yield f"heads of {state.heads.width} features, only with those of 64 or 128"


def _against_invariance(options: EngineOptions, architecture: Architecture, device: torch.device) -> Iterator[str]:
    if options.speculate:
        yield "--speculate"
    if options.fp8_attention:
        yield "--fp8-attention"
    if options.max_batch_prefill_tokens < CHUNK:
        yield f"a --max-batch-prefill-tokens below {CHUNK}"
    if device.type == "cpu":
        return
    if options.backend in ("fbgemm", "reference"):
        yield f"--backend {options.backend}"
    if options.adapter_slots:
        yield "adapters on a GPU"
    if options.rendezvous and options.rendezvous.size > 2:
        yield "more than two GPUs, among which sums have no fixed order"
    for state in architecture.states().values():
        if isinstance(state, LatentState):
            yield "latent attention on a GPU"
        elif isinstance(state, RecurrentState) and state.dtype != torch.float32:
            yield "recurrent state in 16 bits on a GPU, which is rounded wherever a step ends"
