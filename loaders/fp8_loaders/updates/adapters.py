"""LoRA adapters as PEFT saves them. Every setting and every tensor is used, skipped by a rule, or refused."""

import math
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from fp8_loaders.errors import CheckpointError, Problems
from fp8_loaders.files.dtypes import FLOATS
from fp8_loaders.files.folder import Folder
from fp8_loaders.files.headers import ADAPTER_FILES, StoredTensor, read_header
from fp8_loaders.files.reader import read_tensor
from fp8_loaders.files.settings import Settings, read_json
from fp8_loaders.files.values import nan_error
from fp8_loaders.plan.layout import LinearSlot, ModelLayout
from fp8_loaders.plan.shards import Slice
from fp8_loaders.updates.names import Names

_CONFIG, _WEIGHTS = ADAPTER_FILES
_MATRIX = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?P<half>[AB])\.weight")
_MERGE = "Merge the adapter into a 16-bit checkpoint with PEFT, and serve that."
_READ = ("peft_type", "r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora", "bias", "init_lora_weights")
# They describe the adapter, matter only in training, or choose modules, which the stored tensors tell too.
_WITHOUT_EFFECT = re.compile(
    r"auto_mapping|base_model_name_or_path|revision|task_type|peft_version|inference_mode|runtime_config|lora_dropout"
    r"|(eva|loftq|corda|lora_ga|megatron)_config|megatron_core|qalora_group_size|ensure_weight_tying"
    r"|(target|exclude)_modules|layers_(to_transform|pattern)"
)
# The other initializations take something out of the base's weights, which the adapter then expects to be gone.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


class LowRank(NamedTuple):
    """Adds `gain * b @ a` to a module's weight."""

    a: Tensor
    b: Tensor
    gain: float


class AdapterTargets(NamedTuple):
    """What a model offers to adapters."""

    layout: ModelLayout
    modules: Collection[str]  # Those that can be adapted.
    slices: Mapping[str, Slice]  # This rank's part of each.
    dtype: torch.dtype
    most_rank: int | None = None


def read_adapter(
    id_or_folder: str, revision: str | None, cache_dir: str | None, targets: AdapterTargets
) -> dict[str, LowRank]:
    """By module, on the CPU."""
    files = _open(id_or_folder, revision, cache_dir)
    config = Settings(read_json(files.path / _CONFIG), f"{files.describe(_CONFIG)}: ")
    _check_settings(config)
    names = Names(targets.layout)
    pairs = _pair_up(read_header(files, _WEIGHTS).tensors, names, targets.modules)
    if not pairs:
        raise CheckpointError(f"{files.describe(_WEIGHTS)} adapts nothing that this model computes with.")
    updates = {}
    problems = Problems()
    for module, (stored_as, halves) in pairs.items():
        with problems.gather():
            rank = _for_module(config, "r", "rank_pattern", stored_as).count("r", 8)
            alpha = _for_module(config, "lora_alpha", "alpha_pattern", stored_as).number("lora_alpha", 8)
            if targets.most_rank and rank > targets.most_rank:
                raise CheckpointError(
                    f"{id_or_folder} has rank {rank}, but there is room for {targets.most_rank}. Raise --max-lora-rank."
                )
            a, b = _read_pair(files, stored_as, halves, names.slots[module], rank, targets.dtype)
            gain = alpha / (math.sqrt(rank) if config.flag("use_rslora") else rank)
            updates[module] = _sliced(LowRank(a, b, gain), targets.slices[module])
    problems.raise_any()
    files.require_unchanged()
    return updates


def _open(name: str, revision: str | None, cache_dir: str | None) -> Folder:
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    if os.path.lexists(path) or name.startswith(("/", ".", "~")):
        files = Folder(path.absolute())
    else:
        from fp8_loaders.files.hub import open_hub

        files, _ = open_hub(
            name, revision, cache_dir, lambda names: sorted(names & {*ADAPTER_FILES}), headers_only=True, config=_CONFIG
        )
    names = files.names()
    if _WEIGHTS not in names and "adapter_model.bin" in names:
        raise CheckpointError(
            f"{files.describe('adapter_model.bin')} is a pickle, which can run code when loaded. If you trust it, load "
            "it with PEFT and call save_pretrained."
        )
    if missing := [file for file in ADAPTER_FILES if file not in names]:
        raise CheckpointError(f"{name} has no {missing[0]}. Name what PEFT's save_pretrained wrote.")
    files.fetch(ADAPTER_FILES)
    return files


def _check_settings(config: Settings) -> None:
    if config.text("peft_type", "LORA").upper() != "LORA":
        raise config.refuse("peft_type", f"Only LORA is supported. {_MERGE}")
    unsupported = [key for key, value in config.values.items() if value and key not in _READ]
    unsupported = [key for key in unsupported if not _WITHOUT_EFFECT.fullmatch(key)]
    if config.get("bias", "none") != "none":
        unsupported.append("bias")
    if config.get("init_lora_weights", True) not in _PLAIN_STARTS:
        unsupported.append("init_lora_weights")
    if unsupported:
        raise CheckpointError(*(str(config.refuse(key, f"That is not supported. {_MERGE}")) for key in unsupported))


def _for_module(config: Settings, key: str, patterns_key: str, module: str) -> Settings:
    """Settings in which `key` has this module's value: that of the first pattern that matches the end of its name."""
    patterns = config.section(patterns_key)
    for pattern, value in patterns.values.items():
        try:
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return Settings({key: value}, f"{patterns.where}{pattern}: ")
        except (re.error, OverflowError, RecursionError):
            raise patterns.refuse(pattern, "Its name must be a regular expression.") from None
    return config


def _pair_up(
    tensors: Mapping[str, StoredTensor], names: Names, adaptable: Collection[str]
) -> dict[str, tuple[str, dict[str, StoredTensor]]]:
    """By the layout's module: the adapter's name for it, and its halves."""
    pairs: dict[str, tuple[str, dict[str, StoredTensor]]] = {}
    problems = Problems()
    for name, tensor in tensors.items():
        if (matrix := _MATRIX.fullmatch(name)) is None:
            problems.add(f"{name} is not the lora_A or lora_B of a linear layer, and nothing else is applied. {_MERGE}")
        elif (weight := names.find(f"{matrix['module']}.weight")) is None:
            continue
        elif (module := weight.removesuffix(".weight")) in adaptable:
            stored_as, halves = pairs.setdefault(module, (matrix["module"], {}))
            if stored_as != matrix["module"] or halves.setdefault(matrix["half"], tensor) is not tensor:
                problems.add(f"{module} is adapted twice, once by {name}. Save the adapter again.")
        elif module in names.slots or weight in names.tied or ".experts" in module:
            problems.add(
                f"{module} cannot be adapted: experts, routers, the output layer and products that attention absorbs "
                f"take no adapter. {_MERGE}"
            )
        else:
            problems.add(f"{name} adapts a layer that this model lacks. Check that it was trained on this model.")
    problems.raise_any()
    return pairs


def _read_pair(
    files: Folder, module: str, halves: dict[str, StoredTensor], slot: LinearSlot, rank: int, dtype: torch.dtype
) -> list[Tensor]:
    pair = []
    for half, shape in (("A", (rank, slot.in_features)), ("B", (slot.out_features, rank))):
        if (stored := halves.get(half)) is None:
            raise CheckpointError(f"{module}.lora_{half}.weight is missing. Save the adapter again.")
        if stored.dtype not in FLOATS or stored.shape != shape:
            raise CheckpointError(
                f"{stored.name} is {stored.dtype} {list(stored.shape)}, but the model and {_CONFIG} imply floats of "
                f"shape {list(shape)}. Check that the adapter was trained on this model."
            )
        pair.append(read_tensor(files, stored).to(dtype))
        if not pair[-1].isfinite().all():
            raise nan_error(stored.name)
    return pair


def _sliced(update: LowRank, kept: Slice) -> LowRank:
    """The update is linear, so ranks that each have some inputs can add it up with their parts of the product."""
    if kept.rows:
        return update._replace(b=torch.cat([update.b[rows.start : rows.stop] for rows in kept.rows]))
    if kept.columns:
        return update._replace(a=update.a[:, kept.columns.start : kept.columns.stop].clone())
    return update
