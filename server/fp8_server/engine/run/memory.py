"""How the memory beside the weights is spent: nearly all on the KV cache."""

from bisect import bisect_right
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from fp8.ops.attention.kv_cache import PAGE_SIZE
from fp8.ops.screening import Screen
from fp8_loaders.memory import free_bytes
from fp8_server.engine.options import EngineOptions
from fp8_server.engine.schedule.cache import ALLOCATORS
from fp8_server.engine.schedule.limits import StepLimits

GB = 10**9
# The prefix cache fills whatever it is given in the end, and a CPU's memory is not ours alone.
MOST_CPU_CACHE = 4 * GB
# Beside kinds that grow with the context, those that do not get at most this share of the room.
BOUNDED_SHARE = 2 / 3
# A smaller output layer is read before a screen's three kernels are launched.
LEAST_SCREEN_BYTES = 128 << 20
MOST_SCREEN_SHARE = 1 / 32  # Of the memory that the weights leave, which the cache would get otherwise.


class CacheSize(NamedTuple):
    units: dict[Hashable, int]
    tokens: int  # What it holds of one sequence or of many.


def size_cache(
    device: torch.device,
    unit_bytes: Mapping[Hashable, int],
    options: EngineOptions,
    limits: StepLimits,
    context: int,
    working_bytes: int,
) -> CacheSize:
    room = _free_bytes(device, options.cuda_memory_fraction) - working_bytes
    pages_of_all = limits.sequences * -(-context // PAGE_SIZE)
    if device.type == "cuda":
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
            f"A KV cache of {pages * PAGE_SIZE} tokens takes {bytes_for(pages) / GB:.2f} GB, but {device} "
            f"has {max(room, 0) / GB:.2f} GB left beside the model and a step's working memory. Lower "
            "--max-total-tokens, --max-batch-total-tokens or --max-batch-prefill-tokens, "
            "or use --kv-cache-dtype fp8_e4m3fn."
        )
    return CacheSize(units_for(pages), pages * PAGE_SIZE)


def screen_for(weight: Tensor | None, options: EngineOptions) -> Screen | None:
    """A copy of the output layer's `weight`, where that is worth its memory."""
    if weight is None or not weight.is_cuda or options.backend == "reference" or options.batch_invariant:
        return None
    most = MOST_SCREEN_SHARE * _free_bytes(weight.device, options.cuda_memory_fraction)
    return Screen.of(weight) if LEAST_SCREEN_BYTES <= weight.numel() <= most else None


def _most_units(unit_bytes: Mapping[Hashable, int], limits: StepLimits, budget: int) -> dict[Hashable, int]:
    """For the kinds that do not grow with the context, unless there are no others to leave the room to."""
    bounds = {kind: bound for kind in unit_bytes if (bound := ALLOCATORS[type(kind)].bounds(kind, limits))}
    if len(bounds) == len(unit_bytes):
        return {}
    share = int(budget * BOUNDED_SHARE / max(len(bounds), 1))
    return {kind: max(bound.start, min(bound.stop, share // unit_bytes[kind])) for kind, bound in bounds.items()}


def _free_bytes(device: torch.device, fraction: float) -> int:
    if device.type != "cuda":
        return free_bytes(device)
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    return min(free, int(total * fraction) - torch.cuda.memory_reserved(device))
