"""A checkpoint's tokenizer, and which of its tokens are never shown as text."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from tokenizers import decoders

from fp8_loaders.files.tokenizer import load_tokenizer
from fp8_server.engine.messages import Logprobs
from fp8_server.text.detokenizer import Detokenizer
from fp8_server.text.events import Scored

# A byte-level vocabulary spells a printable byte as itself, and numbers the others from U+0100 on.
_PRINTABLE = (*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100))
_UNPRINTABLE = dict(enumerate((byte for byte in range(256) if byte not in _PRINTABLE), 0x100))
_ONE_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


class Vocabulary:
    def __init__(self, folder: str | Path) -> None:
        self.tokenizer = load_tokenizer(folder)
        added = self.tokenizer.get_added_tokens_decoder()
        self.added = {token.content: token_id for token_id, token in added.items()}
        self.specials = {token_id: token.content for token_id, token in added.items() if token.special}
        self._is_byte_level = "ByteLevel" in repr(self.tokenizer.decoder)
        # It runs for every token, and holds at most one entry for each id.
        self.text_alone = cache(lambda token_id: self.tokenizer.decode([token_id]))

    def detokenizer(self, prompt_ids: Sequence[int]) -> Detokenizer:
        ignores_context = isinstance(self.tokenizer.decoder, decoders.ByteLevel)
        return Detokenizer(self.tokenizer, prompt_ids, self.text_alone if ignores_context else None)

    def mark_special(self, token_ids: Sequence[int]) -> None:
        self.specials |= {token_id: self.tokenizer.id_to_token(token_id) or "" for token_id in token_ids}

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # Only the batch methods let go of the interpreter's lock.
        return self.tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def decode(self, token_ids: list[int]) -> str:
        """With special tokens."""
        return self.tokenizer.decode_batch([token_ids], skip_special_tokens=False)[0]

    def bytes_of(self, token_id: int) -> bytes:
        """A token's own bytes, which may be a part of a character."""
        spelling = self.tokenizer.id_to_token(token_id) or ""
        if spelling in self.added:
            return spelling.encode()
        if self._is_byte_level:
            return spelling.translate(_UNPRINTABLE).encode("latin-1", errors="replace")
        if byte := _ONE_BYTE.fullmatch(spelling):
            return bytes.fromhex(byte[1])
        return spelling.replace("▁", " ").encode()

    def spellings(self, word: str) -> set[tuple[int, ...]]:
        """A word's tokens at the start of a text, and after a space."""
        bare = word.lstrip()
        runs = (tuple(self.encode(text, add_special_tokens=False)) for text in (bare or word, f" {bare}"))
        return {run for run in runs if run}

    def score(self, detokenizer: Detokenizer, token_id: int, logprobs: Logprobs | None) -> Scored:
        """Name a token and its rivals, and move the detokenizer past it."""
        specials = self.specials
        top: Sequence[Scored] = ()
        if logprobs and logprobs.packed_top:
            top = Rivals(logprobs, self) if detokenizer.is_context_free else self.named(logprobs, detokenizer.peek)
        is_special = token_id in specials
        text = specials[token_id] if is_special else detokenizer.push(token_id)
        if logprobs is None:
            return Scored(token_id, text, None, is_special)
        return tuple.__new__(Scored, (token_id, text, logprobs.chosen, is_special, top, logprobs.rank))

    def named(self, logprobs: Logprobs, text_of: Callable[[int], str]) -> list[Scored]:
        """The alternatives with their texts."""
        specials = self.specials
        new = tuple.__new__  # A named tuple's own constructor is written in Python, and takes twice as long.
        return [
            Scored(rival, specials[rival], value, True)
            if rival in specials
            else new(Scored, (rival, text_of(rival), value, False, (), 1))
            for rival, value in logprobs.top
        ]


class Rivals(Sequence[Scored]):
    """Alternatives whose texts depend on their ids alone, named only when read. A chat's stream needs just the ids."""

    __slots__ = ("_vocabulary", "logprobs")

    def __init__(self, logprobs: Logprobs, vocabulary: Vocabulary) -> None:
        self.logprobs = logprobs
        self._vocabulary = vocabulary

    def __iter__(self) -> Iterator[Scored]:
        return iter(self._vocabulary.named(self.logprobs, self._vocabulary.text_alone))

    def __getitem__(self, index: Any) -> Any:
        return [*self][index]

    def __len__(self) -> int:
        return self.logprobs.top_count
