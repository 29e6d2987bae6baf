"""The values inside a handle that is only a container, such as a curriculum's level in a `multiprocessing.Value`.

The handle itself stays as each launch makes it, and gets the saved values.
"""

import array
import ctypes
import functools
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from vecenv._state.modules import is_own_module, loaded_classes, module_of

#: The codes of ctypes' characters and numbers. The others are pointers, which mean nothing to another process.
_DATA_CODES = frozenset("cu?bBhHiIlLqQfdg")


class Access(NamedTuple):
    #: Returns a plain object with the handle's values.
    get: Callable[[Any], Any]
    #: Gives the handle the values of such an object.
    put: Callable[[Any, Any], object]
    #: Whether it can wake another process, which may be a simulator with state of its own.
    signals: bool = False


def _refill(container: Any, values: Any) -> None:
    container.clear()
    container.update(values)


def _put_each(sequence: Any, values: list[object]) -> None:
    for position, value in enumerate(values):
        sequence[position] = value


def _put_all(sequence: Any, values: list[object] | array.array) -> None:
    sequence[:] = values


def _put_attributes(namespace: Any, values: types.SimpleNamespace) -> None:
    for name in vars(_copy_from_manager(namespace)).keys() - vars(values).keys():
        delattr(namespace, name)
    for name, value in vars(values).items():
        setattr(namespace, name, value)


def _copy_from_manager(proxy: Any) -> Any:
    return proxy._getvalue()  # noqa: SLF001 (documented, in spite of its name)


def _bytes_of(raw: Any) -> np.ndarray:
    return np.frombuffer(raw, np.uint8)


_RAW = Access(_bytes_of, lambda raw, values: np.copyto(_bytes_of(raw), values))
_SYNCHRONIZED = Access(lambda held: _bytes_of(held.get_obj()), lambda held, values: _RAW.put(held.get_obj(), values))
_EVENT = Access(lambda event: [event.is_set()], lambda event, flag: event.set() if flag[0] else event.clear(), True)
_BY_CLASS = {
    "threading.Event": _EVENT,
    "multiprocessing.synchronize.Event": _EVENT,
    "multiprocessing.managers.EventProxy": _EVENT,
    "multiprocessing.sharedctypes.SynchronizedBase": _SYNCHRONIZED,
    "multiprocessing.shared_memory.ShareableList": Access(list, _put_each),
    "multiprocessing.managers.DictProxy": Access(_copy_from_manager, _refill),
    "multiprocessing.managers.ListProxy": Access(_copy_from_manager, _put_all),
    "multiprocessing.managers.ArrayProxy": Access(_copy_from_manager, _put_all),
    "multiprocessing.managers.ValueProxy": Access(lambda proxy: [proxy.get()], lambda proxy, one: proxy.set(*one)),
    "multiprocessing.managers.NamespaceProxy": Access(
        lambda proxy: types.SimpleNamespace(**vars(_copy_from_manager(proxy))), _put_attributes
    ),
    "threading.local": Access(
        lambda local: types.SimpleNamespace(**vars(local)), lambda local, values: _refill(vars(local), vars(values))
    ),
    "weakref.WeakKeyDictionary": Access(dict, _refill),
    "weakref.WeakValueDictionary": Access(dict, _refill),
    "weakref.WeakSet": Access(set, _refill),
}
#: The handles that users subclass, and give attributes of their own.
_EXTENDED = (
    "threading.Thread", "multiprocessing.process.BaseProcess", "logging.Handler",
    "torch.utils.tensorboard.SummaryWriter", "stable_baselines3.common.logger.Logger",
)  # fmt: skip


@functools.lru_cache(4096)
def _access_by_class(kind: type) -> Access | None:
    if issubclass(kind, (ctypes.c_int.__base__, ctypes.Array, ctypes.Structure, ctypes.Union)):  # type: ignore[arg-type]
        return _RAW
    found = next((access for name, access in _BY_CLASS.items() if issubclass(kind, loaded_classes(name))), None)
    is_own = is_own_module(module_of(kind)) and kind.__dictoffset__ != 0
    return found or (_own_attributes(kind) if is_own and issubclass(kind, loaded_classes(*_EXTENDED)) else None)


def _own_attributes(kind: type) -> Access:
    """Of the user's subclass of a handle: those that the code of the library's classes does not name."""
    members = (each for base in kind.__mro__ if not is_own_module(module_of(base)) for each in vars(base).values())
    theirs = {name for each in members if type(each) is types.FunctionType for name in each.__code__.co_names}
    return Access(
        lambda held: types.SimpleNamespace(**{name: each for name, each in vars(held).items() if name not in theirs}),
        lambda held, values: vars(held).update(vars(values)),
        signals=True,
    )


def _is_data(kind: Any) -> bool:
    if issubclass(kind, ctypes.Structure | ctypes.Union):
        return all(_is_data(field[1]) for field in vars(kind).get("_fields_", ()))
    return _is_data(kind._type_) if issubclass(kind, ctypes.Array) else getattr(kind, "_type_", None) in _DATA_CODES


def access_to(value: Any) -> Access | None:
    """None unless it is such a handle."""
    access = _access_by_class(type(value))  # type: ignore[arg-type]
    if access is _RAW or access is _SYNCHRONIZED:
        raw = value if access is _RAW else value.get_obj()
        is_shared = "_wrapper" in getattr(raw, "__dict__", ())  # multiprocessing's hold on the memory
        return access if is_shared and _is_data(type(raw)) else None
    return access
