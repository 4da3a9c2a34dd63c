"""Uses for a cache that holds nothing of value: as room for a copy of the weights, or as a loan to a trainer."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, UntypedStorage

from fp8_server.engine.live.tensors import as_bytes


class Backup:
    """A copy that takes milliseconds on a GPU, and no memory of its own."""

    def __init__(self, originals: Sequence[UntypedStorage], room: Sequence[UntypedStorage]) -> None:
        self._pieces = list(_side_by_side(originals, room))
        for original, copy in self._pieces:
            copy.copy_(original)

    @staticmethod
    def fits(originals: Sequence[UntypedStorage], room: Sequence[UntypedStorage]) -> bool:
        return sum(each.nbytes() for each in originals) <= sum(each.nbytes() for each in room)

    def restore(self) -> None:
        for original, copy in self._pieces:
            original.copy_(copy)


class Loan:
    """Frees storages, while the tensors that view them live on. They come back at other addresses."""

    def __init__(self, storages: Sequence[UntypedStorage], keep_contents: bool) -> None:
        self._sizes = [(storage, storage.nbytes()) for storage in storages if storage.resizable()]
        # All copies first: if the host has no room for them, nothing is lost.
        self._contents = [as_bytes(storage).to("cpu", copy=True) for storage, _ in self._sizes] if keep_contents else []
        self._free()

    def take_back(self) -> None:
        try:
            for storage, size in self._sizes:
                storage.resize_(size)
        except torch.OutOfMemoryError:
            self._free()
            needed = sum(size for _, size in self._sizes)
            raise ValueError(
                f"Waking takes {needed / 1e9:.1f} GB, which are not free. Free them and try again."
            ) from None
        for (storage, _), content in zip(self._sizes, self._contents, strict=False):
            as_bytes(storage).copy_(content)

    def _free(self) -> None:
        for storage, _ in self._sizes:
            storage.resize_(0)
        torch.cuda.empty_cache()


def _side_by_side(
    originals: Sequence[UntypedStorage], room: Sequence[UntypedStorage]
) -> Iterator[tuple[Tensor, Tensor]]:
    spare = map(as_bytes, room)
    free = torch.empty(0)
    for rest in map(as_bytes, originals):
        while len(rest):
            free = free if len(free) else next(spare)
            size = min(len(rest), len(free))
            yield rest[:size], free[:size]
            rest, free = rest[size:], free[size:]
