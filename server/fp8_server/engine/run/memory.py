"""How large the KV cache can be."""

import torch

from fp8.ops.attention.kv_cache import PAGE_SIZE
from fp8_loaders.memory import free_bytes
from fp8_server.engine.options import EngineOptions
from fp8_server.engine.schedule.scheduler import StepLimits
from fp8_server.model.decoder import Decoder

GB = 10**9
SCORED_ROWS_AT_ONCE = 256
# CUDA graphs, library workspaces and kernels that load late.
GPU_OVERHEAD = 3 * GB // 2
# The prefix cache fills whatever it is given in the end, and a CPU's memory is not ours alone.
MOST_CPU_CACHE = 4 * GB


def count_pages(decoder: Decoder, options: EngineOptions, limits: StepLimits, context: int, fp8: bool) -> int:
    page_bytes = decoder.page_bytes(fp8)
    room = _room(decoder, options, limits)
    asked = options.max_batch_total_tokens
    if asked is not None:
        pages = -(-asked // PAGE_SIZE)
    elif decoder.device.type == "cuda":
        # A tiny model gains nothing from more than a few batches' worth of cached prefixes.
        pages = min(room // page_bytes, 4 * limits.sequences * -(-context // PAGE_SIZE))
    else:
        pages = min(min(room // 2, MOST_CPU_CACHE) // page_bytes, limits.sequences * -(-context // PAGE_SIZE))
    needed = max(pages, -(-(options.max_total_tokens or 1) // PAGE_SIZE))
    if needed * page_bytes > room:
        raise ValueError(
            f"A KV cache of {needed * PAGE_SIZE} tokens takes {needed * page_bytes / GB:.2f} GB, but {decoder.device} "
            f"has {max(room, 0) / GB:.2f} GB left beside the model and a step's working memory. Lower "
            "--max-total-tokens, --max-batch-total-tokens or --max-batch-prefill-tokens, "
            "or use --kv-cache-dtype fp8_e4m3fn."
        )
    return needed


def _room(decoder: Decoder, options: EngineOptions, limits: StepLimits) -> int:
    if decoder.device.type != "cuda":
        return free_bytes(decoder.device)
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(decoder.device)
    allowed = int(total * options.cuda_memory_fraction) - torch.cuda.memory_reserved(decoder.device)
    return min(free, allowed) - _working_bytes(decoder, limits) - GPU_OVERHEAD


def _working_bytes(decoder: Decoder, limits: StepLimits) -> int:
    """An upper estimate for the largest step, with room for the allocator's fragmentation."""
    config = decoder.config
    inner = 3 * config.intermediate_size
    if experts := config.experts:
        inner = max(inner, experts.choices * (3 * experts.inner_size + 2 * config.hidden_size))
    widths = inner + 4 * config.hidden_size + 4 * config.heads * config.head_size
    activations = (limits.prefill_tokens + limits.sequences) * widths * 6
    contexts = limits.context_tokens * config.kv_heads * config.head_size * 2 * 2 * 2
    scores = max(limits.sequences, SCORED_ROWS_AT_ONCE) * config.vocab_size * 4 * 6
    return activations + contexts + scores
