"""The user's hub token, however it was stored. No message holds any of it."""

import logging
import os
import re
from pathlib import Path

from huggingface_hub import constants

from fp8_loaders.errors import CheckpointError
from fp8_loaders.files.settings import decode

logger = logging.getLogger(__name__)

_VARIABLES = ("HF_TOKEN", "HF_API_TOKEN", "HUGGING_FACE_HUB_TOKEN")
# Line ends from `echo`, quotes that `docker --env-file` keeps, and the invisible marks of editors and web pages.
_WRAPPING = " \t\r\n\"'\ufeff\u200b\xa0"


def find_token() -> str | bool | None:
    """As huggingface_hub takes it: False for none, and None for that of `hf auth login`, which it may have to renew."""
    for variable in _VARIABLES:
        if token := _unwrapped(os.environ.get(variable, ""), variable):
            return token
    path = Path(constants.HF_TOKEN_PATH)
    if constants.HF_HUB_DISABLE_IMPLICIT_TOKEN:
        return False
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        content = b""
    except OSError as error:
        logger.warning("The hub is asked without a token, as %s cannot be read: %s.", path, error.strerror)
        return False
    token = _unwrapped(decode(content, errors="replace"), str(path))
    # The library would send an empty pair of quotes in a variable as it is.
    if token.encode() == content.strip() and not any(map(os.environ.get, _VARIABLES)):
        return None
    return token or False


def _unwrapped(text: str, origin: str) -> str:
    token = text.strip(_WRAPPING).removeprefix("Bearer ").strip(_WRAPPING)
    # An HTTP library would refuse such a header by quoting it.
    if not re.fullmatch("[!-~]*", token):
        raise CheckpointError(f"{origin} holds characters that no token has. It must hold the token alone.")
    return token
