"""`fp8-server bench`."""

import json
from typing import Annotated, Any
from urllib.parse import urlsplit

import typer

from fp8_server.cli import secrets
from fp8_server.cli.benchmark import workloads


def _size(meaning: str, least: int = 1) -> Any:
    return typer.Option(min=least, metavar="N", help=meaning)


_KEY = "FP8_SERVER_BENCH_API_KEY"
_TABLE_COLUMNS = 120  # A pipe counts as 80 wide, where figures would be cut short.


def bench(
    names: Annotated[
        list[str] | None, typer.Argument(help=f"Any of {', '.join(workloads.PRESETS)}. By default, the first five.")
    ] = None,
    url: Annotated[str, typer.Option(metavar="ADDRESS", help="The server.")] = "http://127.0.0.1:3000",
    clients: Annotated[int | None, _size("Requests in flight.")] = None,
    requests: Annotated[int | None, _size("Requests in all.")] = None,
    prompt_tokens: Annotated[int | None, _size("Random token ids per prompt.")] = None,
    new_tokens: Annotated[int | None, _size("Tokens generated per request.")] = None,
    rate: Annotated[
        float, typer.Option(min=0.001, metavar="R", help="Arrivals a second, in `traffic`.")
    ] = workloads.ARRIVALS_PER_SECOND,
    temperature: Annotated[float, typer.Option(min=0, metavar="T", help="0 is greedy.")] = 0.0,
    top_p: Annotated[float, typer.Option(min=0, max=1, metavar="P", help="1 is off.")] = 1.0,
    repeat_prompt: Annotated[
        bool, typer.Option("--repeat-prompt", help="Send one prompt throughout, to time the prefix cache.")
    ] = False,
    model: Annotated[str | None, typer.Option(metavar="ID", help="By default, the first of /v1/models.")] = None,
    vocab_size: Annotated[int | None, _size("Bounds the token ids. By default from /info, else 32000.", 2)] = None,
    api_key: Annotated[str | None, typer.Option(envvar=_KEY, metavar="KEY", help="A bearer token.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of the table.")] = False,
) -> None:
    """Load any OpenAI-style server, and report its speed."""
    _check_url(url)
    url = url.rstrip("/").removesuffix("/v1")
    chosen = workloads.choose(
        names or [], clients=clients, requests=requests, prompt_tokens=prompt_tokens, new_tokens=new_tokens
    )

    import uvloop

    from fp8_server.cli.benchmark import client  # Brings aiohttp, which `serve` should not wait for.

    prompting = client.Prompting(model, vocab_size, temperature, top_p, repeat_prompt, rate)
    report = {"version": 1, "temperature": temperature, "top_p": top_p, "repeat_prompt": repeat_prompt, "rate": rate}
    key = secrets.unquoted(secrets.one_line(api_key, "--api-key") if api_key else secrets.from_environment(_KEY) or "")
    results = uvloop.run(client.run(url, key, prompting, chosen))
    if as_json:
        print(json.dumps(report | results, indent=2))
    else:
        _print_table(results["workloads"])


def _check_url(url: str) -> None:
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise ValueError(f"--url is {url!r}. Give a server's address, such as http://127.0.0.1:3000.")


def _print_table(results: dict[str, dict[str, Any]]) -> None:
    from rich import box, console, table

    grid = table.Table("workload", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    latencies = "first token, ms\nmedian / p99", "per token, ms\nmedian / p99", "gap, ms\np99"
    for title in ("clients", "in + out", "tokens/s", *latencies):
        grid.add_column(title, justify="right")
    for name, result in results.items():
        first = result["ms_to_first_token"]
        later = result["ms_per_token"]
        gaps = result["ms_between_tokens"]
        grid.add_row(
            name,
            str(result["clients"]),
            f"{result['prompt_tokens']} + {result['new_tokens']}",
            f"{result['output_tokens_per_second']:.0f}",
            f"{first['median']:.1f} / {first['p99']:.1f}",
            f"{later['median']:.2f} / {later['p99']:.2f}" if later else "-",
            f"{gaps['p99']:.1f}" if gaps else "-",
        )
    console.Console(width=_TABLE_COLUMNS).print(grid)
    for name, result in results.items():
        if drafts := result["drafts"]:
            shares = ", ".join(f"{share:.0%}" for share in drafts["accepted_by_position"])
            print(f"{name}: {drafts['tokens_per_round']:.2f} tokens a round. Drafts accepted, by position: {shares}")
