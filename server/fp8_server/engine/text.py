"""Between text and token ids. Importing this needs neither torch nor transformers."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"  # What a part of a character decodes to.
_PROMPT_CONTEXT = 8
_MAX_HELD_TOKENS = 16


def read_json_object(path: Path) -> dict[str, Any]:
    """One of the tokenizer's optional files; empty if it is absent."""
    if not path.is_file():
        return {}
    try:
        config = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise ValueError(f"{path} cannot be read: {error}. Download or export it again.") from error
    if not isinstance(config, dict):
        raise ValueError(f"{path} does not hold a JSON object. Download or export it again.")
    return config


def load_tokenizer(folder: str | Path) -> Tokenizer:
    path = Path(folder) / "tokenizer.json"
    if not path.is_file():
        raise ValueError(
            f"{folder} has no tokenizer.json. Copy it from the original model, or write it with "
            "transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(FOLDER)."
        )
    try:
        tokenizer = Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    except Exception as error:  # tokenizers raises the base class.
        raise ValueError(f"{path} cannot be read: {error}. Download or export it again.") from error
    # Calibration tools leave their own length limit in the file.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    _add_tokens_listed_only_in_config(tokenizer, read_json_object(path.with_name("tokenizer_config.json")))
    return tokenizer


def _add_tokens_listed_only_in_config(tokenizer: Tokenizer, config: dict[str, Any]) -> None:
    listed = config.get("added_tokens_decoder") or {}
    for key in sorted(listed, key=int):
        if tokenizer.id_to_token(int(key)) is None:
            names = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")
            tokenizer.add_tokens([AddedToken(**{name: listed[key][name] for name in names if name in listed[key]})])


class Detokenizer:
    """Turns a continuation into text, a token at a time, in whole characters.

    A token's text depends on what precedes it (leading spaces, split characters), so each is decoded in a short
    window that starts with tokens whose text is already out.
    """

    __slots__ = ("_context", "_decode", "_shown", "_window")

    def __init__(self, tokenizer: Tokenizer, prompt_ids: Sequence[int]) -> None:
        self._decode = tokenizer.decode
        context = list(prompt_ids[-_PROMPT_CONTEXT:])
        while _INCOMPLETE in (text := self._decode(context)):
            del context[0]
        self._window = context
        self._context = len(context)  # Tokens of the window that are done with.
        self._shown = len(text)  # Characters of the window that are out.

    def push(self, token_id: int) -> str:
        """The text that this token adds: none for a special token, or for one that ends inside a character."""
        window = self._window
        window.append(token_id)
        text = self._decode(window)
        if text.endswith(_INCOMPLETE):
            return "" if len(window) - self._context < _MAX_HELD_TOKENS else self._release(text)
        new = text[self._shown :]
        if text and not new:
            window.pop()  # As context, a token without text would cost the next one its leading space.
            return ""
        del window[: self._context]
        self._context, self._shown = len(window), len(self._decode(window))
        return new

    def peek(self, token_id: int) -> str:
        """The text that this token would add, with U+FFFD for a part of a character."""
        return self._decode([*self._window, token_id])[self._shown :]

    def flush(self) -> str:
        """After the last token: the text still held, without the character that was never completed."""
        return self._decode(self._window)[self._shown :].rstrip(_INCOMPLETE)

    def _release(self, text: str) -> str:
        """Bound the window in a run of invalid bytes. Only the last three bytes can still become a character."""
        new = text[self._shown : -1]
        del self._window[:-3]
        self._context, self._shown = 0, max(len(self._decode(self._window)) - 1, 0)
        return new
