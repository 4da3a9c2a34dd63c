"""A Responses request, and the conversation that it stands for."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

from fp8_server.api.http.errors import invalid
from fp8_server.api.protocols.openai import BOOKKEEPING, OpenAiErrorsBody
from fp8_server.api.protocols.responses.items import InputItem, MessageItem, ToolsItem, is_unfinished, messages_of
from fp8_server.api.protocols.responses.tools import DeclaredTool, Offered, ToolChoice, chat_choice
from fp8_server.api.protocols.tgi import Adapter
from fp8_server.text.conversation import Conversation
from fp8_server.text.fields.answers import Answer, AnswerFields, json_answer
from fp8_server.text.fields.prompts import Effort, TemplateFields
from fp8_server.text.fields.sampling import SamplingFields
from fp8_server.text.prompts.messages import Message
from fp8_server.text.prompts.templates import Ending
from fp8_server.text.replies.parser import Shown
from fp8_server.text.schema import Items, LeftOut, Schema, TokenCount, refused
from fp8_server.text.tools import Toolbox

_STATELESS = "This server stores nothing. Send the whole conversation in `input`"
_NOT_SHORTENED = "Shorten `input` on the client"


class ReasoningOptions(Schema):
    without_effect = ("summary", "generate_summary", "context")  # The reasoning itself is sent, not a summary.

    effort: Effort | None = None


class TextFormat(Schema):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    json_schema: dict[str, Any] | None = Field(default=None, alias="schema")


class TextOptions(Schema):
    without_effect = ("verbosity",)

    format: TextFormat = Field(default_factory=lambda: TextFormat(type="text"))


class ResponsesBody(OpenAiErrorsBody, SamplingFields, AnswerFields, TemplateFields):
    without_effect = (*BOOKKEEPING, "client_metadata", "max_tool_calls", "prompt_cache_options", "stream_options")

    model: str | None = Field(default=None, description="Any value is accepted.")
    input: str | Annotated[Items[InputItem], Field(min_length=1)] = Field(examples=["What is FP8?"])
    instructions: str | None = None
    max_output_tokens: TokenCount | None = Field(default=None, description="At most the room left.", examples=[20])
    stream: bool = False
    tools: Items[DeclaredTool] = Field(default=[])
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions = Field(default_factory=ReasoningOptions)
    include_reasoning: bool = True
    text: TextOptions = Field(default_factory=TextOptions)
    include: Items[str] = Field(default=[])
    top_logprobs: int = Field(default=0, ge=0, lt=2**32)
    request_id: str | None = Field(default=None, max_length=128)

    adapter_id: Adapter = None
    previous_response_id: Annotated[Any, refused(_STATELESS)] = None
    conversation: Annotated[Any, refused(_STATELESS)] = None
    prompt: Annotated[Any, refused(_STATELESS)] = None
    background: Annotated[Any, refused("Wait for the reply, or stream it")] = None
    truncation: Annotated[Any, refused(_NOT_SHORTENED, "disabled")] = None
    context_management: Annotated[Any, refused(_NOT_SHORTENED)] = None
    prompt_logprobs: Annotated[Any, refused("Use /v1/chat/completions", zero_asks=True)] = None
    moderation: LeftOut = None
    kv_transfer_params: LeftOut = None

    @property
    def alternatives(self) -> int | None:
        """How many to list for each token of the text. None if no logprobs are wanted."""
        return self.top_logprobs if self.top_logprobs or "message.output_text.logprobs" in self.include else None

    def declared_tools(self) -> list[DeclaredTool]:
        items = [] if isinstance(self.input, str) else self.input
        return [*self.tools, *(tool for item in items if isinstance(item, ToolsItem) for tool in item.tools)]

    def as_conversation(self, offered: Mapping[str, Offered]) -> Conversation:
        items = [MessageItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        messages = messages_of(items)
        if self.instructions:
            messages.insert(0, Message(role="system", content=self.instructions))
        if not messages:
            raise invalid("`input` holds no message")
        functions = [each.function for each in offered.values()]
        return Conversation(
            messages,
            Toolbox(functions, chat_choice(self.tool_choice), self.parallel_tool_calls),
            self._answer(),
            Ending.CONTINUED if is_unfinished(items[-1]) else Ending.NEW_REPLY,
            variables=self.chat_template_kwargs,
            effort=self.reasoning.effort,
            thinking_budget=self.thinking_token_budget,
            shown=Shown.APART if self.include_reasoning else Shown.NOWHERE,
        )

    def _answer(self) -> Answer | None:
        wanted = self.text.format
        if wanted.type == "text":
            return self.answer()
        if self.answer():
            raise invalid("`text.format` cannot be used together with another form of answer. Keep one.")
        if wanted.type == "json_schema" and wanted.json_schema is None:
            raise invalid("`text.format.schema` is required")
        return json_answer(wanted.json_schema)
