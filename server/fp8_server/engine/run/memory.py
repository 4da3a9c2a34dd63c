"""How large the KV cache can be."""

from bisect import bisect_right
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import torch

from fp8.ops.attention.kv_cache import PAGE_SIZE
from fp8_loaders.memory import free_bytes
from fp8_server.engine.options import EngineOptions
from fp8_server.engine.schedule.cache import ALLOCATORS
from fp8_server.engine.schedule.limits import StepLimits
from fp8_server.model.decoder import Decoder

GB = 10**9
SCORED_ROWS_AT_ONCE = 256
# CUDA graphs, library workspaces and kernels that load late.
GPU_OVERHEAD = 3 * GB // 2
# The prefix cache fills whatever it is given in the end, and a CPU's memory is not ours alone.
MOST_CPU_CACHE = 4 * GB
# Beside kinds that grow with the context, those that do not get at most this share of the room.
BOUNDED_SHARE = 2 / 3


class CacheSize(NamedTuple):
    units: dict[Hashable, int]
    tokens: int  # What it holds of one sequence or of many.


def size_cache(
    decoder: Decoder, unit_bytes: Mapping[Hashable, int], options: EngineOptions, limits: StepLimits, context: int
) -> CacheSize:
    room = _room(decoder, options, limits)
    pages_of_all = limits.sequences * -(-context // PAGE_SIZE)
    if decoder.device.type == "cuda":
        budget = room
        pages_of_all *= 4  # A tiny model gains nothing from more than a few batches' worth of cached prefixes.
    else:
        budget = min(room // 2, MOST_CPU_CACHE)
    most = _most_units(unit_bytes, limits, budget)

    def units_for(pages: int) -> dict[Hashable, int]:
        return {kind: min(pages, most.get(kind, pages)) for kind in unit_bytes}

    def bytes_for(pages: int) -> int:
        return sum(count * unit_bytes[kind] for kind, count in units_for(pages).items())

    if options.max_batch_total_tokens is None:
        pages = bisect_right(range(1, pages_of_all + 1), budget, key=bytes_for)
    else:
        pages = -(-options.max_batch_total_tokens // PAGE_SIZE)
    pages = max(pages, -(-(options.max_total_tokens or 1) // PAGE_SIZE))
    if bytes_for(pages) > room:
        raise ValueError(
            f"A KV cache of {pages * PAGE_SIZE} tokens takes {bytes_for(pages) / GB:.2f} GB, but {decoder.device} "
            f"has {max(room, 0) / GB:.2f} GB left beside the model and a step's working memory. Lower "
            "--max-total-tokens, --max-batch-total-tokens or --max-batch-prefill-tokens, "
            "or use --kv-cache-dtype fp8_e4m3fn."
        )
    return CacheSize(units_for(pages), pages * PAGE_SIZE)


def _most_units(unit_bytes: Mapping[Hashable, int], limits: StepLimits, budget: int) -> dict[Hashable, int]:
    """For the kinds that do not grow with the context, unless there are no others to leave the room to."""
    bounds = {kind: bound for kind in unit_bytes if (bound := ALLOCATORS[type(kind)].bounds(kind, limits))}
    if len(bounds) == len(unit_bytes):
        return {}
    share = int(budget * BOUNDED_SHARE / max(len(bounds), 1))
    return {kind: max(bound.start, min(bound.stop, share // unit_bytes[kind])) for kind, bound in bounds.items()}


def _room(decoder: Decoder, options: EngineOptions, limits: StepLimits) -> int:
    if decoder.device.type != "cuda":
        return free_bytes(decoder.device)
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(decoder.device)
    allowed = int(total * options.cuda_memory_fraction) - torch.cuda.memory_reserved(decoder.device)
    return min(free, allowed) - _working_bytes(decoder, limits) - GPU_OVERHEAD


def _working_bytes(decoder: Decoder, limits: StepLimits) -> int:
    """An upper estimate for the largest step, with room for the allocator's fragmentation."""
    architecture = decoder.architecture
    shard = decoder.execution.shard
    hidden = architecture.hidden_size
    blocks = {branch.block for _, branch in architecture.branches()}
    widest = max(sum(group.working_width(shard) for group in block.linears(hidden)) for block in blocks)
    activations = (limits.prefill_tokens + limits.sequences) * (widest + 4 * hidden) * 6
    keys = max((len(state.heads.features_of(shard)) for state in architecture.kv_states().values()), default=0)
    contexts = limits.context_tokens * keys * 2 * 2 * 2
    scores = max(limits.sequences, SCORED_ROWS_AT_ONCE) * architecture.vocab_size * 4 * 6
    return activations + contexts + scores
