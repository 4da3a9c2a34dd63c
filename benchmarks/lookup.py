"""What n-gram lookup gains on one stream with real weights, on tasks that edit or quote their prompt."""

import argparse
import time

from fp8_server.engine.messages import Request
from fp8_server.engine.options import EngineOptions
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
NEW_TOKENS = 100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="one that takes ChatML")
    parser.add_argument("--speculate", type=int, default=5)
    parser.add_argument("--dtype", default="auto")
    args = parser.parse_args()
    print("| Task | --speculate | Tokens | Steps | ms a token |\n|---|---|---|---|---|")
    for drafts in (0, args.speculate):
        engine = start_engine(
            EngineOptions(args.model, dtype=args.dtype, speculate=drafts, max_batch_size=1, max_batch_total_tokens=1024)
        )
        vocabulary = Vocabulary(engine.info.folder)
        for task, (question, opening) in TASKS.items():
            prompt = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n{opening}"
            engine.add(Request(0, vocabulary.encode(prompt), NEW_TOKENS))
            while not engine.step().tokens:
                pass
            began = time.perf_counter()
            counts = []
            while engine.has_work:
                counts.append(len(engine.step().tokens))
            milliseconds = 1000 * (time.perf_counter() - began) / sum(counts)
            print(f"| {task} | {drafts} | {sum(counts)} | {sum(map(bool, counts))} | {milliseconds:.2f} |", flush=True)
        engine.close()
        del engine


if __name__ == "__main__":
    main()
