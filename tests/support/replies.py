"""Replies and tools that the tests of the agents' protocols share."""

import json

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Zürich"]}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "The weather.", "parameters": CITY}
CHAT_TOOLS = [{"type": "function", "function": WEATHER}]


def call(name="get_weather", **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


EVERYTHING = f"say(<think>\nHm, é.\n</think>\n\nLet me look.\n{call(city='Oslo')}\n{call(city='Zürich')})"
# A turn with reasoning, text, two calls and their results, as the chat route takes it.
HISTORY = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "report()"},
    {
        "role": "assistant",
        "reasoning": "Hm.",
        "content": "Let me look.",
        "tool_calls": [
            {"id": city, "function": {"name": "get_weather", "arguments": json.dumps({"city": city})}}
            for city in ("Oslo", "Bern")
        ],
    },
    {"role": "tool", "tool_call_id": "Oslo", "content": "Rain"},
    {"role": "tool", "tool_call_id": "Bern", "content": "Sun"},
]


def engine_request(server, messages=({"role": "user", "content": "report()"},), **fields):
    """What the scripted engine was asked, through the chat route."""
    reply = server.ok("/v1/chat/completions", {"messages": list(messages), **fields})
    message = reply["choices"][0]["message"]
    return json.loads(message["content"])
