"""The HTTP process's CPU time for each streamed token, behind an engine that only keeps a GPU's pace.

    python benchmarks/token_path.py tests/checkpoints/chat/scripted --conventions openai

256 clients each stream 256 tokens, twice over, at up to 30,000 tokens a second. Flags after the folder go to `serve`.
The model above has tools and reasoning, so its chats pass through the parser. Tokens are drawn evenly from the
vocabulary, so a real model's folder gives a more telling cost of detokenizing.
"""

import asyncio
import random
import re
import socket
import subprocess
import sys
import time
from typing import Any

import aiohttp
import psutil

from fp8_server.engine.messages import FinishReason, Logprobs, Request, StepMethod, StepReport, Token
from fp8_server.engine.options import EngineInfo, EngineOptions
from fp8_server.text.vocabulary import Vocabulary

CLIENTS = 256
NEW_TOKENS = 256
STEP_SECONDS = CLIENTS / 30_000
CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": NEW_TOKENS}
WORKLOADS = {
    "completions": ("/v1/completions", {"prompt": list(range(256)) * 4, "max_tokens": NEW_TOKENS}),
    "chat": ("/v1/chat/completions", CHAT),
    "chat with logprobs": ("/v1/chat/completions", CHAT | {"logprobs": True, "top_logprobs": 5}),
    "responses": ("/v1/responses", {"input": "Hello", "max_output_tokens": NEW_TOKENS}),
    "messages": ("/v1/messages", CHAT),
}


class PacedEngine:
    def __init__(self, options: EngineOptions) -> None:
        vocabulary = Vocabulary(options.model_id)
        size = vocabulary.tokenizer.get_vocab_size()
        self.info = EngineInfo(options.model_id, None, None, "paced", size, (), 4096, 1 << 20, {})
        # Only letters, so that each token makes one event.
        self._ids = [each for each in range(size) if re.fullmatch(" ?[A-Za-z]+", vocabulary.tokenizer.decode([each]))]
        self._random = random.Random(0)
        self._left: dict[int, int] = {}
        self._alternatives: dict[int, int | None] = {}

    @property
    def has_work(self) -> bool:
        return bool(self._left)

    def add(self, request: Request) -> None:
        self._left[request.id] = NEW_TOKENS
        self._alternatives[request.id] = request.logprobs

    def step(self) -> StepReport:
        due = time.monotonic() + STEP_SECONDS
        started = [each for each, left in self._left.items() if left == NEW_TOKENS]
        tokens = [self._token(each, is_last=left == 1) for each, left in self._left.items()]
        self._left = {each: left - 1 for each, left in self._left.items() if left > 1}
        time.sleep(max(due - time.monotonic(), 0))
        return StepReport(tokens, [], started, StepMethod.DECODE, STEP_SECONDS, len(self._left), 0, 0)

    def _token(self, request_id: int, is_last: bool) -> Token:
        count = self._alternatives[request_id]
        ids = self._random.choices(self._ids, k=1 + (count or 0))
        chosen, *rivals = [(each, -self._random.random()) for each in ids]
        logprobs = None if count is None else Logprobs.of(chosen[1], rivals)
        return Token(request_id, chosen[0], FinishReason.LENGTH if is_last else None, logprobs)

    def close(self) -> None:
        pass


async def stream_twice(http: aiohttp.ClientSession, path: str, body: dict[str, Any]) -> None:
    for _ in range(2):
        async with http.post(path, json=body | {"stream": True}) as reply:
            assert (await reply.read()).count(b"data: {") >= NEW_TOKENS


async def measure(server: psutil.Process, port: int) -> None:
    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", connector=aiohttp.TCPConnector(limit=0)) as http:
        while not any(each.status == psutil.CONN_LISTEN for each in server.net_connections()):
            await asyncio.sleep(0.1)
        for name, (path, body) in WORKLOADS.items():
            began = time.monotonic()
            before = server.cpu_times()
            await asyncio.gather(*(stream_twice(http, path, body) for _ in range(CLIENTS)))
            after = server.cpu_times()
            scale = 1e6 / (2 * CLIENTS * NEW_TOKENS)
            user = (after.user - before.user) * scale
            system = (after.system - before.system) * scale
            rate = 2 * CLIENTS * NEW_TOKENS / (time.monotonic() - began)
            cost = f"{user + system:.1f} microseconds a token, {system:.1f} of them in the kernel"
            print(f"{name}: {cost}. {rate:.0f} tokens a second arrived.")


def serve() -> None:
    import token_path  # Under its own name, which the engine's process can import.

    from fp8_server.cli.main import main
    from fp8_server.engine.workers import process

    process.load_engine = token_path.PacedEngine
    main()


def main() -> None:
    with socket.create_server(("127.0.0.1", 0)) as finder:
        port = finder.getsockname()[1]
    flags = ["--model-id", *sys.argv[1:], f"--port={port}", f"--max-concurrent-requests={2 * CLIENTS}"]
    with subprocess.Popen([sys.executable, __file__, "serve", *flags], stderr=subprocess.DEVNULL) as server:
        try:
            asyncio.run(measure(psutil.Process(server.pid), port))
        finally:
            server.terminate()


if __name__ == "__main__":
    serve() if sys.argv[1] == "serve" else main()
