"""One attention module's stored KV scales, under any exporter's names."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fp8_loaders.errors import CheckpointError
from fp8_loaders.files.headers import StoredTensor
from fp8_loaders.plan.inventory import EXPORT_AGAIN, Inventory

_OWN = ("{0}_scale", "attn.{0}_scale", "{0}_proj.{0}_scale", "qkv_proj.{0}_scale", "{0}_proj.output_scale")
_SHARED = ("kv_scale", "qkv_proj.output_scale")
_OTHER_OPERANDS = (
    "q_scale",
    "attn.q_scale",
    "q_proj.q_scale",
    "q_proj.output_scale",
    "prob_output_scale",
    "prob_scale",
)


@dataclass(frozen=True, slots=True, eq=False)
class KvPlan:
    key: Tensor  # float32 [kv_heads]
    value: Tensor
    names: tuple[str, ...]  # Empty if the format implies the scales.
    per_head: bool


def plan_kv(module: str, heads: int, inventory: Inventory, implied: float | None) -> KvPlan | None:
    for tensor in inventory.take_all(module, _OTHER_OPERANDS):
        inventory.skip(tensor, "queries and attention weights stay in 16 bits")
    keys, values = (inventory.take_all(module, [name.format(kind) for name in _OWN]) for kind in "kv")
    shared = inventory.take_all(module, _SHARED)
    if keys and values:
        for tensor in shared:
            inventory.skip(tensor, "keys and values have scales of their own")
    keys, values = keys or shared, values or shared
    if not keys and not values:
        if implied is None:
            return None
        scale = torch.full((heads,), implied, dtype=torch.float32, device="cpu")
        return KvPlan(scale, scale, (), per_head=False)
    if not keys or not values:
        missing = "value" if keys else "key"
        raise CheckpointError(f"{(keys or values)[0].name} has no {missing} scale beside it. {EXPORT_AGAIN}")
    key, value = _agreed(keys, heads, inventory), _agreed(values, heads, inventory)
    names = tuple(dict.fromkeys(tensor.name for tensor in keys + values))
    return KvPlan(key.expand(heads), value.expand(heads), names, per_head=max(key.numel(), value.numel()) > 1)


def _agreed(spellings: list[StoredTensor], heads: int, inventory: Inventory) -> Tensor:
    first, *others = spellings
    scale = inventory.scale(first)
    if scale.numel() != 1 and not (scale.numel() == heads and heads in first.shape):
        raise CheckpointError(
            f"{first.name} has shape {list(first.shape)}, but must be one number, or one for each of {heads} KV heads. "
            f"{EXPORT_AGAIN}"
        )
    for other in others:
        if not torch.equal(inventory.scale(other), scale):
            raise CheckpointError(f"{first.name} and {other.name} are different scales for one role. {EXPORT_AGAIN}")
    return scale
