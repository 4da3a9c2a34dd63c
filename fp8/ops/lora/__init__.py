"""Low-rank updates of a product, in which each row has its own adapter or none.

The weight is never touched: in FP8 codes, a small update would be lost in the rounding.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from fp8.numbers.product import Product
from fp8.numbers.rounding import Activations, Rounding
from fp8.ops.activations import Activation, activate_torch
from fp8.ops.lora.operands import NO_ADAPTER, LoraStack


def add_updates(multiply: Callable[[], Product], x: Tensor, stack: LoraStack, tiles: Tensor) -> Product:
    """What `multiply` gives, which may be overwritten, plus the updates for its input `x`."""
    if not x.is_cuda:
        return add_updates_torch(multiply, x, stack, tiles)
    from fp8.ops.lora import kernel

    return kernel.add_updates(multiply, x, stack, tiles)


def activate_updated(
    multiply: Callable[[], Product],
    x: Tensor,
    stack: LoraStack,
    tiles: Tensor,
    activation: Activation,
    rounding: Rounding | None,
) -> Activations:
    """The activation of what `add_updates` gives, in the type of `x` or rounded."""
    if not x.is_cuda:
        return activate_torch(add_updates_torch(multiply, x, stack, tiles), activation, x.dtype, rounding)
    from fp8.ops.lora import gated_kernel

    return gated_kernel.activate_updated(multiply, x, stack, tiles, activation, rounding)


def add_updates_torch(multiply: Callable[[], Product], x: Tensor, stack: LoraStack, tiles: Tensor) -> Product:
    sums = multiply().finish(torch.float32)
    for slot, rank, rows in _adapted_rows(stack, tiles):
        shrunk = torch.einsum("ik,mrk->imr", x[rows].float(), stack.a[slot, :, :rank].float())
        for module, columns in enumerate(stack.columns()):
            update = shrunk[:, module] @ stack.b[slot, :rank, columns].float()
            sums[rows, columns] += update * stack.gains[slot, module]
    return Product(sums[None])


def _adapted_rows(stack: LoraStack, tiles: Tensor) -> Iterator[tuple[int, int, Tensor]]:
    for slot in set(tiles[:, 0].tolist()) - {NO_ADAPTER}:
        if rank := int(stack.ranks[slot]):
            rows = tiles[tiles[:, 0] == slot, 1:]
            yield slot, rank, rows[rows >= 0]
