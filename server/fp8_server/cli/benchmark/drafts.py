"""How many drafts a server accepted, from the counters that it shares with vLLM."""

import re
from collections import Counter
from typing import Any

import aiohttp

_ROUNDS = -1
_COUNTER = re.compile(
    r'^vllm:spec_decode_num_(?:drafts_total.*|accepted_tokens_per_pos_total.*position="(\d{1,3})".*) ([\d.e+]+)$',
    re.MULTILINE,
)


async def read_counts(http: aiohttp.ClientSession, url: str) -> Counter[int]:
    """Accepted drafts by position, and the rounds. Empty for a server that does not tell."""
    async with http.get(f"{url}/metrics") as reply:
        text = await reply.text(errors="replace") if reply.ok else ""
    counts: Counter[int] = Counter()
    for position, count in _COUNTER.findall(text):
        counts[int(position or _ROUNDS)] += round(float(count))
    return counts


def figures(before: Counter[int], after: Counter[int]) -> dict[str, Any] | None:
    if (rounds := after[_ROUNDS] - before[_ROUNDS]) <= 0:
        return None
    shares = [(after[position] - before[position]) / rounds for position in range(max(after) + 1)]
    return {
        "rounds": rounds,
        "tokens_per_round": round(1 + sum(shares), 3),
        "accepted_by_position": [round(share, 3) for share in shares],
    }
