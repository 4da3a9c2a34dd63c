"""Describes the public interface. As a script, records what tests/release expects: see the README there."""

import hashlib
import importlib
import inspect
import json
import logging
import shutil
import subprocess
import sys
import tempfile
import tomllib
from enum import EnumType
from pathlib import Path
from typing import Literal, get_args, get_origin
from unittest.mock import patch

import torch
import typer
from safetensors.torch import load_file, save_file
from torch import nn

ROOT = Path(__file__).parents[2]
RECORDS = ROOT / "tests/release/records"
MODULES = ("fp8", "fp8.training", "fp8_loaders", "fp8_server", "fp8_server.replicas")
SCHEMES = ("dynamic", "static", "block")
UNCALIBRATED_SCHEMES = ("dynamic", "block")
# The recipe, and whether there are master weights.
RUNS = {"rowwise": False, "tensorwise": True, "delayed": False}
TOKEN_IDS = list(b"The if statement")


def signature_of(function):
    """Each parameter as `name`, `name=default`, `*name` or `**name`, with a `*` before the keyword-only ones."""
    signature = inspect.signature(function)
    parameters = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    described = [str(each) for each in parameters]
    for index, each in enumerate(parameters):
        if each.kind == each.KEYWORD_ONLY:
            return [*described[:index], "*", *described[index:]]
    return described


def commands_of(script):
    """The commands that a script of pyproject.toml would run, by their names on the command line."""
    module, function = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"][script].split(":")
    entry_point = getattr(importlib.import_module(module), function)
    with (
        patch.object(typer.Typer, "__call__", autospec=True) as call,
        patch("logging.root", logging.RootLogger("INFO")),  # An entry point sets up logging.
    ):
        entry_point()
    top = typer.main.get_command(call.call_args.args[0])
    return {script: top} | {f"{script} {name}": each for name, each in getattr(top, "commands", {}).items()}


def flags_of(command):
    """What each spelling of each flag takes, hidden ones included. Positional arguments go by their number."""
    flags = {}
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for each in command.params:
        bounds = getattr(each, "type", each)  # Older typers keep them where click does.
        described = {
            "variables": [each.envvar] if isinstance(each.envvar, str) else list(each.envvar or ()),
            "choices": _choices(each),
            "default": each.default,
            "switch": getattr(each, "is_flag", False),
            "repeats": each.multiple or each.nargs == -1,
            "required": each.required,
            "min": getattr(bounds, "min", None),
            "max": getattr(bounds, "max", None),
        }
        names = [f"argument {arguments.index(each) + 1}"] if each in arguments else each.opts + each.secondary_opts
        flags |= dict.fromkeys(names, described)
    return flags


def _choices(parameter):
    if hasattr(parameter, "type"):
        return list(map(str, getattr(parameter.type, "choices", ())))
    annotation = parameter.type_descriptor.annotation
    if isinstance(annotation, EnumType):
        return [member.value for member in annotation]
    return list(get_args(annotation)) if get_origin(annotation) is Literal else []


def training_run(recipe, seed=0):
    from fp8 import training

    torch.manual_seed(seed)
    model = training.convert(nn.Sequential(nn.Linear(16, 32)), recipe)
    return model, training.AdamW(model, master_weights=RUNS[recipe])


def train_one_step(model, optimizer, batch):
    output = model(batch["input"])
    output.backward(batch["gradient"])
    optimizer.step()
    optimizer.zero_grad()
    return output.detach()


def digest_of(folder):
    """Of a checkpoint's tensors, whatever their order in its files."""
    tensors = {name: each for file in folder.glob("*.safetensors") for name, each in load_file(file).items()}
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


def _record_interface():
    signatures = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            public = getattr(module, name)
            signatures[f"{module.__name__}:{name}"] = signature_of(public)
            for member, value in vars(public).items() if inspect.isclass(public) else ():
                if not member.startswith("_") or member in ("__enter__", "__exit__", "__iter__"):
                    signatures[f"{module.__name__}:{name}.{member}"] = signature_of(value) if callable(value) else None
    _write_lines("signatures.json", signatures)
    flags = {
        f"{name}: {flag}": {key: value for key, value in described.items() if value is not None and value != []}
        for script in ("fp8-server", "text-generation-launcher")
        for name, command in commands_of(script).items()
        for flag, described in flags_of(command).items()
    }
    _write_lines("flags.json", flags)


def _write_lines(name, entries):
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    (RECORDS / name).write_text(f"{{\n{lines}\n}}\n")


def _record_training(recipe):
    from fp8 import training

    model, _ = training_run(recipe)
    settings = {"betas": (0.8, 0.9), "weight_decay": 0.1, "max_grad_norm": 5.0, "seed": 7}
    optimizer = training.AdamW(model, lr=0.01, master_weights=RUNS[recipe], **settings)
    batches = [{"input": torch.randn(8, 16) / step, "gradient": torch.randn(8, 32)} for step in range(1, 5)]
    for batch in batches[:-1]:
        train_one_step(model, optimizer, batch)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, RECORDS / f"{recipe}.pt")
    output = train_one_step(model, optimizer, batches[-1])
    after = {"batch": batches[-1], "output": output, "model": model.state_dict(), "optimizer": optimizer.state_dict()}
    torch.save(after, RECORDS / f"{recipe}-next-step.pt")


def _record_checkpoints(source):
    from transformers import LlamaConfig, LlamaForCausalLM

    from fp8_server import LLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 260, "hidden_size": 32, "intermediate_size": 160, "max_position_embeddings": 64}
    heads = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = LlamaConfig(**sizes, **heads, initializer_range=0.2, bos_token_id=None, eos_token_id=258)
    LlamaForCausalLM(config).bfloat16().save_pretrained(source)
    shutil.copy(ROOT / "tests/checkpoints/base-bf16/tokenizer.json", source)
    logits = {}
    for scheme in SCHEMES:
        command = [sys.executable, "-m", "fp8_server", "quantize", source, RECORDS / scheme, "--scheme", scheme]
        if scheme == "static":
            command += ["--kv-scales", "--calibration", ROOT / "LICENSE", "--max-tokens", "256"]
        subprocess.run(command, check=True, cwd=source)
        with LLM(RECORDS / scheme, device="cpu", dtype="float32") as llm:
            logits[scheme] = llm.logits(TOKEN_IDS)
    save_file(logits, RECORDS / "logits.safetensors")


def _record_digests(folder):
    for scheme in UNCALIBRATED_SCHEMES:
        command = [sys.executable, "-m", "fp8_server", "quantize", ROOT / "tests/checkpoints/base-bf16", scheme]
        subprocess.run([*command, "--scheme", scheme, "--device", "cpu"], check=True, cwd=folder)
    _write_lines("digests.json", {scheme: digest_of(Path(folder, scheme)) for scheme in UNCALIBRATED_SCHEMES})


if __name__ == "__main__":
    RECORDS.mkdir()
    _record_interface()
    for recipe in RUNS:
        _record_training(recipe)
    with tempfile.TemporaryDirectory() as folder:
        _record_checkpoints(folder)
        _record_digests(folder)
