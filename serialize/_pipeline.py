"""The layers between a bare environment and its policy: recording them, and building them again."""

import copy
import dataclasses
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common import vec_env as sb3
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.monitor import Monitor

from vecenv.serialize._passive import hands_on, is_passive
from vecenv.serialize._spaces import SpacesOnly, shape_of, space_from_json, space_to_json
from vecenv.wrappers._layer import Layer, chain
from vecenv.wrappers._statistics_files import DEFAULTS, observation_statistics
from vecenv.wrappers._vec_frame_stack import VecFrameStack, stackers_of
from vecenv.wrappers._vec_normalize import attach


@dataclasses.dataclass
class Record:
    """One layer: its entry in the manifest and, for a normalizer, its attributes and where they came from."""

    entry: dict[str, Any]
    state: dict[str, Any] = dataclasses.field(default_factory=dict)
    source: Any = "The model's VecNormalize"

    @property
    def type(self) -> str:
        return self.entry["type"]

    @property
    def changes_observations(self) -> bool:
        return self.type != "passive" and (self.type != "normalize" or bool(self.state["norm_obs"]))

    def __str__(self) -> str:
        if self.type == "frame_stack":
            stride = f", n_offset={self.entry['n_offset']}" if self.entry["n_offset"] != 1 else ""
            return f"VecFrameStack({self.entry['n_stack']}, {self.entry['channels_order']!r}{stride})"
        if self.type == "extract_key":
            return f"VecExtractDictObs({self.entry['key']!r})"
        return {"normalize": "VecNormalize", "transpose_image": "VecTransposeImage"}.get(self.type) or self.entry[
            "name"
        ]


def normalizer_record(state: dict[str, Any], source: Any = Record.source) -> Record:
    """The record of a normalizer with these attributes."""
    return Record({"type": "normalize"}, {**DEFAULTS, **state}, source)


def _is_plain(layer: Any, base: type) -> bool:
    """Whether `layer` is a `base` that transforms observations as SB3's or vecenv's own class does."""
    return isinstance(layer, base) and all(
        name in ("reset", "step_wait") and hands_on(vars(kind)[name], f"super().{name}()")
        for kind in type(layer).__mro__
        if not kind.__module__.startswith(("stable_baselines3.", "vecenv."))
        for name in vars(kind).keys() & {"reset", "step_wait", "normalize_obs", "_normalize_obs"}
    )


def record(layer: sb3.VecEnvWrapper) -> Record:
    """Describe one layer, be it SB3's, vecenv's or the user's."""
    layer_: Any = layer
    if _is_plain(layer, sb3.VecNormalize):
        names = (*DEFAULTS, "obs_rms", "ret_rms", "on_nonfinite")
        return normalizer_record({name: value for name, value in vars(layer).items() if name in names})
    if _is_plain(layer, sb3.VecFrameStack):
        stackers = stackers_of(layer_)
        first = next(iter(stackers.values()))
        # For a vector the two orders are the same thing.
        orders = {key: "first" if s.axis < len(s.shape) - 1 else "last" for key, s in stackers.items()}
        settings = {"n_stack": first.n_stack, "n_offset": first.n_offset, "channels_order": orders.get(None, orders)}
        return Record({"type": "frame_stack", **settings})
    if type(layer) is sb3.VecTransposeImage and not layer.skip:
        return Record({"type": "transpose_image"})
    if type(layer) is sb3.VecExtractDictObs:
        return Record({"type": "extract_key", "key": layer.key})
    if type(layer) in (sb3.VecTransposeImage, _Spacer) or is_passive(layer):
        return Record({"type": "passive", "name": type(layer).__name__})
    gives = space_to_json(layer.observation_space)
    return Record({"type": "custom", "name": type(layer).__name__, "observation_space": gives})


class _Spacer(Layer):
    """Holds the place of a passive layer: `sync_envs_normalization` walks two chains in lockstep."""

    def reset(self) -> Any:
        return self.venv.reset()

    def _transform(self, observations: Any, rewards: Any, dones: Any, infos: Any, rows: Any) -> Any:
        return observations, rewards, dones, infos


@dataclasses.dataclass
class Pipeline:
    """The bare environment's spaces, and the layers around it, innermost first."""

    observation_space: spaces.Space
    action_space: spaces.Space
    records: list[Record]

    @classmethod
    def of(cls, members: list[Any]) -> "Pipeline":
        """Record a backend and its layers."""
        first = members[0]
        layers = members if isinstance(first, sb3.VecEnvWrapper) else members[1:]  # an unpickled one has no backend
        return cls(first.observation_space, members[-1].action_space, [record(layer) for layer in layers])

    def __str__(self) -> str:
        return " -> ".join(["environment", *(str(r) for r in self.records if r.type != "passive")])

    def missing_from(self, venv: Any) -> list[Record]:
        """Return the layers that `venv` does not have yet, or raise if it cannot be completed."""
        members = chain(venv)
        present = [(layer, r) for layer in members[1:] if (r := record(layer)).changes_observations]
        needed = [r for r in self.records if r.changes_observations]
        customs = [position for position, r in enumerate(needed) if r.type == "custom"]
        # Only a layer that cannot be rebuilt is a reason to bring the normalizer beneath it along.
        supplied = needed[: customs[-1] + 1] if customs else []
        normalizers = {str(r) for layer, r in present if isinstance(layer, sb3.VecNormalize) and layer.norm_obs}
        if normalizers - set(map(str, supplied)):
            harm = "normalize twice" if any(r.type == "normalize" for r in needed) else "differ from training"
            raise ValueError(
                f"venv is already normalized, and using it would {harm}. Pass the environment without its VecNormalize."
            )
        # Wrappers that training did not have count as part of the environment, if they lie innermost.
        bare = members[0]
        while present and present[0][1].type == "custom" and not (needed and _same(present[0][1], needed[0])):
            bare = present.pop(0)[0]
        if len(present) > len(needed) or not all(_same(r, wanted) for (_, r), wanted in zip(present, needed)):
            has = " -> ".join(["environment", *(str(r) for _, r in present)])
            raise ValueError(
                f"The layers of venv ({has}) are not the first of those used in training ({self}), or have other "
                "settings or statistics. Pass the bare environment."
            )
        if len(present) < len(supplied):
            raise self._needs_venv(supplied[-1])
        _check_shape("observations", bare.observation_space, self.observation_space)
        _check_shape("actions", venv.action_space, self.action_space)
        start = next(i for i, r in enumerate(self.records) if r is needed[len(present) - 1]) + 1 if present else 0
        return self.records[start:]

    def stand_in(self, venv: Any = None) -> list[Any]:
        """Build the layers that `venv` lacks (default: all) around nothing but spaces. Return that chain."""
        if venv is not None:
            space, records = venv.observation_space, self.missing_from(venv)
        elif customs := [r for r in self.records if r.type == "custom"]:
            raise self._needs_venv(customs[-1])
        else:
            space, records = self.observation_space, self.records
        return chain(wrap(SpacesOnly(space, self.action_space), [r for r in records if r.changes_observations]))

    def after_custom(self) -> "Pipeline":
        """The part that can be replayed: what follows the last of the user's own layers."""
        for position, r in reversed(list(enumerate(self.records))):
            if r.type == "custom":
                space = space_from_json(r.entry["observation_space"])
                return Pipeline(space, self.action_space, self.records[position + 1 :])
        return self

    def _needs_venv(self, custom: Record) -> ValueError:
        return ValueError(
            f"Training used {custom}, a layer that may change observations or actions and cannot be replayed, so "
            f"venv must supply it. Pass a venv that has the layers up to and including it: {self}."
        )


def _check_shape(what: str, given: spaces.Space, trained: spaces.Space) -> None:
    if shape_of(trained) is not None and shape_of(given) != shape_of(trained):
        raise ValueError(
            f"venv has {what} of shape {shape_of(given)}, but training had {shape_of(trained)}. "
            "Pass the environment that was trained on, with the wrappers that it had."
        )


def _same(given: Record, trained: Record) -> bool:
    if given.type == trained.type == "normalize":
        ours, theirs = observation_statistics(given.state), observation_statistics(trained.state)
        return all(key in ours and np.array_equal(ours[key].mean, part.mean) for key, part in theirs.items())
    if given.type == trained.type == "custom":
        return str(given) == str(trained)
    return given.entry == trained.entry


def wrap(venv: sb3.VecEnv, records: list[Record], for_evaluation: bool = False) -> sb3.VecEnv:
    """Put the recorded layers around `venv`, with copies of their statistics."""
    for r in records:
        if r.type == "frame_stack":
            venv = VecFrameStack(venv, r.entry["n_stack"], r.entry["channels_order"], n_offset=r.entry["n_offset"])
        elif r.type == "normalize":
            frozen = {"training": False, "norm_reward": False} if for_evaluation else {}
            venv = attach({**copy.deepcopy(r.state), **frozen}, venv, r.source)
        elif r.type == "transpose_image":
            venv = sb3.VecTransposeImage(venv)
        elif r.type == "extract_key":
            venv = sb3.VecExtractDictObs(venv, r.entry["key"])
        elif str(r) == "VecMonitor" and not (
            sb3.is_vecenv_wrapped(venv, sb3.VecMonitor) or venv.env_is_wrapped(Monitor)[0]
        ):
            venv = sb3.VecMonitor(venv)
        elif str(r) == "VecTransposeImage":
            venv = sb3.VecTransposeImage(venv, skip=True)  # keeps SB3 from adding one that does transpose
        elif for_evaluation:
            venv = _Spacer(venv)
    return venv


def training_chain(model: Any, given: sb3.VecEnv | None) -> list[Any]:
    """Return the backend and layers that feed `model`: those of its own environment, or else of `given`."""
    members = chain(model.get_env()) if isinstance(model, BaseAlgorithm) else []
    if given is not None and not isinstance(given, sb3.VecEnv):
        raise TypeError(f"vec_normalize must be a VecNormalize, or a layer around one, not {type(given).__name__}.")
    if given is not None and given not in members:
        slots = [position for position, layer in enumerate(members) if isinstance(layer, sb3.VecNormalize)]
        swap = slots and isinstance(given, sb3.VecNormalize)
        if swap and shape_of(given.observation_space) == shape_of(members[slots[-1]].observation_space):
            members[slots[-1]] = given
        else:
            members = chain(given)
    members = members or [SpacesOnly(model.observation_space, model.action_space)]
    gives, takes = members[-1].observation_space, getattr(model, "observation_space", None)
    if takes is not None and shape_of(gives) != shape_of(takes):
        # SB3 adds the image transpose by itself, so the user's chain may well lack it.
        members += chain(BaseAlgorithm._wrap_env(SpacesOnly(gives, members[-1].action_space)))[1:]
        if shape_of(members[-1].observation_space) != shape_of(takes):
            raise ValueError(
                f"The layers give observations of shape {shape_of(gives)}, but the policy takes {shape_of(takes)}. "
                "If a frame stack lies outside VecNormalize, pass that outermost layer."
            )
    return members
