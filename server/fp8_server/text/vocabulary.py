"""A checkpoint's tokenizer, and which of its tokens are never shown as text."""

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path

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
        # Both run for every token, and hold at most one entry for each id.
        self._text_alone = cache(lambda token_id: self.tokenizer.decode([token_id]))
        self.bytes_as_json = cache(lambda token_id: f"[{','.join(map(str, self.bytes_of(token_id)))}]")

    def detokenizer(self, prompt_ids: Sequence[int]) -> Detokenizer:
        ignores_context = isinstance(self.tokenizer.decoder, decoders.ByteLevel)
        return Detokenizer(self.tokenizer, prompt_ids, self._text_alone if ignores_context else None)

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
        peek = detokenizer.peek
        new = tuple.__new__  # A named tuple's own constructor is written in Python, and takes twice as long.
        top = [
            Scored(rival, specials[rival], value, True)
            if rival in specials
            else new(Scored, (rival, peek(rival), value, False, (), 1))
            for rival, value in (logprobs.top if logprobs else ())
        ]
        text = specials[token_id] if token_id in specials else detokenizer.push(token_id)
        if logprobs is None:
            return Scored(token_id, text, None, token_id in specials)
        return Scored(token_id, text, logprobs.chosen, token_id in specials, top, logprobs.rank)
