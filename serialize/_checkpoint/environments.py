"""The environment that a checkpoint was trained on: recording it, and comparing with it."""

import importlib
import sys
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import gymnasium as gym

from vecenv import _stock as sb3
from vecenv._backends.chain import chain
from vecenv._engine.attributes import attributes_of
from vecenv._engine.description import Description, WrapperEntry, description_of_env, is_optional
from vecenv._errors import warn
from vecenv._files.renamed import current_module
from vecenv.serialize._checkpoint.withholding import is_withheld, matches
from vecenv.wrappers._statistics.classes import find_subclass

_IMPORTABLE = ("gymnasium.envs.", "gymnasium.wrappers.", "vecenv.rollout", "vecenv.wrappers.")


def description_of(venv: sb3.VecEnv | None) -> Description | None:
    """Describe the first environment, if that is known without asking a worker."""
    backend = chain(venv)[0] if venv else None
    if isinstance(backend, sb3.DummyVecEnv):
        found, earlier = (
            description_of_env(backend.envs[0]),
            vars(backend).get("_description", {}).get("attributes", {}),
        )
        found["attributes"] = earlier | attributes_of(backend.envs[0], in_use=True)
        return found
    return vars(backend).get("_description") if backend else None


def checked(entry: Any) -> Description | None:
    """Return a manifest's `environment`, having touched all that is read of it later."""
    if entry is None:
        return None
    wrappers: Any = [
        {"name": str(each["name"]), "kwargs": each["kwargs"] and dict(each["kwargs"]), "implied": each["implied"]}
        | {fact: bool(each[fact]) for fact in ("optional", "normalizes") if fact in each}
        for each in entry["wrappers"]
    ]
    kwargs = entry["kwargs"] and dict(entry["kwargs"])
    found: Description = {"id": entry["id"], "module": entry["module"], "kwargs": kwargs, "wrappers": wrappers}
    if "arguments" in entry:
        found["arguments"] = dict(entry["arguments"])
    if "attributes" in entry:
        found["attributes"] = dict(entry["attributes"])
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


def is_needed(entry: WrapperEntry) -> bool:
    """Whether the wrapper may change observations or actions. Earlier formats do not say, so then its class does."""
    if entry["implied"] or "optional" in entry:
        return not (entry["implied"] or entry["optional"])
    return not is_optional(find_class(entry["name"], gym.Wrapper) or object)


def needed_wrappers(description: Description | None) -> list[str]:
    named = zip(wrapper_names(description), description["wrappers"]) if description else ()
    return [name for name, entry in named if is_needed(entry)]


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
    was, now = (each["id"] or each.get("entry_point", "").rpartition(":")[2] for each in (trained, given))
    if was and now and was != now:
        found.append(f"it is {now}, not {was}")
    for saved, has in ((trained["kwargs"], given["kwargs"]), (trained.get("arguments"), given.get("arguments"))):
        if saved and has is not None and was == now:
            found += [
                f"it has another {name}"
                if is_withheld(value)
                else f"it has {name}={has.get(name, 'its default')}, not {value}"
                for name, value in saved.items()
                if not matches(value, has.get(name))
            ]
    if "engine" in trained or "engine" in given:
        return found  # an engine has its wrappers built in
    before, after = Counter(wrapper_names(trained)), Counter(wrapper_names(given))
    found += [f"it lacks the wrapper {name}" for name in before - after]
    found += [f"it has the further wrapper {name}" for name in after - before]
    for name, old, new in zip(wrapper_names(trained), trained["wrappers"], given["wrappers"]):
        if old["name"] == new["name"] and (saved := old["kwargs"]) is not None and (has := new["kwargs"]) is not None:
            changed = [key for key in saved | has if not matches(saved.get(key), has.get(key))]
            found += [f"its {name} has another {key}" for key in changed]
    return found


def import_if_allowed(module: str, trust_code: bool) -> None:
    """A file's word is only enough for the few libraries whose import registers their environments and algorithms."""
    package = module.partition(".")[0]
    if not (trust_code or module.startswith(_IMPORTABLE)):
        if package not in ("ale_py", "sb3_contrib"):
            return
        module = package
    if module and package != "__main__" and (trust_code or "__main__" not in module):
        with suppress(ImportError):
            importlib.import_module(current_module(module))


def find_class(name: str, base: type, trust_code: bool = False) -> Any:
    """Return the subclass of `base` that "module:class" names, if the running program has it."""
    module, _, qualified = name.partition(":")
    import_if_allowed(module, trust_code)
    if module in ("vecenv.rollout", "vecenv.contrib"):  # where a checkpoint has any of vecenv's algorithms
        found = getattr(sys.modules[module], qualified, None) or getattr(sys.modules["vecenv"], qualified, None)
        return found if isinstance(found, type) and issubclass(found, base) else None
    return find_subclass(base, module, qualified)
