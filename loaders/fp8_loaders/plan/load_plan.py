"""The load plan: every stored tensor's role, from headers and scales alone. No weight is read."""

import hashlib
import json
import math
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from fp8.matmul.backends.reference import cpu_weight_dtype
from fp8_loaders.dialects import compressed_tensors, read_dialect
from fp8_loaders.dialects.description import Dialect, Scheme
from fp8_loaders.errors import CheckpointError, Problems, printable
from fp8_loaders.files.checkpoint import Checkpoint
from fp8_loaders.files.headers import Headers, StoredTensor, read_headers
from fp8_loaders.files.settings import Settings
from fp8_loaders.plan.fusion import ProductPlan, fuse
from fp8_loaders.plan.inventory import Inventory
from fp8_loaders.plan.kv_scales import KvPlan, plan_kv
from fp8_loaders.plan.layout import ModelLayout
from fp8_loaders.plan.linears import LinearPlan, plan_linear, require_floats
from fp8_loaders.plan.spellings import respell
from fp8_loaders.plan.ties import Tie

_SAMPLE_BYTES = 1024
_SAMPLED_WEIGHTS = 16


@dataclass(frozen=True, slots=True, eq=False)
class LoadPlan:
    checkpoint: Checkpoint
    dialect: str
    linears: dict[str, tuple[ProductPlan, ...]]  # Under the layout's names, as are the next two.
    tensors: dict[str, StoredTensor]
    kv_scales: dict[str, KvPlan]
    skipped: dict[str, str]  # Tensor name -> the rule that skips it.
    warnings: tuple[str, ...]
    other_parts: tuple[StoredTensor, ...] = ()  # Skipped parts of the model, such as a vision tower, that a copy keeps.
    weight_files: tuple[str, ...] = ()
    unchecked_ties: tuple[Tie, ...] = ()  # Their files were still on the hub.
    declares_fp8_cache: bool = False  # Even where it has no KV scales.
    float32: frozenset[str] = frozenset()  # As in the layout.

    def products(self) -> Iterator[ProductPlan]:
        return (product for group in self.linears.values() for product in group)

    def fetch_weights(self) -> None:
        """Download and check the files. Even one with no tensor in use is needed to start without the hub."""
        self.checkpoint.files.fetch(self.weight_files)
        for tie in self.unchecked_ties:
            tie.require_equal(self.checkpoint.files)

    def fingerprint(self) -> str:
        """Tells checkpoints apart by their config, schemes and scales, and by a sample of their weights."""
        digest = hashlib.sha256(json.dumps(self.checkpoint.config, sort_keys=True).encode())
        parts = [part for product in self.products() for part in product.parts]
        for part in parts:
            digest.update(repr((part.module, part.weight.dtype, part.scheme, part.input_scale)).encode())
            digest.update(b"" if part.weight_scale is None else part.weight_scale.numpy().tobytes())
        for weight in (part.weight for part in parts[:: len(parts) // _SAMPLED_WEIGHTS + 1]):
            digest.update(self.checkpoint.files.read(weight.file, weight.offset, min(_SAMPLE_BYTES, weight.nbytes))[0])
        return digest.hexdigest()

    def dtype_of(self, tensor: str, dtype: torch.dtype) -> torch.dtype:
        return torch.float32 if tensor in self.float32 else dtype

    def nbytes(self, dtype: torch.dtype) -> int:
        """The memory that the loaded weights take."""
        others = sum(math.prod(each.shape) * self.dtype_of(name, dtype).itemsize for name, each in self.tensors.items())
        return others + sum(product.nbytes(dtype) for product in self.products())

    def least_memory(self, device: torch.device, dtype: torch.dtype) -> int:
        """What running the weights takes at least: a CPU keeps a widened copy of the codes beside them."""
        widened = (p.shape.numel() * cpu_weight_dtype(p.granularity).itemsize for p in self.products() if p.scheme)
        return self.nbytes(dtype) + (sum(widened) if device.type == "cpu" else 0)


def read_contents(checkpoint: Checkpoint) -> tuple[Headers, Dialect]:
    """What can be known and checked without a model's layout."""
    problems, headers = Problems(), Headers({}, {})
    with problems.gather():
        headers = read_headers(checkpoint.files)
    with problems.gather():
        dialect = read_dialect(checkpoint, headers.metadata)
    problems.raise_any()
    return headers, dialect


def plan_load(
    checkpoint: Checkpoint,
    layout: ModelLayout,
    *,
    quantize: str | None = None,
    contents: tuple[Headers, Dialect] | None = None,
) -> LoadPlan:
    """Match the checkpoint to `layout`, or raise every problem found at once.

    `quantize` is None, "fp8" (quantize a 16-bit checkpoint while loading) or "compressed-tensors" (check that it is).
    """
    if quantize not in (None, "fp8", compressed_tensors.NAME):
        raise CheckpointError(f"quantize is {quantize!r}, which is not supported. Use fp8, or leave it out.")
    headers, dialect = contents or read_contents(checkpoint)
    if quantize == compressed_tensors.NAME != dialect.name:
        raise CheckpointError(
            f"quantize is compressed-tensors, but {checkpoint.name} is {dialect.name}. Leave the option out."
        )
    unused = _unused(headers.tensors, layout)
    used = {name: tensor for name, tensor in headers.tensors.items() if name not in unused}
    respelled, aliases = respell(used, layout, dialect)
    dialect = replace(dialect, aliases=aliases)
    inventory = Inventory(checkpoint.files, respelled)
    inventory.skipped |= unused
    problems = Problems()
    tensors, ties = _plan_tensors(layout, inventory, problems)
    unchecked_ties = tuple(tie for tie in ties if not tie.is_on_disk(checkpoint.files))
    for tie in ties:
        with problems.gather():
            tie.require_equal(checkpoint.files)
    modules: dict[str, LinearPlan] = {}
    for slot in (slot for group in layout.linears.values() for slot in group):
        with problems.gather():
            modules[slot.module] = plan_linear(slot, dialect, inventory)
    kv_scales: dict[str, KvPlan] = {}
    for module, heads in layout.attentions.items():
        with problems.gather():
            if scales := plan_kv(module, heads, inventory, dialect.implied_kv_scale):
                kv_scales[module] = scales
    _account_for_the_rest(checkpoint, inventory, problems)
    problems.raise_any()

    warnings = [*_cross_check(dialect, modules), *_drop_zero_kv_scales(kv_scales, inventory)]
    if dialect.declares_kv_scales and (bare := [name for name in layout.attentions if name not in kv_scales]):
        warnings.append(f"The config declares KV scales, but there are none to use for {some_of(bare)}.")
    if quantize == "fp8" and not any(module.scheme for module in modules.values()):
        modules = {name: _quantized(module) for name, module in modules.items()}
    linears = {name: fuse(modules[slot.module] for slot in group) for name, group in layout.linears.items()}
    other_parts = tuple(headers.tensors[name] for name in unused)
    printed = tuple(map(printable, warnings))
    return LoadPlan(
        checkpoint,
        dialect.name,
        linears,
        tensors,
        kv_scales,
        inventory.skipped,
        printed,
        other_parts,
        weight_files=headers.files(),
        unchecked_ties=unchecked_ties,
        declares_fp8_cache=dialect.dynamic_kv_scales,
        float32=layout.float32,
    )


def some_of(names: Sequence[str]) -> str:
    return ", ".join(names) if len(names) <= 3 else f"{names[0]}, {names[1]} and {len(names) - 2} more"


def _unused(names: Collection[str], layout: ModelLayout) -> dict[str, str]:
    """Set aside before anything is read, their scales included. What the layout asks for is never among them."""
    modules = {slot.module for group in layout.linears.values() for slot in group}
    rules = [(re.compile(rule), reason) for rule, reason in layout.unused.items()]
    matches = ((name, reason) for rule, reason in rules for name in names if rule.search(name))
    return {name: reason for name, reason in matches if name not in layout.tensors and _owner(name) not in modules}


def _owner(name: str) -> str:
    return name.rpartition(".")[0]


def _quantized(module: LinearPlan) -> LinearPlan:
    return replace(module, scheme=Scheme("row", "row")) if module.worth_quantizing else module


def _plan_tensors(
    layout: ModelLayout, inventory: Inventory, problems: Problems
) -> tuple[dict[str, StoredTensor], list[Tie]]:
    found = {name: inventory.take(name) for name in layout.tensors}
    ties = []
    for name, original in layout.tied.items():
        if copy := inventory.take(name):
            if (stored := found[original]) is None:
                found[original] = copy  # Exporters keep one name of a tied pair, and not all keep the same.
            else:
                inventory.skip(copy, f"tied to {original}")
                ties.append(Tie(copy, stored))
    tensors = {}
    for name, shape in layout.tensors.items():
        with problems.gather():
            tensors[name] = require_floats(name, found[name], shape)
    return tensors, ties


def _account_for_the_rest(checkpoint: Checkpoint, inventory: Inventory, problems: Problems) -> None:
    rules = {
        r"rotary_emb\.(inv_freq|cos_cached|sin_cached)$": "RoPE is computed from config.json",
        r"\.(weight_absmax|history\.(past|seen|expected|_extra_state))$": "only training reads recorded maxima",
    }
    config = Settings(checkpoint.config, "config.json: ")
    extra = config.count("num_nextn_predict_layers", 0, least=0, most=64)
    if extra and config.has("num_hidden_layers"):  # Without a count, no layer can be numbered past it.
        first = config.count("num_hidden_layers")
        numbers = "|".join(str(first + index) for index in range(extra))
        rules[rf"^model\.layers\.({numbers})\."] = "extra prediction layers serve speculative decoding only"
    for tensor in list(inventory.left.values()):
        if reason := next((reason for rule, reason in rules.items() if re.search(rule, tensor.name)), None):
            inventory.skip(tensor, reason)
        elif tensor.name.endswith("zero_point") and inventory.is_zero(tensor):
            inventory.skip(tensor, "a zero point of 0 changes nothing")
        else:
            problems.add(
                f"{tensor.name} is stored in {tensor.file}, but no layer takes it. Check that config.json and the "
                "weights are of the same model; if the tensor is a leftover, remove it."
            )


def _cross_check(dialect: Dialect, modules: dict[str, LinearPlan]) -> Iterator[str]:
    if listed := [name for name, module in modules.items() if module.scheme and dialect.ignores(name)]:
        yield f"Stored in FP8 and loaded so, though the config lists them as left out: {some_of(listed)}."
    plain = [name for name, module in modules.items() if not module.scheme and module.worth_quantizing]
    if unlisted := [name for name in plain if dialect.scheme_of(name) and not dialect.ignores(name)]:
        yield f"Stored unquantized and loaded so, though the config does not leave them out: {some_of(unlisted)}."


def _drop_zero_kv_scales(kv_scales: dict[str, KvPlan], inventory: Inventory) -> Iterator[str]:
    zeros = [module for module, scales in kv_scales.items() if not (scales.key.all() and scales.value.all())]
    for module in zeros:
        inventory.skipped |= dict.fromkeys(kv_scales.pop(module).names, "a KV scale of 0 cannot be divided by")
    if zeros:
        yield f"The stored KV scales of {some_of(zeros)} hold a 0, and are not used. Calibrate the model again."
