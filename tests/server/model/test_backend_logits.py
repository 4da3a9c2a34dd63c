"""Real exporters' checkpoints on every backend: in prefill, and decoded token by token (on a GPU, from graphs)."""

import shutil
from functools import partial
from importlib.util import find_spec

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, LlamaForCausalLM

from checkpoints import (
    CHECKPOINTS,
    EXPERT_NAMES,
    FAMILY_LIMITS,
    FAMILY_NAMES,
    FULL_LIMIT,
    WEIGHT_ONLY_LIMIT,
    expected,
    relative_error,
)
from fp8_server.engine.messages import Request
from fp8_server.engine.options import EngineOptions
from fp8_server.engine.run.runner import running_on
from fp8_server.engine.schedule.sequence import Sequence
from fp8_server.engine.workers.start import start_engine
from numerics import GPUS, ON_GPU, nearest

DTYPE = torch.bfloat16 if torch.cuda.is_available() else torch.float32
NAMES = ["ct-static", "ct-dynamic-ignore", "ct-block", "hf-finegrained"]
FBGEMM = pytest.param("fbgemm", marks=[ON_GPU, pytest.mark.skipif(not find_spec("fbgemm_gpu"), reason="needs fbgemm")])
OWN_BACKENDS = ["reference", pytest.param("triton", marks=ON_GPU)]
BACKENDS = [*OWN_BACKENDS, pytest.param("auto", marks=ON_GPU), pytest.param("scaled-mm", marks=ON_GPU), FBGEMM]


def assert_logits_within(limit, wanted, folder, token_ids, **options):
    dtype = str(DTYPE).removeprefix("torch.")
    engine = start_engine(EngineOptions(str(folder), dtype=dtype, max_batch_size=64, prefix_caching=False, **options))
    prefill = engine.logits(token_ids)
    assert relative_error(prefill, wanted) < limit
    for batch in (1, 7, 64) if torch.cuda.is_available() else (1, 3):
        for logits in decoded(engine, token_ids, batch):
            assert relative_error(logits, wanted) < limit
            assert relative_error(logits, prefill) < limit


def decoded(engine, token_ids, batch):
    """[batch, tokens, vocab], from steps that hold one token of each of `batch` copies of the text."""
    runner, scheduler, steps = engine._runner, engine._scheduler, []
    sequences = [Sequence(Request(n, token_ids[:1], 99), 512) for n in range(batch)]
    for sequence in sequences:
        scheduler.add(sequence)
    for following in [*token_ids[1:], 0]:
        with running_on(runner.decoder.device):
            steps.append(runner.decoder.logits(runner.run(scheduler.schedule().plan).drawing))
        for sequence in sequences:
            sequence.tokens.append(following)
    for sequence in sequences:
        scheduler.remove(sequence)
    return torch.stack(steps, dim=1).cpu()


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("backend", BACKENDS)
def test_logits_meet_the_full_limit(name, backend):
    wanted = expected(name)
    token_ids = wanted["input_ids"].tolist()

    assert_logits_within(FULL_LIMIT[DTYPE], wanted["logits"], CHECKPOINTS / name, token_ids, backend=backend)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("backend", [*OWN_BACKENDS, pytest.param("as on sm_80", marks=ON_GPU)])
def test_logits_meet_the_weight_only_limit(name, backend, pretend):
    wanted, options = expected(name), {"backend": backend, "weight_only": True}
    if backend == "as on sm_80":
        pretend(GPUS["sm_80"])
        options = {}
    token_ids = wanted["input_ids"].tolist()

    assert_logits_within(
        WEIGHT_ONLY_LIMIT[DTYPE], wanted["logits_weight_only"], CHECKPOINTS / name, token_ids, **options
    )


@pytest.mark.parametrize("name", EXPERT_NAMES)
@pytest.mark.parametrize("backend", OWN_BACKENDS)
def test_experts_meet_the_full_limit(name, backend):
    wanted = expected(name)
    token_ids = wanted["input_ids"].tolist()

    assert_logits_within(FULL_LIMIT[DTYPE], wanted["logits"], CHECKPOINTS / name, token_ids, backend=backend)


@pytest.mark.parametrize("name", FAMILY_NAMES)
@pytest.mark.parametrize("weight_only", [True, False])
def test_newer_families_meet_both_limits(name, weight_only):
    wanted = expected(name)
    limit = FAMILY_LIMITS[DTYPE][weight_only]
    logits = wanted["logits_weight_only"] if weight_only else wanted.get("logits_absorbed", wanted["logits"])

    assert_logits_within(limit, logits, CHECKPOINTS / name, wanted["input_ids"].tolist(), weight_only=weight_only)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("backend", BACKENDS)
def test_logits_move_the_way_that_rounding_activations_moves_them(name, backend):
    """In bfloat16, noise is as large as rounding's effect, so no distance tells them apart. Its direction does."""
    wanted = expected(name)
    token_ids = wanted["input_ids"].tolist()
    effect = (wanted["logits"].float() - wanted["logits_weight_only"]).flatten()

    def shares(**options):
        engine = start_engine(EngineOptions(str(CHECKPOINTS / name), dtype="bfloat16", max_batch_size=1, **options))
        both = (engine.logits(token_ids), decoded(engine, token_ids, 1)[0])
        return [(logits - wanted["logits_weight_only"]).flatten().dot(effect) / effect.dot(effect) for logits in both]

    assert min(shares(backend=backend)) > 0.3 > max(shares(weight_only=True))


def rounded_input(scale, module, args):
    return (nearest(args[0] / scale, torch.float8_e4m3fn) * scale).float()


@pytest.fixture(scope="module")
def shrunken(tmp_path_factory):
    """ct-static with input scales 16 times too small, and what transformers' layers make of it."""
    folder = shutil.copytree(CHECKPOINTS / "ct-static", tmp_path_factory.mktemp("shrunken") / "model")
    stored = load_file(CHECKPOINTS / "ct-static/model.safetensors")
    stored = {name: tensor / 16 if name.endswith("input_scale") else tensor for name, tensor in stored.items()}
    save_file(stored, folder / "model.safetensors")
    model = LlamaForCausalLM(AutoConfig.from_pretrained(CHECKPOINTS / "base-bf16")).float().requires_grad_(False)
    for name, parameter in model.named_parameters():
        parameter.copy_(stored[name].float() * stored.get(f"{name}_scale", torch.ones(1)).float())
    for name, module in model.named_modules():
        if (scale := stored.get(f"{name}.input_scale")) is not None:
            module.register_forward_pre_hook(partial(rounded_input, scale.double()))
    return folder, model(expected("ct-static")["input_ids"][None]).logits[0]


@pytest.mark.parametrize("backend", BACKENDS)
def test_logits_follow_shrunken_input_scales(backend, shrunken):
    folder, wanted = shrunken
    unchanged = expected("ct-static")
    # A server that ignored the scales would land on one of these.
    assert min(relative_error(unchanged[key], wanted) for key in ("logits", "logits_weight_only")) > 0.1

    assert_logits_within(FULL_LIMIT[DTYPE], wanted, folder, unchanged["input_ids"].tolist(), backend=backend)
