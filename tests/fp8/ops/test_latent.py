"""Latent attention and its indexer: the kernels and their twins against float64."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import layer_norm, rms_norm

from checkpoints import relative_error
from fp8.numbers.hardware import hardware_of
from fp8.numbers.rounding import Rounding, real_values
from fp8.ops.latent import index_kernel, kernel, twin
from latents import DEEPSEEK, GLM, MISTRAL, Layer, Sizes, held
from numerics import E4M3, ON_GPU, slow_except

BOTH = pytest.mark.parametrize("ops", [kernel, twin], ids=["kernel", "twin"])
KINDS = ["16-bit", "stored", "per-token"]
SHORT = [(0, 1), (70, 1), (0, 2), (30, 5)]
MIXED = [(0, 1), (31, 1), (32, 1), (290, 1), (0, 2), (70, 140)]
# Queries, weights, absorbed queries, attention weights, means and the result are each rounded to bfloat16 once, at
# 0.0017 a time. The first three move scores, which here are as large as 2.
LIMIT = 0.008
# An e4m3 code has three bits of mantissa.
FP8_LIMIT = 0.035


def assert_attends_right(ops, layer, selection=None):
    actual = ops.attend(layer.queries, layer.heads, layer.cache, layer.batch, selection, None)[layer.real]
    wanted = layer.exact_attention(selection)
    assert relative_error(actual, wanted) < LIMIT
    assert max(map(relative_error, actual, wanted)) < 3 * LIMIT


def select(ops, layer):
    return ops.select(layer.down, layer.queries, layer.weights, layer.index, layer.cache, layer.batch)


def assert_selects_the_best(layer, selection):
    for chosen, (slots, position), scores in zip(
        selection.cpu(), layer.rows(), layer.exact_index_scores(), strict=False
    ):
        chosen, slots = chosen[: position + 1], slots[: position + 1]
        kept = torch.isin(slots, chosen)
        assert chosen.tolist() == slots[kept].tolist()
        # Queries are rounded to 16 bits, so tokens whose scores nearly tie may swap.
        assert kept.all() or scores[kept].min() > scores[~kept].max() - 0.02 * scores.std()


@BOTH
@pytest.mark.parametrize("kind", KINDS)
def test_append_writes_its_tokens_and_nothing_else(ops, kind, device):
    layer = Layer(Sizes(), kind, SHORT, device, padding=2, halves=kind == "stored")
    before = [tensor.clone() for tensor in layer.cache.tensors()]
    rounding = Rounding((1, 16), E4M3, 448.0) if kind == "per-token" else None

    query_latents = ops.append(layer.down, layer.norms, layer.heads.rotary, layer.cache, layer.batch, rounding)

    query, _, latent, rotated = layer.exact(layer.down).split([48, 32, 64, 16], 1)
    query, latent = (
        rms_norm(x, x.shape[1:], norm.weight.double().cpu(), 1e-6)
        for x, norm in zip((query, latent), layer.norms, strict=True)
    )
    slots = layer.batch.slots[layer.real].long()
    assert relative_error(real_values(query_latents)[layer.real], query) < (FP8_LIMIT if rounding else LIMIT)
    assert relative_error(held(layer.cache.latents, slots), latent) < (LIMIT if kind == "16-bit" else FP8_LIMIT)
    assert (
        relative_error(held(layer.cache.rotated, slots), layer.turned(rotated[:, None], layer.heads.rotary)[:, 0])
        < LIMIT
    )
    if kind == "stored":
        assert (layer.cache.latents.scales[slots] == layer.cache.stored_scale).all()
    for old, new in zip(before, layer.cache.tensors(), strict=True):
        changed = (old.view(torch.uint8) != new.view(torch.uint8)).view(len(old), -1).any(1)
        assert set(changed.nonzero().flatten().tolist()) <= set(slots.tolist())


@BOTH
@pytest.mark.parametrize("kind", slow_except(["16-bit", "per-token"], "per-token"))
def test_single_tokens_and_chunks_attend_as_expanded_keys_would(ops, kind, device):
    assert_attends_right(ops, Layer(Sizes(heads=2), kind, SHORT, device, padding=2))


@pytest.mark.slow
@BOTH
@pytest.mark.parametrize("scales", [None, "tensor", "row", (128, 128), (1, 32)])
def test_every_layout_of_the_expansions_scales_is_read(ops, scales, device):
    assert_attends_right(ops, Layer(Sizes(heads=2, latent=256), "per-token", MIXED, device, scales=scales, halves=True))


@pytest.mark.slow
def test_a_gpu_with_little_shared_memory_takes_smaller_tiles(device, pretend):
    pretend(replace(hardware_of(device), shared_memory=1000))

    assert_attends_right(kernel, Layer(Sizes(heads=1), "per-token", MIXED[3:], device, padding=1))


@pytest.mark.slow
def test_more_heads_than_one_program_takes(device):
    assert_attends_right(kernel, Layer(Sizes(heads=19), "per-token", [(3, 1), (500, 1)], device, padding=1))


@BOTH
@pytest.mark.parametrize("kind", slow_except(["16-bit", "per-token"], "per-token"))
def test_the_indexer_caches_its_keys_and_rows_attend_to_its_best(ops, kind, device):
    layer = Layer(Sizes(heads=1), kind, [(3, 1), (70, 1), (19, 3)], device, padding=1, halves=kind == "16-bit")

    selection = select(ops, layer)

    gains, biases = layer.index.key_gains.double().cpu(), layer.index.key_biases.double().cpu()
    keys = layer.turned(
        layer_norm(layer.exact(layer.down)[:, None, 48:80], (32,), gains, biases, 1e-6), layer.index.rotary
    )
    written = held(layer.cache.index_keys, layer.batch.slots[layer.real].long())
    assert relative_error(written, keys[:, 0]) < (LIMIT if kind == "16-bit" else FP8_LIMIT)
    assert_selects_the_best(layer, selection)
    assert_attends_right(ops, layer, selection)


@BOTH
def test_of_equal_scores_the_earliest_are_kept(ops, device):
    layer = Layer(Sizes(), "16-bit", [(50, 1)], device)
    layer.weights.parts.zero_()

    assert select(ops, layer)[0].tolist() == layer.rows()[0][0][:20].tolist()


@pytest.mark.slow
def test_long_rows_take_turns_at_the_scores_and_are_split_among_programs(device, monkeypatch):
    monkeypatch.setattr(index_kernel, "MOST_SCORE_BYTES", 20000)
    layer = Layer(Sizes(kept=300), "per-token", [(2200, 1), (5, 1), (400, 2), (299, 3)], device)

    selection = select(kernel, layer)

    assert_selects_the_best(layer, selection)
    assert_attends_right(kernel, layer, selection)


@ON_GPU
@pytest.mark.parametrize("sizes", [DEEPSEEK, GLM, MISTRAL], ids=["deepseek", "glm", "mistral"])
@pytest.mark.parametrize("kind", ["16-bit", "per-token"])
def test_real_shapes(sizes, kind, device):
    layer = Layer(sizes, kind, [(0, 1), (33, 1), (2500, 1), (0, 140), (2045, 6)], device, padding=3, scales=(128, 128))

    assert_attends_right(kernel, layer)
    selection = select(kernel, layer)
    assert_selects_the_best(layer, selection)
    assert_attends_right(kernel, layer, selection)
