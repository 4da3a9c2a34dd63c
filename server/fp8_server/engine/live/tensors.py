"""Finds the tensors that built modules hold. Blocks derive some from their weights, and need not declare those."""

from collections.abc import Iterable, Iterator, Mapping
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor

_OUR_PACKAGES = ("fp8", "fp8_loaders", "fp8_server")
_Path = tuple[object, ...]


def storages_in(root: object) -> list[torch.UntypedStorage]:
    tensors = (leaf for _, leaf in _leaves(root, (), set()) if isinstance(leaf, Tensor))
    return list({tensor.untyped_storage()._cdata: tensor.untyped_storage() for tensor in tensors}.values())


def as_bytes(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def copy_tensors(target: object, source: object) -> None:
    """Between two modules that were built alike. It changes nothing if they were not."""
    old, new = (dict(_leaves(root, (), set())) for root in (target, source))
    for path in old.keys() | new.keys():
        if _form(old.get(path)) != _form(new.get(path)):
            raise ValueError(
                f"These weights would run in another form than those that are served ({'.'.join(map(str, path))}), "
                "which needs new CUDA graphs. Start a new server for them."
            )
    for path, tensor in old.items():
        if isinstance(tensor, Tensor) and tensor.data_ptr() != new[path].data_ptr():
            tensor.copy_(new[path])


def _form(leaf: Any) -> object:
    """What a graph has recorded of it."""
    return (leaf.shape, leaf.dtype, leaf.stride()) if isinstance(leaf, Tensor) else leaf


def _leaves(node: object, path: _Path, seen: set[int]) -> Iterator[tuple[_Path, Any]]:
    if isinstance(node, Tensor | float):
        yield path, node
    elif not isinstance(node, int | str | None) and id(node) not in seen:
        seen.add(id(node))
        for key, child in _children(node):
            yield from _leaves(child, (*path, key), seen)


def _children(node: object) -> Iterable[tuple[object, object]]:
    match node:
        case Mapping():
            return node.items()
        case list() | tuple():
            return enumerate(node)
        case MethodType():
            return [("self", node.__self__)]
        case FunctionType():
            return enumerate(cell.cell_contents for cell in node.__closure__ or ())
    if type(node).__module__.partition(".")[0] not in _OUR_PACKAGES:
        return ()
    slots = [name for kind in type(node).__mro__ for name in vars(kind).get("__slots__", ())]
    return [*getattr(node, "__dict__", {}).items(), *((name, getattr(node, name)) for name in slots)]
