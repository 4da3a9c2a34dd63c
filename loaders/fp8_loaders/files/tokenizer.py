"""A checkpoint's tokenizer. Importing this needs neither torch nor transformers."""

import json
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer


def read_json_object(path: Path) -> dict[str, Any]:
    """One of the tokenizer's optional files; empty if it is absent."""
    if not path.is_file():
        return {}
    try:
        config = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise ValueError(f"{path} cannot be read: {error}. Download or export it again.") from error
    if not isinstance(config, dict):
        raise ValueError(f"{path} does not hold a JSON object. Download or export it again.")
    return config


def load_tokenizer(folder: str | Path) -> Tokenizer:
    path = Path(folder) / "tokenizer.json"
    if not path.is_file():
        raise ValueError(
            f"{folder} has no tokenizer.json. Copy it from the original model, or write it with "
            "transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(FOLDER)."
        )
    try:
        tokenizer = Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    except Exception as error:  # tokenizers raises the base class.
        raise ValueError(f"{path} cannot be read: {error}. Download or export it again.") from error
    # Calibration tools leave their own length limit in the file.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    _add_tokens_listed_only_in_config(tokenizer, read_json_object(path.with_name("tokenizer_config.json")))
    return tokenizer


def _add_tokens_listed_only_in_config(tokenizer: Tokenizer, config: dict[str, Any]) -> None:
    listed = config.get("added_tokens_decoder") or {}
    for key in sorted(listed, key=int):
        if tokenizer.id_to_token(int(key)) is None:
            names = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")
            tokenizer.add_tokens([AddedToken(**{name: listed[key][name] for name in names if name in listed[key]})])
