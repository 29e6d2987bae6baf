"""Reads the state of a run in checkpoint format 3, which named objects and their entries in another way.

An object was known by a path such as "Curriculum.levels[2]", or if it was a class or a function by its qualified name.
Its entries had the names of its attributes, and a function's were the globals that its code named.
"""

import functools
import hashlib
import io
import os
import pickle
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from types import FunctionType, MethodType, ModuleType
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np

from vecenv._code.modules import is_own
from vecenv._data.members import by_class_name, members_of, unique
from vecenv._state import contents, pickles, refilling
from vecenv._state.entries import ITEMS, STATE, spelled
from vecenv._state.facts import facts_of_file
from vecenv._state.generators import set_global_generators
from vecenv._state.inventory import is_listed
from vecenv._state.journal import Episode, journal_of
from vecenv._state.kinds import PLAIN, Kind, kind_of
from vecenv._state.processes import keeper_of
from vecenv._state.saved_names import saved_names

Saved = dict[str, Any]

#: The private attributes that this format stores of vecenv's own objects, and their lasting names.
_LASTING_NAMES = {
    "_history": "frames", "_view": "replay_view", "_trackers": "trackers", "_tracker": "tracker", "_meter": "meter",
    "_actions": "latest_actions", "_seeds": "restart_seeds", "_lives": "lives", "_commands": "command_counts",
    "_streaks": "streaks", "_replays": "calls", "_returns": "episode_returns", "_lengths": "episode_lengths",
    "_started": "started",
}  # fmt: skip
_MAX_ELEMENTS = 1000
_OBJECTS = "_vecenv_format3"


def _entry_for(target: object, name: str) -> str | None:
    """None for what is no longer state."""
    renamed = saved_names(type(target))  # type: ignore[arg-type]
    lasting = _LASTING_NAMES.get(name)
    return lasting if lasting and lasting in renamed.values() else renamed.get(name, name)


def _read(value: object) -> dict[Any, Any]:
    if isinstance(value, dict | list | deque | set):
        return {ITEMS: tuple(value.items() if isinstance(value, dict) else value), **getattr(value, "__dict__", {})}
    if isinstance(value, FunctionType):
        names = (
            name for code in contents.code_in(value.__code__) for name in code.co_names if not name.startswith("__")
        )
        found = {name: value.__globals__[name] for name in names if name in value.__globals__}
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or ()):
            found |= zip([name], contents.read(cell).values())
        return found if is_own(value) else {}
    if type(value) is np.ndarray:
        return {ITEMS: value}
    if contents.is_mujoco(value) or contents.is_tensor(value) or isinstance(value, type):
        return contents.read(value) if kind_of(value) is Kind.FILLABLE else {}
    return dict(getattr(value, "__dict__", {}))


def _write(target: Any, name: str, value: Any) -> None:
    if isinstance(target, FunctionType):
        cells = dict(zip(target.__code__.co_freevars, target.__closure__ or ()))
        if name in cells:
            cells[name].cell_contents = value
        else:
            target.__globals__[name] = value
    elif name == STATE and isinstance(target, np.random.Generator):
        target.bit_generator.state = value
    elif name == ITEMS and type(target) is np.ndarray:
        refilling.write(target, STATE, value)
    elif isinstance(target, type) or name in (ITEMS, STATE):
        refilling.write(target, name, value)
    elif entry := _entry_for(target, name):
        if entry == "replay_view" and value is not None:
            value = tuple(vars(value)[part] for part in ("_raw", "_normalized", "latest", "_terminals"))
        elif entry == "calls":
            value = [
                [(key, call.name, call.function.__name__, call.args) for key, call in calls.items() if call.may_change]
                for calls in value
            ]
        refilling.write(target, entry, value)


def _children(holder: object) -> Iterator[tuple[str, Any]]:
    for name, value in _read(holder).items():
        if name != ITEMS:
            yield from _unwrapped(f".{name}", value)
        elif type(value) is tuple and len(value) <= _MAX_ELEMENTS:
            for position, item in enumerate(value):
                key, item = item if isinstance(holder, dict) else (None, item)
                yield from _unwrapped(f"[{key!r}]" if isinstance(key, str | int) else f"[{position}]", item)
    yield from (("", kind) for kind in type(holder).__mro__ if is_own(kind))


def _unwrapped(path: str, value: object) -> Iterator[tuple[str, Any]]:
    if isinstance(value, functools.partial):
        value = value.func, value.args, value.keywords
    elif isinstance(value, MethodType):
        value = value.__self__, value.__func__
    if isinstance(value, tuple):
        for position, item in enumerate(value[:_MAX_ELEMENTS]):
            yield from _unwrapped(f"{path}[{position}]", item)
    elif type(value) not in PLAIN and not isinstance(value, ModuleType):
        yield path, value


def objects_of(saved: Saved, owners: Mapping[str, object], live: Mapping[str, object]) -> dict[str, Any]:
    """Find each object that the saved table names, in what the script has built."""
    table = saved["table"]
    found = {path: value for path, value in {**live, **owners}.items() if value is not None}
    seen, queue = set(map(id, found.values())), deque(owners)
    while queue:
        path = queue.popleft()
        for end, value in _children(found[path]):
            child = unique(value.__qualname__ if isinstance(value, type | FunctionType) else path + end, found)
            if id(value) not in seen and child in table:
                seen.add(id(value))
                found[child] = value
                queue.append(child)
    return {
        path: value for path, value in found.items() if path not in table or table[path][0] == type(value).__qualname__
    }


def restore(saved: Saved, objects: Mapping[str, Any], shared: list[Any], ignore: Collection[str]) -> dict[Any, Any]:
    """Put back what the run changed, and return the extras."""
    known = {**objects, **{f"shared {number}": value for number, value in enumerate(shared)}}
    values = pickles.loads(saved["values"], known.get)
    for path, (_, entries) in saved["table"].items():
        for name, (built, last, needs) in entries.items() if path in objects else ():
            if is_listed(path + spelled(name), ignore) or (built == last and name != STATE):
                continue
            if last == "gone" and not isinstance(objects[path], type | FunctionType):
                refilling.delete(objects[path], name)
            elif (path, name) in values and all(map(known.__contains__, needs)):
                _write(objects[path], name, values[path, name])
    return {key: value for (path, key), value in values.items() if not path}


def _mark(value: object) -> object:
    """What this format recorded of a plain value or of data, or None for anything else."""
    if value is None or type(value) in (bool, int, float) or (type(value) is str and len(value) < 1000):
        return value
    if type(value) is not np.ndarray and kind_of(value) is not Kind.OPAQUE:
        return None
    with suppress(pickle.PicklingError, TypeError):
        cloudpickle.Pickler(stream := io.BytesIO(), 5).dump(value.view() if type(value) is np.ndarray else value)
        return hashlib.sha256(stream.getvalue()).digest()[:12]
    return None


def find_environment(env: gym.Env, saved: Saved, live: Mapping[str, object]) -> list[str]:
    """Call this before anything is stepped. Return the labels of what makes `env` another task than the saved one."""
    keeper, objects = keeper_of(env), objects_of(saved, by_class_name(members_of(env)), live)
    vars(keeper).setdefault(_OBJECTS, {})[id(env)] = objects
    found = []
    for path, (_, entries) in saved["table"].items():
        held = _read(objects[path]) if path in objects and not contents.is_mujoco(objects[path]) else {}
        for name, (built, last, needs) in entries.items():
            is_a_fact = name in held and built and built == last and not needs and _entry_for(objects[path], name)
            if is_a_fact and _differs(held[name], built[-1], saved["files"].get(f"{path}.{name}")):
                found.append(path + spelled(name))
    return [label for label in found if not is_listed(label, keeper.ignore)]


def _differs(value: object, mark: object, digest_of_file: bytes | None) -> bool:
    if isinstance(value, str | os.PathLike) and (facts := facts_of_file("", value, False)):
        return digest_of_file not in (None, *facts[""].digests)
    has_only_moved = isinstance(value, str) and os.path.basename(value) == os.path.basename(str(mark))
    return not has_only_moved and _mark(value) not in (None, mark)


def restore_environment(env: gym.Env, saved: Saved, shared: list[Any], may_replay: bool) -> bool:
    """Return whether it is back where it was. After a replay, call this once more without."""
    keeper = keeper_of(env)
    extras = restore(saved, vars(keeper)[_OBJECTS][id(env)], shared, keeper.ignore)
    for name, member in by_class_name(members_of(env)).items():
        if ("state", name) in extras:
            member.restore_state(extras["state", name])
    if saved["generators"] and not may_replay:
        set_global_generators(saved["generators"])
    if not (may_replay and saved["started"] and (journal := journal_of(env))):
        return True
    if "episode" not in extras:
        return False
    for target, name, value in (entry for key, entry in extras.items() if key[0] == "before" and entry[0] is not None):
        _write(target, name, value)
    (arguments, generators), actions, calls, latest = extras["episode"]
    return journal.replay(Episode(arguments, generators, actions, calls, latest))
