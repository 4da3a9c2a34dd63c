"""From options to a model that is loaded, has its cache, and is warmed up."""

import logging
import time
from collections import Counter
from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import fields, replace
from functools import partial
from importlib import metadata
from typing import NamedTuple

import torch

from fp8.ops.attention.batch import CONTEXT_MULTIPLE, NEAR_KEYS
from fp8.ops.attention.kv_cache import PAGE_SIZE
from fp8_loaders.files.checkpoint import open_checkpoint
from fp8_loaders.fingerprint import fingerprint
from fp8_loaders.load import load_weights
from fp8_loaders.memory import format_bytes
from fp8_loaders.plan.load_plan import LoadPlan
from fp8_server.engine.live.adapters import first_adapters
from fp8_server.engine.live.changes import Changes
from fp8_server.engine.live.engine import LiveEngine
from fp8_server.engine.live.weights import ServedWeights
from fp8_server.engine.options import EngineInfo, EngineOptions, flag_name
from fp8_server.engine.run.engine import Engine
from fp8_server.engine.run.memory import CacheSize, screen_for, size_cache
from fp8_server.engine.run.runner import Announce, Runner, running_on
from fp8_server.engine.run.serial import SerialRunner
from fp8_server.engine.run.speculation.speculator import Speculator
from fp8_server.engine.run.warm_up import compile_ahead, measure_working_bytes, warm_up
from fp8_server.engine.schedule.cache import CacheManager
from fp8_server.engine.schedule.cuts import PAGE_BY_PAGE, Cuts
from fp8_server.engine.schedule.limits import StepLimits
from fp8_server.engine.schedule.plan import StepPlan
from fp8_server.engine.schedule.scheduler import Scheduler
from fp8_server.engine.workers.pairs import attends_in_fp8, refuse_pairs
from fp8_server.engine.workers.ranks import RankGroup, device_of
from fp8_server.model.blocks.projection import Execution
from fp8_server.model.blocks.state import SlotKind, Storage
from fp8_server.model.blocks.weights import Shard
from fp8_server.model.caches import Caches, unit_bytes
from fp8_server.model.decoder import Decoder
from fp8_server.model.drafters import plan_drafter
from fp8_server.model.drafters.base import DrafterPlan, Wanted
from fp8_server.model.placement import resolve_device, resolve_dtype
from fp8_server.model.planning import PlannedModel, plan_model, shard_model
from fp8_server.model.summary import render, summarize, uses_fp8_cache

logger = logging.getLogger(__name__)

# Room for many chunks' contexts in one step, even when the model's own context is short.
LEAST_STEP_CONTEXT = 65536
MOST_DRAFTS = 16


class _Rank(NamedTuple):
    info: EngineInfo
    runner: Runner
    limits: StepLimits
    group: RankGroup | None
    changes: Changes


def start_engine(options: EngineOptions) -> Engine:
    return _start_first_rank(options)[0]


def start_live_engine(options: EngineOptions) -> LiveEngine:
    return LiveEngine(*_start_first_rank(options), options)


def _start_first_rank(options: EngineOptions) -> tuple[Engine, Scheduler, Changes]:
    info, runner, limits, group, changes = _start_rank(options)
    scheduler = Scheduler(CacheManager(runner.caches.units, options.prefix_caching), limits)
    return Engine(info, runner, scheduler, group.dismiss if group else None), scheduler, changes


def follow(options: EngineOptions) -> int:
    """All that a rank other than the first does: carry out what it is told of. Returns its exit status."""
    _, runner, _, group, changes = _start_rank(options)
    assert group is not None
    try:
        with running_on(runner.decoder.device):
            while (plan := group.next_plan()) is not None:
                if isinstance(plan, StepPlan):
                    runner.run(plan)
                else:
                    with suppress(ValueError):  # The first rank has it too, and reports it.
                        changes.carry_out(plan)
    except Exception:
        logger.exception("Rank %d failed.", group.rank)
        return 1
    return 0


def _start_rank(options: EngineOptions) -> _Rank:
    _check_limits(options)
    place = options.rendezvous
    device = device_of(options.device, place) if place else resolve_device(options.device)
    checkpoint = open_checkpoint(options.model_id, revision=options.revision, cache_dir=options.hub_cache)
    model = unsharded = plan_model(checkpoint, options.quantize)
    architecture = model.architecture
    dtype = resolve_dtype(options.dtype, architecture, device)
    context = _longest_context(options, architecture.context_length)
    fp8_cache = uses_fp8_cache(model.plan, options.kv_cache_dtype)
    refuse_pairs(options, architecture, device)
    drafting = drafter_for(model, options)
    if place:
        facts = _facts_to_share(options, model.plan, dtype, fp8_cache)
        model = shard_model(model, Shard(place.rank, place.size))
    leads = model.shard.rank == 0
    log = logger.info if leads else logger.debug

    with running_on(device):
        group = RankGroup(place, device, ":" in options.device, facts) if place else None
        if group:
            options = replace(options, cuda_memory_fraction=options.cuda_memory_fraction / group.ranks_per_device)
        collectives = group.collectives if group else None
        execution = Execution(device, dtype, options.backend, options.weight_only, model.shard, collectives)
        execution = replace(execution, batch_invariant=options.batch_invariant)
        summary = summarize(model, execution, options.kv_cache_dtype, options.device)
        summary["drafter"] = drafting.summary(dtype) if drafting else None
        for line in render(summary).splitlines():
            log("%s", line)
        began = time.perf_counter()
        weights = load_weights(model.plan, device, dtype)
        summary["fingerprint"] = fingerprint(model.plan, weights)
        adapters, adapter_slots = first_adapters(options, architecture, execution)
        if adapter_slots:
            log("%s", adapter_slots.describe())
        decoder = Decoder(architecture, weights, context, execution, adapter_slots)
        kv_scales = weights.kv_scales
        changeable = weights if options.weight_updates else None
        del weights  # What the decoder holds only as a converted copy is freed before the cache is sized.
        drafter = drafting.load(decoder, context) if drafting and leads else None
        if screen := screen_for(decoder.head.screenable, options):
            decoder.head.screen = screen
            log("An int8 copy of the output layer, of %s, speeds up greedy replies.", format_bytes(screen.codes.nbytes))
        loaded = time.perf_counter()

        step_context = max(context, LEAST_STEP_CONTEXT) + CONTEXT_MULTIPLE
        limits = StepLimits(options.max_batch_size, options.max_batch_prefill_tokens, step_context)
        serial = options.batch_invariant and device.type == "cpu"
        if options.batch_invariant:
            limits = replace(limits, cuts=PAGE_BY_PAGE if serial else Cuts())
        in_fp8 = fp8_cache and attends_in_fp8(options, architecture, device, context)
        if in_fp8:
            log("Prompts attend in FP8 to keys over %d tokens away. --no-fp8-attention turns that off.", NEAR_KEYS)
        storage = Storage(device, dtype, fp8_cache, model.shard, in_fp8, options.batch_invariant, options.speculate)
        sizes = Counter(unit_bytes(architecture.states(), storage, kv_scales))
        whole = storage._replace(shard=Shard(), fp8_attention=False)  # The first rank alone drafts.
        if drafting:
            limits = replace(limits, drafts=options.speculate, lookahead=drafting.lookahead)
            sizes.update(unit_bytes(drafting.states(), whole, {}))

        def runner_with(units: Mapping[Hashable, int], announce: Announce | None, fixed_drafts: bool) -> Runner:
            caches = Caches(architecture.states(), units, storage, kv_scales)
            speculator = None
            if drafting and drafter:
                own = Caches(drafting.states(), units, whole, {})
                caches.add_kinds_of(own)
                speculator = Speculator(drafting, drafter, own, limits, execution, fixed_drafts)
            return (SerialRunner if serial and leads else Runner)(
                decoder, caches, limits, announce, speculator, drafting.taps if drafting else ()
            )

        with_graphs = device.type == "cuda" and not options.enforce_eager and (group is None or group.can_be_recorded)
        working_bytes = 0
        if device.type == "cuda":
            tiny = runner_with(dict.fromkeys(sizes, 1), None, fixed_drafts=True)
            compile_ahead(tiny, limits, context)
            working_bytes = measure_working_bytes(tiny, limits, context, with_graphs)
            del tiny
        size = size_cache(device, sizes, options, limits, context, working_bytes)
        if group:
            size = CacheSize({kind: group.least(count) for kind, count in size.units.items()}, group.least(size.tokens))
        context = min(context, size.tokens)
        runner = runner_with(size.units, group.announce if group and leads else None, options.fixed_drafts)
        if with_graphs:
            runner.capture_graphs(context)
        if device.type == "cuda" and leads:
            warm_up(runner, limits, context)
    log(
        "Loaded in %.1f s and warmed up in %.1f s. The KV cache holds %d tokens, and one request at most %d.",
        loaded - began,
        time.perf_counter() - loaded,
        size.tokens,
        context,
    )
    if slots := size.units.get(SlotKind()):
        log("Recurrent state has %d slots, for running requests and for snapshots of cached prefixes.", slots)
    info = EngineInfo(
        folder=str(checkpoint.folder),
        model_sha=checkpoint.sha,
        pipeline_tag=checkpoint.pipeline_tag,
        device_name=torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        vocab_size=architecture.vocab_size,
        eos_token_ids=checkpoint.eos_token_ids,
        max_total_tokens=context,
        max_batch_total_tokens=size.tokens,
        summary=summary,
        page_tokens=PAGE_SIZE,
        ranks=model.shard.size,
        adapter_slots=options.adapter_slots,
        adapters=tuple((each.name, each.source) for each in options.adapters),
        takes_updates=options.weight_updates,
        context_flag=_context_flag(options, context, architecture.context_length, device),
    )
    served = ServedWeights(unsharded, model, changeable, runner) if changeable else None
    return _Rank(info, runner, limits, group, Changes(options, runner, context, served, adapters, group))


def drafter_for(model: PlannedModel, options: EngineOptions, headers_only: bool = False) -> DrafterPlan | None:
    if not 0 <= options.speculate <= MOST_DRAFTS:
        raise ValueError(f"--speculate is {options.speculate}. It must be between 0 and {MOST_DRAFTS}.")
    if not options.speculate:
        if options.drafter or options.fixed_drafts:
            raise ValueError("--drafter and --fixed-drafts need the number of drafts. Add --speculate 3, for example.")
        return None
    rounded = not options.weight_only and any(product.scheme for product in model.plan.products())
    opener = partial(open_checkpoint, cache_dir=options.hub_cache, headers_only=headers_only)
    return plan_drafter(options.drafter, Wanted(model, options.speculate, rounded), opener)


def _longest_context(options: EngineOptions, models_own: int) -> int:
    context = options.max_total_tokens or models_own
    if context > models_own:
        raise ValueError(f"--max-total-tokens is {context}, but the model's context is {models_own} tokens. Lower it.")
    return min(context, options.max_batch_total_tokens or context)


def _context_flag(options: EngineOptions, context: int, models_own: int, device: torch.device) -> str | None:
    if context == models_own:
        return None
    if options.max_total_tokens:
        return "--max-total-tokens (--max-model-len)"
    if options.max_batch_total_tokens or device.type != "cuda":
        return "--max-batch-total-tokens"
    return "--cuda-memory-fraction (--gpu-memory-utilization)"


def _facts_to_share(options: EngineOptions, plan: LoadPlan, dtype: torch.dtype, fp8_cache: bool) -> dict[str, object]:
    """Under torchrun each machine has its own flags and files, and ranks that differ would add up nonsense."""
    # The others are compared as they were resolved, or are each machine's own.
    local = ("model_id", "revision", "hub_cache", "device", "dtype", "quantize", "kv_cache_dtype", "rendezvous")
    shared = [field for field in fields(options) if field.name not in (*local, "cuda_memory_fraction")]
    return {
        "the version of fp8-server": metadata.version("fp8-server"),
        "the checkpoint or --quantize": plan.fingerprint(),
        "--dtype": dtype,
        "--kv-cache-dtype": fp8_cache,
        **{f"--{flag_name(field)}": getattr(options, field.name) for field in shared},
    }


def _check_limits(options: EngineOptions) -> None:
    for flag, value, least in (
        ("--max-total-tokens", options.max_total_tokens, 2),
        ("--max-batch-total-tokens", options.max_batch_total_tokens, options.max_total_tokens or 2),
        ("--max-batch-prefill-tokens", options.max_batch_prefill_tokens, 1),
        ("--max-batch-size", options.max_batch_size, 1),
        ("--max-loras", options.max_loras, 1),
        ("--max-lora-rank", options.max_lora_rank, 1),
    ):
        if value is not None and value < least:
            raise ValueError(f"{flag} is {value}. It must be at least {least}.")
    if not 0 < options.cuda_memory_fraction <= 1:
        raise ValueError(f"--cuda-memory-fraction is {options.cuda_memory_fraction}. It must be above 0 and at most 1.")
