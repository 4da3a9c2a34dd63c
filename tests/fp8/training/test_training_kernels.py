"""The linear layers' kernels and the optimizer's, each against its emulation."""

import importlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fp8 import fp8_quantize
from fp8.training import emulation, kernels
from fp8.training.update import UpdateTensors, WeightScales, plan_step
from numerics import E4M3, E5M2, FNUZ, GPUS, INPUT_DTYPES, KERNEL_DTYPE, ON_GPU, randn, same_bytes

ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize("source", INPUT_DTYPES)
@pytest.mark.parametrize(("per_axis", "dtype"), [(True, E4M3), (True, FNUZ), (False, E4M3), (False, E5M2)])
@settings(max_examples=6, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(rows=st.integers(1, 200), cols=st.sampled_from([16, 144, 272]), sides=st.sampled_from(["pt", "pt", "p", "t"]))
def test_casts_match_the_emulation_bit_for_bit(device, source, per_axis, dtype, rows, cols, sides):
    x = (randn(rows, cols, seed=rows) * randn(rows, 1).exp()).to(source)
    x[1:2] = 0
    factors = randn(cols, seed=1).sigmoid() if per_axis else None

    def run(ops, place):
        values, weights = x.to(place), None if factors is None else factors.to(place)
        maxima, seen = ops.absmax(values, per_axis, weights), None if per_axis else torch.zeros(1, 1, device=place)
        # Maxima that are too small, as a history's can be, must saturate.
        given = [each * 0.9 if side in sides else None for side, each in zip("pt", maxima, strict=True)]
        casts = ops.cast(values, dtype, *given, weights, seen)
        return [*maxima, *(part for cast in casts if cast for part in cast), *([] if seen is None else [seen])]

    for found, wanted in zip(run(kernels, device), run(emulation, "cpu"), strict=True):
        assert same_bytes(found, wanted)


def test_transpose_moves_every_code(device):
    codes = randn(144, 272).to(E4M3)

    assert same_bytes(kernels.transpose(codes.to(device)), codes.T.contiguous())


@pytest.mark.parametrize(
    ("route", "granularity", "dtype"),
    [
        ("matmul", "tensor", torch.bfloat16),
        ("matmul", "tensor", torch.float32),
        ("matmul", "row", torch.float16),
        ("matmul", "row", torch.float32),
        pytest.param("scaled_within", "row", torch.bfloat16, marks=ON_GPU),
        pytest.param("scaled_afterwards", "row", torch.bfloat16, marks=ON_GPU),
        pytest.param("scaled_afterwards", "row", torch.float16, marks=ON_GPU),
    ],
)
def test_products_scale_before_the_bias_and_sum_in_float32(device, sqnr, route, granularity, dtype):
    # All positive: unscaled, these sums overflow float16, and the tensor cores' own sums would be percents off.
    a, b = (
        fp8_quantize(randn(rows, 4096, seed=rows).abs() * randn(rows, 1).exp() / 64, granularity=granularity)
        for rows in (19, 32)
    )
    bias = randn(32).to(dtype)
    multiply = getattr(importlib.import_module("fp8.training.kernels.matmul"), route)

    found = multiply(*(type(x)(x.data.to(device), x.scale) for x in (a, b)), dtype, bias.to(device))

    wanted = a.dequantize(torch.float64) @ b.dequantize(torch.float64).T + bias
    assert sqnr(found, wanted) >= 46  # Two roundings to bfloat16.


@pytest.mark.parametrize("has_master", [False, True])
@pytest.mark.parametrize(
    ("dtype", "granularity"),
    [(E4M3, "row"), (E4M3, "tensor"), (FNUZ, "row"), (KERNEL_DTYPE, None), (torch.float32, None)],
)
def test_the_update_matches_the_emulation(device, sqnr, dtype, granularity, has_master):
    values = randn(5, 1104) * randn(5, 1, seed=1).exp()
    step = plan_step(3, 0.3, (0.9, 0.99), 1e-8, 0.1, key=2**31 - 12345)

    def run(ops, place):
        start = values.to(place)
        weight, codes = start.to(dtype, copy=True), None
        if granularity:
            weight, scale = (x.to(place) for x in fp8_quantize(values, granularity=granularity, dtype=dtype))
            codes = WeightScales(
                scale, scale * torch.finfo(dtype).max, torch.empty_like(scale), torch.zeros_like(scale)
            )
        grad, first, second = (randn(5, 1104, seed=seed).to(place) for seed in (2, 3, 4))
        master, clip = start.clone() if has_master else None, torch.tensor(0.5, device=place)
        second = second.abs() + first**2
        ops.update(UpdateTensors(weight, grad.to(KERNEL_DTYPE), first, second, master, clip, codes), step)
        return weight.cpu().float(), [first, second, *([master] if has_master else []), *(codes or ())]

    (found, found_rest), (wanted, wanted_rest) = run(kernels, device), run(emulation, "cpu")

    assert min(map(sqnr, found_rest, wanted_rest)) >= 120  # float32 rounding.
    if dtype == torch.float32:
        assert sqnr(found, wanted) >= 120
    else:
        assert (found != wanted).sum() <= 5  # That rounding can tip one in a thousand over to the next value.


@pytest.mark.parametrize(
    ("arch", "head_size"), [("sm_90", "128"), pytest.param("gfx942", "32", marks=pytest.mark.slow)]
)
def test_every_kernel_compiles_and_fits_in_shared_memory(arch, head_size):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join([str(ROOT / "tests/support"), *sys.path])
    command = [sys.executable, Path(__file__).with_name("compile_training_kernels.py"), arch, head_size]

    result = subprocess.run(command, env=environment, capture_output=True, text=True)

    assert result.returncode == 0, result.stderr[-3000:]
    compiled = [json.loads(line) for line in result.stdout.splitlines()]
    sources = "".join(path.read_text() for path in (ROOT / "fp8/training").rglob("*.py"))
    assert {kernel["name"] for kernel in compiled} == set(re.findall(r"^def (_\w+_kernel)\(", sources, re.MULTILINE))
    assert [kernel for kernel in compiled if kernel["shared"] > GPUS[arch].shared_memory] == []
