import json

import numpy as np
import pydantic
import pytest
import torch

from formats import SCRIPTED
from fp8_server import LLM
from replies import CHAT_TOOLS

PLAIN = "<|im_start|>user\nPLAIN<|im_end|>\n<|im_start|>assistant\n"
NO_TOOLS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)


@pytest.fixture(scope="module")
def llm():
    with LLM(SCRIPTED, device="cpu", dtype="float32", max_total_tokens=1024, max_batch_total_tokens=8192) as llm:
        yield llm


def saying(text):
    return [{"role": "user", "content": text}]


def test_a_chat_calls_a_tool_and_its_message_can_be_sent_back(llm):
    (calling,) = llm.chat(saying("MIXED"), tools=CHAT_TOOLS)
    (call,) = calling.tool_calls
    history = [*saying("MIXED"), calling.message, {"role": "tool", "tool_call_id": call.id, "content": "21"}]
    (answer,) = llm.chat(history, tools=CHAT_TOOLS, prompt_logprobs=0)

    assert (calling.text, call.name, call.arguments) == ("Let me look.", "get_weather", {"city": "Oslo"})
    assert (calling.finish_reason, answer.finish_reason) == ("tool_calls", "eos_token")
    assert (answer.reasoning, answer.text) == ("The tool replied.", "It is 21 °C there.")
    assert call.text in "".join(token.text for token in answer.prompt_logprobs)


def test_each_conversation_has_its_own_settings(llm):
    class Shape(pydantic.BaseModel):
        answer: int = pydantic.Field(ge=43, le=43)

    own = [{"reasoning_effort": "none"}, {"schema": Shape}, {"stop": ("?",)}, {"max_new_tokens": 2}]
    results = llm.chat([saying(each) for each in ("THINK", "SHAPE", "PLAIN", "PLAIN")], 50, per_prompt=own)
    assert [(each.reasoning, each.text, each.finish_reason) for each in results] == [
        ("", "The answer is 42.", "eos_token"),
        ("JSON is wanted.", '{"answer": 43}', "eos_token"),
        ("", "Hello! Ça va", "stop_sequence"),
        ("", "He", "length"),
    ]


def test_a_template_without_a_format_picks_its_tool_by_a_grammar(llm):
    tools = [*CHAT_TOOLS, {"function": {"name": "get_time"}}]
    (result,) = llm.chat(saying("Hi"), chat_template=NO_TOOLS, tools=tools, tool_choice="required")
    assert json.dumps(result.tool_calls[0].arguments) in ("{}", '{"city": "Oslo"}', '{"city": "Z\\u00fcrich"}')


def test_logprobs_are_those_of_the_models_logits(llm):
    (result,) = llm.generate([PLAIN], 3, logprobs=2, prompt_logprobs=0, temperature=np.float32(2), top_k=np.int64(1))
    tokens = [*result.prompt_logprobs, *result.logprobs]
    token_ids = torch.tensor([token.id for token in tokens])
    wanted = llm.logits(token_ids.tolist()).log_softmax(-1)

    assert (tokens[0].logprob, result.text) == (None, "Hel")
    scores = torch.tensor([token.logprob for token in tokens[1:]])
    torch.testing.assert_close(scores, wanted[:-1].gather(1, token_ids[1:, None])[:, 0], rtol=0, atol=1e-3)
    assert [rival.id for rival in tokens[-1].top] == wanted[-2].topk(2).indices.tolist()


def test_prompts_take_stops_and_constraints_and_a_bar_shows_only_if_asked_for(llm, capsys):
    own = [{"stop": "lo"}, {"stop_token_ids": [ord("!")]}, {"guided_choice": ["Help"]}]
    results = llm.generate([PLAIN] * 3, per_prompt=own)
    assert [(each.text, each.finish_reason) for each in results] == [
        ("Hel", "stop_sequence"),
        ("Hello", "stop_token"),
        ("Help", "eos_token"),
    ]
    assert capsys.readouterr() == ("", "")
    llm.generate([PLAIN] * 2, 1, progress=True)
    assert "2/2" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "error", "complaint"),
    [
        ({"max_tokens": 1}, TypeError, "Use max_new_tokens"),
        ({"tools": []}, TypeError, "'tools'"),
        ({"min_p": 2}, ValueError, "`min_p`"),
        ({"logprobs": 1000}, ValueError, "`logprobs`"),
        ({"per_prompt": [{}, {}]}, ValueError, "2 entries for 1 prompts"),
        ({"per_prompt": [{"top_p": 0}]}, ValueError, "top_p is 0"),
        ({"schema": {"type": "word"}}, ValueError, "Invalid type"),
    ],
)
def test_a_bad_setting_is_named(llm, settings, error, complaint):
    with pytest.raises(error, match=complaint):
        llm.generate([PLAIN], **settings)
