"""Forward plus backward of one Llama-3.1-8B layer's four linear layers, casts included, and AdamW's step on them."""

import argparse
import importlib.util
from collections.abc import Callable, Iterable
from functools import partial

import torch
from gpu_timing import print_header, print_row, require_gpu
from torch import nn
from training_timing import milliseconds, print_profile

from fp8 import training

SHAPES = ((4096, 6144), (4096, 4096), (4096, 28672), (14336, 4096))  # q/k/v, o, gate/up and down: inputs, outputs.
RECIPES = ("rowwise", "tensorwise", "delayed")
TORCHAO_RECIPES = ("torchao-rowwise", "torchao-tensorwise")


def layers_of(name: str, device: torch.device) -> nn.ModuleList:
    layers = nn.ModuleList(nn.Linear(*shape, bias=False, device=device, dtype=torch.bfloat16) for shape in SHAPES)
    if name in RECIPES:
        training.convert(layers, name)
    elif name in TORCHAO_RECIPES:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        convert_to_float8_training(layers, config=Float8LinearConfig.from_recipe_name(name.removeprefix("torchao-")))
        torch.compiler.reset()
        for layer in layers:
            layer.compile(dynamic=False)
    return layers


def one_pass(layers: nn.ModuleList, tokens: int, device: torch.device) -> Callable[[], None]:
    inputs, grads = (
        [torch.randn(tokens, size, device=device, dtype=torch.bfloat16) for size in sizes]
        for sizes in zip(*SHAPES, strict=True)
    )

    def work() -> None:
        outputs = [layer(x.requires_grad_()) for layer, x in zip(layers, inputs, strict=True)]
        torch.autograd.grad(outputs, [*inputs, *layers.parameters()], grads)

    return work


def compare_layers(names: Iterable[str], tokens: int, device: torch.device, profile: bool) -> None:
    print_header([f"{tokens} tokens", "ms", "times bf16's speed"])
    baseline = milliseconds(one_pass(layers_of("bf16", device), tokens, device))
    print_row(["bf16", f"{baseline:.2f}", "1.00"])
    for name in names:
        if name in TORCHAO_RECIPES and not importlib.util.find_spec("torchao"):
            print_row([name, "torchao is not installed", ""])
            continue
        work = one_pass(layers_of(name, device), tokens, device)
        took = milliseconds(work)
        print_row([name, f"{took:.2f}", f"{baseline / took:.2f}"])
        if profile:
            print_profile(work)


def compare_optimizers(device: torch.device) -> None:
    print_header(["AdamW", "ms"])
    for title, name, dtype, make in (
        ("torch's fused, float32", "bf16", torch.float32, lambda m: torch.optim.AdamW(m.parameters(), fused=True)),
        ("FP8", "rowwise", torch.bfloat16, training.AdamW),
        ("FP8 with master weights", "rowwise", torch.bfloat16, partial(training.AdamW, master_weights=True)),
    ):
        layers = layers_of(name, device).to(dtype)
        optimizer = make(layers)
        for weight in layers.parameters():
            weight.grad = torch.randn(weight.shape, device=device, dtype=dtype)
        print_row([title, f"{milliseconds(optimizer.step):.2f}"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--only", nargs="+", choices=RECIPES + TORCHAO_RECIPES, default=RECIPES + TORCHAO_RECIPES)
    parser.add_argument("--profile", action="store_true", help="also list each one's longest kernels")
    options, device = parser.parse_args(), require_gpu()
    compare_layers(options.only, options.tokens, device, options.profile)
    print()
    compare_optimizers(device)


if __name__ == "__main__":
    main()
