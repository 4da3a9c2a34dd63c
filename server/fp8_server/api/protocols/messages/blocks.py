"""The content blocks of a Messages request, and the chat messages that they stand for."""

import base64
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from fp8_server.text.prompts.messages import Message, call_of
from fp8_server.text.schema import Items, Schema, text_only
from fp8_server.text.tools import ToolName

_BILLING_HEADER = "x-anthropic-billing-header"  # Claude Code's. Its hash changes, which would defeat the prefix cache.
_CARRIED = "reasoning:"


def _refuse_media(block: Any) -> Any:
    if isinstance(block, dict) and block.get("type") in ("image", "document"):
        raise text_only(f"Leave out the `{block['type']}` block")
    return block


class _Block(Schema):
    without_effect: ClassVar[tuple[str, ...]] = ("cache_control",)


class TextBlock(_Block):
    without_effect = ("citations", "parsed_output")

    type: Literal["text"]
    text: str


class ThinkingBlock(_Block):
    without_effect = ("data",)  # Another server's, which only it can read.

    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str = ""

    @property
    def reasoning(self) -> str:
        if self.thinking or not self.signature.startswith(_CARRIED):
            return self.thinking
        try:
            return base64.b64decode(self.signature.removeprefix(_CARRIED)).decode()
        except ValueError:  # Any string serves as a signature.
            return ""


class ToolUseBlock(_Block):
    without_effect = ("caller",)

    type: Literal["tool_use"]
    id: str
    name: ToolName
    input: dict[str, Any]


class ToolReference(_Block):
    """What a client's own tool search has found."""

    type: Literal["tool_reference"]
    tool_name: ToolName

    @property
    def text(self) -> str:
        return f"The tool {self.tool_name} is available now."


ResultPart = Annotated[TextBlock | ToolReference, Field(discriminator="type"), BeforeValidator(_refuse_media)]


class ToolResultBlock(_Block):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Items[ResultPart] = ""
    is_error: bool = False

    def message(self) -> Message:
        text = f"Error: {text_of_blocks(self.content)}" if self.is_error else text_of_blocks(self.content)
        return Message(role="tool", content=text, tool_call_id=self.tool_use_id)


Block = Annotated[
    TextBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock,
    Field(discriminator="type"),
    BeforeValidator(_refuse_media),
]


class BlockMessage(Schema):
    role: Literal["user", "assistant", "system"]
    content: str | Items[Block]

    def messages(self) -> Iterator[Message]:
        """Results come first, so that they follow their calls."""
        blocks = [TextBlock(type="text", text=self.content)] if isinstance(self.content, str) else self.content
        results = [block.message() for block in blocks if isinstance(block, ToolResultBlock)]
        texts = [block for block in blocks if isinstance(block, TextBlock)]
        message = Message(
            role=self.role,
            content=system_text(texts) if self.role == "system" else text_of_blocks(texts),
            reasoning="\n".join(block.reasoning for block in blocks if isinstance(block, ThinkingBlock)),
            tool_calls=[call_of(each.id, each.name, each.input) for each in blocks if isinstance(each, ToolUseBlock)],
        )
        yield from results
        if message.content or message.tool_calls or not (results or self.role == "system"):
            yield message

    def tool_names(self) -> Iterator[str]:
        """Of the tools that it calls or has found."""
        for block in () if isinstance(self.content, str) else self.content:
            if isinstance(block, ToolUseBlock):
                yield block.name
            elif isinstance(block, ToolResultBlock) and not isinstance(block.content, str):
                yield from (part.tool_name for part in block.content if isinstance(part, ToolReference))


def text_of_blocks(content: str | Sequence[TextBlock | ToolReference]) -> str:
    return content if isinstance(content, str) else "\n".join(block.text for block in content)


def system_text(content: str | Sequence[TextBlock]) -> str:
    if isinstance(content, str):
        return content
    return text_of_blocks([block for block in content if not block.text.startswith(_BILLING_HEADER)])


def signature_of(hidden_reasoning: str) -> str:
    """Reasoning that the client does not want shown travels in the signature, so that later turns still have it."""
    return _CARRIED + base64.b64encode(hidden_reasoning.encode()).decode()
