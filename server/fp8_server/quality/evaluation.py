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
from fp8_loaders.files.checkpoint import open_checkpoint
from fp8_loaders.files.tokenizer import load_tokenizer
from fp8_loaders.memory import format_bytes
from fp8_loaders.progress import Track, untracked
from fp8_server.engine.options import EngineOptions
from fp8_server.engine.workers.pairs import attends_in_fp8
from fp8_server.llm import LLM
from fp8_server.model.architecture import Architecture
from fp8_server.model.blocks.projection import Execution
from fp8_server.model.placement import resolve_device, resolve_dtype
from fp8_server.model.planning import PlannedModel, plan_model
from fp8_server.model.summary import uses_fp8_cache
from fp8_server.quality.diagnosis import diagnose
from fp8_server.quality.divergence import Divergence
from fp8_server.quality.windows import TextSample, read_windows

REPORT_VERSION = 1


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
    model = plan_model(open_checkpoint(served.model_id, revision=served.revision), served.quantize, optimized=False)
    reference = plan_model(open_checkpoint(options.reference, revision=options.reference_revision), optimized=False)
    _require_comparable(model, reference)
    architecture, plan, _ = model
    dtype = resolve_dtype(served.dtype, architecture, device)
    fp8_cache = uses_fp8_cache(plan, served.kv_cache_dtype)
    text = replace(options.text, window=min(options.text.window, architecture.context_length))
    windows = read_windows(text, reference.plan.checkpoint.folder, reference.architecture, spread=False)

    # Each run adds one kind of rounding to those before it.
    served = replace(served, dtype=str(dtype).removeprefix("torch."), fp8_attention=False)
    runs = {"weights": replace(served, weight_only=True, kv_cache_dtype="model")}
    if not served.weight_only and any(product.scheme and product.scheme.activations for product in plan.products()):
        runs["activations"] = replace(served, kv_cache_dtype="model")
    if fp8_cache:
        runs["kv_cache"] = served
    if fp8_cache and attends_in_fp8(options.served, architecture, device, max(map(len, windows))):
        runs["attention"] = replace(served, fp8_attention=True)
    exact = replace(runs["weights"], model_id=options.reference, revision=options.reference_revision, quantize=None)
    divergences = _compare(exact, runs, windows, architecture.vocab_size, device, track)
    execution = Execution(device, dtype, served.backend, served.weight_only)
    diagnosis = diagnose(model, reference, windows, execution, fp8_cache, track)

    stages: list[dict[str, Any]] = []
    for name, divergence in divergences.items():
        figures = divergence.figures()
        before = stages[-1]["mean_kl"] if stages else 0.0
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


def _sizes(architecture: Architecture) -> dict[str, object]:
    sizes: dict[str, object] = {"vocab_size": architecture.vocab_size, "hidden_size": architecture.hidden_size}
    sizes["layers"] = len(architecture.layers)
    for prefix, group in architecture.linears():
        for linear in group.members if prefix else ():
            name = prefix.removeprefix(f"{architecture.body}.") + linear.module
            sizes[f"the shape of {name}"] = [linear.out_features, linear.inputs.total]
    return sizes


def _require_comparable(model: PlannedModel, reference_model: PlannedModel) -> None:
    plan, reference = model.plan, reference_model.plan
    name, reference_name = plan.checkpoint.name, reference.checkpoint.name
    cure = f"Name the 16-bit model that {name} was made from."
    if any(product.scheme for product in reference.products()):
        raise ValueError(f"The reference, {reference_name}, is FP8 itself. {cure}")
    sizes, reference_sizes = _sizes(model.architecture), _sizes(reference_model.architecture)
    for size in sizes | reference_sizes:
        if (ours := sizes.get(size)) != (theirs := reference_sizes.get(size)):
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
    scratch = Path(tempfile.gettempdir())
    needed = sum(map(len, windows)) * vocab_size * 4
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
        fp8_attention=options.fp8_attention,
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
