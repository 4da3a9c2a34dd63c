"""Which tokens a grammar allows next."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from fp8_loaders.files.tokenizer import load_tokenizer


def enlarge_thread_stacks() -> None:
    """Call before threads that compile grammars start. It costs address space, not memory.

    llguidance recurses in native code, some 6 KB for each level of a schema, and an overflow would kill the process.
    """
    threading.stack_size(64 << 20)


class GrammarError(ValueError):
    """A grammar cannot be compiled or followed. Ends one request."""


class Matcher:
    """One request's place in its grammar."""

    def __init__(self, matcher: LLMatcher, vocab_size: int) -> None:
        self._matcher = matcher
        self._vocab_size = vocab_size
        self._check()

    def allowed(self) -> NDArray[np.int32]:
        """A bitmask [ceil(vocab_size / 32)]: token t is allowed if bit t % 32 of word t // 32 is set."""
        words = np.frombuffer(self._matcher.compute_bitmask(), dtype=np.uint32)[: -(-self._vocab_size // 32)].copy()
        self._check()
        if used := self._vocab_size % 32:
            words[-1] &= (1 << used) - 1  # The tokenizer may know more tokens than the model.
        if not words.any():
            raise GrammarError("The grammar cannot be continued with any token of this model.")
        return words.view(np.int32)

    def accept(self, token_id: int) -> None:
        self._matcher.consume_token(token_id)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise GrammarError(f"The grammar failed: {self._matcher.get_error().splitlines()[0][:500]}")


class Grammars:
    """Compiles grammars on a thread of its own, so that the engine's loop goes on meanwhile."""

    def __init__(self, folder: str | Path, vocab_size: int, eos_token_ids: Sequence[int]) -> None:
        self._folder = folder
        self._vocab_size = vocab_size
        self._eos_token_ids = list(eos_token_ids)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="grammar")

    def compile(self, grammar: str) -> Future[Matcher]:
        return self._thread.submit(self._compile, grammar)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _compile(self, grammar: str) -> Matcher:
        limits = LLParserLimits(verbose_errors=False)
        return Matcher(LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits), self._vocab_size)

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        if not self._eos_token_ids:
            raise GrammarError("Grammars need an end-of-sequence token. Set eos_token_id in generation_config.json.")
        try:
            tokenizer = load_tokenizer(self._folder)
            size = max(self._vocab_size, tokenizer.get_vocab_size())
            return LLTokenizer(tokenizer.to_str(), n_vocab=size, eos_token=self._eos_token_ids)
        except ValueError as error:
            raise GrammarError(f"Grammars do not work with this model's tokenizer: {error}") from error
