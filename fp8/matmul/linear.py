"""A linear layer with an FP8 weight."""

import operator
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Self

import torch
from torch import Tensor, nn

from fp8.matmul.backends.base import FEW_ROWS, ProductSpec
from fp8.matmul.dispatch import Choice, choose_backend, require_backend_name
from fp8.numbers.formats import E4M3, FP8_DTYPES, clear_minus_zero, largest
from fp8.numbers.product import Product
from fp8.numbers.quantize import require_usable_scale
from fp8.numbers.rounding import Activations, Rounding
from fp8.numbers.rows import finish, quantize
from fp8.numbers.scaled_tensor import Granularity, ScaledTensor, checked_block_shape


class Fp8Linear(nn.Module):
    """`x @ weight.dequantize().T + bias`, for inference, with `x` rounded to FP8 first.

    `activations` is the granularity of that rounding, or None to leave `x` as it is. An `input_scale` makes the
    rounding static. `scale_upper_bound` and `power_of_two` act on computed scales as in `fp8_quantize`.
    `activation_dtype` defaults to the weight's format. The weight and bias are frozen, and the gradient of `x`
    passes straight through its rounding.
    """

    weight: Tensor
    weight_scale: Tensor
    input_scale: Tensor | None
    bias: Tensor | None

    def __init__(
        self,
        weight: ScaledTensor,
        bias: Tensor | None = None,
        *,
        activations: Granularity | None = "row",
        input_scale: Tensor | float | None = None,
        scale_upper_bound: Tensor | float | None = None,
        backend: str = "auto",
        power_of_two: bool = False,
        activation_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(weight, ScaledTensor) or weight.data.ndim != 2 or not weight.data.numel():
            raise ValueError("weight must be a ScaledTensor of shape [out, in]. Make one with fp8_quantize.")
        self.out_features, self.in_features = weight.data.shape
        if bias is not None and bias.shape != (self.out_features,):
            raise ValueError(f"bias has shape {list(bias.shape)}. Pass one value per output: [{self.out_features}].")
        if activations not in (None, "tensor", "row"):
            activations = checked_block_shape(activations)
        if scale_upper_bound is not None and not float(scale_upper_bound) > 0:
            raise ValueError(f"scale_upper_bound is {scale_upper_bound}. Pass a positive number, or None for no bound.")
        if input_scale is not None:
            input_scale = _checked_input_scale(input_scale, activations).to(weight.data.device)
            activations = "tensor"
        require_backend_name(backend)
        self.register_buffer("weight", weight.data.contiguous())
        self.register_buffer("weight_scale", weight.scale.contiguous())
        self.register_buffer("input_scale", input_scale)
        self.register_buffer("bias", None if bias is None else bias.detach().to(weight.data.device).contiguous())
        self._block_shape = weight.block_shape
        self._activations = activations
        self._activation_dtype = activation_dtype or weight.data.dtype
        self._upper_bound = None if scale_upper_bound is None else float(scale_upper_bound)
        self._power_of_two = power_of_two
        self._backend = backend
        self._bound: dict[torch.dtype, tuple[BoundLinear, tuple[Tensor | None, ...]]] = {}
        largest(self._activation_dtype)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1:] != (self.in_features,) or x.device != self.weight.device:
            raise ValueError(
                f"This layer takes [..., {self.in_features}] on {self.weight.device}, "
                f"but x is {list(x.shape)} on {x.device}. Reshape or move x."
            )
        if not x.is_floating_point() or x.dtype in (*FP8_DTYPES, torch.float64):
            raise ValueError(f"x is {x.dtype}. Convert it to bfloat16, float16 or float32.")
        return _InputGradient.apply(x, self) if x.requires_grad and torch.is_grad_enabled() else self._multiply(x)

    def _multiply(self, x: Tensor) -> Tensor:
        if not x.numel():
            return x.new_empty(*x.shape[:-1], self.out_features)
        # Kernels launch on the current GPU, which need not be the one that holds x.
        with torch.cuda.device(x.device) if x.is_cuda else nullcontext():
            bound = self._bind(x.dtype)
            rows = x.detach().reshape(-1, self.in_features).contiguous()
            product = bound.multiply(quantize(rows, bound.rounding))
            return finish(product, x.dtype).view(*x.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        activations = "static" if self.input_scale is not None else self._activations
        return f"in_features={self.in_features}, out_features={self.out_features}, activations={activations}"

    def _bind(self, dtype: torch.dtype) -> "BoundLinear":
        bound, buffers = self._bound.get(dtype, (None, ()))
        # A caller may have assigned other tensors since, as torch.func.functional_call does.
        if bound is None or not all(map(operator.is_, buffers, self._buffers.values())):
            bound = BoundLinear(self, dtype)
            self._bound[dtype] = bound, tuple(self._buffers.values())
        return bound

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_bound": {}}  # Backends hold copies that are made for this device.

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # `.to(dtype)` casts every floating-point buffer. As integers, codes and scales only change device.
        exact = {name: tensor for name, tensor in self.named_buffers() if name != "bias"}
        for name, tensor in exact.items():
            setattr(self, name, tensor.view(torch.uint8 if name == "weight" else torch.int32))
        try:
            return super()._apply(fn, recurse)
        finally:
            for name, tensor in exact.items():
                setattr(self, name, getattr(self, name).view(tensor.dtype))
            self._bound.clear()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        stored = state_dict.get(prefix + "weight")
        if stored is not None and stored.dtype != self.weight.dtype:
            raise ValueError(
                f"{prefix}weight is {stored.dtype}, and copying it into {self.weight.dtype} would change it. "
                "Build the layer from a ScaledTensor of that weight."
            )
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        self._bound.clear()


class _InputGradient(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor, layer: Fp8Linear) -> Tensor:
        return layer._multiply(x).detach()  # As a view, it could not be changed in place.

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Fp8Linear], output: Tensor) -> None:
        layer = inputs[1]
        ctx.weight = ScaledTensor(layer.weight, layer.weight_scale, layer._block_shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return (gradient.float() @ ctx.weight.dequantize()).to(gradient.dtype), None


def prepare(
    layer: Fp8Linear, dtype: torch.dtype, experts: int = 0, batch_invariant: bool = False
) -> tuple[Choice, ScaledTensor, Rounding | None]:
    """The backends for a layer, with its weight and its input's rounding in the form that its device takes."""
    weight = ScaledTensor(layer.weight, layer.weight_scale, layer._block_shape)
    asked = ProductSpec(
        layer.out_features // (experts or 1),
        layer.in_features,
        layer.weight.dtype,
        weight.granularity,
        layer._activations,
        layer._activation_dtype,
        dtype,
        experts,
        batch_invariant,
    )
    choice = choose_backend(asked, layer.weight.device, layer._backend)
    spec = choice.spec
    input_scale, limit = layer.input_scale, largest(spec.activation_dtype)
    if spec.weight_dtype != asked.weight_dtype:
        # A byte is worth half as much in e4m3fnuz. A copy would double the memory of a model while it is built.
        clear_minus_zero(layer.weight)
        weight = ScaledTensor(layer.weight.view(spec.weight_dtype), weight.scale * 2, weight.block_shape)
        input_scale, limit = None if input_scale is None else input_scale * 2, largest(E4M3) / 2
    if spec.activations is None:
        return choice, weight, None
    bounds = (layer._upper_bound, layer._power_of_two)
    return choice, weight, Rounding(spec.activations, spec.activation_dtype, limit, input_scale, *bounds)


class BoundLinear:
    """A layer with its backends chosen. Callers that fuse operations round its input and finish its product."""

    def __init__(self, layer: Fp8Linear, dtype: torch.dtype, batch_invariant: bool = False) -> None:
        self.choice, weight, self.rounding = prepare(layer, dtype, batch_invariant=batch_invariant)
        names = (self.choice.few_rows, self.choice.many_rows)
        backends = {name: self.choice.build(name, weight, layer.bias) for name in set(names)}
        self._few_rows, self._many_rows = (backends[name] for name in names)

    def multiply(self, x: Activations) -> Product:
        rows = x.data.shape[0]
        return (self._few_rows if rows <= FEW_ROWS else self._many_rows).multiply(x)

    def precede(self, weight: Tensor) -> None:
        self._few_rows.precede(weight)


def _checked_input_scale(scale: Tensor | float, activations: Granularity | None) -> Tensor:
    scale = torch.as_tensor(scale).detach().float()
    if activations is None:
        raise ValueError("A weight-only layer would ignore input_scale. Drop it, or set activations.")
    if scale.numel() != 1:
        raise ValueError(f"input_scale has shape {list(scale.shape)}. Pass one number for the whole input.")
    require_usable_scale(scale.cpu(), "input_scale")
    return scale.reshape(1, 1)
