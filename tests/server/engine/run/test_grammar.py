import contextlib
import json

import numpy as np
import pytest
from llguidance import LLMatcher
from tokenizers import AddedToken, Tokenizer, models, normalizers

from checkpoints import CHECKPOINTS
from fp8_loaders.files.tokenizer import load_tokenizer
from fp8_server.engine.run.grammar import MOST_USES, GrammarError, Grammars

BYTE_LEVEL = CHECKPOINTS / "base-bf16"


def matcher_for(pattern, vocab_size=260, eos=(258,), folder=BYTE_LEVEL):
    with contextlib.closing(Grammars(folder, vocab_size, eos)) as grammars:
        return grammars.compile(LLMatcher.grammar_from_regex(pattern)).result()


@pytest.fixture
def grammars():
    with contextlib.closing(Grammars(BYTE_LEVEL, 260, (256, 258))) as grammars:
        yield grammars


def allowed(grammars, *matchers):
    masks = np.empty((len(matchers), grammars.mask_words), np.int32)
    grammars.fill({matcher: row for row, matcher in enumerate(matchers)}, masks)
    return [np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist() for mask in masks]


def test_each_matcher_allows_what_may_come_next_and_then_every_end_token(grammars):
    first, second = (grammars.compile(LLMatcher.grammar_from_regex("ac?|bd")).result() for _ in range(2))
    assert allowed(grammars, first, second) == [[ord("a"), ord("b")]] * 2
    grammars.accept({first: ord("a"), second: ord("b")})
    assert allowed(grammars, first, second) == [[ord("c"), 256, 258], [ord("d")]]


@pytest.mark.parametrize("vocab_size", [259, 288, 320])
def test_the_mask_covers_the_models_vocabulary_whatever_the_tokenizers(vocab_size):
    with contextlib.closing(Grammars(BYTE_LEVEL, vocab_size, [258])) as grammars:
        (tokens,) = allowed(grammars, grammars.compile("start: /./").result())
        assert (grammars.mask_words, max(tokens) < 256) == (-(-vocab_size // 32), True)


def test_a_matcher_serves_one_request_at_a_time_each_from_the_start_until_it_retires(grammars):
    matcher = grammars.compile('start: "ab"').result()
    for _ in range(MOST_USES - 1):
        matcher.accept(ord("a"))
        grammars.recycle(matcher)
        assert grammars.compile('start: "b"').result() is not matcher
        assert grammars.compile('start: "ab"').result() is matcher
        assert grammars.compile('start: "ab"').result() is not matcher
    grammars.recycle(matcher)
    assert grammars.compile('start: "ab"').result() is not matcher


@pytest.mark.parametrize("text", ["<tool_call>", "x<|im_end|>y", "a [END] b", "a <pad> b", "e\u0301 \ufb01", "<[258]>"])
@pytest.mark.parametrize("form", ["lark", "schema"])
def test_a_grammar_spells_any_text_whatever_the_tokenizer_makes_of_it(text, form, tmp_path):
    tokenizer = load_tokenizer(BYTE_LEVEL)
    tokenizer.normalizer = normalizers.NFKC()
    tokenizer.add_tokens(["<tool_call>", "[END]", AddedToken("<pad>", lstrip=True, rstrip=True)])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    endings = [258, tokenizer.token_to_id("[END]")]
    schema = json.dumps({"const": text})
    grammar = f"start: %json {schema}" if form == "lark" else LLMatcher.grammar_from_json_schema(schema)

    with contextlib.closing(Grammars(tmp_path, 263, endings)) as grammars:
        (tmp_path / "tokenizer.json").unlink()  # It was read at the start.
        matcher = grammars.compile(grammar).result()
        tokens = []
        while (token := allowed(grammars, matcher)[0][-1]) not in endings:
            matcher.accept(token)
            tokens.append(token)

    assert json.loads(tokenizer.decode(tokens)) == text


def test_a_grammar_can_name_a_special_token_and_have_options_of_its_own(grammars):
    matcher = grammars.compile('%llguidance {"allow_invalid_utf8": false}\nstart: "a" <[257]> <|im_start|>').result()
    matcher.accept(ord("a"))
    assert allowed(grammars, matcher) == [[257]]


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
