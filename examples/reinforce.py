"""Teach a model a checkable task by reinforcement learning, training in FP8 and sampling from the very same codes.

    python examples/reinforce.py

The task is to continue `max(3,7,5) = ` with the right digit. Each step samples a group of replies to each question from
`LLM`, moves towards those that beat their group, and hands the new weights to `LLM`. The reward is the share of right
replies, to questions that are drawn anew.

Then a 16-bit trainer does the same from the same start, and `LLM` rounds its weights to FP8. For both, the gap is the
mean distance between the sampler's logprobs and the trainer's, which makes the samples off-policy.
"""

import argparse
import random
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from fp8.training import convert, served_weights
from fp8_server import LLM


def question(rng: random.Random) -> tuple[str, str]:
    digits = rng.sample("0123456789", 3)
    return f"max({','.join(digits)}) = ", max(digits)


def logprobs(model: nn.Module, prompts: Tensor, replies: Tensor) -> Tensor:
    """A reply is one token, so a single pass over a question serves its whole group."""
    with torch.autocast(prompts.device.type, torch.bfloat16):
        logits = model(prompts, logits_to_keep=1, use_cache=False).logits[:, -1]
    return logits.float().log_softmax(-1).gather(1, replies)


def train(llm: LLM, args: argparse.Namespace, in_fp8: bool) -> Iterator[tuple[float, float]]:
    """Yields each step's reward and gap."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    rng = random.Random(args.seed)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)
    model = convert(model) if in_fp8 else model
    optimizer = torch.optim.AdamW(model.parameters(), args.learning_rate, weight_decay=0, fused=True)
    for _ in range(args.steps):
        weights = {name: parameter.detach().bfloat16() for name, parameter in model.named_parameters()}
        llm.load_weights(weights | served_weights(model) if in_fp8 else weights)

        texts, answers = zip(*(question(rng) for _ in range(args.questions)), strict=True)
        prompts = torch.tensor(tokenizer(list(texts)).input_ids, device=device)
        repeated = prompts.repeat_interleave(args.group, 0).tolist()
        seeds = [{"seed": rng.getrandbits(63)} for _ in repeated]
        samples = llm.generate(repeated, 1, temperature=1.0, logprobs=0, per_prompt=seeds, progress=False)
        replies = [sample.token_ids[0] for sample in samples]
        sampled = [sample.logprobs[0].logprob for sample in samples]
        rewards = [float(sample.text == answers[index // args.group]) for index, sample in enumerate(samples)]
        replies, sampled, rewards = (
            torch.tensor(each, device=device).view(-1, args.group) for each in (replies, sampled, rewards)
        )

        trained = logprobs(model, prompts, replies)
        loss = -(trained * (rewards - rewards.mean(1, keepdim=True))).mean()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield rewards.mean().item(), (trained - sampled).abs().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub id or a folder")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--questions", type=int, default=16, help="in a step")
    parser.add_argument("--group", type=int, default=6, help="replies to each question")
    parser.add_argument("--learning-rate", type=float, default=3e-5)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    # Small steps need few CUDA graphs, and a small cache leaves the memory to the trainer.
    sizes = {"max_batch_size": 16, "max_batch_prefill_tokens": 112, "max_batch_total_tokens": 8192}
    with LLM(args.model, quantize="fp8", dtype=torch.bfloat16, max_total_tokens=128, **sizes) as llm:
        for title, in_fp8 in (("FP8", True), ("16-bit", False)):
            print(f"{title} trainer, FP8 sampler\nstep  reward     gap")
            gaps = []
            for step, (reward, gap) in enumerate(train(llm, args, in_fp8)):
                print(f"{step:4}  {reward:6.2f}  {gap:6.3f}", flush=True)
                gaps.append(gap)
            print(f"Mean gap: {sum(gaps) / len(gaps):.3f}\n")


if __name__ == "__main__":
    main()
