"""Keys and tokens as people store them: in variables or files, with quotes, line ends and byte order marks."""

import codecs
import os
import re
from collections.abc import Sequence
from pathlib import Path

HUB_TOKEN_VARIABLES = ("HF_TOKEN", "HF_API_TOKEN", "HUGGING_FACE_HUB_TOKEN")

_MAX_FILE_BYTES = 64 * 1024
_ASSIGNMENT = re.compile(r"^(export\s+)?[A-Z_]*(API_KEY|_TOKEN)\s*=\s*")


def api_keys(
    given: list[str] | None, file: str | None, variables: Sequence[str], flag: str = "--api-key"
) -> tuple[str, ...]:
    """The variables are read here, since typer would split one at its spaces, and take an empty one for none."""
    keys = [one_line(key, flag) for key in given or ()]
    if file is not None:
        keys.append(from_file(file, "--api-key-file"))
    keys = keys or [key for key in map(from_environment, variables) if key is not None]
    bare = [unquoted(key) for key in keys]
    if "" in bare:  # A secret that failed to load must not open the server.
        raise ValueError(f"{flag} is empty. Give a key, or leave out its flags and variables to serve without one.")
    return tuple(dict.fromkeys([*bare, *keys]))  # A client that reads the same store sends the quotes too.


def from_environment(variable: str) -> str | None:
    """The secret in this variable, or in the file that `<variable>_FILE` names. It may be empty."""
    value = os.environ.get(variable)
    if not (path := os.environ.get(f"{variable}_FILE")):
        return None if value is None else one_line(value, variable)
    if value:
        raise ValueError(f"Both {variable} and {variable}_FILE are set. Set only one.")
    return from_file(path, f"{variable}_FILE")


def from_file(path: str, source: str) -> str:
    """No message repeats the path, since the secret itself is easily put in its place."""
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(_MAX_FILE_BYTES)
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8")
    except OSError as error:
        raise ValueError(f"The file that {source} names cannot be read: {error.strerror}.") from None
    except UnicodeError:
        raise ValueError(f"The file that {source} names is not text. Save it as UTF-8.") from None
    return _ASSIGNMENT.sub("", one_line(text, f"The file that {source} names"))


def one_line(text: str, source: str) -> str:
    text = text.removeprefix("\N{BYTE ORDER MARK}").strip()
    if re.search(r"[\x00-\x1f\x7f]", text):
        raise ValueError(f"{source} holds several lines or control characters. Leave only the secret in it.")
    return text


def unquoted(secret: str) -> str:
    """`docker run --env-file` and Windows' `set` keep the quotes that a shell would take off."""
    is_quoted = len(secret) > 1 and secret[0] == secret[-1] and secret[0] in "'\""
    return secret[1:-1].strip() if is_quoted else secret


def tidy_hub_token() -> None:
    """Leave the bare token in its variable, for the engine's process and for huggingface_hub."""
    for variable in HUB_TOKEN_VARIABLES:
        if (token := from_environment(variable)) is not None:
            os.environ[variable] = unquoted(token)
            os.environ.pop(f"{variable}_FILE", None)
