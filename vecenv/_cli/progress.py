"""A progress bar that needs no extra."""

import sys
from collections.abc import Iterator, Sequence
from typing import TypeVar

_T = TypeVar("_T")
_WIDTH = 30


def with_progress(items: Sequence[_T], label: str) -> Iterator[_T]:
    """Yield `items` under a bar on standard error. A log file gets only the finished bar."""

    def bar(done: int) -> str:
        return f"{label} [{'#' * (_WIDTH * done // len(items)):{_WIDTH}}] {done}/{len(items)}"

    live = sys.stderr.isatty()
    for done, item in enumerate(items):
        if live:
            print(bar(done), end="\r", file=sys.stderr, flush=True)
        yield item
    print(bar(len(items)), file=sys.stderr)
