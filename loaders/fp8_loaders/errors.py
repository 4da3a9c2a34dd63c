"""The one error that a bad checkpoint raises."""

from collections.abc import Iterator
from contextlib import contextmanager

_SHOWN_PROBLEMS = 12


class CheckpointError(ValueError):
    """A checkpoint cannot be loaded. Each problem names a file or tensor, the cause and the cure."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*dict.fromkeys(map(printable, problems)))

    @property
    def problems(self) -> tuple[str, ...]:
        return self.args

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0]
        lines = [f"The checkpoint has {len(self.problems)} problems:"]
        lines += [f"- {problem}" for problem in self.problems[:_SHOWN_PROBLEMS]]
        if len(self.problems) > _SHOWN_PROBLEMS:
            lines.append(f"`fp8-server inspect` lists the other {len(self.problems) - _SHOWN_PROBLEMS}.")
        return "\n".join(lines)


class Problems:
    """Gathers the failures of independent checks, so that a user can mend them all in one go."""

    def __init__(self) -> None:
        self.found: list[str] = []

    def add(self, problem: str) -> None:
        self.found.append(problem)

    @contextmanager
    def gather(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError as error:
            self.found.extend(error.problems)

    def raise_any(self) -> None:
        if self.found:
            raise CheckpointError(*self.found)


def printable(text: str) -> str:
    """`text` with control characters spelled out: names from a checkpoint must not steer a terminal or forge a log."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)
