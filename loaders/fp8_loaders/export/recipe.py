"""What `quantize` does to each linear layer of a checkpoint, decided and checked before any weight is read."""

import re
from collections.abc import Sequence
from dataclasses import replace
from types import MappingProxyType

from fp8_loaders.dialects.description import Dialect, Scheme
from fp8_loaders.export.config import CANNOT_EXPRESS, require_expressible
from fp8_loaders.export.staging import ExportError
from fp8_loaders.files.dtypes import FLOATS
from fp8_loaders.files.headers import StoredTensor
from fp8_loaders.plan.fusion import fuse
from fp8_loaders.plan.linears import OUTPUT_LAYER
from fp8_loaders.plan.load_plan import LoadPlan, some_of

SCHEMES = MappingProxyType(
    {
        "dynamic": Scheme("row", "row"),
        "static": Scheme("row", "tensor", static=True),
        "block": Scheme((128, 128), (1, 128)),
    }
)
DEFAULT_SCHEME = "dynamic"


def apply_recipe(plan: LoadPlan, scheme: str | None, ignore: Sequence[str] = ()) -> LoadPlan:
    """`plan` with each layer under the scheme that it will be written in. An FP8 checkpoint keeps its own."""
    name = plan.checkpoint.name
    if any(product.scheme for product in plan.products()):
        if scheme or ignore:
            raise ExportError(
                f"{name} is FP8 already, and its codes are never changed. Leave out --scheme and --ignore to convert "
                "it, or name its 16-bit model."
            )
        for product in plan.products():
            for part in product.parts:
                if part.scheme:
                    require_expressible(part.module, part.scheme, product.code_dtype)
        return plan
    scheme = scheme or DEFAULT_SCHEME
    if scheme not in SCHEMES:
        raise ExportError(f"There is no scheme {scheme}. Choose --scheme from {', '.join(SCHEMES)}.")
    parts = [part for product in plan.products() for part in product.parts]
    modules = [part.module for part in parts]
    kept = {part.module for part in parts if not part.worth_quantizing}.union(
        *(_matching(pattern, modules) for pattern in ignore)
    )
    if kept.issuperset(modules):
        raise ExportError("--ignore covers every layer, which leaves nothing to quantize. Narrow it.")
    linears = {
        group: fuse(
            part if part.module in kept else replace(part, scheme=SCHEMES[scheme])
            for product in products
            for part in product.parts
        )
        for group, products in plan.linears.items()
    }
    return replace(plan, linears=linears)


def require_kv_scales_for_all_or_none(plan: LoadPlan, attentions: Sequence[str]) -> None:
    if plan.kv_scales and (bare := [name for name in attentions if name not in plan.kv_scales]):
        raise ExportError(
            f"Some layers have KV scales, but not {some_of(bare)}. {CANNOT_EXPRESS} "
            "With --kv-scales, all are calibrated anew."
        )


def copied_parts(plan: LoadPlan) -> list[StoredTensor]:
    """The parts that are not served but are written unchanged, so that other servers find the model whole.

    A part with FP8 tensors is left out: its scales would keep the names of another dialect.
    """
    left_out = {plan.skipped[tensor.name] for tensor in plan.other_parts if tensor.dtype not in FLOATS}
    return [tensor for tensor in plan.other_parts if plan.skipped[tensor.name] not in left_out]


def caveats(plan: LoadPlan) -> list[str]:
    """What a user should know about the checkpoint that this plan writes."""
    found = list(plan.warnings)
    copied = {tensor.name for tensor in copied_parts(plan)}
    left_out = {name: reason for name, reason in plan.skipped.items() if name not in copied}
    for reason in dict.fromkeys(left_out.values()):
        names = [name for name, given in left_out.items() if given == reason]
        found.append(f"Left out {some_of(names)}: {reason}.")
    if split := [name for name, group in plan.linears.items() if len({not each.scheme for each in group}) > 1]:
        found.append(
            f"Only some parts of {some_of(split)} are FP8. They run unfused, and other servers may refuse that."
        )
    ragged = [
        part.module
        for product in plan.products()
        for part in product.parts
        if part.scheme and isinstance(block := part.scheme.weights, tuple)
        if part.weight.shape[0] % block[0] or part.weight.shape[1] % block[1]
    ]
    if ragged:
        found.append(f"Blocks do not divide {some_of(ragged)}. That is served here, but other loaders may refuse it.")
    if "tokenizer.json" not in plan.checkpoint.files.names():
        found.append(f"{plan.checkpoint.name} has no tokenizer.json. Add one to the new folder before serving it.")
    return found


def _matching(pattern: str, modules: list[str]) -> list[str]:
    if pattern.startswith("re:"):
        try:
            re.compile(pattern.removeprefix("re:"))
        except (re.error, OverflowError, RecursionError) as error:
            raise ExportError(f"--ignore {pattern} is not a regular expression ({error}). Correct it.") from None
    # A tied output layer is in no plan, and people name it out of habit.
    if matches := list(filter(Dialect("", ignore=(pattern,)).ignores, [*modules, OUTPUT_LAYER])):
        return matches
    raise ExportError(
        f"--ignore {pattern} matches no linear layer. Their names are like {modules[0]}: "
        "give whole parts of one, a pattern with *, or re: and a regular expression for its start."
    )
