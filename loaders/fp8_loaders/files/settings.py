"""Typed access to a checkpoint's JSON files, with errors that name the file and the key."""

import json
import math
import os
import re
import reprlib
import stat
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fp8_loaders.errors import CheckpointError

LFS_POINTER = b"version https://git-lfs"
_DEEPEST = 100  # Far beyond any real file, and far below what overflows the stack of code that copies or prints one.


def decode(content: bytes, errors: str = "strict") -> str:
    """Text in UTF-8, 16 or 32, with or without a byte order mark."""
    return content.decode(json.detect_encoding(content), errors)


def read_bytes(path: Path) -> bytes:
    try:
        # Opening a pipe would block for ever.
        if not stat.S_ISREG(path.stat().st_mode):
            raise CheckpointError(f"{path} is not a regular file. Restore the file.")
        content = path.read_bytes()
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror}. Restore the file or its rights.") from None
    if content.startswith(LFS_POINTER):
        raise CheckpointError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder.")
    return content


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file, in any encoding that `decode` reads."""
    value = parse_json(read_bytes(path), str(path))
    level: list[Any] = [value]
    for _ in range(_DEEPEST):
        children = (child for each in level for child in (each.values() if isinstance(each, dict) else each))
        level = [child for child in children if isinstance(child, dict | list)]
    if level:
        raise CheckpointError(f"{path} is nested more than {_DEEPEST} deep. Correct it, or download it again.")
    return value


def read_optional_json(path: Path) -> dict[str, Any]:
    """As `read_json`, but empty if there is no such file. A broken link is still an error."""
    return read_json(path) if os.path.lexists(path) else {}


def parse_json(content: bytes | str, origin: str) -> dict[str, Any]:
    try:
        value = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{origin} is not valid JSON ({error}). Correct it, or download it again.") from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{origin} does not hold a JSON object. Correct it, or download it again.")
    return value


@dataclass(frozen=True, slots=True)
class Settings:
    """One JSON object. A null counts as a missing key, and a key without a default is required."""

    values: Mapping[str, Any]
    where: str  # Goes before a key in messages, such as "config.json: quantization_config.".

    def __bool__(self) -> bool:
        return bool(self.values)

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def get(self, key: str, default: Any = None) -> Any:
        return self.values[key] if self.has(key) else default

    def refuse(self, key: str, cure: str) -> CheckpointError:
        found = reprlib.repr(self.values[key]) if self.has(key) else "missing"
        return CheckpointError(f"{self.where}{key} is {found}. {cure}")

    def section(self, key: str) -> "Settings":
        value = self.get(key, {})
        if not isinstance(value, dict):
            raise self.refuse(key, "It must be a JSON object.")
        return Settings(value, f"{self.where}{key}.")

    def sections(self) -> dict[str, "Settings"]:
        return {key: self.section(key) for key in self.values}

    def text(self, key: str, default: str | None = None) -> str:
        value = self.get(key, default)
        if not isinstance(value, str):
            raise self.refuse(key, "It must be a string.")
        return value

    def texts(self, key: str) -> tuple[str, ...]:
        value = self.get(key, [])
        values = [value] if isinstance(value, str) else value
        if not isinstance(values, list) or not all(isinstance(entry, str) for entry in values):
            raise self.refuse(key, "It must be a list of strings.")
        return tuple(values)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if value not in (True, False):
            raise self.refuse(key, "It must be true or false.")
        return bool(value)

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < 1e300:
            raise self.refuse(key, "It must be a positive number.")
        return float(value)

    def count(self, key: str, default: int | None = None, *, least: int = 1, most: int = 2**31 - 1) -> int:
        value = self.get(key, default)
        if type(value) not in (int, float) or not least <= value <= most or value != math.floor(value):
            raise self.refuse(key, f"It must be a whole number from {least} to {most}.")
        return int(value)

    def block_shape(self, key: str) -> tuple[int, int]:
        match self.get(key):
            case [int(rows), int(cols)] if 0 < rows < 2**31 and 0 < cols < 2**31:
                return rows, cols
            case str(text) if sizes := re.fullmatch(r"([1-9][0-9]{0,8})x([1-9][0-9]{0,8})", text):
                return int(sizes[1]), int(sizes[2])  # compressed-tensors' older spelling.
        raise self.refuse(key, "It must be two positive sizes, such as [128, 128].")
