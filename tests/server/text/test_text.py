import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers

from checkpoints import CHECKPOINTS
from fp8_loaders.files.tokenizer import load_tokenizer
from fp8_server.text.detokenizer import Detokenizer
from fp8_server.text.vocabulary import Vocabulary

FOLDER = CHECKPOINTS / "base-bf16"
BYTES = load_tokenizer(FOLDER)
VOCABULARY = Vocabulary(FOLDER)


def sentencepiece_like():
    """Llama 2's kind: a marker for spaces, of which the first is stripped, and bytes for unknown characters."""
    vocabulary = {
        token: index for index, token in enumerate([*(f"<0x{byte:02X}>" for byte in range(256)), *"▁ab", "▁a"])
    }
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(["<|im_end|>"])
    return tokenizer


PIECES = sentencepiece_like()
TEXTS = st.lists(st.sampled_from([" ", "a", "b", " a", "é", "中", "😀", "\n", "<|im_end|>"]), max_size=30).map("".join)


@pytest.mark.parametrize("tokenizer", [BYTES, PIECES], ids=["byte-level", "sentencepiece"])
@given(prompt=TEXTS, output=TEXTS)
def test_chunks_join_to_the_text_with_its_leading_spaces_and_whole_characters(tokenizer, prompt, output):
    detokenizer = Detokenizer(tokenizer, tokenizer.encode(f"{prompt}b").ids)

    chunks = [detokenizer.push(token_id) for token_id in tokenizer.encode(output).ids]

    assert "".join(chunks) == output.replace("<|im_end|>", "")
    assert detokenizer.flush() == ""


def test_the_token_that_completes_a_character_carries_all_of_it():
    detokenizer = Detokenizer(BYTES, [])
    assert [detokenizer.push(byte) for byte in "😀".encode()] == ["", "", "", "😀"]


@given(st.binary(max_size=200) | st.lists(st.sampled_from(b"\x80\x9f\xe4\xf0\xff"), max_size=200).map(bytes))
def test_any_bytes_decode_as_they_would_at_once(data):
    detokenizer = Detokenizer(BYTES, [])
    assert "".join(map(detokenizer.push, data + b".")) == (data + b".").decode(errors="replace")


@given(st.lists(st.sampled_from([*b" a\x80\x9f\xe4\xf0\xff\xef\xbf\xbd", 258, 9999]), max_size=60), st.integers(0, 10))
def test_a_byte_level_vocabularys_cached_texts_are_those_of_decoding_in_a_window(token_ids, prompt_length):
    def read(detokenizer):
        texts = [(detokenizer.peek(0x9F), detokenizer.peek(each), detokenizer.push(each)) for each in output]
        return texts, detokenizer.flush()

    prompt, output = token_ids[:prompt_length], token_ids[prompt_length:]
    assert read(VOCABULARY.detokenizer(prompt)) == read(Detokenizer(BYTES, prompt))


def test_a_vocabulary_that_strips_a_first_space_still_decodes_in_context(tmp_path):
    PIECES.save(str(tmp_path / "tokenizer.json"))
    assert Vocabulary(tmp_path).detokenizer(PIECES.encode("b").ids).push(PIECES.token_to_id("▁a")) == " a"


def test_a_long_run_of_invalid_bytes_is_not_held_to_the_end():
    detokenizer = Detokenizer(BYTES, [])
    assert len("".join(map(detokenizer.push, b"\xff" * 1000))) > 980


def test_flush_drops_only_the_unfinished_character():
    tokenizer = Tokenizer(models.BPE({"aä": 0}, []))  # "a" and the first byte of a Chinese character.
    tokenizer.decoder = decoders.ByteLevel()
    detokenizer = Detokenizer(tokenizer, [])
    assert (detokenizer.push(0), detokenizer.flush()) == ("", "a")


def test_a_file_with_a_byte_order_mark_and_a_leftover_length_limit_loads_without_them(tmp_path):
    tokenizer = load_tokenizer(FOLDER)
    tokenizer.enable_truncation(3)
    tokenizer.enable_padding(length=50)
    (tmp_path / "tokenizer.json").write_text(tokenizer.to_str(), encoding="utf-8-sig")
    assert len(load_tokenizer(tmp_path).encode("abcdefgh").ids) == 8


def test_tokens_that_only_the_config_lists_are_added(tmp_path):
    BYTES.save(str(tmp_path / "tokenizer.json"))
    listed = {"258": {"content": "<|im_end|>", "special": True}, "260": {"content": "<think>", "special": False}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": listed}))
    assert load_tokenizer(tmp_path).encode("<think><|im_end|>").ids == [260, 258]


def test_a_missing_or_broken_tokenizer_is_named_with_its_cure(tmp_path):
    with pytest.raises(ValueError, match=r"has no tokenizer\.json\. Copy it"):
        load_tokenizer(tmp_path)
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(ValueError, match=r"tokenizer\.json cannot be read: .* again"):
        load_tokenizer(tmp_path)
