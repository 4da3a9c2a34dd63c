"""The last row of `fp8-server evaluate --dtype float32` for several checkpoints, with one run of their reference.

With --transformers, that library and compressed-tensors run the checkpoints in place of this server.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from fp8_loaders.files.checkpoint import open_checkpoint
from fp8_server import LLM
from fp8_server.model.planning import plan_model
from fp8_server.quality.divergence import Divergence
from fp8_server.quality.windows import TextSample, read_windows


def served_logits(folder: Path, windows: list[list[int]]) -> Iterator[Tensor]:
    longest = max(map(len, windows))
    limits = {"max_total_tokens": longest, "max_batch_total_tokens": longest, "max_batch_size": 1}
    with LLM(folder, device="cpu", dtype="float32", **limits) as llm:
        for ids in windows:
            yield llm.logits(ids)[:-1]


@torch.no_grad()
def transformers_logits(folder: Path, windows: list[list[int]]) -> Iterator[Tensor]:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for ids in windows:
        yield model(torch.tensor([ids])).logits[0, :-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reference", type=Path)
    parser.add_argument("checkpoints", type=Path, nargs="+")
    parser.add_argument("--texts", type=Path, nargs="+", required=True)
    parser.add_argument("--window", type=int, default=512)
    parser.add_argument("--max-tokens", type=int, default=4096)
    parser.add_argument("--transformers", action="store_true")
    arguments = parser.parse_args()
    logits_of = transformers_logits if arguments.transformers else served_logits
    architecture = plan_model(open_checkpoint(arguments.reference)).architecture
    print("| Text | Checkpoint | Mean KL | 99% KL | Top-1 | Perplexity | Reference's |\n" + "|---" * 7 + "|")
    for text in arguments.texts:
        sample = TextSample(text, arguments.window, arguments.max_tokens)
        windows = read_windows(sample, arguments.reference, architecture, spread=False)
        wanted = list(logits_of(arguments.reference, windows))
        for checkpoint in arguments.checkpoints:
            divergence = Divergence(torch.device("cpu"))
            for logits, exact, ids in zip(logits_of(checkpoint, windows), wanted, windows, strict=True):
                divergence.add(logits, exact, torch.tensor(ids[1:]))
            found = divergence.figures()
            print(
                f"| {text.stem} | {checkpoint.name} | {found['mean_kl']:.4f} | {found['p99_kl']:.3f} | "
                f"{found['top1_agreement']:.1%} | {found['perplexity']:.3f} | "
                f"{divergence.reference_perplexity():.3f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
