"""When a prompt attends to far keys in FP8, and that replies survive it."""

import logging
import random

import pytest
import torch

from checkpoints import CHECKPOINTS, relative_error
from exports import draft_of, random_model
from fp8.ops.attention.batch import NEAR_KEYS
from fp8_loaders.files.checkpoint import open_checkpoint
from fp8_server import LLM
from fp8_server.engine.options import EngineOptions
from fp8_server.engine.workers.pairs import attends_in_fp8
from fp8_server.model.planning import plan_model
from numerics import GPUS, ON_HOPPER

LONG = 2 * NEAR_KEYS


def saved(tmp_path, model_type="llama", **settings):
    settings = {"num_key_value_heads": 2, "head_dim": 64, "max_position_embeddings": 2 * LONG} | settings
    return draft_of(random_model(model_type, **settings), tmp_path / "source").save(tmp_path / "model")


def test_it_is_on_by_default_only_where_it_can_work(tmp_path, pretend):
    def is_on(folder, context=LONG, **options):
        architecture = plan_model(open_checkpoint(folder)).architecture
        return attends_in_fp8(EngineOptions("", **options), architecture, torch.device("cpu"), context)

    plain = saved(tmp_path)
    pretend(GPUS["sm_90"])
    assert is_on(plain)
    assert not is_on(plain, NEAR_KEYS)
    for options in ({"fp8_attention": False}, {"batch_invariant": True}, {"backend": "reference"}):
        assert not is_on(plain, **options)
    assert not is_on(saved(tmp_path / "wide", head_dim=256))
    assert not is_on(saved(tmp_path / "windowed", "mistral", sliding_window=64))
    assert not is_on(CHECKPOINTS / "families/glm_moe_dsa")
    pretend(GPUS["sm_89"])
    assert not is_on(plain)


@ON_HOPPER
@pytest.mark.parametrize("chunk", [300, LONG], ids=["in graphs", "at once"])
def test_only_positions_that_have_far_keys_change_and_those_little(tmp_path, caplog, chunk):
    caplog.set_level(logging.INFO)
    folder, ids = saved(tmp_path), random.Random(0).choices(range(256), k=LONG)
    limits = {"max_batch_size": 2, "max_batch_prefill_tokens": chunk, "max_batch_total_tokens": 2 * LONG}

    def logits(**options):
        with LLM(folder, kv_cache_dtype="fp8_e4m3fn", **limits, **options) as llm:
            return llm.logits(ids)

    rounded, exact = logits(), logits(fp8_attention=False)

    assert caplog.text.count("--no-fp8-attention") == 1
    assert torch.equal(rounded[:NEAR_KEYS], exact[:NEAR_KEYS])
    assert 0 < relative_error(rounded[-256:], exact[-256:]) < 0.03  # e4m3's noise is 0.026.
