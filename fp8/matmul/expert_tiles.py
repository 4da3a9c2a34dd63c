"""How a program of the product kernel finds its expert, and that expert's tokens."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fp8.matmul.routing import Routing
from fp8.numbers.kernels.launch import power_of_two_above


class Groups(NamedTuple):
    """A `Routing` as the product kernel sees it."""

    counts: Any
    members: Any
    weights: Any  # None leaves the sums unweighted.
    EXPERTS: tl.constexpr
    BLOCK: tl.constexpr


def groups_of(routing: Routing, weighted: bool) -> Groups:
    assert routing.counts is not None
    count = routing.counts.shape[0]
    sizes = map(tl.constexpr, (count, power_of_two_above(count)))
    return Groups(routing.counts, routing.members, routing.weights if weighted else None, *sizes)


@triton.jit
def find_tile(groups: Groups, tokens: tl.tensor, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's expert, its pairs [TILE], and which of those exist. A spare one gets expert EXPERTS or more."""
    experts = tl.arange(0, groups.BLOCK)
    counts = tl.load(groups.counts + experts, experts < groups.EXPERTS, 0)
    tiles = tl.cdiv(counts, TILE)
    passed = tl.cumsum(tiles) <= tl.program_id(0)
    expert = tl.sum(passed.to(tl.int32))
    places = (tl.program_id(0) - tl.sum(tl.where(passed, tiles, 0))) * TILE + tl.arange(0, TILE)
    exists = places < tl.sum(tl.where(experts == expert, counts, 0))
    return expert, tl.load(groups.members + expert * tokens + places, exists, 0), exists
