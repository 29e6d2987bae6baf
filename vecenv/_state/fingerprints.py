"""Digests that are equal for equal values, in this process and in any other."""

import enum
import gc
import hashlib
import logging
import marshal
import os
import pickle
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from vecenv._code.modules import module_of
from vecenv._state import contents, sets
from vecenv._state.entries import STATE, Entry
from vecenv._state.kinds import CACHED_FUNCTION, PLAIN, Kind, kind_of
from vecenv._state.walking import MARSHAL_VERSION, as_plain_data


class Fingerprint(NamedTuple):
    digest: bytes
    #: Whether the value holds a handle or a lock, and whether it holds something whose state cannot be read.
    has_handle: bool = False
    has_unknown: bool = False

    @property
    def is_savable(self) -> bool:
        return not (self.has_handle or self.has_unknown)


def _digest(*parts: bytes | memoryview) -> bytes:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.digest()[:16]


def _of_text(*words: object) -> Fingerprint:
    return Fingerprint(_digest(ascii(words).encode()))


def _joined(label: str, parts: Iterable[Fingerprint]) -> Fingerprint:
    digests, handles, unknowns = zip(_of_text(label), *parts)
    return Fingerprint(_digest(*digests), any(handles), any(unknowns))


class Fingerprinter:
    """Takes the fingerprints of one moment: an object that it has seen is not read again.

    :param path_of: returns the path of an object that is to count by its path and not by its contents, or else None.
    :param is_client: whether an object of a library is to count as a handle.
    :param in_one_process: lets the order of a set count, which may be another one in the next process.
    """

    def __init__(
        self,
        path_of: Callable[[object], str | None] = lambda _: None,
        is_client: Callable[[object], bool] = lambda _: False,
        in_one_process: bool = False,
    ) -> None:
        self._path_of, self._is_client, self._in_one_process = path_of, is_client, in_one_process
        self._seen: dict[int, tuple[object, Fingerprint]] = {}

    def __call__(self, value: object) -> Fingerprint:
        try:
            return self._of(value)
        except RecursionError:
            self._seen.clear()
            return Fingerprint(b"too deep", has_unknown=True)

    def of_entry(self, holder: object, entry: Entry, value: object) -> Fingerprint:
        """The values of an array count even though the array itself has a path."""
        return _of_array(value) if entry == STATE and value is holder else self(value)

    def of_many(self, value: Any) -> Fingerprint:
        """For what is too long to be walked. Plain data then takes a hundredth of the time, and has other digests."""
        data = as_plain_data(value)
        return Fingerprint(_digest(data)) if data else self(value)

    def _of(self, value: Any) -> Fingerprint:
        if type(value) in PLAIN:
            return Fingerprint(_digest(marshal.dumps(value, MARSHAL_VERSION)))
        if path := self._path_of(value):
            return _of_text("path", path)
        if id(value) not in self._seen:
            self._seen[id(value)] = value, Fingerprint(b"cycle")
            self._seen[id(value)] = value, self._read(value)
        return self._seen[id(value)][1]

    def _read(self, value: object) -> Fingerprint:
        kind, label = kind_of(value), type(value).__qualname__
        if kind in (Kind.HANDLE, Kind.LOCK) or self._is_client(value):
            return _of_text("handle", label)._replace(has_handle=True)
        if isinstance(value, type) or type(value) is CACHED_FUNCTION or kind is Kind.CONSTANT:
            return _of_constant(value)
        if type(value) is types.FunctionType:
            return _joined(str(_of_constant(value)), map(self._of, contents.read(value).values()))
        if kind is Kind.COMPOUND:
            ordered = self._in_one_process or not isinstance(value, frozenset)
            label = "frozenset" if type(value) is sets.Members else label
            return self._of_parts(label, contents.parts_of(value), ordered)
        if kind is Kind.OPAQUE:
            return self.of_opaque(value)
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            if getattr(value, "__dict__", None):
                return _joined(label, [_of_array(value), self._of(vars(value))])
            return _of_array(value)
        if contents.is_tensor(value):
            return _of_tensor(value)
        held = contents.read(value)
        return _joined(label, (self._of_parts("entries", (*map(str, held), *held.values()), ordered=True),))

    def _of_parts(self, label: str, parts: tuple[Any, ...], ordered: bool) -> Fingerprint:
        if ordered and PLAIN.issuperset(map(type, parts)):
            return Fingerprint(_digest(label.encode(), marshal.dumps(parts, MARSHAL_VERSION)))
        found = [self._of(part) for part in parts]
        return _joined(label, found if ordered else sorted(found))

    def of_opaque(self, value: object) -> Fingerprint:
        """Of its contents, even if it has a path."""
        label = type(value).__qualname__
        if isinstance(value, types.GeneratorType):  # it cannot be saved, but one can tell whether it has moved on
            frame = value.gi_frame
            # The iterators of its loops and of `yield from` are no variables, and only the collector sees them.
            held = [each for each in gc.get_referents(value, frame) if isinstance(each, Iterator)] if frame else []
            position = (frame.f_lasti, *frame.f_locals.values(), *held) if frame else ()
            return self._of_parts(label, position, ordered=True)._replace(has_unknown=True)
        digester = _Digester(value, self._of)
        try:
            digester.dump(value)
        except Exception:  # whatever a library raises to say that it has no pickle
            return _of_text("unknown", label)._replace(has_unknown=not callable(value))
        return _joined(label, [Fingerprint(digester.digest.digest()), *digester.parts])


class _Digester(pickle.Pickler):
    """Digests the pickle of `root`, in which everything else that has state counts by its own fingerprint."""

    def __init__(self, root: object, fingerprint: Callable[[object], Fingerprint]) -> None:
        self.digest = hashlib.sha256()
        self.parts: list[Fingerprint] = []
        self._root, self._fingerprint = root, fingerprint
        super().__init__(self, 5)

    def write(self, data: bytes) -> None:
        self.digest.update(pickle.PickleBuffer(data).raw())

    def persistent_id(self, value: object) -> int | None:
        if value is self._root or type(value) in (tuple, dict, pickle.PickleBuffer):
            return None
        self.parts.append(self._fingerprint(value))
        return 0


def _of_constant(value: object) -> Fingerprint:
    if type(value) is types.FunctionType:  # by its code, since a decorator copies the names of what it wraps
        code = value.__code__
        body = (code.co_code, code.co_names, [each for each in code.co_consts if type(each) in PLAIN])
        return _of_text(value.__globals__.get("__name__"), code.co_name, body if code.co_name == "<lambda>" else ())
    if isinstance(value, types.ModuleType | logging.Logger):
        return _of_text("module", vars(value).get("__name__") or vars(value).get("name"))
    if isinstance(value, type) or type(value) is CACHED_FUNCTION:
        return _of_text(module_of(value), getattr(value, "__qualname__", ""))
    if isinstance(
        value, os.PathLike | enum.Enum | np.generic | np.dtype | range | slice | np.ufunc | str | int | float
    ):
        return _of_text(type(value).__name__, repr(value))
    return _of_text(type(value).__qualname__, getattr(value, "__name__", None))


def _of_array(values: Any) -> Fingerprint:
    transposed = values.flags.f_contiguous and not values.flags.c_contiguous  # as pandas has them: no copy is needed
    flat = np.ascontiguousarray(values.T if transposed else values).reshape(-1)
    data = repr(flat.tolist()).encode() if flat.dtype.kind in "OT" or flat.dtype.hasobject else flat.view(np.uint8).data
    return Fingerprint(_digest(f"{values.dtype} {values.shape} {transposed}".encode(), data))


def _of_tensor(tensor: Any) -> Fingerprint:
    dense = tensor.detach().cpu().to_dense().resolve_conj().contiguous().reshape(-1)
    data = dense.view(sys.modules["torch"].uint8).numpy().data if len(dense) else b""
    return Fingerprint(_digest(f"{tensor.dtype} {tuple(tensor.shape)}".encode(), data))
