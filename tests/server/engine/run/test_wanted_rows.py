"""The last attention may leave out the rows that draw and score nothing."""

import math
import random
from dataclasses import replace

import pytest
import torch

import heads
from checkpoints import CHECKPOINTS
from drafting import run
from exports import draft_of, random_model
from fp8.ops.attention import attend, kernel
from fp8_server.engine.messages import Request, Sampling
from fp8_server.engine.options import EngineOptions
from fp8_server.engine.workers.start import start_engine
from numerics import ON_GPU


def requests(length):
    prompts = [random.Random(seed).choices(range(256), k=length + seed) for seed in range(3)]
    return [
        Request(n, prompt, 5, Sampling(), True, logprobs=2, prompt_logprobs=1 if n == 1 else None)
        for n, prompt in enumerate(prompts)
    ]


@pytest.mark.parametrize(
    ("name", "drafter"),
    [("ct-dynamic-ignore", None), ("families/qwen3_5_moe", None), ("families/qwen3_5_moe", "mtp"), ("", "eagle3")],
)
def test_no_reply_or_draft_depends_on_the_other_rows(name, drafter, tmp_path, monkeypatch):
    folder = (
        CHECKPOINTS / name if name else draft_of(heads.target_model(), tmp_path / "source").save(tmp_path / "model")
    )
    options = EngineOptions(str(folder), device="cpu", max_total_tokens=128, max_batch_prefill_tokens=30)
    if drafter:
        source = heads.write_drafter(drafter, tmp_path / "head") if drafter in heads.CONFIGS else drafter
        options = replace(options, speculate=2, drafter=source, fixed_drafts=True)
    left_out = []

    def spoil_the_others(queries, cache, batch, rounding, wanted):
        if wanted is not None:
            left_out.append(len(queries) - len(wanted))
            queries = torch.full_like(queries, math.nan).index_copy_(0, wanted.long(), queries[wanted])
        return attend(queries, cache, batch, rounding)

    def replies_and_drafts():
        engine = start_engine(options)
        return run(engine, requests(40))[0], engine._runner.drawn.tolist()

    whole = replies_and_drafts()
    monkeypatch.setattr("fp8_server.model.blocks.attention.attend", spoil_the_others)

    assert replies_and_drafts() == whole
    assert any(left_out) == (drafter != "mtp")  # MTP reads the last layer's result for every row.


@ON_GPU
def test_picking_tiles_changes_no_bit_of_a_long_prompts_reply(tmp_path, monkeypatch):
    model = random_model("llama", num_key_value_heads=2, head_dim=64, max_position_embeddings=8192)
    folder = draft_of(model.to(torch.bfloat16), tmp_path / "source").save(tmp_path / "model")
    limits = {"max_batch_size": 4, "max_batch_prefill_tokens": 3000, "max_batch_total_tokens": 16384}
    engine = start_engine(EngineOptions(str(folder), kv_cache_dtype="fp8_e4m3fn", prefix_caching=False, **limits))

    picked, _ = run(engine, requests(4000))
    monkeypatch.setattr(kernel, "MOST_UNPICKED_ROWS", math.inf)

    assert run(engine, requests(4000))[0] == picked
