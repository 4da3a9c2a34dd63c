"""What FP8 costs a model on a text, measured through the engine that serves it. One model is loaded at a time."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fp8.matmul.dispatch import require_backend_name
from fp8_loaders.files.checkpoint import Checkpoint, open_checkpoint
from fp8_loaders.files.tokenizer import load_tokenizer
from fp8_loaders.memory import format_bytes
from fp8_loaders.plan.load_plan import LoadPlan, plan_load
from fp8_loaders.progress import Track, untracked
from fp8_server.engine.options import EngineOptions
from fp8_server.llm import LLM
from fp8_server.model.config import DecoderConfig, read_config
from fp8_server.model.layout import decoder_layout
from fp8_server.model.placement import resolve_device, resolve_dtype
from fp8_server.model.summary import uses_fp8_cache
from fp8_server.quality.diagnosis import Serving, diagnose
from fp8_server.quality.divergence import Divergence
from fp8_server.quality.windows import TextSample, read_windows

REPORT_VERSION = 1
_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "layers",
    "heads",
    "kv_heads",
    "head_size",
    "fused_on_disk",
    "experts",
)


@dataclass(frozen=True, slots=True)
class EvaluateOptions:
    served: EngineOptions  # Its limits are not used.
    reference: str
    text: TextSample
    reference_revision: str | None = None


def evaluate_checkpoint(options: EvaluateOptions, track: Track = untracked) -> dict[str, Any]:
    """JSON data. docs/quantizing.md describes the fields."""
    served = options.served
    require_backend_name(served.backend)
    device = resolve_device(served.device)
    plan, config = _plan(open_checkpoint(served.model_id, revision=served.revision), served.quantize)
    reference, reference_config = _plan(open_checkpoint(options.reference, revision=options.reference_revision), None)
    _require_comparable(plan, config, reference, reference_config)
    dtype, fp8_cache = resolve_dtype(served.dtype, config, device), uses_fp8_cache(plan, served.kv_cache_dtype)
    text = replace(options.text, window=min(options.text.window, config.context_length))
    windows = read_windows(text, reference.checkpoint.folder, reference_config, spread=False)

    # Each run adds one kind of rounding to those before it.
    served = replace(served, dtype=str(dtype).removeprefix("torch."))
    runs = {"weights": replace(served, weight_only=True, kv_cache_dtype="model")}
    if not served.weight_only and any(product.scheme and product.scheme.activations for product in plan.products()):
        runs["activations"] = replace(served, kv_cache_dtype="model")
    if fp8_cache:
        runs["kv_cache"] = served
    exact = replace(runs["weights"], model_id=options.reference, revision=options.reference_revision, quantize=None)
    divergences = _compare(exact, runs, windows, config.vocab_size, device, track)
    serving = Serving(device, dtype, served.backend, served.weight_only, fp8_cache)
    diagnosis = diagnose(plan, reference, reference_config, windows, serving, track)

    stages: list[dict[str, Any]] = []
    for name, divergence in divergences.items():
        figures, before = divergence.figures(), stages[-1]["mean_kl"] if stages else 0.0
        stages.append({"rounds": name, **figures, "added_kl": figures["mean_kl"] - before})
    return {
        "version": REPORT_VERSION,
        "model": served.model_id,
        "reference": options.reference,
        "text": str(text.path),
        "device": str(device),
        "dtype": served.dtype,
        "windows": len(windows),
        "tokens": sum(map(len, windows)),
        "reference_perplexity": divergences["weights"].reference_perplexity(),
        **list(divergences.values())[-1].figures(),
        "stages": stages,
        "layers": diagnosis.layers,
        "scales": diagnosis.scales,
        "warnings": list(plan.warnings),
    }


def _plan(checkpoint: Checkpoint, quantize: str | None) -> tuple[LoadPlan, DecoderConfig]:
    config = read_config(checkpoint.config)
    return plan_load(checkpoint, decoder_layout(config), quantize=quantize), config


def _require_comparable(
    plan: LoadPlan, config: DecoderConfig, reference: LoadPlan, reference_config: DecoderConfig
) -> None:
    name, reference_name = plan.checkpoint.name, reference.checkpoint.name
    cure = f"Name the 16-bit model that {name} was made from."
    if any(product.scheme for product in reference.products()):
        raise ValueError(f"The reference, {reference_name}, is FP8 itself. {cure}")
    for size in _SIZES:
        if (ours := getattr(config, size)) != (theirs := getattr(reference_config, size)):
            raise ValueError(
                f"The two models differ: {size} is {ours} in {name}, but {theirs} in {reference_name}. {cure}"
            )
    vocabulary, reference_vocabulary = (
        load_tokenizer(each.checkpoint.folder).get_vocab() for each in (plan, reference)
    )
    # Exporters sometimes add a padding token.
    if not reference_vocabulary.items() <= vocabulary.items():
        raise ValueError(f"{name} and {reference_name} have different tokenizers. {cure}")


def _compare(
    reference: EngineOptions,
    runs: dict[str, EngineOptions],
    windows: Sequence[list[int]],
    vocab_size: int,
    device: torch.device,
    track: Track,
) -> dict[str, Divergence]:
    """The reference's logits wait on disk: with a large vocabulary, they take half a megabyte a token."""
    scratch, needed = Path(tempfile.gettempdir()), sum(map(len, windows)) * vocab_size * 4
    cure = "Lower --max-tokens, or set TMPDIR to a folder with more room."
    if needed > (free := shutil.disk_usage(scratch).free):
        raise ValueError(
            f"The reference's logits take {format_bytes(needed)}, but {scratch} has {format_bytes(free)} free. {cure}"
        )
    divergences = {name: Divergence(device) for name in runs}
    with tempfile.TemporaryFile() as kept:
        for logits in _logits(reference, windows, "Reference", track):
            try:
                kept.write(logits.contiguous().numpy().data)
                kept.flush()
            except OSError as error:
                raise ValueError(f"The reference's logits cannot be kept in {scratch}: {error}. {cure}") from error
        for name, options in runs.items():
            kept.seek(0)
            label = f"Rounding {name.replace('kv_', 'the KV ')}"
            for logits, ids in zip(_logits(options, windows, label, track), windows, strict=True):
                wanted = np.empty(logits.shape, np.float32)
                kept.readinto(wanted.data)
                divergences[name].add(logits, torch.from_numpy(wanted), torch.tensor(ids[1:]))
    return divergences


def _logits(options: EngineOptions, windows: Sequence[list[int]], label: str, track: Track) -> Iterator[Tensor]:
    """For each window, the scores of its second to last tokens."""
    longest = max(map(len, windows))
    with LLM(
        options.model_id,
        revision=options.revision,
        device=options.device,
        dtype=options.dtype,
        quantize=options.quantize,
        backend=options.backend,
        weight_only=options.weight_only,
        kv_cache_dtype=options.kv_cache_dtype,
        max_total_tokens=longest,
        max_batch_total_tokens=longest,
        max_batch_size=1,
    ) as llm:
        for ids in track(windows, label):
            logits = llm.logits(ids)[:-1]
            if not torch.stack(logits.aminmax()).isfinite().all():
                raise ValueError(
                    f"{options.model_id} gives scores that are not finite. Check the checkpoint, and try "
                    "--dtype bfloat16 if it runs in float16."
                )
            yield logits
