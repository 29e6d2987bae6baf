"""Pickles in which a live object is only named, so that a reference to it comes back as one to its successor."""

import hashlib
import io
import os
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from operator import attrgetter
from types import FunctionType
from typing import Any, BinaryIO, NamedTuple

import cloudpickle
import numpy as np
from gymnasium.utils import EzPickle

from vecenv._engine.keeping.contents import PLAIN, is_tensor
from vecenv._renamed import Unpickler

#: Returns the name of a live object, or None for one that is to be pickled.
Namer = Callable[[object], str | None]


class Pickler(cloudpickle.Pickler):
    """Refuses what would come back without its state. The script's classes and functions stay the script's."""

    def __init__(self, file: BinaryIO, name_of: Namer) -> None:
        super().__init__(file, 5)
        self._name_of = name_of

    def persistent_id(self, value: Any) -> Any:
        return self._name_of(value)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, EzPickle | io.TextIOWrapper) and value not in (sys.stdout, sys.stderr):
            raise pickle.PicklingError(f"a {type(value).__name__} loses its state in a pickle")
        if is_tensor(value) and value.is_leaf and value.grad is not None:
            return _with_gradient, (*value.__reduce_ex__(5), value.grad)
        if isinstance(value, type | FunctionType) and value.__module__ == "__main__":
            with suppress(AttributeError):
                if attrgetter(value.__qualname__)(sys.modules["__main__"]) is value:
                    return NotImplemented  # pickle's own way, by name
        return super().reducer_override(value)


def _with_gradient(build: Callable[..., Any], arguments: tuple[Any, ...], gradient: object) -> object:
    """torch's own pickle of a tensor leaves its gradient out."""
    tensor = build(*arguments)
    tensor.grad = gradient
    return tensor


def dumps(value: object, name_of: Namer) -> bytes:
    Pickler(file := io.BytesIO(), name_of).dump(value)
    return file.getvalue()


def loads(data: bytes, find: Callable[[str], object]) -> Any:
    class Reader(Unpickler):
        def persistent_load(self, name: str) -> object:
            return find(name)

    return Reader(io.BytesIO(data)).load()


class Print(NamedTuple):
    """What tells one value from another, in this process and in a later one."""

    #: ("plain", its type, the value), or ("digest", the SHA-256 of its pickle).
    mark: tuple[Any, ...]
    size: int = 0
    #: The live objects that it refers to.
    needs: frozenset[str] = frozenset()


class _Digester(Pickler):
    def __init__(self, name_of: Namer) -> None:
        self.digest, self.size = hashlib.sha256(), 0
        self.needs: set[str] = set()
        super().__init__(self, name_of)

    def write(self, data: bytes) -> None:
        self.digest.update(view := pickle.PickleBuffer(data).raw())
        self.size += len(view)

    def persistent_id(self, value: Any) -> Any:
        if name := self._name_of(value):
            self.needs.add(name)
            return name
        # The pickles of these depend on addresses and on the seed of string hashes, or hold a whole file.
        if is_tensor(value) and not value.is_sparse:
            return [*value.shape], value.detach().cpu().reshape(-1).contiguous().view(
                sys.modules["torch"].uint8
            ).numpy()
        if type(value) in (set, frozenset) and all(isinstance(item, PLAIN) for item in value):
            return sorted(map(repr, value))
        return str(value.shape) if isinstance(value, np.memmap) and value.mode == "r" else None


def print_of(value: Any, name_of: Namer) -> Print | None:
    """Return None if `value` cannot be pickled."""
    if isinstance(value, os.PathLike):
        return Print(("plain", "path", os.fspath(value)))
    if value is None or type(value) in (bool, int) or (type(value) is str and len(value) < 1000):
        return Print(("plain", type(value).__name__, value))
    if isinstance(value, float | np.integer | np.floating) and value == value:
        return Print(("plain", type(value).__name__, np.asarray(value).item()))
    digester = _Digester(name_of)
    try:
        digester.dump(value)
    except Exception:
        return None
    return Print(("digest", digester.digest.digest()[:12]), digester.size, frozenset(digester.needs))
