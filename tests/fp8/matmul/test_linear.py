"""One suite for all four backends, against a float64 product."""

import copy
import io
from contextlib import contextmanager
from importlib.util import find_spec

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from checkpoints import relative_error
from fp8 import Fp8Linear, ScaledTensor, fp8_quantize
from fp8.matmul.kernel import _matmul_kernel
from fp8.matmul.linear import prepare
from numerics import E4M3, E5M2, FNUZ, GPUS, KERNEL_DTYPE, ON_GPU, finite_values, randn, real_values, same_bytes

SCHEMES = {
    "static": ("tensor", {"input_scale": 0.02}),
    "static-rows": ("row", {"input_scale": 0.02}),
    "dynamic": ("row", {"activations": "row"}),
    "dynamic-one-weight-scale": ("tensor", {"activations": "row"}),
    "dynamic-one-input-scale": ("row", {"activations": "tensor"}),
    "block": ((128, 128), {"activations": (1, 128)}),
    "groups-of-32": ((1, 32), {"activations": (1, 32)}),
    "odd-block": ((48, 120), {"activations": (2, 80)}),
    "block-per-token": ((64, 128), {"activations": "row"}),
    "weight-only": ("row", {"activations": None}),
    "block-weight-only": ((128, 128), {"activations": None}),
}
TRITON_OR_REFERENCE = {"groups-of-32", "odd-block", "block-per-token", "weight-only", "block-weight-only"}
OPERATORS = {"fbgemm": "fbgemm.f8f8bf16", "scaled-mm": "aten._scaled_mm", "triton": "triton"}
# Rounding a result to bfloat16 costs 0.0017, which a backend may do twice; Hopper's FP8 sums add 0.0005.
LIMIT = 0.003


@pytest.fixture(params=["reference", "triton", "scaled-mm", pytest.param("fbgemm", marks=ON_GPU)])
def backend(request, device, pretend):
    if request.param == "fbgemm" and not find_spec("fbgemm_gpu"):
        pytest.skip("needs the fbgemm extra")
    if request.param == "scaled-mm" and device.type == "cpu":
        pretend(GPUS["sm_89"])  # torch has the operator on CPUs too, for the scales that sm_89 takes.
    return request.param


@contextmanager
def operators_run(monkeypatch):
    names = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            names.append(str(func))
            return func(*args, **(kwargs or {}))

    run = _matmul_kernel.run
    monkeypatch.setattr(_matmul_kernel, "run", lambda *a, **k: (names.append("triton"), run(*a, **k))[1])
    with Recorder():
        yield names


def uneven(rows, cols, seed):
    """Sizes that change along both axes, so that a scale from the wrong place shows."""
    return randn(rows, cols, seed=seed) * torch.linspace(0.1, 2, rows)[:, None] * torch.linspace(2, 0.1, cols)


def build(scheme, outputs, depth, device, backend, dtype=E4M3, bias=None):
    granularity, options = SCHEMES[scheme]
    weight = fp8_quantize(uneven(outputs, depth, 1).to(device), granularity=granularity, dtype=dtype)
    return weight, Fp8Linear(weight, bias, backend=backend, **options)


def exact_product(x, weight, scheme):
    options = SCHEMES[scheme][1]
    granularity = options.get("activations", "tensor")
    if granularity:
        x = real_values(fp8_quantize(x, options.get("input_scale"), granularity=granularity, dtype=weight.data.dtype))
    return x.double() @ real_values(weight).T


SMALL = (256, 256, (4,), KERNEL_DTYPE)
LARGE = [(256, 1024, (1, 130), KERNEL_DTYPE), (1710, 100, (3, 17, 257), torch.float16)]


@pytest.mark.parametrize(
    ("scheme", "outputs", "depth", "row_counts", "dtype"),
    [
        pytest.param(scheme, *sizes, marks=() if sizes is SMALL or scheme in ("dynamic", "block") else pytest.mark.slow)
        for scheme in SCHEMES
        for sizes in (*LARGE, SMALL)
    ],
)
def test_the_forced_operator_runs_and_matches_float64(
    backend, scheme, outputs, depth, row_counts, dtype, device, monkeypatch
):
    bias = randn(outputs).to(device, dtype) * 5
    weight, layer = build(scheme, outputs, depth, device, backend, bias=bias)
    inputs = [uneven(rows, depth, 2).to(device, dtype) for rows in row_counts]
    vendor = backend in ("fbgemm", "scaled-mm")
    if vendor and (scheme in TRITON_OR_REFERENCE or (scheme == "block" and device.type == "cpu")):
        with pytest.raises(ValueError, match=f"The {backend} backend cannot run this layer"):
            layer(inputs[0])
        return
    layer(inputs[0])  # The trial product is not what is asked about.

    with operators_run(monkeypatch) as names:
        results = [layer(x) for x in inputs]

    ran = {name for name, operator in OPERATORS.items() if any(operator in called for called in names)}
    assert ran == {backend} - {"reference"}
    assert not any("quantize_fp8" in called for called in names)
    for x, result in zip(inputs, results, strict=True):
        assert result.dtype == dtype
        assert relative_error(result, exact_product(x, weight, scheme) + bias) < LIMIT


@pytest.mark.parametrize("scheme", ["dynamic", "static", "weight-only"])
def test_a_cpu_multiplies_bfloat16_codes_right(scheme):
    weight, layer = build(scheme, 96, 200, "cpu", "auto")
    for rows in (1, 9):
        x = uneven(rows, 200, 2).bfloat16()
        assert relative_error(layer(x), exact_product(x, weight, scheme)) < LIMIT


@pytest.mark.parametrize("scheme", ["dynamic", "block", "weight-only"])
@pytest.mark.parametrize("dtype", [FNUZ, E5M2])
def test_triton_multiplies_the_other_formats(scheme, dtype, device):
    weight, layer = build(scheme, 256, 256, device, "triton", dtype)
    x = uneven(5, 256, 2).to(device, KERNEL_DTYPE)

    assert relative_error(layer(x), exact_product(x, weight, scheme)) < LIMIT


@pytest.mark.parametrize("dtype", [E4M3, FNUZ, E5M2])
def test_triton_decodes_every_code_exactly(dtype, device):
    values = finite_values(dtype)[:, None]
    weight = ScaledTensor(values.to(device, dtype), torch.ones(1))

    result = Fp8Linear(weight, activations=None, backend="triton")(torch.ones(1, 1, device=device).half())

    assert torch.equal(result.double().cpu(), values.T)


def identity(device, backend, **options):
    return Fp8Linear(ScaledTensor(torch.eye(32, device=device).to(E4M3), torch.ones(1)), backend=backend, **options)


@pytest.mark.parametrize("rows", [1, 100])
def test_a_stored_input_scale_is_used_and_saturates(backend, rows, device):
    x = torch.zeros(rows, 32, dtype=torch.float16, device=device)
    layer = identity(device, backend, input_scale=torch.tensor([0.5], dtype=torch.bfloat16))

    for value, used in ((1.1, 1.125), (1000, 224)):
        x[:, 0] = value
        assert (layer(x)[:, 0] == used).all()


def test_the_upper_bound_saturates_an_outlier(backend, device):
    x = torch.zeros(1, 32, dtype=torch.float16, device=device)
    x[0, 0] = 5000

    assert identity(device, backend, scale_upper_bound=1200)(x)[0, 0] == 1200


@pytest.mark.parametrize("scheme", ["dynamic", "block"])
def test_zero_rows_and_blocks_give_the_bias(backend, scheme, device):
    if (backend, scheme, device.type) == ("scaled-mm", "block", "cpu"):
        pytest.skip("torch has no block scales on a CPU")
    granularity, options = SCHEMES[scheme]
    values, x = uneven(256, 256, 1), uneven(4, 256, 2)
    values[:128], x[0] = 0, 0
    bias = randn(256).to(device, KERNEL_DTYPE)
    layer = Fp8Linear(fp8_quantize(values.to(device), granularity=granularity), bias, backend=backend, **options)

    result = layer(x.to(device, KERNEL_DTYPE))

    assert torch.equal(result[0], bias)
    assert torch.equal(result[:, :128], bias[:128].expand(4, -1))


def test_a_row_is_unchanged_by_huge_or_nan_neighbours(backend, device):
    _, layer = build("dynamic", 256, 256, device, backend)
    x = uneven(32, 256, 2).to(device, KERNEL_DTYPE)
    alone = layer(x[:1])
    x[1] *= 1e4
    x[2] = torch.nan

    together = layer(x)

    assert relative_error(together[:1], alone) < 0.001  # Only the order of the sums may differ.
    assert together[2].isnan().all()


def test_strided_inputs_and_expanded_scales_work(backend, device):
    codes = fp8_quantize(uneven(256, 256, 1).to(device)).data
    weight = ScaledTensor(codes.T, torch.tensor([[0.01]], device=device).expand(256, 1))
    x = uneven(256, 6, 2).to(device, KERNEL_DTYPE).T

    result = Fp8Linear(weight, backend=backend)(x.unflatten(0, (2, 3)))

    assert relative_error(result.flatten(0, 1), exact_product(x, weight, "dynamic")) < LIMIT


@ON_GPU
@pytest.mark.parametrize("scheme", ["dynamic", "block"])
@pytest.mark.parametrize("rows", [4, 256])
def test_long_positive_sums_keep_their_precision(backend, scheme, rows, device):
    granularity, options = SCHEMES[scheme]
    weight = fp8_quantize(randn(256, 32768).abs().to(device), granularity=granularity)
    x = randn(rows, 32768, seed=1).abs().to(device, torch.bfloat16)

    result = Fp8Linear(weight, backend=backend, **options)(x)

    assert relative_error(result, exact_product(x, weight, scheme)) < LIMIT


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_layer_runs_on_the_second_gpu(backend):
    weight, layer = build("dynamic", 256, 256, "cuda:1", backend)
    x = uneven(5, 256, 2).to("cuda:1", torch.bfloat16)

    assert relative_error(layer(x), exact_product(x, weight, "dynamic")) < LIMIT


@pytest.mark.parametrize("scheme", ["static", "dynamic", "block"])
def test_sm_80_runs_weight_only_from_one_byte_weights_and_says_so(scheme, device, pretend):
    pretend(GPUS["sm_80"])
    weight, layer = build(scheme, 256, 1024, device, "auto")

    for rows in (1, 130):
        x = uneven(rows, 1024, 2).to(device, KERNEL_DTYPE)
        assert relative_error(layer(x), x.double() @ real_values(weight).T) < LIMIT
    choice = layer._bind(KERNEL_DTYPE).choice
    assert choice.few_rows == choice.many_rows == "triton"
    assert "input scales are unused" in choice.describe()
    assert layer.weight.data_ptr() == weight.data.data_ptr()


@pytest.mark.parametrize("scheme", ["static", "dynamic"])
def test_mi300_reads_every_finite_byte_as_fnuz_with_its_value(scheme, pretend, monkeypatch):
    pretend(GPUS["gfx942"])
    monkeypatch.setattr("fp8.matmul.dispatch._trial_failure", lambda *_: None)
    codes = torch.arange(256, dtype=torch.uint8).repeat(16, 1)
    codes[:, [0x7F, 0xFF]] = 0
    weight = ScaledTensor(codes.view(E4M3), torch.full((16, 1), 0.3))
    layer = Fp8Linear(weight, backend="scaled-mm", **SCHEMES[scheme][1])
    x = torch.cat((uneven(3, 256, 2).sign() * 1000, torch.full((1, 256), 8.96)))
    x[3, 0] = -1e-9

    for _ in range(2):  # Binding again must not convert again.
        bound = layer.to(torch.float32)._bind(torch.float32)
        converted, rounded = bound._many_rows.weight, bound.rounding.apply(x)
        assert converted.data.dtype == rounded.data.dtype == FNUZ
        assert torch.equal(real_values(converted), real_values(weight))
        as_on_nvidia = fp8_quantize(x, layer.input_scale, granularity="tensor" if scheme == "static" else "row")
        assert torch.equal(real_values(rounded), real_values(as_on_nvidia))
    assert torch.equal(real_values(ScaledTensor(layer.weight, layer.weight_scale)), real_values(weight))


def test_casting_and_saving_harm_neither_codes_nor_scales():
    weight = fp8_quantize(uneven(8, 8, 1) * 1e-7, granularity="row")
    layer = Fp8Linear(weight, randn(8), input_scale=1e-7 / 3)
    other = Fp8Linear(fp8_quantize(randn(8, 8), granularity="row"), torch.zeros(8), input_scale=1.0)
    x = randn(2, 8) * 1e-6
    other(x)

    state = copy.deepcopy(layer).half().to(torch.bfloat16).state_dict()
    other.load_state_dict(layer.state_dict())

    assert list(state) == ["weight", "weight_scale", "input_scale", "bias"]
    assert same_bytes(state["weight"], weight.data)
    assert same_bytes(state["weight_scale"], weight.scale)
    assert state["input_scale"] == torch.tensor(1e-7 / 3)
    assert state["bias"].dtype == torch.bfloat16
    assert torch.equal(other(x), layer(x))


def test_an_empty_batch_gives_an_empty_result(device):
    assert identity(device, "auto")(torch.ones(2, 0, 32, device=device)).shape == (2, 0, 32)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_scale": 0.0}, "positive and finite"),
        ({"input_scale": torch.ones(2)}, "one number"),
        ({"input_scale": 1.0, "activations": None}, "would ignore input_scale"),
        ({"activations": "token"}, "not a granularity"),
        ({"bias": torch.ones(3)}, "one value per output"),
        ({"backend": "cutlass"}, "no backend 'cutlass'"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        Fp8Linear(fp8_quantize(torch.ones(4, 4)), **options)


def test_a_layer_that_has_run_follows_new_tensors_and_saves_only_its_own():
    layer, x, saved = Fp8Linear(fp8_quantize(randn(256, 256), granularity="row")), randn(3, 256), io.BytesIO()
    before = layer(x)

    doubled = torch.func.functional_call(layer, {"weight_scale": layer.weight_scale * 2}, x)
    torch.save(layer, saved)

    assert torch.equal(doubled, before * 2)
    assert torch.equal(layer(x), before)
    assert saved.tell() < 1.1 * layer.weight.nbytes


def test_mi300_takes_no_copy_of_the_weight(pretend, monkeypatch):
    pretend(GPUS["gfx942"])
    monkeypatch.setattr("fp8.matmul.dispatch._trial_failure", lambda *_: None)
    with torch.inference_mode():
        weight = fp8_quantize(uneven(16, 256, 1), granularity="row")

    converted = Fp8Linear(weight, backend="scaled-mm")._bind(torch.float32)._many_rows.weight.data

    assert converted.dtype == FNUZ and converted.data_ptr() == weight.data.data_ptr()


def test_the_reason_for_a_backend_claims_no_timing(pretend, monkeypatch):
    pretend(GPUS["sm_89"])
    monkeypatch.setattr("fp8.matmul.dispatch._trial_failure", lambda *_: None)

    choice, _, _ = prepare(Fp8Linear(fp8_quantize(uneven(256, 256, 1))), torch.bfloat16)

    assert "fixed order of preference" in choice.describe() and "fastest" not in choice.describe()


@pytest.mark.parametrize("granularity", ["row", (8, 16)])
def test_the_inputs_gradient_is_that_of_the_real_weight_and_the_output_is_unchanged(device, granularity):
    weight = fp8_quantize(uneven(32, 32, 1).to(device), granularity=granularity)
    layer = Fp8Linear(weight, randn(32))
    x = randn(2, 3, 32).to(device).requires_grad_()
    with torch.no_grad():
        inferred = layer(x)

    y = layer(x)
    assert torch.equal(y, inferred) and not layer(x.detach()).requires_grad
    y += x
    y.sum().backward()

    wanted = 1 + real_values(weight).sum(0).expand(2, 3, 32)
    torch.testing.assert_close(x.grad.cpu(), wanted.float().cpu(), rtol=1e-5, atol=1e-5 * wanted.abs().max().item())


@ON_GPU
@pytest.mark.parametrize(
    ("scheme", "outputs", "inputs"),
    [*(("dynamic", 2688, inputs) for inputs in (2688, 3712, 2064)), ("block", 2688, 3712), ("block", 34816, 1152)],
)
@pytest.mark.parametrize("rows", [1, 20])
def test_a_sum_that_is_split_unevenly_is_whole(scheme, outputs, inputs, rows, device):
    weight, layer = build(scheme, outputs, inputs, device, "triton")
    x = uneven(rows, inputs, 2).to(device, torch.bfloat16)

    assert relative_error(layer(x), exact_product(x, weight, scheme)) < LIMIT
