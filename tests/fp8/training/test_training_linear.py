import copy
from itertools import pairwise

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

from fp8 import Fp8Linear, training
from fp8.training import convert, ops, served_weights
from fp8.training.history import LENGTH
from numerics import E4M3, E5M2, GPUS, ON_GPU, randn

RECIPES = ("rowwise", "tensorwise", "delayed")
BF16 = torch.bfloat16


def stack(*sizes, device="cpu", dtype=torch.float32):
    model = nn.Sequential(*(nn.Linear(a, b) for a, b in pairwise(sizes)))
    for seed, parameter in enumerate(model.parameters()):
        parameter.data = randn(*parameter.shape, seed=10 + seed)
    return model.to(device, dtype)


def one_pass(model, x, grad):
    model.zero_grad()
    x = x.clone().requires_grad_()
    out = model(x)
    out.backward(grad)
    return out, x.grad, *(parameter.grad for parameter in model.parameters())


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("fp8_weights", [False, True])
@pytest.mark.parametrize(
    ("tokens", "dtype"),
    [(1, BF16), (259, BF16), (259, torch.float16), (259, torch.float32), pytest.param(8200, BF16, marks=ON_GPU)],
)
def test_output_and_gradients_are_near_float64(device, sqnr, recipe, fp8_weights, tokens, dtype):
    model = stack(272, 144, device=device, dtype=dtype)
    x, grad = randn(1, tokens, 272).to(device, dtype), randn(1, tokens, 144, seed=1).to(device, dtype)
    wanted = one_pass(copy.deepcopy(model).double(), x.double(), grad.double())
    convert(model, recipe)
    if fp8_weights:
        training.AdamW(model)

    for _ in range(2):  # The delayed recipe has a history only in the second.
        out, *grads = one_pass(model, x, grad)

        assert {tensor.dtype for tensor in (out, *grads)} == {dtype}
        assert sqnr(out, wanted[0]) >= 25
        for found, exact in zip(grads, wanted[1:], strict=True):
            assert sqnr(found, exact) >= (22 if recipe == "rowwise" else 20)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_layer_on_the_kernels_matches_one_on_the_emulation(device, sqnr, use_kernels, recipe):
    def second_pass(place):
        model = convert(stack(48, 32, device=place), recipe)
        for seed in (0, 2):
            results = one_pass(model, randn(21, 48, seed=seed).to(place), randn(21, 32, seed=seed + 1).to(place))
        return results

    wanted = second_pass("cpu")
    use_kernels()

    # The codes are the same, and tensor cores keep about 13 bits of a short sum.
    assert all(sqnr(*pair) >= 60 for pair in zip(second_pass(device), wanted, strict=True))


def test_rowwise_keeps_small_tokens_and_features_beside_large_ones(device, sqnr):
    model, spread = stack(128, 128, device=device), torch.logspace(-7, 0, 128, device=device)
    model[0].bias = None
    model[0].weight.data *= spread[:, None]
    x, grad = randn(128, 128).to(device), randn(128, 128, seed=1).to(device) * spread[:, None]
    wanted = one_pass(copy.deepcopy(model).double(), x.double(), grad.double())

    out, grad_x, _ = one_pass(convert(model, "rowwise"), x, grad)

    assert sqnr(out / spread, wanted[0] / spread) >= 25
    assert sqnr(grad_x / spread[:, None], wanted[1] / spread[:, None]) >= 22


@pytest.mark.parametrize(("recipe", "dtype"), [("rowwise", E4M3), ("tensorwise", E5M2), ("delayed", E5M2)])
def test_gradients_have_the_recipes_format(recipe, dtype):
    model = convert(stack(16, 16), recipe)
    model[0].weight.data = torch.eye(16)
    grad = torch.full((1, 16), 0.3)
    grad[0, 0] = 1.0

    grad_x = one_pass(model, randn(1, 16), grad)[1]

    top = torch.finfo(dtype).max
    torch.testing.assert_close(grad_x, (grad * top).to(dtype).float() / top)


@pytest.mark.parametrize("fp8_weights", [False, True])
def test_the_served_layer_computes_what_rowwise_trained(fp8_weights):
    model, x = convert(stack(64, 32)), randn(9, 64)
    if fp8_weights:
        training.AdamW(model)

    served = Fp8Linear(served_weights(model)["0"], model[0].bias.detach())

    torch.testing.assert_close(served(x), model(x), rtol=1e-5, atol=1e-5)  # The order of float32 sums.


@pytest.mark.parametrize("recipe", RECIPES)
def test_autocast_gives_16_bit_outputs_and_float32_gradients(device, sqnr, recipe):
    model, x, grad = stack(64, 48, device=device), randn(40, 64).to(device), randn(40, 48, seed=1).to(device, BF16)
    wanted = one_pass(model, x, grad.float())

    with torch.autocast(device.type, BF16):
        out, *grads = one_pass(convert(model, recipe), x, grad)

    assert (out.dtype, *{each.dtype for each in grads}) == (BF16, torch.float32)
    assert min(map(sqnr, (out, *grads), wanted)) >= 20


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("frozen", ["input", "weight"])
def test_freezing_one_operand_leaves_the_others_gradient(recipe, frozen):
    model, x, grad = convert(stack(32, 48), recipe), randn(7, 32), randn(7, 48, seed=1)
    _, grad_x, grad_weight, _ = one_pass(copy.deepcopy(model), x, grad)
    model[0].weight.requires_grad_(frozen != "weight")

    model(x.requires_grad_(frozen != "input")).backward(grad)

    assert torch.equal(x.grad, grad_x) if frozen == "weight" else torch.equal(model[0].weight.grad, grad_weight)


@pytest.mark.parametrize("size", [1e-6, 1e6])
def test_delayed_is_right_on_its_first_step_at_any_size(sqnr, size):
    model, x, grad = stack(64, 64), randn(64, 64) * size, randn(64, 64, seed=1) / size
    model[0].bias = None
    wanted = one_pass(model, x, grad)

    assert min(map(sqnr, one_pass(convert(model, "delayed"), x, grad), wanted)) >= 20


def test_delayed_makes_no_absmax_pass_once_it_has_a_history(monkeypatch):
    model, x = convert(stack(16, 16), "delayed"), randn(4, 16)
    first = one_pass(model, x, x)
    monkeypatch.delattr(ops.emulation, "absmax")

    assert torch.equal(one_pass(model, x, x)[0], first[0])


def test_delayed_remembers_every_accumulated_batch_until_it_is_old():
    model, x = convert(stack(16, 16), "delayed"), torch.ones(4, 16)
    (model(x * 100) + model(x)).sum().backward()
    allowed = []

    for _ in range(LENGTH + 1):
        model(x).sum().backward()
        allowed.append(model[0].history.expected[0].item())

    assert allowed == [200] * LENGTH + [2]


def test_delayed_forgets_an_overflow_and_ignores_evaluation(sqnr):
    model, x = convert(stack(16, 16), "delayed"), randn(16, 16)
    wanted = one_pass(model, x, x)
    one_pass(model, x, x / 0)
    model.eval()(x * 1e9)

    assert min(map(sqnr, one_pass(model.train(), x, x), wanted)) > 100


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_nothing_in_accumulated_delayed_passes(device, reentrant):
    def run(call):
        model = convert(stack(32, 32, 32, device=device), "delayed")
        for step in range(3):
            batches = [(randn(8, 32, seed=2 * step + half) * 1.3**step).to(device).requires_grad_() for half in (0, 1)]
            for out in [call(model, x) for x in batches]:
                out.square().sum().backward()
        return [*(parameter.grad for parameter in model.parameters()), *model.state_dict().values()]

    plain, repeated = (
        run(lambda model, x: model(x)),
        run(lambda model, x: checkpoint(model, x, use_reentrant=reentrant)),
    )

    assert all(map(torch.equal, plain, repeated))


def test_convert_keeps_parameters_names_and_skipped_layers():
    model = nn.ModuleDict({"blocks": stack(16, 16, 32, 5), "lm_head": nn.Linear(32, 7), "lora_A": stack(16, 8)})
    parameters, keys = list(model.parameters()), list(model.state_dict())

    convert(model, skip=["2"])

    assert list(served_weights(model)) == ["blocks.0", "blocks.1"]
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert list(model.state_dict()) == keys


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: convert(stack(16, 16), "blockwise"), "rowwise, tensorwise, delayed"),
        (lambda: convert(stack(16, 16, 5)), r"multiples of 16. Pass skip=\['1'\]"),
        (lambda: convert(stack(16, 16), skip=["head"]), "matches no linear layer"),
        (lambda: convert(nn.Linear(16, 16)), "nn.Sequential"),
        (lambda: convert(stack(16, 16).double()), "float64"),
        (lambda: convert(stack(16, 16))(randn(2, 32)), "16 features"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
        lambda layer: layer.register_forward_hook(print),
        lambda layer: layer.register_full_backward_hook(print),
        lambda layer: setattr(layer, "forward", layer.forward),
    ],
)
def test_a_layer_that_would_lose_its_hooks_is_refused(change):
    model = stack(16, 16, 16)
    change(model[1])

    with pytest.raises(ValueError, match=r"has hooks.*skip=\['1'\]"):
        convert(model)
    assert not served_weights(model)


@pytest.mark.parametrize(("arch", "message"), [("sm_80", "no FP8 units"), ("gfx942", "rowwise recipe")])
def test_a_gpu_without_the_recipes_formats_is_refused(pretend, arch, message):
    pretend(GPUS[arch])

    with pytest.raises(ValueError, match=message):
        convert(stack(16, 16), "tensorwise")(randn(2, 16))


def test_the_public_names():
    assert training.__all__ == ["AdamW", "attention", "convert", "register_attention", "served_weights"]
