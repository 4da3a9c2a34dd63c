import pytest
import torch

from checkpoints import relative_error
from fp8 import Fp8Linear, fp8_quantize
from fp8.matmul.linear import BoundLinear
from fp8.numbers.kernels import rows as row_kernel
from fp8_server.model.blocks.projection import KernelDense, Quantized, multiply_together
from numerics import KERNEL_DTYPE, ON_GPU, randn, real_values


@pytest.mark.parametrize(
    ("rows", "size"), [(3, 128), pytest.param(1, 5120, marks=ON_GPU), pytest.param(32, 5120, marks=ON_GPU)]
)
def test_a_narrow_product_beside_a_wide_one_sees_each_new_input(device, rows, size):
    weight = fp8_quantize(randn(size, size).to(device) / size**0.5, granularity=(128, 128))
    wide = Quantized(BoundLinear(Fp8Linear(weight, activations=(1, 128), backend="triton"), KERNEL_DTYPE))
    narrow = KernelDense(gates := randn(96, size, seed=1).to(device, KERNEL_DTYPE), None)
    inputs = [randn(rows, size, seed=2).to(device, KERNEL_DTYPE)]

    def chain():
        del inputs[1:]
        steps = []
        for _ in range(4):
            rounded = row_kernel.quantize(inputs[-1], wide.rounding)
            small, large = multiply_together(narrow, inputs[-1], wide, rounded)
            inputs.append(row_kernel.finish(large, KERNEL_DTYPE))
            steps.append((rounded, small))
        return steps

    steps = chain()
    if device.type == "cuda":  # Only in a graph do launches come fast enough to overlap.
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            steps = chain()
        graph.replay()
        inputs[0].neg_()
        graph.replay()

    for x, following, (rounded, small) in zip(inputs, inputs[1:], steps, strict=False):
        assert relative_error(small.finish(torch.float32), x.double() @ gates.double().T) < 1e-5
        assert relative_error(following, real_values(rounded) @ real_values(weight).T) < 0.003
