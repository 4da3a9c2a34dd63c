"""From a checkpoint to a compressed-tensors one: check everything, calibrate if need be, and write."""

import logging
import math
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from fp8_loaders.export.recipe import apply_recipe, caveats, require_kv_scales_for_all_or_none
from fp8_loaders.export.staging import ExportError, staged_folder
from fp8_loaders.export.stream import least_bytes, reused, write_plan
from fp8_loaders.export.writer import SHARD_BYTES, CheckpointWriter
from fp8_loaders.files.checkpoint import open_checkpoint
from fp8_loaders.memory import format_bytes
from fp8_loaders.progress import Track, untracked
from fp8_server.model.placement import resolve_device
from fp8_server.model.planning import plan_model
from fp8_server.quality.budget import Choice, choose, units_of
from fp8_server.quality.calibration import calibrate, execution_for
from fp8_server.quality.trials import Trials
from fp8_server.quality.windows import TextSample, read_windows

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class QuantizeOptions:
    model: str
    out: Path
    scheme: str | None = None  # None is dynamic for a 16-bit model, and converts an FP8 checkpoint.
    kv_scales: bool = False
    calibration: TextSample | None = None
    ignore: tuple[str, ...] = ()
    revision: str | None = None
    device: str = "auto"
    shard_bytes: int = SHARD_BYTES
    overwrite: bool = False
    max_kl: float | None = None
    text: TextSample | None = None  # What `max_kl` is measured on.


class Written(NamedTuple):
    fp8_layers: int
    weight_bytes: int
    calibration_tokens: int
    choice: Choice | None = None  # How `max_kl` was met.


def quantize_checkpoint(options: QuantizeOptions, track: Track = untracked) -> Written:
    _check_calibration(options)
    _check_budget(options)
    device = resolve_device(options.device)
    sample = options.calibration
    checkpoint = open_checkpoint(options.model, revision=options.revision)
    model = plan_model(checkpoint, optimized=False)
    plan = apply_recipe(model.plan, options.scheme, options.ignore)
    if any(product.scheme for product in model.plan.products()):
        _check_conversion(options, checkpoint.name)
    if not options.kv_scales:
        require_kv_scales_for_all_or_none(plan, list(model.architecture.kv_states()))
    windows = read_windows(sample, checkpoint.folder, model.architecture, spread=True) if sample else []
    text = read_windows(options.text, checkpoint.folder, model.architecture, spread=False) if options.text else []

    inputs = [
        checkpoint.folder,
        *(checkpoint.folder / name for name in plan.weight_files),
        *(each.path for each in (sample, options.text) if each),
    ]
    with staged_folder(options.out, overwrite=options.overwrite, inputs=inputs) as folder:
        needed = least_bytes(plan) * (2 if text else 1)  # A budget is tried on a draft.
        if needed > (free := shutil.disk_usage(folder).free):
            raise ExportError(
                f"{options.out} needs {format_bytes(needed)}, but its disk has {format_bytes(free)} free. "
                "Free some space, or name a folder on another disk."
            )
        for caveat in caveats(plan):
            logger.warning("%s", caveat)
        plan.fetch_weights()  # Now, so that the hub's progress bars and ours take turns.
        calibrated = calibrate(model, plan, windows, device, options.kv_scales, track) if windows else ()
        writer, choice = CheckpointWriter(folder, options.shard_bytes), None
        if options.max_kl is None:
            write_plan(plan, writer, device, calibrated, track)
        else:
            with TemporaryDirectory(dir=folder) as scratch:
                write_plan(plan, CheckpointWriter(Path(scratch), options.shard_bytes), device, calibrated, track)
                draft = plan_model(open_checkpoint(scratch), optimized=False)
                trials = Trials(model, draft, text, execution_for(model.architecture, device), track)
                choice = choose(list(units_of(model, draft.plan)), trials, options.max_kl)
                kept = {group: model.plan.linears[group] for unit in choice.kept for group in unit.groups}
                plan = replace(plan, linears=plan.linears | kept)
                write_plan(plan, writer, device, reused(draft.plan, kept, track), track)
    fp8_layers = sum(len(product.parts) for product in plan.products() if product.scheme)
    return Written(fp8_layers, writer.total_bytes, sum(map(len, windows)), choice)


def _check_calibration(options: QuantizeOptions) -> None:
    needs = {"--scheme static": options.scheme == "static", "--kv-scales": options.kv_scales}
    needed_by = next((flag for flag, given in needs.items() if given), None)
    if needed_by and not options.calibration:
        raise ValueError(
            f"{needed_by} needs text to calibrate on. Pass --calibration FILE, with text like your users'."
        )


def _check_budget(options: QuantizeOptions) -> None:
    if options.max_kl is None:
        if options.text:
            raise ValueError("Only --max-kl uses --text. Add a limit, or give the file as --calibration.")
        return
    if not 0 < options.max_kl < math.inf:
        raise ValueError(f"--max-kl is {options.max_kl}. It must be a number above 0, such as 0.01.")
    if not options.text:
        raise ValueError("--max-kl needs text to measure on. Pass --text FILE, with text like your users'.")
    if options.calibration and options.calibration.path.resolve() == options.text.path.resolve():
        logger.warning("--text is the calibration text, on which the KL is lower than on any other. Use two files.")


def _check_conversion(options: QuantizeOptions, name: str) -> None:
    if options.max_kl is not None:
        raise ExportError(f"{name} is FP8 already, and --max-kl needs its weights in 16 bits. Name its 16-bit model.")
    if options.calibration and not options.kv_scales:
        raise ExportError(
            f"{name} is FP8 already, so --calibration can only give it KV scales. Add --kv-scales, or leave it out."
        )
