"""Inject faults into a server under mixed traffic, and check that every request is answered or clearly refused.

    python benchmarks/faults.py -- --model-id tests/checkpoints/ct-static --max-batch-total-tokens 8192

The traffic is that of soak.py, beside clients that read slowly, send slowly, leave halfway, or send nonsense. After a
steady phase the engine is stopped (SIGSTOP). The server is started again, and its engine is killed. Exits with 1 if a
request ends in any other way than a whole reply or an error in JSON, if memory grows, or if the server stays up.
"""

import argparse
import asyncio
import collections
import json
import random
import signal
import socket
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager

import aiohttp
import psutil
from soak import MOST_GROWTH, held_tokens, mixed_requests, wait_until_ready

ROUNDS = 6
ENGINE_TIMEOUT = 10
PATIENCE = 120
NONSENSE = [b"", b"{", b"\xff\xfe\x00", b"[" * 100_000, b'{"inputs": 1e999}', b'{"inputs": "\\ud800"}']
REFUSED = (400, 413, 422)
ENGINE_LOST = (500, 503)


class Traffic:
    def __init__(self, http: aiohttp.ClientSession) -> None:
        self.outcomes = collections.Counter[str]()
        self.has_fault = False
        self._http = http
        self._rng = random.Random(0)

    async def send(self) -> None:
        requests = mixed_requests(self._rng)
        odd = ["slow reader", "slow sender", "half sent", "nonsense", "too long"]
        kind = self._rng.choice([*requests, *odd])
        path, body = requests.get(kind, requests["streamed"])
        data: bytes | AsyncIterator[bytes] = (encoded := json.dumps(body).encode())
        if kind == "nonsense":
            data = self._rng.choice(NONSENSE)
        elif kind == "too long":
            data = json.dumps({"inputs": "word " * 4000}).encode()
        elif kind in ("slow sender", "half sent"):
            data = _trickle(encoded, leaves=kind == "half sent")
        try:
            outcome = await self._exchange(kind, path, data)
        except aiohttp.ClientConnectorError:
            outcome = "port closed" if self.has_fault else "wrong: the port was closed"
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            outcome = "left by the client" if kind == "half sent" else f"wrong: {kind} ended with {error!r}"
        self.outcomes[outcome] += 1

    async def _exchange(self, kind: str, path: str, data: bytes | AsyncIterator[bytes]) -> str:
        async with self._http.post(path, data=data, headers={"content-type": "application/json"}) as reply:
            if kind == "abandoned" and reply.ok:
                reply.close()
                return "left by the client"
            text = b""
            while piece := await reply.content.read(512 if kind == "slow reader" else -1):
                text += piece
                await asyncio.sleep(0.02 if kind == "slow reader" else 0)
        streamed = reply.content_type == "text/event-stream"
        events = [line[5:] for line in text.splitlines() if line.startswith(b"data:") and b"[DONE]" not in line]
        last = json.loads(events[-1] if streamed else text)
        failed = isinstance(last, dict) and "error" in last
        if kind in ("invalid", "nonsense", "too long"):
            if failed and (reply.status in REFUSED or (streamed and last.get("error_type") == "validation")):
                return "refused as invalid"
        elif reply.ok and not failed and (not streamed or b"[DONE]" in text or last.get("generated_text") is not None):
            return "answered"
        if failed and reply.status == 429:
            return "refused as overloaded"
        if failed and self.has_fault and (streamed or reply.status in ENGINE_LOST):
            return "told that the engine is lost"
        return f"wrong: {kind} got {reply.status} {text[-200:]!r}"

    async def run(self, clients: int, each: int) -> None:
        async def client() -> None:
            for _ in range(each):
                await self.send()

        await asyncio.gather(*(client() for _ in range(clients)))

    async def run_until_loss(self, clients: int, server: subprocess.Popen[bytes]) -> None:
        async def client() -> None:
            while server.poll() is None and not self.outcomes["told that the engine is lost"]:
                await self.send()

        await asyncio.gather(*(client() for _ in range(clients)))


async def _trickle(data: bytes, leaves: bool) -> AsyncIterator[bytes]:
    for start in range(0, len(data), 40):
        yield data[start : start + 40]
        await asyncio.sleep(0.02)
        if leaves:
            raise ConnectionAbortedError


@contextmanager
def serving(flags: list[str]) -> Iterator[tuple[subprocess.Popen[bytes], str]]:
    with socket.create_server(("127.0.0.1", 0)) as finder:
        port = finder.getsockname()[1]
    ours = [f"--port={port}", f"--engine-timeout={ENGINE_TIMEOUT}", "--no-access-log"]
    with subprocess.Popen([sys.executable, "-m", "fp8_server", "serve", *flags, *ours]) as server:
        try:
            yield server, f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


async def one_life(flags: list[str], fault: signal.Signals, rounds: int, clients: int, each: int) -> bool:
    with serving(flags) as (server, url):
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        async with aiohttp.ClientSession(url, connector=connector, timeout=aiohttp.ClientTimeout(PATIENCE)) as http:
            await wait_until_ready(http, server)
            parent = psutil.Process(server.pid)
            engine = parent.children()[0]
            traffic = Traffic(http)
            sizes = []
            for _ in range(rounds):
                await traffic.run(clients, each)
                sizes.append([process.memory_info().rss / 1e6 for process in (parent, engine)])
                print(f"{traffic.outcomes.total()} requests: HTTP {sizes[-1][0]:.1f} MB, engine {sizes[-1][1]:.1f} MB")
            held = await held_tokens(http)

            under_way = asyncio.create_task(traffic.run_until_loss(clients, server))
            await asyncio.sleep(1)
            traffic.has_fault = True
            engine.send_signal(fault)
            began = time.monotonic()
            status = await asyncio.to_thread(server.wait, PATIENCE)
            print(f"{fault.name}: the server exited with {status} after {time.monotonic() - began:.1f} s")
            await under_way
    growth = max(last / middle - 1 for middle, last in zip(sizes[(rounds - 1) // 2], sizes[-1], strict=True))
    print(dict(traffic.outcomes), f"Growth over the second half: {growth:+.1%}. Held tokens: {held:.0f}", sep="\n")
    wrong = any(outcome.startswith("wrong") for outcome in traffic.outcomes)
    return status == 1 and growth <= MOST_GROWTH and not held and not wrong


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=3000, help="of the steady phase")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("flags", nargs="+")
    arguments = parser.parse_args()
    each = max(arguments.requests // ROUNDS // arguments.clients, 1)
    lives = [(signal.SIGSTOP, ROUNDS), (signal.SIGKILL, 1)]
    sound = [asyncio.run(one_life(arguments.flags, *life, arguments.clients, each)) for life in lives]
    sys.exit(0 if all(sound) else 1)


if __name__ == "__main__":
    main()
