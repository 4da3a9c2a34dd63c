"""A stream's logprobs are written from templates, and must say what a whole reply's do."""

import json
import math

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from checkpoints import CHECKPOINTS
from fp8_loaders.files.tokenizer import load_tokenizer
from fp8_server.api.http.logprobs import LogprobWriter
from fp8_server.api.protocols.openai import logprob_entry
from fp8_server.engine.messages import Logprobs
from fp8_server.text.events import Scored
from fp8_server.text.vocabulary import Vocabulary

WORDS = ["%s", "%%", "100%", '"null",', '\\"', "\u2028"]
SPECIAL = '<|"%d"|>'
UNKNOWN = 9999  # A model may have more rows than its tokenizer has tokens.

# In both vocabularies a byte's id is its value, and the added tokens follow soon after.
IDS = st.sampled_from([*b'a %"\\\n\xff', *"é😀".encode(), *range(256, 270), UNKNOWN])
VALUES = st.floats(max_value=0, width=32) | st.sampled_from([-math.inf, math.nan])
PAIRS = st.tuples(IDS, VALUES)
STEPS = st.lists(st.tuples(PAIRS, st.lists(PAIRS, max_size=5)), max_size=12)


def byte_level():
    return load_tokenizer(CHECKPOINTS / "base-bf16")


def sentencepiece_like():
    tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "▁a"]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


@pytest.fixture(scope="module", params=[byte_level, sentencepiece_like])
def vocabulary(request, tmp_path_factory):
    tokenizer = request.param()
    tokenizer.add_tokens(WORDS)
    tokenizer.add_special_tokens([SPECIAL])
    folder = tmp_path_factory.mktemp("tokenizer")
    tokenizer.save(str(folder / "tokenizer.json"))
    return Vocabulary(folder)


@given(steps=STEPS)
@example(steps=[((each, -1.0), []) for each in range(256, 270)])
@example(steps=[((byte, -math.inf), [(each, -1e-30) for each in range(270)]) for byte in "%😀".encode()])
def test_the_quick_writer_gives_the_entries_of_a_whole_reply(vocabulary, steps):
    writer = LogprobWriter(vocabulary)
    detokenizer = vocabulary.detokenizer([])
    for (token_id, logprob), top in steps:
        token = vocabulary.score(detokenizer, token_id, Logprobs.of(logprob, top))

        written = writer.entry(token)

        assert written.isascii()
        assert json.loads(written) == logprob_entry(token, vocabulary, lambda each: each.text)


def test_an_entry_has_a_special_tokens_literal_and_a_number_for_an_impossible_token(vocabulary):
    top = [(vocabulary.added[SPECIAL], -0.25), (0xF0, -math.inf)]
    token = vocabulary.score(vocabulary.detokenizer([]), ord("%"), Logprobs.of(-1.5, top))
    assert json.loads(LogprobWriter(vocabulary).entry(token)) == {
        "token": "%",
        "logprob": -1.5,
        "bytes": [0x25],
        "top_logprobs": [
            {"token": SPECIAL, "logprob": -0.25, "bytes": list(SPECIAL.encode())},
            {"token": "\N{REPLACEMENT CHARACTER}", "logprob": -9999, "bytes": [0xF0]},
        ],
    }


def test_alternatives_keep_the_texts_of_their_position_when_they_are_read_later(vocabulary):
    detokenizer = vocabulary.detokenizer([])
    logprobs = Logprobs.of(-1.0, [(0xA9, -2.0)])

    first, second = (vocabulary.score(detokenizer, byte, logprobs) for byte in b"\xc3\xa9")

    assert list(first.top) == [Scored(0xA9, "\N{REPLACEMENT CHARACTER}", -2.0, False)]
    assert list(second.top) == [Scored(0xA9, "é", -2.0, False)]
