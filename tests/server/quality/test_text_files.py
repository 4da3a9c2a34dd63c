"""Calibration and evaluation text, however it was saved."""

import gzip
import json
import shutil
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing

from fp8_server.model.families import read_config
from fp8_server.quality.windows import TextSample, read_windows
from quality import BASE

CONFIG = read_config(json.loads((BASE / "config.json").read_text()))
START, END = 257, 258
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
# Without the carriage return, which becomes a newline, and what could spell a special token or a JSON record.
TEXTS = st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff<{"), min_size=1, max_size=60)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("texts")

    def windows(content, name="text.txt", window=512, max_tokens=10**6, spread=False, model=BASE, config=CONFIG):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_windows(TextSample(folder / name, window, max_tokens), model, config, spread=spread)

    return windows


@given(TEXTS, st.sampled_from(ENCODINGS), st.sampled_from(["\n", "\r\n", "\r"]))
def test_plain_text_is_the_same_in_every_encoding(read, text, encoding, line_end):
    text = f"One\n\n{text}\n"

    assert read(text.replace("\n", line_end).encode(encoding)) == [list(text.encode())]


@given(st.lists(TEXTS, min_size=1, max_size=4), st.sampled_from(ENCODINGS), st.sampled_from(["\n", "\r\n", "\n \n"]))
def test_json_lines_are_the_same_in_every_encoding(read, texts, encoding, line_end):
    texts = [f"{text}\u2028" for text in texts]
    content = line_end + line_end.join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) for text in texts)

    assert read(content.encode(encoding), "data") == [list(text.encode()) for text in texts]


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("text", ["ab", "\x1b[31mred\x1b[0m log\n" * 8, "+/v8 abc"], ids=["short", "log", "like UTF-7"])
def test_text_that_misleads_statistical_detectors_is_read_exactly(read, text, encoding):
    assert read(text.encode(encoding)) == [list(text.encode())]


def test_joined_files_may_have_a_mark_on_every_line(read):
    assert read('{"text": "ab"}\n'.encode("utf-8-sig") * 2) == [list(b"ab")] * 2


def test_prose_that_opens_with_a_brace_is_prose(read):
    assert read('{"key": 1}\nis JSON.') == [list(b'{"key": 1}\nis JSON.')]


def test_messages_go_through_the_chat_template(read):
    messages = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}, {"role": "assistant", "content": "Yo"}]

    windows = read(json.dumps({"messages": messages}))

    assert windows == [[START, *b"user\nHi", END, *b"\n", START, *b"assistant\nYo"]]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"text": "cut', "not JSON"),
        ('{"prompt": "a"}', "neither text nor a message"),
        ('{"text": 5}', "neither text nor a message"),
        ('{"messages": []}', "neither text nor a message"),
        ('["a"]', "neither text nor a message"),
        ('{"messages": [{"from": "human"}]}', "role is wrong"),
        ('{"messages": ["a"]}', "form is wrong"),
        ('{"text": "\\ud83d"}', "half a character"),
        pytest.param("[" * 100_000, "nested too deeply", id="nested"),
    ],
)
def test_a_bad_line_is_named_by_its_number(read, line, cause):
    with pytest.raises(ValueError, match=f"line 3: .*{cause}"):
        read(f'{{"text": "fine"}}\r\n\r\n{line}\r\n'.encode("utf-16"))
    with pytest.raises(ValueError, match=f"line 1: .*{cause}"):
        read(f'{line}\n{{"text": "fine"}}\n')


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "no text"),
        (b" \r\n", "no text"),
        (b"a", "no two tokens"),
        ("fine\ncafé\n".encode("latin-1"), "line 2: this is not UTF-8"),
        (b"\xef\xbb\xbffine\n\xe9\n", "line 2: this is not UTF-8"),
        (gzip.compress(b"text", mtime=0), "compressed"),
        (b"PAR1\n\0\0\0", "line 2: this is binary"),
    ],
)
def test_a_file_without_usable_text_is_refused(read, content, cause):
    with pytest.raises(ValueError, match=cause):
        read(content)


def test_messages_need_a_template_and_tokens_must_be_the_models(read, tmp_path):
    shutil.copy(BASE / "tokenizer.json", tmp_path)
    with pytest.raises(ValueError, match=r"line 1: .*no chat template"):
        read('{"messages": [{"role": "user", "content": "Hi"}]}', model=tmp_path)
    with pytest.raises(ValueError, match="gives token 122"):
        read("az", config=replace(CONFIG, vocab_size=100))


@given(st.integers(2, 600), st.integers(2, 1500))
def test_windows_are_the_start_of_the_text_within_both_limits(read, window, max_tokens):
    text = "word " * 200

    windows = read(text, window=window, max_tokens=max_tokens)

    joined = bytes(token for ids in windows for token in ids).decode()
    assert text.startswith(joined) and min(max_tokens, len(text)) - 1 <= len(joined) <= max_tokens
    assert all(2 <= len(ids) <= min(window, 512) for ids in windows)


def test_calibration_draws_from_the_whole_file_and_repeatably(read):
    text = "".join(f"{letter * 3} " * 500 for letter in "abcd")

    windows = read(text, window=8, max_tokens=800, spread=True)

    assert {token for ids in windows for token in ids} == set(b"abcd ")
    assert windows == read(text, window=8, max_tokens=800, spread=True)


def test_every_window_opens_with_one_bos(read, tmp_path):
    tokenizer = Tokenizer.from_file(str(BASE / "tokenizer.json"))
    special = [("<|im_start|>", START), ("<|im_end|>", END)]
    tokenizer.post_processor = TemplateProcessing("<|im_start|> $A <|im_end|>", special_tokens=special)
    tokenizer.save(str(tmp_path / "tokenizer.json"))

    for text in ("abcde", "<|im_start|>abcde"):
        assert read(text, window=4, model=tmp_path) == [[START, *b"abc"], [START, *b"de"]]
