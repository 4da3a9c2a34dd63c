"""From a conversation to its next turn, by the model's template and formats."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from fp8_server.engine.messages import Reasoning
from fp8_server.text import grammars
from fp8_server.text.conversation import Conversation
from fp8_server.text.errors import ChatTemplateError, InputError
from fp8_server.text.prompts import recognition
from fp8_server.text.prompts.escapes import Escaper
from fp8_server.text.prompts.fitting import Fitter
from fp8_server.text.prompts.messages import Message
from fp8_server.text.prompts.switches import Switches
from fp8_server.text.prompts.templates import ChatTemplate, ChatTemplates, Ending, Json
from fp8_server.text.replies import constraints
from fp8_server.text.replies.formats import CallFormat, ReasoningFormat
from fp8_server.text.replies.parser import ReplyShape, Shown
from fp8_server.text.replies.values import parameter_types
from fp8_server.text.tools import Tool, Toolbox, in_words
from fp8_server.text.turns import PickingTurn, Turn
from fp8_server.text.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

_RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template")
_SMALL_TALK = [{"role": role, "content": "Hello"} for role in ("user", "assistant", "user")]


@dataclass(frozen=True, slots=True)
class ChatOptions:
    template: str | None = None  # Jinja text, in place of the checkpoint's.
    variables: Mapping[str, Any] = field(default_factory=dict)
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    special_tokens_in_messages: bool = False


class _Dialect(NamedTuple):
    """What one template accepts, and what its model writes."""

    fitter: Fitter
    switches: Switches
    calls: CallFormat | None
    reasoning: ReasoningFormat | None
    call_markers: dict[int, str]  # The special tokens that the parser has to see.
    reasoning_markers: dict[int, str]


class ChatModel:
    """A checkpoint's side of a conversation. Once made, it reads no file."""

    def __init__(self, folder: str | Path, vocabulary: Vocabulary, options: ChatOptions) -> None:
        self._vocabulary = vocabulary
        self._options = options
        self._templates = ChatTemplates(folder, options.template)
        _check_variables(options.variables, "--default-chat-template-kwargs")
        if options.template and self._templates.faults:
            raise ValueError(f"Cannot start, since {self._templates.faults[0].rstrip('.')}. Correct it.")
        for fault in self._templates.faults:
            _warn(fault)
        self._dialects: dict[ChatTemplate, _Dialect] = {}
        markers = {text for text in vocabulary.specials.values() if text in vocabulary.added}
        for origin, template in self._templates.compiled.items():
            dialect = self._dialects[template] = self._learn(template)
            calls = dialect.calls.names[0] if dialect.calls else "by a grammar"
            reasoning = dialect.reasoning.opening if dialect.reasoning else "none"
            logger.info("Chat template: %s. Tool calls: %s. Reasoning: %s.", origin, calls, reasoning)
            if efforts := dialect.switches.efforts:
                logger.info("Reasoning efforts: %s. Another is read as the nearest of these.", ", ".join(efforts))
            _warn_of_faults(origin, dialect.fitter)
            markers |= self._turn_markers(origin, dialect)
        self.escaper = Escaper(vocabulary, () if options.special_tokens_in_messages else markers)

    def _learn(self, template: ChatTemplate) -> _Dialect:
        fitter = Fitter(template)
        calls = recognition.call_format(fitter, self._options.tool_call_parser)
        reasoning = recognition.reasoning_format(
            template.source, self._vocabulary.added, self._options.reasoning_parser
        )
        call_markers = self._specials_in(calls.fixed_texts() if calls else [])
        reasoning_markers = self._specials_in([reasoning.opening, reasoning.closing] if reasoning else [])
        return _Dialect(fitter, Switches(template), calls, reasoning, call_markers, reasoning_markers)

    def _specials_in(self, texts: list[str]) -> dict[int, str]:
        used = constraints.used_in(texts, self._vocabulary.added)
        return {token_id: text for text, token_id in used.items() if token_id in self._vocabulary.specials}

    def _turn_markers(self, origin: str, dialect: _Dialect) -> set[str]:
        """Some tokenizers do not call the tokens that open a turn special. This also tries the template out."""
        template = dialect.fitter.template
        try:
            text = template.render(_SMALL_TALK, [] if "tool_use" in origin else None, variables=self._options.variables)
        except ChatTemplateError as error:
            _warn(f"the chat template in {origin} fails on a simple conversation: {error}")
            return set()
        reasoning = (dialect.reasoning.opening, dialect.reasoning.closing) if dialect.reasoning else ()
        return constraints.used_in([text], self._vocabulary.added).keys() - set(reasoning)

    def render(self, conversation: Conversation) -> str:
        """The prompt, with the escaper's marks."""
        toolbox = conversation.toolbox
        dialect = self._dialect(bool(toolbox.tools))
        return self._render(conversation, toolbox.tools if dialect.calls or not toolbox.tools else toolbox.options())

    def prompt(self, conversation: Conversation) -> list[int]:
        return self._encode(conversation, self.render(conversation))

    def _encode(self, conversation: Conversation, text: str) -> list[int]:
        token_ids = self._vocabulary.encode(text, conversation.add_special_tokens)
        return token_ids[-conversation.truncate :] if conversation.truncate else token_ids

    def turn(self, conversation: Conversation) -> Turn:
        """Renders, tokenizes and compiles, so it can take a while."""
        answer = conversation.answer.grammar(self._vocabulary) if conversation.answer else None
        toolbox = conversation.toolbox
        if not toolbox.tools or self._dialect(for_tools=True).calls:
            return self._native_turn(conversation, answer)
        in_words_only = cache(partial(self._native_turn, replace(conversation, toolbox=Toolbox([])), answer))
        return PickingTurn(self.prompt(conversation), toolbox, in_words_only, self._vocabulary)

    def _dialect(self, for_tools: bool) -> _Dialect:
        return self._dialects[self._templates.get(for_tools)]

    def _render(self, conversation: Conversation, tools: list[Tool]) -> str:
        dialect = self._dialect(bool(tools))
        fitter = dialect.fitter
        messages = list(conversation.messages)
        if tools and not fitter.knows_tools:
            messages = _with_instruction(messages, in_words(tools, conversation.tool_prompt, dialect.calls), dialect)
        listed = fitter.tools(tools) if tools and fitter.knows_tools else None
        escape = self.escaper.escape
        variables = {**self._options.variables, **escape(_variables(conversation, dialect))}
        try:
            fitted = escape(fitter.fit(messages, listed))
            return fitter.template.render(fitted, escape(listed), conversation.resolved_ending(), variables)
        except ChatTemplateError as error:
            raise ChatTemplateError(self.escaper.unescape(str(error))) from None

    def _native_turn(self, conversation: Conversation, answer: str | None) -> Turn:
        toolbox = conversation.toolbox
        dialect = self._dialect(bool(toolbox.tools))
        text = self.render(conversation)
        calls = dialect.calls if toolbox.tools else None
        envelope = dialect.reasoning.envelope if dialect.reasoning else None
        if envelope and conversation.resolved_ending() is not Ending.CONTINUED:
            grammar = constraints.for_messages(envelope, calls, toolbox, answer, self._vocabulary.added)
        else:
            grammar = constraints.for_calls(calls, toolbox, answer, self._vocabulary.added) if calls else answer
        is_bound = answer is not None or (calls is not None and not toolbox.may_decline)
        is_in_text = conversation.shown is Shown.IN_TEXT
        # Where reasoning would stay in the text, a grammar that binds the text leaves no room for any.
        opened = None if is_bound and is_in_text else _reasoning_state(conversation, text, dialect.reasoning)
        reasoning = None if opened is None else dialect.reasoning
        if reasoning and grammar and is_bound and not envelope:
            grammar = grammars.after_newlines(grammar)
        shape = ReplyShape(
            reasoning,
            opened=bool(opened),
            shown=conversation.shown,
            calls=calls,
            tools={tool.function.name: parameter_types(tool.function.parameters) for tool in toolbox.tools},
            single_call=not toolbox.parallel,
            bound=is_bound,
            markers=(dialect.call_markers if calls else {})
            | (dialect.reasoning_markers if reasoning or envelope else {}),
            envelope=envelope,
        )
        for_engine = None
        if reasoning and (grammar or conversation.thinking_budget is not None):
            opening, closing = (self._vocabulary.encode(each, False) for each in (reasoning.opening, reasoning.closing))
            for_engine = Reasoning(tuple(opening), tuple(closing), bool(opened), conversation.thinking_budget)
        needs_parser = calls or envelope or (reasoning and not is_in_text)
        return Turn(self._encode(conversation, text), grammar, shape if needs_parser else None, for_engine)


def _warn(fault: str) -> None:
    logger.warning("Chats may fail, since %s. Use --chat-template to replace it.", fault.rstrip("."))


def _warn_of_faults(origin: str, fitter: Fitter) -> None:
    for name in fitter.template.unknown_filters:
        _warn(f"the chat template in {origin} uses the unknown filter {name!r}")
    if "tool_calls" in fitter.template.source and not fitter.sample_call:
        _warn(f"the chat template in {origin} cannot write earlier tool calls, which go in as JSON text instead")


def _check_variables(variables: Mapping[str, Any], origin: str) -> None:
    for name in _RESERVED_VARIABLES:
        if name in variables:
            raise InputError(f"{origin} cannot set `{name}`")


def _variables(conversation: Conversation, dialect: _Dialect) -> Json:
    _check_variables(conversation.variables, "`chat_template_kwargs`")
    given = dict(conversation.variables)
    if conversation.documents:
        if "documents" not in dialect.fitter.template.variables:
            raise InputError("`documents`: this model's chat template has no place for them. Put them in a message.")
        given.setdefault("documents", conversation.documents)
    return dialect.switches.variables(conversation.effort, conversation.thinking, given)


def _with_instruction(messages: list[Message], instruction: str, dialect: _Dialect) -> list[Message]:
    """A model that was trained on tools reads them in the system message. Any other needs them near the end."""
    if dialect.calls and messages[0].role not in ("system", "developer"):
        return [Message(role="system", content=instruction), *messages]
    askers = [index for index, message in enumerate(messages) if message.role != "assistant"]
    index = 0 if dialect.calls else max(askers, default=len(messages) - 1)
    messages[index] = messages[index].model_copy(update={"content": f"{messages[index].text}\n\n{instruction}"})
    return messages


def _reasoning_state(conversation: Conversation, prompt: str, markers: ReasoningFormat | None) -> bool | None:
    """Whether the prompt has opened the reasoning. None if the reply can have none."""
    if markers is None:
        return None
    begun = conversation.messages[-1].text if conversation.resolved_ending() is Ending.CONTINUED else ""
    if begun.strip():
        return True if begun.rfind(markers.opening) > begun.rfind(markers.closing) else None
    end = prompt[-1000:].rstrip()
    if end.endswith(markers.closing):
        return None
    return end.endswith((markers.opening, markers.opening + markers.label.rstrip()))
