"""One linear module's stored tensors, checked against its slot and its scheme."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fp8.numbers.scaled_tensor import Granularity, scale_shape
from fp8_loaders.dialects.description import USE_FP8, Dialect, Scheme
from fp8_loaders.errors import CheckpointError, Problems
from fp8_loaders.files.dtypes import FLOATS, FP8_CODES
from fp8_loaders.files.headers import StoredTensor
from fp8_loaders.plan.inventory import EXPORT_AGAIN, Inventory
from fp8_loaders.plan.layout import LinearSlot
from fp8_loaders.weights import SharedInput

OUTPUT_LAYER = "lm_head"


@dataclass(frozen=True, slots=True, eq=False)
class LinearPlan:
    module: str
    weight: StoredTensor
    bias: StoredTensor | None
    scheme: Scheme | None = None  # None keeps the weight unquantized. Its `weights` is never None here.
    weight_scale: Tensor | None = None  # float32 [1, 1], [rows, 1] or a block grid; None if computed while loading.
    input_scale: float | None = None
    weight_scale_name: str | None = None
    input_scale_name: str | None = None
    expert: int | None = None
    router: bool = False
    small: bool = False
    columns: range | None = None  # Those of the stored weight that are loaded, if not all.
    shared_input: SharedInput | None = None

    @property
    def worth_quantizing(self) -> bool:
        return not (self.router or self.small) and self.module.rpartition(".")[2] != OUTPUT_LAYER


def plan_linear(slot: LinearSlot, dialect: Dialect, inventory: Inventory) -> LinearPlan:
    module, problems = slot.module, Problems()
    # Everything is taken first, so that one fault does not make the module's other tensors look stray.
    weight = inventory.take(f"{module}.{dialect.codes}") or inventory.take(f"{module}.weight")
    bias = inventory.take(f"{module}.bias") if slot.bias else None
    weight_scales = inventory.take_all(module, dialect.weight_scales)
    input_scales = inventory.take_all(module, dialect.input_scales)

    if slot.bias:
        with problems.gather():
            require_floats(f"{module}.bias", bias, (slot.out_features,))
    with problems.gather():
        shape = (slot.out_features, slot.in_features)
        if weight is None or weight.dtype not in FP8_CODES:
            plan = LinearPlan(module, require_floats(f"{module}.weight", weight, shape), bias)
            for scale in weight_scales + input_scales:
                problems.add(
                    f"{scale.name} scales a weight that is stored as {plan.weight.dtype}, not FP8. "
                    "Export the model again with its weights compressed."
                )
        else:
            _require_shape(weight, shape)
            plan = LinearPlan(module, weight, bias, scheme := _scheme(module, weight, dialect))
            with problems.gather():
                plan = _with_weight_scale(plan, scheme, _one(weight_scales, module, dialect.weight_scales), inventory)
            if scheme.static:
                plan = _with_input_scale(plan, _one(input_scales, module, dialect.input_scales), inventory)
            elif input_scales:
                problems.add(
                    f"{input_scales[0].name} is stored, but the config does not make this layer's activations static. "
                    "Correct the quantization config, or export the model again."
                )
    problems.raise_any()
    return replace(plan, expert=slot.expert, router=slot.router, small=slot.small)


def require_floats(name: str, tensor: StoredTensor | None, shape: tuple[int, ...]) -> StoredTensor:
    if tensor is None:
        raise CheckpointError(f"{name} is missing. Check that config.json and the weights are of the same model.")
    if tensor.dtype in FP8_CODES:
        raise CheckpointError(f"{name} is FP8, which only linear layers' weights may be. Export it in 16 bits.")
    if tensor.dtype not in FLOATS:
        kind = {"I8": "int8", "U8": "uint8 (packed 4-bit)", "I32": "int32 (packed)"}.get(tensor.dtype, tensor.dtype)
        raise CheckpointError(f"{tensor.name} is stored as {kind}, which is not supported. {USE_FP8}")
    _require_shape(tensor, shape)
    return tensor


def _require_shape(tensor: StoredTensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise CheckpointError(
            f"{tensor.name} has shape {list(tensor.shape)}, but config.json implies {list(shape)}. "
            "Check that config.json and the weights are of the same model."
        )


def _scheme(module: str, weight: StoredTensor, dialect: Dialect) -> Scheme:
    if scheme := dialect.scheme_of(module):
        return scheme
    raise CheckpointError(
        f"{weight.name} is FP8, but nothing says how it was quantized. Restore what the exporter wrote: "
        "quantization_config in config.json, hf_quant_config.json, or torchao's safetensors metadata."
    )


def _one(found: list[StoredTensor], module: str, spellings: tuple[str, ...]) -> StoredTensor:
    if not found:
        others = f" (also as {' or '.join(spellings[1:])})" if spellings[1:] else ""
        raise CheckpointError(
            f"{module}.{spellings[0]} is missing{others}, and this FP8 layer needs it. {EXPORT_AGAIN}"
        )
    if len(found) > 1:
        raise CheckpointError(f"{found[0].name} and {found[1].name} are two scales for one role. {EXPORT_AGAIN}")
    return found[0]


def _with_weight_scale(plan: LinearPlan, scheme: Scheme, stored: StoredTensor, inventory: Inventory) -> LinearPlan:
    values = inventory.scale(stored, exponent_bytes=scheme.power_of_two)
    granularity = _simplest(scheme.weights or ("tensor" if values.numel() == 1 else "row"), plan.weight.shape)
    rows, cols = scale_shape(torch.Size(plan.weight.shape), granularity)
    # Never by element count alone: [1, N] would be a scale per column. ModelOpt keeps the axes inside its blocks.
    spellings = [
        (rows, cols),
        (rows, 1, cols, 1),
        *([(rows,)] if cols == 1 else []),
        *([()] if rows == cols == 1 else []),
    ]
    if stored.shape not in spellings:
        raise CheckpointError(
            f"{stored.name} has shape {list(stored.shape)}, but a weight of {list(plan.weight.shape)} scaled "
            f"{describe_granularity(granularity)} needs {[rows, cols]}. Correct the quantization config, "
            "or export the model again."
        )
    return replace(
        plan,
        scheme=replace(scheme, weights=granularity),
        weight_scale=values.view(rows, cols),
        weight_scale_name=stored.name,
    )


def _simplest(granularity: Granularity, shape: tuple[int, ...]) -> Granularity:
    """torchao spells tensor and row scales as blocks."""
    if granularity == (1, shape[1]):
        return "row"
    return "tensor" if granularity == shape else granularity


def _with_input_scale(plan: LinearPlan, stored: StoredTensor, inventory: Inventory) -> LinearPlan:
    values = inventory.scale(stored)
    if values.numel() != 1:
        raise CheckpointError(f"{stored.name} has shape {list(stored.shape)}, but must be one number. {EXPORT_AGAIN}")
    # A weight scale of 0 only stands for zero weights, but inputs are divided by theirs.
    if values.item() == 0:
        raise CheckpointError(f"{stored.name} is 0, which inputs cannot be divided by. Calibrate the model again.")
    return replace(plan, input_scale=values.item(), input_scale_name=stored.name)


def describe_granularity(granularity: Granularity) -> str:
    return f"per {granularity}" if isinstance(granularity, str) else f"per {granularity[0]}x{granularity[1]} block"
