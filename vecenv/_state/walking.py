"""The walk from one object to those that it holds, and which of them are a library's connection to the outside."""

import functools
import marshal
import pickle
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from vecenv._code.modules import Owner, is_instance, is_own, module_of, owner_of, package_of
from vecenv._state import contents
from vecenv._state.entries import STATE, Contents, spelled
from vecenv._state.handle_values import access_to
from vecenv._state.kinds import CONTAINERS, PLAIN, Kind, kind_of

#: The elements of a longer container of plain data count as its value, and are not looked at one by one.
MAX_ELEMENTS = 2000
#: Later versions of marshal's format depend on which strings are the same object.
MARSHAL_VERSION = 2
#: An array of more bytes counts as large.
LARGE_BYTES = 2**14
_HOLDERS = "gymnasium.Env", "torch.nn.Module", "argparse.Namespace", "types.SimpleNamespace", "collections.UserDict"


class Walk:
    """Yields each object once, breadth first, with its path and its holder. It only goes where the caller enters.

    :param first: instances of these classes come before all others that are waiting.
    """

    def __init__(self, first: tuple[type, ...] = ()) -> None:
        self._first, self._waiting = first, deque[tuple[str, Any, Any]]()
        #: By `id`. It holds the objects, so that no other gets the same one.
        self._seen: dict[int, object] = {}

    def add(self, path: str, value: object, holder: object = None) -> None:
        if id(value) not in self._seen:
            self._seen[id(value)] = value
            place = 0 if issubclass(type(value), self._first) else len(self._waiting)
            self._waiting.insert(place, (path, value, holder))

    def enter(self, path: str, value: object, held: Contents, as_holder: object = None) -> None:
        """Go on to the objects in `held`, which are contents of `value`."""
        for end, child in children(value, held):
            self.add(path + end, child, as_holder)

    def __iter__(self) -> Iterator[tuple[str, Any, Any]]:
        while self._waiting:
            yield self._waiting.popleft()


def children(holder: object, held: Contents) -> Iterator[tuple[str, Any]]:
    """Yield the objects in `held` that may have state, each with the end of its path, such as ".pool[3]"."""
    in_native_memory = contents.is_mujoco(holder)  # of which each access makes a new array
    for entry, value in held.items():
        if entry == STATE or type(value) in PLAIN or (in_native_memory and entry != "opt"):
            continue
        if not (is_long(held, value) and as_plain_data(value)):
            yield from _unpacked(spelled(entry), value)


def is_long(held: Contents, value: object) -> bool:
    """:param value: one of those in `held`."""
    return len(held) > MAX_ELEMENTS or (type(value) is tuple and len(value) > MAX_ELEMENTS)


def as_plain_data(value: Any) -> bytes | None:
    """None unless it only holds numbers, strings, arrays and Python's own containers."""
    try:
        return marshal.dumps(value, MARSHAL_VERSION)
    except ValueError:
        return None


def containers_in(plain_data: object) -> Iterator[object]:
    """Yield all in it that can be changed in place."""
    waiting = [plain_data]
    while waiting:
        value = waiting.pop()
        if type(value) is not tuple:
            yield value
        if isinstance(value, dict | list | tuple):
            parts = value.values() if isinstance(value, dict) else value
            waiting += [part for part in parts if type(part) not in PLAIN]


def _unpacked(path: str, value: object) -> Iterator[tuple[str, Any]]:
    kind = kind_of(value)
    if kind in (Kind.CONSTANT, Kind.COMPOUND) and _may_have_own_attributes(type(value)):
        yield f"{path}.__dict__", vars(value)
    if kind is Kind.COMPOUND:
        # The members of a set have no order, and so no path.
        parts = () if isinstance(value, frozenset) else contents.parts_of(value)
        for position, part in enumerate(parts):
            if type(part) not in PLAIN:
                yield from _unpacked(f"{path}[{position}]", part)
    elif kind is not Kind.CONSTANT:
        yield path, value


def _may_have_own_attributes(kind: type) -> bool:
    """As the members of the user's enum do, or instances of the user's subclass of `str`."""
    return kind is functools.partial or (kind.__dictoffset__ != 0 and is_own(kind) and not issubclass(kind, type))


def arrays_in(opaque: object) -> list[np.ndarray]:
    """The large arrays that hold its data, as a table's do. A view of one then needs no copy of the data."""
    first, second = _ArrayFinder(opaque).found, _ArrayFinder(opaque).found
    return [array for key, array in first.items() if key in second]  # the others are made anew for each pickle


class _ArrayFinder(pickle.Pickler):
    def __init__(self, root: object) -> None:
        super().__init__(self, 5)
        self.found: dict[int, np.ndarray] = {}
        self._root = root
        with suppress(Exception):  # whatever a library raises to say that it has no pickle
            self.dump(root)

    def write(self, data: bytes) -> None:
        pass

    def persistent_id(self, value: object) -> int | None:
        if type(value) is np.ndarray:
            whole: Any = value.base if contents.is_view(value) else value
            if whole.nbytes > LARGE_BYTES and not whole.dtype.hasobject:
                self.found[id(whole)] = whole
            return 0
        return 0 if value is not self._root and is_own(type(value)) else None


def is_library_object(value: object) -> bool:
    """Whether its attributes are a library's business. A user's data may be in any other object."""
    kind = type(value)
    is_plain = package_of(module_of(kind)) in ("builtins", "numpy", "functools") or kind in CONTAINERS
    if is_plain or owner_of(kind) in (Owner.USER, Owner.VECENV, Owner.SB3) or isinstance(value, type):
        return False
    return not (is_instance(value, *_HOLDERS) or contents.is_tensor(value) or contents.is_mujoco(value))


def is_client(value: object) -> bool:
    """Whether it is a library's object around a handle, such as a tracker's run. It then counts as a handle itself."""
    if not is_library_object(value) or access_to(value):
        return False
    walk = Walk()
    walk.add("", value)
    for _, each, _ in walk:
        kind = kind_of(each)
        if kind is Kind.HANDLE and each is not value:
            return True
        if type(each) in CONTAINERS or is_library_object(each):
            walk.enter("", each, contents.read(each) if kind is Kind.FILLABLE else dict(getattr(each, "__dict__", {})))
    return False
