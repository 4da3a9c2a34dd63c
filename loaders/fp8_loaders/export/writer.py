"""Writes a compressed-tensors checkpoint, holding one shard at a time. It knows no model and no source."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from fp8 import ScaledTensor
from fp8_loaders.dialects.description import Scheme
from fp8_loaders.export.config import as_exponent_bytes, is_mxfp8, quantization_config, require_expressible
from fp8_loaders.export.staging import ExportError
from fp8_loaders.files.checkpoint import Checkpoint
from fp8_loaders.files.headers import INDEX
from fp8_loaders.plan.linears import OUTPUT_LAYER
from fp8_loaders.weights import KvScales, LinearWeights

SHARD_BYTES = 10**9
# They describe the source's quantization, or name its code, which is not copied.
_DROPPED_KEYS = ("quantization_config", "compression_config", "auto_map")


class CheckpointWriter:
    """Add every tensor, from any device, and then call `finish`. `staged_folder` makes the result atomic.

    Names are those of transformers' checkpoints. Of tied tensors, add only one.
    """

    def __init__(self, folder: Path, shard_bytes: int = SHARD_BYTES) -> None:
        self.folder = folder
        self.total_bytes = 0
        self._shard_bytes = shard_bytes
        self._held: dict[str, Tensor] = {}
        self._held_bytes = 0
        self._shard_of: dict[str, int] = {}
        self._shards = 0
        self._schemes: dict[str, Scheme] = {}
        self._unquantized = {OUTPUT_LAYER}  # A tied output layer is a linear module with no tensor of its own.
        self._kv_strategy: str | None = None

    def add_tensor(self, name: str, tensor: Tensor) -> None:
        """A tensor that is not FP8. It must stay unchanged until `finish`."""
        if tensor.is_floating_point() and tensor.itemsize == 1:
            raise ExportError(f"{name} is FP8, and means nothing without its scales. Pass both to add_linear.")
        if name.endswith(".weight") and tensor.ndim == 2:
            self._unquantized.add(name.removesuffix(".weight"))
        self._add({name: tensor})

    def add_linear(self, module: str, linear: LinearWeights) -> None:
        """One module, not a fused group. FP8 codes and scales are written as they are."""
        weight = linear.weight
        if isinstance(weight, ScaledTensor):
            self._add_fp8(module, weight, linear)
        else:
            self.add_tensor(f"{module}.weight", weight)
        if linear.bias is not None:
            self.add_tensor(f"{module}.bias", linear.bias)

    def add_kv_scales(self, attention: str, scales: KvScales) -> None:
        """One number each, or one for each KV head. Give them to all attention modules alike, or to none."""
        strategy, shape = ("tensor", (1,)) if scales.key.numel() == 1 else ("attn_head", (-1, 1, 1))
        if self._kv_strategy not in (None, strategy) or scales.key.numel() != scales.value.numel():
            raise ExportError(f"{attention} mixes KV scales per tensor and per head. Repeat the former for each head.")
        self._kv_strategy = strategy
        pair = {f"{attention}.k_scale": scales.key, f"{attention}.v_scale": scales.value}
        self._add({name: scale.float().reshape(shape).clone() for name, scale in pair.items()})

    def copy_companions(self, source: Checkpoint) -> None:
        """Copy the tokenizer, chat templates, generation config and licence."""
        for name in source.companion_files():
            (self.folder / name).parent.mkdir(exist_ok=True)
            try:
                content = (source.folder / name).read_bytes()
            except OSError as error:
                raise ExportError(f"{source.folder / name} cannot be read: {error.strerror}. Restore it.") from None
            (self.folder / name).write_bytes(content)

    def finish(self, config: Mapping[str, Any]) -> None:
        """Write the last shard, the index, and `config` with the quantization that the added layers have."""
        if not self._schemes:
            raise ExportError("No layer is FP8. Add at least one with add_linear.")
        self._write_shard()
        names = [f"model-{shard + 1:05}-of-{self._shards:05}.safetensors" for shard in range(self._shards)]
        weight_map = {tensor: names[shard] for tensor, shard in sorted(self._shard_of.items())}
        self._write_json(INDEX, {"metadata": {"total_size": self.total_bytes}, "weight_map": weight_map})
        for shard, name in enumerate(names):
            # safetensors makes files that only their owner may read, and a server often runs as another user.
            shutil.copymode(self.folder / INDEX, self._unnamed_shard(shard))
            self._unnamed_shard(shard).rename(self.folder / name)
        quantization = quantization_config(self._schemes, self._unquantized - self._schemes.keys(), self._kv_strategy)
        kept = {key: value for key, value in config.items() if key not in _DROPPED_KEYS}
        self._write_json("config.json", kept | {"quantization_config": quantization})  # Last: it makes this a model.

    def _add_fp8(self, module: str, weight: ScaledTensor, linear: LinearWeights) -> None:
        static = linear.input_scale is not None
        activations = "tensor" if static else linear.activations
        bounds = (linear.scale_upper_bound, linear.power_of_two, linear.activation_dtype)
        scheme = Scheme(weight.granularity, activations, static, *bounds)
        require_expressible(module, scheme, weight.data.dtype)
        scale = weight.scale.reshape(1) if weight.granularity == "tensor" else weight.scale
        if is_mxfp8(scheme):
            scale = as_exponent_bytes(module, scale)
        # Scales are copied because they are often shared or views, which safetensors refuses.
        tensors = {f"{module}.weight": weight.data, f"{module}.weight_scale": scale.clone()}
        if linear.input_scale is not None:
            tensors[f"{module}.input_scale"] = linear.input_scale.to(torch.float32, copy=True).reshape(1)
        self._add(tensors)
        self._schemes[module] = Scheme(weight.granularity, activations, static, power_of_two=is_mxfp8(scheme))

    def _add(self, tensors: dict[str, Tensor]) -> None:
        """These stay in one shard: some loaders look for a weight's scales in its own file alone."""
        for name in tensors:
            if name in self._shard_of:
                raise ExportError(f"{name} was added twice. Add each tensor once.")
        size = sum(tensor.nbytes for tensor in tensors.values())
        if self._held_bytes + size > self._shard_bytes:
            self._write_shard()
        self._held |= {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
        self._shard_of |= dict.fromkeys(tensors, self._shards)
        self._held_bytes += size
        self.total_bytes += size
        if self._held_bytes >= self._shard_bytes:
            self._write_shard()

    def _write_shard(self) -> None:
        if not self._held:
            return
        try:
            save_file(self._held, self._unnamed_shard(self._shards), {"format": "pt"})
        except SafetensorError as error:
            raise OSError(str(error)) from error  # It reports a full disk in its own type.
        self._held, self._held_bytes, self._shards = {}, 0, self._shards + 1

    def _unnamed_shard(self, shard: int) -> Path:
        """A shard's name holds their count, which is known only at the end."""
        return self.folder / f"shard-{shard}"

    def _write_json(self, name: str, content: Mapping[str, Any]) -> None:
        (self.folder / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
