import pytest
import torch

from checkpoints import CHECKPOINTS, relative_error
from fp8 import Fp8Linear, fp8_quantize
from fp8.matmul.linear import BoundLinear
from fp8.numbers.kernels import rows as row_kernel
from fp8_loaders.files.checkpoint import open_checkpoint
from fp8_server.engine.options import EngineOptions
from fp8_server.engine.workers.start import start_engine
from fp8_server.model.blocks.projection import KernelDense, Quantized, multiply_together
from fp8_server.model.planning import plan_model
from numerics import KERNEL_DTYPE, ON_GPU, randn, real_values, same_bytes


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


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        (
            "ct-static",
            {
                "0.output": "0.gate_up",
                "0.gate_up": "0.down",
                "0.down": "1.qkv",
                "1.output": "1.gate_up",
                "1.gate_up": "1.down",
            },
        ),
        ("families/qwen3_5_moe", {}),
    ],
)
def test_a_product_has_a_successor_unless_attention_or_experts_come_between(name, wanted):
    architecture = plan_model(open_checkpoint(str(CHECKPOINTS / name)), None).architecture

    assert architecture.successors() == {f"model.layers.{a}": f"model.layers.{b}" for a, b in wanted.items()}


@ON_GPU
@pytest.mark.parametrize("slots", [None, 1])
def test_a_decoders_product_fetches_the_very_weight_that_the_next_one_reads(slots, device):
    options = EngineOptions(str(CHECKPOINTS / "ct-block"), enforce_eager=True, max_batch_size=2, max_loras=slots)
    mlp = start_engine(options)._runner.decoder._for_all_rows[1].module
    gate_up, down = ((each._base if slots else each)._layer._few_rows._matmul for each in (mlp._gate_up, mlp._down))

    assert gate_up._following.data_ptr() == down._weight[0].data_ptr()
    assert gate_up._following_bytes == down._weight[0].nbytes


@ON_GPU
@pytest.mark.parametrize("rows", [1, 32])
@pytest.mark.parametrize(("size", "offset"), [(48, 0), (100_001, 0), (20 << 20, 0), (20 << 20, 3)])
def test_fetching_any_following_weight_leaves_a_product_unchanged(rows, size, offset, device):
    weight = fp8_quantize(randn(28672, 1024).to(device), granularity="row")
    layer = BoundLinear(Fp8Linear(weight, backend="triton"), KERNEL_DTYPE)
    x = row_kernel.quantize(randn(rows, 1024).to(device, KERNEL_DTYPE), layer.rounding)
    alone = layer.multiply(x).parts

    layer.precede(torch.zeros(size, dtype=torch.uint8, device=device)[offset:])

    assert same_bytes(layer.multiply(x).parts, alone)
