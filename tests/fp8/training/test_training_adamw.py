import copy
import io

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from fp8.training import AdamW, convert, served_weights
from numerics import E4M3, randn

RECIPES = ("rowwise", "tensorwise", "delayed")
BF16, F32 = torch.bfloat16, torch.float32


def network(seed=0, device="cpu", dtype=F32):
    model = nn.Sequential(nn.Linear(32, 48), nn.LayerNorm(48), nn.Linear(48, 16, bias=False))
    for index, parameter in enumerate(model.parameters()):
        parameter.data = randn(*parameter.shape, seed=10 * seed + index) / 4
    return model.to(device, dtype)


def set_gradients(model, step, size=1.0):
    for index, parameter in enumerate(model.parameters()):
        grad = randn(*parameter.shape, seed=100 * step + index) * size
        parameter.grad = grad.to(parameter.device, parameter.grad_dtype)


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        for part in range(2):
            x = randn(16, 32, seed=2 * step + part).to(model[1].weight)
            loss = (model(x) - x[:, :16]).float().square().mean()
            loss.backward()
        optimizer.step()
    return loss.item()


def real_weight(model):
    return served_weights(model)["0"].dequantize()


@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise"])
@pytest.mark.parametrize("max_norm", [None, 20.0])
def test_master_weights_follow_torchs_adamw(device, sqnr, recipe, max_norm):
    model, twin = convert(network(device=device), recipe), network(device=device).double()
    ours = AdamW(model, 0.05, weight_decay=0.2, max_grad_norm=max_norm, master_weights=True)
    matrices, vectors = ([each for each in twin.parameters() if each.ndim == ndim] for ndim in (2, 1))
    groups = [{"params": matrices, "weight_decay": 0.2}, {"params": vectors, "weight_decay": 0.0}]
    theirs = torch.optim.AdamW(groups, 0.05)
    schedules = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9) for optimizer in (ours, theirs)]

    for step, size in enumerate([0.1, 10, 1, 0.01, 5]):
        for each in (model, twin):
            set_gradients(each, step, size)
        if max_norm:
            nn.utils.clip_grad_norm_(twin.parameters(), max_norm)
        for stepper in (ours, theirs, *schedules):
            stepper.step()

    for found, wanted in zip(model.parameters(), twin.parameters(), strict=True):
        assert sqnr(ours.state[found].get("master", found), wanted) >= 110  # float32 rounding.
    assert model[0].weight.dtype == E4M3
    assert sqnr(real_weight(model), twin[0].weight) >= 30  # One rounding to e4m3.


@pytest.mark.parametrize("kind", ["rowwise", "tensorwise", "bfloat16"])
def test_updates_far_below_one_code_add_up(device, kind):
    model = nn.Sequential(nn.Linear(256, 256, bias=False, device=device, dtype=BF16))
    nn.init.constant_(model[0].weight, 1.5)
    optimizer = AdamW(model if kind == "bfloat16" else convert(model, kind), 1e-3, weight_decay=0)

    for _ in range(20):
        model[0].weight.grad = torch.ones(256, 256, device=device, dtype=BF16)
        optimizer.step()

    moved = 1.5 - (model[0].weight.float() if kind == "bfloat16" else real_weight(model))
    # Independent chances of 0.008 at a step of 1/8 deviate by 0.05, and the mean of 65,536 of them by 0.0002.
    assert moved.mean().item() == pytest.approx(0.02, abs=0.001)
    assert moved.std() < 0.055


@settings(max_examples=10)
@given(st.sampled_from(RECIPES), st.floats(1e-4, 100), st.integers(0, 100))
def test_weights_are_read_with_the_scale_they_were_written_with(recipe, lr, seed):
    model = convert(network(seed), recipe)
    optimizer = AdamW(model, lr, weight_decay=0)
    set_gradients(model, seed)

    for _ in range(4):
        wanted = real_weight(model) - lr * model[0].weight.grad / (model[0].weight.grad.abs() + 1e-8)
        optimizer.step()

        gaps = torch.maximum(wanted.abs() / 8, model[0].weight_scale / 512)
        assert ((real_weight(model) - wanted).abs() <= gaps + lr * 1e-5).all()


def test_a_step_of_zero_moves_no_weight(device):
    model = convert(network(device=device))
    optimizer, before = AdamW(model, 0.0), real_weight(model)
    set_gradients(model, 0)

    optimizer.step()

    assert torch.equal(real_weight(model), before)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("master_weights", [False, True])
def test_it_learns_and_a_resumed_run_continues_exactly(device, recipe, master_weights):
    model, resumed = (convert(network(seed, device, BF16), recipe) for seed in (0, 1))
    optimizer = AdamW(model, 0.02, max_grad_norm=1.0, master_weights=master_weights, seed=7)
    first_loss, file = train(model, optimizer, range(2)), io.BytesIO()
    torch.save([model.state_dict(), optimizer.state_dict()], file)
    last_loss = train(model, optimizer, range(2, 12))

    resumed_optimizer = AdamW(resumed, master_weights=master_weights)
    states = torch.load(io.BytesIO(file.getvalue()), map_location="cpu")
    resumed.load_state_dict(states[0])
    resumed_optimizer.load_state_dict(states[1])

    assert train(resumed, resumed_optimizer, range(2, 12)) == last_loss < first_loss * 0.75
    for found, wanted in zip(resumed.state_dict().values(), model.state_dict().values(), strict=True):
        assert torch.equal(found.float(), wanted.float())


@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise"])
@pytest.mark.parametrize("steps_before", [0, 1])
def test_master_copies_follow_weights_that_are_loaded_later(device, recipe, steps_before):
    model, source = (convert(network(seed, device, BF16), recipe) for seed in (0, 1))
    optimizer = AdamW(model, 0.0, master_weights=True)
    AdamW(source)
    set_gradients(model, 0)
    for _ in range(steps_before):
        optimizer.step()

    model.load_state_dict(source.state_dict())
    optimizer.step()

    assert torch.equal(real_weight(model), real_weight(source))
    assert torch.equal(model[1].weight, source[1].weight)


def test_a_copy_of_model_and_optimizer_trains_as_they_do(device):
    model = convert(network(device=device), "delayed")
    optimizer = AdamW(model, 0.02, max_grad_norm=1.0, master_weights=True, seed=7)
    train(model, optimizer, range(2))

    copies = copy.deepcopy((model, optimizer))

    assert train(*copies, range(2, 5)) == train(model, optimizer, range(2, 5))


def test_what_would_leave_fp8_weights_untrained_is_refused():
    model = convert(network())
    parameters = list(model.parameters())
    optimizer = AdamW(model)
    assert list(map(id, model.parameters())) == list(map(id, parameters))

    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)

    with pytest.raises(ValueError, match="assign=True"):
        optimizer.step()


def test_a_parameter_that_outgrew_its_moments_is_refused():
    model = nn.Embedding(4, 16)
    optimizer = AdamW(model)
    model.weight.data = torch.zeros(8, 16)
    set_gradients(model, 0)

    with pytest.raises(ValueError, match="resized"):
        optimizer.step()


def test_data_parallel_is_refused_once_weights_are_fp8():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        parallel = nn.parallel.DistributedDataParallel(convert(network()))
        parallel(randn(4, 32)).sum().backward()
        AdamW(parallel.module)

        with pytest.raises(ValueError, match="all-reduce"):
            parallel(randn(4, 32))
    finally:
        torch.distributed.destroy_process_group()


def test_the_stored_state_keeps_its_form():
    model = convert(nn.Sequential(nn.Linear(32, 16, bias=False)), "delayed")
    optimizer = AdamW(model, 0.5, max_grad_norm=2.0, master_weights=True, seed=3)

    stored = optimizer.state_dict()

    assert {name: (tensor.dtype, *tensor.shape) for name, tensor in model.state_dict().items()} == {
        "0.weight": (E4M3, 16, 32),
        "0.weight_scale": (F32, 1),
        "0.weight_absmax": (F32, 1, 1),
        "0.history.past": (F32, 3, 32),
        "0.history.seen": (F32, 3, 1, 1),
        "0.history.expected": (F32, 3, 1, 1),
        "0.history._extra_state": (torch.int64, 3),
    }
    assert model.state_dict()["0.history._extra_state"].tolist() == [1, 0, 0]
    assert list(stored.pop("state")["0.weight"]) == ["step", "first_moment", "second_moment", "master"]
    group = {"param_names": ["0.weight"], "lr": 0.5, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}
    assert stored == {"version": 1, "seed": 3, "max_grad_norm": 2.0, "param_groups": [group]}


@pytest.mark.parametrize("shape", [(1,), (1, 1)])
def test_a_tensors_scale_loads_in_either_stored_shape(shape):
    model = convert(network(), "tensorwise")
    AdamW(model)

    model.load_state_dict(model.state_dict() | {"0.weight_scale": torch.full(shape, 0.25)})

    assert served_weights(model)["0"].scale.tolist() == [[0.25]]


def test_state_of_another_version_or_kind_is_refused():
    model = convert(network(), "delayed")
    wide = copy.deepcopy(model)
    optimizer = AdamW(model)

    with pytest.raises(ValueError, match="version 2"):
        optimizer.load_state_dict(optimizer.state_dict() | {"version": 2})
    with pytest.raises(ValueError, match="version 2"):
        model.load_state_dict(model.state_dict() | {"0.history._extra_state": torch.tensor([2, 0, 0])})
    with pytest.raises(ValueError, match="master_weights"):
        optimizer.load_state_dict(AdamW(copy.deepcopy(wide), master_weights=True).state_dict())
    for source, target in ((wide, model), (model, wide)):
        with pytest.raises(ValueError, match="Load FP8 weights after"):
            target.load_state_dict(source.state_dict(), strict=False)


def test_a_copy_in_another_dtype_keeps_codes_scales_and_histories():
    model = convert(network(), "delayed")
    train(model, AdamW(model), range(2))

    other = copy.deepcopy(model).to(BF16)
    kept = {name: tensor.clone() for name, tensor in other[2].state_dict().items()}
    other(randn(4, 32).to(BF16)).sum().backward()

    for name, tensor in model[2].state_dict().items():
        assert kept[name].dtype == tensor.dtype and torch.equal(kept[name].float(), tensor.float())
    assert other[2].weight.grad.dtype == F32


def test_a_backward_from_before_a_step_is_refused(device):
    model = convert(network(device=device))
    optimizer = AdamW(model)
    out = model[2](randn(4, 48).to(device).requires_grad_())
    set_gradients(model, 0)
    optimizer.step()

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_bad_input_is_refused():
    tied = nn.Sequential(nn.Embedding(16, 16), nn.Linear(16, 16))
    tied[1].weight = tied[0].weight

    with pytest.raises(ValueError, match="Skip it in convert"):
        AdamW(convert(tied))
    with pytest.raises(ValueError, match="not its parameters"):
        AdamW(network().parameters())
    for name, value in {"lr": -1, "eps": 0, "betas": (0.99, 0.9), "max_grad_norm": 0, "weight_decay": -1}.items():
        with pytest.raises(ValueError, match=f"{name} is"):
            AdamW(network(), **{name: value})
