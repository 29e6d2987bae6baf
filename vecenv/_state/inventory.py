"""Every object that the script has built, by its attribute path, with a fingerprint of each entry as it was built."""

import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from vecenv._code.modules import is_own, module_of
from vecenv._data.members import unique
from vecenv._state import contents
from vecenv._state.entries import STATE, Contents, Entry, Place
from vecenv._state.fingerprints import Fingerprint, Fingerprinter
from vecenv._state.handle_values import access_to
from vecenv._state.kinds import PLAIN, Kind, kind_of
from vecenv._state.walking import (
    LARGE_BYTES,
    Walk,
    arrays_in,
    as_plain_data,
    containers_in,
    is_client,
    is_library_object,
    is_long,
)

#: Between the name of an environment and the rest of a path, as in "env[3]|Task.level".
GROUP_END = "|"
#: Before the path of a handle that was made since the start.
NEW_HANDLE = "handle at "


@dataclass(eq=False)
class NotedObject:
    path: str
    value: Any
    #: None for an object whose state is someone else's business.
    kind: Kind | None
    #: The path of the root from which it was first reached, and what held it.
    root: str
    holder: "NotedObject | None" = None
    #: Whether another root reaches it too.
    shared: bool = False
    #: Its contents as it was built, and a digest of each entry. An opaque object has one entry, which is itself.
    entries: Contents = field(default_factory=dict)
    digests: dict[Entry, bytes] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.class_as_built = type(self.value)

    @property
    def group(self) -> str:
        """The environment that it belongs to, or "" for the process."""
        return self.root.rpartition(GROUP_END)[0]

    def read(self) -> Contents:
        readable = self.kind is Kind.FILLABLE or (self.kind is Kind.HANDLE and hasattr(type(self.value), "seekable"))
        held = contents.read(self.value) if readable or self.has_values else {}
        return held | contents.native_attributes(self.value)

    @property
    def has_values(self) -> bool:
        """Whether it is a handle that is only a container, and no part of a library's own workings."""
        return bool(self.holder and access_to(self.value) and not self.holder.belongs_to_a_library())

    def belongs_to_a_library(self) -> bool:
        return any(
            each.holder and is_library_object(each.value) and not access_to(each.value) for each in self.with_holders()
        )

    @property
    def lies_in_shared(self) -> bool:
        return any(each.shared for each in self.with_holders() if each.holder)

    def with_holders(self) -> Iterator["NotedObject"]:
        yield self
        if self.holder:
            yield from self.holder.with_holders()


def label_of(path: str) -> str:
    """What the user calls it, such as "Task.level" or "config.level"."""
    path = path.removeprefix(NEW_HANDLE)
    head, separator, rest = path.partition(GROUP_END)
    return (rest if separator and head.endswith("]") else path).removeprefix("__main__.")


def is_listed(label: str, names: Iterable[str]) -> bool:
    """Whether it is one of `names`, or lies inside one."""
    return any(label == name or label.startswith((f"{name}.", f"{name}[")) for name in names)


class Inventory:
    """:param boundaries: instances of these classes are not looked into, but noted in `found`."""

    def __init__(self, boundaries: tuple[type, ...] = ()) -> None:
        self.built: dict[str, NotedObject] = {}
        self.found: dict[str, Any] = {}
        self._by_id: dict[int, NotedObject] = {}
        #: By `id`: what lies within long plain data, and so has no path, with the entry that holds that data.
        self.within_long_data: dict[int, tuple[NotedObject, Entry]] = {}
        self._boundaries = boundaries
        self._unwalked: list[NotedObject] = []
        self._unmeasured: list[NotedObject] = []

    def of(self, value: object) -> NotedObject | None:
        return self._by_id.get(id(value))

    def path_of(self, value: object) -> str | None:
        return built.path if (built := self._by_id.get(id(value))) else None

    def is_outside(self, value: object) -> bool:
        """Whether it is a part of the run that no environment owns, such as the model."""
        built = self._by_id.get(id(value))
        is_root = built is not None and not (built.holder or built.group or isinstance(value, types.ModuleType))
        return is_root or (built is not None and built.kind is None)

    def refer_to(self, objects: Mapping[str, object]) -> None:
        """Name objects whose state is saved in another way, or not at all."""
        for path, value in objects.items():
            if value is not None and not self.of(value):
                self._forget_root(path)
                built = self._add(NotedObject(path, value, None, path))
                built.entries = built.read()

    def add_roots(self, roots: Mapping[str, object]) -> None:
        """A root takes the place of another of that path, and of all that was reached from that."""
        for path, value in roots.items():
            if not ((known := self.built.get(path)) and known.value is value and known.kind):
                self._forget_root(path)
                self._unwalked.append(self._add(NotedObject(path, value, Kind.FILLABLE, path)))

    def _forget_root(self, root: str) -> None:
        for built in [each for each in self.built.values() if each.root == root] if root in self.built else ():
            del self.built[built.path]
            if self._by_id.get(id(built.value)) is built:
                del self._by_id[id(built.value)]

    def _add(self, built: NotedObject) -> NotedObject:
        self.built[built.path] = self._by_id[id(built.value)] = built
        self._unmeasured.append(built)
        return built

    def walk(self) -> None:
        """Note all that the new roots reach. Each object gets the shortest path from the first root that reaches it."""
        unwalked, self._unwalked = self._unwalked, []
        for root in unwalked:
            self._walk_from(root, root.read())

    def _walk_from(self, start: NotedObject, held: Contents) -> None:
        walk = Walk()
        self._enter(walk, start, held)
        for path, value, holder in walk:
            if known := self.of(value):
                known.shared |= known.root != start.root
                continue
            kind: Kind | None = Kind.HANDLE if is_client(value) else kind_of(value)
            if issubclass(type(value), self._boundaries):
                self.found[path], kind = value, None
            built = self._add(NotedObject(unique(path, self.built), value, kind, start.root, holder))
            self._enter(walk, built, built.read())

    def _enter(self, walk: Walk, holder: NotedObject, held: Contents) -> None:
        for entry, value in held.items():
            holder.entries[entry] = _kept_apart(entry, value)
            if type(value) not in PLAIN and is_long(held, value) and as_plain_data(value):
                self.within_long_data |= dict.fromkeys(map(id, containers_in(value)), (holder, entry))
        walk.enter(holder.path, holder.value, held, holder)
        for path, value in _beside_the_contents(holder):
            walk.add(path, value, holder)

    def measure(self) -> None:
        """Take the fingerprints of all that is new. Walk first, since an object that has a path counts by that."""
        fingerprint, unmeasured, self._unmeasured = self.fingerprinter(), self._unmeasured, []
        for built in unmeasured:
            built.digests = {entry: found.digest for entry, _, found in self.entries_of(built, fingerprint)}

    def take_as_built(self, built: NotedObject, entry: Entry) -> None:
        """The script has changed this entry between two calls."""
        held = built.read()
        built.entries.pop(entry, None)
        built.digests.pop(entry, None)
        if entry in held:
            self._walk_from(built, {entry: held[entry]})
        built.digests |= {e: found.digest for e, _, found in self.entries_of(built, self.fingerprinter()) if e == entry}

    def fingerprinter(self, changed: Iterable[NotedObject] = ()) -> Fingerprinter:
        """:param changed: opaque objects that count by their contents, as their holders will get new ones."""
        replaced = {id(each.value) for each in changed}
        return Fingerprinter(
            lambda value: None if id(value) in replaced else self.path_of(value), is_client, in_one_process=True
        )

    def entries_of(self, built: NotedObject, fingerprint: Fingerprinter) -> Iterator[tuple[Entry, Any, Fingerprint]]:
        if built.kind is Kind.OPAQUE:
            yield STATE, built.value, fingerprint.of_opaque(built.value)
        held = built.read()
        for entry, value in held.items():
            if is_long(held, value):
                yield entry, value, fingerprint.of_many(value)
            else:
                yield entry, value, fingerprint.of_entry(built.value, entry, value)

    def strings(self) -> dict[Place, str]:
        """The strings that the script has built, by their holder's path and their entry."""
        return {
            (built.path, entry): value
            for built in self.built.values()
            for entry, value in built.entries.items()
            if type(value) is str
        }

    def is_inside_a_client(self, built: NotedObject) -> bool:
        """A library's object may have opened a connection since it was built."""
        return any(
            each.holder and is_library_object(each.value) and is_client(each.value) for each in built.with_holders()
        )


class NotCopied:
    """Stands for the values of a large array as it was built, which therefore cannot be put back."""


def _kept_apart(entry: Entry, value: Any) -> object:
    if entry != STATE or not (isinstance(value, np.ndarray) or contents.is_tensor(value)):
        return value
    if value.nbytes > LARGE_BYTES:
        return NotCopied
    return value.copy() if isinstance(value, np.ndarray) else value.clone()


def _beside_the_contents(holder: NotedObject) -> Iterator[tuple[str, Any]]:
    value = holder.value
    if holder.kind is Kind.OPAQUE:
        yield from ((f"{holder.path}.<array {number}>", array) for number, array in enumerate(arrays_in(value)))
    if holder.kind is not Kind.FILLABLE:
        return
    for kind in value.__mro__[1:] if isinstance(value, type) else (type(value),):
        if is_own(kind):
            yield f"{module_of(kind)}.{kind.__qualname__}", kind
    # In a worker, a function of the script has globals of its own.
    if type(value) is types.FunctionType:
        module = sys.modules.get(value.__globals__["__name__"])
        if not (module and vars(module) is value.__globals__):
            yield f"{holder.path}.__globals__", value.__globals__
