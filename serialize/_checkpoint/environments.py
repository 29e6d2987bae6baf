"""The environment that a checkpoint was trained on: recording it, and comparing with it."""

import importlib
from collections import Counter
from collections.abc import Collection
from typing import Any

import gymnasium as gym
from stable_baselines3.common import vec_env as sb3

from vecenv._engine.description import Description, describe, is_optional
from vecenv._errors import warn
from vecenv.wrappers._layer import chain

_STATEFUL = ("NormalizeObservation", "NormalizeReward")


def description_of(venv: sb3.VecEnv | None) -> Description | None:
    """Describe the first environment, if that is known without asking a worker."""
    backend = chain(venv)[0] if venv else None
    if isinstance(backend, sb3.DummyVecEnv):
        return describe(backend.envs[0])
    return vars(backend).get("_description") if backend else None


def checked(entry: Any) -> Description | None:
    """Return a manifest's `environment`, having touched all that is read of it later."""
    if entry is None:
        return None
    wrappers: Any = [
        {"name": str(each["name"]), "kwargs": each["kwargs"] and dict(each["kwargs"]), "implied": each["implied"]}
        | ({"optional": bool(each["optional"])} if "optional" in each else {})
        for each in entry["wrappers"]
    ]
    kwargs = entry["kwargs"] and dict(entry["kwargs"])
    found: Description = {"id": entry["id"], "module": entry["module"], "kwargs": kwargs, "wrappers": wrappers}
    if "arguments" in entry:
        found["arguments"] = dict(entry["arguments"])
    if "engine" in entry:
        found["engine"] = {**entry["engine"], "name": str(entry["engine"]["name"])}
    elif entry["id"] and entry["module"] is None and (kwargs or entry["id"] not in gym.registry):
        found["engine"] = {"name": "envpool", "options": {}}  # as earlier releases recorded a pool
    if "monitor" in entry:
        found["monitor"] = int(entry["monitor"])
    if "entry_point" in entry:
        found["entry_point"] = str(entry["entry_point"])
    return found


def wrapper_names(description: Description) -> list[str]:
    return [wrapper["name"].replace(":", ".").rpartition(".")[2] for wrapper in description["wrappers"]]


def warn_of_unsaved_statistics(description: Description | None) -> None:
    if description and _STATEFUL[0] in wrapper_names(description):
        warn(
            "The statistics of Gymnasium's NormalizeObservation are not in the checkpoint, and the policy will play "
            "badly without them. Use VecNormalize in its place."
        )


def needed_wrappers(description: Description | None) -> list[str]:
    """The names of the wrappers that may change observations or actions. Earlier formats do not say which."""
    if not description:
        return []
    return [
        name
        for name, entry in zip(wrapper_names(description), description["wrappers"])
        if not (
            entry["implied"] or entry.get("optional", is_optional(find_class(entry["name"], gym.Wrapper) or object))
        )
    ]


def warn_of_wrappers(description: Description | None, path: object) -> None:
    """Name the wrappers of training that an export's input must have passed through."""
    if names := needed_wrappers(description):
        warn(
            f"{path} does not hold the Gymnasium wrappers of training: {', '.join(names)}. Its input must have passed "
            "through them, and so must its actions."
        )


def check_wrappers(trained: Description | None, given: Description | None, ignored: Collection[str]) -> None:
    """Raise if an environment lacks a wrapper without which the policy may play wrongly."""
    if not (trained and given) or "engine" in trained or "engine" in given:
        return
    has = Counter(wrapper_names(given))
    for name in Counter(needed_wrappers(trained)) - has:
        if name not in ignored:
            raise ValueError(
                f"venv lacks the wrapper {name}, which training had and which may change observations or actions. Add "
                f"it, or say that it only served training: ignore_layers=[{name!r}], or --ignore-layers {name}."
            )


def differences(trained: Description | None, given: Description | None) -> list[str]:
    """Say how an environment differs from that of training."""
    if not (trained and given):
        return []
    found = []
    if trained["id"] and given["id"] and trained["id"] != given["id"]:
        found.append(f"it is {given['id']}, not {trained['id']}")
    elif trained["kwargs"] and given["kwargs"] is not None and trained["id"] == given["id"]:
        now = given["kwargs"]
        found += [
            f"it has {name}={now.get(name, 'its default')}, not {value}"
            for name, value in trained["kwargs"].items()
            if now.get(name) != value
        ]
    if "engine" in trained or "engine" in given:
        return found  # an engine has its wrappers built in
    before, after = Counter(wrapper_names(trained)), Counter(wrapper_names(given))
    found += [f"it lacks the wrapper {name}" for name in before - after]
    found += [f"it has the further wrapper {name}" for name in after - before]
    for name, old, new in zip(wrapper_names(trained), trained["wrappers"], given["wrappers"]):
        if old["name"] == new["name"] and None not in (old["kwargs"], new["kwargs"]) and old["kwargs"] != new["kwargs"]:
            found.append(f"its {name} has {new['kwargs']}, not {old['kwargs']}")
    return found


def find_class(name: str, base: type) -> Any:
    """Return the subclass of `base` that "module:class" names, or None."""
    module, _, path = name.partition(":")
    try:
        found = importlib.import_module(module)
        for part in path.split("."):
            found = getattr(found, part)
    except (ImportError, AttributeError, ValueError):
        return None
    return found if isinstance(found, type) and issubclass(found, base) else None
