"""Greedy decoding on a CPU: fp8-server with FP8 weights and activations, beside transformers in bfloat16."""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from fp8_server import LLM

PROMPT = "Here is a long and detailed history of the city of Paris, from its founding to the present day."


def seconds(generate: Callable[[int], int], tokens: int) -> float:
    start = time.perf_counter()
    if generate(tokens) != tokens:
        raise SystemExit("The model stopped early. Ask for fewer --tokens.")
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model-id", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    prompt = AutoTokenizer.from_pretrained(args.model_id)(PROMPT, return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(args.model_id, dtype=torch.bfloat16)
    llm = LLM(args.model_id, device="cpu", dtype="bfloat16", quantize="fp8")

    def theirs(count: int) -> int:
        output = model.generate(**prompt, min_new_tokens=count, max_new_tokens=count, do_sample=False)
        return output.shape[1] - prompt.input_ids.shape[1]

    contenders = {"fp8-server": lambda count: len(llm.generate(PROMPT, count)[0].token_ids), "transformers": theirs}
    timings: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(args.rounds + 1):  # They take turns, so that both meet the same noise. The first round warms up.
        for name, generate in contenders.items():
            timings[name].append((seconds(generate, args.tokens) - seconds(generate, 1)) / (args.tokens - 1))
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    for name, times in timings.items():
        print(f"{name:<14}{statistics.median(times[1:]) * 1e3:6.1f} ms per token")


if __name__ == "__main__":
    main()
