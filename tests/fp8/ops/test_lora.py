from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fp8 import Fp8Linear, fp8_quantize
from fp8.matmul.linear import BoundLinear
from fp8.numbers.kernels import rows as row_kernel
from fp8.numbers.product import Product
from fp8.numbers.rounding import Rounding
from fp8.ops.activations import SWIGLU, activate_torch
from fp8.ops.lora import add_updates_torch, gated_kernel, kernel
from fp8.ops.lora.operands import LoraStack, lora_tiles
from numerics import E4M3, INPUT_DTYPES, KERNEL_DTYPE, ON_GPU, randn, same_bytes

SLOTS = 3


@given(st.integers(1, 700), st.integers(1, 9), st.integers(0, 2**32 - 1))
def test_every_row_is_in_one_tile_of_its_slot_and_the_shape_follows_the_counts_alone(rows, slots, seed):
    rng = np.random.default_rng(seed)
    of_rows = rng.choice(np.arange(-1, slots), rows, p=rng.dirichlet([0.3] * (slots + 1)))

    tiles = lora_tiles(of_rows, slots)

    found = sorted((row, tile[0]) for tile in tiles.tolist() for row in tile[1:] if row >= 0)
    assert found == list(enumerate(of_rows)) and tiles.shape == lora_tiles(of_rows * 0, slots).shape


@pytest.mark.parametrize("dtype", INPUT_DTYPES)
@pytest.mark.parametrize(
    ("rows", "inputs", "widths", "most_rank", "scaled"),
    [
        (1, 64, (48,), 8, False),
        (21, 600, (130, 4, 40), 40, False),
        (270, 300, (520, 24), 16, True),
        pytest.param(32, 4096, (4096, 1024, 1024), 16, False, marks=ON_GPU),
        pytest.param(200, 4096, (14336, 14336), 64, True, marks=ON_GPU),
        pytest.param(1100, 14336, (4096,), 16, True, marks=ON_GPU),
    ],
)
def test_each_row_gets_its_own_adapters_update(device, dtype, rows, inputs, widths, most_rank, scaled, monkeypatch):
    stack = LoraStack.allocate(SLOTS, most_rank, inputs, widths, dtype, device)
    for stale in (stack.a, stack.b):
        stale.fill_(torch.nan)
    x = randn(rows, inputs).to(dtype)
    of_rows = np.random.default_rng(0).integers(-1, SLOTS, rows) if rows > 1 else np.zeros(1, int)
    parts = randn(1 if scaled else 2, rows, sum(widths), seed=1).to(dtype if scaled else torch.float32)
    row_scale, column_scale = randn(rows, 1).abs(), randn(sum(widths), 1).clamp(min=0)
    wanted = parts.double().sum(0) * (row_scale * column_scale.T if scaled else 1) + 1
    # The second slot has a lower rank and leaves its first module alone. The third leaves all of them alone.
    for slot, ranks in enumerate([[most_rank] * len(widths), [0] + [3] * (len(widths) - 1), [0] * len(widths)]):
        updates = []
        for index, (rank, columns) in enumerate(zip(ranks, stack.columns(), strict=True)):
            a = (randn(rank, inputs, seed=10 * slot + index) / inputs**0.5).to(dtype)
            b = (randn(widths[index], rank, seed=index) / max(rank, 1) ** 0.5).to(dtype)
            updates.append((a, b, 0.5 + index) if rank else None)
            wanted[of_rows == slot, columns] += (
                (0.5 + index) * x[of_rows == slot].double() @ (b.double() @ a.double()).T
            )
        stack.fill(slot, updates)
    tiles = torch.from_numpy(lora_tiles(of_rows, SLOTS)).to(device)
    scales = (row_scale.to(device), column_scale.to(device)) if scaled else (None, None)

    height = tiles.shape[1] - 1
    orders = [(kernel.add_updates, first) for first in {kernel.TILINGS[height].shrinks_first, True}]

    for add_updates, shrinks_first in [(add_updates_torch, True), *orders]:
        monkeypatch.setitem(kernel.TILINGS, height, kernel.TILINGS[height]._replace(shrinks_first=shrinks_first))
        base = Product(parts.to(device, copy=True), *scales, torch.ones(sum(widths), device=device), not scaled)
        result = add_updates(lambda base=base: base, x.to(device), stack, tiles).finish(torch.float32)

        # The shrunk rows and the result are each rounded once.
        errors = (result.cpu() - wanted).norm(dim=1) / wanted.norm(dim=1)
        assert errors.max() < max(torch.finfo(dtype).eps, 1e-5)


@pytest.mark.parametrize(
    ("rows", "size"), [(3, 128), pytest.param(1, 4096, marks=ON_GPU), pytest.param(32, 4096, marks=ON_GPU)]
)
def test_working_beside_the_base_product_changes_no_bit(device, rows, size):
    weight = fp8_quantize(randn(size, size).to(device) / size**0.5, granularity="row")
    layer = BoundLinear(Fp8Linear(weight, backend="triton"), KERNEL_DTYPE)
    rounding = replace(layer.rounding, kept_as=KERNEL_DTYPE)
    stack = LoraStack.allocate(SLOTS, 16, size, (size,), KERNEL_DTYPE, device)
    for slot in range(SLOTS):
        stack.fill(slot, [(randn(16, size, seed=slot) / size**0.5, randn(size, 16, seed=slot) / 8, 1.0)])
    tiles = torch.from_numpy(lora_tiles(np.arange(rows) % SLOTS, SLOTS)).to(device)
    first = randn(rows, size).to(device, KERNEL_DTYPE)

    def chain(multiply):
        x = first
        for _ in range(4):
            kept = row_kernel.quantize(x, rounding)
            product = kernel.add_updates(lambda kept=kept: multiply(kept), kept.unrounded, stack, tiles)
            x = row_kernel.finish(product, KERNEL_DTYPE)
        return x

    wanted = chain(lambda x: Product(layer.multiply(x).parts.clone()))
    found = chain(layer.multiply)
    if device.type == "cuda":  # Only in a graph do launches come fast enough to overlap.
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            found = chain(layer.multiply)
        graph.replay()

    assert torch.equal(found, wanted)


@pytest.mark.parametrize(
    ("rows", "widths", "rank", "biased"),
    [
        pytest.param(260, (40, 40), 4, False, marks=pytest.mark.slow),
        pytest.param(260, (1100,), 20, False, marks=pytest.mark.slow),
        pytest.param(260, (40, 40), 4, True, marks=pytest.mark.slow),
        pytest.param(1100, (14336, 14336), 16, False, marks=ON_GPU),
    ],
)
def test_an_activation_that_joins_the_expansion_sees_the_updated_sums(device, rows, widths, rank, biased):
    stack, outputs = LoraStack.allocate(SLOTS, rank, 64, widths, KERNEL_DTYPE, device), sum(widths)
    stack.b.fill_(torch.nan)
    for slot, own in enumerate((rank, 2)):
        pairs = [
            (randn(own, 64, seed=at) / 8, randn(width, own, seed=at) / 4, 1 + at) for at, width in enumerate(widths)
        ]
        stack.fill(slot, pairs)
    tiles = torch.from_numpy(lora_tiles(np.arange(rows) % (SLOTS + 1) - 1, SLOTS)).to(device)
    x, sums = (randn(rows, size).to(device, KERNEL_DTYPE) for size in (64, outputs))
    steps = [(0.5 + randn(*shape).abs()).to(device) for shape in ((rows, 1), (outputs, 1), (outputs,))]
    rounding = Rounding("row", E4M3, 448.0, kept_as=KERNEL_DTYPE)

    def multiply():
        return Product(sums[None].clone(), *steps[: 2 + biased])

    found = gated_kernel.activate_updated(multiply, x, stack, tiles, SWIGLU, rounding)

    wanted = activate_torch(add_updates_torch(multiply, x, stack, tiles), SWIGLU, torch.float32, None)
    for values, limit in ((found.unrounded, 2 * torch.finfo(KERNEL_DTYPE).eps), (found.dequantize(), 2**-4)):
        assert ((values - wanted).norm(dim=1) / wanted.norm(dim=1)).max() < limit


@pytest.mark.parametrize("granularity", ["row", (1, 32), (1, 48)])
def test_a_rounding_can_keep_its_input_and_rounds_no_differently(device, granularity):
    x = randn(3, 96).to(device, KERNEL_DTYPE)
    plain = Rounding(granularity, E4M3, 448.0).apply(x)
    keeping = Rounding(granularity, E4M3, 448.0, kept_as=KERNEL_DTYPE)

    for kept in (keeping.apply(x), row_kernel.quantize(x, keeping)):
        assert torch.equal(kept.unrounded, x) and same_bytes(kept.data, plain.data)
