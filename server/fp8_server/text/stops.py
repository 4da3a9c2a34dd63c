"""Stop strings, which TGI and OpenAI treat differently. Both kinds see a token's text and return what may be shown."""

import bisect
from collections.abc import Sequence


class KeptStops:
    """TGI's: fires when the output ends with a stop string, or with one and a newline. Nothing is hidden."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._endings = (*stops, *(f"{stop}\n" for stop in stops))
        self._longest = max(map(len, self._endings))
        self._tail = ""

    def push(self, text: str, special: str | None, last: bool) -> tuple[str, str | None]:
        self._tail = (self._tail + text + (special or ""))[-self._longest :]
        # On the last token, the length limit or the end-of-sequence token is the reason given.
        if last or not self._tail.endswith(self._endings):
            return text, None
        return text, next(filter(self._tail.endswith, self._endings))


class DroppedStops:
    """OpenAI's: fires anywhere, even inside a token. Text that may yet become a stop string is held back.

    No place in the text is tried twice as the start of a match, so long stop strings cost little more than short ones.
    """

    def __init__(self, stops: Sequence[str], show_match: bool = False) -> None:
        self._stops = sorted(stops)
        self._show_match = show_match
        self._held = ""

    def push(self, text: str, special: str | None, last: bool) -> tuple[str, str | None]:
        """What may be shown, and the stop string that matched."""
        held = len(self._held)
        text = self._held + text
        self._held = ""
        starts = ((text.find(stop, max(held - len(stop) + 1, 0)), stop) for stop in self._stops)
        if found := [(start, stop) for start, stop in starts if start >= 0]:
            start, stop = min(found)
            return text[:start] + (stop if self._show_match else ""), stop
        if special and special in self._stops:
            return text, special
        if last:
            return text, None
        safe = next((start for start in range(len(text)) if self._begins_a_stop(text[start:])), len(text))
        self._held = text[safe:]
        return text[:safe], None

    def _begins_a_stop(self, text: str) -> bool:
        index = bisect.bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)
