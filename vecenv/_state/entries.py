"""An entry is one thing that an object holds: an attribute, an item, or all its values."""

from typing import Any, TypeAlias

import numpy as np

from vecenv._state.kinds import PLAIN

#: The name of an attribute, or `(key,)` for an item of a dict, or one of the two names below.
Entry: TypeAlias = str | tuple[Any]
#: An object's path, and one of its entries.
Place: TypeAlias = tuple[str, Entry]
Contents: TypeAlias = dict[Entry, Any]
#: The elements of a container; the values of an array or a tensor, or the state of a generator.
ITEMS, STATE = "[items]", "[state]"
#: The only entry of a handle whose values can no longer be read, as after its manager has ended.
GONE = "<gone>"
#: The only entry of a text file that is being iterated over, whose position Python does not tell.
ITERATED = "<iterated>"


def is_plain_key(key: object) -> bool:
    """Whether it is spelled the same in every process."""
    if type(key) is tuple:
        return all(map(is_plain_key, key))
    return type(key) in PLAIN or isinstance(key, np.integer | np.str_)


def is_writable(entry: Entry) -> bool:
    """A name in angle brackets only leads to another object."""
    return not (isinstance(entry, str) and entry.startswith("<"))


def spelled(entry: Entry) -> str:
    """Return the entry as the end of a path: ".level" or "['level']"."""
    if isinstance(entry, tuple):
        return f"[{entry[0].item() if isinstance(entry[0], np.generic) else entry[0]!r}]"
    return "" if entry in (ITEMS, STATE, GONE, ITERATED, "cell_contents") else f".{entry.strip('<>')}"
