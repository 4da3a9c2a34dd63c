"""How long jobs tell a caller where they are."""

from collections.abc import Iterable, Sequence
from typing import Protocol, TypeVar

Item = TypeVar("Item")


class Track(Protocol):
    """Yields `items`, and counts each as done when the next is asked for."""

    def __call__(self, items: Sequence[Item], label: str) -> Iterable[Item]: ...


def untracked(items: Sequence[Item], label: str) -> Iterable[Item]:
    return items
