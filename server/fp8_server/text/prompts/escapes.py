"""Keeps the text of a special token, where a user or a tool wrote it, from becoming that token.

A tokenizer finds its added tokens first, and normalizes the text between them afterwards. So a mark is put inside such
text, and the normalizer is told to remove the mark. The rest of the prompt is tokenized exactly as before.
"""

import itertools
import re
import secrets
from collections.abc import Collection
from typing import Any

from tokenizers import normalizers

from fp8_server.text.errors import InputError, quoted
from fp8_server.text.vocabulary import Vocabulary

_AT_END = r"\s*\Z"


class Escaper:
    def __init__(self, vocabulary: Vocabulary, tokens: Collection[str]) -> None:
        self.mark = str(10**19 + secrets.randbelow(9 * 10**19))  # Digits pass through every filter of a template.
        self._vocabulary = vocabulary
        self._unchecked = set(tokens)
        self._pattern = re.compile(_any_of(sorted(tokens), is_root=True)) if tokens else None
        if tokens:
            tokenizer = vocabulary.tokenizer
            steps = [normalizers.Replace(self.mark, ""), tokenizer.normalizer]
            tokenizer.normalizer = normalizers.Sequence([step for step in steps if step is not None])

    def escape(self, value: Any) -> Any:
        """A copy of JSON data, with every string escaped."""
        match value:
            case str():
                return self._escape_text(value)
            case list():
                return [self.escape(each) for each in value]
            case dict():
                return {self.escape(key): self.escape(each) for key, each in value.items()}
        return value

    def unescape(self, text: str) -> str:
        return text.replace(self.mark, "")

    def _escape_text(self, text: str) -> str:
        pieces = []
        done = 0
        while self._pattern and (match := self._pattern.search(text, done)):
            self._check(match[0])
            pieces.append(text[done : match.start() + 1])
            done = match.start() + 1  # Another token may begin inside this one.
        return self.mark.join([*pieces, text[done:]])

    def _check(self, token: str) -> None:
        """The mark cannot part a single character, nor a token that is looked for after normalizing."""
        if token in self._unchecked:
            if self._vocabulary.added[token] in self._vocabulary.encode(token[0] + self.mark + token[1:], False):
                raise InputError(
                    f"a message holds {quoted(token)}, which this tokenizer can only read as a special token. "
                    "Remove it, or start the server with --special-tokens-in-messages."
                )
            self._unchecked.discard(token)


def _any_of(texts: list[str], is_root: bool = False) -> str:
    """A pattern for sorted texts, as a tree, so that a thousand cost no more than a few.

    It also matches a text's beginning at the end of a string, which a template might join to the next string.
    """
    if "" in texts:
        return ""
    groups = itertools.groupby(texts, key=lambda text: text[0])
    branches = [re.escape(first) + _any_of([text[1:] for text in group]) for first, group in groups]
    return f"(?:{'|'.join(branches if is_root else [*branches, _AT_END])})"
