"""All that rules tokens out, joined into one mask for each row: grammars, reasoning, lists of tokens, `min_tokens`."""

import copy
from collections.abc import Collection, Iterable
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from fp8_server.engine.messages import Request
from fp8_server.engine.options import EngineInfo
from fp8_server.engine.run.grammar import Grammars, Matcher
from fp8_server.engine.run.reasoning import Phase, ReasoningTracker
from fp8_server.engine.run.sampling.rules import Masks

Mask = NDArray[np.uint8]  # Token t is allowed if bit t % 8 of byte t // 8 is set.


def is_constrained(request: Request) -> bool:
    sampling = request.sampling
    has_budget = request.reasoning is not None and request.reasoning.budget is not None
    lists_tokens = sampling.allowed_token_ids is not None or bool(sampling.bad_words)
    return sampling.grammar is not None or has_budget or lists_tokens or request.min_tokens > 0


class Constraint:
    """What one request may draw next."""

    def __init__(self, request: Request, matcher: Matcher | None, info: EngineInfo) -> None:
        self.matcher = matcher
        self._eos_token_ids = info.eos_token_ids
        self._reasoning = ReasoningTracker(request.reasoning) if request.reasoning else None
        self._could_be_answer = True  # While reasoning is undecided: whether the grammar allows the reply so far.
        self._tokens_to_go = request.min_tokens
        endings = (*info.eos_token_ids, *request.stop_token_ids)
        self._without_endings = ~_mask_of(endings, info.vocab_size) if request.min_tokens > 0 else None
        self._banned_after: dict[tuple[int, ...], set[int]] = {}
        for word in request.sampling.bad_words:
            self._banned_after.setdefault(tuple(word[:-1]), set()).add(word[-1])
        self._listed = _listed_mask(request.sampling.allowed_token_ids, self._banned_after.pop((), ()), info.vocab_size)
        self._prefix_lengths = sorted({len(prefix) for prefix in self._banned_after})
        self._recent: tuple[int, ...] = ()
        self._dead_end = False

    @property
    def follows_grammar(self) -> bool:
        """Whether the next mask begins as the matcher's."""
        reasoning = self._reasoning
        if self.matcher is None or self._dead_end:
            return False
        return reasoning is None or (reasoning.phase is Phase.UNDECIDED and self._could_be_answer)

    @property
    def needs_mask(self) -> bool:
        return (
            self.matcher is not None
            or self._listed is not None
            or self._tokens_to_go > 0
            or bool(self._banned_after)
            or (self._reasoning is not None and self._reasoning.must_close)
        )

    def advance(self, token: int) -> Matcher | None:
        """Returns the matcher if it has yet to accept this token, so that the caller can advance many at once."""
        self._tokens_to_go -= 1
        if self._prefix_lengths:
            self._recent = (*self._recent, token)[-self._prefix_lengths[-1] :]
        if self._reasoning is None:
            return self.matcher
        self._reasoning.advance(token)
        match self._reasoning.phase:
            case Phase.UNDECIDED if self.matcher:
                self._could_be_answer = self._could_be_answer and self.matcher.accept_if_allowed(token)
            case Phase.CLOSED:
                self._reasoning = None
                if self.matcher:
                    self.matcher.restart()  # It may have taken the opening marker's first tokens for the answer's.
            case Phase.SKIPPED:
                self._reasoning = None
                return self.matcher
        return None

    def after(self, draft: int) -> Self:
        """A copy that has gone on with a draft. One that the grammar forbids is never drawn, so nothing follows it."""
        if self._dead_end:
            return self
        forked = copy.copy(self)
        forked.matcher = self.matcher and self.matcher.fork()
        forked._reasoning = copy.copy(self._reasoning)
        if (matcher := forked.advance(draft)) and not matcher.accept_if_allowed(draft):
            forked._dead_end = True
        return forked

    def complete(self, mask: Mask) -> None:
        """`mask` holds what the matcher allows if this `follows_grammar`, and is blank otherwise."""
        reasoning = self._reasoning
        if self._dead_end or (self.matcher and self.matcher.state.is_error()):
            mask.fill(0)
            return
        if reasoning is not None and reasoning.must_close:
            _allow(mask, reasoning.awaited_token)
            return
        if self.matcher is None:
            mask.fill(0xFF)
        elif reasoning is not None and reasoning.phase is Phase.UNDECIDED:
            _allow(mask, reasoning.awaited_token)
        elif reasoning is not None:
            mask.fill(0xFF)
            _forbid(mask, self._eos_token_ids)  # The answer that the grammar promises is still to come.
        if self._listed is not None:
            mask[: len(self._listed)] &= self._listed
        for length in self._prefix_lengths:
            _forbid(mask, self._banned_after.get(self._recent[-length:], ()))
        if self._without_endings is not None and self._tokens_to_go > 0:
            going_on = mask[: len(self._without_endings)] & self._without_endings
            if going_on.any():
                mask[: len(going_on)] = going_on


def fill_masks(constraints: dict[int, Constraint], grammars: Grammars, vocab_size: int, pinned: bool) -> Masks:
    """The masks for these rows."""
    matchers = {
        each.matcher: index for index, each in enumerate(constraints.values()) if each.matcher and each.follows_grammar
    }
    width = grammars.mask_words if matchers else -(-vocab_size // 32)
    # New for each step: torch lends pinned memory out again only after the copy from it has ended.
    words = torch.empty((len(constraints), width), dtype=torch.int32, pin_memory=pinned)
    if matchers:
        grammars.fill(matchers, words.numpy())
    for constraint, mask in zip(constraints.values(), words.numpy().view(np.uint8), strict=True):
        if constraint.matcher not in matchers:
            mask.fill(0)
        constraint.complete(mask)
    return Masks(list(constraints), words)


def _listed_mask(allowed: Collection[int] | None, banned: Collection[int], vocab_size: int) -> Mask | None:
    if allowed is not None:
        return _mask_of(set(allowed).difference(banned), vocab_size)
    return ~_mask_of(banned, vocab_size) if banned else None


def _mask_of(tokens: Iterable[int], vocab_size: int) -> Mask:
    flags = np.zeros(vocab_size, np.bool_)
    flags[[token for token in tokens if token < vocab_size]] = True
    return np.packbits(flags, bitorder="little")


def _allow(mask: Mask, token: int) -> None:
    mask[token // 8] |= 1 << token % 8


def _forbid(mask: Mask, tokens: Iterable[int]) -> None:
    for token in tokens:
        if token // 8 < len(mask):
            mask[token // 8] &= 0xFF ^ (1 << token % 8)
