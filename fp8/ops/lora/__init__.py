"""Low-rank updates of a product, in which each row has its own adapter or none.

`shrink` goes before the product and `expand` after it. The weight is never touched: in FP8 codes, a small update
would be lost in the rounding.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from fp8.numbers.product import Product
from fp8.ops.lora.operands import NO_ADAPTER, LoraStack


def shrink(x: Tensor, stack: LoraStack, tiles: Tensor) -> Tensor:
    """`x @ a.T`, as float32 [parts, rows, modules, most rank]. Only what `expand` reads of it is written."""
    if not x.is_cuda:
        return shrink_torch(x, stack, tiles)
    from fp8.ops.lora import kernel

    return kernel.shrink(x, stack, tiles)


def expand(product: Product, shrunk: Tensor, stack: LoraStack, tiles: Tensor) -> Product:
    """`product` plus the updates. It may be overwritten."""
    if not shrunk.is_cuda:
        return expand_torch(product, shrunk, stack, tiles)
    from fp8.ops.lora import kernel

    return kernel.expand(product, shrunk, stack, tiles)


def shrink_torch(x: Tensor, stack: LoraStack, tiles: Tensor) -> Tensor:
    shrunk = x.new_empty((1, len(x), *stack.a.shape[1:3]), dtype=torch.float32)
    for slot, rank, rows in _adapted_rows(stack, tiles):
        shrunk[0, rows, :, :rank] = torch.einsum("ik,mrk->imr", x[rows].float(), stack.a[slot, :, :rank].float())
    return shrunk


def expand_torch(product: Product, shrunk: Tensor, stack: LoraStack, tiles: Tensor) -> Product:
    sums = product.finish(torch.float32)
    for slot, rank, rows in _adapted_rows(stack, tiles):
        for module, columns in enumerate(stack.columns()):
            update = shrunk[:, rows, module, :rank].sum(0) @ stack.b[slot, :rank, columns].float()
            sums[rows, columns] += update * stack.gains[slot, module]
    return Product(sums[None])


def _adapted_rows(stack: LoraStack, tiles: Tensor) -> Iterator[tuple[int, int, Tensor]]:
    for slot in set(tiles[:, 0].tolist()) - {NO_ADAPTER}:
        if rank := int(stack.ranks[slot]):
            rows = tiles[tiles[:, 0] == slot, 1:]
            yield slot, rank, rows[rows >= 0]
