"""A rank's slices hold the stored bytes, under scales that give them their stored values."""

import pytest
import torch
from safetensors.torch import save_file

from checkpoints import CHECKPOINTS
from exports import ROW, TENSOR, block_scales, spread, to_codes
from fp8_loaders.files import reader
from fp8_loaders.files.checkpoint import open_checkpoint
from fp8_loaders.load import load_weights
from fp8_loaders.plan.layout import LinearSlot, ModelLayout
from fp8_loaders.plan.load_plan import plan_load
from fp8_loaders.plan.shards import Slice, shard_plan
from fp8_server.model.blocks.weights import Shard
from fp8_server.model.planning import plan_model, shard_model
from loading import raw, weights_of
from numerics import randn

CPU = torch.device("cpu")


def planned(folder, tensors, config="{}", quantize=None):
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(config)
    layout = ModelLayout({"w": (LinearSlot("w", *tensors["w.weight"].shape),)}, {})
    return plan_load(open_checkpoint(folder), layout, quantize=quantize)


def slices(plan, axis, width, ranks):
    for rank in range(ranks):
        share = range(rank * width // ranks, (rank + 1) * width // ranks)
        cut = Slice(columns=share) if axis else Slice((share,))
        yield load_weights(shard_plan(plan, {"w": cut}, {}), CPU, torch.float32).linears["w"][0]


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("block", [TENSOR, ROW, (128, 128)])
@pytest.mark.parametrize(("width", "ranks"), [(1536, 8), (18432, 32), (600, 3)])
def test_slices_join_to_the_stored_weight(tmp_path, monkeypatch, axis, block, width, ranks):
    monkeypatch.setattr(reader, "PIECE_BYTES", 1 << 20)
    values = (randn(width, 130) * torch.linspace(0.1, 9, width)[:, None]).transpose(0, axis).contiguous()
    scale = block_scales(values, block)
    codes = to_codes(values, spread(scale, block, values.shape))
    size = ', "weight_block_size": [128, 128]' * (block == (128, 128))
    config = f'{{"quantization_config": {{"quant_method": "fp8"{size}}}}}'

    parts = list(slices(planned(tmp_path, {"w.weight": codes, "w.weight_scale": scale}, config), axis, width, ranks))

    assert torch.equal(torch.cat([raw(part.weight.data) for part in parts], axis), raw(codes))
    real = codes.float() * spread(scale, block, values.shape)
    assert torch.equal(torch.cat([part.weight.dequantize() for part in parts], axis), real)
    assert all((part.shared_input is not None) == bool(axis) for part in parts)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("quantize", [None, "fp8"])
def test_a_16_bit_weight_is_cut_and_quantized_as_if_whole(tmp_path, monkeypatch, axis, quantize):
    monkeypatch.setattr(reader, "PIECE_BYTES", 1000)
    plan = planned(tmp_path, {"w.weight": randn(24, 24).bfloat16().repeat(3, 3) * randn(72, 72)}, quantize=quantize)

    def real(linear):
        return linear.weight.dequantize() if quantize else linear.weight

    whole = load_weights(plan, CPU, torch.float32).linears["w"][0]
    assert torch.equal(torch.cat([real(part) for part in slices(plan, axis, 72, 3)], axis), real(whole))


def test_with_fewer_kv_heads_than_ranks_scales_follow_the_repeated_heads():
    folder, layer = CHECKPOINTS / "ct-w8a16-kv-head", "model.layers.0"
    model, whole = plan_model(open_checkpoint(folder)), weights_of(folder)
    queries, keys, values = whole.linears[f"{layer}.qkv"][0].weight.dequantize().split([256, 128, 128])

    for rank, head in enumerate([0, 0, 1, 1]):
        part = load_weights(shard_model(model, Shard(rank, 4)).plan, CPU, torch.float32)

        wanted = torch.cat((queries.chunk(4)[rank], keys.chunk(2)[head], values.chunk(2)[head]))
        assert torch.equal(part.linears[f"{layer}.qkv"][0].weight.dequantize(), wanted)
        assert part.kv_scales[f"{layer}.self_attn"].key == whole.kv_scales[f"{layer}.self_attn"].key[head]
        assert ("model.embed_tokens.weight" in part.tensors) == (rank == 0)


@pytest.mark.parametrize("ranks", [3, 8])
def test_an_impossible_split_is_refused_with_the_counts_that_work(ranks):
    model = plan_model(open_checkpoint(CHECKPOINTS / "ct-block"))

    with pytest.raises(ValueError, match=rf"among {ranks} ranks\. Set --num-shard to one of 1, 2, 4\."):
        shard_model(model, Shard(0, ranks))
