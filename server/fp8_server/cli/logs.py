"""Logging to standard error, as text or as JSON lines."""

import json
import logging
import os
import re
import select
from collections.abc import Sequence
from datetime import UTC, datetime

from fp8_server.cli.secrets import HUB_TOKEN_VARIABLES

_OUR_PACKAGES = ("fp8", "fp8_loaders", "fp8_server")
_LEAST_SECRET_LENGTH = 8  # A shorter one, such as "key", would blot out ordinary words.
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s]+(?=@)")
_LEVELS = {
    "trace": logging.DEBUG,
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warn": logging.WARNING,
    "warning": logging.WARNING,
    "error": logging.ERROR,
    "critical": logging.CRITICAL,
    "off": logging.CRITICAL,
}


def level_from_environment() -> int:
    """LOG_LEVEL. TGI also takes `module=level` entries there; its modules are not ours, so those are skipped."""
    entries = [entry.strip().lower() for entry in os.environ.get("LOG_LEVEL", "").split(",")]
    name = next((entry for entry in entries if entry and "=" not in entry), "info")
    if name not in _LEVELS:
        raise ValueError(f"LOG_LEVEL is {name!r}. Use debug, info, warn or error.")
    return _LEVELS[name]


def set_up_logging(level: int, as_json: bool = False, keys: Sequence[str] = (), may_drop: bool = False) -> None:
    handler = _DroppingHandler() if may_drop else logging.StreamHandler()
    secrets = [*keys, *(os.environ.get(variable, "") for variable in HUB_TOKEN_VARIABLES)]
    handler.setFormatter(_JsonFormatter(secrets) if as_json else _TextFormatter(secrets))
    # Other libraries' debug output can hold headers, and so tokens.
    logging.basicConfig(level=max(level, logging.WARNING), handlers=[handler], force=True)
    logging.captureWarnings(True)
    for package in _OUR_PACKAGES:
        logging.getLogger(package).setLevel(level)


def printable(text: str) -> str:
    """Text that cannot steer a terminal: control characters but newline and tab are spelled out."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: f"\\x{ord(match[0]):02x}", text)


class _DroppingHandler(logging.StreamHandler):
    """For a server, which must not stop because nobody reads the pipe that its log goes to."""

    _dropped = 0

    def emit(self, record: logging.LogRecord) -> None:
        poller = select.poll()
        poller.register(2, select.POLLOUT)
        if not poller.poll(0):
            self._dropped += 1
            return
        if self._dropped:
            note = "%d lines of the log were dropped, since standard error was not being read."
            super().emit(logging.LogRecord(__name__, logging.WARNING, "", 0, note, (self._dropped,), None))
            self._dropped = 0
        super().emit(record)


class _Formatter(logging.Formatter):
    """We log no secret, but another library's error may quote one."""

    def __init__(self, secrets: Sequence[str], layout: str | None = None) -> None:
        super().__init__(layout)
        self._secrets = [secret for secret in secrets if len(secret) >= _LEAST_SECRET_LENGTH]

    def _redacted(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return _URL_CREDENTIALS.sub("***", text)


class _TextFormatter(_Formatter):
    def __init__(self, secrets: Sequence[str]) -> None:
        super().__init__(secrets, "%(asctime)s %(levelname)s %(message)s")

    def format(self, record: logging.LogRecord) -> str:
        return printable(self._redacted(super().format(record)))


class _JsonFormatter(_Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = {"message": super().format(record)} | getattr(record, "fields", {})
        return json.dumps(
            {
                "version": 1,
                "timestamp": datetime.fromtimestamp(record.created, UTC).isoformat(),
                "level": record.levelname,
                "target": record.name,
                "fields": {
                    name: self._redacted(each) if isinstance(each, str) else each for name, each in fields.items()
                },
            }
        )
