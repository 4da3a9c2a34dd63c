"""Puts a workload on an OpenAI-style server and times it from the client's side."""

import asyncio
import itertools
import json
import statistics
import time
from typing import Any, NamedTuple

import aiohttp

from fp8_server.cli.benchmark import drafts
from fp8_server.cli.benchmark.bodies import Call, Writer
from fp8_server.cli.benchmark.workloads import Kind, Workload, sessions_of

_DEFAULT_VOCAB_SIZE = 32_000
_WARM_UP_TOKENS = 8
_WARM_UP_ARRIVALS = 32  # Their `clients` is a ceiling, which a server that keeps up never meets.
_TAIL_BYTES = 16_384  # Enough for a stream's last events, the only ones that are parsed.
_EVENT = b"\ndata:"
_CLOSING_EVENTS = 2  # The usage, and [DONE].


class Prompting(NamedTuple):
    """None asks the server."""

    model: str | None
    vocab_size: int | None
    temperature: float
    top_p: float
    repeat_prompt: bool
    arrivals_per_second: float


class _Usage(NamedTuple):
    prompt_tokens: int
    new_tokens: int
    cached_tokens: int | None


class _Timing(NamedTuple):
    sent_at: float
    tokens_at: list[float]
    ended_at: float
    usage: _Usage


async def run(url: str, api_key: str | None, prompting: Prompting, workloads: dict[str, Workload]) -> dict[str, Any]:
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers={"content-type": "application/json"} | ({"authorization": f"Bearer {api_key}"} if api_key else {}),
        timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=600),
    ) as http:
        try:
            model = prompting.model or await _first_model(http, url)
            fields = {"model": model, "temperature": prompting.temperature, "top_p": prompting.top_p}
            writer = Writer(fields, prompting.vocab_size or await _vocab_size(http, url), prompting.repeat_prompt)
            client = _Client(http, url, writer, prompting.arrivals_per_second)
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
    def __init__(self, http: aiohttp.ClientSession, url: str, writer: Writer, arrivals_per_second: float) -> None:
        self._http = http
        self._url = url
        self._writer = writer
        self._arrivals_per_second = arrivals_per_second

    async def measure(self, load: Workload) -> dict[str, Any]:
        clients = min(load.clients, _WARM_UP_ARRIVALS) if load.kind is Kind.ARRIVALS else load.clients
        kind = load.kind if load.kind.is_chat else Kind.STEADY
        await self._run(Workload(clients, clients, load.prompt_tokens, min(load.new_tokens, _WARM_UP_TOKENS), kind))
        before = await drafts.read_counts(self._http, self._url)
        figures = _figures(*await self._run(load))
        after = await drafts.read_counts(self._http, self._url)
        return load._asdict() | figures | {"drafts": drafts.figures(before, after)}

    async def _run(self, load: Workload) -> tuple[float, list[_Timing]]:
        sessions = sessions_of(load, self._arrivals_per_second)
        pending = zip(sessions, self._writer.calls(load, sessions), strict=True)
        timings: list[_Timing] = []

        async def client() -> None:
            for session, calls in pending:
                await asyncio.sleep(start + session.start_seconds - time.perf_counter())
                for call in calls:
                    timings.append(await self._send(call))

        start = time.perf_counter()
        try:
            async with asyncio.TaskGroup() as clients:
                for _ in range(load.clients):
                    clients.create_task(client())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return time.perf_counter() - start, timings

    async def _send(self, call: Call) -> _Timing:
        tail = bytearray(b"\n")
        events_at: list[float] = []
        sent_at = time.perf_counter()
        async with self._http.post(self._url + call.path, data=call.body) as reply:
            await _check_status(reply)
            while chunk := await reply.content.readany():
                unseen = max(len(tail) - len(_EVENT) + 1, 0)  # A chunk may end inside the marker.
                tail += chunk
                events_at += [time.perf_counter()] * tail.count(_EVENT, unseen)
                del tail[:-_TAIL_BYTES]
        ended_at = time.perf_counter()
        usage = _checked_usage(tail, call)
        return _Timing(sent_at, events_at[:-_CLOSING_EVENTS] or events_at[:1], ended_at, usage)


def _checked_usage(tail: bytearray, call: Call) -> _Usage:
    """A server that stopped early would look fast."""
    last = next((line for line in reversed(tail.splitlines()) if line.startswith(b"data:") and b"{" in line), b"")
    try:
        told = json.loads(last.removeprefix(b"data:"))["usage"]
        counts = told["prompt_tokens"], told["completion_tokens"]
        usage = _Usage(*counts, (told.get("prompt_tokens_details") or {}).get("cached_tokens"))
    except (ValueError, LookupError, TypeError):
        shown = last[:500].decode(errors="replace")
        raise ValueError(f"A stream ended without usage. Its last event: {shown}") from None
    asked = call.prompt_tokens or usage.prompt_tokens, call.new_tokens
    if counts != asked:
        raise ValueError(
            f"Asked for {asked[0]} + {asked[1]} tokens, but the server counted {counts[0]} + {counts[1]}. "
            "It must honour `ignore_eos`, and its context must hold the sum."
        )
    return usage


def _figures(seconds: float, timings: list[_Timing]) -> dict[str, Any]:
    usages = [each.usage for each in timings]
    longer = [each for each in timings if each.usage.new_tokens > 1]
    gaps = [later - earlier for each in longer for earlier, later in itertools.pairwise(each.tokens_at)]
    cached = [each.cached_tokens for each in usages if each.cached_tokens is not None]
    return {
        "seconds": round(seconds, 3),
        "output_tokens_per_second": round(sum(each.new_tokens for each in usages) / seconds, 1),
        "ms_to_first_token": _spread([each.tokens_at[0] - each.sent_at for each in timings]),
        "ms_per_token": _spread([(each.ended_at - each.tokens_at[0]) / (each.usage.new_tokens - 1) for each in longer]),
        "ms_between_tokens": _spread(gaps),
        "cached_share": round(sum(cached) / sum(each.prompt_tokens for each in usages), 3) if cached else None,
    }


def _spread(seconds: list[float]) -> dict[str, float] | None:
    if not seconds:
        return None
    slowest_percent = sorted(seconds)[len(seconds) * 99 // 100]
    return {"median": round(statistics.median(seconds) * 1000, 3), "p99": round(slowest_percent * 1000, 3)}
