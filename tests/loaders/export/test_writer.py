"""The checkpoint writer by itself, as a training script would use it."""

import pytest
import torch

from checkpoints import relative_error
from exports import FNUZ, random_model
from fp8 import fp8_quantize
from fp8_loaders import from_pretrained
from fp8_loaders.export.staging import ExportError, staged_folder
from fp8_loaders.export.writer import CheckpointWriter
from fp8_loaders.weights import KvScales, LinearWeights
from numerics import randn
from quality import quantization_of


def test_a_model_in_memory_is_exported_and_loads_again(tmp_path):
    model, ids = random_model("qwen2", num_key_value_heads=2), torch.arange(40)[None]
    with staged_folder(tmp_path / "out") as folder:
        writer = CheckpointWriter(folder, shard_bytes=20_000)
        for name, tensor in model.state_dict().items():
            if name.endswith("_proj.weight") and "layers.1.mlp" not in name:
                weight = fp8_quantize(tensor, granularity="row")
                tensor.copy_(weight.dequantize())
                writer.add_linear(name.removesuffix(".weight"), LinearWeights(weight))
            else:
                writer.add_tensor(name, tensor)
        writer.finish(model.config.to_dict())

    loaded = from_pretrained(tmp_path / "out", device="cpu", dtype="float32")

    assert relative_error(loaded(ids).logits, model(ids).logits) < 1e-5  # The same weights, in float32.
    assert "model.layers.1.mlp.up_proj" in quantization_of(tmp_path / "out")["ignore"]


def test_what_would_not_load_as_meant_is_refused(tmp_path):
    writer, weight = CheckpointWriter(tmp_path), fp8_quantize(randn(4, 8))
    writer.add_tensor("norm.weight", torch.ones(4))
    writer.add_kv_scales("first", KvScales(torch.ones(1), torch.ones(1)))

    for cause, attempt in {
        "twice": lambda: writer.add_tensor("norm.weight", torch.ones(4)),
        "without its scales": lambda: writer.add_tensor("a.weight", weight.data),
        "e4m3fnuz": lambda: writer.add_linear("a", LinearWeights(fp8_quantize(randn(4, 8), dtype=FNUZ))),
        "upper bound": lambda: writer.add_linear("a", LinearWeights(weight, None, "row", scale_upper_bound=9.0)),
        "several tokens": lambda: writer.add_linear("a", LinearWeights(weight, None, (2, 4))),
        "per head": lambda: writer.add_kv_scales("second", KvScales(torch.ones(2), torch.ones(2))),
        "No layer is FP8": lambda: writer.finish({}),
    }.items():
        with pytest.raises(ExportError, match=cause):
            attempt()
