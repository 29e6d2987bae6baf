"""Spaces as JSON, and a vector environment that is nothing but its spaces."""

import math
from typing import Any, NoReturn

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

_MAX_ELEMENTS = 2**25


def _bound_to_json(bound: np.ndarray) -> object:
    """One number if all are alike, and for a large bound only what varies. JSON has no infinity, so that is text."""
    compact = bound
    for axis in range(bound.ndim):
        if bound.size and (compact == (first := compact.take([0], axis))).all():
            compact = first
    kept = compact if compact.size == 1 or bound.size > 1024 else bound
    values = [value if math.isfinite(value) else str(value) for value in kept.ravel().tolist()]
    return (
        values[0] if kept.size == 1 else values if kept.size == bound.size else {"shape": kept.shape, "values": values}
    )


def _bound_from_json(value: object, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    if isinstance(value, dict):
        return np.full(shape, np.array(value["values"], dtype).reshape(value["shape"]))
    return np.array(value, dtype).reshape(shape) if isinstance(value, list) else np.full(shape, np.array(value, dtype))


def _dtype_of(space: spaces.Space) -> dict[str, str]:
    return {} if space.dtype == np.int64 else {"dtype": str(space.dtype)}


def _key_to_json(key: object) -> object:
    if isinstance(key, tuple):
        return list(map(_key_to_json, key))
    if not isinstance(key := key.item() if isinstance(key, np.generic) else key, str | int | float | None):
        raise ValueError(f"A checkpoint cannot hold the key {key!r} of a Dict space. Use text, numbers or tuples.")
    return key


def _key_from_json(key: object) -> Any:
    return tuple(map(_key_from_json, key)) if isinstance(key, list) else key


def space_to_json(space: spaces.Space) -> dict[str, Any]:
    """Describe a space in plain data. One that no SB3 policy takes is described by its name alone."""
    if isinstance(space, spaces.Box):
        bounds = {"low": _bound_to_json(space.low), "high": _bound_to_json(space.high)}
        return {"type": "Box", "shape": list(map(int, space.shape)), "dtype": str(space.dtype), **bounds}
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start), **_dtype_of(space)}
    if isinstance(space, spaces.MultiDiscrete):
        return {"type": "MultiDiscrete", "nvec": space.nvec.tolist(), "start": space.start.tolist(), **_dtype_of(space)}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
    if isinstance(space, spaces.Dict):
        # Pairs, because their order matters and an editor may sort an object's keys.
        return {
            "type": "Dict",
            "spaces": [[_key_to_json(key), space_to_json(part)] for key, part in space.spaces.items()],
        }
    if isinstance(space, spaces.Tuple | spaces.OneOf):
        return {
            "type": "Tuple" if isinstance(space, spaces.Tuple) else "OneOf",
            "spaces": [space_to_json(part) for part in space.spaces],
        }
    return {"type": "Other", "name": type(space).__name__}


def check_elements(count: int) -> None:
    if count > _MAX_ELEMENTS:
        raise ValueError(f"it has a space of more than the limit of {_MAX_ELEMENTS:,} elements")


def _n_elements(entry: dict[str, Any]) -> int:
    if "spaces" in entry:
        return sum(_n_elements(part[1] if entry["type"] == "Dict" else part) for part in entry["spaces"])
    return math.prod(abs(int(length)) for length in entry.get("shape", ()))


def space_from_json(entry: dict[str, Any]) -> spaces.Space:
    """The inverse of `space_to_json`."""
    check_elements(_n_elements(entry))
    kind = entry["type"]
    if kind == "Box":
        shape = tuple(map(int, entry["shape"]))
        dtype: Any = np.dtype(entry["dtype"])
        if dtype.kind not in "biuf":
            raise ValueError(f"it has a space of dtype {dtype}")
        low, high = (_bound_from_json(entry[end], shape, dtype) for end in ("low", "high"))
        return spaces.Box(low, high, shape, dtype)
    options: dict[str, Any] = {"dtype": np.dtype(entry["dtype"]).type} if "dtype" in entry else {}
    if kind == "Discrete":
        return spaces.Discrete(entry["n"], start=entry["start"], **options)
    if kind == "MultiDiscrete":
        return spaces.MultiDiscrete(entry["nvec"], start=entry["start"], **options)
    if kind == "MultiBinary":
        return spaces.MultiBinary(entry["n"])
    if kind == "Dict":
        return spaces.Dict([(_key_from_json(key), space_from_json(part)) for key, part in entry["spaces"]])
    if kind in ("Tuple", "OneOf"):
        return (spaces.Tuple if kind == "Tuple" else spaces.OneOf)(map(space_from_json, entry["spaces"]))
    if kind == "Other":
        return spaces.Space()
    raise ValueError(f"it has a space of the unknown type {kind!r}")


def shape_of(space: spaces.Space) -> object:
    """What two spaces must share for a network to take both."""
    if isinstance(space, spaces.Dict):
        return {key: shape_of(part) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple | spaces.OneOf):
        return [shape_of(part) for part in space.spaces]
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return f"{type(space).__name__}({space.n if isinstance(space, spaces.Discrete) else space.nvec})"
    return space.shape


class SpacesOnly(VecEnv):
    """Stands in for the environment, so that the real layers can be built where there is none."""

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space, n_envs: int = 1) -> None:
        super().__init__(n_envs, observation_space, action_space)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if attr_name != "render_mode":
            raise AttributeError(attr_name)
        return [None]

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        return [False]

    def close(self) -> None:
        """There is nothing to close."""

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise RuntimeError("This was loaded without an environment. Use load_model(path, venv) to step one.")

    reset = step_async = step_wait = set_attr = env_method = _refuse
