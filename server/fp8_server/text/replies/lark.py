"""Writing llguidance's Lark for texts in which some markers are tokens of their own."""

import json
import re
from collections.abc import Iterable, Mapping

ANY_TEXT = "/(?s:.*)/"


class Lark:
    """Collects rules. Methods return expressions to use in further rules."""

    def __init__(self, added_tokens: Mapping[str, int], prefix: str = "r") -> None:
        self.added_tokens = added_tokens  # Those that fixed texts may hold.
        self.lines: list[str] = []
        self._prefix = prefix
        self._count = 0
        longest_first = sorted(added_tokens, key=len, reverse=True)
        self._token = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def text(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self.lines])

    def new_name(self) -> str:
        self._count += 1
        return f"{self._prefix}_{self._count}"

    def rule(self, alternatives: Iterable[str], name: str | None = None) -> str:
        name = name or self.new_name()
        self.lines.append(f"{name}: {' | '.join(alternatives)}")
        return name

    def terminal(self, expression: str) -> str:
        return self.rule([expression], self.new_name().upper())

    def fixed(self, text: str) -> str:
        """A format's own text. The model writes a marker as its token, as it did in training."""
        pieces = self._token.split(text)
        terms = (
            f"<[{self.added_tokens[piece]}]>" if index % 2 else spelled(piece) for index, piece in enumerate(pieces)
        )
        return " ".join(term for term in terms if term)

    def up_to(self, regex: str, ending: str) -> str:
        """Text that fits a regex, and then a fixed text, which ends it."""
        lead = self._token.split(ending)[0]
        if lead == ending:
            name = self.new_name()
            self.lines.append(f"{name}[lazy]: ({regex}) {literal(ending)}")
            return name
        text = self.terminal(f"({without(regex, ending.strip())}) {literal(lead) if lead else ''}")
        return f"{text} {self.fixed(ending.removeprefix(lead))}"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def spelled(text: str) -> str:
    """A character at a time. The lexer never backs up, so it would fail between two texts that begin alike."""
    return " ".join(map(literal, text))


def without(regex: str, *texts: str) -> str:
    return f"({regex}) & ~({ANY_TEXT} ({' | '.join(map(literal, texts))}) {ANY_TEXT})"
