"""Pickles in which an object that the script built is only named, so that it comes back as its successor."""

import importlib
import io
import queue
import sys
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np
from gymnasium.utils import EzPickle

from vecenv._renamed import Unpickler
from vecenv._state import contents
from vecenv._state.kinds import PLAIN, Kind, kind_of
from vecenv._state.modules import is_own_module, module_of, package_of

_PUBLIC = ("vecenv", "vecenv.wrappers", "vecenv.serialize", "vecenv.rollout")
_FRESH = {type(threading.Lock()): threading.Lock, type(threading.RLock()): threading.RLock}


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, path_of: Callable[[object], str | None]) -> None:
        super().__init__(file, 5)
        self._path_of = path_of

    def persistent_id(self, value: Any) -> str | None:
        return None if type(value) in PLAIN else self._path_of(value)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is np.ndarray and contents.is_view(value) and (flat := value.base.ravel("K")).base is value.base:
            offset = value.__array_interface__["data"][0] - flat.__array_interface__["data"][0]
            return view_of, (value.base, value.shape, value.dtype, offset, value.strides)
        if contents.is_tensor(value) and (value.device.type != "cpu" or (value.is_leaf and value.grad is not None)):
            gradient = value.grad if value.is_leaf else None
            return tensor_on, (kind, value.detach().cpu(), str(value.device), value.requires_grad, gradient)
        if kind is types.FunctionType and is_own_module(value.__globals__.get("__name__")):
            return _function_parts(value)
        if kind is types.CellType:
            return empty_cell, (), contents.read(value), None, None, fill
        if kind is weakref.ref and value() is not None:
            return weakref.ref, (value(),)
        if kind in _FRESH:
            return fresh_lock, (kind.__name__,)
        if kind is queue.Queue:
            return queue.Queue, (value.maxsize,), {"queue": value.queue}
        if isinstance(value, type) and (name := _public_name(value)):
            return public_class, name
        ours = package_of(module_of(kind)) == "vecenv" and kind_of(value) is Kind.FILLABLE
        if ours or isinstance(value, EzPickle):  # the latter's own pickle holds only its constructor's arguments
            return object.__new__, (kind,), contents.read(value) if ours else dict(vars(value)), None, None, fill
        return super().reducer_override(value)


def _function_parts(function: Any) -> tuple[Any, ...]:
    """It keeps the very globals and enclosing variables that it has, of which cloudpickle would take copies."""
    module = sys.modules.get(function.__globals__["__name__"])
    variables = module if module and vars(module) is function.__globals__ else function.__globals__
    state = {name: each for name, each in contents.read(function).items() if contents.is_writable(name)}
    return function_of, (function.__code__, variables, function.__closure__), state, None, None, fill


def _public_name(kind: type) -> tuple[str, str] | None:
    if package_of(module_of(kind)) != "vecenv":
        return None
    packages = (sys.modules[name] for name in _PUBLIC if name in sys.modules)
    name = kind.__name__
    return next(
        ((each.__name__, name) for each in packages if name in each.__all__ and getattr(each, name) is kind), None
    )


# Stored runs name the functions below.


def view_of(base: np.ndarray, shape: tuple[int, ...], dtype: np.dtype, offset: int, strides: tuple[int, ...]) -> object:
    return np.ndarray(shape, dtype, base.ravel("K").view(np.uint8) if base.ndim > 1 else base, offset, strides)


def tensor_on(kind: type, values: Any, device: str, requires_grad: bool, gradient: Any) -> object:
    """On a machine that lacks its device, a tensor comes back on the CPU."""
    torch = sys.modules["torch"]
    place = torch.device(device)
    backend = getattr(torch, place.type)
    if place.type != "cpu" and backend.is_available() and (place.index or 0) < backend.device_count():
        values = values.to(place)
    tensor = (
        kind(values, requires_grad) if issubclass(kind, torch.nn.Parameter) else values.requires_grad_(requires_grad)
    )
    tensor.grad = gradient
    return tensor


def function_of(code: types.CodeType, variables: Any, closure: Any) -> object:
    return types.FunctionType(code, variables if isinstance(variables, dict) else vars(variables), None, None, closure)


def empty_cell() -> object:
    return types.CellType()


def fresh_lock(name: str) -> object:
    return next(make for kind, make in _FRESH.items() if kind.__name__ == name)()


def public_class(package: str, name: str) -> object:
    return getattr(importlib.import_module(package), name)


def fill(target: object, held: contents.Contents) -> None:
    for entry, value in held.items():
        contents.write(target, entry, value)


def dumps(value: object, path_of: Callable[[object], str | None]) -> bytes:
    _Pickler(file := io.BytesIO(), path_of).dump(value)
    return file.getvalue()


def loads(data: bytes, find: Callable[[str], object]) -> Any:
    class Reader(Unpickler):
        def persistent_load(self, path: str) -> object:
            return find(path)

    return Reader(io.BytesIO(data)).load()
