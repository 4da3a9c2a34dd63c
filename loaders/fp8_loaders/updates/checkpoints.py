"""Whether another checkpoint fits where a loaded one lies, and reading a 16-bit one piece by piece."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from fp8_loaders.files.dtypes import FLOATS
from fp8_loaders.files.headers import StoredTensor
from fp8_loaders.files.reader import Transfer, read_into
from fp8_loaders.plan.fusion import ProductPlan
from fp8_loaders.plan.linears import describe_granularity
from fp8_loaders.plan.load_plan import LoadPlan, some_of

_BATCH_BYTES = 256 << 20


def difference(served: LoadPlan, new: LoadPlan) -> str | None:
    """What keeps `new`, which has the same layout, from being read straight into the served one's memory."""
    for name, products in served.linears.items():
        others = new.linears[name]
        if len(products) != len(others) or not all(map(_fits, products, others)):
            return f"{name} is served as {_describe(products)}, but would now be {_describe(others)}"
    if changed := sorted(served.kv_scales.keys() ^ new.kv_scales.keys()):
        return f"only one of the two has KV scales for {some_of(changed)}"
    return None


def read_floats(plan: LoadPlan, device: torch.device) -> Iterator[tuple[str, Tensor]]:
    """The whole tensors of a checkpoint without FP8 layers, of which only a few are in memory at a time."""
    stored = dict(plan.tensors)
    for part in (part for product in plan.products() for part in product.parts):
        stored[f"{part.module}.weight"] = part.weight
        if part.bias:
            stored[f"{part.module}.bias"] = part.bias
    for batch in _batches(stored):
        tensors = {
            name: torch.empty(each.shape, dtype=FLOATS[each.dtype], device=device) for name, each in batch.items()
        }
        read_into(plan.checkpoint.files, [Transfer(batch[name], tensors[name]) for name in batch], device)
        yield from ((name, tensors.pop(name)) for name in batch)
    plan.checkpoint.files.require_unchanged()


def _batches(stored: dict[str, StoredTensor]) -> Iterator[dict[str, StoredTensor]]:
    batch: dict[str, StoredTensor] = {}
    size = 0
    for name, tensor in stored.items():
        if batch and size + tensor.nbytes > _BATCH_BYTES:
            yield batch
            batch, size = {}, 0
        batch[name] = tensor
        size += tensor.nbytes
    yield batch


def _fits(served: ProductPlan, new: ProductPlan) -> bool:
    scheme = new.scheme
    if scheme and served.scheme and (scheme.weights, served.scheme.weights) == ("tensor", "row"):
        scheme = replace(scheme, weights="row")  # Its parts' scales happen to be equal.
    same_parts = [part.module for part in served.parts] == [part.module for part in new.parts]
    same_dtypes = served.code_dtype == new.code_dtype and served.float_dtype(torch.half) == new.float_dtype(torch.half)
    return same_parts and same_dtypes and scheme == served.scheme


def _describe(products: tuple[ProductPlan, ...]) -> str:
    return " beside ".join(map(_describe_product, products))


def _describe_product(product: ProductPlan) -> str:
    if (scheme := product.scheme) is None:
        return "32-bit weights" if product.float_dtype(torch.half) == torch.float32 else "16-bit weights"
    inputs = "unrounded" if scheme.activations is None else f"scaled {describe_granularity(scheme.activations)}"
    inputs = "scaled statically" if scheme.static else inputs
    inputs += f" up to {scheme.upper_bound:g}" if scheme.upper_bound else ""
    inputs += " by powers of two" if scheme.power_of_two else ""
    codes = str(product.code_dtype).removeprefix("torch.float8_")
    return f"{codes} scaled {describe_granularity(product.granularity)} with inputs {inputs}"
