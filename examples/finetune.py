"""Tune a small language model on a text file in FP8, and export a checkpoint that `fp8-server serve` takes.

python examples/finetune.py book.txt --out tuned --fp8-attention --fp8-optimizer
"""

import argparse
import json
import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from fp8 import training
from fp8_loaders.export.staging import staged_folder
from fp8_loaders.export.writer import CheckpointWriter
from fp8_loaders.files.checkpoint import Checkpoint, open_checkpoint
from fp8_loaders.weights import LinearWeights
from fp8_server.model.families import read_config
from fp8_server.quality.documents import read_text

MAX_GRAD_NORM = 1.0


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def device(text: str) -> torch.device:
    try:
        return torch.empty(0, device=text).device
    except (AssertionError, RuntimeError):
        raise argparse.ArgumentTypeError(f"this machine has no device {text!r}. Use cpu, or cuda with a GPU") from None


def parse_options(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("text", type=Path, help="a text file, whose end is held out")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub id or a folder, not yet quantized")
    add("--out", type=Path, help="a new folder for the FP8 checkpoint")
    add("--recipe", default="rowwise", choices=("rowwise", "tensorwise", "delayed", "none"), help="none is no FP8")
    add("--fp8-attention", action="store_true")
    add("--fp8-optimizer", action="store_true", help="hold the weights in FP8")
    add("--master-weights", action="store_true", help="let --fp8-optimizer keep a float32 copy of them")
    add("--steps", type=positive, default=200)
    add("--batch", type=positive, default=8, help="sequences in a step")
    add("--tokens", type=positive, default=512, help="in a sequence")
    add("--held-out", type=positive, default=32, help="sequences")
    add("--evaluate-every", type=positive, default=20, help="steps")
    add("--lr", type=float, default=1e-4)
    add("--seed", type=int, default=0)
    add("--device", type=device, default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(arguments)
    if options.recipe == "none" and (options.out or options.fp8_optimizer):
        parser.error("--out and --fp8-optimizer need FP8 layers. Choose another --recipe.")
    if options.master_weights and not options.fp8_optimizer:
        parser.error("--master-weights is an option of --fp8-optimizer. Add that.")
    return options


def read_sequences(source: Checkpoint, options: argparse.Namespace) -> tuple[Tensor, Tensor]:
    """Those to train on and those held out, each [sequences, tokens + 1]."""
    tokenizer = AutoTokenizer.from_pretrained(source.folder)
    ids = torch.tensor(tokenizer(read_text(options.text), verbose=False).input_ids)
    width, least = options.tokens + 1, options.held_out + options.batch
    if len(ids) < least * width:
        raise ValueError(
            f"{options.text} has {len(ids)} tokens, and {least * width} are needed. "
            "Use a longer text, or lower --tokens, --batch or --held-out."
        )
    sequences = ids[: len(ids) // width * width].view(-1, width).to(options.device)
    return sequences[: -options.held_out], sequences[-options.held_out :]


def prepare(options: argparse.Namespace) -> tuple[nn.Module, torch.optim.Optimizer]:
    attention = training.register_attention() if options.fp8_attention else "sdpa"
    model, report = AutoModelForCausalLM.from_pretrained(
        options.model,
        dtype=torch.float32,
        attn_implementation=attention,
        use_safetensors=True,
        output_loading_info=True,
    )
    if report["missing_keys"]:
        raise ValueError(f"{options.model} lacks {min(report['missing_keys'])}. Name a complete checkpoint.")
    model.to(options.device)
    if options.recipe != "none":
        training.convert(model, options.recipe)
    if not options.fp8_optimizer:
        return model, torch.optim.AdamW(model.parameters(), options.lr, weight_decay=0)
    settings = {"max_grad_norm": MAX_GRAD_NORM, "master_weights": options.master_weights, "seed": options.seed}
    return model, training.AdamW(model, options.lr, weight_decay=0, **settings)


def loss_of(model: nn.Module, sequences: Tensor) -> Tensor:
    # Most CPUs are slower in bfloat16 than in float32.
    with torch.autocast("cuda", torch.bfloat16) if sequences.is_cuda else nullcontext():
        logits = model(sequences[:, :-1], use_cache=False).logits
    return nn.functional.cross_entropy(logits.flatten(0, 1).float(), sequences[:, 1:].flatten())


@torch.no_grad()
def held_out_loss(model: nn.Module, sequences: Tensor, batch: int) -> float:
    model.eval()
    return sum(loss_of(model, part).item() * len(part) for part in sequences.split(batch)) / len(sequences)


def train(
    model: nn.Module, optimizer: torch.optim.Optimizer, sequences: Tensor, held_out: Tensor, options: argparse.Namespace
) -> Iterator[tuple[int, float]]:
    """Yields steps and their held-out losses."""
    order = torch.Generator().manual_seed(options.seed)
    warm_up = max(options.steps // 10, 1)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda done: min((done + 1) / warm_up, 1 - done / options.steps)
    )
    yield 0, held_out_loss(model, held_out, options.batch)
    for step in range(1, options.steps + 1):
        chosen = torch.randperm(len(sequences), generator=order)[: options.batch]
        loss_of(model.train(), sequences[chosen]).backward()
        if not options.fp8_optimizer:
            nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % options.evaluate_every == 0 or step == options.steps:
            yield step, held_out_loss(model, held_out, options.batch)


def export(model: nn.Module, source: Checkpoint, folder: Path) -> None:
    """Writes the very codes that were trained. The server scales their inputs token by token."""
    writer, weights = CheckpointWriter(folder), training.served_weights(model)
    dtype = getattr(torch, source.config.get("dtype") or source.config.get("torch_dtype") or "bfloat16")
    writer.copy_companions(source)
    for name, parameter in model.named_parameters():
        if (module := name.removesuffix(".weight")) in weights:
            writer.add_linear(module, LinearWeights(weights[module], activations="row"))
        else:
            writer.add_tensor(name, parameter.detach().to(dtype))
    writer.finish(source.config)


def finetune(options: argparse.Namespace) -> None:
    source = open_checkpoint(options.model)
    if "quantization_config" in source.config:
        raise ValueError(f"{options.model} is quantized. Name the 16-bit model that it was made from.")
    if options.out:
        read_config(source.config)  # Refuses a model that could not be served.
    if options.tokens > (longest := source.config.get("max_position_embeddings", math.inf)):
        raise ValueError(f"{options.model} takes {longest} tokens at most. Lower --tokens.")
    if options.device.type == "cuda":
        torch.cuda.set_device(options.device)
    sequences, held_out = read_sequences(source, options)
    model, optimizer = prepare(options)
    # Entered first, so that a folder that cannot be written is refused before the training, and not after it.
    inputs = [source.folder, options.text]
    with staged_folder(options.out, overwrite=False, inputs=inputs) if options.out else nullcontext() as folder:
        for step, loss in train(model, optimizer, sequences, held_out, options):
            if not math.isfinite(loss):
                raise ValueError(f"The held-out loss is {loss} after {step} steps. Lower --lr.")
            print(json.dumps({"step": step, "held_out_loss": round(loss, 4)}), flush=True)
        if folder:
            export(model, source, folder)


if __name__ == "__main__":
    try:
        finetune(parse_options())
    except (OSError, ValueError) as error:
        raise SystemExit(f"Error: {error}") from None
