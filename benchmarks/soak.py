"""Send a server thousands of mixed requests, good, bad and abandoned, and watch its memory.

    python benchmarks/soak.py --requests 5000 -- --model-id tests/checkpoints/ct-static --max-batch-total-tokens 8192

Flags after `--` go to `fp8-server serve`. Exits with 1 if a reply is wrong, pages are left over, or either process
grows by more than 5% over the second half. The first half is for caches and allocators to fill.
"""

import argparse
import asyncio
import collections
import random
import re
import socket
import subprocess
import sys
import time
from typing import Any

import aiohttp
import psutil

ROUNDS = 10
MOST_GROWTH = 0.05
WORDS = ["the", "class", "value", "of", "a", "function", "is", "returned", "naïve", "中文", "😀"]


def mixed_requests(rng: random.Random) -> dict[str, tuple[str, dict[str, Any]]]:
    # Texts recur, or a tokenizer's cache of 10,000 words would still be filling at the end. Token ids never do.
    writer = random.Random(rng.randrange(100))
    text, length = " ".join(writer.choices(WORDS, k=writer.randint(1, 20))), rng.randint(1, 24)
    ids = rng.choices(range(256), k=rng.randint(1, 200))
    chat = {"messages": [{"role": "user", "content": text}], "max_tokens": length}
    # A new name each time, so that nothing can be kept for each grammar without it showing.
    schema = {"properties": {f"k{rng.getrandbits(32)}": {"type": "boolean"}}}

    def tgi(**parameters: Any) -> dict[str, Any]:
        return {"inputs": text, "parameters": {"max_new_tokens": length, **parameters}}

    return {
        "plain": ("/generate", tgi(stop=["e"])),
        "streamed": ("/generate_stream", tgi(top_p=0.9, repetition_penalty=1.1, top_n_tokens=3)),
        "best_of": ("/generate", tgi(do_sample=True, best_of=2, details=True)),
        "grammar": ("/generate", tgi(grammar={"type": "json", "value": schema})),
        "chat": ("/v1/chat/completions", chat | {"stream": True, "n": 2, "frequency_penalty": 0.5}),
        "tool": ("/v1/chat/completions", chat | {"tools": [{"function": {"name": "f"}}], "tool_choice": "required"}),
        "scoring": ("/v1/completions", {"prompt": ids, "echo": True, "logprobs": 1, "max_tokens": 1}),
        "tokenize": ("/tokenize", {"inputs": text}),
        "abandoned": ("/v1/completions", {"prompt": ids, "stream": True, "ignore_eos": True}),
        "invalid": ("/generate", tgi(temperature=0)),
    }


async def send_one(http: aiohttp.ClientSession, rng: random.Random) -> str:
    kind, (path, body) = rng.choice(list(mixed_requests(rng).items()))
    async with http.post(path, json=body) as reply:
        if kind == "abandoned":
            await reply.content.readline()
            reply.close()
        elif b'"error"' in (data := await reply.read()) and kind != "invalid":
            return f"wrong: {kind} got {data[-200:]!r}"
    return kind if reply.status == (422 if kind == "invalid" else 200) else f"wrong: {kind} got {reply.status}"


async def held_tokens(http: aiohttp.ClientSession) -> float:
    """What running requests hold of the cache, once the last aborts have had a few seconds to arrive."""
    for _ in range(100):
        async with http.get("/metrics") as reply:
            (held,) = map(float, re.findall(r"^tgi_batch_current_max_tokens (.*)", await reply.text(), re.MULTILINE))
        if not held:
            break
        await asyncio.sleep(0.1)
    return held


async def wait_until_ready(http: aiohttp.ClientSession, server: subprocess.Popen[bytes]) -> None:
    while server.poll() is None:
        try:
            async with http.get("/health", raise_for_status=True):
                return
        except aiohttp.ClientError:
            await asyncio.sleep(0.2)
    sys.exit("The server did not start.")


async def soak(server: subprocess.Popen[bytes], port: int, requests: int, clients: int) -> bool:
    rng, outcomes, sizes = random.Random(0), collections.Counter[str](), []
    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", connector=aiohttp.TCPConnector(limit=clients)) as http:
        await wait_until_ready(http, server)
        parent, start = psutil.Process(server.pid), time.monotonic()
        processes = parent, parent.children()[0]
        print("requests  seconds  HTTP MB  engine MB  open files  held tokens")
        for _ in range(ROUNDS):
            outcomes.update(await asyncio.gather(*(send_one(http, rng) for _ in range(requests // ROUNDS))))
            held = await held_tokens(http)
            sizes.append([process.memory_info().rss / 1e6 for process in processes])
            print(
                f"{outcomes.total():8} {time.monotonic() - start:8.0f} {sizes[-1][0]:8.1f} {sizes[-1][1]:10.1f} "
                f"{parent.num_fds():11} {held:12.0f}",
                flush=True,
            )
    growth = [last / middle - 1 for middle, last in zip(sizes[ROUNDS // 2 - 1], sizes[-1], strict=True)]
    print(dict(outcomes), f"Growth over the second half: HTTP {growth[0]:+.1%}, engine {growth[1]:+.1%}", sep="\n")
    return max(growth) <= MOST_GROWTH and not held and not any(kind.startswith("wrong") for kind in outcomes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("flags", nargs="+")
    arguments = parser.parse_args()
    with socket.create_server(("127.0.0.1", 0)) as finder:
        port = finder.getsockname()[1]
    with subprocess.Popen([sys.executable, "-m", "fp8_server", "serve", *arguments.flags, f"--port={port}"]) as server:
        try:
            steady = asyncio.run(soak(server, port, arguments.requests, arguments.clients))
        finally:
            server.terminate()
    sys.exit(0 if steady else 1)


if __name__ == "__main__":
    main()
