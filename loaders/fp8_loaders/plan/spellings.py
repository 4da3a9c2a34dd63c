"""Brings the ways in which exporters store experts to one: a module for each expert and projection."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from fp8_loaders.dialects.description import Dialect
from fp8_loaders.errors import CheckpointError, Problems
from fp8_loaders.files.headers import StoredTensor
from fp8_loaders.plan.layout import ModelLayout

_STACK = re.compile(r"(?P<parent>.+\.experts)\.(?P<stack>gate_up|down)_proj([._](?P<role>\w+))?")
_ROLES = {None: "weight", "scale": "weight_scale", "scale_inv": "weight_scale_inv"}
_MOST_EXPERTS = 4096
_Rules = list[tuple[re.Pattern[str], str]]


def respell(
    tensors: Mapping[str, StoredTensor], layout: ModelLayout, dialect: Dialect
) -> tuple[dict[str, StoredTensor], dict[str, tuple[str, ...]]]:
    """The same bytes, with stacks taken apart and under the layout's names; and each module's other names."""
    renames = layout.renames
    respelled: dict[str, StoredTensor] = {}
    aliases: dict[str, tuple[str, ...]] = {}
    rules = [(re.compile(pattern), replacement) for pattern, replacement in renames.items()]
    transposed = _transposed_stacks(tensors, layout, rules)
    # Exporters may name a module in the config as transformers holds it, and store it under its original name.
    inverses = [(name, plain) for pattern, name in renames.items() if re.escape(plain := _plain(pattern)) == pattern]
    problems = Problems()
    for stored in tensors.values():
        with problems.gather():
            stack = _STACK.fullmatch(stored.name)
            for tensor in _unstacked(stored, stack, dialect, transposed):
                name = _renamed(tensor.name, rules)
                if name in respelled:
                    raise CheckpointError(f"{name} is stored twice, once as {stored.name}. Export the model again.")
                respelled[name] = tensor if name == tensor.name else replace(tensor, name=name)
                if (rules or stack) and name.endswith((".weight", f".{dialect.codes}")):
                    aliases[_module(name)] = _aliases(name, tensor.name, inverses, stack)
    problems.raise_any()
    return respelled, aliases


def _renamed(name: str, rules: _Rules) -> str:
    for pattern, replacement in rules:
        name = pattern.sub(replacement, name)
    return name


def _transposed_stacks(tensors: Mapping[str, StoredTensor], layout: ModelLayout, rules: _Rules) -> set[str]:
    """The modules whose stacks are [experts, in, out]. If one of the two stacks is square, the other tells."""
    slots = {f"{slot.module}.weight": slot for group in layout.linears.values() for slot in group if slot.expert == 0}
    found = set()
    for name, tensor in tensors.items():
        stack = _STACK.fullmatch(name)
        if stack is None or stack["role"] not in (None, "weight"):
            continue
        if down := slots.get(_renamed(f"{stack['parent']}.0.down_proj.weight", rules)):
            hidden, inner = down.out_features, down.in_features
            shape = (hidden, inner) if stack["stack"] == "down" else (2 * inner, hidden)
            if tensor.shape[1:] == shape[::-1] != shape:
                found.add(stack["parent"])
    return found


def _aliases(name: str, stored: str, inverses: list[tuple[str, str]], stack: re.Match[str] | None) -> tuple[str, ...]:
    held = name
    for ours, theirs in inverses:
        held = held.replace(ours, theirs)
    stacks = (stack["parent"], f"{stack['parent']}.{stack['stack']}_proj") if stack else ()
    return tuple({_module(stored), _module(held), *stacks} - {_module(name)})


def _plain(pattern: str) -> str:
    return pattern.replace("\\", "")


def _module(tensor: str) -> str:
    return tensor.rpartition(".")[0]


def rows_of(tensor: StoredTensor, rows: range) -> StoredTensor:
    """A slice along the first axis."""
    row_bytes = tensor.nbytes // tensor.shape[0]
    row_stride = row_bytes // tensor.shape[1] if tensor.column_stride else row_bytes
    offset, shape = tensor.offset + rows.start * row_stride, (len(rows), *tensor.shape[1:])
    return replace(tensor, shape=shape, offset=offset, nbytes=len(rows) * row_bytes)


def _unstacked(
    stack: StoredTensor, match: re.Match[str] | None, dialect: Dialect, transposed: set[str]
) -> Iterator[StoredTensor]:
    if match is None or not stack.shape or not 0 < stack.shape[0] <= _MOST_EXPERTS:
        yield stack
        return
    role = _ROLES.get(match["role"], match["role"])
    for index in range(stack.shape[0]):
        expert, module = replace(rows_of(stack, range(index, index + 1)), shape=stack.shape[1:]), match["parent"]
        if module in transposed and len(expert.shape) == 2 and expert.nbytes:
            expert = replace(expert, shape=expert.shape[::-1], column_stride=expert.nbytes // expert.shape[0])
        parts = (
            {"down": expert} if match["stack"] == "down" else dict(zip(("gate", "up"), _halves(expert), strict=True))
        )
        for kind, part in parts.items():
            name = f"{module}.{index}.{kind}_proj"
            if kind == "up" and role == "weight" and part.shape and (scheme := dialect.scheme_of(name)):
                _require_whole_blocks(stack, part.shape[0], scheme.weights)
            yield replace(part, name=f"{name}.{role}")


def _halves(tensor: StoredTensor) -> tuple[StoredTensor, StoredTensor]:
    """Gate's part and up's. A single scale serves both, and an odd number of rows is refused later, by its shape."""
    if not tensor.shape or not tensor.shape[0] or tensor.shape[0] % 2:
        return tensor, tensor
    half = tensor.shape[0] // 2
    return rows_of(tensor, range(half)), rows_of(tensor, range(half, 2 * half))


def _require_whole_blocks(stack: StoredTensor, rows: int, block: object) -> None:
    if isinstance(block, tuple) and rows % block[0] and stack.dtype.startswith("F8"):
        raise CheckpointError(
            f"In {stack.name}, gate and up meet inside a block of {block[0]} rows, which is not supported. "
            "Export the model with a tensor for each expert."
        )
