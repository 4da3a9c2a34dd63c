"""Progress bars on standard error, for the commands that take long."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from fp8_loaders.progress import Item, Track


@contextmanager
def progress_bars() -> Iterator[Track]:
    """One bar for each stage. A log file gets one line for each, when the stage ends."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

    shown: list[Progress] = []

    def track(items: Sequence[Item], label: str) -> Iterable[Item]:
        columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn())
        shown.append(bar := Progress(*columns, console=Console(file=sys.stderr), redirect_stdout=False))
        task = bar.add_task(f"{label:<21}", total=len(items))
        bar.start()
        for item in items:
            yield item
            bar.advance(task)
        shown.pop().stop()

    try:
        yield track
    finally:
        for bar in shown:  # An error leaves its bar running, with the cursor hidden.
            bar.stop()
