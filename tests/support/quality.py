"""Running `quantize` and `evaluate` in this process, and watching transformers do the same work."""

import json
from pydoc_data.topics import topics
from unittest.mock import patch

import torch
import typer
from safetensors.torch import load_file
from typer.testing import CliRunner

from checkpoints import CHECKPOINTS
from fp8_server.cli.evaluate import evaluate
from fp8_server.cli.quantize import quantize

BASE = CHECKPOINTS / "base-bf16"
# The base model has one token for each byte.
PROSE = " ".join(topics["exceptions"].split()).encode("ascii", "ignore").decode()


def command(*arguments):
    """A user's mistake comes out as the ValueError that `main` would print."""
    app = typer.Typer()
    app.command()(quantize)
    app.command()(evaluate)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def quantized(source, out, *flags):
    result = command("quantize", source, out, *flags)
    assert result.exit_code == 0, result.output
    return out


def text_file(folder, text=PROSE[:128]):
    (folder / "text.txt").write_text(text)
    return folder / "text.txt"


def stored(folder):
    return {name: tensor for file in folder.glob("model*.safetensors") for name, tensor in load_file(file).items()}


def quantization_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@torch.no_grad()
def activations(folder, ids):
    """What transformers feeds each linear layer and its cache in float32, under the name of the scale for it."""
    from transformers import AutoModelForCausalLM, DynamicCache

    model, seen = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), {}
    for name, module in model.named_modules():
        if name.endswith("_proj"):
            module.register_forward_pre_hook(lambda _, x, name=name: seen.update({f"{name}.input_scale": x[0][0]}))

    def record(cache, keys, values, index, *_, **__):
        attention = f"model.layers.{index}.self_attn"
        seen.update({f"{attention}.k_scale": keys[0], f"{attention}.v_scale": values[0]})
        return keys, values

    # Caught on the way in, since a cache with a sliding window forgets early tokens.
    with patch.object(DynamicCache, "update", record):
        model(torch.tensor([ids]), use_cache=True)
    return seen
