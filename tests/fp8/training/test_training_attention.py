from functools import partial

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

from fp8.training import attention
from numerics import GPUS, INPUT_DTYPES, KERNEL_DTYPE, ON_GPU, randn


def operands(queries, keys, size, *, batch=1, heads=4, key_heads=2):
    """q, k, v and the output's gradient. A token's heads lie together in two of them, as in a model."""
    q, grad = randn(batch, queries, heads, size).transpose(1, 2), randn(batch, heads, queries, size, seed=1)
    k, v = randn(batch, key_heads, keys, size, seed=2), randn(batch, keys, key_heads, size, seed=3).transpose(1, 2)
    return [x.to(KERNEL_DTYPE) for x in (q, k, v, grad)]


def differentiate(function, tensors, *place):
    *inputs, grad = (x.to(*place).detach().requires_grad_() for x in tensors)
    out = function(*inputs)
    return out, *torch.autograd.grad(out, inputs, grad)


def exact(tensors, device, causal, lengths=None, key_lengths=None, softmax_scale=None):
    def function(q, k, v):
        cuts = (lengths or q.shape[2], *[key_lengths or lengths or k.shape[2]] * 2)
        parts = zip(*(x.split(cut, 2) for x, cut in zip((q, k, v), cuts, strict=True)), strict=True)
        options = {"is_causal": causal, "scale": softmax_scale, "enable_gqa": True}
        return torch.cat([scaled_dot_product_attention(*part, **options) for part in parts], 2)

    return differentiate(function, tensors, device, torch.float64)


@pytest.fixture
def assert_near_float64(device, sqnr):
    def check(tensors, **options):
        found = differentiate(partial(attention, **options), tensors, device)
        out, *grads = map(sqnr, found, exact(tensors, device, **options))
        assert out >= 23 and all(grad >= 20 for grad in grads), (out, grads)
        return found

    return check


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("queries", "keys", "size"),
    [(1024, 1023, 64), (77, 300, 32), (300, 130, 128), pytest.param(4096, 4096, 128, marks=ON_GPU)],
)
def test_output_and_gradients_are_near_float64(assert_near_float64, queries, keys, size, causal):
    assert_near_float64(operands(queries, keys, size, batch=1 if queries > 1000 else 2), causal=causal)


@settings(max_examples=10, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(st.integers(1, 150), st.integers(1, 150)), max_size=3), st.booleans())
def test_packed_sequences_see_only_themselves(assert_near_float64, pairs, causal):
    lengths, key_lengths = map(list, zip(*pairs, (128, 128), strict=True))
    tensors = operands(sum(lengths), sum(key_lengths), 32)
    assert_near_float64(tensors, causal=causal, lengths=lengths, key_lengths=key_lengths, softmax_scale=0.15)


@pytest.mark.parametrize("dtype", INPUT_DTYPES)
@pytest.mark.parametrize(
    ("queries", "keys", "size", "batch", "options"),
    [
        (257, 257, 128, 1, {"causal": True}),
        (70, 129, 64, 2, {"causal": False}),
        (135, 190, 32, 1, {"causal": True, "lengths": [5, 130], "key_lengths": [129, 61]}),
        pytest.param(1024, 1023, 128, 2, {"causal": True}, marks=ON_GPU),
    ],
)
def test_the_kernels_match_the_emulation(device, sqnr, use_kernels, dtype, queries, keys, size, batch, options):
    tensors = operands(queries, keys, size, batch=batch, heads=4 if size == 32 else 2, key_heads=2 if size < 128 else 1)
    tensors = [x.to(dtype) for x in tensors]
    for x in (tensors[0], *tensors[2:]):  # Scales that differ widely between heads show a scale read from another.
        x *= torch.linspace(0.5, 1.5, x.shape[0] * x.shape[1]).view(*x.shape[:2], 1, 1)
    wanted = differentiate(partial(attention, **options), tensors, "cpu")
    use_kernels()

    found = differentiate(partial(attention, **options), tensors, device)

    # A code tips over now and then, where sums differ in their last bits. Rounding otherwise would give 28 dB.
    assert all(sqnr(*pair) >= 35 for pair in zip(found, wanted, strict=True)), list(map(sqnr, found, wanted))


@pytest.mark.parametrize(("heads", "key_heads"), [(3, 3), (12, 6), pytest.param(32, 8, marks=ON_GPU)])
def test_the_kernels_reach_every_head(assert_near_float64, use_kernels, heads, key_heads):
    use_kernels()

    assert_near_float64(operands(30, 30, 32, heads=heads, key_heads=key_heads), causal=True)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("kernels", [False, True])
def test_a_sequence_is_not_spoiled_by_a_neighbour_of_nans(device, use_kernels, kernels, causal):
    tensors, function = operands(192, 192, 32, heads=1, key_heads=1), partial(attention, causal=causal)
    if kernels:
        use_kernels()
    alone = differentiate(function, [x[:, :, :128] for x in tensors], device)
    for x in tensors:
        x[:, :, 128:] = torch.nan

    found = differentiate(partial(function, lengths=[128, 64]), tensors, device)

    assert all(torch.equal(x[:, :, :128], wanted) for x, wanted in zip(found, alone, strict=True))
    assert all(x[:, :, 128:].isnan().all() for x in found)


@pytest.mark.skipif(torch.cuda.is_available(), reason="only the interpreter can pretend")
def test_the_kernels_are_right_in_e4m3fnuz(assert_near_float64, use_kernels, pretend, monkeypatch):
    from fp8.numbers.kernels import codes

    pretend(GPUS["gfx942"])
    monkeypatch.setattr(codes, "hardware_of", lambda device: GPUS["sm_80"])  # The interpreter needs codes as bytes.
    use_kernels()

    assert_near_float64(operands(100, 100, 32, heads=1, key_heads=1), causal=True)


@pytest.mark.parametrize("kernels", [False, True])
def test_all_zero_heads_give_finite_and_right_results(assert_near_float64, use_kernels, kernels):
    tensors = operands(60, 60, 32, heads=5, key_heads=5)
    for head, x in enumerate(tensors):
        x[:, [head, 4]] = 0
    if kernels:
        use_kernels()

    found = assert_near_float64(tensors, causal=True)

    assert not any(x[:, 4].any() for x in found)


@pytest.mark.parametrize("kernels", [False, True])
def test_given_scales_are_used_and_get_no_gradient(device, sqnr, use_kernels, kernels):
    q, k, v, _ = (x.to(device) for x in operands(40, 40, 32, heads=2))
    bounds = torch.tensor([[0.5, 8.0]], device=device)
    scale = (bounds / 448).requires_grad_()
    if kernels:
        use_kernels()

    out = attention(q.requires_grad_(), k, v, causal=True, q_scale=scale, k_scale=scale, v_scale=scale)
    out.sum().backward()

    saturated = (x.double().clamp(-bounds[..., None, None], bounds[..., None, None]) for x in (q, k, v))
    assert sqnr(out, scaled_dot_product_attention(*saturated, is_causal=True)) >= 23
    assert scale.grad is None


@ON_GPU
def test_long_sums_of_positive_values_lose_nothing(device):
    q, k, v, _ = (x.to(device) for x in operands(128, 16384, 128))

    out = attention(q, k, torch.ones_like(v))

    torch.testing.assert_close(out, torch.ones_like(out), rtol=0, atol=2**-7)  # A step of bfloat16.


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        (((1, 2, 8, 48), (1, 2, 8, 48)), {}, "head size is 48"),
        (((1, 3, 8, 32), (1, 2, 8, 32)), {}, "multiple of the key heads"),
        (((2, 8, 32), (2, 8, 32)), {}, r"\[batch, heads, tokens, size\]"),
        (((1, 2, 8, 32), (1, 2, 0, 32)), {}, "none empty"),
        (((1, 2, 8, 32),) * 2, {"lengths": [3, 4]}, "add up to 8"),
        (((1, 2, 8, 32),) * 2, {"lengths": [4, 4], "key_lengths": [8]}, "as many lengths"),
        (((2, 2, 8, 32),) * 2, {"lengths": [8]}, "Join them"),
        (((1, 2, 8, 32),) * 2, {"k_scale": torch.ones(2)}, r"\[1, 2\] tensor"),
        (((1, 2, 8, 32),) * 2, {"q_scale": torch.zeros(1, 2)}, "positive and finite"),
        (((1, 2, 8, 32),) * 2, {"softmax_scale": -1.0}, "positive number"),
    ],
)
def test_bad_input_is_refused(shapes, options, message):
    q, k = map(torch.zeros, shapes)

    with pytest.raises(ValueError, match=message):
        attention(q, k, k, **options)
