"""The commands' progress bar."""

from collections.abc import Iterable
from importlib.util import find_spec
from typing import TypeVar

_T = TypeVar("_T")


def with_progress(items: Iterable[_T], label: str) -> Iterable[_T]:
    """Show a bar on standard error, if the extra `progress` is installed."""
    if not find_spec("tqdm"):
        return items
    from tqdm import tqdm

    return tqdm(items, label)
