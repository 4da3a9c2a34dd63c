"""`fp8-server generate`."""

import json
import sys
from typing import Annotated, Any

import typer

from fp8_server.cli import flags, logs


@flags.takes(
    flags.engine_flags("model_id", *flags.MODEL, *flags.SPECULATION, "max_total_tokens", "cuda_memory_fraction")
)
def generate(
    model_id: str,
    prompts: Annotated[list[str], typer.Argument(help="Texts to continue. `-` reads one from standard input.")],
    max_new_tokens: Annotated[int, typer.Option(min=1, metavar="N", help="The most tokens per prompt.")] = 100,
    temperature: Annotated[float, typer.Option(min=0, metavar="T", help="0 is greedy.")] = 0.0,
    top_k: Annotated[int, typer.Option(min=0, metavar="K", help="0 is off.")] = 0,
    top_p: Annotated[float, typer.Option(min=0, max=1, metavar="P", help="1 is off.")] = 1.0,
    repetition_penalty: Annotated[float, typer.Option(metavar="R", help="1 is off.")] = 1.0,
    seed: Annotated[int | None, typer.Option(min=0, max=2**64 - 1, metavar="N", help="Repeats a sample.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print token ids and finish reasons too, as JSON.")] = False,
    **options: Any,
) -> None:
    """Continue texts and print the continuations, without a server."""
    logs.set_up_logging(logs.level_from_environment())
    flags.check_memory_fraction(options["cuda_memory_fraction"])
    prompts = [sys.stdin.read() if prompt == "-" else prompt for prompt in prompts]
    for prompt in prompts:
        if any("\ud800" <= character <= "\udfff" for character in prompt):
            raise ValueError("A prompt is not valid UTF-8. Convert it first, for example with iconv.")

    from fp8_server.llm import LLM  # Brings torch, which `--help` should not wait for.

    sampling: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    with LLM(model_id, max_batch_size=min(len(prompts), 256), **options) as llm:
        results = llm.generate(prompts, max_new_tokens, repetition_penalty=repetition_penalty, **sampling)
    if as_json:
        listed = [
            {"text": result.text, "token_ids": list(result.token_ids), "finish_reason": result.finish_reason}
            for result in results
        ]
        print(json.dumps({"version": 1, "results": listed}))
    else:
        for result in results:
            print(logs.printable(result.text) if sys.stdout.isatty() else result.text)
