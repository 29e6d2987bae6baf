"""Saved statistics, from SB3 1.x on, Stable Baselines 2 and OpenAI Baselines."""

import copyreg
import io
import pickle
import pkgutil
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.running_mean_std import RunningMeanStd

from vecenv import _stock as sb3
from vecenv._choices import PROGRAM
from vecenv._code.modules import package_of
from vecenv._data.batches import by_key
from vecenv._data.types import Key
from vecenv._files.reading import BadFileError, naming, read_bytes
from vecenv._files.writing import is_held, replace_file
from vecenv.wrappers._statistics.classes import find_subclass
from vecenv.wrappers._statistics.inert_pickle import MAX_OPERATIONS, Builder, Node, NotAllowedError, parse

NOT_SAVED = ("venv", "class_attributes", "returns", "_view", "_changed_observations", "on_nonfinite")
#: The settings of a normalizer, and what files that store none were trained with.
DEFAULTS = {
    "training": True,
    "norm_obs": True,
    "norm_reward": True,
    "clip_obs": 10.0,
    "clip_reward": 10.0,
    "gamma": 0.99,
    "epsilon": 1e-8,
    "norm_obs_keys": None,
}
MAX_STATISTICS_BYTES = 2**29
_LIBRARIES = ("stable_baselines3", "stable_baselines", "baselines")


def _class_of(node: Node, base: type) -> type | None:
    """`base` for a library's class of that name, or else the subclass that the running program has."""
    if package_of(node.module) in _LIBRARIES and node.name == base.__name__:
        return base
    return find_subclass(base, *node.class_name)


class SavedNormalizer:
    """The class and the attributes of a pickled `VecNormalize`."""

    def __init__(self, kind: type, state: dict[str, Any]) -> None:
        self.kind, self.state = kind, state


class StatisticsBuilder(Builder):
    """Allows normalizers, running statistics and spaces. Old Gym's spaces become Gymnasium's."""

    def build_other(self, node: Node) -> object:
        if node.args is None:
            return super().build_other(node)
        if kind := _class_of(node, RunningMeanStd):
            statistics: Any = object.__new__(kind)
            vars(statistics).update(self.build(node.state))
            _check_statistics(statistics)
            return statistics
        if kind := _class_of(node, sb3.VecNormalize):
            return SavedNormalizer(kind, {k: self.build(v) for k, v in node.state.items() if k not in NOT_SAVED})
        if node.module.startswith(("gym.spaces", "gymnasium.spaces")):
            return _space(node.name, self._without_generator(node.state))
        if kind := _class_of(node, spaces.Space):
            base = next(base for base in kind.__mro__ if base.__module__.startswith("gymnasium.spaces"))
            return _space(base.__name__, self._without_generator(node.state))
        return super().build_other(node)

    def _without_generator(self, state: dict[str, Any]) -> dict[str, Any]:
        return {name: self.build(value) for name, value in state.items() if name not in ("np_random", "_np_random")}


def _space(name: str, state: dict[str, Any]) -> spaces.Space:
    if name == "Box":
        low, high = state["low"], state["high"]
        dtype = state.get("dtype", low.dtype)
        return spaces.Box(low.astype(dtype), high.astype(dtype), dtype=dtype)
    if name == "Discrete":
        options: dict[str, Any] = {} if state.get("dtype", np.int64) == np.int64 else {"dtype": state["dtype"]}
        return spaces.Discrete(int(state["n"]), start=int(state.get("start", 0)), **options)
    if name == "MultiDiscrete":
        return spaces.MultiDiscrete(state["nvec"], state.get("dtype", np.int64), start=state.get("start"))
    if name == "MultiBinary":
        return spaces.MultiBinary(state["n"])
    if name == "Dict":
        return spaces.Dict(list(state["spaces"].items()))
    if name in ("Tuple", "OneOf"):
        return (spaces.Tuple if name == "Tuple" else spaces.OneOf)(state["spaces"])
    return spaces.Space()  # statistics never depend on one of these


def _check_statistics(statistics: RunningMeanStd) -> None:
    mean, var, count = (np.asarray(value) for value in (statistics.mean, statistics.var, statistics.count))
    if any(part.dtype.kind not in "iuf" for part in (mean, var, count)) or mean.shape != var.shape or count.shape:
        raise ValueError("its mean, variance and count do not belong together")
    if not (np.isfinite(mean).all() and np.isfinite(var).all() and (var >= 0).all() and count >= 0):
        raise ValueError("its statistics hold NaN, infinity or a negative variance")


def _is_statistics(value: object) -> bool:
    parts = value.values() if isinstance(value, dict) else [value]
    return bool(parts) and all(isinstance(part, RunningMeanStd) for part in parts)


def is_readable(value: object) -> bool:
    """Whether a file of statistics can hold it."""
    try:
        StatisticsBuilder().build(parse(pickle.dumps(value, 4)))
    except Exception:  # whatever an object raises to say that it has no pickle
        return False
    return True


def _build(path: Path, data: bytes | None) -> Any:
    data = read_bytes(path, MAX_STATISTICS_BYTES) if data is None else data
    with naming(path):
        try:
            return StatisticsBuilder(len(data)).build(parse(data))
        except NotAllowedError as error:
            raise ValueError(
                f"{error}. If that is a class of yours, import it first; if you trust the file, SB3's own "
                "VecNormalize.load opens it"
            ) from error


def read_running_average(path: Path) -> Any:
    """Read `obs_rms.pkl` or `ret_rms.pkl`."""
    statistics = _build(path, None)
    if not _is_statistics(statistics):
        raise BadFileError(f"{path} cannot be read: it does not hold running statistics.")
    return statistics


def read_normalizer(path: Path, data: bytes | None = None) -> tuple[type, dict[str, Any]]:
    """Return the class and attributes of a saved normalizer, with today's names and every setting."""
    saved = _build(path, data)
    if isinstance(saved, dict) and ("ob_rms" in saved or "obs_rms" in saved):
        saved = SavedNormalizer(sb3.VecNormalize, saved)
    elif _is_statistics(saved):
        saved = SavedNormalizer(sb3.VecNormalize, {"obs_rms": saved})
    with naming(path):
        if not isinstance(saved, SavedNormalizer):
            raise ValueError("it does not hold a VecNormalize or its statistics")
        state = dict(saved.state)
        if "ob_rms" in state:  # OpenAI Baselines, where None means "off"
            names = {"ob_rms": "obs_rms", "clipob": "clip_obs", "cliprew": "clip_reward"}
            state = {names.get(name, name): value for name, value in state.items()}
            state.update(norm_obs=state["obs_rms"] is not None, norm_reward=state.get("ret_rms") is not None)
        state = {**DEFAULTS, **state, "ret_rms": state.get("ret_rms") or RunningMeanStd()}
        for stale in ("obs_keys", "ret", "old_rews"):
            state.pop(stale, None)
        if not isinstance(state["ret_rms"], RunningMeanStd) or np.ndim(state["ret_rms"].mean):
            raise ValueError("its statistics of returns are damaged")
        for name in ("clip_obs", "clip_reward", "gamma", "epsilon", "norm_obs", "norm_reward", "training"):
            if not (isinstance(state[name], int | float | np.number | np.bool_) and state[name] >= 0):
                raise ValueError(f"its setting {name} is not a number, or is negative")
        if state["norm_obs"]:
            if not _is_statistics(state.get("obs_rms")):
                raise ValueError("it has no statistics of observations")
            available = list(state["obs_rms"]) if isinstance(state["obs_rms"], dict) else None
            keys = state["norm_obs_keys"]
            usable = (
                available
                and isinstance(keys, list | tuple)
                and all(isinstance(k, str) and k in available for k in keys)
            )
            state["norm_obs_keys"] = list(keys) if usable else available
    return saved.kind, state


def observation_statistics(state: dict[str, Any]) -> dict[Key, RunningMeanStd]:
    """Return the statistics in use among a normalizer's attributes, by key; the key is None for a plain array."""
    return by_key(state["obs_rms"]) if state["norm_obs"] else {}


def check_fit(statistics: Any, space: spaces.Space, source: object) -> None:
    """Raise unless `statistics` are of observations from `space`."""
    ours: Any = (
        {k: v.mean.shape for k, v in statistics.items()} if isinstance(statistics, dict) else statistics.mean.shape
    )
    theirs: Any = (
        {key: part.shape for key, part in space.spaces.items()} if isinstance(space, spaces.Dict) else space.shape
    )
    both_dicts = isinstance(ours, dict) and isinstance(theirs, dict)
    if not (ours.items() <= theirs.items() if both_dicts else ours == theirs):
        raise ShapeError(
            f"{source} holds statistics of shape {ours}, but the observations have shape {theirs}. They are from "
            "another environment, or the frame stack was on the other side of VecNormalize."
        )


class ShapeError(BadFileError, AssertionError):
    """SB3 asserts that the shapes match, and scripts catch that."""


def stock_normalizer(state: dict[str, Any]) -> sb3.VecNormalize:
    """Return SB3's own class with these attributes and no environment: its pickle opens without vecenv."""
    stock = sb3.VecNormalize.__new__(sb3.VecNormalize)
    vars(stock).update(state, venv=None, class_attributes={}, returns=None)
    return stock


def write_pickle(path: Path, value: object) -> None:
    """Replace `path` by the pickle of `value`, or leave it as it was."""
    content = pickled(value)
    if len(content) > MAX_OPERATIONS and not PROGRAM.installed:  # a program that was written for SB3 opens any pickle
        try:
            parse(content)
        except ValueError as error:
            raise ValueError(f"{path} was not saved, since it would not load: {error}. Use fewer keys.") from None
    if is_held(path):
        path.write_bytes(content)
    else:
        replace_file(path, content)


class _Pickler(pickle._Pickler):  # noqa: SLF001 (the one in C cannot be told how to write a class)
    def save_global(self, value: object, name: str | None = None) -> None:
        """After `install`, SB3's module has vecenv's class under this name, for which pickle would refuse SB3's."""
        if value is not sb3.VecNormalize:
            return super().save_global(value, name)  # type: ignore[misc]
        self.write(pickle.GLOBAL + f"{sb3.VecNormalize.__module__}\nVecNormalize\n".encode())  # type: ignore[attr-defined]


def pickled(value: object) -> bytes:
    _Pickler(stream := io.BytesIO(), 4).dump(value)
    return stream.getvalue()


class NewNormalizer:
    """Makes an empty `kind` in this process. Its pickle makes whatever SB3's module calls `VecNormalize` there."""

    def __init__(self, kind: type) -> None:
        self._kind = kind

    def __call__(self) -> object:
        return object.__new__(self._kind)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (vars(copyreg)["_reconstructor"], _NormalizerClass(), object, None)


class _NormalizerClass:
    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"{sb3.VecNormalize.__module__}:VecNormalize",)
