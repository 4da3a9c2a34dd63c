"""Reading text that is still arriving. A method that needs more of it yields, so a parser reads top to bottom."""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

from fp8_server.text.replies.formats import words_of

Result = TypeVar("Result")
Waits = Generator[None, None, Result]
Write = Callable[[str], object]

SPACE = re.compile(r"[ \t\r\n]*")


class MalformedError(Exception):
    """The text does not go on as its format says."""


class Reader:
    def __init__(self) -> None:
        self.text = ""  # Arrived, and not taken yet.
        self.ended = False
        self.cut = False  # It ended at a limit, not because the model was done.
        self.taken: list[str] = []  # Since it was last cleared.

    def take(self, count: int) -> str:
        piece = self.text[:count]
        self.text = self.text[count:]
        self.taken.append(piece)
        return piece

    def peek(self) -> Waits[str]:
        """The next character, or nothing at the end."""
        while not self.text and not self.ended:
            yield
        return self.text[:1]

    def sees(self, word: str) -> Waits[bool]:
        while len(self.text) < len(word) and word.startswith(self.text) and not self.ended:
            yield
        return self.text.startswith(word)

    def accept(self, word: str) -> Waits[bool]:
        return bool(word and (yield from self.sees(word)) and self.take(len(word)))

    def span(self, characters: re.Pattern[str], write: Write | None = None) -> Waits[str]:
        """Take a run of characters, given as a pattern of the form `[...]*`."""
        pieces = []
        while True:
            match = characters.match(self.text)
            pieces.append(self.take(match.end() if match else 0))
            if write:
                write(pieces[-1])
            if self.text or self.ended:
                return "".join(pieces)
            yield

    def comes(self, fixed_text: str) -> Waits[bool]:
        """Skip white space, and tell whether a fixed text begins here."""
        yield from self.span(SPACE)
        return bool(fixed_text) and (yield from self.sees(words_of(fixed_text)[0]))

    def expect(self, fixed_text: str) -> Waits[None]:
        for word in words_of(fixed_text):
            yield from self.span(SPACE)
            if not (yield from self.accept(word)):
                raise MalformedError

    def until(self, markers: tuple[str, ...], write: Write) -> Waits[str | None]:
        """Pass the text on, up to a marker, which is returned but not taken. Returns None at the end."""
        while True:
            text = self.text
            if found := [(start, marker) for marker in markers if (start := text.find(marker)) >= 0]:
                start, marker = min(found)
                write(self.take(start))
                return marker
            if self.ended:
                write(self.take(len(text)))
                return None
            write(self.take(min((_start_of_part(text, marker) for marker in markers), default=len(text))))
            yield


def _start_of_part(text: str, marker: str) -> int:
    """Where the end of the text begins to spell the marker."""
    start = text.find(marker[0], max(len(text) - len(marker), 0))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return len(text) if start < 0 else start
