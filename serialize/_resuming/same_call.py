"""The facts that say whether a call of `learn` is the one that was saved, in words that two launches can compare."""

import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from enum import Enum
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise, VectorizedActionNoise

from vecenv._algorithms.classes import is_public_class
from vecenv._backends.chain import chain
from vecenv._choices import PROGRAM, how_to_ignore
from vecenv._code.modules import Owner, is_own, owner_of
from vecenv._code.signatures import arguments_of
from vecenv._data.members import by_class_name
from vecenv._engine.description import arguments_from
from vecenv._files.secrets import Secrets, is_secret
from vecenv._state.code import code_facts
from vecenv._state.reach import Reach, is_name
from vecenv.serialize._checkpoint.algorithms import name_of
from vecenv.serialize._checkpoint.environments import description_of, wrapper_names
from vecenv.serialize._checkpoint.spaces import space_to_json
from vecenv.serialize._checkpoint.withheld import salted_digest
from vecenv.serialize._resuming.schedules import SCHEDULES, ScheduleFacts, is_another_part, own_schedules
from vecenv.wrappers._transforms.normalize import Normalize
from vecenv.wrappers._transforms.stack import FrameStack

#: Arguments that change no result, or that the run itself changes.
IRRELEVANT = ("self", "env", "policy", "device", "verbose", "tensorboard_log", "fused")
_ARGUMENT, _CODE = "the argument ", "the code of "
#: Names for `ignore`.
INITIAL_WEIGHTS, ENV_SEEDS, TORCH_SEED = "initial_weights", "env_seeds", "torch_seed"
#: By a setting's name, its spellings. It is unchanged if any of them is.
Settings = dict[str, list[str]]
Spell = Callable[[str], str]
_SAMPLES_OF_A_TENSOR = 16


class Start(NamedTuple):
    """What a call of `learn` starts from, less its environments."""

    salt: bytes
    settings: Settings
    schedules: ScheduleFacts
    #: A sample of them, or None where each launch may have others.
    weights: np.ndarray | None


def start_of(model: BaseAlgorithm, callbacks: Sequence[BaseCallback], folder: Path, salt: bytes) -> Start:
    schedules = own_schedules(model)
    settings = _settings_of(model, schedules, folder, salt)
    holders: dict[str, object] = {"model": model, **by_class_name(callbacks)}
    holders |= {f"layer {position}": layer for position, layer in enumerate(chain(model.env)[1:], 1)}
    holders |= {f"policy.{name}": each for name, each in model.policy.named_modules() if is_own(type(each))}
    for name, holder in holders.items():
        settings |= _code_of(name, holder)
    return Start(salt, settings, schedules, weights_sample(model))


def ways_to_spell(folder: Path) -> list[Spell]:
    """A string as it is; and taken for a path, from the root and from `folder`."""
    return [str, partial(_as_path, None), partial(_as_path, os.path.realpath(folder))]


def _settings_of(model: BaseAlgorithm, schedules: ScheduleFacts, folder: Path, salt: bytes) -> Settings:
    members = chain(model.get_env())
    names = arguments_of(type(model)).intersection(vars(model)).difference(IRRELEVANT)
    values = {name: vars(model)[name] for name in sorted(names)}
    for name in values.keys() & SCHEDULES:
        if name in schedules:
            values[f"the kind of {name}"] = "your own schedule"
            del values[name]
        else:
            values[f"the kind of {name}"] = "a number, or a library's schedule"
            if callable(schedule := values[name]):
                values[name] = [float(schedule(left)) for left in (1.0, 0.75, 0.5, 0.25, 0.01)]
    if torch.initial_seed() < 2**32:  # one that torch has drawn itself has 53 or 64 bits
        values[TORCH_SEED] = torch.initial_seed()
    # The class is named by its stock base: vecenv's PPO goes on with the run of SB3's.
    own = owner_of(type(model)) is not Owner.SB3 and not is_public_class(type(model))
    values |= {
        "algorithm": type(model).__name__.lower() if own else name_of(type(model)),
        "policy": type(model.policy),
        "weights": [tuple(tensor.shape) for tensor in model.policy.state_dict().values()],
        "n_envs": model.n_envs,
        "observation_space": space_to_json(members[0].observation_space),
        "action_space": space_to_json(model.action_space),
        "layers": [type(layer).__name__ for layer in members[1:]],
    }
    for position, layer in enumerate(members[1:], 1):
        if transform := Normalize.of(layer) or FrameStack.of(layer):
            values |= {f"{name} of layer {position}": value for name, value in transform.entry().items()}
    ways, secrets = ways_to_spell(folder), Secrets()
    secrets.note(values.items())
    spellings = [partial(_unless_secret, spell, secrets, salt) for spell in ways]
    settings = {name: [in_words(value, spell) for spell in spellings] for name, value in values.items()}
    if environment := description_of(members[0]):
        settings["environment"] = [repr(environment["id"])]
        settings["wrapper classes"] = [repr(wrapper_names(environment))]
        given = {
            f"env_kwargs[{name!r}]": each
            for name, each in {**(environment["kwargs"] or {}), **environment.get("arguments", {})}.items()
        }
        for wrapper, entry in zip(wrapper_names(environment), environment["wrappers"]):
            given |= {f"{wrapper}.{name}": each for name, each in (entry["kwargs"] or {}).items()}
        hidden = [partial(_withheld, spell, salt) for spell in ways]
        settings |= {
            f"{_ARGUMENT}{name}": [in_words(arguments_from(each), spell) for spell in hidden]
            for name, each in given.items()
        }
    return settings


def _code_of(name: str, holder: object) -> Settings:
    """The user's functions that `holder` reaches. A method that has come or gone only counts if it overrides one."""
    facts = code_facts(Reach({name: holder}, is_another_part).functions, [holder])
    found = {
        _CODE + label.replace("<lambda>", f"{name}.<lambda>"): [sha256(each).hexdigest()[:16] for each in fact.digests]
        for label, fact in facts.items()
    }
    overriding = sorted(label for label, fact in facts.items() if fact.own)
    return found | ({f"the methods of {type(holder).__name__}": [str(overriding)]} if is_own(type(holder)) else {})


def weights_sample(model: BaseAlgorithm) -> np.ndarray:
    tensors = (each.detach().flatten() for each in model.policy.parameters())
    return np.concatenate([[], *(each[:: len(each) // _SAMPLES_OF_A_TENSOR + 1].double().cpu() for each in tensors)])


def _unless_secret(spell: Spell, secrets: Secrets, salt: bytes, text: str) -> str:
    return _withheld(spell, salt, text) if secrets.split(text) else spell(text)


def _withheld(spell: Spell, salt: bytes, text: str) -> str:
    return f"a text with the digest {salted_digest(spell(text).encode(errors='surrogatepass'), salt)[:12]}"


def _as_path(start: str | None, text: str) -> str:
    """Spell a path from `start`, or else from the root. A plain word stays as it is."""
    if os.path.dirname(text) or os.path.exists(text):
        with suppress(ValueError):  # on another drive
            return os.path.relpath(os.path.realpath(text), start) if start else os.path.realpath(text)
    return text


def in_words(value: object, spell: Spell) -> str:
    if isinstance(value, str | os.PathLike) and not isinstance(value, Enum) and "\0" not in os.fspath(value):
        return repr(spell(os.fspath(value)))
    if isinstance(value, np.ndarray | np.generic):
        return str(value.tolist())
    if value is None or isinstance(value, bool | int | float | str | Enum):
        return repr(value)
    if isinstance(value, dict):
        keys = (spell(key) if type(key) is str and not is_name(key) else key for key in value)
        items = ("a secret" if is_secret(key, item) else in_words(item, spell) for key, item in value.items())
        return "{" + ", ".join(sorted(f"{key}: {item}" for key, item in zip(keys, items))) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(in_words(item, spell) for item in value) + "]"
    if isinstance(value, VectorizedActionNoise):
        return in_words(value.base_noise, spell)
    if isinstance(value, ActionNoise):
        return type(value).__name__ + in_words({k: v for k, v in vars(value).items() if k != "noise_prev"}, spell)
    return getattr(value, "__name__", type(value).__name__)


def _plainly(words: str) -> str:
    """Equal for 100000 and 1e5, and for a tuple and a list."""
    return re.sub(r"(?<=\d)\.0\b", "", re.sub(r"\{\$tuple: (\[[^{}]*\])\}", r"\1", words))


def changed_settings(before: Settings, now: Settings, ignore: Collection[str]) -> dict[str, str]:
    """How each has changed, by its name for `ignore`.

    An argument that only one side has was left at its default. Any other such setting is of another release of SB3.
    """
    # Earlier releases only recorded arguments that were plain data.
    known = {**before, **now} if "the kind of learning_rate" in before else before
    defaults = {name: ["its default"] for name in known if name.startswith(_ARGUMENT) and "wrapper classes" in before}
    before, now = defaults | before, defaults | now
    # The attribute "Task.port" stands for the argument of that name too.
    ignored = {*ignore, *(f"env_kwargs[{name.rpartition('.')[2]!r}]" for name in ignore)}
    changed = {}
    for name in (name for name in now if name in before):
        label, old, new = name.removeprefix(_ARGUMENT).removeprefix(_CODE), before[name], now[name]
        if label not in ignored and all(_plainly(first) != _plainly(second) for first, second in zip(old, new)):
            how = "has changed" if name.startswith(_CODE) else f"was {old[0]:.200} and is now {new[0]:.200}"
            changed[label] = f"{name} {how}"
    return changed


def changed_weights(saved: Mapping[str, Any], sample: np.ndarray | None, ignore: Collection[str]) -> dict[str, str]:
    """Up to rounding, since another machine rounds the first weights otherwise. Those of the save will do too."""
    if sample is None or saved.get(INITIAL_WEIGHTS) is None or INITIAL_WEIGHTS in ignore:
        return {}
    for known in (saved[INITIAL_WEIGHTS], saved["latest_weights"]):
        if known.shape != sample.shape or np.allclose(known, sample, 1e-4, 2e-5, equal_nan=True):
            return {}
    return {INITIAL_WEIGHTS: "it starts from other weights, as after another seed or another file to load"}


def refuse_changes(folder: Path, changes: dict[str, str], of_environments: Sequence[str] = ()) -> None:
    """:param of_environments: the labels of what makes the environments another task."""
    labels, reasons = list(dict.fromkeys(of_environments))[:20], list(changes.values())
    if labels:
        reasons.append(f"its environments differ in {', '.join(labels)}")
    if reasons:
        raise refusal(folder, reasons, [*changes, *labels])


def refusal(folder: Path, changes: list[str], to_ignore: Collection[str] = ()) -> ValueError:
    message = f"{folder} holds a run of another script: {'; '.join(changes)}. "
    if to_ignore:
        message += f"If that has no bearing on the run, as with a port, pass {how_to_ignore([*to_ignore])}. "
    if PROGRAM.is_resumed_by_command and folder.resolve().is_relative_to(Path(str(PROGRAM.resume)).resolve()):
        return ValueError(f"{message}Change that back, or give --resume another folder.")
    return ValueError(
        f"{message}Change that back, or use another folder. To go on regardless, give resumable_learn a new folder and "
        f"the model from load_model({str(folder)!r}, venv, ...), with the new settings as further arguments."
    )
