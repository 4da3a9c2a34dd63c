"""A checkpoint's tokenizer, and which of its tokens are never shown as text."""

from collections.abc import Sequence
from pathlib import Path

from fp8_loaders.files.tokenizer import load_tokenizer
from fp8_server.engine.messages import Logprobs
from fp8_server.text.detokenizer import Detokenizer
from fp8_server.text.events import Scored


class Vocabulary:
    def __init__(self, folder: str | Path) -> None:
        self.tokenizer = load_tokenizer(folder)
        added = self.tokenizer.get_added_tokens_decoder()
        self.specials = {token_id: token.content for token_id, token in added.items() if token.special}

    def mark_special(self, token_ids: Sequence[int]) -> None:
        self.specials |= {token_id: self.tokenizer.id_to_token(token_id) or "" for token_id in token_ids}

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # Only the batch methods let go of the interpreter's lock.
        return self.tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def score(self, detokenizer: Detokenizer, token_id: int, logprobs: Logprobs | None) -> Scored:
        """Name a token and its rivals, and move the detokenizer past it."""
        specials = self.specials
        top = [
            Scored(rival, specials[rival] if rival in specials else detokenizer.peek(rival), value, rival in specials)
            for rival, value in (logprobs.top if logprobs else ())
        ]
        text = specials[token_id] if token_id in specials else detokenizer.push(token_id)
        return Scored(token_id, text, logprobs.chosen if logprobs else None, token_id in specials, top)
