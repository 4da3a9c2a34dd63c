"""Products for batch invariance. cuBLAS promises no order of summing, so all that it will be asked is tried first."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fp8.matmul.backends.base import FEW_ROWS, ProductSpec
from fp8.matmul.backends.scaled_mm import ScaledMmBackend
from fp8.numbers.quantize import fp8_quantize
from fp8.numbers.rounding import without_kept
from fp8.numbers.scaled_tensor import ScaledTensor

TRIED_ROWS = (*range(32, 512, 32), *range(512, 10241, 128))
_DISTINCT_ROWS = 16  # Of a trial, which repeats them.


def tried_rows_for(rows: int) -> int:
    """The fewest that hold `rows`. More than the most are multiplied in pieces."""
    return TRIED_ROWS[bisect_left(TRIED_ROWS, rows)] if rows <= TRIED_ROWS[-1] else rows


class InvariantScaledMm(ScaledMmBackend):
    tried_rows: Sequence[int] = TRIED_ROWS

    def __init__(self, spec: ProductSpec, weight: ScaledTensor, bias: Tensor | None) -> None:
        if spec.weight_granularity == "tensor":
            # Left to the result's reader, since kernels could apply two scales in either order.
            spec = replace(spec, weight_granularity="row")
            weight = ScaledTensor(weight.data, weight.scale.expand(spec.out_features, 1).contiguous())
        super().__init__(spec, weight, bias)

    def _sums(self, x: ScaledTensor) -> Tensor:
        if len(x.data) <= TRIED_ROWS[-1]:
            return self._scaled_mm(x, tried_rows_for(len(x.data)))
        return torch.cat([self._scaled_mm(piece, TRIED_ROWS[-1]) for piece in _split(x, TRIED_ROWS[-1])])


class InvariantTriton(InvariantScaledMm):
    """For few rows: our kernel, which reads a weight sooner than cuBLAS, with its sums in the same order."""

    tried_rows = range(16, FEW_ROWS + 1, 16)  # These meet each of its tiles.

    def __init__(self, spec: ProductSpec, weight: ScaledTensor, bias: Tensor | None) -> None:
        super().__init__(spec, weight, bias)
        from fp8.matmul.kernel import Matmul  # A CPU build of torch brings no Triton.

        if spec.vector_scaled:
            spec = replace(spec, weight_granularity="tensor", activations="tensor")
        spec = replace(spec, batch_invariant=False, sums_in_order=True)
        self._matmul = Matmul(spec, self._operand, None, exact=self._sum_dtype == torch.float32)

    def _sums(self, x: ScaledTensor) -> Tensor:
        return self._matmul(without_kept(x)).parts[0]  # Only this variant was tried.

    def precede(self, weight: Tensor) -> None:
        self._matmul.precede(weight)


def order_failure(kind: type[InvariantScaledMm], spec: ProductSpec, device: torch.device) -> str | None:
    """Whether a row gets other bits than cuBLAS gives it in a small batch, at a size or place that `kind` will see."""
    weight, x = _trial_operands(spec, device)
    wanted = InvariantScaledMm(spec, weight, None).multiply(x).parts
    backend = kind(spec, weight, None)
    for rows in kind.tried_rows:
        copies = rows // _DISTINCT_ROWS
        scale = x.scale if x.granularity == "tensor" else x.scale.repeat(copies, 1)
        repeated = ScaledTensor(x.data.view(torch.uint8).repeat(copies, 1).view(x.data.dtype), scale, x.block_shape)
        if not backend.multiply(repeated).parts.view(copies, *wanted.shape[1:]).eq(wanted).all():
            return f"a batch of {rows} rows changed its bits"
    return None


def _trial_operands(spec: ProductSpec, device: torch.device) -> tuple[ScaledTensor, ScaledTensor]:
    assert spec.activations is not None
    generator = torch.Generator(device).manual_seed(0)
    weights, inputs = (
        torch.randn(rows, spec.in_features, generator=generator, device=device, dtype=spec.dtype)
        for rows in (spec.out_features, _DISTINCT_ROWS)
    )
    # Large products at both ends cancel. Otherwise the 16 bits of a result would seldom show another order of its sum.
    edge = -(-spec.in_features // 4)
    for operand, sign in ((weights, 1), (inputs, -1)):
        operand[:, edge:-edge] /= 64
        operand[:, -edge:] = sign * operand[:, :edge]
    return (
        fp8_quantize(weights, granularity=spec.weight_granularity, dtype=spec.weight_dtype),
        fp8_quantize(inputs, granularity=spec.activations, dtype=spec.activation_dtype),
    )


def _split(x: ScaledTensor, rows: int) -> list[ScaledTensor]:
    pieces = x.data.split(rows)
    scales = [x.scale] * len(pieces) if x.granularity == "tensor" else x.scale.split(rows)
    return [ScaledTensor._unchecked(data, scale, x.block_shape) for data, scale in zip(pieces, scales, strict=True)]
