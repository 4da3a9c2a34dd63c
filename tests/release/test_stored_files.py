"""What the release wrote still opens, whole, and `quantize` still writes it."""

import json

import pytest
import torch
from safetensors.torch import load_file

from fp8_server import LLM
from quality import BASE, quantized
from released import RECORDS, RUNS, SCHEMES, TOKEN_IDS, UNCALIBRATED_SCHEMES, digest_of, train_one_step, training_run


def assert_same_state(model, optimizer, expected, **tolerances):
    def widened(state):
        return {name: tensor.double() for name, tensor in state.items()}

    settings = optimizer.state_dict()
    expected_settings = dict(expected["optimizer"])
    torch.testing.assert_close(widened(model.state_dict()), widened(expected["model"]), **tolerances)
    torch.testing.assert_close(settings["state"], expected_settings.pop("state"), **tolerances)
    assert {key: settings[key] for key in expected_settings} == expected_settings


@pytest.mark.parametrize("recipe", RUNS)
def test_a_training_run_of_version_1_resumes_as_it_did(recipe):
    # weights_only refuses a file that names any class of ours, so no move of a module can break these.
    saved = torch.load(RECORDS / f"{recipe}.pt", weights_only=True)
    expected = torch.load(RECORDS / f"{recipe}-next-step.pt", weights_only=True)
    model, optimizer = training_run(recipe, seed=1)

    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])

    assert saved["optimizer"]["version"] == 1
    assert_same_state(model, optimizer, saved, rtol=0, atol=0)
    output = train_one_step(model, optimizer, expected["batch"])
    # Another CPU may add in another order.
    torch.testing.assert_close(output, expected["output"], rtol=1e-5, atol=1e-6)
    assert_same_state(model, optimizer, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_quantized_checkpoint_gives_the_logits_that_it_gave(scheme):
    expected = load_file(RECORDS / "logits.safetensors")[scheme]

    with LLM(RECORDS / scheme, device="cpu", dtype="float32") as llm:
        logits = llm.logits(TOKEN_IDS)
        (result,) = llm.generate([TOKEN_IDS], max_new_tokens=1)

    # The float32 limit of tests/checkpoints/README.md. Without activation rounding, the error is above 0.04.
    assert (logits - expected).norm() / expected.norm() < 0.008
    assert result.token_ids == [expected[-1].argmax()]
    assert result.finish_reason == "length"
    assert isinstance(result.text, str)


@pytest.mark.parametrize("scheme", UNCALIBRATED_SCHEMES)
def test_without_calibration_quantize_writes_the_tensors_that_it_wrote(tmp_path, scheme):
    out = quantized(BASE, tmp_path / "out", "--scheme", scheme, "--device", "cpu")

    assert digest_of(out) == json.loads((RECORDS / "digests.json").read_text())[scheme]
