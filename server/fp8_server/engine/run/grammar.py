"""Which tokens a grammar allows next."""

import copy
import json
import os
import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer
from llguidance.numpy import consume_token_par, fill_next_token_bitmask_par
from numpy.typing import NDArray

from fp8_loaders.files.tokenizer import read_tokenizer

STACK_BYTES = 64 << 20
COMPILING_THREADS = 4
MOST_IDLE_MATCHERS = 256
# A matcher's lexer grows with each text that it reads, and has a limit that no request should inherit half spent.
MOST_USES = 16
# Otherwise llguidance tokenizes the text that a grammar dictates, and allows those tokens alone. A tokenizer turns
# some texts into special tokens and normalizes others, and then the grammar rejects its own tokens.
_ANY_SPELLING = '\n%llguidance {"no_forcing": true}\n'


def enlarge_thread_stacks() -> None:
    """Call before threads that compile or follow grammars start. It costs address space, not memory.

    llguidance recurses in native code, some 6 KB for each level of a schema, and an overflow would kill the process.
    """
    threading.stack_size(STACK_BYTES)
    os.environ.setdefault("RUST_MIN_STACK", str(STACK_BYTES))


class GrammarError(ValueError):
    """A grammar cannot be compiled or followed. Ends one request."""


class Matcher:
    """One request's place in its grammar.

    Copies of an `LLMatcher` share a lexer behind a lock, so that they would fill their masks one at a time. That is why
    each running request has a compiled grammar to itself, which it hands on when it ends.
    """

    def __init__(self, grammar: str, compiled: LLMatcher) -> None:
        self.grammar = grammar
        self.uses = 0
        self._compiled = compiled
        self.restart()
        self.check()

    def restart(self) -> None:
        self.state = self._compiled.deep_copy()

    def fork(self) -> Self:
        """Not every grammar can be rolled back, so drafts advance a copy."""
        forked = copy.copy(self)
        forked.state = self.state.deep_copy()
        return forked

    def accept(self, token_id: int) -> None:
        self.state.consume_token(token_id)
        self.check()

    def accept_if_allowed(self, token_id: int) -> bool:
        return bool(self.state.try_consume_tokens([token_id]))

    def check(self) -> None:
        if self.state.is_error():
            raise GrammarError(f"The grammar failed: {self.state.get_error().splitlines()[0][:500]}")


class Grammars:
    """Compiles grammars on threads of its own, so that the engine's loop goes on, and follows many at once."""

    def __init__(self, folder: str | Path, vocab_size: int, eos_token_ids: Sequence[int]) -> None:
        self._vocab_size = vocab_size
        self._eos_token_ids = list(eos_token_ids)
        self._threads = ThreadPoolExecutor(COMPILING_THREADS, thread_name_prefix="grammar")
        self._idle: deque[Matcher] = deque(maxlen=MOST_IDLE_MATCHERS)
        # The files are read now, since they may be gone later, and a fault in them waits for the first grammar. So does
        # parsing them: that holds the interpreter's lock, and would lengthen the start on any thread.
        self._files = self._threads.submit(read_tokenizer, folder)
        wait([self._files])

    def compile(self, grammar: str) -> Future[Matcher]:
        matcher = next((idle for idle in reversed(self._idle) if idle.grammar == grammar), None)
        if matcher is None:
            return self._threads.submit(_compile, grammar, self._tokenizer)
        self._idle.remove(matcher)
        ready: Future[Matcher] = Future()
        ready.set_result(matcher)
        return ready

    def recycle(self, matcher: Matcher) -> None:
        """Keep the matcher of a request that has ended, for the next with the same grammar."""
        matcher.uses += 1
        if matcher.uses < MOST_USES and not matcher.state.is_error():
            matcher.restart()
            self._idle.append(matcher)

    def accept(self, tokens: dict[Matcher, int]) -> None:
        """Advance each matcher by its token, in parallel. `Matcher.check` tells of a failure."""
        consume_token_par(self._executor, [(matcher.state, token) for matcher, token in tokens.items()])

    @property
    def mask_words(self) -> int:
        """Known once a grammar has compiled. The tokenizer may have more tokens than the model."""
        return -(-self._tokenizer.result().vocab_size // 32)

    def fill(self, rows: dict[Matcher, int], masks: NDArray[np.int32]) -> None:
        """Write what each matcher allows to its row of `masks` [rows, mask_words], in parallel."""
        fill_next_token_bitmask_par(self._executor, [(matcher.state, row) for matcher, row in rows.items()], masks)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    @cached_property
    def _executor(self) -> LLExecutor:
        return LLExecutor()

    @cached_property
    def _tokenizer(self) -> Future[LLTokenizer]:
        return self._threads.submit(self._parse_tokenizer)

    def _parse_tokenizer(self) -> LLTokenizer:
        if not self._eos_token_ids:
            raise GrammarError("Grammars need an end-of-sequence token. Set eos_token_id in generation_config.json.")
        try:
            parse = self._files.result()
            tokenizer = parse()
            # These end the reply, so they cannot spell text, even where the tokenizer takes them for ordinary ones.
            tokenizer.add_special_tokens(list(filter(None, map(tokenizer.id_to_token, self._eos_token_ids))))
            size = max(self._vocab_size, tokenizer.get_vocab_size())
            return LLTokenizer(tokenizer.to_str(), n_vocab=size, eos_token=self._eos_token_ids)
        except ValueError as error:
            raise GrammarError(f"Grammars do not work with this model's tokenizer: {error}") from error


def _compile(grammar: str, tokenizer: Future[LLTokenizer]) -> Matcher:
    limits = LLParserLimits(verbose_errors=False)
    return Matcher(grammar, LLMatcher(tokenizer.result(), _with_any_spelling(grammar), log_level=0, limits=limits))


def _with_any_spelling(grammar: str) -> str:
    """A grammar is Lark, or a JSON list of parts, each of them Lark or a schema. Only Lark takes options."""
    if not grammar.lstrip().startswith("{"):
        return grammar + _ANY_SPELLING
    try:
        listed = json.loads(grammar)
        first = listed["grammars"][0]
        lark = first.get("lark_grammar") or f"start: %json {json.dumps(first.pop('json_schema'))}"
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise GrammarError(f"The grammar is neither Lark nor llguidance's list of grammars: {error!r}") from error
    first["lark_grammar"] = lark + _ANY_SPELLING
    return json.dumps(listed)
