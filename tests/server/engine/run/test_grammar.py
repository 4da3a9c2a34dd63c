import contextlib

import numpy as np
import pytest
from llguidance import LLMatcher
from tokenizers import Tokenizer, models

from checkpoints import CHECKPOINTS
from fp8_server.engine.run.grammar import GrammarError, Grammars


def matcher_for(pattern, vocab_size=260, eos=(258,), folder=CHECKPOINTS / "base-bf16"):
    with contextlib.closing(Grammars(folder, vocab_size, eos)) as grammars:
        return grammars.compile(LLMatcher.grammar_from_regex(pattern)).result()


def allowed(matcher):
    return np.flatnonzero(np.unpackbits(matcher.allowed().view(np.uint8), bitorder="little")).tolist()


def test_a_matcher_allows_what_may_come_next_and_then_every_end_token():
    matcher = matcher_for("[ab]c?", eos=(256, 258))
    assert allowed(matcher) == [ord("a"), ord("b")]
    matcher.accept(ord("b"))
    assert allowed(matcher) == [ord("c"), 256, 258]


@pytest.mark.parametrize("vocab_size", [259, 288, 320])
def test_the_mask_has_the_size_of_the_models_vocabulary_not_the_tokenizers(vocab_size):
    mask = matcher_for(".*", vocab_size).allowed()
    assert (mask.dtype, mask.shape) == (np.int32, (-(-vocab_size // 32),))


def test_a_token_that_the_grammar_forbids_is_an_error():
    with pytest.raises(GrammarError):
        matcher_for("a").accept(ord("b"))


def test_a_bad_grammar_fails_its_future():
    with pytest.raises(GrammarError, match="invalid regex"):
        matcher_for("(a")


def test_a_model_that_cannot_follow_grammars_says_why(tmp_path):
    with pytest.raises(GrammarError, match="end-of-sequence"):
        matcher_for("a", eos=())
    Tokenizer(models.WordLevel({"a": 0, "b": 1}, unk_token="b")).save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(GrammarError, match="this model's tokenizer"):
        matcher_for("a", 2, (1,), tmp_path)
