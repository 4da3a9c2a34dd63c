"""Writes a workload's requests. That happens before the clock starts, so it is not billed to the server."""

import json
import random
from typing import Any, NamedTuple

from fp8_server.cli.benchmark.workloads import Kind, Session, Workload

_ALTERNATIVES = 5
_LEAST_RECORDS = 200  # No reply can finish early, and the warm-up compiles the same schema.
_RECORD = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 24},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
    },
    "required": ["name", "age"],
}


class Call(NamedTuple):
    path: str
    body: bytes
    prompt_tokens: int | None  # None where the server's template and tokenizer decide.
    new_tokens: int


class Writer:
    def __init__(self, common_fields: dict[str, Any], vocab_size: int, repeat_prompt: bool) -> None:
        self._common = common_fields | {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
        self._token_ids = range(vocab_size // 100, vocab_size * 9 // 10)  # Special tokens sit at the two ends.
        # Never a fixed seed, or a second run would be answered from the prefix cache.
        self._seed = random.getrandbits(64) if repeat_prompt else None

    def calls(self, load: Workload, sessions: list[Session]) -> list[list[Call]]:
        if load.kind.is_chat:
            return [[self._chat(load.kind, *turn) for turn in session.turns] for session in sessions]
        preamble = self._draw(self._token_ids, load.preamble_tokens)
        return [self._completions(preamble, session) for session in sessions]

    def _completions(self, prompt: list[int], session: Session) -> list[Call]:
        calls = []
        for added_tokens, new_tokens in session.turns:
            prompt = prompt + self._draw(self._token_ids, added_tokens)
            calls.append(self._call("/v1/completions", {"prompt": prompt}, len(prompt), new_tokens))
        return calls

    def _chat(self, kind: Kind, words: int, new_tokens: int) -> Call:
        text = " ".join(map(str, self._draw(range(100), words)))
        fields: dict[str, Any] = {"messages": [{"role": "user", "content": text}]}
        if kind is Kind.SCHEMA:
            schema = {"type": "array", "items": _RECORD, "minItems": max(new_tokens, _LEAST_RECORDS)}
            fields["response_format"] = {"type": "json_schema", "json_schema": {"name": "records", "schema": schema}}
        if kind is Kind.LOGPROBS:
            fields |= {"logprobs": True, "top_logprobs": _ALTERNATIVES}
        return self._call("/v1/chat/completions", fields, None, new_tokens)

    def _call(self, path: str, fields: dict[str, Any], prompt_tokens: int | None, new_tokens: int) -> Call:
        body = json.dumps(self._common | fields | {"max_tokens": new_tokens})
        return Call(path, body.encode(), prompt_tokens, new_tokens)

    def _draw(self, values: range, count: int) -> list[int]:
        return random.Random(self._seed).choices(values, k=count)
