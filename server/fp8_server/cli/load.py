"""Puts a workload on an OpenAI-style server and times it from the client's side."""

import asyncio
import json
import random
import statistics
import time
from typing import Any, NamedTuple

import aiohttp

from fp8_server.cli.workloads import Workload

_DEFAULT_VOCAB_SIZE = 32_000
_WARM_UP_TOKENS = 8
_TAIL_BYTES = 16_384  # Enough for a stream's last events, the only ones that are parsed.


class Prompting(NamedTuple):
    """None asks the server."""

    model: str | None
    vocab_size: int | None
    temperature: float
    top_p: float
    repeat_prompt: bool


class _Timing(NamedTuple):
    to_first_token: float
    total: float


async def run(url: str, api_key: str | None, prompting: Prompting, workloads: dict[str, Workload]) -> dict[str, Any]:
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers={"content-type": "application/json"} | ({"authorization": f"Bearer {api_key}"} if api_key else {}),
        timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=600),
    ) as http:
        try:
            model = prompting.model or await _first_model(http, url)
            client = _Client(http, url, model, prompting.vocab_size or await _vocab_size(http, url), prompting)
            return {"model": model, "workloads": {name: await client.measure(load) for name, load in workloads.items()}}
        except (aiohttp.ClientError, TimeoutError) as error:
            reason = str(error) or "timed out"
            raise ValueError(f"No answer from {url}: {reason}. Is the server ready at --url?") from None


async def _first_model(http: aiohttp.ClientSession, url: str) -> str:
    async with http.get(f"{url}/v1/models") as reply:
        await _check_status(reply)
        try:
            return json.loads(await reply.read())["data"][0]["id"]
        except (ValueError, LookupError, TypeError):
            raise ValueError(f"{url}/v1/models lists no model. Name one with --model.") from None


async def _vocab_size(http: aiohttp.ClientSession, url: str) -> int:
    """Only this project's server tells it; nearly every model has the default's ids."""
    async with http.get(f"{url}/info") as reply:
        info = await reply.json() if reply.ok and reply.content_type == "application/json" else {}
    return info.get("vocab_size", _DEFAULT_VOCAB_SIZE)


async def _check_status(reply: aiohttp.ClientResponse) -> None:
    if not reply.ok:
        raise ValueError(f"{reply.url} answered {reply.status}: {(await reply.text(errors='replace'))[:500]}")


class _Client:
    def __init__(self, http: aiohttp.ClientSession, url: str, model: str, vocab_size: int, prompts: Prompting) -> None:
        self._http = http
        self._url = f"{url}/v1/completions"
        self._model = model
        self._prompting = prompts
        self._token_ids = range(vocab_size // 100, vocab_size * 9 // 10)  # Special tokens sit at the two ends.
        self._random = random.Random()  # Unseeded, or a second run would be answered from the prefix cache.

    async def measure(self, load: Workload) -> dict[str, Any]:
        repeated = self._prompt(load) if self._prompting.repeat_prompt else None
        warm_up = load._replace(requests=load.clients, new_tokens=min(load.new_tokens, _WARM_UP_TOKENS))
        await self._run(warm_up, repeated)
        seconds, timings = await self._run(load, repeated)
        later_tokens = load.new_tokens - 1
        per_token = [(each.total - each.to_first_token) / later_tokens for each in timings] if later_tokens else []
        return load._asdict() | {
            "seconds": round(seconds, 3),
            "output_tokens_per_second": round(load.requests * load.new_tokens / seconds, 1),
            "ms_to_first_token": _spread([each.to_first_token for each in timings]),
            "ms_per_token": _spread(per_token) if per_token else None,
        }

    async def _run(self, load: Workload, repeated: list[int] | None) -> tuple[float, list[_Timing]]:
        # Written before the clock starts, so that the client's own work is not billed to the server.
        bodies = [self._body(repeated or self._prompt(load), load) for _ in range(load.requests)]
        timings = []

        async def client() -> None:
            while bodies:
                timings.append(await self._complete(bodies.pop(), load))

        start = time.perf_counter()
        try:
            async with asyncio.TaskGroup() as clients:
                for _ in range(load.clients):
                    clients.create_task(client())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return time.perf_counter() - start, timings

    def _prompt(self, load: Workload) -> list[int]:
        return self._random.choices(self._token_ids, k=load.prompt_tokens)

    def _body(self, prompt: list[int], load: Workload) -> bytes:
        body = {
            "model": self._model,
            "prompt": prompt,
            "max_tokens": load.new_tokens,
            "temperature": self._prompting.temperature,
            "top_p": self._prompting.top_p,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        return json.dumps(body).encode()

    async def _complete(self, body: bytes, load: Workload) -> _Timing:
        tail = bytearray()
        first = 0.0
        start = time.perf_counter()
        async with self._http.post(self._url, data=body) as reply:
            await _check_status(reply)
            while chunk := await reply.content.readany():
                tail += chunk
                if not first and b"data:" in tail:
                    first = time.perf_counter()
                del tail[:-_TAIL_BYTES]
        end = time.perf_counter()
        _check_usage(tail, load)
        return _Timing(first - start, end - start)


def _check_usage(tail: bytearray, load: Workload) -> None:
    """A server that stopped early would look fast."""
    last = next((line for line in reversed(tail.splitlines()) if line.startswith(b"data:") and b"{" in line), b"")
    try:
        usage = json.loads(last.removeprefix(b"data:"))["usage"]
        counts = usage["prompt_tokens"], usage["completion_tokens"]
    except (ValueError, LookupError, TypeError):
        shown = last[:500].decode(errors="replace")
        raise ValueError(f"A stream ended without usage. Its last event: {shown}") from None
    if counts != (load.prompt_tokens, load.new_tokens):
        raise ValueError(
            f"Asked for {load.prompt_tokens} + {load.new_tokens} tokens, but the server counted {counts[0]} + "
            f"{counts[1]}. It must honour `ignore_eos`, and its context must hold the sum."
        )


def _spread(seconds: list[float]) -> dict[str, float]:
    slowest_percent = sorted(seconds)[len(seconds) * 99 // 100]
    return {"median": round(statistics.median(seconds) * 1000, 3), "p99": round(slowest_percent * 1000, 3)}
