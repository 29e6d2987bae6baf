"""Reads what one object holds, entry by entry."""

import array
import functools
import gc
import io
import random
import types
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from vecenv._code.modules import is_instance
from vecenv._state import sets
from vecenv._state.entries import GONE, ITEMS, ITERATED, STATE, Contents, is_plain_key
from vecenv._state.function_caches import cache_contents
from vecenv._state.handle_values import access_to
from vecenv._state.kinds import CACHED_FUNCTION, JITTED, MUJOCO, slots_of
from vecenv._state.saved_names import saved_names

#: The attributes that live in native memory, by the class that has them.
_NATIVE = {"collections.defaultdict": ("default_factory",), "torch.Tensor": ("requires_grad", "_backward_hooks")}
GENERATORS = random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator, np.random.SeedSequence


def is_tensor(value: object) -> bool:
    return is_instance(value, "torch.Tensor")


def is_mujoco(value: object) -> bool:
    return is_instance(value, *MUJOCO)


def is_view(value: np.ndarray) -> bool:
    """Whether its values are those of another array."""
    return type(value.base) is np.ndarray and not value.dtype.hasobject and not value.base.dtype.hasobject


def read(value: object) -> Contents:
    """Return the contents of a fillable object. Nothing is copied deeply."""
    if access := access_to(value):
        with suppress(OSError, EOFError, TypeError):  # the last from shared memory that was closed
            return read(access.get(value))
        return {GONE: True}
    if isinstance(value, type):
        return {name: each for name, each in vars(value).items() if _is_class_state(name, each)}
    if isinstance(value, types.ModuleType):
        return _globals_of(vars(value))
    if issubclass(type(value), io.IOBase) and not isinstance(value, io.BytesIO | io.StringIO):
        return _position_of(value)
    if type(value) is types.FunctionType:
        cells: Contents = {f"<{name}>": cell for name, cell in zip(value.__code__.co_freevars, value.__closure__ or ())}
        defaults: Contents = {"__defaults__": value.__defaults__, "__kwdefaults__": value.__kwdefaults__}
        return {**cells, **defaults, **_attributes(value)}
    if type(value) is types.CellType:
        with suppress(ValueError):  # not assigned yet
            return {"cell_contents": value.cell_contents}
        return {}
    if type(value) is CACHED_FUNCTION:
        return cache_contents(value)
    if is_mujoco(value):
        kinds = np.ndarray | float | (int if type(value).__name__ == "MjOption" else float)
        fields = ((name, getattr(value, name, None)) for name in dir(value) if not name.startswith("_"))
        return {name: field for name, field in fields if isinstance(field, kinds) or name == "opt"}
    return {**_elements(value), **_attributes(value)}


def _globals_of(variables: dict[str, Any]) -> Contents:
    hidden = getattr(variables["get_ipython"](), "user_ns_hidden", ()) if "get_ipython" in variables else ()
    return {name: each for name, each in list(variables.items()) if not (name.startswith("__") or name in hidden)}


def _position_of(file: Any) -> Contents:
    """How far a file that is only read has been read."""
    with suppress(OSError, ValueError):  # it is closed
        if file.readable() and file.seekable() and not file.writable() and file.fileno() > 2:
            with suppress(OSError):
                return {STATE: file.tell()}
            return {ITERATED: True}
    return {}


def native_attributes(value: object) -> Contents:
    """What a run can change of an object besides its contents. It is no part of an environment's task."""
    names = (name for kind, names in _NATIVE.items() if is_instance(value, kind) for name in names)
    return {name: getattr(value, name) for name in names}


def _is_class_state(name: str, attribute: object) -> bool:
    if name.startswith("__") and name.endswith("__"):
        return isinstance(attribute, types.FunctionType)
    return not (name.startswith("_abc_") or isinstance(attribute, types.MemberDescriptorType))


def _elements(value: Any) -> Contents:
    if isinstance(value, dict):
        items = list(value.items())
        if not all(map(is_plain_key, value)):
            return {ITEMS: tuple(items)}
        return {(key,): item for key, item in items if key != "__builtins__"}
    if isinstance(value, list | deque | set):
        return {ITEMS: sets.members(value) if isinstance(value, set) else tuple(value)}
    if isinstance(value, np.ndarray):
        if value.dtype.hasobject and not value.dtype.names:
            return {ITEMS: tuple(value.flat)}
        return {"<base>": value.base} if is_view(value) else {STATE: value}
    if isinstance(value, bytearray | array.array):
        return {STATE: bytes(value)}
    if isinstance(value, io.BytesIO | io.StringIO):
        return {} if value.closed else {STATE: (value.getvalue(), value.tell())}
    if isinstance(value, np.random.Generator):
        return {"<bit_generator>": value.bit_generator}
    if isinstance(value, np.random.BitGenerator):
        return {STATE: value.state, "<seed_seq>": value.seed_seq}
    if isinstance(value, np.random.SeedSequence):
        return {STATE: value.state}
    if isinstance(value, np.random.RandomState) or is_instance(value, "torch.Generator"):
        return {STATE: value.get_state()}
    if isinstance(value, random.Random):
        return {STATE: value.getstate()}
    if is_tensor(value):
        return {STATE: value.detach(), "grad": value.grad if value.is_leaf else None}
    return {}


def _attributes(value: object) -> Contents:
    kind: Any = type(value)
    found: Contents = dict(object.__getattribute__(value, "__dict__")) if kind.__dictoffset__ else {}
    for name, slot in slots_of(kind).items():
        with suppress(AttributeError):  # not assigned
            found[name] = slot.__get__(value)
    for name, saved in saved_names(kind).items():
        if saved and isinstance(getattr(kind, name, None), property):
            found[saved] = getattr(value, name)
        elif name in found:
            attribute = found.pop(name)
            if saved:
                found[saved] = attribute
    return found


def parts_of(value: Any) -> tuple[Any, ...]:
    """Return what a compound object holds."""
    if isinstance(value, tuple | frozenset):
        return tuple(value)
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, types.MethodType):
        return value.__self__, value.__func__
    if isinstance(value, property):
        return value.fget, value.fset
    if isinstance(value, staticmethod | classmethod):
        return (value.__func__,)
    if isinstance(value, functools.cached_property):
        return (value.func,)
    if isinstance(value, types.MappingProxyType):
        return tuple(gc.get_referents(value))
    if is_instance(value, JITTED):
        return (value.py_func,)
    return value.__self__, value.__name__


def code_in(code: types.CodeType) -> Iterator[types.CodeType]:
    """Yield `code`, and that of every function and class inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from code_in(constant)
