import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fp8 import ScaledTensor, fp8_quantize
from fp8.numbers.formats import widen
from numerics import E4M3, E5M2, FNUZ, finite_values, nearest, randn, real_values, same_bytes

FORMATS = [E4M3, FNUZ, E5M2]
sizes = st.integers(1, 40)
granularities = st.sampled_from(["tensor", "row"]) | st.tuples(sizes, sizes)


@given(sizes, sizes, granularities, st.sampled_from(FORMATS), st.integers(-20, 20))
def test_each_block_fills_the_format_and_takes_the_nearest_codes(rows, cols, granularity, dtype, exponent):
    x = randn(rows, cols) * 2.0**exponent
    height, width = {"tensor": (rows, cols), "row": (1, cols)}.get(granularity, granularity)

    q = fp8_quantize(x, granularity=granularity, dtype=dtype)

    assert q.scale.shape == (-(-rows // height), -(-cols // width))
    for top in range(0, rows, height):
        for left in range(0, cols, width):
            place = (slice(top, top + height), slice(left, left + width))
            scale = q.scale[top // height, left // width]
            assert scale == (x[place].abs().max().double() / finite_values(dtype).max()).float()
            assert torch.equal(q.data[place].double(), nearest((x[place] / scale).double(), dtype))
    assert torch.equal(q.dequantize(torch.float64), real_values(q))


@pytest.mark.parametrize("dtype", FORMATS)
def test_ties_go_to_the_even_code(dtype, device):
    values = finite_values(dtype)
    ties = (values[1:] + values[:-1]) / 2

    assert torch.equal(fp8_quantize(ties.to(device), 1.0, dtype=dtype).data.double().cpu(), nearest(ties, dtype))


def test_a_scale_multiplies_its_code():
    assert ScaledTensor(torch.tensor([[2.0]]).to(E4M3), torch.tensor(0.25)).dequantize().item() == 0.5


@pytest.mark.parametrize("stored_as", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(), (1,), (1, 1), (4,), (4, 1)])
def test_a_given_scale_comes_back_unchanged_whatever_its_spelling(shape, stored_as):
    scale = (torch.arange(1, torch.Size(shape).numel() + 1) * 3e-9).to(stored_as).reshape(shape)
    x = (torch.ones(4, 4) * scale.float().reshape(-1, 1)).bfloat16() * 2

    codes, returned = fp8_quantize(x, scale, 1e-12, granularity="row" if scale.numel() > 1 else "tensor")

    assert returned.dtype == torch.float32
    assert torch.equal(returned.flatten(), scale.float().flatten())
    assert (codes.float() == 2).all()


@pytest.mark.parametrize(("dtype", "saturated"), [(E4M3, 224), (FNUZ, 120), (E5M2, 28672)])
def test_overflow_saturates(dtype, saturated, device):
    x = torch.tensor([[1e6, -torch.inf]], device=device)

    assert fp8_quantize(x, 0.5, dtype=dtype).dequantize().tolist() == [[saturated, -saturated]]


def test_the_upper_bound_caps_the_absmax_and_not_the_scale():
    q = fp8_quantize(torch.tensor([[5000.0, 1.0], [448.0, 1.0]]), None, torch.tensor([1200.0]), granularity="row")

    assert q.scale.flatten().tolist() == [pytest.approx(1200 / 448), 1.0]
    assert q.dequantize()[0, 0] == pytest.approx(1200)


@pytest.mark.parametrize(("absmax", "scale", "value"), [(300, 1, 288), (448, 1, 448), (448.0001, 2, 448)])
def test_a_power_of_two_scale_is_rounded_up_before_the_codes_are_made(absmax, scale, value):
    q = fp8_quantize(torch.tensor([[float(absmax)]]), power_of_two=True)

    assert (q.scale.item(), q.dequantize().item()) == (scale, value)


@pytest.mark.parametrize("granularity", ["tensor", "row", (2, 2)])
def test_zeros_stay_zeros_and_tiny_float16_values_survive(granularity):
    tiny = torch.full((3, 3), 1e-4, dtype=torch.float16)

    assert not fp8_quantize(tiny * 0, granularity=granularity).dequantize().any()
    assert torch.equal(fp8_quantize(tiny, granularity=granularity).dequantize(torch.float16), tiny)


def test_a_tiny_negative_input_is_not_nan_in_fnuz():
    assert fp8_quantize(torch.tensor([-1e-9, -0.0]), 1.0, dtype=FNUZ).data.view(torch.uint8).tolist() == [0, 0]


@pytest.mark.parametrize("granularity", ["row", (1, 4)])
def test_leading_axes_count_as_rows(granularity):
    x = randn(2, 3, 10)

    whole, flat = fp8_quantize(x, granularity=granularity), fp8_quantize(x.view(6, 10), granularity=granularity)

    assert same_bytes(whole.data.view(6, 10), flat.data)
    assert torch.equal(whole.dequantize().view(6, 10), flat.dequantize())


@pytest.mark.parametrize("dtype", FORMATS)
def test_widening_by_table_keeps_every_value(dtype):
    codes = torch.arange(256, dtype=torch.uint8).repeat(64, 1).view(dtype).T

    torch.testing.assert_close(widen(codes, torch.bfloat16).float(), codes.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"scale": 0.0}, "positive and finite"),
        ({"scale": torch.tensor(torch.nan)}, "positive and finite"),
        ({"scale": torch.ones(4)}, "does not fit"),
        ({"scale": torch.ones(1, 4), "granularity": "row"}, "does not fit"),
        ({"scale": torch.ones(2, 1), "granularity": (2, 2)}, "does not fit"),
        ({"scale": torch.tensor(127, dtype=torch.uint8)}, "Decode it first"),
        ({"granularity": "channel"}, "not a granularity"),
        ({"granularity": (0, 128)}, "not a granularity"),
        ({"scale_upper_bound": -1.0}, "positive number"),
        ({"dtype": torch.int8}, "not a supported FP8 format"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        fp8_quantize(torch.ones(4, 4), **arguments)
