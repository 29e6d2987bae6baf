"""Reads what one mutable object holds, and writes that back into it, so that whoever refers to it sees the change."""

import enum
import functools
import logging
import os
import random
import site
import sys
import sysconfig
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

#: An object's attributes by name. The two names below stand for what is not an attribute.
Contents = dict[str, Any]
#: The elements of a container or an array; the state of a generator or the values of a tensor.
ITEMS, STATE = "[items]", "[state]"
PLAIN = bool | int | float | complex | str | bytes | np.generic | os.PathLike | None
# The elements of a longer container are saved with it, and not looked at one by one.
_MAX_ELEMENTS = 1000
_LIBRARY_FOLDERS = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))


class _Instance:
    """An instance that is no larger than this class's keeps everything in its `__dict__`."""


def _is(value: object, module: str, *names: str) -> bool:
    """`isinstance`, for the classes of a library that need not have been imported."""
    library = sys.modules.get(module)
    return library is not None and isinstance(value, tuple(getattr(library, name) for name in names))


def _is_mujoco(value: object) -> bool:
    return _is(value, "mujoco", "MjData", "MjModel", "MjOption")


def is_tensor(value: object) -> bool:
    return _is(value, "torch", "Tensor")


def is_instance(value: object) -> bool:
    """Whether it is an ordinary Python object, which has no state but its attributes."""
    if isinstance(value, type | FunctionType | ModuleType | enum.Enum | logging.Logger | tuple | PLAIN):
        return False
    small = type(value).__basicsize__ <= _Instance.__basicsize__
    return type(value) is SimpleNamespace or (small and type(value).__dictoffset__ != 0)


@functools.cache
def is_own_module(name: str | None) -> bool:
    """Whether the module is the user's code, and not an installed library."""
    file = getattr(sys.modules.get(name or ""), "__file__", None)
    ours = (name or "").partition(".")[0] == "vecenv"
    return name == "__main__" or bool(file and not ours and not file.startswith(_LIBRARY_FOLDERS))


def read(value: Any) -> Contents | None:
    """Return the contents, of which nothing is copied deeply. None if the object can only be pickled whole."""
    if isinstance(value, dict | list | deque | set):
        items = (
            frozenset(value) if isinstance(value, set) else tuple(value.items() if isinstance(value, dict) else value)
        )
        return {ITEMS: items, **getattr(value, "__dict__", {})}
    if type(value) is np.ndarray:
        return {ITEMS: value.view()}
    if isinstance(value, np.random.Generator):
        return {STATE: value.bit_generator.state}
    if isinstance(value, np.random.RandomState):
        return {STATE: value.get_state()}
    if type(value) is random.Random:
        return {STATE: value.getstate()}
    if isinstance(value, FunctionType):
        return _variables(value) if is_own_module(value.__module__) else {}
    if isinstance(value, type):
        own = vars(value) if is_own_module(value.__module__) and not issubclass(value, enum.Enum) else {}
        return {name: each for name, each in own.items() if isinstance(each, FunctionType) or _is_data(name, each)}
    if is_instance(value):
        return dict(vars(value))
    if is_tensor(value):
        return {STATE: value.detach(), "grad": value.grad if value.is_leaf else None}
    if _is(value, "torch", "Generator"):
        return {STATE: value.get_state()}
    if _is_mujoco(value):
        kinds = np.ndarray | float | (int if _is(value, "mujoco", "MjOption") else float)
        fields = ((name, getattr(value, name, None)) for name in dir(value) if not name.startswith("_"))
        return {name: field for name, field in fields if isinstance(field, kinds) or name == "opt"}
    return None


def _is_data(name: str, attribute: object) -> bool:
    return not (name.startswith(("__", "_abc_")) or hasattr(type(attribute), "__get__"))


def _global_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)


def _variables(function: FunctionType) -> Contents:
    """The global and enclosing variables that a function names."""
    names = (name for name in _global_names(function.__code__) if not name.startswith("__"))
    found = {name: function.__globals__[name] for name in names if name in function.__globals__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with suppress(ValueError):  # not assigned yet
            found[name] = cell.cell_contents
    return {name: value for name, value in found.items() if not isinstance(value, ModuleType)}


def write(target: Any, name: str, value: Any) -> None:
    """Put back one entry of what `read` returned."""
    if name == ITEMS and type(target) is np.ndarray:
        if target.flags.writeable:
            target[...] = value
    elif name == ITEMS:
        target.clear()
        if isinstance(target, dict | set):
            target.update(dict(value) if isinstance(target, dict) else value)
        else:
            target.extend(value)
    elif name == STATE and is_tensor(target):
        if (target.shape, target.dtype) == (value.shape, value.dtype):
            target.data.copy_(value)
        else:
            target.data = value
    elif name == STATE and isinstance(target, np.random.Generator):
        target.bit_generator.state = value
    elif name == STATE:
        (target.setstate if isinstance(target, random.Random) else target.set_state)(value)
    elif isinstance(target, FunctionType):
        cells = dict(zip(target.__code__.co_freevars, target.__closure__ or ()))
        if name in cells:
            cells[name].cell_contents = value
        else:
            target.__globals__[name] = value
    elif _is_mujoco(target) and isinstance(value, np.ndarray):
        if np.shape(field := getattr(target, name)) == value.shape:  # the rest is scratch space of a step
            write(field, ITEMS, value)
    elif isinstance(target, type) or is_tensor(target) or _is_mujoco(target):
        setattr(target, name, value)
    else:
        vars(target)[name] = value


def children(holder: object, contents: Contents) -> Iterator[tuple[str, Any]]:
    """Yield the objects in `contents` that may have state, each with the way to it, such as ".pool[3]"."""
    for name, value in contents.items():
        if name == STATE or isinstance(value, PLAIN) or (type(value) is np.ndarray and _is_mujoco(holder)):
            continue
        if name != ITEMS:
            yield from _unwrapped(f".{name}", value)
        elif type(value) is tuple and len(value) <= _MAX_ELEMENTS:
            for position, item in enumerate(value):
                if isinstance(holder, dict):
                    key, item = item
                    position = repr(key) if isinstance(key, str | int) else position  # type: ignore[assignment]
                yield from _unwrapped(f"[{position}]", item)


def _unwrapped(way: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, functools.partial):
        value = value.func, value.args, value.keywords
    elif isinstance(value, MethodType):
        value = value.__self__, value.__func__
    if isinstance(value, tuple):
        for position, item in enumerate(value[:_MAX_ELEMENTS]):
            yield from _unwrapped(f"{way}[{position}]", item)
    elif not isinstance(value, PLAIN):
        yield way, value


def global_generators() -> dict[str, Any]:
    """The states of Python's and NumPy's, and of torch's if that is imported."""
    states: dict[str, Any] = {"random": random.getstate(), "numpy": np.random.get_state()}
    if torch := sys.modules.get("torch"):
        states["torch"] = torch.get_rng_state()
        states["cuda"] = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return states


def set_global_generators(states: dict[str, Any]) -> None:
    random.setstate(states["random"])
    np.random.set_state(states["numpy"])
    if "torch" in states:
        torch = sys.modules["torch"]
        torch.set_rng_state(states["torch"])
        if states["cuda"] and torch.cuda.is_available():
            torch.cuda.set_rng_state_all(states["cuda"][: torch.cuda.device_count()])
