import json

import pytest
from transformers import PreTrainedTokenizerFast

from checkpoints import CHECKPOINTS
from fp8_server.api.http.errors import as_api_error
from fp8_server.text.errors import ChatTemplateError
from fp8_server.text.prompts.templates import ChatTemplates, Ending

# Every helper and whitespace rule that published templates lean on.
TEMPLATE = """{{ bos_token }}
{% if tools is not none %}
    {% for tool in tools %}
{{ tool | tojson }}{{ tool | tojson(indent=2) }}{{ tool | tojson(separators=(",", ":"), sort_keys=true) }}
    {% endfor %}
{% endif %}
{% set seen = namespace(count=0) %}
{{ strftime_now("%%") }}{{ documents }}{{ unknown }}
{% for message in messages %}
    {% if message.role == "skip" %}{% continue %}{% endif %}
    {% set seen.count = seen.count + 1 %}
[{{ seen.count }} {{ message.role }}]{% generation %}{{ message.content FILTER }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}[assistant]{% endif %}
"""
TOOLS = [{"type": "function", "function": {"name": "é<b>", "parameters": {"z": 1, "a": "'"}}}]
MESSAGES = [{"role": "skip", "content": "x"}, {"role": "user", "content": " {{ 7*7 }} <é> "}]


def template_in(folder, source=None, for_tools=False, **config):
    if source:
        (folder / "chat_template.jinja").write_text(source)
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return ChatTemplates(folder).get(for_tools)


@pytest.mark.parametrize("trim", ["", "| trim"])
@pytest.mark.parametrize("tools", [None, TOOLS])
@pytest.mark.parametrize("last", [[], [{"role": "assistant", "content": "It is "}]])
def test_prompts_are_what_transformers_renders(tmp_path, trim, tools, last):
    source, tokens = TEMPLATE.replace("FILTER", trim), {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
    theirs = PreTrainedTokenizerFast(tokenizer_file=str(CHECKPOINTS / "base-bf16" / "tokenizer.json"), **tokens)
    ending = {"add_generation_prompt": not last, "continue_final_message": bool(last)}
    wanted = theirs.apply_chat_template(MESSAGES + last, tools=tools, chat_template=source, tokenize=False, **ending)

    ours = template_in(tmp_path, source, bos_token={"content": "<|im_start|>"}, eos_token="<|im_end|>")

    assert ours.render(MESSAGES + last, tools, Ending.CONTINUED if last else Ending.NEW_REPLY) == wanted
    assert "tools" in ours.variables


def test_named_templates_in_the_config_are_chosen_by_use(tmp_path):
    named = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]
    assert template_in(tmp_path, chat_template=named).render(MESSAGES) == "plain"
    assert template_in(tmp_path, for_tools=True, chat_template=named).render(MESSAGES) == "tools"
    assert "tools" not in template_in(tmp_path, for_tools=True, chat_template="no tools here").variables


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        (None, "no chat template"),
        ("{% if %}", "cannot be loaded"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.__class__.__mro__[1].__subclasses__() }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ 1 // 0 }}", "zero"),
    ],
)
def test_a_missing_broken_or_prying_template_is_a_template_error(tmp_path, source, complaint):
    with pytest.raises(ChatTemplateError, match=complaint) as caught:
        template_in(tmp_path, source).render(MESSAGES)
    refusal = as_api_error(caught.value)
    assert (refusal.status, refusal.kind) == (422, "template_error")
