"""Keeps the texts among an environment's arguments out of a checkpoint, since one may be a key or a password."""

import json
import os
from collections.abc import Collection, Mapping
from typing import Any

from vecenv._code.modules import Owner, owner_of
from vecenv._engine.compatibility import is_known_task
from vecenv._engine.description import NOT_PLAIN, Description, arguments_from, as_json
from vecenv._state.reach import is_name
from vecenv.serialize._checkpoint.withheld import salted_digest


def _digest(value: object, salt: bytes) -> str:
    return salted_digest(json.dumps(value, sort_keys=True).encode(), salt)


def is_withheld(value: object) -> bool:
    return isinstance(value, dict) and "$digest" in value


def matches(recorded: Any, value: object) -> bool:
    """Whether an argument in a manifest stands for `value`. Both are in their JSON form."""
    if is_withheld(value) and not is_withheld(recorded):
        return matches(value, recorded)
    if is_withheld(recorded) and not is_withheld(value):
        return _digest(value, str(recorded.get("salt")).encode()) == recorded["$digest"]
    return recorded == value


def _has_text(value: object) -> bool:
    if isinstance(value, dict):
        if value.keys() & {"$float", "$array", "$enum", "$missing"}:
            return False
        return not all(key == "$tuple" or is_name(key) for key in value) or any(map(_has_text, value.values()))
    return any(map(_has_text, value)) if isinstance(value, list) else isinstance(value, str)


def _withheld(kwargs: dict[str, Any] | None, kept: Collection[str]) -> Any:
    salts = {
        name: os.urandom(8).hex() for name, value in (kwargs or {}).items() if _has_text(value) and name not in kept
    }
    return kwargs and kwargs | {
        name: {"$digest": _digest(kwargs[name], salt.encode()), "salt": salt} for name, salt in salts.items()
    }


def withheld(description: Description | None, recorded: Collection[str]) -> Description | None:
    """Put a digest for each argument of the user's own classes that has a text, unless `recorded` names it."""
    if isinstance(recorded, str):
        raise TypeError(f"record_kwargs is a list of names, such as [{recorded!r}].")
    if description is None:
        return None
    found, kept = description.copy(), [*recorded, *description.get("defaults", ())]
    libraries = (Owner.KNOWN_LIBRARY, Owner.SB3, Owner.VECENV)
    known = owner_of(str(found["module"] or found.get("entry_point"))) in libraries or is_known_task(found["id"])
    if not (known or "engine" in found):
        found["kwargs"] = _withheld(found["kwargs"], kept)
    if "arguments" in found and owner_of(str(found.get("entry_point"))) not in libraries:
        found["arguments"] = _withheld(found["arguments"], kept)
    if "attributes" in found:
        found["attributes"] = _withheld(found["attributes"], kept)
    found["wrappers"] = [entry.copy() for entry in found["wrappers"]]
    for entry in found["wrappers"]:
        if owner_of(entry["name"]) not in libraries:
            entry["kwargs"] = _withheld(entry["kwargs"], [*recorded, *entry.get("defaults", ())])
    return found


def completed(
    recorded: Mapping[str, Any], supplied: Mapping[str, Any], defaults: Mapping[str, Any], prefix: str = ""
) -> dict[str, Any]:
    """Return the arguments for a constructor. Raise if one was withheld, and is neither supplied nor in `defaults`."""
    found = {}
    for name, value in recorded.items():
        if name not in supplied and value == NOT_PLAIN:
            raise ValueError(
                f"The argument {prefix}{name} is not plain data, so a checkpoint cannot hold it. Supply it: "
                f"env_kwargs={{{prefix + name!r}: ...}}, or on the command line give --env module:function."
            )
        if name in supplied or not is_withheld(value):
            found[name] = None if name in supplied else arguments_from(value)
        elif name in defaults and matches(value, as_json(defaults[name])):
            found[name] = defaults[name]
        else:
            raise ValueError(
                f"The argument {prefix}{name} is a text, which a checkpoint does not hold unless it was saved with "
                f"record_kwargs=[{name!r}]. Supply it: env_kwargs={{{prefix + name!r}: ...}}, or --env-kwargs."
            )
    return found | dict(supplied)
