"""What a script chose, in words that two runs of it can compare."""

import os
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from enum import Enum
from functools import partial
from hashlib import sha256
from numbers import Number
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.noise import ActionNoise, VectorizedActionNoise

from vecenv._algorithms.classes import is_public_class
from vecenv._engine.description import arguments_from
from vecenv._modules import Owner, owner_of
from vecenv._program import PROGRAM, how_to_ignore
from vecenv._secrets import Secrets, secret_variables
from vecenv._state.code import digests_of
from vecenv._state.tasks import arguments_of, is_name
from vecenv.serialize._checkpoint.algorithms import name_of
from vecenv.serialize._checkpoint.environments import description_of, wrapper_names
from vecenv.serialize._checkpoint.spaces import space_to_json
from vecenv.serialize._checkpoint.stored_code import StoredCode
from vecenv.serialize._checkpoint.withholding import salted_digest
from vecenv.wrappers._layer import chain
from vecenv.wrappers._transforms.normalize import Normalize
from vecenv.wrappers._transforms.stack import FrameStack

#: Arguments that change no result, or that the run itself changes.
IRRELEVANT = ("self", "env", "policy", "device", "verbose", "tensorboard_log", "fused")
_ARGUMENT, _UNSAVED = "the argument ", "formerly "
_IN_CODE = "in code with the digest"
_SCHEDULES = ("learning_rate", "clip_range", "clip_range_vf", "delta_std")


def settings_of(model: BaseAlgorithm, folder: Path, salt: bytes, saved: dict[str, Any]) -> dict[str, list[str]]:
    """Each is spelled three ways: as it is, and with any strings taken for paths, absolute and relative to `folder`.

    :param saved: those of the run that is there, if any. Earlier releases recorded each schedule's values.
    """
    members = chain(model.get_env())
    values = {name: vars(model)[name] for name in sorted(arguments_of(model) & vars(model).keys() - {*IRRELEVANT})}
    described: dict[str, list[str]] = {}
    for name in _SCHEDULES:
        if name in values and callable(schedule := values[name]):
            # A call may change the user's schedule. That does no harm only where a saved state is about to be put back.
            if (code := StoredCode(schedule)).functions and _IN_CODE in str(saved.get(name, _IN_CODE)):
                described[name] = _in_words(code, salt)
                del values[name]
            else:
                values[name] = [float(schedule(remaining)) for remaining in (1.0, 0.75, 0.5, 0.25, 0.01)]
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
    ways = str, partial(_as_path, None), partial(_as_path, os.path.realpath(folder))
    spellings = [partial(_unless_secret, spell, Secrets(secret_variables()), salt) for spell in ways]
    settings = {name: [_words(value, spell) for spell in spellings] for name, value in values.items()} | described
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
            f"{_ARGUMENT}{name}": [_words(arguments_from(each), spell) for spell in hidden]
            for name, each in given.items()
        }
        # Formats 2 and 3 have the arguments in these words, which are only compared and never saved.
        earlier = {"env_kwargs": environment["kwargs"]}
        earlier["wrappers"] = [*zip(wrapper_names(environment), (each["kwargs"] for each in environment["wrappers"]))]  # type: ignore[assignment]
        earlier |= {
            f"env_kwargs[{name!r}]": each for name, each in arguments_from(environment.get("arguments", {})).items()
        }
        settings |= {f"{_UNSAVED}{name}": [_words(value, spell) for spell in ways] for name, value in earlier.items()}
    return settings


def _in_words(code: StoredCode, salt: bytes) -> list[str]:
    """A schedule by the numbers that it reads, and by either digest of its code."""
    plain = [(name, each) for name, each in code.values_read() if isinstance(each, Number | str | list | tuple)]
    numbers = [repr(each) for function in code.functions for each in function.__code__.co_consts if type(each) is float]
    read = ", ".join([*numbers, *(f"{name}={_words(each, partial(_withheld, str, salt))}" for name, each in plain)])
    digests = zip(*(digests_of(function.__code__) for function in code.functions))
    return [f"[{read}] {_IN_CODE} {sha256(b''.join(each)).hexdigest()[:8]}" for each in digests]


def to_save(settings: dict[str, list[str]]) -> dict[str, list[str]]:
    return {name: words for name, words in settings.items() if not name.startswith(_UNSAVED)}


def _unless_secret(spell: Callable[[str], str], secrets: Secrets, salt: bytes, text: str) -> str:
    return _withheld(spell, salt, text) if secrets.split(text) else spell(text)


def _withheld(spell: Callable[[str], str], salt: bytes, text: str) -> str:
    return f"a text with the digest {salted_digest(spell(text).encode(errors='surrogatepass'), salt)[:12]}"


def _as_path(start: str | None, text: str) -> str:
    """Spell a path from `start`, or else from the root. A plain word stays as it is."""
    if os.path.dirname(text) or os.path.exists(text):
        with suppress(ValueError):  # on another drive
            return os.path.relpath(os.path.realpath(text), start) if start else os.path.realpath(text)
    return text


def _words(value: object, spell: Callable[[str], str]) -> str:
    if isinstance(value, str | os.PathLike) and not isinstance(value, Enum) and "\0" not in os.fspath(value):
        return repr(spell(os.fspath(value)))
    if isinstance(value, np.ndarray | np.generic):
        return str(value.tolist())
    if value is None or isinstance(value, bool | int | float | str | Enum):
        return repr(value)
    if isinstance(value, dict):
        keys = (spell(key) if type(key) is str and not is_name(key) else key for key in value)
        return "{" + ", ".join(sorted(f"{key}: {_words(item, spell)}" for key, item in zip(keys, value.values()))) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(_words(item, spell) for item in value) + "]"
    if isinstance(value, VectorizedActionNoise):
        return _words(value.base_noise, spell)
    if isinstance(value, ActionNoise):
        return type(value).__name__ + _words({k: v for k, v in vars(value).items() if k != "noise_prev"}, spell)
    return getattr(value, "__name__", type(value).__name__)


def _plainly(words: str) -> str:
    """Equal for 100000 and 1e5, and for a tuple and a list."""
    return re.sub(r"(?<=\d)\.0\b", "", re.sub(r"\{\$tuple: (\[[^{}]*\])\}", r"\1", words))


def check_unchanged(before: dict[str, Any], now: dict[str, list[str]], folder: Path, ignore: Collection[str]) -> None:
    """Format 2 has one spelling of each. Any other setting that only one side has is of another library version."""
    before = {name: [words] if isinstance(words, str) else words for name, words in before.items()}
    if "wrapper classes" in before:
        now, given = to_save(now), [name for name in {**before, **now} if name.startswith(_ARGUMENT)]
    else:
        now = {name.removeprefix(_UNSAVED): words for name, words in now.items()}
        given = [name for name in {**before, **now} if name.startswith("env_kwargs[") and "has arguments" in before]
    before, now = ({**{name: ["its default"] for name in given}, **each} for each in (before, now))
    # The attribute "Task.port" stands for the argument of that name too.
    attributes = {name.rpartition(".")[2] for name in ignore}
    ignored = {*ignore, *(f"env_kwargs[{name!r}]" for name in attributes)}
    now = {name: words for name, words in now.items() if name.removeprefix(_ARGUMENT) not in ignored}
    changed = {
        name.removeprefix(_ARGUMENT): f"{name} was {before[name][0]:.200} and is now {words[0]:.200}"
        for name, words in now.items()
        if name in before and all(_plainly(old) != _plainly(new) for old, new in zip(before[name], words))
    }
    if changed:
        way_out = f"If that has no bearing on the run, pass {how_to_ignore([*changed])}. "
        raise refusal(folder, [*changed.values()], way_out * PROGRAM.names_flags)


def refusal(folder: Path, changes: list[str], way_out: str = "") -> ValueError:
    message = f"{folder} holds a run of another script: {'; '.join(changes)}. {way_out}"
    if PROGRAM.names_flags:
        return ValueError(f"{message}Change that back, or give --resume another folder.")
    return ValueError(
        f"{message}Change that back, or use another folder. To go on regardless, give resumable_learn a new folder and "
        f"the model from load_model({str(folder)!r}, venv, ...), with the new settings as further arguments."
    )
