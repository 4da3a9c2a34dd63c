"""Logging to standard error, as text or as JSON lines."""

import json
import logging
import os
import re
from datetime import UTC, datetime

_OUR_PACKAGES = ("fp8", "fp8_loaders", "fp8_server")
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


def set_up_logging(level: int, as_json: bool = False) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if as_json else _TextFormatter("%(asctime)s %(levelname)s %(message)s"))
    # Other libraries' debug output can hold headers, and so tokens.
    logging.basicConfig(level=max(level, logging.WARNING), handlers=[handler], force=True)
    logging.captureWarnings(True)
    for package in _OUR_PACKAGES:
        logging.getLogger(package).setLevel(level)


def printable(text: str) -> str:
    """Text that cannot steer a terminal: control characters but newline and tab are spelled out."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: f"\\x{ord(match[0]):02x}", text)


class _TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return json.dumps(
            {
                "version": 1,
                "timestamp": datetime.fromtimestamp(record.created, UTC).isoformat(),
                "level": record.levelname,
                "target": record.name,
                "fields": {"message": super().format(record)},
            }
        )
