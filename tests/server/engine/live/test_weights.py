"""After a change of weights, the engine is what a fresh start on them would be. After a failure, what it was."""

import itertools

import pytest
import torch

from checkpoints import CHECKPOINTS, EXPERT_NAMES, FAMILY_NAMES, NAMES, expected
from exports import E4M3, TENSOR, Draft, K, Q, V, retrained
from fp8 import ScaledTensor, fp8_quantize
from fp8_loaders.files import reader
from fp8_server import LLM
from fp8_server.engine import orders
from fp8_server.engine.live.weights import WeightsLostError
from fp8_server.engine.messages import Request
from fp8_server.engine.run.runner import Runner
from numerics import ON_GPU, slow_except

IDS = expected("base-bf16")["input_ids"].tolist()
BASE = CHECKPOINTS / "base-bf16"
NORM = "model.norm.weight"
SMALL = {"max_batch_size": 2, "max_batch_prefill_tokens": 48, "max_batch_total_tokens": 2048, "max_total_tokens": 128}
NO_ROOM = SMALL | {"max_batch_total_tokens": 128}  # For a copy of the weights.
CPU = {"device": "cpu", "dtype": "float32", "weight_only": True}


def behaviour(llm):
    """Through prefill, the prefix cache and decoding."""
    (reply,) = llm.generate([IDS], 3, logprobs=0, ignore_eos=True)
    return llm.logits(IDS).tolist(), [token.logprob for token in reply.logprobs]


def of_fresh_start(model, **options):
    with LLM(model, **SMALL | options) as llm:
        return behaviour(llm)


@pytest.mark.parametrize("name", slow_except([*NAMES, *EXPERT_NAMES, *FAMILY_NAMES], "ct-static-kv"))
def test_after_a_swap_logits_are_those_of_a_fresh_start(tmp_path, name):
    new = retrained(name).save(tmp_path)
    with LLM(CHECKPOINTS / name, **SMALL) as llm:
        before, graphs = behaviour(llm), llm._engine._engine._runner._graphs
        llm.load_weights(new)

        assert before != behaviour(llm) == of_fresh_start(new)
        assert llm._engine._engine._runner._graphs is graphs


@pytest.mark.parametrize("name", slow_except(["ct-block", *EXPERT_NAMES, *FAMILY_NAMES], "families/qwen3_5_moe"))
def test_what_blocks_derive_from_weights_is_updated_where_graphs_read_it(tmp_path, monkeypatch, name):
    monkeypatch.setattr("fp8.matmul.backends.reference.cpu_weight_dtype", lambda _: torch.float32)
    new = retrained(name).save(tmp_path)
    with LLM(CHECKPOINTS / name, device="cpu", **SMALL) as llm:
        decoder = llm._engine._engine._runner.decoder
        modules = decoder._for_all_rows
        monkeypatch.setattr(Runner, "has_graphs", True)
        llm.load_weights(new)

        assert decoder._for_all_rows is modules and behaviour(llm) == of_fresh_start(new, device="cpu")


def test_a_16_bit_checkpoint_is_quantized_as_at_the_start(tmp_path):
    new = retrained("base-bf16").save(tmp_path)
    with LLM(BASE, quantize="fp8", **SMALL) as llm:
        llm.load_weights(new)

        assert behaviour(llm) == of_fresh_start(new, quantize="fp8")


@pytest.mark.parametrize("block", [(128, 128), TENSOR])
def test_a_16_bit_checkpoint_is_quantized_in_the_served_scheme(tmp_path, block):
    def quantized(draft):
        for module in draft.projections:
            draft.quantize(module, block, scale_name="weight_scale" if block == TENSOR else "weight_scale_inv")
        draft.quantization.update(quant_method="fp8", activation_scheme="dynamic")
        draft.quantization.update({} if block == TENSOR else {"weight_block_size": block})
        return draft

    with LLM(quantized(Draft()).save(tmp_path / "old"), **SMALL) as llm:
        llm.load_weights(retrained("base-bf16").save(tmp_path / "floats"))

        assert behaviour(llm) == of_fresh_start(quantized(retrained("base-bf16")).save(tmp_path / "new"))


def test_modules_that_share_a_scale_are_quantized_together_and_only_together(tmp_path):
    tensors, draft = Draft().tensors, Draft("ct-static")
    for module in (K, V):
        draft.tensors[f"{module}.weight_scale"] = draft.tensors[f"{Q}.weight_scale"]
    with LLM(draft.save(tmp_path), **SMALL) as llm:
        (qkv,) = llm._engine._changes.weights._weights.linears["model.layers.0.qkv"]
        before = behaviour(llm)
        with pytest.raises(ValueError, match="one scale between them"):
            llm.load_weights({f"{Q}.weight": tensors[f"{Q}.weight"]})
        assert behaviour(llm) == before

        llm.load_weights({name: tensor * 2 for name, tensor in tensors.items()})

        whole = torch.cat([tensors[f"{module}.weight"] for module in (Q, K, V)]) * 2
        assert torch.equal(qkv.weight.dequantize().cpu(), fp8_quantize(whole, granularity="tensor").dequantize())


@pytest.fixture(scope="module")
def served():
    with LLM(CHECKPOINTS / "ct-dynamic-ignore", **SMALL) as llm:
        behaviour(llm)
        yield llm


def other_norms(draft, folder):
    draft.config["rms_norm_eps"] = 0.1
    return draft.save(folder)


def other_tokens(draft, folder):
    path = draft.save(folder) / "tokenizer.json"
    path.write_text(path.read_text().replace("im_start", "im_begin"))
    return folder


def weight_only(draft, folder):
    for group in draft.quantization["config_groups"].values():
        group["input_activations"] = None
    return draft.save(folder)


def missing_tensor(draft, folder):
    del draft.tensors[NORM]
    return draft.save(folder)


def nan_code(draft, folder):
    draft.tensors["model.layers.1.mlp.up_proj.weight"].view(torch.uint8)[0, 0] = 0xFF
    return draft.save(folder)


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (other_norms, "differs in rms_norm_eps"),
        (other_tokens, "has other tokens"),
        (missing_tensor, "norm.weight is missing"),
        (nan_code, "up_proj.weight holds NaN"),
        (weight_only, "quantized in another way.*with inputs unrounded"),
    ],
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(served, tmp_path, spoil, complaint):
    before = served.logits(IDS)

    with pytest.raises(ValueError, match=complaint):
        served.load_weights(spoil(retrained("ct-dynamic-ignore"), tmp_path))

    assert torch.equal(served.logits(IDS), before) and served._engine.status.version == "0"


def fail_halfway(monkeypatch, error):
    read, count = reader._read, itertools.count()

    def failing(*arguments):
        if next(count) == 9:
            raise error
        read(*arguments)

    monkeypatch.setattr(reader, "_read", failing)


@pytest.mark.parametrize("error", [ValueError("bad disk"), KeyboardInterrupt()])
@pytest.mark.parametrize("sizes", [SMALL, NO_ROOM], ids=["from the cache", "from the old files"])
def test_if_reading_fails_halfway_the_old_weights_come_back(tmp_path, monkeypatch, sizes, error):
    old, new = Draft("ct-static").save(tmp_path / "old"), retrained("ct-static").save(tmp_path / "new")
    with LLM(old, **sizes) as llm:
        before = behaviour(llm)
        if sizes is SMALL:
            (old / "model.safetensors").unlink()
        fail_halfway(monkeypatch, error)
        with pytest.raises(type(error)):
            llm.load_weights(new)

        assert behaviour(llm) == before


def test_a_mix_that_cannot_be_undone_is_not_served_until_a_whole_checkpoint_replaces_it(tmp_path, monkeypatch):
    old, new = Draft("ct-static").save(tmp_path / "old"), retrained("ct-static").save(tmp_path / "new")
    with LLM(old, **NO_ROOM) as llm:
        (old / "model.safetensors").unlink()
        fail_halfway(monkeypatch, ValueError("bad disk"))
        with pytest.raises(WeightsLostError, match=r"bad disk.*was removed"):
            llm.load_weights(new)
        llm.load_weights({NORM: Draft().tensors[NORM]})
        with pytest.raises(ValueError, match="could not be undone"):
            llm.generate("a")

        llm.load_weights(new)
        assert behaviour(llm) == of_fresh_start(new, **NO_ROOM)


@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise"])
def test_a_trainers_codes_are_served_as_they_are(tmp_path, recipe):
    from transformers import AutoModelForCausalLM

    from fp8.training import convert, served_weights

    model = convert(AutoModelForCausalLM.from_pretrained(retrained("base-bf16").save(tmp_path / "in")), recipe)
    exported = retrained("base-bf16")
    for module, codes in served_weights(model).items():
        scale = codes.scale.expand(len(codes.data), 1)
        exported.tensors |= {f"{module}.weight": codes.data, f"{module}.weight_scale": scale}
    exported.quantization.update(quant_method="fbgemm_fp8", activation_scale_ub=1e9)
    with LLM(BASE, quantize="fp8", **SMALL) as llm:
        llm.load_weights(model.state_dict() | served_weights(model))

        assert behaviour(llm) == of_fresh_start(exported.save(tmp_path / "out"))


@pytest.mark.parametrize("family", slow_except(["qwen3_moe", "mixtral", "phi3"], "qwen3_moe", "phi3"))
def test_parameters_are_taken_as_transformers_holds_them(tmp_path, family):
    from exports import SPARSE, draft_of, random_model

    sizes = {"qwen3_moe": SPARSE | {"attention_bias": True}, "mixtral": {"num_key_value_heads": 2}}
    model = random_model(family, **sizes.get(family, {}))
    draft_of(model, tmp_path / "old")
    for parameter in model.parameters():
        parameter.copy_(parameter.flip(-1))
    draft_of(model, tmp_path / "new")
    with LLM(tmp_path / "old", quantize="fp8", **SMALL) as llm:
        llm.load_weights(model.named_parameters())

        assert behaviour(llm) == of_fresh_start(tmp_path / "new", quantize="fp8")


@pytest.mark.parametrize("as_stream", [False, True])
@pytest.mark.parametrize(
    ("name", "value", "complaint"),
    [
        ("model.nothing.weight", torch.ones(1), "has no model.nothing.weight"),
        (f"{Q}.weight", torch.ones(3, 3), "has shape"),
        (f"{Q}.weight", torch.full((256, 256), torch.inf), "NaN or infinity"),
        (f"{Q}.weight", torch.ones(256, 256).to(E4M3), "together with their scales"),
        (Q, fp8_quantize(torch.ones(256, 256), granularity=(64, 64)), "does not fit"),
        (Q, ScaledTensor(torch.full((256, 256), torch.nan).to(E4M3), torch.ones(1, 1)), "NaN or infinity"),
        (NORM, [1.0], "is a list"),
    ],
)
def test_one_bad_tensor_undoes_the_whole_update(served, as_stream, name, value, complaint):
    before = served.logits(IDS)
    tensors = retrained("base-bf16").tensors | {name: value}

    with pytest.raises(ValueError, match=complaint):
        served.load_weights(iter(tensors.items()) if as_stream else tensors)

    assert torch.equal(served.logits(IDS), before)


def test_a_tied_output_layer_must_equal_the_embeddings():
    embeddings = Draft().tensors["model.embed_tokens.weight"]
    with LLM(BASE, **SMALL) as llm, pytest.raises(ValueError, match="the two that were sent differ"):
        llm.load_weights({"model.embed_tokens.weight": embeddings, "lm_head.weight": embeddings * 2})


@pytest.mark.parametrize("speculate", [0, 2])
@pytest.mark.parametrize("mode", ["wait", "keep", "abort"])
def test_a_running_request_finishes_first_or_goes_on_or_ends_as_the_caller_chooses(tmp_path, mode, speculate):
    new = retrained("ct-static").save(tmp_path)
    with LLM(CHECKPOINTS / "ct-static", speculate=speculate, **SMALL, **CPU) as llm:
        engine, events = llm._engine, []
        (alone,) = llm.generate([IDS], 12, ignore_eos=True)
        engine.add(Request(0, IDS, 12, ignore_eos=True))
        while len(events) < 2:
            events += [(token.request_id, token.id) for token in engine.step().tokens]
        engine.submit(orders.Pause(mode), lambda _: None)
        engine.submit(orders.LoadWeights(str(new)), lambda outcome: events.append(outcome.error or "swapped"))
        engine.submit(orders.Resume(), lambda _: None)
        report = engine.step()
        events += [(token.request_id, token.id) for token in report.tokens]
        failures = report.failures
        engine.add(Request(1, IDS, 12, ignore_eos=True))
        while engine.has_work:
            report = engine.step()
            events += [(token.request_id, token.id) for token in report.tokens]
            failures += report.failures
    cut = events.index("swapped")
    before, after, later = (
        [token for request, token in part if request == wanted]
        for part, wanted in ((events[:cut], 0), (events[cut + 1 :], 0), (events[cut + 1 :], 1))
    )

    with LLM(new, **SMALL, **CPU) as fresh:
        assert later == fresh.generate([IDS], 12, ignore_eos=True)[0].token_ids != alone.token_ids
        assert before == alone.token_ids[: len(before)] and (len(before) == 12) == (mode == "wait")
        rest = fresh.generate([IDS + before], 12 - len(before), ignore_eos=True)[0].token_ids if mode == "keep" else []
    assert after == rest and [each.request_id for each in failures] == [0] * (mode == "abort")


@pytest.mark.parametrize("speculate", [0, pytest.param(2, marks=ON_GPU)])
def test_a_model_that_slept_answers_as_before(speculate):
    with LLM(CHECKPOINTS / "ct-static-kv", speculate=speculate, fixed_drafts=speculate > 0, **SMALL) as llm:
        before = behaviour(llm)
        cache = next(iter(llm._engine._engine._runner.caches.by_module.values()))
        llm.sleep()
        assert cache.keys.untyped_storage().nbytes() == 0
        for call in (lambda: llm.generate("a"), lambda: llm.load_weights(BASE)):
            with pytest.raises(ValueError, match="sleeps"):
                call()

        llm.wake()
        assert behaviour(llm) == before
