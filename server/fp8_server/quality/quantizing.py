"""From a checkpoint to a compressed-tensors one: check everything, calibrate if need be, and write."""

import logging
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from fp8_loaders.export.recipe import apply_recipe, caveats, require_kv_scales_for_all_or_none
from fp8_loaders.export.staging import ExportError, staged_folder
from fp8_loaders.export.stream import least_bytes, write_plan
from fp8_loaders.export.writer import SHARD_BYTES, CheckpointWriter
from fp8_loaders.files.checkpoint import open_checkpoint
from fp8_loaders.memory import format_bytes
from fp8_loaders.progress import Track, untracked
from fp8_server.model.placement import resolve_device
from fp8_server.model.planning import plan_model
from fp8_server.quality.calibration import calibrate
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


class Written(NamedTuple):
    fp8_layers: int
    weight_bytes: int
    calibration_tokens: int


def quantize_checkpoint(options: QuantizeOptions, track: Track = untracked) -> Written:
    _check_calibration(options)
    device = resolve_device(options.device)
    sample = options.calibration
    checkpoint = open_checkpoint(options.model, revision=options.revision)
    model = plan_model(checkpoint, optimized=False)
    plan = apply_recipe(model.plan, options.scheme, options.ignore)
    if not options.kv_scales:
        if sample and any(product.scheme for product in model.plan.products()):
            raise ExportError(
                f"{checkpoint.name} is FP8 already, so --calibration can only give it KV scales. Add --kv-scales, or "
                "leave it out."
            )
        require_kv_scales_for_all_or_none(plan, list(model.architecture.kv_states()))
    windows = read_windows(sample, checkpoint.folder, model.architecture, spread=True) if sample else []

    inputs = [
        checkpoint.folder,
        *(checkpoint.folder / name for name in plan.weight_files),
        *([sample.path] if sample else []),
    ]
    with staged_folder(options.out, overwrite=options.overwrite, inputs=inputs) as folder:
        if (needed := least_bytes(plan)) > (free := shutil.disk_usage(folder).free):
            raise ExportError(
                f"{options.out} needs {format_bytes(needed)}, but its disk has {format_bytes(free)} free. "
                "Free some space, or name a folder on another disk."
            )
        for caveat in caveats(plan):
            logger.warning("%s", caveat)
        plan.fetch_weights()  # Now, so that the hub's progress bars and ours take turns.
        calibrated = calibrate(model, plan, windows, device, options.kv_scales, track) if windows else ()
        writer = CheckpointWriter(folder, options.shard_bytes)
        write_plan(plan, writer, device, calibrated, track)
    fp8_layers = sum(len(product.parts) for product in plan.products() if product.scheme)
    return Written(fp8_layers, writer.total_bytes, sum(map(len, windows)))


def _check_calibration(options: QuantizeOptions) -> None:
    needs = {"--scheme static": options.scheme == "static", "--kv-scales": options.kv_scales}
    needed_by = next((flag for flag, given in needs.items() if given), None)
    if needed_by and not options.calibration:
        raise ValueError(
            f"{needed_by} needs text to calibrate on. Pass --calibration FILE, with text like your users'."
        )
