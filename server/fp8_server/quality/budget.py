"""Chooses the fewest bytes to keep in 16 bits that bring a checkpoint's KL under a limit.

Layers' rounding errors are independent, so their KLs nearly add up. That orders the choices. Whether one meets the
limit is always measured.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fp8_loaders.memory import format_bytes
from fp8_loaders.plan.load_plan import LoadPlan
from fp8_server.model.planning import PlannedModel
from fp8_server.quality.trials import Trials

# The search ends once it could save less than this share of all units' bytes. That bounds it to about ten trials.
_RESOLUTION = 1 / 500


class LimitNotMetError(ValueError):
    pass


class Unit(NamedTuple):
    """What is kept or quantized as a whole: a fused group, or all of a layer's experts."""

    label: str
    groups: tuple[str, ...]
    extra_bytes: int  # In 16 bits.


class Choice(NamedTuple):
    kept: tuple[Unit, ...]
    mean_kl: float
    mean_kl_without: float  # With nothing kept.


class Subset(NamedTuple):
    cost: int
    gain: float
    members: tuple[int, ...]


def choose(units: Sequence[Unit], trials: Trials, max_kl: float) -> Choice:
    def measure(subset: Subset) -> float:
        groups = {group for index in subset.members for group in units[index].groups}
        return trials.mean_kl(groups, f"Keeping {len(subset.members)} of {len(units)}")

    without = measure(Subset(0, 0.0, ()))
    if without <= max_kl:
        return Choice((), without, without)
    costs = [unit.extra_bytes for unit in units]
    subsets = best_subsets(costs, trials.own_kls([unit.groups for unit in units]))
    subsets = [subset for subset in subsets if len(subset.members) < len(units)]  # Something must be FP8.
    missing, meeting = 0, len(subsets) - 1
    if (reached := measure(subsets[meeting])) > max_kl:
        raise LimitNotMetError(
            f"--max-kl {max_kl:g} cannot be met, so nothing was written. The mean KL is {without:.3g}, and "
            f"{reached:.3g} with {len(subsets[meeting].members)} of {len(units)} groups in 16 bits. Raise the limit, "
            "or leave out --kv-scales if you gave it."
        )
    while meeting - missing > 1 and subsets[meeting].cost - subsets[missing + 1].cost > _RESOLUTION * sum(costs):
        middle = (missing + meeting) // 2
        if (found := measure(subsets[middle])) <= max_kl:
            meeting, reached = middle, found
        else:
            missing = middle
    return Choice(tuple(units[index] for index in subsets[meeting].members), reached, without)


def describe(choice: Choice) -> str:
    if not choice.kept:
        return f"The mean KL is {choice.mean_kl:.5f}, with nothing kept in 16 bits."
    extra = format_bytes(sum(unit.extra_bytes for unit in choice.kept))
    change = f"The mean KL is {choice.mean_kl:.5f}, down from {choice.mean_kl_without:.5f}."
    rows = [f"{format_bytes(unit.extra_bytes):>10}  {unit.label}" for unit in choice.kept]
    return "\n".join([f"{change} Kept in 16 bits, for {extra} more:", *rows])


def best_subsets(costs: Sequence[int], gains: Sequence[float]) -> list[Subset]:
    """Every subset that gains more than all cheaper ones, from the empty one up: a knapsack for each size."""
    best = [Subset(0, 0.0, ())]
    for index, (cost, gain) in enumerate(zip(costs, gains, strict=True)):
        grown = [Subset(each.cost + cost, each.gain + gain, (*each.members, index)) for each in best]
        candidates = sorted(best + grown, key=lambda each: (each.cost, -each.gain))
        best = candidates[:1]
        for candidate in candidates[1:]:
            if candidate.gain > best[-1].gain:
                best.append(candidate)
    return best


def units_of(source: PlannedModel, draft: LoadPlan) -> Iterator[Unit]:
    """Those with something in FP8. Other servers run all of a layer's experts in one format."""
    for prefix, branch in source.architecture.branches():
        groups = branch.block.linears(source.architecture.hidden_size)
        experts = [group for group in groups if group.members[0].expert is not None]
        for together in (experts, *([group] for group in groups if group.members[0].expert is None)):
            names = tuple(prefix + group.name for group in together)
            if modules := _fp8_modules(draft, names):
                extra = _stored_bytes(source.plan, names) - _stored_bytes(draft, names)
                yield Unit(_label(modules, of_experts=together is experts), names, max(extra, 1))


def _fp8_modules(plan: LoadPlan, groups: Sequence[str]) -> list[str]:
    return [part.module for name in groups for product in plan.linears[name] for part in product.parts if part.scheme]


def _stored_bytes(plan: LoadPlan, groups: Sequence[str]) -> int:
    parts = [part for name in groups for product in plan.linears[name] for part in product.parts]
    weight_scales = sum(part.weight_scale.nbytes for part in parts if part.weight_scale is not None)
    return weight_scales + sum(part.weight.nbytes + 4 * (part.input_scale is not None) for part in parts)


def _label(modules: list[str], of_experts: bool) -> str:
    if of_experts:
        return f"{modules[0].rsplit('.', 2)[0]}.*"
    return ", ".join([modules[0], *(module.rpartition(".")[2] for module in modules[1:])])
