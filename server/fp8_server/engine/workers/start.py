"""From options to a model that is loaded, has its cache, and is warmed up."""

import logging
import time
from dataclasses import replace
from importlib import metadata

import torch

from fp8.ops.attention.batch import CONTEXT_MULTIPLE
from fp8.ops.attention.kv_cache import PAGE_SIZE
from fp8_loaders.files.checkpoint import open_checkpoint
from fp8_loaders.load import load_weights
from fp8_loaders.plan.load_plan import LoadPlan, plan_load
from fp8_server.engine.options import EngineInfo, EngineOptions
from fp8_server.engine.run.memory import count_pages
from fp8_server.engine.run.runner import Runner, running_on
from fp8_server.engine.run.warm_up import warm_up
from fp8_server.engine.schedule.pages import PagePool
from fp8_server.engine.schedule.scheduler import Scheduler, StepLimits
from fp8_server.engine.workers.ranks import World, device_of
from fp8_server.model.config import read_config
from fp8_server.model.decoder import Decoder
from fp8_server.model.layout import decoder_layout
from fp8_server.model.placement import resolve_device, resolve_dtype
from fp8_server.model.projection import Execution
from fp8_server.model.sharding import shard
from fp8_server.model.summary import render, summarize, uses_fp8_cache

logger = logging.getLogger(__name__)

# Room for many chunks' contexts in one step, even when the model's own context is short.
LEAST_STEP_CONTEXT = 65536


def start(options: EngineOptions) -> tuple[EngineInfo, Runner, Scheduler]:
    _check_limits(options)
    place = options.rendezvous
    device = device_of(options.device, place) if place else resolve_device(options.device)
    checkpoint = open_checkpoint(options.model_id, revision=options.revision, cache_dir=options.hub_cache)
    config = read_config(checkpoint.config)
    dtype = resolve_dtype(options.dtype, config, device)
    context = options.max_total_tokens or config.context_length
    if context > config.context_length:
        raise ValueError(
            f"--max-total-tokens is {context}, but the model's context is {config.context_length} tokens. Lower it."
        )
    plan = plan_load(checkpoint, decoder_layout(config), quantize=options.quantize)
    fp8_cache = uses_fp8_cache(plan, options.kv_cache_dtype)
    if place:
        facts = _facts_to_share(options, plan, dtype, fp8_cache)
        plan, config = shard(plan, config, place.rank, place.size)
    leads = place is None or place.rank == 0
    log = logger.info if leads else logger.debug

    with running_on(device):
        world = World(place, device, ":" in options.device, facts) if place else None
        if world:
            options = replace(options, cuda_memory_fraction=options.cuda_memory_fraction / world.ranks_per_device)
        summary = summarize(
            plan,
            config,
            device=device,
            dtype=dtype,
            backend=options.backend,
            weight_only=options.weight_only,
            kv_cache_dtype=options.kv_cache_dtype,
            ranks=place.size if place else 1,
        )
        for line in render(summary).splitlines():
            log("%s", line)
        began = time.perf_counter()
        how = Execution(dtype, options.backend, options.weight_only, world.ranks if world else None)
        decoder = Decoder(config, load_weights(plan, device, dtype), context, how)
        loaded = time.perf_counter()
        step_context = max(context, LEAST_STEP_CONTEXT) + CONTEXT_MULTIPLE
        limits = StepLimits(options.max_batch_size, options.max_batch_prefill_tokens, step_context)
        pages = count_pages(decoder, options, limits, context, fp8_cache)
        pages = world.least(pages) if world else pages
        context = min(context, options.max_batch_total_tokens or pages * PAGE_SIZE)
        runner = Runner(decoder, decoder.allocate_caches(pages, fp8_cache), limits.sequences, world)
        if device.type == "cuda" and (world is None or world.can_be_recorded):
            runner.capture_graphs(context)
        if device.type == "cuda" and leads:
            warm_up(runner, limits, context)
    log(
        "Loaded in %.1f s and warmed up in %.1f s. The KV cache holds %d tokens, and one request at most %d.",
        loaded - began,
        time.perf_counter() - loaded,
        pages * PAGE_SIZE,
        context,
    )
    info = EngineInfo(
        folder=str(checkpoint.folder),
        model_sha=checkpoint.sha,
        pipeline_tag=checkpoint.pipeline_tag,
        device_name=torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        vocab_size=config.vocab_size,
        eos_token_ids=checkpoint.eos_token_ids,
        max_total_tokens=context,
        max_batch_total_tokens=pages * PAGE_SIZE,
        summary=summary,
    )
    return info, runner, Scheduler(PagePool(pages), limits, options.prefix_caching)


def follow(options: EngineOptions) -> int:
    """All that a rank other than the first does: run the passes that it is told of. Returns its exit status."""
    _, runner, _ = start(options)
    assert runner.world is not None
    try:
        with running_on(runner.decoder.device):
            while work := runner.world.next_pass():
                runner.execute(work)
    except Exception:
        logger.exception("Rank %d failed.", runner.world.rank)
        return 1
    return 0


def _facts_to_share(options: EngineOptions, plan: LoadPlan, dtype: torch.dtype, fp8_cache: bool) -> dict[str, object]:
    """Under torchrun each machine has its own flags and files, and ranks that differ would add up nonsense."""
    limits = ("weight_only", "max_total_tokens", "max_batch_total_tokens", "max_batch_size")
    return {
        "the version of fp8-server": metadata.version("fp8-server"),
        "the checkpoint or --quantize": plan.fingerprint(),
        "--dtype": dtype,
        "--kv-cache-dtype": fp8_cache,
        **{f"--{name.replace('_', '-')}": getattr(options, name) for name in limits},
    }


def _check_limits(options: EngineOptions) -> None:
    for flag, value, least in (
        ("--max-total-tokens", options.max_total_tokens, 2),
        ("--max-batch-total-tokens", options.max_batch_total_tokens, options.max_total_tokens or 2),
        ("--max-batch-prefill-tokens", options.max_batch_prefill_tokens, 1),
        ("--max-batch-size", options.max_batch_size, 1),
    ):
        if value is not None and value < least:
            raise ValueError(f"{flag} is {value}. It must be at least {least}.")
    if not 0 < options.cuda_memory_fraction <= 1:
        raise ValueError(f"--cuda-memory-fraction is {options.cuda_memory_fraction}. It must be above 0 and at most 1.")
