"""Stop strings, which TGI and OpenAI treat differently. Both kinds see a token's text and return what may be shown."""

from collections.abc import Sequence


class KeptStops:
    """TGI's: fires when the output ends with a stop string, or with one and a newline. Nothing is hidden."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._endings = (*stops, *(f"{stop}\n" for stop in stops))
        self._longest = max(map(len, self._endings))
        self._tail = ""

    def push(self, text: str, special: str | None, last: bool) -> tuple[str, bool]:
        self._tail = (self._tail + text + (special or ""))[-self._longest :]
        # On the last token, the length limit or the end-of-sequence token is the reason given.
        return text, not last and self._tail.endswith(self._endings)


class DroppedStops:
    """OpenAI's: fires anywhere, even inside a token. Text that may yet become a stop string is held back."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""

    def push(self, text: str, special: str | None, last: bool) -> tuple[str, bool]:
        text = self._held + text
        if found := [start for stop in self._stops if (start := text.find(stop)) >= 0]:
            return text[: min(found)], True
        if last or special in self._stops:
            return text, special in self._stops
        safe = min(_start_of_partial_match(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe], False


def _start_of_partial_match(text: str, stop: str) -> int:
    start = text.find(stop[0])
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
