"""One product for a whole stack of experts, in which each row meets only its own expert's weight."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import linear

from fp8.matmul.backends.base import ProductSpec
from fp8.matmul.backends.reference import ReferenceBackend
from fp8.matmul.linear import Fp8Linear, prepare
from fp8.matmul.routing import Routing
from fp8.numbers.rounding import Activations, Rounding, real_values
from fp8.numbers.scaled_tensor import ScaledTensor

_Multiply = Callable[[Activations, Routing, bool], Tensor]


class ExpertProduct:
    """The experts' weights lie one below the other: [experts * out, in]."""

    def __init__(self, multiply: _Multiply, rounding: Rounding | None = None) -> None:
        self._multiply = multiply
        self.rounding = rounding

    @property
    def rounds_by_expert(self) -> bool:
        """Whether `rounding` has a stored scale for each expert, [experts, 1], which `quantize_by_choice` applies."""
        return self.rounding is not None and self.rounding.granularity == "row" and self.rounding.scale is not None

    @classmethod
    def fp8(
        cls,
        layer: Fp8Linear,
        experts: int,
        input_scales: Tensor | None,
        dtype: torch.dtype,
        batch_invariant: bool = False,
    ) -> Self:
        """`layer` holds the stack, and rounds its input per row where there are `input_scales` [experts]."""
        choice, weight, rounding = prepare(layer, dtype, experts, batch_invariant)
        if rounding is not None and input_scales is not None:
            factor = 1 if weight.data.dtype == layer.weight.dtype else 2  # As for the weight's scales.
            rounding = replace(rounding, scale=input_scales.view(experts, 1) * factor)
        build = _kernel if choice.few_rows == "triton" else _Reference
        return cls(build(choice.spec, weight), rounding)

    @classmethod
    def dense(cls, weight: Tensor, experts: int, backend: str, batch_invariant: bool = False) -> Self:
        rows, cols = weight.shape
        dtype = weight.dtype
        spec = ProductSpec(rows // experts, cols, dtype, "tensor", None, dtype, dtype, experts, batch_invariant)
        in_triton = backend == "triton" or (weight.is_cuda and backend != "reference")
        return cls((_kernel if in_triton else _Reference)(spec, weight))

    def multiply(self, x: Activations, routing: Routing, *, weighted: bool) -> Tensor:
        """[choices, tokens, out], from `x` with a row for each token or for each pair."""
        return self._multiply(x, routing, weighted)


def _kernel(spec: ProductSpec, weight: ScaledTensor | Tensor) -> _Multiply:
    from fp8.matmul.kernel import Matmul  # A CPU build of torch brings no Triton.

    return Matmul(spec, weight, None).by_expert


class _Reference:
    """An expert at a time."""

    def __init__(self, spec: ProductSpec, weight: ScaledTensor | Tensor) -> None:
        self._spec = spec
        self._experts = [_expert(spec, weight, index) for index in range(spec.experts)]

    def __call__(self, x: Activations, routing: Routing, weighted: bool) -> Tensor:
        inputs = real_values(x)
        chosen = routing.experts.view(-1)
        inputs = inputs.repeat(chosen.shape[0] // inputs.shape[0], 1)
        sums = torch.zeros(chosen.shape[0], self._spec.out_features, dtype=torch.float32, device=chosen.device)
        if chosen.is_cpu:
            for index in chosen.unique().tolist():
                sums[chosen == index] = self._experts[index](inputs[chosen == index]).float()
        else:  # Selecting rows would wait for the device, which a CUDA graph cannot do.
            for index, expert in enumerate(self._experts):
                sums = torch.where(chosen[:, None] == index, expert(inputs), sums)
        sums = sums.unflatten(0, routing.experts.shape)
        return sums * routing.weights[..., None] if weighted else sums


def _expert(spec: ProductSpec, weight: Any, index: int) -> Callable[[Tensor], Tensor]:
    data = weight.data[index * spec.out_features : (index + 1) * spec.out_features]
    if not isinstance(weight, ScaledTensor):
        return lambda x: linear(x, data)
    scale = weight.scale if weight.granularity == "tensor" else weight.scale.chunk(spec.experts)[index]
    backend = ReferenceBackend(spec, ScaledTensor(data, scale, weight.block_shape), None)
    return lambda x: backend.multiply(x).parts[0]
