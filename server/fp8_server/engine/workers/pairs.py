"""Which options work with which models, devices and other options. docs/flags.md lists the same."""

from collections.abc import Iterator

import torch

from fp8.numbers.hardware import hardware_of
from fp8.ops.attention.batch import far_tiles
from fp8.ops.recurrent.state import CHUNK
from fp8_server.engine.options import EngineOptions
from fp8_server.model.architecture import Architecture
from fp8_server.model.blocks.latent_state import LatentState
from fp8_server.model.blocks.state import KvState, RecurrentState


def attends_in_fp8(options: EngineOptions, architecture: Architecture, device: torch.device, context: int) -> bool:
    """Given an FP8 cache. Which keys are far depends on where a prompt was cut, which invariance rules out."""
    if not options.fp8_attention or options.batch_invariant or options.backend == "reference":
        return False
    fits = any(isinstance(state, KvState) and state.takes_fp8_operands for state in architecture.states().values())
    return fits and far_tiles(context) > 0 and hardware_of(device).capability == 90


def refuse_pairs(options: EngineOptions, architecture: Architecture, device: torch.device) -> None:
    if options.batch_invariant and (obstacle := next(_against_invariance(options, architecture, device), None)):
        raise ValueError(
            f"--batch-invariant does not work with {obstacle}. Leave --batch-invariant out, or change that."
        )


def _against_invariance(options: EngineOptions, architecture: Architecture, device: torch.device) -> Iterator[str]:
    if options.speculate:
        yield "--speculate"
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
