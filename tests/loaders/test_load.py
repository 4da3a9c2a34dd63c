"""Fusing and streaming: every stored byte arrives unchanged, beside the scale that belongs to it."""

import json
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from checkpoints import CHECKPOINTS, NAMES
from exports import E4M3, ROW, TENSOR, Draft, K, Q, V, block_scales, spread, to_codes
from fp8 import ScaledTensor
from fp8_loaders import load
from fp8_loaders.errors import CheckpointError
from fp8_loaders.files import reader
from fp8_loaders.files.checkpoint import open_checkpoint
from fp8_loaders.load import load_weights
from fp8_loaders.plan.layout import LinearSlot, ModelLayout
from fp8_loaders.plan.load_plan import plan_load
from loading import plan_of, raw, weights_of
from variants import VARIANTS

QKV = "model.layers.0.qkv"
CPU = torch.device("cpu")


def fuse_and_check(folder, heights, width, blocks, block_size=None):
    """Store parts whose scales differ by factors of 100, load them as one group, and compare exactly."""
    generator, tensors, real = torch.Generator().manual_seed(0), {}, []
    for index, (height, block) in enumerate(zip(heights, blocks, strict=True)):
        codes = torch.randint(0, 127, (height, width), generator=generator, dtype=torch.uint8).view(E4M3)
        scale = (0.5 + torch.rand(-(-height // block[0]), -(-width // block[1]), generator=generator)) / 100**index
        bias = torch.randn(height, generator=generator)
        tensors |= {f"{index}.weight": codes, f"{index}.weight_scale": scale, f"{index}.bias": bias}
        real.append(codes.float() * spread(scale, block, codes.shape))
    save_file(tensors, folder / "model.safetensors")
    config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": block_size}}
    (folder / "config.json").write_text(json.dumps(config))
    slots = tuple(LinearSlot(str(index), height, width, bias=True) for index, height in enumerate(heights))
    plan = plan_load(open_checkpoint(folder), ModelLayout({"group": slots}, {}))

    group = load_weights(plan, CPU, torch.float32).linears["group"]

    stored_codes = torch.cat([raw(tensors[f"{slot.module}.weight"]) for slot in slots])
    assert torch.equal(torch.cat([raw(linear.weight.data) for linear in group]), stored_codes)
    assert torch.equal(torch.cat([linear.weight.dequantize() for linear in group]), torch.cat(real))
    assert torch.equal(torch.cat([x.bias for x in group]), torch.cat([tensors[f"{s.module}.bias"] for s in slots]))
    return group


def test_parts_with_far_apart_tensor_scales_fuse_into_row_scales(tmp_path):
    (fused,) = fuse_and_check(tmp_path, (64, 16, 16), 64, [TENSOR] * 3)

    assert fused.weight.granularity == "row"


@pytest.mark.parametrize(
    ("heights", "block_shape"),
    [((576,), (128, 128)), ((256, 72), (128, 128)), ((192, 192), (64, 128)), ((384, 64, 64), (64, 128))],
)
def test_blocks_that_end_early_keep_their_own_scales(tmp_path, heights, block_shape):
    (fused,) = fuse_and_check(tmp_path, heights, 256, [(128, 128)] * len(heights), [128, 128])

    assert fused.weight.block_shape == block_shape


@given(st.lists(st.integers(1, 40), min_size=1, max_size=3), st.integers(1, 40), st.integers(1, 16), st.integers(1, 16))
def test_fusing_is_exact_for_any_sizes_and_blocks(tmp_path_factory, heights, width, block_rows, block_cols):
    block = [block_rows, block_cols]
    fuse_and_check(tmp_path_factory.mktemp("blocks"), heights, width, [block] * len(heights), block)


@given(st.lists(st.tuples(st.integers(1, 9), st.sampled_from([TENSOR, ROW])), min_size=1, max_size=3))
def test_tensor_and_row_scales_fuse_in_any_mix(tmp_path_factory, parts):
    heights, blocks = zip(*parts, strict=True)

    assert len(fuse_and_check(tmp_path_factory.mktemp("rows"), heights, 5, blocks)) == 1


@pytest.mark.parametrize(
    ("name", "runs"),
    [("mistral", [[Q, K, V]]), ("unequal_input_scales", [[Q], [K], [V]]), ("mixed_dtypes", [[Q], [K, V]])],
)
def test_only_what_fuses_exactly_is_fused(tmp_path, name, runs):
    plan = plan_of(VARIANTS[name]().save(tmp_path))

    assert [[part.module for part in product.parts] for product in plan.linears[QKV]] == runs


@pytest.mark.parametrize("name", NAMES)
def test_shards_read_in_small_pieces_give_every_stored_byte(tmp_path, monkeypatch, device, name):
    monkeypatch.setattr(reader, "PIECE_BYTES", 10_000)
    draft = Draft(name)
    plan = plan_of(draft.save(tmp_path, shards=3))

    loaded = load_weights(plan, device, torch.bfloat16)

    held = list(loaded.tensors.values())
    for tensor_name, tensor in loaded.tensors.items():
        assert torch.equal(raw(tensor), raw(draft.tensors[tensor_name]))
    for group, products in plan.linears.items():
        for product, linear in zip(products, loaded.linears[group], strict=True):
            tensors = list(linear.weight) if isinstance(linear.weight, ScaledTensor) else [linear.weight]
            assert torch.equal(raw(tensors[0]), torch.cat([raw(draft.tensors[p.weight.name]) for p in product.parts]))
            held += tensors
    assert all(t.is_contiguous() and t.data_ptr() % 16 == 0 and t.device.type == device.type for t in held)
    assert sum(tensor.nbytes for tensor in held) == plan.nbytes(torch.bfloat16)


@pytest.mark.parametrize("piece_bytes", [104, 10_000, 1 << 24])
def test_quantizing_while_loading_rounds_each_row_and_spares_the_output_layer(
    tmp_path, monkeypatch, device, piece_bytes
):
    monkeypatch.setattr(reader, "PIECE_BYTES", piece_bytes)
    draft = Draft()
    draft.config["tie_word_embeddings"] = False
    draft.tensors["lm_head.weight"] = draft.tensors["model.embed_tokens.weight"]
    stacked = torch.cat([draft.tensors[f"{module}.weight"] for module in (Q, K, V)])

    loaded = weights_of(draft.save(tmp_path), device, torch.float16, quantize="fp8")

    (qkv,), (head,) = loaded.linears[QKV], loaded.linears["lm_head"]
    assert torch.equal(qkv.weight.scale.cpu(), block_scales(stacked, ROW))
    assert torch.equal(raw(qkv.weight.data), raw(to_codes(stacked, block_scales(stacked, ROW))))
    assert (qkv.activations, qkv.input_scale) == ("row", None)
    assert torch.equal(head.weight.cpu(), draft.tensors["lm_head.weight"].half())


def test_quantizing_leaves_alone_the_layers_that_an_fp8_exporter_kept_in_16_bits():
    (kept,) = weights_of(CHECKPOINTS / "hf-fbgemm", quantize="fp8").linears["model.layers.0.output"]

    assert kept.weight.dtype == torch.float32


def test_loading_works_in_inference_mode():
    with torch.inference_mode():
        loaded = weights_of(CHECKPOINTS / "base-bf16", quantize="fp8")

    assert torch.equal(loaded.tensors["model.norm.weight"], Draft().tensors["model.norm.weight"].float())


@pytest.mark.parametrize(
    ("name", "device_name", "message"),
    [
        ("base-bf16", "cuda", r"at least 1\.7 MB, but cuda has 1\.0 MB of memory free.*--quantize fp8"),
        ("ct-static", "cpu", r"at least 2\.5 MB, but cpu has 1\.0 MB"),  # It would fit, but not once widened.
    ],
)
def test_too_little_memory_is_reported_with_both_sizes_and_a_cure(monkeypatch, name, device_name, message):
    monkeypatch.setattr(load, "free_bytes", lambda device: 1_000_000)

    with pytest.raises(CheckpointError, match=message):
        weights_of(CHECKPOINTS / name, device_name, torch.bfloat16)


def test_a_file_that_shrinks_after_planning_is_an_error_and_not_a_crash(tmp_path):
    plan = plan_of(Draft("ct-static").save(tmp_path))
    file = tmp_path / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100_000])

    with pytest.raises(CheckpointError, match=r"model\.safetensors became shorter"):
        load_weights(plan, CPU, torch.float32)


def test_opening_needs_no_torch_and_loading_no_transformers():
    script = f"""
import sys
from fp8_loaders.files.checkpoint import open_checkpoint
checkpoint = open_checkpoint({str(CHECKPOINTS / "ct-static")!r})
assert "torch" not in sys.modules
import torch
from fp8_loaders import load
from fp8_server.model import decoder, planning, summary
planned = planning.plan_model(checkpoint).plan
load.load_weights(planned, torch.device("cpu"), torch.bfloat16)
assert "transformers" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
