"""A Messages request, and the conversation that it stands for."""

import json
from typing import Annotated, Any, Literal

from pydantic import Field

from fp8_server.api.http.bodies import Body
from fp8_server.api.http.errors import ApiError, ContextError, Refusal, invalid
from fp8_server.api.protocols.messages.blocks import BlockMessage, TextBlock, system_text
from fp8_server.api.protocols.tgi import Adapter
from fp8_server.conventions import Conventions
from fp8_server.text.conversation import Conversation
from fp8_server.text.fields.answers import json_answer
from fp8_server.text.fields.prompts import Effort, TemplateFields, ThinkingBudget
from fp8_server.text.fields.sampling import SamplingFields
from fp8_server.text.prompts.messages import Message
from fp8_server.text.schema import Items, LeftOut, Schema, StopText, TokenCount, refused
from fp8_server.text.tools import Tool, Toolbox, ToolName, named_tool

_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    424: "api_error",
    429: "rate_limit_error",
}
_OWN_TOOLS = "This server runs no tools. Declare each one with an `input_schema`, and run it on the client"


def anthropic_refusal(error: ApiError) -> Refusal:
    status = 400 if error.status == 422 else error.status
    message = error.cause
    if isinstance(error, ContextError):
        message = f"prompt is too long: {error.tokens} tokens > {error.limit} maximum"
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    return Refusal(status, {"type": "error", "error": {"type": kind, "message": message}})


class ToolDefinition(Schema):
    without_effect = ("cache_control", "eager_input_streaming")

    type: Annotated[Any, refused(_OWN_TOOLS, "custom")] = None
    name: ToolName
    description: str | None = None
    input_schema: dict[str, Any]
    input_examples: Items[dict[str, Any]] = Field(default=[])
    strict: bool = False
    defer_loading: bool = Field(default=False, description="Show it only once a `tool_reference` names it.")

    def as_function(self) -> Tool:
        examples = [f"Example: {json.dumps(each, ensure_ascii=False)}" for each in self.input_examples]
        description = "\n".join([self.description or "", *examples]) if examples else self.description
        return Tool.of(self.name, description, self.input_schema, self.strict)


class ToolUse(Schema):
    type: Literal["auto", "any", "tool", "none"]
    name: ToolName | None = None
    disable_parallel_tool_use: bool = False

    def toolbox(self, tools: list[Tool]) -> Toolbox:
        if self.type != "tool":
            return Toolbox(tools, "required" if self.type == "any" else self.type, not self.disable_parallel_tool_use)
        if self.name is None:
            raise invalid("`tool_choice.name` is required")
        return Toolbox(tools, named_tool(self.name))


class Thinking(Schema):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: ThinkingBudget | None = None
    display: str | None = Field(default=None, description="`omitted` leaves the text of thinking blocks empty.")


class OutputFormat(Schema):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputConfig(Schema):
    effort: Effort | None = None
    format: OutputFormat | None = None


class CountTokensBody(Body, SamplingFields, TemplateFields):
    without_effect = ("cache_control", "context_management", "inference_geo", "metadata", "service_tier", "speed")

    model: str | None = Field(default=None, description="Any value is accepted.")
    messages: Items[BlockMessage] = Field(min_length=1, examples=[[{"role": "user", "content": "What is FP8?"}]])
    system: str | Items[TextBlock] = ""
    tools: Items[ToolDefinition] = Field(default=[])
    tool_choice: ToolUse = Field(default_factory=lambda: ToolUse(type="auto"))
    thinking: Thinking | None = None
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    output_format: OutputFormat | None = Field(default=None, description="The older name of `output_config.format`.")
    stop: Items[StopText] = Field(default=[], alias="stop_sequences")

    adapter_id: Adapter = None
    container: Annotated[Any, refused(_OWN_TOOLS)] = None
    mcp_servers: Annotated[Any, refused(_OWN_TOOLS)] = None
    prompt_logprobs: Annotated[Any, refused("Use /v1/chat/completions", zero_asks=True)] = None
    kv_transfer_params: LeftOut = None

    @classmethod
    def refusal(cls, error: ApiError, conventions: Conventions) -> Refusal:
        return anthropic_refusal(error)

    def conversation(self) -> Conversation:
        messages = [message for each in self.messages for message in each.messages()]
        if system := system_text(self.system):
            messages.insert(0, Message(role="system", content=system))
        if not messages:
            raise invalid("`messages` holds no text")
        named = {self.tool_choice.name, *(name for each in self.messages for name in each.tool_names())}
        wanted = self.output_config.format or self.output_format
        thinking = self.thinking
        budget = thinking.budget_tokens if thinking else None
        return Conversation(
            messages,
            self.tool_choice.toolbox(
                [tool.as_function() for tool in self.tools if not tool.defer_loading or tool.name in named]
            ),
            json_answer(wanted.json_schema) if wanted else None,
            variables=self.chat_template_kwargs,
            effort=self.output_config.effort,
            thinking=thinking.type != "disabled" if thinking else None,
            thinking_budget=self.thinking_token_budget if budget is None else budget,
        )


class MessagesBody(CountTokensBody):
    max_tokens: TokenCount = Field(description="Lowered to the room that is left.", examples=[20])
    stream: bool = False
