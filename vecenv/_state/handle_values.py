"""The values inside a handle that is only a container, such as a curriculum's level in a `multiprocessing.Value`.

The handle itself stays as each launch makes it, and gets the saved values.
"""

import array
import ctypes
import functools
import mmap
import os
import types
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from typing import Any, NamedTuple

import numpy as np

from vecenv._code.modules import is_own, loaded_classes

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


def _put_attributes(namespace: object, values: types.SimpleNamespace) -> None:
    for name in vars(_copy_from_manager(namespace)).keys() - vars(values).keys():
        delattr(namespace, name)
    for name, value in vars(values).items():
        setattr(namespace, name, value)


def _copy_from_manager(proxy: Any) -> object:
    return proxy._getvalue()  # noqa: SLF001 (documented, in spite of its name)


def _bytes_of(raw: Any) -> np.ndarray:
    return np.frombuffer(raw, np.uint8)


def _count_of(semaphore: Any) -> int:
    return vars(semaphore)["_value"] if "_value" in vars(semaphore) else semaphore.get_value()


def _put_count(semaphore: Any, count: list[int]) -> None:
    surplus = _count_of(semaphore) - count[0]
    for _ in range(surplus):
        semaphore.acquire(False)
    for _ in range(-surplus):
        semaphore.release()


def _put_memory(memory: mmap.mmap, values: list[Any]) -> None:
    memory[:] = values[0]
    memory.seek(values[1])


def _value_of(variable: ContextVar[object]) -> list[object]:
    return [value for each, value in copy_context().items() if each is variable]


def _pages_of(database: Any) -> object:
    if not hasattr(database, "serialize"):  # Python 3.10 can only tell that it has changed
        return types.SimpleNamespace(**{"<changes>": database.total_changes})
    return [database.serialize() if database.execute("pragma page_count").fetchone()[0] else b""]


def _put_pages(database: Any, pages: list[bytes]) -> None:
    database.rollback()
    if pages[0]:
        database.deserialize(pages[0])


def _is_in_memory(handle: Any) -> bool:
    """Whether a memory map or a database has no file."""
    try:
        if isinstance(handle, mmap.mmap):
            return not handle.size()
        return not os.path.isabs(handle.execute("pragma database_list").fetchone()[2])  # a filled one is named "x"
    except OSError:
        return True
    except (ValueError, *loaded_classes("sqlite3.Error")):  # it is closed, or belongs to another thread
        return False


def _put_pixels(surface: Any, values: np.ndarray) -> None:
    if not surface.get_parent() and surface.get_buffer().length == values.size:
        surface.get_buffer().write(values.tobytes())


_COUNT = Access(lambda semaphore: [_count_of(semaphore)], _put_count, signals=True)
_MEMORY = Access(lambda memory: [memory[:], memory.tell()], _put_memory, signals=True)
_PAGES = Access(_pages_of, _put_pages)
_RAW = Access(_bytes_of, lambda raw, values: np.copyto(_bytes_of(raw), values))
_SYNCHRONIZED = Access(lambda held: _bytes_of(held.get_obj()), lambda held, values: _RAW.put(held.get_obj(), values))
_EVENT = Access(lambda event: [event.is_set()], lambda event, flag: event.set() if flag[0] else event.clear(), True)
_BY_CLASS = {
    "mmap.mmap": _MEMORY,
    "sqlite3.Connection": _PAGES,
    "threading.Semaphore": _COUNT,
    "multiprocessing.synchronize.Semaphore": _COUNT,
    "pygame.Surface": Access(
        lambda surface: np.frombuffer(surface.copy().get_buffer().raw, np.uint8).copy(), _put_pixels
    ),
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
    "contextvars.ContextVar": Access(_value_of, lambda variable, values: [*map(variable.set, values)]),
    "weakref.WeakKeyDictionary": Access(dict, _refill),
    "weakref.WeakValueDictionary": Access(dict, _refill),
    "weakref.WeakSet": Access(set, _refill),
}
#: The handles that users subclass, each with the attributes that it has itself.
_EXTENDED = {
    "threading.Thread": "_target _name _args _kwargs _daemonic _ident _native_id _tstate_lock _started _is_stopped "
    "_initialized _stderr _invoke_excepthook _handle _os_thread_handle _context",
    "multiprocessing.process.BaseProcess": "_identity _config _parent_pid _parent_name _popen _closed _target _args "
    "_kwargs _name _sentinel",
    "logging.Handler": "filters _name level formatter _closed lock stream",
    "torch.utils.tensorboard.SummaryWriter": "log_dir purge_step max_queue flush_secs filename_suffix file_writer "
    "all_writers default_bins",
    "stable_baselines3.common.logger.Logger": "name_to_value name_to_count name_to_excluded level dir output_formats",
}


@functools.lru_cache(4096)
def access_by_class(kind: type) -> Access | None:
    if issubclass(kind, (ctypes.c_int.__base__, ctypes.Array, ctypes.Structure, ctypes.Union)):  # type: ignore[arg-type]
        return _RAW
    found = next((access for name, access in _BY_CLASS.items() if issubclass(kind, loaded_classes(name))), None)
    theirs = next((names.split() for base, names in _EXTENDED.items() if issubclass(kind, loaded_classes(base))), None)
    if found or not (theirs and is_own(kind)):
        return found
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
    access = access_by_class(type(value))  # type: ignore[arg-type]
    if access is _RAW or access is _SYNCHRONIZED:
        raw = value if access is _RAW else value.get_obj()
        is_shared = "_wrapper" in getattr(raw, "__dict__", ())  # multiprocessing's hold on the memory
        return access if is_shared and _is_data(type(raw)) else None
    return None if access in (_MEMORY, _PAGES) and not _is_in_memory(value) else access
