"""Causal attention with Llama-3.1-8B's heads, forward and backward, casts included, beside torch's bf16 kernels."""

import argparse
from collections.abc import Callable
from functools import partial

import torch
from gpu_timing import print_header, print_row, require_gpu
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from training_timing import milliseconds, print_profile

from fp8 import training

HEADS, KEY_HEADS, SIZE = 32, 8, 128
BACKWARD_WORK = 2.5  # Five products against two. Those that a kernel repeats do not count.


def torch_attention(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(backend):
        return scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def passes(
    attend: Callable[..., Tensor], batch: int, tokens: int, device: torch.device
) -> tuple[Callable[[], object], Callable[[], object]]:
    *inputs, grad = (
        torch.randn(batch, tokens, heads, SIZE, device=device, dtype=torch.bfloat16).transpose(1, 2).requires_grad_()
        for heads in (HEADS, KEY_HEADS, KEY_HEADS, HEADS)
    )
    return partial(attend, *inputs), partial(torch.autograd.grad, attend(*inputs), inputs, grad, retain_graph=True)


def compare(batch: int, tokens: int, device: torch.device, profile: bool) -> None:
    work = 2 * batch * HEADS * tokens**2 * SIZE / 1e9
    print_header([f"{batch} x {tokens} tokens", "forward TFLOP/s", "backward TFLOP/s"])
    for name, attend in (
        ("flash, bf16", partial(torch_attention, SDPBackend.FLASH_ATTENTION)),
        ("cuDNN, bf16", partial(torch_attention, SDPBackend.CUDNN_ATTENTION)),
        ("FP8", partial(training.attention, causal=True)),
    ):
        forward, backward = passes(attend, batch, tokens, device)
        print_row([name, work / milliseconds(forward), BACKWARD_WORK * work / milliseconds(backward)])
    if profile:
        print_profile(lambda: (forward(), backward()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--profile", action="store_true", help="also list the longest kernels of the FP8 passes")
    options = parser.parse_args()
    compare(options.batch, options.tokens, require_gpu(), options.profile)


if __name__ == "__main__":
    main()
