"""Models with recurrent layers, through every part of the product."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from checkpoints import CHECKPOINTS, expected, relative_error
from exports import HYBRID, ROW, SPARSE, Draft, draft_of, random_model, spread
from fp8_server import LLM
from fp8_server.cli.inspect import inspect
from fp8_server.engine.messages import Request, Sampling
from fp8_server.engine.options import EngineOptions
from fp8_server.engine.workers.start import start_engine
from fp8_server.quality.evaluation import EvaluateOptions, evaluate_checkpoint
from fp8_server.quality.quantizing import QuantizeOptions, quantize_checkpoint
from fp8_server.quality.windows import TextSample
from loading import plan_of

MODEL = CHECKPOINTS / "families/qwen3_5_moe"
TEXT = expected("families/qwen3_5_moe")["input_ids"].tolist()
EXACT = EngineOptions(str(MODEL), device="cpu", dtype="float32", weight_only=True, max_batch_size=4)


def run(engine, *requests):
    tokens = {request.id: [] for request in requests}
    for request in requests:
        engine.add(request)
    while engine.has_work:
        report = engine.step()
        assert not report.failures
        for token in report.tokens:
            tokens[token.request_id].append(token)
    assert report.held_tokens == 0
    return list(tokens.values())


def assert_as_one_unbroken_pass(requests, outputs):
    plain = start_engine(replace(EXACT, prefix_caching=False))
    for request, tokens in zip(requests, outputs, strict=True):
        ids = [token.id for token in tokens]
        logprobs = plain.logits(request.prompt + ids)[len(request.prompt) - 1 : -1].log_softmax(1)
        wanted = logprobs[range(len(ids)), ids].tolist()
        assert [token.logprobs.chosen for token in tokens] == pytest.approx(wanted, abs=1e-3)


def request(number, prompt, new_tokens, **options):
    sampling = Sampling(temperature=1.0, seed=number)
    return Request(number, prompt, new_tokens, sampling, ignore_eos=True, logprobs=0, **options)


def test_chunks_preemption_and_stale_slots_change_nothing():
    engine = start_engine(replace(EXACT, max_batch_total_tokens=224, max_batch_prefill_tokens=37))
    with torch.inference_mode():
        cache = engine._runner.caches.by_module["model.language_model.layers.0.linear_attn"]
        for tensor in (cache.states, cache.inputs):
            tensor.fill_(torch.nan)
    engine.add(request(9, TEXT, 5))
    engine.step()
    engine.abort(9)
    requests = [request(n, TEXT[n : 60 + n], 40) for n in range(4)]

    outputs = run(engine, *requests)

    assert engine._scheduler.preemptions
    assert_as_one_unbroken_pass(requests, outputs)


def test_choices_and_later_turns_start_from_snapshots_and_change_nothing():
    engine = start_engine(EXACT)
    choices = [request(n, TEXT, 45) for n in range(2)]
    outputs = run(engine, *choices)
    turns = [request(2, TEXT[:-4] + TEXT[:20], 3), request(3, TEXT + [token.id for token in outputs[0]], 3)]

    outputs += run(engine, *turns)

    assert [tokens[0].cached_tokens for tokens in outputs] == [0, 128, 128, 192]
    assert_as_one_unbroken_pass(choices + turns, outputs)


def test_a_prompt_is_scored_alike_in_chunks_and_after_it_was_cached():
    engine = start_engine(replace(EXACT, max_batch_prefill_tokens=50))
    run(engine, request(0, TEXT, 1))

    ((first,),) = run(engine, request(1, TEXT, 1, prompt_logprobs=0))

    wanted = start_engine(EXACT).logits(TEXT).log_softmax(1)[range(149), TEXT[1:]].tolist()
    assert [entry.chosen for entry in first.prompt_logprobs] == pytest.approx(wanted, abs=1e-3)


def test_a_shared_expert_in_another_format_than_the_others_runs_apart(tmp_path):
    draft = Draft("families/qwen3_5_moe")
    for name in [name for name in draft.tensors if "layers.0.mlp.shared_expert." in name and name.endswith("weight")]:
        draft.tensors[name] = draft.tensors[name].float() * draft.tensors.pop(f"{name}_scale_inv").float()
    folder = draft.save(tmp_path / "model")

    with LLM(folder, device="cpu", dtype="float32", weight_only=True, max_batch_size=1) as llm:
        assert relative_error(llm.logits(TEXT), expected("families/qwen3_5_moe")["logits_weight_only"]) < 0.001
    assert [name.split(".")[3] for name in plan_of(folder).linears if name.endswith("shared_down")] == ["0"]


def test_inspect_reports_the_state_and_what_is_skipped(capsys):
    inspect(str(MODEL), as_json=True, device="cpu")

    report = json.loads(capsys.readouterr().out)
    state = {"dtype": "float32", "layers": 1, "bytes_per_sequence": 4 * 64 * 64 * 4 + 4 * 512 * 2}
    assert (report["recurrent_state"], report["warnings"]) == (state, [])
    assert [layer["layer"] for layer in report["kv_cache"]["layers"]] == [1]
    assert "speculative decoding" in report["skipped"]["mtp.fc.weight"]


@pytest.mark.parametrize(
    ("model_type", "scheme"), [("qwen3_5_text", "dynamic"), ("qwen3_5_moe_text", "static"), ("qwen3_next", "block")]
)
def test_hybrids_are_quantized_and_evaluated(tmp_path, model_type, scheme):
    experts = {} if model_type == "qwen3_5_text" else SPARSE | {"shared_expert_intermediate_size": 32}
    model = random_model(model_type, num_key_value_heads=2, **HYBRID, **experts)
    source, out, text = tmp_path / "source", tmp_path / "out", tmp_path / "text.txt"
    draft = draft_of(model, source)
    text.write_text(json.__doc__)
    sample = TextSample(text, window=70, max_tokens=140)

    quantize_checkpoint(QuantizeOptions(str(source), out, scheme, kv_scales=True, calibration=sample))
    report = evaluate_checkpoint(EvaluateOptions(EngineOptions(str(out)), str(source), sample))

    assert report["warnings"] == []
    assert [product.scheme for product in plan_of(out).linears["model.layers.0.steps"]] == [None]
    delta_net = [layer["sqnr_db"] for layer in report["layers"] if ".linear_attn." in layer["module"]]
    assert len(delta_net) >= 2 and all(25 < sqnr < 34 for sqnr in delta_net)  # Two e4m3 roundings give about 28.6 dB.
    assert [stage["rounds"] for stage in report["stages"]] == ["weights", "activations", "kv_cache"]
    written = load_file(out / "model-00001-of-00001.safetensors")
    for name in [name for name in written if name.endswith("weight_scale")]:
        codes = written[name.removesuffix("_scale")]
        real = codes.float() * spread(written[name], (128, 128) if scheme == "block" else ROW, codes.shape)
        draft.tensors[name.removesuffix("_scale")] = real
    assert_gives_the_logits_of(draft.save(tmp_path / "dequantized"), out, kv_cache_dtype="model")


def test_a_hybrid_is_quantized_while_loading_except_for_its_smallest_projections(tmp_path):
    draft = draft_of(random_model("qwen3_5_text", num_key_value_heads=2, **HYBRID), tmp_path / "source")
    for module in [*draft.projections, *(f"model.layers.0.linear_attn.in_proj_{name}" for name in ("qkv", "z"))]:
        draft.quantize(module, ROW)
    draft.tensors = {name: tensor.float() for name, tensor in draft.real.items()}

    assert_gives_the_logits_of(draft.save(tmp_path / "dequantized"), tmp_path / "source", quantize="fp8")


def assert_gives_the_logits_of(dequantized, folder, **options):
    wanted = AutoModelForCausalLM.from_pretrained(dequantized, dtype=torch.float32)(torch.tensor([TEXT[:70]])).logits[0]
    with LLM(folder, device="cpu", dtype="float32", weight_only=True, max_batch_size=1, **options) as llm:
        assert relative_error(llm.logits(TEXT[:70]), wanted) < 0.001
