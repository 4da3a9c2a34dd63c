"""Nemotron 3 in FP8, laid out as ModelOpt releases it. test_whole_families.py has it in 16 bits."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from checkpoints import relative_error
from exports import TENSOR, Draft, draft_of, static
from fp8_loaders.errors import CheckpointError
from fp8_server import LLM
from fp8_server.model.families import read_config
from fp8_server.model.planning import require_rank_count
from loading import plan_of
from small_models import small_model

IDS = torch.randint(0, 256, (70,), generator=torch.Generator().manual_seed(0))
FIRST_MAMBA = "backbone.layers.0.mixer"
INPUT_SCALE = torch.tensor(0.002)  # So small that many inputs clip, which shows whether it is applied.


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The checkpoint, and transformers' model with its weights and its rounding of inputs."""
    folder = tmp_path_factory.mktemp("nemotron")
    draft = draft_of(small_model("nemotron-3-latent"), folder / "source")
    # transformers holds the routed experts as one tensor, whose inputs no hook reaches. So they are left out here.
    rounded = [name for name in draft.projections if not name.startswith(FIRST_MAMBA) and ".experts." not in name]
    for module in rounded:
        draft.quantize(module, TENSOR)
        draft.tensors[f"{module}.input_scale"] = INPUT_SCALE
    draft.tensors["mtp.layers.0.eh_proj.weight"] = torch.zeros(2, 2)
    draft.config["num_nextn_predict_layers"] = 1
    draft.config.pop("num_hidden_layers", None)  # Nemotron 3 Ultra states only its list of layers.
    draft.save(folder / "fp8")
    declared = {"quantization": {"quant_algo": "FP8", "exclude_modules": [f"{FIRST_MAMBA}*", "*.experts.*"]}}
    (folder / "fp8/hf_quant_config.json").write_text(json.dumps(declared))
    draft.tensors = {name: tensor.float() for name, tensor in draft.real.items()}
    model = AutoModelForCausalLM.from_pretrained(draft.save(folder / "real"), dtype=torch.float32)
    for module in rounded:
        layer = model.get_submodule(module.replace("backbone.", "model."))
        layer.register_forward_pre_hook(lambda _, inputs: static(INPUT_SCALE)(inputs[0]))
    return folder / "fp8", model.requires_grad_(False)


def test_static_scales_apply_in_mamba_layers_and_around_the_experts(released):
    folder, model = released
    wanted = model(IDS[None]).logits[0]

    def logits(**options):
        with LLM(folder, device="cpu", dtype="float32", max_batch_size=1, **options) as llm:
            return llm.logits(IDS.tolist())

    assert relative_error(logits(), wanted) < 0.012 < 0.1 < relative_error(logits(weight_only=True), wanted)


def test_the_prediction_head_is_skipped_and_nothing_is_a_warning(released):
    plan = plan_of(released[0])

    assert (list(plan.skipped), plan.warnings) == (["mtp.layers.0.eh_proj.weight"], ())


def test_ranks_that_would_split_a_group_of_heads_are_refused(released):
    config = Draft(released[0]).config | {"n_groups": 2}

    with pytest.raises(ValueError, match=r"2 groups of Mamba heads cannot be split among 4 ranks.* one of 1, 2\."):
        require_rank_count(read_config(config), 4)


def test_megatrons_names_may_repeat_a_size_but_not_contradict_it(released):
    config = Draft(released[0]).config

    assert read_config(config | {"mamba_num_groups": 4, "mamba_state_dim": 24, "num_query_groups": 2}).warnings == ()
    with pytest.raises(CheckpointError, match=r"mamba_state_dim is 128\. It must equal ssm_state_size, 24"):
        read_config(config | {"mamba_state_dim": 128})
