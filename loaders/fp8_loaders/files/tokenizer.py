"""A checkpoint's tokenizer. Importing this needs neither torch nor transformers."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from tokenizers import AddedToken, Tokenizer

from fp8_loaders.errors import CheckpointError
from fp8_loaders.files.settings import Settings, decode, read_bytes, read_optional_json


def load_tokenizer(folder: str | Path) -> Tokenizer:
    return read_tokenizer(folder)()


def read_tokenizer(folder: str | Path) -> Callable[[], Tokenizer]:
    """Reads the files now, and returns what parses them, which takes far longer."""
    path = Path(folder) / "tokenizer.json"
    if not path.is_file():
        raise CheckpointError(
            f"{folder} has no tokenizer.json. Copy it from the original model, or write it with "
            "transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(FOLDER)."
        )
    config = path.with_name("tokenizer_config.json")
    return partial(_parse_tokenizer, path, read_bytes(path), Settings(read_optional_json(config), f"{config}: "))


def _parse_tokenizer(path: Path, content: bytes, config: Settings) -> Tokenizer:
    try:
        tokenizer = Tokenizer.from_str(decode(content))
    except Exception as error:  # tokenizers raises the base class.
        raise CheckpointError(f"{path} cannot be read: {error}. Download or export it again.") from error
    # Calibration tools leave their own length limit in the file.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    _add_tokens_listed_only_in_config(tokenizer, config)
    return tokenizer


def added_tokens(folder: Path, config: Settings) -> Iterator[tuple[int, str]]:
    """Ids and texts from the top of tokenizer.json, without parsing the vocabulary below, and then from `config`."""
    with suppress(ValueError, RecursionError, LookupError, TypeError):  # `load_tokenizer` explains a damaged file.
        rest = decode(read_bytes(folder / "tokenizer.json")).partition('"added_tokens":')[2]
        yield from ((int(token["id"]), token["content"]) for token in json.JSONDecoder().raw_decode(rest.lstrip())[0])
    yield from ((token_id, token.text("content")) for token_id, token in _listed_tokens(config).items())


def _listed_tokens(config: Settings) -> dict[int, Settings]:
    """The added tokens of tokenizer_config.json, by id."""
    listed = config.section("added_tokens_decoder").sections()
    if not all(key.isdecimal() and len(key) < 10 for key in listed):
        raise config.refuse("added_tokens_decoder", "Its keys must be token ids.")
    return {int(key): listed[key] for key in sorted(listed, key=int)}


def _add_tokens_listed_only_in_config(tokenizer: Tokenizer, config: Settings) -> None:
    for token_id, token in _listed_tokens(config).items():
        if tokenizer.id_to_token(token_id) is None:
            names = ("single_word", "lstrip", "rstrip", "normalized", "special")
            flags = {name: token.flag(name) for name in names if token.has(name)}
            tokenizer.add_tokens([AddedToken(token.text("content"), **flags)])
