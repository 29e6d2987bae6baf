"""What a run has changed of what the script built: finding it, saving it, and making the same changes later."""

import io
import os
from collections import deque
from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence
from operator import is_
from types import GeneratorType
from typing import Any, NamedTuple, TypedDict

import numpy as np

from vecenv._choices import how_to_ignore
from vecenv._code.modules import loaded_classes
from vecenv._files.secrets import Secrets, is_secret
from vecenv._state import contents, pickles, refilling
from vecenv._state.entries import GONE, ITEMS, ITERATED, STATE, Entry, Place, is_writable, spelled
from vecenv._state.fingerprints import Fingerprint
from vecenv._state.handle_values import access_to
from vecenv._state.inventory import NEW_HANDLE, Inventory, NotCopied, NotedObject, is_listed, label_of
from vecenv._state.kinds import Kind, is_picture, kind_of
from vecenv._state.views import Block, Memory
from vecenv._state.walking import MAX_ELEMENTS, Walk, is_client

# How an entry has changed. The order of a dict's keys counts as a further entry.
SET, DELETED, APPENDED, ORDERED = "set", "deleted", "appended", "ordered"
_ORDER = "[order]"
# All the values of a handle that was made since the start.
REFILLED = "refilled"


def _label_of(path: str, entry: Entry) -> str:
    return label_of(path + ("" if entry == _ORDER else spelled(entry)))


class Change(NamedTuple):
    built: NotedObject
    entry: Entry
    how: str
    value: Any = None
    fingerprint: Fingerprint = Fingerprint(b"")

    @property
    def label(self) -> str:
        return _label_of(*self.place)

    @property
    def place(self) -> Place:
        return self.built.path, self.entry

    @property
    def is_handle(self) -> bool:
        """A file or a lock stays as each launch makes it."""
        return self.fingerprint.has_handle and _is_handle(self.value)

    def saved_value(self) -> object:
        """An array's own values must not be taken for a reference to it, or for a view of it."""
        if self.entry != STATE and not contents.is_mujoco(self.built.value):
            return self.value
        if isinstance(self.value, np.ndarray):
            return self.value.copy()
        return self.value.clone() if contents.is_tensor(self.value) else self.value


class Section(TypedDict):
    """Plain data, as a run's folder holds it; see docs/formats.md."""

    #: For each object that changed: its path, its class's name, its root, and whether the state must find its place.
    targets: list[tuple[str, str, str, bool]]
    #: The paths of the objects that the values refer to, each with its root.
    references: dict[str, str]
    values: bytes


def _is_handle(value: object) -> bool:
    return kind_of(value) in (Kind.HANDLE, Kind.LOCK) or is_client(value)


class Findings(NamedTuple):
    changes: list[Change]
    #: What may have changed and cannot be saved.
    unknown: list[Change]
    #: Opaque objects that have changed, whose holders get new ones.
    replaced: list[NotedObject]

    @property
    def with_unknown(self) -> list[Change]:
        return self.changes + self.unknown


def find_changes(inventory: Inventory, ignore: Collection[str] = ()) -> Findings:
    found, fingerprint = Findings([], [], []), inventory.fingerprinter()
    for built in (each for each in inventory.built.values() if each.kind is Kind.OPAQUE):
        [(_, value, now)] = inventory.entries_of(built, fingerprint)
        moved_on = now.digest != built.digests[STATE]
        if now.has_unknown and (moved_on or not isinstance(value, GeneratorType)):
            found.unknown.append(Change(built, STATE, SET, value, now))
        elif moved_on and not now.has_handle:
            found.replaced.append(built)
    fingerprint = inventory.fingerprinter(found.replaced)
    for built in (each for each in list(inventory.built.values()) if each.kind is not Kind.OPAQUE):
        for change in _changes_of(built, list(inventory.entries_of(built, fingerprint))):
            savable = is_writable(change.entry) and not change.fingerprint.has_unknown
            (found.changes if savable else found.unknown).append(change)
    for listed in (found.changes, found.unknown):
        listed[:] = [c for c in listed if not (is_listed(c.label, ignore) or inventory.is_inside_a_client(c.built))]
    return found


def _changes_of(built: NotedObject, entries: list[tuple[Entry, Any, Fingerprint]]) -> Iterator[Change]:
    names = {entry: None for entry, _, _ in entries}
    for entry in built.digests:
        if not (entry in names or entry in (ITEMS, STATE) or GONE in names):
            yield Change(built, entry, DELETED)
    if type(built.value) is not built.class_as_built:
        yield Change(built, "__class__", SET, type(built.value), Fingerprint(type(built.value).__name__.encode()))
    for entry, value, now in entries:
        if now.digest == built.digests.get(entry) and entry != ITERATED:
            continue
        before: Any = built.entries.get(entry)
        grown = entry == ITEMS and isinstance(built.value, list | deque) and before and len(value) > len(before)
        if grown and len(before) <= MAX_ELEMENTS and all(map(is_, before, value)):
            yield Change(built, entry, APPENDED, value[len(before) :], now)
        else:
            yield Change(built, entry, SET, value, now)
    keys = [entry for entry in names if isinstance(entry, tuple)]
    if keys and keys != [key for key in {**built.entries, **names} if key in names and isinstance(key, tuple)]:
        yield Change(built, _ORDER, ORDERED, keys)


def random_weights(inventory: Inventory, roots: Container[str]) -> list[Change]:
    """A network that the run never trains may still be drawn anew at each launch, so its weights are always saved."""
    kinds = loaded_classes("torch.nn.Parameter")
    weights = (each for each in inventory.built.values() if each.kind and issubclass(type(each.value), kinds))
    return [Change(each, STATE, SET, each.value.detach()) for each in weights if each.root in roots]


def _new_handles(inventory: Inventory, changes: Sequence[Change]) -> dict[str, object]:
    """The handles in objects that were made since the start, by their paths. The next launch makes them too."""
    found, walk = {}, Walk()
    for change in changes:
        if change.fingerprint.has_handle:
            walk.enter(change.built.path, change.built.value, {change.entry: change.value}, change.built)
    for path, value, built_holder in walk:
        if inventory.of(value):
            continue
        if kind_of(value) is Kind.HANDLE or is_client(value) or (built_holder and access_to(value)):
            found[NEW_HANDLE + path] = value
        elif kind_of(value) is Kind.FILLABLE:
            walk.enter(path, value, contents.read(value))
    return found


def _strings_in(inventory: Inventory, changes: Sequence[Change]) -> dict[Place, str]:
    """Those that the script has built, and then those that the run has set, by their holder's path and their entry."""
    built = inventory.strings()
    now = {each.place: each.value for each in changes if type(each.value) is str}
    return built | {place: string for place, string in now.items() if place not in built}


def save(
    inventory: Inventory,
    blocks: Sequence[Block],
    changes: Sequence[Change],
    replaced: Sequence[NotedObject],
    extras: Mapping[Any, Any],
) -> tuple[Section, list[Change]]:
    """Return the changes and `extras` in one pickle, which has each object once; and those that would not go in."""
    # A picture that the run has made is copied, unless its holder has a new handle that only its own code can make.
    waiting = {each.built for each in changes if each.is_handle and not is_picture(each.value)}
    changes = [each for each in changes if not (each.is_handle and each.built in waiting and is_picture(each.value))]
    opened = {path: handle for path, handle in _new_handles(inventory, changes).items() if not is_picture(handle)}
    secrets = Secrets()
    for (path, entry), string in _strings_in(inventory, changes).items():
        if is_secret(entry[0] if isinstance(entry, tuple) else entry, string):
            secrets.sources.setdefault(string, (path, entry))
    handles = {id(handle): path for path, handle in opened.items()}
    by_value = {id(each.value) for each in replaced}
    references: dict[str, str] = {}
    holders: set[tuple[NotedObject, Entry]] = set()

    def dumps(value: object) -> bytes:
        references.clear()
        holders.clear()
        return pickles.dumps(value, path_of, secrets, Memory(blocks))

    def path_of(value: object) -> str | None:
        if (built := inventory.of(value)) and id(value) not in by_value:
            references[built.path] = built.root
            return built.path
        if id(value) in inventory.within_long_data:
            holders.add(inventory.within_long_data[id(value)])
        return handles.get(id(value))

    def pickled(kept: Sequence[Change]) -> bytes:
        rows = [(each.built.path, each.entry, each.how, each.saved_value()) for each in kept]
        values = dumps((rows, dict(extras)))
        # If a change holds a part of long data, that data goes into the same pickle, so the two still share the part.
        unsaved = holders - {(each.built, each.entry) for each in kept}
        held = {built: built.read() for built in dict(unsaved)}
        rows += [(built.path, entry, SET, held[built][entry]) for built, entry in unsaved if entry in held[built]]
        return dumps((rows, dict(extras))) if unsaved else values

    kept, failed = [each for each in changes if not each.is_handle or is_picture(each.value)], []
    for path, handle in opened.items():
        refill, access = Change(NotedObject(path, handle, Kind.HANDLE, path), ITEMS, REFILLED), access_to(handle)
        held = contents.read(handle) if access or isinstance(handle, io.IOBase) else {}
        if GONE in held or ITERATED in held:
            failed.append(refill)
        elif access or held:
            kept.append(refill._replace(value=access.get(handle) if access else held[STATE]))
    try:
        values = pickled(kept)
    except Exception:  # whatever an object raises to say that it has no pickle
        failed += [each for each in kept if not _succeeds(dumps, each.saved_value())]
        extras = {key: value for key, value in extras.items() if _succeeds(dumps, value)}
        kept = [each for each in kept if not any(each is other for other in failed)]
        values = pickled(kept)
    needed = {each.built for each in kept if each.fingerprint.digest}
    targets = [
        (each.path, each.class_as_built.__name__, each.root, each.lies_in_shared)
        for each in dict.fromkeys(change.built for change in kept)
        if each in needed or not contents.is_tensor(each.value)
    ]
    section: Section = {"targets": targets, "references": references, "values": values}
    return section, [each for each in failed if not is_picture(each.value)]


def _succeeds(function: Callable[[object], object], argument: object) -> bool:
    try:
        function(argument)
    except Exception:
        return False
    return True


def without_a_place(inventory: Inventory, section: Section) -> list[str]:
    """The labels of what was saved but not built by this script. A whole root that is gone needs no state."""
    missing = [
        path for path, root in section["references"].items() if root in inventory.built and path not in inventory.built
    ]
    for path, class_name, root, shared in section["targets"]:
        built = inventory.built.get(path)
        names = (type(built.value).__name__, built.class_as_built.__name__) if built else ()
        fits = built is not None and (path == root or class_name in names)
        if (root in inventory.built or shared) and not fits:
            missing.append(path)
    return list(map(label_of, missing))


def revert(changes: Sequence[Change]) -> None:
    """Put these entries back as they were built, unless they now hold a handle."""
    for change in changes:
        built, entry = change.built, change.entry
        if change.how == ORDERED:
            _order(built.value, [key for key in built.entries if isinstance(key, tuple)])
        elif change.fingerprint.has_handle or built.entries.get(entry) is NotCopied:
            continue
        elif entry in built.entries:
            refilling.write(built.value, entry, built.entries[entry])
        else:
            refilling.delete(built.value, entry)


def _order(mapping: dict[Any, Any], keys: list[tuple[Any]]) -> None:
    for (key,) in keys:
        if key in mapping:
            mapping[key] = mapping.pop(key)


def restore(
    inventory: Inventory, section: Section, present: Sequence[Change], left: Collection[str]
) -> tuple[dict[Any, Any], set[Place]]:
    """Make the saved changes. Return the extras, and the entries that were set.

    :param present: what this launch has changed so far, among which are its own new handles.
    :param left: the labels of what is to be left alone.
    """
    handles = _new_handles(inventory, present)

    def find(path: str) -> object:
        if path.startswith(NEW_HANDLE) and path not in handles and not is_listed(label_of(path), left):
            raise ValueError(
                f"The run had opened {label_of(path)}, which this launch has not. Open it in the constructor or in "
                f"_on_training_start, or pass {how_to_ignore([label_of(path)])}."
            )
        return inventory.built[path].value if path in inventory.built else handles.get(path)

    def find_secret(source: str | Place) -> str:
        """It is this launch's own."""
        label = source if isinstance(source, str) else _label_of(*source)
        secret = os.environ.get(label, strings.get(source))  # type: ignore[arg-type]
        if secret is None and not is_listed(label, left):
            raise ValueError(
                f"The run held the secret {label}, which is not saved, and which this launch lacks. Set an environment "
                f"variable of that name, or pass {how_to_ignore([label])} for an empty string."
            )
        return secret or ""

    strings = _strings_in(inventory, present)
    saved, extras = pickles.loads(section["values"], find, find_secret)
    written = set()
    for path, entry, how, value in saved:
        if how == REFILLED and (handle := find(path)) is not None:
            if access := access_to(handle):
                access.put(handle, value)
            else:
                refilling.write(handle, STATE, value)
        built, label = inventory.built.get(path), _label_of(path, entry)
        if not built or is_listed(label, left):
            continue
        written.add((path, entry))
        try:
            if how == DELETED:
                refilling.delete(built.value, entry)
            elif how == ORDERED:
                _order(built.value, value)
            else:
                refilling.write(built.value, entry, (*built.entries[entry], *value) if how == APPENDED else value)
        except ValueError as error:
            raise ValueError(
                f"{label} cannot be put back: {error}. Change the script back, or pass {how_to_ignore([label])}."
            ) from None
    return extras, written
