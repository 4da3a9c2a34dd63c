"""The cache's kernels against the torch reference, and both kinds of attention against float64."""

from array import array
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from checkpoints import relative_error
from fp8.numbers.hardware import hardware_of
from fp8.numbers.product import Product
from fp8.numbers.rounding import Rounding
from fp8.ops.attention import decode_kernel, parts, twin
from fp8.ops.attention import kernel as attention_kernel
from fp8.ops.attention.batch import NEAR_KEYS, AttentionBatch, Room, Span, attention_tables, upload
from fp8.ops.attention.kv_cache import PAGE_SIZE
from fp8.ops.attention.page_kernel import align_pages, dequantize_pages
from fp8.ops.attention.parts import FRACTION_BITS, LEAST_STREAMED_ROWS, Readers
from fp8.ops.attention.shift import Shift, shift_attention
from fp8.ops.norms import Norm
from fp8.ops.rope import HeadNorms, rope_append_torch
from fp8.ops.rope import kernel as rope_kernel
from numerics import E4M3, GPUS, KERNEL_DTYPE, ON_GPU, ON_HOPPER, randn, same_bytes, slow_except
from paged import batch_of, poisoned_cache, random_rotary, room_for, scattered_spans

KINDS = ["16-bit", "stored", "per-token"]
HEAD_SIZES = [64, 80, 96, 128, 256, 512]
MIXED = [(0, 1), (31, 1), (32, 1), (290, 1), (0, 2), (70, 140)]
# Keys, values, weights and the result are each rounded to bfloat16 once, at 0.0017 a time.
LIMIT = 0.005


def filled(kind, shapes, kv_heads, size, device, key_size=1.0, value_size=1.0, offset=0.0):
    """A cache that holds the contexts of `shapes`, with NaN everywhere else."""
    spans, pages = scattered_spans(shapes)
    cache = poisoned_cache(kind, pages, kv_heads, size, KERNEL_DTYPE, device)
    for seed, span in enumerate(spans):
        fill(cache, span, seed, key_size, value_size, offset)
    return cache, spans


def fill(cache, span, seed=0, key_size=1.0, value_size=1.0, offset=0.0):
    end, device = span.start + span.length, cache.keys.device
    heads = randn(end, 3, cache.kv_heads * cache.head_size, seed=seed) * (randn(end, 1, 1, seed=seed + 1) / 3).exp()
    heads = (heads + offset) * torch.tensor([0, key_size, value_size])[:, None]
    batch = batch_of([Span(0, end, span.pages)], cache.kv_heads, device)
    rotary = random_rotary(end, cache.head_size, device)
    rope_append_torch(Product(heads.flatten(1)[None].to(device)), rotary, None, cache, batch)


def held(cache, span):
    """float64 keys and values [tokens, kv_heads, size], fetched token by token."""
    positions = torch.arange(span.start + span.length)
    pages, offsets = torch.tensor(span.pages)[positions // PAGE_SIZE], positions % PAGE_SIZE
    for store, scales in ((cache.keys, cache.key_scales), (cache.values, cache.value_scales)):
        rows = store.view(torch.uint8)[pages, :, offsets].view(store.dtype).double()
        yield rows if scales is None else rows * (scales[pages, :, offsets] if scales.ndim > 1 else scales)[..., None]


def exact_attention(queries, cache, spans, window):
    results = []
    for span, rows in zip(spans, queries.double().split([span.length for span in spans]), strict=True):
        keys, values = held(cache, span)
        scores = torch.einsum("qhgd,khd->hgqk", rows.unflatten(1, (cache.kv_heads, -1)), keys) / cache.head_size**0.5
        visible = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril(span.start)
        visible = visible.triu(span.start - window + 1) if window else visible
        results.append(torch.einsum("hgqk,khd->qhgd", scores.masked_fill(~visible, -torch.inf).softmax(-1), values))
    return torch.cat(results).flatten(1)


def assert_attends_right(ops, cache, spans, group, window=None, padding=0, query_size=1.0, limit=LIMIT):
    device = cache.keys.device
    streams = Readers.of(cache.kv_heads, cache.head_size, hardware_of(device)).streams
    batch = batch_of(spans, cache.kv_heads, device, padding, window, streams)
    real = batch.slots >= 0
    queries = (randn(len(real), cache.kv_heads * group, cache.head_size) * query_size).to(device, KERNEL_DTYPE)
    queries[~real] = torch.nan

    result = ops.attend(queries, cache, batch, None)

    lengths = [span.length for span in spans]
    wanted = exact_attention(queries[real], cache, spans, window)
    for actual_rows, wanted_rows in zip(result[real].split(lengths), wanted.split(lengths), strict=True):
        assert relative_error(actual_rows, wanted_rows) < limit
    assert not result[: batch.decode_rows][~real[: batch.decode_rows]].any()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("size", slow_except(HEAD_SIZES, 80, 128))
def test_attention_matches_float64_and_never_reads_what_was_not_written(kind, size, device):
    cache, spans = filled(kind, MIXED, 2, size, device)

    for ops in (attention_kernel, twin):
        assert_attends_right(ops, cache, spans, group=3, padding=2)


def test_padding_among_single_tokens_attends_to_nothing(device):
    cache, spans = filled("per-token", MIXED[:4], 2, 64, device)

    for ops in (attention_kernel, twin):
        assert_attends_right(ops, cache, spans, group=3, padding=2)


@pytest.mark.parametrize(
    ("wanted", "tiles"),
    [([], 0), ([0], 0), ([0, 300, 340], 2), ([128], 1), ([129], 1), ([0, 1, 200, 257, 301], 4)],
    ids=str,
)
def test_only_the_tiles_of_wanted_rows_are_attended_and_with_the_same_bits(wanted, tiles, device, monkeypatch):
    monkeypatch.setattr(attention_kernel, "MOST_UNPICKED_ROWS", 0)
    cache, spans = filled("per-token", [(40, 1), (0, 300), (70, 40)], 1, 64, device)
    batch = batch_of(spans, 1, device)
    queries, rows = randn(341, 2, 64).to(device, KERNEL_DTYPE), torch.tensor(wanted, dtype=torch.int32, device=device)

    picked = attention_kernel.attend(queries, cache, batch, None, rows)

    assert same_bytes(picked[rows], attention_kernel.attend(queries, cache, batch, None)[rows])
    in_use = attention_kernel._tiles_holding(rows, batch.query_tiles)[:, 1] > 0
    assert in_use.tolist() == [True] * tiles + [False] * (4 - tiles)


@pytest.mark.parametrize("window", [1, 45])
def test_a_window_hides_older_tokens(window, device):
    cache, spans = filled("per-token", MIXED, 2, 64, device)

    for ops in (attention_kernel, twin):
        assert_attends_right(ops, cache, spans, group=1, window=window)


@pytest.mark.parametrize(("key_size", "query_size"), [(1000, 0.001), pytest.param(1e-6, 1e6, marks=ON_GPU)])
def test_computed_scales_keep_very_large_and_very_small_numbers(key_size, query_size, device):
    cache, spans = filled("per-token", MIXED, 2, 64, device, key_size, value_size=0.0005)
    unrounded, _ = filled("16-bit", MIXED, 2, 64, device, key_size, value_size=0.0005)

    assert_attends_right(attention_kernel, cache, spans, group=3, query_size=query_size)
    for actual, wanted in zip(held(cache, spans[-1]), held(unrounded, spans[-1]), strict=True):
        assert relative_error(actual, wanted) < 0.03  # e4m3's own noise is 0.026.


@pytest.mark.parametrize("granularity", ["row", (1, 128), "tensor"])
@pytest.mark.parametrize(("heads", "size"), [(6, 64), (4, 80), pytest.param(32, 128, marks=ON_GPU)])
def test_attention_rounds_its_result_for_the_next_product(granularity, heads, size, device):
    cache, spans = filled("stored", MIXED[:4], 2, size, device)
    batch, queries = batch_of(spans, 2, device), randn(4, heads, size).to(device, KERNEL_DTYPE)
    stored = torch.full((1, 1), 0.002, device=device) if granularity == "tensor" else None
    rounding = Rounding(granularity, E4M3, 448.0, stored)

    actual = attention_kernel.attend(queries, cache, batch, rounding)

    wanted = rounding.apply(exact_attention(queries, cache, spans, None))
    torch.testing.assert_close(actual.scale, wanted.scale, rtol=0.008, atol=0)  # Two bfloat16 roundings.
    assert relative_error(actual.dequantize(), wanted.dequantize()) < 0.02  # Values near a tie take the other code.


@pytest.mark.parametrize("kind", [*KINDS, "fp8 operands"])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size"), [*((6, 3, size) for size in HEAD_SIZES), pytest.param(32, 8, 128, marks=ON_GPU)]
)
def test_rope_and_append_write_what_the_reference_writes_and_nothing_else(kind, heads, kv_heads, size, device):
    spans, pages = scattered_spans([(33, 1), (28, 6)])
    batch, rotary = (
        batch_of(spans, kv_heads, device, padding=1),
        random_rotary(40, size, device, query_gains=size == 80),
    )
    cols = (heads + 2 * kv_heads) * size
    qkv = Product(randn(2, 8, cols).to(device) * 9, randn(8, 1).to(device), randn(cols, 1).to(device))
    query_norm, key_norm = (Norm(randn(size, seed=s).to(device, KERNEL_DTYPE), 0.5) for s in (1, 2))
    norms = HeadNorms(query_norm, key_norm) if size % 64 == 0 else None
    cache, wanted = (poisoned_cache(kind, pages, kv_heads, size, KERNEL_DTYPE, device) for _ in range(2))

    queries = rope_kernel.rope_append(qkv, rotary, norms, cache, batch)

    assert relative_error(queries, rope_append_torch(qkv, rotary, norms, wanted, batch)) < 5e-4
    for name in ("keys", "values", *(["key_scales", "value_scales"] if cache.scales_per_token else [])):
        written, expected = getattr(cache, name).float(), getattr(wanted, name).float()
        assert torch.equal(written.isnan(), expected.isnan())
        # float32 rounding may tip a rare value to the next code.
        assert (~torch.isclose(written, expected, rtol=1e-5, equal_nan=True)).sum() <= 3


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("size", HEAD_SIZES)
def test_pages_dequantize_exactly_with_zeros_past_the_end(kind, size, device):
    cache, spans = filled(kind, [(30, 11)], 2, size, device)

    context = dequantize_pages(cache, batch_of(spans, 2, device).context_pages)

    wanted = torch.stack(list(held(cache, spans[0]))).transpose(1, 2).float().to(KERNEL_DTYPE)
    assert torch.equal(context[:, :, :41, :size], wanted)
    assert not context[:, :, 41:].any()
    assert not context[..., size:].any()


@pytest.mark.parametrize("kind", ["stored", "per-token"])
def test_far_tiles_hold_the_nearest_codes_under_their_largest_scale(kind, device):
    cache, spans = filled(kind, [(NEAR_KEYS + 384, 11)], 2, 64, device)
    batch = batch_of(spans, 2, device)

    keys, values, scales = align_pages(cache, batch.context_pages, batch.tile_uses)

    keys = keys.unflatten(1, (-1, 128))[:, 1:3].float()
    values = values[:, 1:3].float().unflatten(3, (8, 4, 2, 2)).transpose(4, 5).flatten(3).mT
    codes = torch.arange(127, dtype=torch.uint8).view(E4M3).double().to(device)
    for actual, scale, wanted in zip((keys, values), scales[:, 1:3].unbind(2), held(cache, spans[0]), strict=True):
        wanted = wanted[128:384].transpose(0, 1).unflatten(1, (2, 128)) / scale[..., None, None]
        least = (wanted.abs()[..., None] - codes).abs().amin(-1)
        assert ((actual - wanted).abs() <= least + 1e-4).all()  # float32 may tip a tie.
        assert wanted.abs().max() <= 448.001


@given(st.lists(st.tuples(st.integers(0, 3 * NEAR_KEYS), st.integers(2, 2000)), min_size=1, max_size=3))
def test_every_key_is_laid_out_in_the_form_in_which_a_query_reads_it(shapes):
    spans, _ = scattered_spans(shapes)

    tables = attention_tables(spans, room_for(spans), Readers(2), None)

    wanted = np.zeros_like(tables["tile_uses"])
    for _, rows, position, place in tables["query_tiles"]:
        for key in range(0, position + rows, 128):
            is_far = key > 0 and key + 128 <= position - NEAR_KEYS
            wanted[(place * PAGE_SIZE + key) // 128, int(is_far)] = 1
    assert (tables["tile_uses"] == wanted).all()


def aligning_exactly(cache):
    """With FP8 operands, and scales among which a code can move without being rounded again."""
    for scales in (cache.key_scales, cache.value_scales):
        scales.log2_().floor_().exp2_()
    return replace(cache, fp8_operands=True)


FP8_OPS = pytest.mark.parametrize(
    "ops", [twin, pytest.param(attention_kernel, marks=ON_HOPPER)], ids=["twin", "kernel"]
)


@FP8_OPS
@pytest.mark.parametrize("size", [64, 128])
def test_fp8_operands_cost_no_more_than_rounding_queries_and_weights(ops, size, device):
    shapes = [*MIXED, (NEAR_KEYS + 76, 700), (NEAR_KEYS + 1977, 130), (NEAR_KEYS + 976, 2)]
    cache, spans = filled("per-token", shapes, 2, size, device)

    # e4m3's noise is 0.026, once in the weights and once in the scores, which these queries keep below 1.
    assert_attends_right(ops, aligning_exactly(cache), spans, group=3, padding=2, query_size=0.5, limit=0.037)


@FP8_OPS
def test_fp8_operands_leave_near_keys_and_the_first_ones_exact(ops, device):
    cache, spans = filled("fp8 operands", [(0, NEAR_KEYS + 256)], 2, 64, device)
    assert_attends_right(ops, cache, spans, group=3)

    cache, spans = filled("fp8 operands", [(NEAR_KEYS + 512, 100)], 2, 64, device)
    far = torch.tensor(spans[0].pages[128 // PAGE_SIZE : 512 // PAGE_SIZE])
    cache.keys.view(torch.uint8)[far] = cache.values.view(torch.uint8)[far] = 0  # Rounding changes nothing there.
    assert_attends_right(ops, cache, spans, group=3)


@ON_HOPPER
def test_fp8_operands_lose_no_small_terms_over_128k_tokens(device):
    cache, spans = filled("fp8 operands", [(131000, 72)], 2, 128, device, key_size=0.1, offset=3.0)

    assert_attends_right(attention_kernel, cache, spans, group=3)  # The rounding averages out.


@ON_HOPPER
@pytest.mark.parametrize("window", [None, 300])
@pytest.mark.parametrize("size", [64, 128, 256])
def test_programs_that_take_many_ragged_tiles_in_turn_match_float64(size, window, device):
    cache, spans = filled("per-token", [(0, 2), (63, 65), (127, 129), (1000, 777), (0, 1500)], 4, size, device)

    assert_attends_right(attention_kernel, cache, spans, group=6, window=window, padding=5)


@ON_HOPPER
@pytest.mark.parametrize("kind", ["stored", "per-token"])
def test_programs_that_take_turns_with_and_without_far_keys_match_float64(kind, device):
    cache, spans = filled(kind, [(0, 2), (127, 129), (9000, 777), (0, 3000)], 4, 128, device)

    assert_attends_right(
        attention_kernel, aligning_exactly(cache), spans, group=6, padding=5, query_size=0.5, limit=0.037
    )


@ON_HOPPER
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("kv_heads", "group", "size", "window"), [(8, 4, 128, None), (4, 12, 128, 45), (12, 1, 64, 300)]
)
def test_streams_that_run_from_row_to_row_match_float64(kind, kv_heads, group, size, window, device, monkeypatch):
    monkeypatch.setattr(decode_kernel, "_attend_parts", None)
    cache, spans = filled(kind, [(start, 1) for start in (0, 31, 32, 9000, *range(5, 900, 31))], kv_heads, size, device)

    assert_attends_right(attention_kernel, cache, spans, group, window, padding=3)
    assert_attends_right(attention_kernel, cache, spans[:1], group, window, padding=LEAST_STREAMED_ROWS)


@ON_HOPPER
def test_streams_keep_very_small_scales(device):
    cache, spans = filled("per-token", [(200, 1)] * LEAST_STREAMED_ROWS, 4, 64, device, 1e-6, value_size=0.0005)

    assert_attends_right(attention_kernel, cache, spans, group=3, query_size=1e6)


@pytest.mark.parametrize("rows", [2, pytest.param(40, marks=ON_GPU)])
@pytest.mark.parametrize("window", [None, 70])
def test_parts_cover_rows_that_the_device_has_lengthened(rows, window, device):
    cache, later = filled("per-token", [(35 + 61 * row, 1) for row in range(rows)], 4, 64, device)
    earlier = [span._replace(start=span.start - 16) for span in later]
    streams = Readers.of(4, 64, hardware_of(device)).streams
    ahead = torch.full((rows,), 16, dtype=torch.int32, device=device)
    batch = shift_attention(batch_of(earlier, 4, device, 0, window, streams), Shift(ahead))
    queries = randn(rows, 8, 64).to(device, KERNEL_DTYPE)

    result = attention_kernel.attend(queries, cache, batch, None)

    for actual, wanted in zip(result, exact_attention(queries, cache, later, window), strict=True):
        assert relative_error(actual, wanted) < LIMIT


@ON_GPU
def test_with_batch_invariance_a_row_has_the_same_bits_alone_and_in_any_stream(device):
    cache, spans = filled("per-token", [(131 * row, 1) for row in range(50)], 8, 128, device)
    queries, readers = randn(50, 32, 128).to(device, KERNEL_DTYPE), Readers.of(8, 128, hardware_of(device))

    def attend(first, end):
        tables = attention_tables(spans[first:end], Room(end - first, end - first, batch_invariant=True), readers, None)
        batch = AttentionBatch(spans[first:end], None, **upload(tables, device), batch_invariant=True)
        return attention_kernel.attend(queries[first:end], cache, batch, None)

    assert same_bytes(attend(0, 50), torch.cat([attend(row, row + 1) for row in range(50)]))


@pytest.mark.parametrize("granularity", ["row", (1, 128), "tensor"])
@pytest.mark.parametrize(("kv_heads", "rows"), [(1, 2), pytest.param(8, 40, marks=ON_GPU)])
def test_with_batch_invariance_a_prompt_in_the_step_changes_no_code(granularity, kv_heads, rows, device, monkeypatch):
    monkeypatch.setattr(parts, "INVARIANT_PART_PAGES", 1)
    shapes = [(300 - 7 * row, 1) for row in range(rows)] + [(0, 9)]
    cache, spans = filled("per-token", shapes, kv_heads, 128, device)
    queries = randn(rows + 9, 4 * kv_heads, 128).to(device, KERNEL_DTYPE)
    stored = torch.full((1, 1), 0.002, device=device) if granularity == "tensor" else None

    def attend(spans):
        room = room_for(spans)._replace(batch_invariant=True)
        tables = attention_tables(spans, room, Readers(kv_heads, 3), None)
        batch = AttentionBatch(spans, None, **upload(tables, device), batch_invariant=True)
        rounding = Rounding(granularity, E4M3, 448.0, stored)
        return attention_kernel.attend(queries[: room.rows], cache, batch, rounding)

    mixed, alone = attend(spans), attend(spans[:rows])

    assert same_bytes(mixed.data[:rows], alone.data) and torch.equal(mixed.scale[:rows], alone.scale)


def test_the_other_kernel_reads_parts_that_were_cut_for_streams(device, monkeypatch):
    monkeypatch.setattr(Readers, "of", lambda kv_heads, *_: Readers(kv_heads, streams=3))
    monkeypatch.setattr(parts, "LEAST_STREAMED_ROWS", 1)
    cache, spans = filled("per-token", MIXED[:4], 1, 64, device)

    assert_attends_right(attention_kernel, cache, spans, group=17)


@ON_GPU
@pytest.mark.parametrize("kind", KINDS)
def test_the_sm_80_variants_run(kind, device, pretend):
    pretend(GPUS["sm_80"])
    spans, pages = scattered_spans([(0, 1), (0, 200)])
    cache, wanted = (poisoned_cache(kind, pages, 2, 128, KERNEL_DTYPE, device) for _ in range(2))
    qkv, rotary = Product(randn(1, 201, 8 * 128).to(device)), random_rotary(200, 128, device)

    rope_kernel.rope_append(qkv, rotary, None, cache, batch_of(spans, 2, device))
    rope_append_torch(qkv, rotary, None, wanted, batch_of(spans, 2, device))

    assert same_bytes(cache.values, wanted.values)
    assert_attends_right(attention_kernel, cache, [Span(199, 1, spans[1].pages), spans[1]], group=2)


@ON_GPU
@pytest.mark.parametrize("kind", KINDS)
def test_attention_over_128k_tokens_is_as_precise_as_over_few(kind, device):
    cache, spans = filled(kind, [(131071, 1), (131000, 72)], 2, 128, device, key_size=0.1, offset=3.0)

    assert_attends_right(attention_kernel, cache, spans, group=3)


@ON_GPU
def test_llama_8b_shapes(device):
    cache, spans = filled("per-token", [*((37 * n, 1) for n in range(64)), (0, 1500), (900, 300)], 8, 128, device)

    assert_attends_right(attention_kernel, cache, spans, group=4)


@ON_GPU
def test_the_last_pages_of_a_cache_beyond_2_to_the_31_elements_read_back(device):
    pages = 2**31 // (8 * PAGE_SIZE * 128) + 8
    cache = poisoned_cache("per-token", pages, 8, 128, KERNEL_DTYPE, device)
    span = Span(0, 2 * PAGE_SIZE, array("i", [pages - 1, pages - 2]))
    qkv = randn(1, span.length, 48 * 128).to(device)

    rope_kernel.rope_append(
        Product(qkv), random_rotary(span.length, 128, device), None, cache, batch_of([span], 8, device)
    )

    assert relative_error(list(held(cache, span))[1].flatten(1), qkv[0, :, 40 * 128 :]) < 0.03
    assert_attends_right(attention_kernel, cache, [Span(span.length - 1, 1, span.pages), span], group=4)
    assert_attends_right(attention_kernel, cache, [Span(span.length - 1, 1, span.pages)] * LEAST_STREAMED_ROWS, group=4)


def page_ranges(tables, window=None):
    """Each part's row, and its first and last page, counted from the first that the row sees."""
    for row, begin, end, length, _ in tables["parts"][: tables["part_starts"][-1]].tolist():
        count = -(-length // PAGE_SIZE) - (max(length - window, 0) // PAGE_SIZE if window else 0)
        yield row, count * begin >> FRACTION_BITS, count * end >> FRACTION_BITS, count


@given(
    st.lists(st.integers(0, 9000), min_size=1, max_size=40),
    st.sampled_from([0, 5, 40]),
    st.builds(Readers, st.sampled_from([1, 8, 64]), st.sampled_from([0, 7, 66])),
    st.sampled_from([None, 100]),
    st.booleans(),
)
def test_decode_tables_keep_their_size_and_have_every_page_read_once(starts, padding, readers, window, invariant):
    spans, _ = scattered_spans([(start, 1) for start in starts])
    room = room_for(spans, padding)._replace(batch_invariant=invariant)

    tables, recorded = attention_tables(spans, room, readers, window), attention_tables([], room, readers, window)

    assert all(tables[name].shape == recorded[name].shape for name in tables if name != "pages")
    ranges = list(page_ranges(tables, window))
    for row, span in enumerate(spans):
        first, end = tables["part_starts"][row : row + 2]
        read = [(owner, page) for owner, begin, stop, _ in ranges[first:end] for page in range(begin, stop)]
        assert read == [(row, page) for page in range(ranges[first][3])]
        _, _, _, length, start = tables["parts"][first]
        assert length == span.start + 1
        assert tables["pages"][start : start + len(span.pages)].tolist() == list(span.pages)
    assert (tables["parts"][len(ranges) :, 0] == -1).all()
    if len(streams := tables["stream_starts"].tolist()) > 1:
        assert streams == sorted(streams)
        assert (streams[0], streams[-1]) == (0, len(ranges))


@given(st.integers(0, 9000), st.sampled_from([1, 128]), st.sampled_from([32, 64]))
def test_without_streams_a_rows_parts_are_even_in_tiles_of_any_size(start, rows, tile):
    spans, _ = scattered_spans([(start, 1)] * rows)

    tables = attention_tables(spans, room_for(spans), Readers(1), None)

    fractions = tables["parts"][: tables["part_starts"][1], 1:3].astype(np.int64)
    sizes = np.diff(fractions * (start // tile + 1) >> FRACTION_BITS)
    assert sizes.max() - sizes.min() <= 1


@given(st.lists(st.integers(500, 9000), min_size=LEAST_STREAMED_ROWS, max_size=70))
def test_streams_get_equal_shares_of_ragged_rows(starts):
    spans, _ = scattered_spans([(start, 1) for start in starts])

    tables = attention_tables(spans, room_for(spans), Readers(8, streams=33), None)

    sizes = [end - begin for _, begin, end, _ in page_ranges(tables)]
    shares = [sum(sizes[first:end]) for first, end in pairwise(tables["stream_starts"])]
    assert max(shares) - min(shares) <= 1
