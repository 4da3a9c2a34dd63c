"""What n-gram lookup gains on one stream with real weights, on tasks that edit or quote their prompt."""

import argparse
import time
from itertools import product

from fp8_server.engine.messages import Request
from fp8_server.engine.options import EngineOptions
from fp8_server.engine.run.engine import Engine
from fp8_server.engine.workers.start import start_engine
from fp8_server.text.vocabulary import Vocabulary

CODE = '''
def merge_sorted(first, second):
    """Merge two sorted lists into a new sorted list."""
    result = []
    i = j = 0
    while i < len(first) and j < len(second):
        if first[i] <= second[j]:
            result.append(first[i])
            i += 1
        else:
            result.append(second[j])
            j += 1
    result.extend(first[i:])
    result.extend(second[j:])
    return result
'''
PROSE = """The harbour town wakes long before sunrise. Fishing boats leave the quay one after another, and there lights
    disappear behind the breakwater. By seven the market hall is full, and the buyers walk between the crates with
    notebooks in there hands. The best of the catch goes to the restaurants on the hill, and the rest is packed in ice
    and driven inland. In the afternoon the crews mend there nets and argue about the weather."""
# A request, and how its reply begins.
TASKS = {
    "edit code": (f"Rename the variable result to merged, and change nothing else.\n```python{CODE}```", "```python\n"),
    "correct prose": (f"Correct the spelling in this text.\n\n{' '.join(PROSE.split())}", "The harbour town"),
    "write freely": ("Explain why the sky is blue.", ""),
}
# Few graphs and kernels, for a quick start. Prompts are not timed.
ONE_STREAM = {"max_batch_size": 1, "max_batch_prefill_tokens": 60, "max_batch_total_tokens": 1024}


def reply_by_steps(engine: Engine, prompt: list[int], new_tokens: int) -> tuple[list[list[int]], float]:
    """The tokens of each step after the first token's, and the seconds that they took."""
    engine.add(Request(0, prompt, new_tokens))
    while not engine.step().tokens:
        pass
    began = time.perf_counter()
    steps = []
    while engine.has_work:
        steps.append([token.id for token in engine.step().tokens])
    return [step for step in steps if step], time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="one that takes ChatML")
    parser.add_argument("--speculate", type=int, default=5)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--new-tokens", type=int, default=100)
    parser.add_argument("--passes", type=int, default=3, help="over the tasks; in the first, graphs are still cold")
    args = parser.parse_args()
    print("| Task | --speculate | Pass | Tokens | Steps | ms a token | Same text |\n|---|---|---|---|---|---|---|")
    plain_replies: dict[str, list[int]] = {}
    for drafts in (0, args.speculate):
        engine = start_engine(EngineOptions(args.model, dtype=args.dtype, speculate=drafts, **ONE_STREAM))
        vocabulary = Vocabulary(engine.info.folder)
        for number, (task, (question, opening)) in product(range(1, args.passes + 1), TASKS.items()):
            prompt = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n{opening}"
            steps, seconds = reply_by_steps(engine, vocabulary.encode(prompt), args.new_tokens)
            reply = [token for step in steps for token in step]
            same = "yes" if reply == plain_replies.setdefault(task, reply) else "no"
            cells = (task, drafts, number, len(reply), len(steps), f"{1000 * seconds / len(reply):.2f}", same)
            print("|", " | ".join(map(str, cells)), "|", flush=True)
        engine.close()
        del engine


if __name__ == "__main__":
    main()
