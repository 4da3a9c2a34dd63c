"""How a text or a conversation becomes a prompt."""

from typing import Annotated, Any, Literal

from pydantic import Field

from fp8_server.conventions import Conventions
from fp8_server.text.conversation import Conversation
from fp8_server.text.errors import InputError
from fp8_server.text.fields.answers import Answer
from fp8_server.text.prompts.messages import Message
from fp8_server.text.prompts.templates import Ending
from fp8_server.text.replies.parser import Shown
from fp8_server.text.schema import Items, Schema, TokenCount, refused
from fp8_server.text.tools import Tool, Toolbox, ToolChoice

Effort = Annotated[str, Field(min_length=1, max_length=32)]
ThinkingBudget = Annotated[int, Field(ge=0, lt=2**32)]


class PromptFields(Schema):
    add_special_tokens: bool = True
    truncate_prompt_tokens: TokenCount | Literal[-1] | None = Field(
        default=None, description="Keep this many of the prompt's last tokens. -1 keeps as many as fit."
    )
    truncation_side: Annotated[Any, refused("The end of a prompt is kept", "left")] = None

    def kept_tokens(self, room: int) -> int | None:
        return max(room, 1) if self.truncate_prompt_tokens == -1 else self.truncate_prompt_tokens


class TemplateFields(Schema):
    chat_template_kwargs: dict[str, Any] = Field(default={}, description="Variables for the chat template.")
    thinking_token_budget: ThinkingBudget | None = None
    chat_template: Annotated[Any, refused("Start the server with --chat-template")] = None


class ChatFields(PromptFields, TemplateFields):
    messages: Items[Message] = Field(min_length=1, examples=[[{"role": "user", "content": "What is FP8?"}]])
    tools: Items[Tool] = Field(default=[])
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool | None = None
    tool_prompt: str | None = Field(default=None, description="Introduces the tools, if the chat template does not.")
    reasoning_effort: Effort | None = None
    include_reasoning: bool | None = None
    documents: Items[dict[str, Any]] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    add_special_tokens: bool = False
    functions: Annotated[Any, refused("Send `tools`")] = None
    function_call: Annotated[Any, refused("Send `tool_choice`", "none")] = None

    def conversation(self, conventions: Conventions, room: int, answer: Answer | None = None) -> Conversation:
        """`room` is the most tokens that the prompt can have."""
        parallel = conventions.parallel_tool_calls if self.parallel_tool_calls is None else self.parallel_tool_calls
        return Conversation(
            self.messages,
            Toolbox(self.tools, self.tool_choice, parallel),
            answer,
            self._ending(),
            variables=self.chat_template_kwargs,
            documents=self.documents,
            effort=self.reasoning_effort,
            thinking_budget=self.thinking_token_budget,
            shown=self._shown(conventions),
            tool_prompt=self.tool_prompt,
            add_special_tokens=self.add_special_tokens,
            truncate=self.kept_tokens(room),
        )

    def _ending(self) -> Ending | None:
        if self.continue_final_message:
            if self.add_generation_prompt:
                raise InputError("`continue_final_message` and `add_generation_prompt` cannot both be true")
            return Ending.CONTINUED
        if self.add_generation_prompt is False:
            return Ending.NOTHING
        return Ending.NEW_REPLY if self.add_generation_prompt or self.continue_final_message is False else None

    def _shown(self, conventions: Conventions) -> Shown:
        if self.include_reasoning is None:
            return Shown.APART if conventions.splits_reasoning else Shown.IN_TEXT
        return Shown.APART if self.include_reasoning else Shown.NOWHERE
