"""At the large models' real shapes, every rank's slices keep the scales that their blocks were stored with."""

import runpy
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from fp8_loaders.files.checkpoint import open_checkpoint
from fp8_loaders.plan.load_plan import plan_load
from fp8_server.model.blocks.weights import Shard
from fp8_server.model.families import read_config
from fp8_server.model.planning import PlannedModel, shard_model
from numerics import slow_except

SHAPES = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks/large_models.py"))
MODELS, BLOCK = SHAPES["MODELS"], SHAPES["BLOCK"]


def numbered_model(name, folder):
    """One layer of each kind, with few experts. Each block's scale is its number within its weight."""
    few = {key: 16 for key in MODELS[name] if key in ("n_routed_experts", "num_experts", "num_local_experts")}
    config = MODELS[name] | few
    architecture = read_config(config)
    architecture = replace(architecture, layers=tuple(dict.fromkeys(architecture.layers)))
    SHAPES["write_hollow_checkpoint"](folder, config, architecture.layout())
    plan = plan_load(open_checkpoint(folder), architecture.layout())
    for part in (part for product in plan.products() if product.scheme for part in product.parts):
        part.weight_scale.copy_(torch.arange(part.weight_scale.numel()).view_as(part.weight_scale))
    return PlannedModel(architecture, plan)


def edges(count):
    """The first and the last of every 16, and the very last."""
    places = torch.arange(count)
    return places[(places % 16 == 0) | (places % 16 == 15) | (places == count - 1)]


def assert_scales_follow_their_blocks(product, whole):
    scales, (height, width), first_row = product.stacked_scale(), product.granularity, 0
    for part in product.parts:
        stored = whole[part.module]
        rows, columns = edges(part.weight.shape[0]), edges(product.shape[1])
        rows, columns = (  # Down the last column, and along the last row.
            torch.cat((rows, rows[-1].expand_as(columns))),
            torch.cat((columns[-1].expand_as(rows), columns)),
        )
        skipped_rows = (part.weight.offset - stored.weight.offset) // stored.weight.shape[1]
        skipped_columns = part.columns.start if part.columns else 0
        wanted = stored.weight_scale[(rows + skipped_rows) // BLOCK, (columns + skipped_columns) // BLOCK]
        assert torch.equal(scales[(rows + first_row) // height, columns // width], wanted), part.module
        first_row += part.weight.shape[0]


@pytest.mark.parametrize("name", slow_except(MODELS, "GLM-4.5-Air"))
def test_every_rank_of_two_four_and_eight_gets_its_own_blocks_scales(tmp_path, name):
    model = numbered_model(name, tmp_path)
    whole = {part.module: part for product in model.plan.products() for part in product.parts}

    for shard in [Shard(rank, size) for size in (2, 4, 8) for rank in range(size)]:
        products = [product for product in shard_model(model, shard).plan.products() if product.scheme]
        assert len(products) >= 4
        for product in products:
            assert_scales_follow_their_blocks(product, whole)


def test_a_count_that_does_not_divide_the_heads_is_refused_with_those_that_do(tmp_path):
    with pytest.raises(ValueError, match=r"128 heads.* among 6 ranks. Set --num-shard to one of 1, 2, 4, 8, 16, 32,"):
        shard_model(numbered_model("DeepSeek-V3, R1", tmp_path), Shard(0, 6))
