"""Normalization by saved or live statistics."""

import dataclasses
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.running_mean_std import RunningMeanStd
from torch import Tensor

from vecenv import _stock as sb3
from vecenv._code.modules import Owner, owner_of
from vecenv._data.types import Key, Observations
from vecenv.wrappers._statistics.classes import find_subclass
from vecenv.wrappers._statistics.files import DEFAULTS, check_fit, observation_statistics
from vecenv.wrappers._transforms.base import Entry, Tensors, Transform
from vecenv.wrappers._transforms.stack import space_parts

_FACTS = ("own_formula", "own_steps", "whole")


def with_float_parts(space: spaces.Space, keys: Collection[Key], clip: float) -> Space:
    """Return `space`, in which those parts of `keys` that hold whole numbers can hold normalized ones."""
    parts = space_parts(space)
    floats = {
        key: spaces.Box(-clip, clip, part.shape, np.float32)
        for key, part in parts.items()
        if key in keys and isinstance(part, spaces.Box) and part.dtype.kind != "f"
    }
    if not floats or None in floats:
        return floats.get(None, space)
    return spaces.Dict(list({**parts, **floats}.items()))


def keeps_integer_spaces(state: dict[str, Any]) -> bool:
    """Whether the normalizer with these attributes left an integer space as it was, as SB3's does but for images."""
    space = state.get("observation_space")
    return isinstance(space, Space) and with_float_parts(space, observation_statistics(state), 1) is not space


@dataclasses.dataclass(eq=False)
class Normalize(Transform):
    """Its arithmetic is `layer`'s own, so that a subclass's formula and the latest statistics are what is applied."""

    kind = "normalize"
    #: The normalizer's settings and statistics, and where they came from.
    state: dict[str, Any]
    source: object = "The model's VecNormalize"
    layer: sb3.VecNormalize | None = None
    #: The name of the user's subclass that training had, if it had one, and the module of that.
    subclass: str | None = None
    module: str = "__main__"
    #: Whether the subclass has a formula of its own; whether it steps in a way of its own, which may change
    #: observations too; and whether `state` has all its attributes.
    own_formula: bool = False
    own_steps: bool = False
    whole: bool = False

    @classmethod
    def of(cls, layer: sb3.VecEnv) -> "Normalize | None":
        if not isinstance(layer, sb3.VecNormalize):
            return None
        names = (*DEFAULTS, "obs_rms", "ret_rms", "on_nonfinite", "observation_space")
        state = {**DEFAULTS, **{name: value for name, value in vars(layer).items() if name in names}}
        if owner_of(type(layer)) in (Owner.SB3, Owner.VECENV):
            return cls(state, layer=layer)
        return cls(state, layer=layer, subclass=type(layer).__name__, module=type(layer).__module__)

    @classmethod
    def from_entry(cls, entry: Entry) -> "Normalize":
        """The reader of the checkpoint has put what the entry's file holds under "state"."""
        state, facts = {**entry["state"], "on_nonfinite": entry["on_nonfinite"]}, (bool(entry.get(n)) for n in _FACTS)
        subclass = entry.get("subclass") and str(entry["subclass"])
        return cls(state, entry["file"], None, subclass, str(entry.get("module", "__main__")), *facts)

    def entry(self) -> Entry:
        settings = {key: np.asarray(self.state[key]).tolist() for key in DEFAULTS}
        settings = {key: str(value) if value == np.inf else value for key, value in settings.items()}
        entry = {"type": self.kind, **settings, "on_nonfinite": self.state.get("on_nonfinite", "raise")}
        return entry | {name: vars(self)[name] for name in ("subclass", "module", *_FACTS) if self.subclass}

    def find_subclass(self) -> type | None:
        """Return the user's class, if this program has it and all its attributes were saved."""
        if not (self.subclass and self.whole):
            return None
        return type(self.layer) if self.layer else find_subclass(sb3.VecNormalize, self.module, self.subclass)

    def __str__(self) -> str:
        return "VecNormalize"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Normalize) and not self.differences(other)

    def differences(self, other: "Normalize") -> list[str]:
        """Name what makes the two give other observations."""
        ours, theirs = self.statistics, other.statistics
        if ours.keys() != theirs.keys():
            return ["normalized keys"]
        found = [name for name in ("clip_obs", "epsilon") if not np.array_equal(self.state[name], other.state[name])]
        for name, word in (("mean", "means"), ("var", "variances")):
            if not all(np.array_equal(getattr(ours[key], name), getattr(theirs[key], name)) for key in ours):
                found.append(word)
        return found

    @property
    def statistics(self) -> dict[Key, RunningMeanStd]:
        return observation_statistics(self.state)

    @property
    def affects_policy(self) -> bool:
        return bool(self.state["norm_obs"])

    def output_space(self, space: Space) -> Space:
        if self.affects_policy:
            check_fit(self.state["obs_rms"], space, self.source)
        keys = list(self.statistics)
        if keeps_integer_spaces(self.state):
            keys = [key for key in keys if is_image_space(space_parts(space)[key])]
        return with_float_parts(space, keys, self.state["clip_obs"])

    def apply(self, observations: Observations) -> Observations:
        assert self.layer
        return self.layer.normalize_obs(observations)

    def onnx(self, parts: Tensors, histories: Tensors, starts: Tensor | None) -> Tensors:
        parts, clip = dict(parts), self.state["clip_obs"]
        for key, statistics in self.statistics.items():
            mean, std = torch.tensor(statistics.mean), torch.tensor(np.sqrt(statistics.var + self.state["epsilon"]))
            # Rounding to float32 and clipping commute, and onnxruntime clips float32 on every platform.
            parts[key] = ((parts[key].double() - mean) / std).float().clamp(-clip, clip)
        return parts
