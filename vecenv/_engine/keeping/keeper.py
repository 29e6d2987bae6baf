"""Keeps everything that some objects hold, and names what it cannot keep.

Each mutable object that the script built is known by the way to it, such as "Curriculum.levels[2]". The next process
builds an object at the end of the same way, and the saved contents go into that one. All that was made later is
pickled whole, in one pickle, so that shared objects stay shared.
"""

import inspect
from collections import deque
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, NamedTuple

import gymnasium as gym

from vecenv._engine.keeping import contents
from vecenv._engine.keeping.contents import ITEMS, STATE, Contents
from vecenv._engine.keeping.pickles import Print, dumps, loads, print_of

#: Plain data, as a checkpoint holds it; see docs/formats.md.
Saved = dict[str, Any]
# A larger value is only saved once the run has changed it.
_ALWAYS_SAVED_BYTES = 1024
_SHARED = "shared "


class Owner(NamedTuple):
    """An object whose attributes are kept, but for those that are `skipped`."""

    value: Any
    skipped: Container[str] = ()


@dataclass
class _Built:
    value: Any
    #: The name of the owner from which it was reached.
    owner: str
    #: None for an object that is only referred to.
    skipped: Container[str] | None
    #: Whether it was reached through a global or enclosing variable, or a class.
    in_code: bool = False
    #: The mark of each entry of its contents, as the script built it.
    marks: dict[str, Any] = field(default_factory=dict)

    def contents(self) -> Contents:
        if self.skipped is None:
            return {}
        found = contents.read(self.value)
        return {k: v for k, v in (vars(self.value) if found is None else found).items() if k not in self.skipped}


class Difference(NamedTuple):
    """An entry that the script builds otherwise than it did for the saved run."""

    name: str
    before: tuple[Any, ...]
    now: tuple[Any, ...]
    changed_by_run: bool
    is_argument: bool
    #: Whether it is a generator's state or a tensor, which an unseeded script builds otherwise each time.
    may_be_random: bool
    in_code: bool


class Keeper:
    """Notes how `owners` are now, which must be as the script built them.

    :param live: objects whose state is someone else's business. They are only referred to.
    :param earlier: the keeper of an earlier call in this process. What it noted of the same owners still holds.
    """

    def __init__(
        self, owners: Mapping[str, Owner], live: Mapping[str, object], earlier: "Keeper | None" = None
    ) -> None:
        self.owners = owners
        self._built: dict[str, _Built] = {}
        self._ways: dict[int, str] = {}
        self._unpicklable: dict[str, str] = {}
        old = earlier.owners if earlier else {}
        same = {name for name, owner in owners.items() if name in old and old[name].value is owner.value}
        if earlier:
            self._built = {way: each for way, each in earlier._built.items() if each.owner in same}
            self._unpicklable = {way: name for way, name in earlier._unpicklable.items() if name in same}
            self._ways = {id(each.value): way for way, each in self._built.items()}
        self.refer_to(live)
        fresh = [
            self._add(name, _Built(owner.value, name, owner.skipped))
            for name, owner in owners.items()
            if name not in same
        ]
        for way in fresh:  # it grows
            fresh += self._add_children(way)
        for each in map(self._built.__getitem__, fresh):
            prints = {name: print_of(value, self.name_of) for name, value in each.contents().items()}
            each.marks = {name: found and found.mark for name, found in prints.items()}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()  # it hangs on an environment, whose copies do not need it

    def refer_to(self, live: Mapping[str, object]) -> None:
        for name, value in live.items():
            if value is not None:
                self._add(name, _Built(value, "", None))

    def name_of(self, value: object) -> str | None:
        return self._ways.get(id(value))

    def _add(self, way: str, built: _Built) -> str:
        if way in self._built:
            self._ways.pop(id(self._built[way].value), None)
        self._built[way], self._ways[id(built.value)] = built, way
        return way

    def _add_children(self, way: str) -> Iterator[str]:
        parent = self._built[way]
        classes = [("", kind) for kind in type(parent.value).__mro__ if contents.is_own_module(kind.__module__)]
        for step, value in [*contents.children(parent.value, parent.contents()), *classes]:
            if id(value) in self._ways:
                continue
            is_code = isinstance(value, type | FunctionType)
            child, in_code = value.__qualname__ if is_code else way + step, is_code or parent.in_code
            while child in self._built:
                child += "'"
            readable = contents.read(value) is not None
            may_hold_a_handle = not readable or (contents.is_instance(value) and not isinstance(value, gym.Env))
            if may_hold_a_handle and print_of(value, self.name_of) is None:
                self._add(child, _Built(value, parent.owner, None))
                self._unpicklable |= {} if in_code else {child: parent.owner}
            elif readable:
                yield self._add(child, _Built(value, parent.owner, (), in_code))

    def reachable(self, limit: float = float("inf"), leaves: tuple[type, ...] = ()) -> list[tuple[Any, Contents]]:
        """Return the mutable objects that the owners hold now, the nearest first, with their contents."""
        found: list[tuple[Any, Contents]] = []
        queue, seen = deque(owner.value for owner in self.owners.values()), set()
        while queue and len(found) < limit:
            if id(value := queue.popleft()) in seen or isinstance(value, (type, FunctionType, *leaves)):
                continue
            seen.add(id(value))
            built = self._built.get(self._ways.get(id(value), ""))
            if (held := built.contents() if built else contents.read(value)) is not None:
                found.append((value, held))
                queue.extend(child for _, child in contents.children(value, held))
        return found

    def save(self, extras: Mapping[Any, Any], shared: Mapping[int, int]) -> tuple[Saved, dict[str, str]]:
        """Return the state, and for each thing that could not be saved, its name and that of its owner.

        :param extras: further values for the same pickle. Those that cannot be saved are left out.
        :param shared: for the `id` of each object that the caller saves elsewhere, its number there.
        """

        def name_of(value: object) -> str | None:
            return self._ways.get(id(value)) or (f"{_SHARED}{shared[id(value)]}" if id(value) in shared else None)

        table, lost = {}, dict(self._unpicklable)
        values = {("", key): value for key, value in extras.items() if print_of(value, name_of)}
        for way, each in self._built.items():
            entries: dict[str, tuple[Any, ...]] = {name: (mark, "gone", ()) for name, mark in each.marks.items()}
            for name, value in each.contents().items():
                now, built = print_of(value, name_of), each.marks.get(name)
                entries[name] = built, now and now.mark, tuple(now.needs) if now else ()
                if now is None:
                    lost |= {} if each.in_code and built is None else {_label(way, name): each.owner}
                elif now.mark != built or now.size <= _ALWAYS_SAVED_BYTES or name == STATE:
                    values[way, name] = value
            table[way] = type(each.value).__qualname__, entries
        if not self._loads_again(data := dumps(values, name_of)):
            for way, name in [key for key, value in values.items() if not self._loads_again(dumps(value, name_of))]:
                del values[way, name]
                lost |= {_label(way, name): self._built[way].owner} if way else {}
            data = dumps(values, name_of)
        return {"table": table, "values": data}, lost

    def _loads_again(self, data: bytes) -> bool:
        try:
            loads(data, lambda way: self._built[way].value if way in self._built else None)
        except Exception:
            return False
        return True

    def _matching(self, saved: Saved) -> Iterator[tuple[str, _Built, dict[str, tuple[Any, ...]]]]:
        for way, (kind, entries) in saved["table"].items():
            if (each := self._built.get(way)) and type(each.value).__qualname__ == kind:
                yield way, each, entries

    def differences(self, saved: Saved) -> list[Difference]:
        found = []
        for way, each, entries in self._matching(saved):
            for name, (before, last, _) in entries.items():
                now = each.marks.get(name)
                if before and now and _spelled_plainly(before) != _spelled_plainly(now):
                    attribute = f"{way}.{name}".removeprefix(each.owner).replace("[", ".").strip(".").partition(".")[0]
                    is_argument = attribute in arguments_of(self.owners[each.owner].value)
                    facts = last != before, is_argument, name == STATE, each.in_code
                    found.append(Difference(_label(way, name), before, now, *facts))
        return found

    def restore(self, saved: Saved, shared: list[Any], left: Container[str] = ()) -> tuple[dict[Any, Any], list[str]]:
        """Put the state back. Return the extras, and the names of what found no place.

        An entry that the run never changed is a setting, and the script's value stands. Otherwise the saved one does.

        :param left: the names of further entries for which the script's value stands.
        """
        found = {way: each.value for way, each, _ in self._matching(saved)}
        found |= {f"{_SHARED}{number}": value for number, value in enumerate(shared)}
        values, homeless = loads(saved["values"], found.get), []
        for way, each, entries in self._matching(saved):
            held = each.contents()
            for name, (built, last, needs) in entries.items():
                is_setting = built == last and built != each.marks.get(name) and name != STATE
                if last == "gone" and name in held and hasattr(each.value, "__dict__") and not each.in_code:
                    del vars(each.value)[name]
                if is_setting or (way, name) not in values or _label(way, name) in left:
                    continue
                if name in held and (print_of(held[name], self.name_of) or Print(())).mark == last:
                    continue
                if not all(map(found.__contains__, needs)) or not _fits(each.value, name, values[way, name]):
                    homeless += [_label(way, name)] * (built != last)
                else:
                    contents.write(each.value, name, values[way, name])
        return {key: value for (way, key), value in values.items() if not way}, homeless


def _fits(target: Any, name: str, value: Any) -> bool:
    return name != ITEMS or getattr(target, "shape", None) == getattr(value, "shape", None)


def _label(way: str, name: str) -> str:
    return way if name in (ITEMS, STATE) else f"{way}.{name}"


def _spelled_plainly(mark: tuple[Any, ...]) -> object:
    """Equal for 1 and 1.0, and for a string and a Path."""
    return mark[-1]


def arguments_of(instance: object) -> set[str]:
    """The names of the parameters of its constructors."""
    constructors = (vars(kind).get("__init__") for kind in type(instance).__mro__)
    return {name for each in constructors if inspect.isfunction(each) for name in inspect.signature(each).parameters}
