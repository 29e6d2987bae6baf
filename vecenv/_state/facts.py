"""Facts are digests under labels such as "Task.port". Two launches compare them, and neither stores the values."""

import hashlib
import os
from collections.abc import Collection
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from vecenv._state.inventory import is_listed

# Earlier releases only recorded this much of a data file, so the rest is a fact of its own.
_FIRST_BYTES = 2**26


class Fact(NamedTuple):
    #: The value is the same if any of these is: a path counts from the root, and from the run's folder.
    digests: tuple[bytes, ...]
    #: Whether it is in the user's code, where an attribute that has come or gone makes another task.
    own: bool
    #: Whether it is a plain argument of a constructor.
    is_argument: bool = False


#: By label: salted digests, or None for what the run has changed; and whether it is in the user's code.
SavedFacts = dict[str, tuple[tuple[bytes, ...] | None, bool]]


@cache
def _digests_of_file(path: str, size: int, modified: int) -> dict[str, bytes]:
    with open(path, "rb") as file:
        digests = {"": hashlib.sha256(b"%d " % size + file.read(_FIRST_BYTES)).digest()}
        while block := file.read(_FIRST_BYTES):
            digests["[rest]"] = hashlib.sha256(digests.get("[rest]", b"") + block).digest()
    return digests


def facts_of_file(label: str, path: Any, own: bool) -> dict[str, Fact]:
    """Empty if there is no such file."""
    with suppress(OSError, ValueError):
        if os.path.isfile(path):
            status = os.stat(path)
            digests = _digests_of_file(os.path.abspath(path), status.st_size, status.st_mtime_ns)
            return {label + part: Fact((digest,), own and not part) for part, digest in digests.items()}
    return {}


def changed_by_the_run(built: dict[str, Fact], now: dict[str, Fact]) -> set[str]:
    """Those are state, whose first value may be random. The first value of a constructor's argument still counts."""
    changed = now.keys() - built.keys()
    for label, before in built.items():
        after = now.get(label, before._replace(digests=()))
        if after.digests != before.digests and not (before.is_argument and after.is_argument):
            changed.add(label)
    return changed


def _salted(fact: Fact, salt: bytes) -> tuple[bytes, ...]:
    return tuple(hashlib.blake2b(digest, digest_size=8, key=salt).digest() for digest in fact.digests)


def saved_facts(built: dict[str, Fact], salt: bytes, changed: Collection[str] = ()) -> SavedFacts:
    saved: SavedFacts = dict.fromkeys(changed, (None, False))
    for label, fact in built.items():
        saved[label] = None if label in changed else _salted(fact, salt), fact.own
    return saved


def state_in(saved: SavedFacts) -> set[str]:
    """The labels of what the run had changed."""
    return {label for label, (digests, _) in saved.items() if digests is None}


def differences(
    saved: SavedFacts, built: dict[str, Fact], salt: bytes, ignore: Collection[str], counts_new: bool = True
) -> list[str]:
    """The labels of what this script builds otherwise than the saved run's did.

    :param counts_new: False for a run of a release that looked at less.
    """
    found, state = [], state_in(saved)
    for label in {**saved, **built}:
        if label in saved and label in built:
            before = saved[label][0]
            differs = before is not None and not any(map(bytes.__eq__, before, _salted(built[label], salt)))
        else:
            counts = saved[label][1] if label in saved else built[label].own and counts_new
            differs = counts and not is_listed(label, state)
        if differs and not is_listed(label, ignore):
            found.append(label)
    return found
