"""What a load plan holds and how it will run: one report for `inspect`, the start-up log and /info."""

import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from fp8.matmul.backends.base import ProductSpec
from fp8.matmul.dispatch import choose_backend, require_backend_name
from fp8.numbers.scaled_tensor import Granularity
from fp8.ops.attention.kv_cache import PAGE_SIZE
from fp8_loaders.dialects.description import Scheme
from fp8_loaders.errors import printable
from fp8_loaders.memory import format_bytes
from fp8_loaders.placement import device_warnings
from fp8_loaders.plan.fusion import ProductPlan
from fp8_loaders.plan.linears import LinearPlan, describe_granularity
from fp8_loaders.plan.load_plan import LoadPlan, some_of
from fp8_server.model.blocks.experts import Experts
from fp8_server.model.blocks.projection import Execution
from fp8_server.model.blocks.state import RecurrentState, Storage
from fp8_server.model.blocks.weights import Role
from fp8_server.model.planning import PlannedModel

SUMMARY_VERSION = 1
_FP8_CACHE = "fp8_e4m3fn"
_COMPUTED_KV_SCALES = "computed per token and head"
_LAYER = r"\.layers\.(\d+)\.(.+)"
_OWNERS = {".experts.": "experts' ", ".shared_expert": "shared "}
_LABEL_WIDTH = 13
_LINE_WIDTH = 110


def uses_fp8_cache(plan: LoadPlan, kv_cache_dtype: str) -> bool:
    if kv_cache_dtype not in ("auto", _FP8_CACHE, "model"):
        raise ValueError(f"The KV cache dtype is {kv_cache_dtype!r}. Use auto, {_FP8_CACHE} or model.")
    return kv_cache_dtype == _FP8_CACHE or (
        kv_cache_dtype == "auto" and (bool(plan.kv_scales) or plan.declares_fp8_cache)
    )


def summarize(
    model: PlannedModel, execution: Execution, kv_cache_dtype: str = "auto", asked_device: str = "cpu"
) -> dict[str, Any]:
    """JSON data. docs/checkpoints.md describes the fields."""
    plan = model.plan
    device = execution.device
    dtype = execution.dtype
    require_backend_name(execution.backend)
    by_treatment: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    unquantized = []
    absorbed = {prefix + group.name for prefix, group in model.architecture.linears() if group.role == Role.ABSORBED}
    for name, product in ((name, product) for name, products in plan.linears.items() for product in products):
        if product.scheme is None:
            unquantized += [part.module for part in product.parts]
            continue
        spec = _spec(product, product.scheme, dtype, execution.weight_only)
        served, backend = None, "latent attention's own kernels"
        if name not in absorbed:
            choice = choose_backend(replace(spec, batch_invariant=execution.batch_invariant), device, execution.backend)
            served, backend = choice.spec.activations, choice.describe()
        for part in product.parts:
            assert part.scheme is not None
            activations = _activations(part, part.scheme, spec.activation_dtype, served)
            by_treatment[_weights(part, part.scheme, product), activations, backend].append(part.module)

    kv_cache = _kv_cache(model, Storage(device, dtype, uses_fp8_cache(plan, kv_cache_dtype), model.shard))
    blocks = (branch.block for _, branch in model.architecture.branches())
    experts = next((block for block in blocks if isinstance(block, Experts)), None)
    warnings = [*device_warnings(asked_device), *plan.warnings]
    if bare := [str(layer["layer"]) for layer in kv_cache["layers"] if layer["scales"] == _COMPUTED_KV_SCALES]:
        layers = "any layer" if len(bare) == len(kv_cache["layers"]) else f"layer {some_of(bare)}"
        warnings.append(f"The checkpoint has no KV scales for {layers}, so each token and head gets its own.")
    return {
        "version": SUMMARY_VERSION,
        "model": plan.checkpoint.name,
        "sha": plan.checkpoint.sha,
        "fingerprint": None,  # Known once the weights are loaded.
        "family": plan.checkpoint.config["model_type"],
        "dialect": plan.dialect,
        "device": str(device),
        "dtype": _name(dtype),
        "ranks": model.shard.size,
        "experts": experts and {"count": experts.rule.experts, "per_token": experts.rule.choices},
        "fp8_layers": [
            {"weights": weights, "activations": activations, "backend": choice, "modules": list(dict.fromkeys(modules))}
            for (weights, activations, choice), modules in by_treatment.items()
        ],
        "unquantized_layers": list(dict.fromkeys(unquantized)),
        "unfused": [name for name, products in plan.linears.items() if len(products) > 1],
        "kv_cache": kv_cache,
        "recurrent_state": _recurrent_state(model, Storage(device, dtype, shard=model.shard)),
        "skipped": dict(plan.skipped),
        "weight_bytes": plan.nbytes(dtype),
        "least_memory_bytes": plan.least_memory(device, dtype),
        "warnings": warnings,
    }


def _spec(product: ProductPlan, scheme: Scheme, dtype: torch.dtype, weight_only: bool) -> ProductSpec:
    rows, cols = product.shape
    activations = None if weight_only else scheme.activations
    activation_dtype = scheme.activation_dtype or product.code_dtype
    formats = (product.code_dtype, product.granularity, activations, activation_dtype, dtype)
    return ProductSpec(rows // (product.experts or 1), cols, *formats, product.experts)


def _weights(part: LinearPlan, scheme: Scheme, product: ProductPlan) -> str:
    assert scheme.weights is not None
    source = f"from {_last_word(part.weight_scale_name)}" if part.weight_scale_name else "computed while loading"
    return f"{_name(product.code_dtype)}, scales {describe_granularity(scheme.weights)} {source}"


def _activations(part: LinearPlan, stored: Scheme, dtype: torch.dtype, served: Granularity | None) -> str:
    if served is None:
        return "not quantized" + (f"; {_last_word(part.input_scale_name)} is unused" if part.input_scale_name else "")
    if part.input_scale_name:
        return f"{_name(dtype)}, static scale from {_last_word(part.input_scale_name)}"
    details = [_name(dtype), "scales computed per token" + (f" and {served[1]} features" if served != "row" else "")]
    if stored.activations != served:
        details.append("not across tokens as exported, so that requests cannot affect each other")
    if stored.upper_bound:
        details.append(f"largest value capped at {stored.upper_bound:g}")
    if stored.power_of_two:
        details.append("rounded up to powers of two")
    return ", ".join(details)


def _kv_cache(model: PlannedModel, storage: Storage) -> dict[str, Any]:
    fp8 = storage.fp8
    layers = []
    page_bytes = 0
    for prefix, state in model.architecture.kv_states().items():
        stored = model.plan.kv_scales.get(prefix)
        index = int(re.findall(_LAYER, prefix)[0][0])
        if not fp8:
            scales = "stored but unused" if stored else "not needed"
        elif stored and not stored.names:
            scales = "1, as the format implies"
        elif stored:
            names = " and ".join(name.removeprefix(f"{prefix}.") for name in stored.names)
            scales = f"per {'head' if stored.per_head else 'tensor'} from {names}"
        else:
            scales = _COMPUTED_KV_SCALES
        layers.append({"layer": index, "from_checkpoint": fp8 and stored is not None, "scales": scales})
        page_bytes += state.unit_bytes(storage, stored is not None)
    return {
        "dtype": _FP8_CACHE if fp8 else _name(storage.dtype),
        "bytes_per_token": page_bytes // PAGE_SIZE,
        "layers": layers,
    }


def _recurrent_state(model: PlannedModel, storage: Storage) -> dict[str, Any] | None:
    states = [state for state in model.architecture.states().values() if isinstance(state, RecurrentState)]
    if not states:
        return None
    size = sum(state.unit_bytes(storage, False) for state in states)
    return {"dtype": _name(states[0].dtype), "layers": len(states), "bytes_per_sequence": size}


def render(summary: dict[str, Any]) -> str:
    """The summary as a short plain-text table."""
    revision = f" at {summary['sha'][:12]}" if summary["sha"] else ""
    rows = [("Model", f"{summary['model']}{revision} ({summary['family']})"), ("Dialect", summary["dialect"])]
    if experts := summary["experts"]:
        rows.append(("Experts", f"{experts['count']} in a layer, of which each token uses {experts['per_token']}"))
    if summary["ranks"] > 1:
        rows.append(("Ranks", f"{summary['ranks']}. The figures are the first's, which alone has the embeddings"))
    for group in summary["fp8_layers"]:
        rows.append(("FP8 layers", f"{len(group['modules'])}: {_condensed(group['modules'])}"))
        rows += [(f"  {key}", group[key]) for key in ("weights", "activations", "backend")]
    others = ", ".join(filter(None, ["embeddings, norms", _condensed(summary["unquantized_layers"])]))
    rows.append((f"In {summary['dtype']}", others))
    if summary["unfused"]:
        rows.append(("Unfused", f"{_condensed(summary['unfused'])} (their parts differ in format or input scale)"))
    kv_cache = summary["kv_cache"]
    for scales, layers in _grouped((layer["scales"], layer["layer"]) for layer in kv_cache["layers"]).items():
        where = "" if len(layers) == len(kv_cache["layers"]) else f" in layers {_ranges(layers)}"
        rows.append(("KV cache", f"{kv_cache['dtype']}, scales {scales}{where}"))
    if state := summary["recurrent_state"]:
        size = format_bytes(state["bytes_per_sequence"])
        rows.append(
            ("Recurrent", f"{state['dtype']} state in {state['layers']} layers: {size} for each sequence or snapshot")
        )
    for reason, names in _grouped((reason, name) for name, reason in summary["skipped"].items()).items():
        rows.append(("Skipped", f"{some_of(names)}: {reason}"))
    weights, per_token = format_bytes(summary["weight_bytes"]), format_bytes(kv_cache["bytes_per_token"])
    weights += f" of weights on {summary['device']}"
    if summary["least_memory_bytes"] > summary["weight_bytes"]:
        weights += f" (at least {format_bytes(summary['least_memory_bytes'])} once widened)"
    rows.append(("Memory", f"{weights}, and {per_token} for each cached token"))
    if drafter := summary.get("drafter"):
        rows += _drafter_rows(drafter)
    rows += [("Warning", warning) for warning in summary["warnings"]]
    return "\n".join(_row(label, text) for label, text in rows)


def _drafter_rows(drafter: dict[str, Any]) -> list[tuple[str, str]]:
    if drafter["model"] is None:
        return [("Drafter", drafter["kind"])]
    counts = f"{len(drafter['fp8_layers'])} linear layers in FP8 and {len(drafter['unquantized_layers'])} others"
    text = f"{drafter['kind']} from {drafter['model']}: {counts}, {format_bytes(drafter['weight_bytes'])}"
    return [("Drafter", text), *(("Warning", f"The drafter: {warning}") for warning in drafter["warnings"])]


def _row(label: str, text: str) -> str:
    return textwrap.fill(
        printable(text),
        _LINE_WIDTH,
        initial_indent=f"{label:<{_LABEL_WIDTH}}  ",
        subsequent_indent=" " * (_LABEL_WIDTH + 2),
        break_long_words=False,
        break_on_hyphens=False,
    )


def _condensed(modules: list[str]) -> str:
    """Module names without their repetition: `q_proj, k_proj in layers 0-31; lm_head`."""
    matches = [(re.search(_LAYER, module), module) for module in modules]
    kinds = ((_kind(match[2]), int(match[1])) for match, _ in matches if match)
    layers_of = _grouped(dict.fromkeys(kinds))
    kinds_in = _grouped((_ranges(layers), kind) for kind, layers in layers_of.items())
    parts = [f"{', '.join(kinds)} in layer{'' if span.isdigit() else 's'} {span}" for span, kinds in kinds_in.items()]
    return "; ".join(parts + [module for match, module in matches if not match])


def _kind(module: str) -> str:
    return next((label for part, label in _OWNERS.items() if part in module), "") + _last_word(module)


def _ranges(numbers: list[int]) -> str:
    firsts = [number for number in numbers if number - 1 not in numbers]
    lasts = [number for number in numbers if number + 1 not in numbers]
    return ",".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True))


def _grouped(pairs: Iterable[tuple[str, Any]]) -> dict[str, list[Any]]:
    groups = defaultdict(list)
    for key, value in pairs:
        groups[key].append(value)
    return groups


def _last_word(name: str) -> str:
    return name.rpartition(".")[2]


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.").removeprefix("float8_")
