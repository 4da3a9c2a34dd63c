"""A small chat template for each format of tool calls. They spell a call as the families' own templates do."""

# ruff: noqa: RUF001

from typing import NamedTuple

from tokenizers import AddedToken

from checkpoints import CHECKPOINTS
from fp8_loaders.files.tokenizer import load_tokenizer
from fp8_server.text.chat import ChatModel, ChatOptions
from fp8_server.text.vocabulary import Vocabulary

SCRIPTED = CHECKPOINTS / "chat" / "scripted"

_FRAME = """\
{% macro bare(v) %}{{ v if v is string else v | tojson }}{% endmacro %}\
{% macro python(v) %}{{ v | tojson if v is mapping or (v is sequence and v is not string) else v }}{% endmacro %}\
{% macro quoted(v) %}{% if v is string %}<|"|>{{ v }}<|"|>\
{% elif v is mapping %}{{ '{' }}{% for k, each in v | dictsort %}{{ k }}:{{ quoted(each) }}\
{{ '' if loop.last else ',' }}{% endfor %}}\
{% elif v is sequence %}[{% for each in v %}{{ quoted(each) }}{{ '' if loop.last else ',' }}{% endfor %}]\
{% else %}{{ v | tojson }}{% endif %}{% endmacro %}\
{% if tools %}<|im_start|>system LEAD {{ tools | tojson }}<|im_end|>{% endif %}\
{% for message in messages %}<|im_start|>{{ message.role }}:{{ message.content or '' }}\
{% if message.tool_calls %}OPENING{% for call in message.tool_calls %}\
{% set name = call.function.name %}{% set args = call.function.arguments %}\
{% if not loop.first %}BETWEEN{% endif %}CALL{% endfor %}CLOSING{% endif %}<|im_end|>{% endfor %}\
{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"""
_JSON = """{{ {'name': name, 'arguments': args} | tojson }}"""


class Family(NamedTuple):
    call: str
    opening: str = ""
    between: str = ""
    closing: str = ""
    markers: tuple[str, ...] = ()  # Its tokenizer's special tokens.
    lead: str = ""

    @property
    def template(self):
        source = _FRAME
        parts = {"LEAD": self.lead, "OPENING": self.opening, "BETWEEN": self.between, "CLOSING": self.closing}
        source = source.replace("CALL{", self.call + "{")
        for name, text in parts.items():
            source = source.replace(name, text)
        return source.replace("\n", "{{ '\\n' }}")

    def model(self, folder, template=None):
        tokenizer = load_tokenizer(SCRIPTED)
        tokenizer.add_special_tokens([AddedToken(marker, normalized=False) for marker in self.markers])
        tokenizer.save(str(folder / "tokenizer.json"))
        vocabulary = Vocabulary(folder)
        return ChatModel(folder, vocabulary, ChatOptions(template or self.template)), vocabulary


def _each(argument):
    return "{% for k, v in args.items() %}" + argument + "{% endfor %}"


def _dsml(block, space=""):
    tag = f"｜DSML｜{space}"
    value = """name="{{ k }}" string="{{ (v is string) | tojson }}">{{ bare(v) }}"""
    call = f'<{tag}invoke name="{{{{ name }}}}">\n' + _each(f"<{tag}parameter {value}</{tag}parameter>\n")
    return Family(f"{call}</{tag}invoke>", f"<{tag}{block}>\n", "\n", f"\n</{tag}{block}>", ("｜DSML｜",))


def _deepseek(middle, between):
    markers = tuple(f"<｜tool▁{name}｜>" for name in ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end"))
    return Family(markers[1] + middle + markers[3], markers[0], between, markers[4], markers)


_GLM_MARKERS = ("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
_KIMI = tuple(
    f"<|tool_{name}|>"
    for name in ("calls_section_begin", "call_begin", "call_argument_begin", "call_end", "calls_section_end")
)
ATEM_CALL = '<atem:invoke name="{{ name }}">\n'
ATEM_CALL += _each('<atem:parameter name="{{ k }}">{{ bare(v) }}</atem:parameter>\n') + "</atem:invoke>"

FAMILIES = {
    "qwen3_coder": Family(
        "<tool_call>\n<function={{ name }}>\n"
        + _each("<parameter={{ k }}>\n{{ python(v) }}\n</parameter>\n")
        + "</function>\n</tool_call>",
        between="\n",
    ),
    "glm45": Family(
        "<tool_call>{{ name }}\n"
        + _each("<arg_key>{{ k }}</arg_key>\n<arg_value>{{ bare(v) }}</arg_value>\n")
        + "</tool_call>",
        between="\n",
        markers=_GLM_MARKERS,
    ),
    "glm47": Family(
        "<tool_call>{{ name }}"
        + _each("<arg_key>{{ k }}</arg_key><arg_value>{{ bare(v) }}</arg_value>")
        + "</tool_call>",
        markers=_GLM_MARKERS,
    ),
    "minimax_m2": Family(
        '<invoke name="{{ name }}">\n' + _each('<parameter name="{{ k }}">{{ bare(v) }}</parameter>\n') + "</invoke>",
        "<minimax:tool_call>\n",
        "\n",
        "\n</minimax:tool_call>",
        ("<minimax:tool_call>", "</minimax:tool_call>"),
    ),
    "muse_glimmer": Family(ATEM_CALL, "<atem:function_calls>\n", "\n", "\n</atem:function_calls>"),
    "deepseek_v32": _dsml("function_calls"),
    "deepseek_v4": _dsml("tool_calls"),
    "deepseek_v41": _dsml("calls", " "),
    "deepseek_v3": _deepseek("function<｜tool▁sep｜>{{ name }}\n```json\n{{ '' + args }}\n```", "\n"),
    "deepseek_v31": _deepseek("{{ name }}<｜tool▁sep｜>{{ args | tojson }}", ""),
    "kimi_k2": Family(
        f"{_KIMI[1]}{{{{ call.id }}}}{_KIMI[2]}{{{{ args | tojson }}}}{_KIMI[3]}", _KIMI[0], "", _KIMI[4], _KIMI
    ),
    "gemma4": Family(
        "<|tool_call>call:{{ name }}{{ quoted(args) }}<tool_call|>",
        closing="<|tool_response>",
        markers=("<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_response>"),
    ),
    "mistral": Family("[TOOL_CALLS]{{ name }}[ARGS]{{ args | tojson }}", markers=("[TOOL_CALLS]", "[ARGS]")),
    "mistral_list": Family(_JSON, "[TOOL_CALLS][", ", ", "]", ("[TOOL_CALLS]",)),
    "nemotron_json": Family(_JSON, "<TOOLCALL>[", ", ", "]</TOOLCALL>"),
    "minimax": Family(_JSON, "<tool_calls>\n", "\n", "\n</tool_calls>"),
    "hermes": Family(f"<tool_call>\n{_JSON}\n</tool_call>", between="\n"),
    "llama3_json": Family(_JSON.replace("'arguments'", "'parameters'"), lead="Environment: ipython"),
}
