"""A linear layer whose three products run in FP8."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from fp8.numbers.formats import FP8_DTYPES
from fp8.numbers.quantize import fp8_quantize
from fp8.numbers.scaled_tensor import Granularity, ScaledTensor
from fp8.training import ops
from fp8.training.history import History, Role
from fp8.training.recipes import Recipe
from fp8.training.state import keep_dtype


class TrainingLinear(nn.Module):
    """Takes over the parameters of `linear`. After `quantize_weight`, the weight is FP8 codes, as in a checkpoint."""

    weight_scale: Tensor | None
    weight_absmax: Tensor | None  # Of the values that were last written. It decides the next write's scale.

    def __init__(self, linear: nn.Linear, recipe: Recipe) -> None:
        super().__init__()
        self.out_features, self.in_features = linear.weight.shape
        self.recipe = recipe
        self.weight = linear.weight
        self.register_parameter("bias", linear.bias)
        self.register_buffer("weight_scale", None)
        self.register_buffer("weight_absmax", None)
        self.history = History(linear.weight.device) if recipe.delayed else None
        self._grad_dtype = linear.weight.dtype
        self.train(linear.training)

    def forward(self, x: Tensor) -> Tensor:
        x = ops.autocast(x)
        ops.require_trainable_dtype(x, "The input")
        if x.shape[-1:] != (self.in_features,) or not x.numel() or x.device != self.weight.device:
            raise ValueError(
                f"The input is {list(x.shape)} on {x.device}. "
                f"Pass at least one row of {self.in_features} features on {self.weight.device}."
            )
        history = self.history if self.training else None
        if history is not None:
            history.begin_forward()
        if self.weight_scale is not None:
            _refuse_data_parallel()
            if self.weight.grad_dtype != self._grad_dtype:
                self.weight.grad_dtype = self._grad_dtype  # Set here because a copy of a parameter forgets it.
        caster = _Caster(self.recipe, history, torch.is_grad_enabled())
        rows = x.reshape(-1, self.in_features)
        out = _Fp8Matmul.apply(rows, self.weight, self.weight_scale, self.bias, caster)
        return out.view(*x.shape[:-1], self.out_features)

    def served_weight(self) -> ScaledTensor:
        """The codes and scales that a forward in evaluation mode multiplies by."""
        if self.weight_scale is not None:
            return ScaledTensor(self.weight.detach().clone(), self.weight_scale.clone())
        return fp8_quantize(self.weight, granularity=self._granularity, dtype=ops.format_on(self.weight.device))

    def quantize_weight(self) -> None:
        """Replace the weight by FP8 codes. Scales are powers of two, so a later change of scale moves no value."""
        dtype = ops.format_on(self.weight.device)
        weight = fp8_quantize(self.weight, granularity=self._granularity, power_of_two=True, dtype=dtype)
        sizes = torch.maximum(self.weight.detach().abs(), weight.dequantize().abs())
        self.weight_absmax = sizes.amax(1 if self.recipe.per_axis else (0, 1), keepdim=True)
        self._grad_dtype = self.weight.dtype
        # The parameter stays the same object, so whatever holds it fails loudly and does not train a leftover.
        self.weight.grad = None
        self.weight.data, self.weight_scale = weight.data.contiguous(), weight.scale
        self.weight.grad_dtype = self._grad_dtype

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, bias={self.bias is not None}, recipe={self.recipe.name}"

    @property
    def _granularity(self) -> Granularity:
        return "row" if self.recipe.per_axis else "tensor"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        exact = () if self.weight_scale is None else (self.weight, self.weight.grad, *self.buffers(recurse=False))
        return super()._apply(keep_dtype(fn, exact), recurse)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.weight_scale is not None and not self.recipe.per_axis:
            destination[f"{prefix}weight_scale"] = self.weight_scale.view(1)  # The shape that checkpoints have.

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        # torch would convert one to the other, without the scale.
        stored = state_dict.get(f"{prefix}weight", self.weight)
        if stored.dtype != self.weight.dtype and (stored.dtype in FP8_DTYPES or self.weight_scale is not None):
            raise ValueError(
                f"{prefix}weight is stored as {stored.dtype}, but the layer holds {self.weight.dtype}. "
                "Load FP8 weights after making fp8.training.AdamW, and other weights before."
            )
        if (scale := state_dict.get(f"{prefix}weight_scale")) is not None:
            state_dict[f"{prefix}weight_scale"] = scale.reshape(-1, 1)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _refuse_data_parallel() -> None:
    if nn.parallel.DistributedDataParallel._get_active_ddp_module() is not None:
        raise ValueError(
            "DistributedDataParallel cannot average the gradients of FP8 weights. Use an optimizer of torch with it, "
            "or leave it out and all-reduce each parameter's grad before fp8.training.AdamW steps."
        )


@dataclass(frozen=True, slots=True, eq=False)
class _Caster:
    recipe: Recipe
    history: History | None
    grad_enabled: bool

    def __call__(
        self, x: Tensor, role: Role, plain: bool, transposed: bool, factors: Tensor | None = None
    ) -> tuple[ScaledTensor | None, ScaledTensor | None]:
        """Those of `x * factors` and `x.T` that are asked for, in FP8."""
        device_ops = ops.ops_for(x.device)
        history = self.history
        gradient_dtype = ops.format_on(x.device, self.recipe.gradient_dtype)
        dtype = gradient_dtype if role == Role.GRADIENT else ops.format_on(x.device)
        x = x.contiguous()
        if history is not None and history.passes:
            rows = columns = history.expected[role]
        else:
            rows, columns = device_ops.absmax(x, self.recipe.per_axis, factors)
        seen = None if history is None else history.seen[role]
        return device_ops.cast(x, dtype, rows if plain else None, columns if transposed else None, factors, seen)


class _Fp8Matmul(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, weight_scale: Tensor | None, bias: Tensor | None, cast: _Caster
    ) -> Tensor:
        inputs, inputs_t = cast(x, Role.INPUT, plain=True, transposed=cast.grad_enabled and ctx.needs_input_grad[1])
        if weight_scale is None:
            weights, _ = cast(weight, Role.WEIGHT, plain=True, transposed=False)
        else:
            weights = ScaledTensor._unchecked(weight, weight_scale, None)
        assert inputs is not None and weights is not None
        ctx.save_for_backward(*weights, *(inputs_t or ()))
        ctx.cast = cast
        ctx.weight_grad_dtype = (weight.grad_dtype if weight.is_leaf else None) or weight.dtype
        return ops.ops_for(x.device).matmul(inputs, weights, x.dtype, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        codes, scale, *inputs_t = ctx.saved_tensors
        needs_x, needs_weight, _, needs_bias, _ = ctx.needs_input_grad
        device_ops = ops.ops_for(grad.device)
        factors = None
        if ctx.cast.recipe.per_axis and needs_x:
            # The weight's scales vary along the axis that is now summed. Moved into the gradient, they let the
            # forward's codes serve again. Relative to their largest, they keep small gradients off the absmax floor.
            largest = scale.amax(0, keepdim=True)
            factors = (scale / largest).view(-1)
            scale = largest
        grad_x = grad_weight = None
        if needs_x or needs_weight:
            grads, grads_t = ctx.cast(grad, Role.GRADIENT, needs_x, needs_weight, factors)
            if needs_x:
                weights_t = ScaledTensor._unchecked(device_ops.transpose(codes), scale, None)
                grad_x = device_ops.matmul(grads, weights_t, grad.dtype)
            if needs_weight:
                columns = ScaledTensor._unchecked(inputs_t[0], inputs_t[1], None)
                grad_weight = device_ops.matmul(grads_t, columns, ctx.weight_grad_dtype)
            if ctx.cast.history is not None:
                ctx.cast.history.backward_ran = True
        return grad_x, grad_weight, None, grad.sum(0, dtype=torch.float32) if needs_bias else None, None
