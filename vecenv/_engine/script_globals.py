"""What the script has set in modules that a worker imports afresh: finding it, and setting it there too.

A worker's modules are compared with the caller's. Where two fresh imports also differ from each other, the value is
one that each import makes for itself, such as a generator or a port, and it stays the worker's own.
"""

import dis
import importlib
import importlib.util
import io
import pickle
import sys
import types
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import cloudpickle

from vecenv._code.as_imported import AS_IMPORTED
from vecenv._code.modules import Owner, is_own, module_of, own_modules, owner_of, package_of
from vecenv._state import contents, refilling
from vecenv._state.entries import ITEMS, STATE, Contents, spelled
from vecenv._state.fingerprints import Fingerprinter
from vecenv._state.kinds import CACHED_FUNCTION, Kind, kind_of
from vecenv._state.walking import MAX_ELEMENTS, is_client, is_library_object

#: A module's name, and then the entries that lead from its globals to a value.
Path = tuple[Any, ...]
# Scripts also set the constants of Gymnasium's own tasks.
_TASKS = tuple(f"gymnasium.envs.{family}." for family in ("box2d", "classic_control", "mujoco", "toy_text"))
_MAX_DEPTH = 8


class TypedFingerprint(NamedTuple):
    type: str
    #: None for an object whose entries have fingerprints of their own.
    digest: bytes | None


ModuleFingerprints = dict[Path, TypedFingerprint]


def watched_modules(used: Iterable[str]) -> set[str]:
    """The imported modules in which a setting could matter to environments that refer to the modules `used`."""
    simulators = {package_of(name) for name in used if owner_of(name) in (Owner.USER, Owner.OTHER_LIBRARY)}
    simulators -= {"", "cloudpickle", "ray"}
    loaded = [name for name, module in list(sys.modules.items()) if type(module) is types.ModuleType]
    libraries = {name for name in loaded if name.startswith(_TASKS) or package_of(name) in simulators}
    return (own_modules().keys() | libraries) - {"__main__"}


def imports_in(code: types.CodeType, package: str, watched: Collection[str]) -> Iterator[str]:
    """Yield those of `watched` that `code` imports, be it only when one of its functions is called."""
    ends = {name.rpartition(".")[2] for name in watched}
    for each in contents.code_in(code):
        if any(name.rpartition(".")[2] in ends for name in each.co_names):
            steps = [step for step in dis.get_instructions(each) if step.opname != "EXTENDED_ARG"]
            for level, members, step in zip(steps, steps[1:], steps[2:]):
                if step.opname == "IMPORT_NAME":
                    with suppress(ImportError):  # a relative import, outside any package
                        module = importlib.util.resolve_name("." * level.argval + step.argval, package)
                        names = [module, *(f"{module}.{member}" for member in members.argval or ())]
                        yield from (name for name in names if name in watched)


def import_all(used: Iterable[str], watched: Collection[str]) -> None:
    """In a worker: import the modules `used`, and those that the user's modules would only import later."""
    waiting, scanned = set(used), set[str]()
    while waiting:
        for name in sorted(waiting):
            with suppress(Exception):  # the environment will meet it again, and report it
                importlib.import_module(name)
        waiting = set()
        for name in [name for name in imported(watched) if name not in scanned and is_own(name)]:
            scanned.add(name)
            spec: Any = sys.modules[name].__spec__
            if hasattr(spec and spec.loader, "get_code"):
                waiting.update(imports_in(spec.loader.get_code(name), spec.parent, watched))
        waiting -= sys.modules.keys()


def imported(watched: Collection[str]) -> list[str]:
    return sorted(sys.modules.keys() & watched)


def _held_by(value: object, module: str) -> Contents | None:
    """The entries of an object that is compared entry by entry."""
    if isinstance(value, type | types.FunctionType):
        return contents.read(value) if module_of(value) == module else None
    if kind_of(value) is not Kind.FILLABLE or is_library_object(value) or type(value) is CACHED_FUNCTION:
        return None
    if isinstance(value, contents.GENERATORS) or module_of(type(value)) == "numpy":
        return None
    held = contents.read(value)
    return None if len(held) > MAX_ELEMENTS or held.keys() & {ITEMS, STATE} else held


def _globals_of(module: str) -> Contents:
    """A library's private names are its own business."""
    hidden = "__" if is_own(module) else "_"
    return {name: each for name, each in list(vars(sys.modules[module]).items()) if not name.startswith(hidden)}


def _values_in(modules: Sequence[str]) -> Iterator[tuple[Path, Any, TypedFingerprint]]:
    fingerprint = Fingerprinter(is_client=is_client)
    queue = deque[tuple[Path, Any]](((m, name), each) for m in modules for name, each in _globals_of(m).items())
    first_paths: dict[int, Path] = {}
    while queue:
        path, value = queue.popleft()
        if isinstance(value, types.ModuleType) and value.__name__ == f"{path[0]}.{path[-1]}":
            continue  # a package gains an attribute for each of its modules that is imported
        label = type(value).__qualname__
        if len(path) > _MAX_DEPTH or (held := _held_by(value, path[0])) is None:
            yield path, value, TypedFingerprint(label, fingerprint(value).digest)
        elif first_paths.setdefault(id(value), path) != path:
            yield path, value, TypedFingerprint(label, repr(first_paths[id(value)]).encode())
        else:
            queue += (((*path, entry), each) for entry, each in held.items())
            yield path, value, TypedFingerprint(_name_of(value), None)


def _name_of(value: object) -> str:
    if isinstance(value, types.FunctionType):
        return f"{value.__code__.co_name} {value.__code__.co_firstlineno} {value.__globals__.get('__name__')}"
    return value.__qualname__ if isinstance(value, type) else type(value).__qualname__


def fingerprint_modules(modules: Sequence[str]) -> ModuleFingerprints:
    """Return a fingerprint of each global and class attribute of `modules`, and of what those hold."""
    return {path: found for path, _, found in _values_in(modules)}


def differences(
    ours: ModuleFingerprints, fresh: Sequence[ModuleFingerprints], assigned: Collection[Path] = ()
) -> list[Path]:
    """Return where `ours` has what none of the `fresh` imports would have made, outermost paths only.

    :param assigned: the paths that are settings even if each import has another value there.
    """
    found: list[Path] = []
    for path in {**ours, **fresh[0]}:
        if len(path) > 2 and not all(path[:-1] in each and each[path[:-1]] == ours.get(path[:-1]) for each in fresh):
            continue
        own, theirs = ours.get(path), {each.get(path) for each in fresh}
        other_type = own and None not in theirs and own.type not in {each and each.type for each in theirs}
        if own not in theirs and (len(theirs) == 1 or other_type or path in assigned):
            found.append(path)
    return found


def assigned_since_import(modules: Sequence[str]) -> set[Path]:
    return {path for path, value, _ in _values_in(modules) if AS_IMPORTED.get(path, value) is not value}


def name_of(path: Path) -> str:
    return path[0] + "".join(map(spelled, path[1:]))


def _is_decorated(value: object, path: Path) -> bool:
    """Whether it is the module's own function, inside the wrapper of another module's decorator."""
    named = isinstance(value, types.FunctionType) and (value.__module__, value.__name__) == path
    return named and module_of(value) not in (path[0], "__main__")


def _refers_to(value: object, ids: Collection[int]) -> bool:
    found = []

    class Finder(cloudpickle.Pickler):
        def persistent_id(self, part: object) -> None:
            found.append(id(part) in ids)

    with suppress(Exception):  # the caller deals with a value that has no pickle
        Finder(io.BytesIO()).dump(value)
    return any(found)


def pack(modules: Sequence[str], paths: Sequence[Path], fresh: ModuleFingerprints) -> bytes:
    """Return the values at `paths`, for `apply`. Raise if one cannot be sent."""
    wanted, fingerprint = set(paths), Fingerprinter(is_client=is_client)
    values = {path: value for path, value, _ in _values_in(modules) if path in wanted}
    # What a module defines only in the first process is no setting, and SB3's workers would lack it too.
    only_here = {
        id(value)
        for path, value in values.items()
        if isinstance(value, type | types.FunctionType)
        and path not in fresh
        and path == (module_of(value), value.__qualname__)
    }
    for path, value in list(values.items()):
        if only_here and _refers_to(value, only_here):
            wanted.remove(path)
            continue
        try:
            if not fingerprint(value).is_savable:
                raise TypeError("it holds a file, a lock, a connection or the like")
            cloudpickle.dumps(value, 5)
        except Exception as error:
            in_library = not (is_own(path[0]) or is_own(value))
            is_as_imported = path in fresh and fresh[path].type == type(value).__qualname__
            if in_library or (is_as_imported and (is_library_object(value) or _is_decorated(value, path))):
                wanted.remove(path)  # what a library has opened for this process
                continue
            raise TypeError(
                f"{name_of(path)} was set after {path[0]} was imported, and cannot be sent to a worker ({error}). Set "
                'it inside the env_fn, or use DummyVecEnv or SubprocVecEnv(..., start_method="fork").'
            ) from error
    return cloudpickle.dumps([(path, path in values, values.get(path)) for path in paths if path in wanted], 5)


def apply(packed: bytes) -> None:
    """In a worker: make the settings. A path that is not present is one that the script deleted."""
    settings = pickle.loads(packed) if packed else []
    holders = []
    for (module, *entries), _, _ in settings:
        holder: Any = importlib.import_module(module)
        for entry in entries[:-1]:
            holder = vars(holder)[entry] if isinstance(holder, types.ModuleType) else contents.read(holder)[entry]
        holders.append(holder)
    for holder, (path, present, value) in zip(holders, settings):
        if present:
            refilling.write(holder, path[-1], value)
        else:
            refilling.delete(holder, path[-1])
