"""A checkpoint's tokenizer. Importing this needs neither torch nor transformers."""

from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from fp8_loaders.files.settings import read_optional_json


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
    _add_tokens_listed_only_in_config(tokenizer, read_optional_json(path.with_name("tokenizer_config.json")))
    return tokenizer


def _add_tokens_listed_only_in_config(tokenizer: Tokenizer, config: dict[str, Any]) -> None:
    listed = config.get("added_tokens_decoder") or {}
    for key in sorted(listed, key=int):
        if tokenizer.id_to_token(int(key)) is None:
            names = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")
            tokenizer.add_tokens([AddedToken(**{name: listed[key][name] for name in names if name in listed[key]})])
