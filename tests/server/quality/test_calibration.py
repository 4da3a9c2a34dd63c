"""What `quantize --calibration` gains, as transformers sees it."""

import pytest
import torch

from exports import ROW, SPARSE, Draft, draft_of, random_model, spread
from fp8_server.quality import calibration
from loading import raw
from quality import BASE, PROSE, activations, command, quantization_of, quantized, stored, text_file

HELD_OUT = list(PROSE[1024:1280].encode())


def real_weight(tensors, module, block=ROW):
    codes = tensors[f"{module}.weight"]
    return codes.float() * spread(tensors[f"{module}.weight_scale"], block, codes.shape)


@pytest.mark.parametrize(("scheme", "block"), [("dynamic", ROW), ("static", ROW), ("block", (128, 128))])
def test_every_layer_is_closer_on_other_text(tmp_path, device, scheme, block):
    flags = ["--calibration", text_file(tmp_path, PROSE[:1024]), "--window", 256, "--device", device]
    plain = quantized(BASE, tmp_path / "plain", "--scheme", scheme.replace("static", "dynamic"))

    calibrated = quantized(BASE, tmp_path / "calibrated", "--scheme", scheme, *flags)

    seen, original, both = activations(BASE, HELD_OUT), stored(BASE), (stored(calibrated), stored(plain))
    for module in Draft().projections:
        errors = [real_weight(tensors, module, block) - original[f"{module}.weight"] for tensors in both]
        ours, theirs = ((seen[f"{module}.input_scale"] @ error.T).square().sum() for error in errors)
        assert ours < 0.7 * theirs, module
    # Nothing moves between layers, so an adapter for the source model still fits.
    assert all(torch.equal(both[0][name], tensor) for name, tensor in original.items() if "_proj" not in name)
    if scheme != "static":
        assert both[0].keys() == both[1].keys() and quantization_of(calibrated) == quantization_of(plain)


def test_each_expert_is_rounded_for_its_own_tokens_or_else_plainly_and_listed(tmp_path, monkeypatch):
    model = random_model("qwen3_moe", num_hidden_layers=1, num_key_value_heads=2, head_dim=16, **SPARSE)
    source, text = draft_of(model, tmp_path / "source").source, PROSE[:160]
    mlp, seen, samples = model.model.layers[0].mlp, [], []
    mlp.register_forward_pre_hook(lambda _, x: seen.append(x[0][0]))
    model(torch.tensor([list(text.encode())]))
    chosen = (seen[0] @ mlp.gate.weight.T).topk(2).indices
    routed = [seen[0][(chosen == expert).any(1)] for expert in range(5)]
    starved = [expert for expert in range(5) if len(routed[expert]) < 64]
    original = calibration.Compensation
    monkeypatch.setattr(calibration, "Compensation", lambda inputs: samples.append(inputs) or original(inputs))
    flags = ["--scheme", "static", "--calibration", text_file(tmp_path, text), "--device", "cpu"]

    log = command("quantize", source, tmp_path / "out", *flags).stderr

    assert 0 < len(starved) < 5
    assert f"plain rounding: experts {', '.join(map(str, starved))} of model.layers.0." in log
    tensors, plain = stored(tmp_path / "out"), stored(quantized(source, tmp_path / "plain", "--device", "cpu"))
    for expert, inputs in enumerate(routed):
        prefix = f"model.layers.0.mlp.experts.{expert}"
        for name in (f"{prefix}.{each}_proj.weight" for each in ("gate", "up", "down")):
            assert torch.equal(raw(tensors[name]), raw(plain[name])) == (expert in starved)
        if expert in starved:  # Its few tokens say little about the largest to come.
            assert tensors[f"{prefix}.up_proj.input_scale"] * 448 >= 1.999 * seen[0].abs().max()
        else:
            assert any(each.shape == inputs.shape and torch.allclose(each, inputs, atol=1e-4) for each in samples)


def test_too_short_a_text_gives_plain_rounding_and_says_so(tmp_path):
    result = command("quantize", BASE, tmp_path / "out", "--calibration", text_file(tmp_path, "Hello"))

    assert "plain rounding: model.layers.1.self_attn.q_proj" in result.stderr
    assert "Calibrating" in result.stderr and "2/2" in result.stderr


def test_an_infinite_weight_that_no_later_layer_shows_is_refused(tmp_path):
    draft = Draft()
    draft.tensors["model.layers.1.mlp.down_proj.weight"][3, 5] = torch.inf

    with pytest.raises(ValueError, match=r"down_proj\.weight holds NaN or infinity"):
        quantized(draft.save(tmp_path / "source"), tmp_path / "out", "--calibration", text_file(tmp_path))
