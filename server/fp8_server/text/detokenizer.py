"""Token ids to text, a token at a time."""

from collections.abc import Callable, Sequence

from tokenizers import Tokenizer

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"  # What a part of a character decodes to.
_PROMPT_CONTEXT = 8
_MAX_HELD_TOKENS = 16


class Detokenizer:
    """Turns a continuation into text, a token at a time, in whole characters.

    A token's text depends on what precedes it (leading spaces, split characters), so each is decoded in a short
    window that starts with tokens whose text is already out. Under a byte-level decoder only split characters matter,
    so the window is empty between them, and `text_alone`, which the caller may cache, gives each token's text.
    """

    __slots__ = ("_context", "_decode", "_shown", "_text_alone", "_window")

    def __init__(
        self, tokenizer: Tokenizer, prompt_ids: Sequence[int], text_alone: Callable[[int], str] | None = None
    ) -> None:
        self._decode = tokenizer.decode
        self._text_alone = text_alone
        context = [] if text_alone else list(prompt_ids[-_PROMPT_CONTEXT:])
        while _INCOMPLETE in (text := self._decode(context)):
            del context[0]
        self._window = context
        self._context = len(context)  # Tokens of the window that are done with.
        self._shown = len(text)  # Characters of the window that are out.

    @property
    def is_context_free(self) -> bool:
        """Whether any next token's text is the one that it has alone."""
        return self._text_alone is not None and not self._window

    def push(self, token_id: int) -> str:
        """The text that this token adds: none for a special token, or for one that ends inside a character."""
        window = self._window
        if self._text_alone and not window and not (text := self._text_alone(token_id)).endswith(_INCOMPLETE):
            return text
        window.append(token_id)
        text = self._decode(window)
        if text.endswith(_INCOMPLETE):
            return "" if len(window) - self._context < _MAX_HELD_TOKENS else self._release(text)
        new = text[self._shown :]
        if text and not new:
            window.pop()  # As context, a token without text would cost the next one its leading space.
            return ""
        del window[: None if self._text_alone else self._context]
        self._context = len(window)
        self._shown = len(self._decode(window))
        return new

    def peek(self, token_id: int) -> str:
        """The text that this token would add, with U+FFFD for a part of a character."""
        if self._text_alone and not self._window:
            return self._text_alone(token_id)
        return self._decode([*self._window, token_id])[self._shown :]

    def flush(self) -> str:
        """After the last token: the text still held, without the character that was never completed."""
        return self._decode(self._window)[self._shown :].rstrip(_INCOMPLETE)

    def _release(self, text: str) -> str:
        """Bound the window in a run of invalid bytes. Only the last three bytes can still become a character."""
        new = text[self._shown : -1]
        del self._window[:-3]
        self._context = 0
        self._shown = max(len(self._decode(self._window)) - 1, 0)
        return new
