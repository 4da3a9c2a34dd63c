"""Cuts a text file into windows of tokens, each of which the model reads from an empty context."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from tokenizers import Tokenizer

from fp8_loaders.files.tokenizer import load_tokenizer
from fp8_server.model.architecture import Architecture
from fp8_server.quality.documents import Document, read_documents
from fp8_server.text.prompts.templates import ChatTemplates

# A long text is tokenized a passage at a time, since most of a large file is never used.
_PASSAGE_CHARACTERS = 1 << 20
_CHARACTERS_PER_TOKEN = 4


@dataclass(frozen=True, slots=True)
class TextSample:
    path: Path
    window: int  # Lowered to the model's context, if that is shorter.
    max_tokens: int


def read_windows(
    sample: TextSample, model_folder: Path, architecture: Architecture, *, spread: bool
) -> list[list[int]]:
    """The file's first tokens, or with `spread` a fixed random choice from all over it. No window spans documents."""
    tokenizer = load_tokenizer(model_folder)
    window = min(sample.window, architecture.context_length)
    length = window * _CHARACTERS_PER_TOKEN if spread else _PASSAGE_CHARACTERS
    documents = read_documents(sample.path, ChatTemplates(model_folder))
    passages = [passage for document in documents for passage in _passages(document, length)]
    if spread:
        random.Random(0).shuffle(passages)
    windows = []
    left = sample.max_tokens
    for ids in (ids for passage in passages for ids in _windows(passage, tokenizer, window)):
        if len(ids) > 1:  # One token alone predicts nothing.
            windows.append(ids[:left])
            if (left := left - len(ids)) < 2:
                break
    if not windows:
        raise ValueError(f"{sample.path} holds no two tokens in a row. Give it more text.")
    if (largest := max(map(max, windows))) >= architecture.vocab_size:
        raise ValueError(
            f"The tokenizer gives token {largest}, but the model has {architecture.vocab_size} tokens. "
            "Check that both are of the same model."
        )
    return windows


def _passages(document: Document, length: int) -> Iterator[Document]:
    text = document.text
    start = 0
    while not document.is_chat and len(text) - start > length:
        # Before a space, which tokenizers join to the next word.
        space = text.rfind(" ", start + length // 2, start + length)
        end = space if space > start else start + length
        yield Document(text[start:end])
        start = end
    yield document._replace(text=text[start:])


def _windows(passage: Document, tokenizer: Tokenizer, window: int) -> Iterator[list[int]]:
    # A model that is trained with a first token such as BOS has other activations without it.
    probe = tokenizer.encode("a")
    opening = probe.ids[: len(list(takewhile(bool, probe.special_tokens_mask)))]
    ids = tokenizer.encode(passage.text, add_special_tokens=False).ids
    if ids[: len(opening)] == opening:
        ids = ids[len(opening) :]
    elif passage.is_chat:
        opening = []
    step = max(window - len(opening), 1)
    return (opening + ids[start : start + step] for start in range(0, len(ids), step))
