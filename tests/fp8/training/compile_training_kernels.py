"""Compiles, with no GPU, the training kernels that one GPU would use. Prints each as a line of JSON."""

import sys

import torch
from torch import nn

from compile_kernels import compile_instead_of_launching
from fp8 import training
from fp8.training import kernels, ops


def linear_layers(recipe, master_weights):
    model = training.convert(nn.Sequential(nn.Linear(64, 32, bias=not master_weights, dtype=torch.bfloat16)), recipe)
    optimizer = training.AdamW(model, max_grad_norm=1.0, master_weights=master_weights)
    model(torch.zeros(5, 64, dtype=torch.bfloat16, requires_grad=True)).sum().backward()
    optimizer.step()


def attention(size, causal):
    q, k, v = (torch.zeros(1, heads, 5, size, dtype=torch.bfloat16, requires_grad=True) for heads in (2, 1, 1))
    training.attention(q, k, v, causal=causal).sum().backward()


if __name__ == "__main__":
    arch, *sizes = sys.argv[1:]
    compile_instead_of_launching(arch)
    ops.ops_for = lambda device: kernels
    # The products are the library's, and there is none here.
    kernels.matmul = lambda a, b, dtype, bias=None: torch.zeros(len(a.data), len(b.data), dtype=dtype)
    linear_layers("rowwise", master_weights=False)
    if arch.startswith("sm_"):
        linear_layers("delayed", master_weights=True)
    for size in sizes:
        attention(int(size), causal=True)
