"""How kernels read a row's rules, and its scores under them."""

import triton
import triton.language as tl

from fp8_server.engine.run.sampling.rules import Column

# A kernel can read only such globals.
COLUMNS = tl.constexpr(len(Column))
TEMPERATURE = tl.constexpr(Column.TEMPERATURE.value)
MIN_P_GAP = tl.constexpr(Column.MIN_P_GAP.value)
TOP_K = tl.constexpr(Column.TOP_K.value)
TOP_P = tl.constexpr(Column.TOP_P.value)
TYPICAL_P = tl.constexpr(Column.TYPICAL_P.value)
FLOOR = tl.constexpr(Column.FLOOR.value)
CEILING = tl.constexpr(Column.CEILING.value)
SAMPLES = tl.constexpr(Column.SAMPLES.value)
SEED_LOW = tl.constexpr(Column.SEED_LOW.value)
SEED_HIGH = tl.constexpr(Column.SEED_HIGH.value)
DRAW = tl.constexpr(Column.DRAW.value)
MASK = tl.constexpr(Column.MASK.value)
ALTERNATIVES = tl.constexpr(Column.ALTERNATIVES.value)
RAW = tl.constexpr(Column.RAW.value)

# A row's scores, its mask, whether it has one, and the floor and ceiling of its range.
# Triton accepts this name only in quotes.
View = tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]


@triton.jit
def load_float(pointer: tl.tensor) -> tl.tensor:
    return tl.load(pointer).to(tl.float32, bitcast=True)


@triton.jit
def store_float(pointer: tl.tensor, value: tl.tensor) -> None:
    tl.store(pointer, value.to(tl.int32, bitcast=True))


@triton.jit
def view_of(scores: tl.tensor, rules: tl.tensor, masks: tl.tensor, VOCAB: tl.constexpr) -> "View":
    """The view of this program's row, at whose rules `rules` points."""
    start = tl.load(rules + MASK)
    scores += tl.program_id(0).to(tl.int64) * VOCAB
    return scores, masks + start, start >= 0, load_float(rules + FLOOR), load_float(rules + CEILING)


@triton.jit
def load_eligible(view: "View", ids: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    """-inf for what is ruled out. A NaN becomes +inf, and that is noticed even where it could not have been drawn."""
    scores, mask, masked, floor, ceiling = view
    values = tl.load(scores + ids, ids < VOCAB, float("-inf"))
    words = tl.load(mask + (ids >> 5), (ids < VOCAB) & masked, -1)
    kept = (((words >> (ids & 31)) & 1) != 0) & (values >= floor) & (values <= ceiling)
    return tl.where(values < float("inf"), tl.where(kept, values, float("-inf")), float("inf"))


@triton.jit
def first_best(values: tl.tensor, ids: tl.tensor, VOCAB: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    best = tl.max(values)
    return best, tl.min(tl.where(values == best, ids, VOCAB))
