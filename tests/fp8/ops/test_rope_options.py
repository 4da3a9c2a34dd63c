"""What families vary between the q/k/v product and attention: the kernel against its twin."""

import pytest
import torch

from checkpoints import relative_error
from fp8.numbers.product import Product
from fp8.ops.norms import Norm
from fp8.ops.rope import HeadNorms, Pairing, QkvLayout, kernel, rope_append_torch
from numerics import KERNEL_DTYPE, randn
from paged import batch_of, poisoned_cache, random_rotary, scattered_spans

HEADS, KV_HEADS, ROWS = 6, 3, 3
CASES = {
    "part of each head, past output gates": {"size": 256, "turning": 64, "layout": QkvLayout(gated_queries=True)},
    "part of a padded head": {"turning": 12},
    "no rope": {"turning": 0},
    "neighbours": {"turning": 40, "pairing": Pairing.NEIGHBOURS},
    "keys as values": {"size": 512, "turning": 128, "pairing": Pairing.HEAD_HALVES, "layout": QkvLayout(values=False)},
    "queries alone": {"layout": QkvLayout(keys=False, values=False)},
    "columns after the values": {"layout": QkvLayout(other_columns=HEADS)},
    "norms across heads": {"turning": 40, "across_heads": True},
    "norms across ranks": {"across_heads": True, "mean_squares": randn(ROWS, 2, seed=9).abs()},
}


def run(
    rope_append, device, size=80, turning=80, pairing=Pairing.HALVES, layout=None, across_heads=False, mean_squares=None
):
    layout = layout or QkvLayout()
    spans, pages = scattered_spans([(33, 1), (28, 2)])
    cache = poisoned_cache("16-bit", pages, KV_HEADS, size, KERNEL_DTYPE, device)
    rotary = random_rotary(40, turning, device)._replace(pairing=pairing) if turning else None
    query, key = (Norm(randn(n * size if across_heads else size, seed=n).to(device), 0.5) for n in (HEADS, KV_HEADS))
    shared = None if mean_squares is None else mean_squares.to(device)
    norms = HeadNorms(query, key if layout.keys else None, not layout.values, across_heads, shared)
    heads = HEADS * (1 + layout.gated_queries) + KV_HEADS * (layout.keys + layout.values)
    qkv = Product(randn(1, ROWS, heads * size + layout.other_columns).to(device))
    queries = rope_append(qkv, rotary, norms, cache, batch_of(spans, KV_HEADS, device), layout)
    return queries, torch.stack((cache.keys, cache.values))


@pytest.mark.parametrize("name", CASES)
def test_the_kernel_matches_its_twin(name, device):
    queries, cached = run(kernel.rope_append, device, **CASES[name])

    wanted_queries, wanted_cached = run(rope_append_torch, device, **CASES[name])
    assert queries.shape[:2] == (ROWS, HEADS)
    assert relative_error(queries, wanted_queries) < 5e-4  # A few values fall on the other side of a 16-bit tie.
    assert cached.isnan().all() == (name == "queries alone")
    assert relative_error(cached.nan_to_num(1e-3), wanted_cached.nan_to_num(1e-3)) < 5e-4
