"""From a checkpoint to its architecture and load plan, and from those to one rank's part."""

from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from fp8_loaders.errors import Problems, printable
from fp8_loaders.files.checkpoint import Checkpoint
from fp8_loaders.plan.load_plan import LoadPlan, plan_load, read_contents
from fp8_loaders.plan.shards import Slice, shard_plan
from fp8_server.model.architecture import Architecture
from fp8_server.model.blocks.weights import Linear, Shard
from fp8_server.model.families import read_config


class PlannedModel(NamedTuple):
    architecture: Architecture
    plan: LoadPlan
    shard: Shard = Shard()


def plan_model(checkpoint: Checkpoint, quantize: str | None = None, *, optimized: bool = True) -> PlannedModel:
    """Unless it is `optimized`, its blocks do not depend on how the checkpoint was quantized."""
    problems = Problems()
    with problems.gather():
        architecture = read_config(checkpoint.config)
    with problems.gather():
        contents = read_contents(checkpoint)
    problems.raise_any()
    architecture = architecture.stored_as(contents[0].tensors)
    if optimized:
        architecture = architecture.optimized_for({name: each.dtype for name, each in contents[0].tensors.items()})
    plan = plan_load(checkpoint, architecture.layout(), quantize=quantize, contents=contents)
    warnings = (*map(printable, architecture.warnings), *plan.warnings)
    return PlannedModel(architecture, replace(plan, warnings=warnings))


def shard_model(model: PlannedModel, shard: Shard) -> PlannedModel:
    """Tensor parallelism. The first rank alone has the embeddings and the output layer."""
    architecture = model.architecture
    require_rank_count(architecture, shard.size)
    kv_heads = {module: state.heads.units_of(shard) for module, state in architecture.kv_states().items()}
    plan = shard_plan(model.plan, slices_of(architecture, shard), kv_heads)
    if shard.rank:
        elsewhere = {architecture.head, *architecture.stem_names}
        linears = {name: group for name, group in plan.linears.items() if name not in elsewhere}
        tensors = {name: tensor for name, tensor in plan.tensors.items() if name not in elsewhere}
        plan = replace(plan, linears=linears, tensors=tensors)
    return PlannedModel(architecture, plan, shard)


def slices_of(architecture: Architecture, shard: Shard) -> dict[str, Slice]:
    """By linear module."""
    groups = architecture.linears()
    return {prefix + linear.module: _slice(linear, shard) for prefix, group in groups for linear in group.members}


def require_rank_count(architecture: Architecture, size: int) -> None:
    linears = (linear for _, group in architecture.linears() for linear in group.members)
    divided = list(dict.fromkeys(each for linear in linears for each in (*linear.outputs, linear.inputs) if each.name))
    if obstacles := [f"{each.count} {each.name}" for each in divided if not each.divides_among(size)]:
        most = min(each.count for each in divided if not each.replicable)
        counts = [count for count in range(1, most + 1) if all(each.divides_among(count) for each in divided)]
        raise ValueError(
            f"{' and '.join(dict.fromkeys(obstacles))} cannot be split among {size} ranks. "
            f"Set --num-shard to one of {', '.join(map(str, counts))}."
        )


def _slice(linear: Linear, shard: Shard) -> Slice:
    if linear.inputs.name:
        return Slice(columns=linear.inputs.features_of(shard))
    if not any(each.name for each in linear.outputs):
        return Slice()
    starts = accumulate((each.total for each in linear.outputs), initial=0)
    return Slice(tuple(each.features_of(shard, start) for each, start in zip(linear.outputs, starts, strict=False)))
