"""A real model through the clients that people use."""

import json

import openai
import pydantic
import pytest
from huggingface_hub import InferenceClient, errors

from servers import Server

# The openai package marks its completions call as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The Eiffel Tower is in the city of"  # " Paris" leads by over 4 in logprob, so rounding cannot change it.
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
WEATHER = {
    "name": "get_weather",
    "description": "Get the weather in a city.",
    "parameters": {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]},
}


class Answer(pydantic.BaseModel):
    city: str = pydantic.Field(max_length=12)
    certain: bool


@pytest.fixture(scope="module")
def server():
    flags = "--model-id", MODEL, "--quantize", "fp8", "--max-total-tokens", 1024, "--max-batch-total-tokens", 8192
    with Server(*flags, "--api-key", "key", "--enable-prefill-logprobs") as server:
        yield server


@pytest.fixture
def hf(server):
    return InferenceClient(server.url, token="key")


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="key", max_retries=0) as client:
        yield client


def test_inference_client_gets_the_same_sensible_text_streamed_and_not(hf):
    whole = hf.text_generation(PROMPT, max_new_tokens=6, details=True, decoder_input_details=True, top_n_tokens=2)
    events = list(hf.text_generation(PROMPT, max_new_tokens=6, details=True, stream=True))

    assert whole.generated_text.startswith(f"{PROMPT} Paris")
    assert PROMPT + "".join(event.token.text for event in events) == events[-1].generated_text == whole.generated_text
    assert "".join(token.text for token in whole.details.prefill) == PROMPT
    assert [top[0]["logprob"] for top in whole.details.top_tokens] == [each.logprob for each in whole.details.tokens]
    assert events[-1].details.finish_reason == whole.details.finish_reason == "length"


def test_inference_client_follows_stops_and_grammars(hf):
    assert hf.text_generation(PROMPT, stop=["Paris"], max_new_tokens=6, return_full_text=False) == " Paris"
    grammar = {"type": "regex", "value": " (Lyon|Paris)!"}
    assert hf.text_generation(PROMPT, grammar=grammar, return_full_text=False) == " Paris!"


def test_inference_client_chats_and_gets_json(hf):
    chunks = hf.chat_completion(QUESTION, max_tokens=10, temperature=0, stream=True)
    assert "Paris" in "".join(chunk.choices[0].delta.content for chunk in chunks)
    wanted = {"type": "json_schema", "json_schema": {"name": "answer", "schema": Answer.model_json_schema()}}
    reply = hf.chat_completion(QUESTION, temperature=0, response_format=wanted)
    assert Answer.model_validate_json(reply.choices[0].message.content).city == "Paris"


def test_each_client_raises_its_own_exception_for_a_refusal(server, hf, client):
    with pytest.raises(errors.ValidationError, match="max_new_tokens"):
        hf.text_generation(PROMPT, max_new_tokens=1024)
    with pytest.raises(openai.UnprocessableEntityError) as refusal:
        client.completions.create(model="tgi", prompt=PROMPT, max_tokens=1024, stream=True)
    assert "max_tokens" in refusal.value.body
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").completions.create(model="tgi", prompt=PROMPT)


def test_openai_chats_streamed_and_not(client):
    (model,) = client.models.list().data
    request = {"model": model.id, "messages": QUESTION, "temperature": 0, "max_tokens": 10}
    whole = client.chat.completions.create(**request, logprobs=True, top_logprobs=2)
    *chunks, last = client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})

    assert model.id == MODEL
    assert "Paris" in whole.choices[0].message.content
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == whole.choices[0].message.content
    assert last.usage == whole.usage
    assert all(entry.top_logprobs[0].logprob == entry.logprob for entry in whole.choices[0].logprobs.content)


def test_openais_stream_helper_assembles_a_tool_call_that_can_be_sent_back(client):
    messages = [{"role": "user", "content": "What is the weather in Rome?"}]
    request = {"model": "tgi", "tools": [{"type": "function", "function": WEATHER}], "temperature": 0}
    with client.chat.completions.stream(messages=messages, tool_choice="required", **request) as stream:
        (choice,) = stream.get_final_completion().choices
    (call,) = choice.message.tool_calls

    assert (choice.finish_reason, choice.message.role, call.function.name) == ("tool_calls", "assistant", "get_weather")
    assert json.loads(call.function.arguments) in ({"city": "Paris"}, {"city": "Rome"})  # So small a model guesses.
    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}]
    follow_up = client.chat.completions.create(messages=messages, tool_choice="none", max_tokens=2, **request)
    assert follow_up.choices[0].message.content


def test_openai_parses_a_structured_reply(client):
    reply = client.chat.completions.parse(model="tgi", messages=QUESTION, temperature=0, response_format=Answer)
    assert reply.choices[0].message.parsed.city == "Paris"


def test_a_seed_repeats_its_n_different_samples_and_logit_bias_steers(client, server):
    def texts(**fields):
        return [choice.text for choice in client.completions.create(model="tgi", prompt=PROMPT, **fields).choices]

    first, again = (texts(n=2, seed=1, temperature=2, max_tokens=3) for _ in range(2))
    assert first == again
    assert first[0] != first[1]
    (paris,) = server.request("/tokenize", {"inputs": " Paris"}, {"authorization": "Bearer key"}).json
    assert texts(max_tokens=1, temperature=0, logit_bias={paris["id"]: -100}) != [" Paris"]


def test_echo_scoring_prefers_the_true_ending_and_marks_it_as_greedy(client):
    prompts = [f"{PROMPT} Paris", f"{PROMPT} Rome"]
    reply = client.completions.create(model="tgi", prompt=prompts, echo=True, logprobs=1, max_tokens=1, temperature=0)
    true, false = ((each.logprobs.token_logprobs[-2], each.logprobs.top_logprobs[-2]) for each in reply.choices)
    assert true[0] == max(true[1].values())
    assert false[0] < max(false[1].values())
