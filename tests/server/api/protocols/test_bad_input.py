import json
import socket

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fp8_server.api.protocols import chat, completions, messages, responses, tgi

GENERATE, COMPLETE, CHAT = "/generate", "/v1/completions", "/v1/chat/completions"
TOOL = {"type": "function", "function": {"name": "f"}}


def generating(path=GENERATE, **parameters):
    return path, {"inputs": "say(x)", "parameters": parameters}


def completing(**fields):
    return COMPLETE, {"prompt": "say(x)"} | fields


def chatting(**fields):
    return CHAT, {"messages": [{"role": "user", "content": "say(x)"}]} | fields


def responding(**fields):
    return "/v1/responses", {"input": "say(x)", "max_output_tokens": 3} | fields


def messaging(**fields):
    return "/v1/messages", chatting(**fields)[1]


def with_schema(schema):
    return generating(grammar={"type": "json", "value": schema})


REFUSALS = [
    (400, "not valid JSON", (GENERATE, b'{"inputs": ')),
    (400, "not valid JSON", (GENERATE, b"")),
    (400, "not valid JSON", (GENERATE, b'{"inputs": "\xff"}')),
    (400, "not valid JSON", (GENERATE, {"inputs": "\ud800"})),
    (400, "not valid JSON", ("/tokenize", {"inputs": "\udc00"})),
    (400, "not valid JSON", generating(temperature=float("nan"))),
    (400, "not valid JSON", (COMPLETE, b'{"prompt": "x", "seed": ' + b"9" * 100_000 + b"}")),
    (400, "recursion limit", (GENERATE, b'{"inputs": "x", "junk": ' + b"[" * 500_000)),
    (413, "--payload-limit", (GENERATE, {"inputs": "x" * 2_000_000})),
    (422, "JSON object", (GENERATE, b"[]")),
    (422, "finite", (COMPLETE, b'{"prompt": "x", "temperature": 1e999}')),
    (422, "`inputs` is required", (GENERATE, {})),
    (422, "`inputs`", (GENERATE, {"inputs": ""})),
    (422, "`inputs`", (GENERATE, {"inputs": 5})),
    (422, "may have 4095 tokens. Given: 4096", ("/generate_stream", {"inputs": "x" * 4096})),
    (422, "`parameters.temperature`", generating(temperature=0)),
    (422, "`parameters.temperature`", generating(temperature=1e300)),
    (422, "`parameters.top_p`", generating(top_p=1.0)),
    (422, "`parameters.typical_p`", generating(typical_p=0)),
    (422, "`parameters.top_k`", generating(top_k=0)),
    (422, "`parameters.max_new_tokens`", generating(max_new_tokens=0)),
    (422, "`parameters.max_new_tokens`", generating(max_new_tokens=10**30)),
    (422, "`parameters.max_new_tokens`", generating(max_new_tokens=True)),
    (422, "`parameters.repetition_penalty`", generating(repetition_penalty=1e-300)),
    (422, "`parameters.frequency_penalty`", generating(frequency_penalty=2.5)),
    (422, "`parameters.seed`", generating(seed=2**64)),
    (422, "`parameters.stop.0`", generating(stop=["x" * 1025])),
    (422, "--max-stop-sequences", generating(stop=[*"abcde"])),
    (422, "--max-top-n-tokens", generating(top_n_tokens=6)),
    (422, "`truncate`", generating(truncate=4096)),
    (422, "--max-best-of", generating(best_of=3, do_sample=True)),
    (422, "needs sampling", generating(best_of=2)),
    (422, "`seed`", generating(best_of=2, do_sample=True, seed=0)),
    (422, "cannot be streamed", generating("/generate_stream", best_of=2, do_sample=True)),
    (422, "cannot be streamed", generating("/generate_stream", decoder_input_details=True)),
    (422, "unclosed group", generating(grammar={"type": "regex", "value": "(a"})),
    (422, "10000 characters", generating(grammar={"type": "regex", "value": "a" * 10_001})),
    (422, "must be a string", generating(grammar={"type": "regex", "value": {}})),
    (422, "Invalid type: word", with_schema({"type": "word"})),
    (422, "not valid JSON", with_schema("[" * 50_000)),
    (422, "not valid JSON", with_schema('{"const": "\\ud800"}')),
    (422, "100000 characters", with_schema({"enum": list(range(100_000))})),
    (422, "2000 objects", with_schema({"properties": {str(name): {} for name in range(2000)}})),
    (422, "token id 263", completing(prompt=[1, 263])),
    (422, "token id -1", completing(prompt=[[1], [-1]])),
    (422, "ids go from 0 to 262", completing(prompt=[10**40])),
    (422, "`prompt.1`", completing(prompt=[1, "a"])),
    (422, "empty", completing(prompt=[])),
    (422, "no tokens", completing(prompt=[[]])),
    (422, "--max-client-batch-size", completing(prompt=["x"] * 5)),
    (422, "--max-concurrent-requests", completing(prompt=["x"] * 2, n=65)),
    (422, "`suffix`", completing(suffix="x")),
    (422, "--max-stop-sequences", completing(stop=["x"] * 17)),
    (422, "--max-top-n-tokens", completing(logprobs=6)),
    (422, "cannot be streamed", completing(echo=True, logprobs=1, stream=True)),
    (422, "token id 263", completing(logit_bias={"263": 1})),
    (422, "must be token ids", completing(logit_bias={"²": 1})),
    (422, "-100 to 100", completing(logit_bias={"1": 101})),
    (422, "`messages`", chatting(messages=[])),
    (422, "`messages.0.content.0.type`", chatting(messages=[{"role": "user", "content": [{"type": "image_url"}]}])),
    (422, "{name, schema}", chatting(response_format={"type": "json_schema"})),
    (422, "Tool error: `tool_choice` names 'g'", chatting(tools=[TOOL], tool_choice="g")),
    (422, "Tool error: `tool_choice` is `required`", chatting(tool_choice="required")),
    (422, "Tool error: two tools", chatting(tools=[TOOL, TOOL])),
    (
        422,
        "Invalid type",
        chatting(tools=[{"function": {"name": "f", "strict": True, "parameters": {"type": "word"}}}]),
    ),
    (404, "`adapter_id`", chatting(adapter_id="x")),
]


@pytest.mark.parametrize(("status", "complaint", "call"), REFUSALS, ids=[complaint for _, complaint, _ in REFUSALS])
def test_bad_input_is_refused_in_tgis_shape_with_its_cause(scripted_server, status, complaint, call):
    reply = scripted_server.request(*call)
    assert reply.status == status
    assert complaint in reply.json["error"]
    assert len(reply.text) < 700
    if not complaint.startswith("Tool error"):
        assert reply.json["error"].startswith("Input validation error: ")
    assert reply.json["error_type"] == ("tool_error" if complaint.startswith("Tool error") else "validation")


def test_a_chunked_body_is_refused_as_soon_as_it_passes_the_limit(scripted_server):
    with socket.create_connection(("127.0.0.1", scripted_server.port), timeout=60) as client:
        client.sendall(b"POST /generate HTTP/1.1\r\nhost: x\r\ntransfer-encoding: chunked\r\n\r\n")
        client.sendall((b"10000\r\n" + b" " * 0x10000 + b"\r\n") * 31)  # And never the closing chunk.
        assert client.recv(100).startswith(b"HTTP/1.1 413")


def test_the_deepest_schema_that_the_limits_allow_crashes_neither_process(scripted_server):
    links = {str(link): {"items": {"items": {"items": {"$ref": f"#/$defs/{link + 1}"}}}} for link in range(499)}
    path, body = with_schema({"$defs": links | {"499": {}}, "$ref": "#/$defs/0"})
    assert scripted_server.ok(path, body | {"inputs": "say([])"}) == {"generated_text": "[]"}


def test_a_schema_cannot_make_the_server_fetch_anything(scripted_server):
    with socket.create_server(("127.0.0.1", 0)) as bait:
        reply = scripted_server.request(*with_schema({"$ref": f"http://127.0.0.1:{bait.getsockname()[1]}/schema"}))
        bait.setblocking(False)
        with pytest.raises(BlockingIOError):
            bait.accept()
    assert reply.status == 422


WORDS = st.sampled_from(["type", "value", "function", "name", "role", "content", "json", "regex", "$ref", "properties"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.integers(-1, 3) | st.floats() | st.text(max_size=5) | WORDS,
    lambda values: st.lists(values, max_size=3) | st.dictionaries(WORDS, values, max_size=3),
    max_leaves=6,
)


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (generating, tgi.Parameters),
        (completing, completions.CompletionBody),
        (chatting, chat.ChatBody),
        pytest.param(responding, responses.ResponsesBody, marks=pytest.mark.slow),
        pytest.param(messaging, messages.MessagesBody, marks=pytest.mark.slow),
    ],
)
@settings(max_examples=200)
@given(data=st.data())
def test_no_value_in_any_field_gets_a_500(scripted_server, build, shape, data):
    fields = data.draw(st.dictionaries(st.sampled_from(list(shape.model_fields)), VALUES, min_size=1, max_size=2))
    path, body = build(**{"max_tokens": 3} | fields)
    reply = scripted_server.request(path, json.dumps(body))
    assert reply.status in (200, 400, 422, 424), reply.text
