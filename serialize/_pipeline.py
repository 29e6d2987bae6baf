"""The layers between a bare environment and its policy: recording them, and building them again."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common import vec_env as sb3
from stable_baselines3.common.base_class import BaseAlgorithm

from vecenv._errors import warn
from vecenv.serialize._layer_kinds import Custom, IgnoredLayer, Passive, transform_of, wrap
from vecenv.serialize._spaces import SpacesOnly, shape_of
from vecenv.wrappers._layer import chain, is_layer
from vecenv.wrappers._transforms.base import Transform
from vecenv.wrappers._transforms.normalize import Normalize

_HOOKS = "VecEpisodeHooks"


@dataclasses.dataclass
class Pipeline:
    """The bare environment's spaces, and the layers around it, innermost first."""

    observation_space: spaces.Space
    action_space: spaces.Space
    transforms: list[Transform]

    @classmethod
    def of(cls, members: list[Any], ignored: Sequence[IgnoredLayer] = ()) -> "Pipeline":
        """Record a backend and its layers."""
        layers = filter(is_layer, members)  # unpickled, it has no backend
        return cls(
            members[0].observation_space, members[-1].action_space, [transform_of(each, ignored) for each in layers]
        )

    def __str__(self) -> str:
        return " -> ".join(["environment", *(str(t) for t in self.transforms if not isinstance(t, Passive))])

    @property
    def output_space(self) -> spaces.Space:
        space = self.observation_space
        for transform in self.transforms:
            space = transform.output_space(space)
        return space

    @property
    def normalizers(self) -> list[Normalize]:
        return [transform for transform in self.transforms if isinstance(transform, Normalize)]

    def missing_from(self, venv: sb3.VecEnv) -> list[Transform]:
        """Return the layers that `venv` does not have yet, or raise if it cannot be completed."""
        members = chain(venv)
        # A user's layer counts as what it was found to be in training.
        own = {t.name: t for t in self.transforms if isinstance(t, Custom | Passive) and t.name != "VecTransposeImage"}
        given = [(layer, own.get(type(layer).__name__) or transform_of(layer)) for layer in members[1:]]
        present = [(layer, t) for layer, t in given if t.affects_policy]
        needed = [t for t in self.transforms if t.affects_policy]
        customs = [position for position, t in enumerate(needed) if not t.replayable]
        # Only a layer that cannot be rebuilt is a reason to bring the normalizer beneath it along.
        supplied = needed[: customs[-1] + 1] if customs else []
        normalizers = {str(t) for layer, t in present if isinstance(layer, sb3.VecNormalize) and layer.norm_obs}
        if normalizers - set(map(str, supplied)):
            harm = "normalize twice" if any(t.affects_policy for t in self.normalizers) else "differ from training"
            raise ValueError(
                f"venv is already normalized, and using it would {harm}. Pass the environment without its VecNormalize."
            )
        # Wrappers that training did not have count as part of the environment, if they lie innermost.
        bare = members[0]
        while present and not present[0][1].replayable and [present[0][1]] != needed[:1]:
            bare = present.pop(0)[0]
        if [t for _, t in present] != needed[: len(present)]:
            has = " -> ".join(["environment", *(str(t) for _, t in present)])
            raise ValueError(
                f"The layers of venv ({has}) are not the first of those used in training ({self}), or have other "
                "settings or statistics. Pass the bare environment."
            )
        if len(present) < len(supplied):
            raise self._needs_venv(supplied[-1])
        _check_shape("observations", bare.observation_space, self.observation_space)
        _check_shape("actions", venv.action_space, self.action_space)
        _check_bounds(venv.action_space, self.action_space)
        start = next(i for i, t in enumerate(self.transforms) if t is needed[len(present) - 1]) + 1 if present else 0
        return self.transforms[start:]

    def stand_in(self, venv: sb3.VecEnv | None = None) -> sb3.VecEnv:
        """Build, around nothing but spaces, the layers that a policy must apply to play `venv` (default: all)."""
        if venv is not None:
            space, transforms = venv.observation_space, self.missing_from(venv)
        elif customs := [t for t in self.transforms if not t.replayable]:
            raise self._needs_venv(customs[-1])
        else:
            space, transforms = self.observation_space, self.transforms
        has = {type(layer).__name__ for layer in chain(venv)}
        own = [t.name for t in self.transforms if isinstance(t, Passive) and t.is_users and not t.ignored]
        if absent := [name for name in own if name not in has]:
            warn(
                f"Training used {', '.join(absent)}, which was not seen to change observations or actions, so the "
                "policy plays without it. If it does change them, pass a venv that has it."
            )
        return wrap(SpacesOnly(space, self.action_space), [t for t in transforms if t.affects_policy])

    def for_training(self, venv: sb3.VecEnv) -> sb3.VecEnv:
        """Complete `venv` so that every layer has its place. Those that cannot be rebuilt and are absent are named."""
        own = [t.name for t in self.transforms if isinstance(t, Passive) and (t.is_users or t.name == _HOOKS)]
        missing = self.missing_from(venv)
        # The user's outermost layers come off, and go back on where training had them.
        peeled: list[Any] = []
        while is_layer(venv) and type(venv).__name__ in own and type(venv).__name__ in map(str, missing):
            peeled.append(venv)
            venv = venv.venv
        for transform in missing:
            if peeled and type(peeled[-1]).__name__ == str(transform):
                layer = peeled.pop()
                layer.venv, layer.observation_space, venv = venv, venv.observation_space, layer
            else:
                venv = wrap(venv, [transform])
        has = [str(transform_of(layer, own)) for layer in chain(venv)[1:]]
        had = [str(t) for t in self.transforms if str(t) in own or not isinstance(t, Passive)]
        absent = [name for name in own if name not in has + [type(layer).__name__ for layer in peeled]]
        if peeled or (
            set(own) & set(has) and [name for name in has if name in had] != [name for name in had if name in has]
        ):
            raise ValueError(f"The layers of venv are not in the order of training: {' -> '.join(had)}. Reorder them.")
        if absent:
            warn(f"Training used {', '.join(absent)}, which venv lacks. To train on as before, put that around venv.")
        for subclass in filter(None, (t.subclass for t in missing if isinstance(t, Normalize))):
            warn(f"Training used {subclass}, and goes on with a plain VecNormalize. resumable_learn keeps subclasses.")
        return venv

    def _needs_venv(self, custom: Transform) -> ValueError:
        return ValueError(
            f"Training used {custom}, a layer that may change observations or actions and cannot be replayed, so "
            f"venv must supply it. Pass a venv that has the layers up to and including it: {self}. If it only serves "
            f"training, save with ignore_layers=[{custom}]."
        )


def _check_shape(what: str, given: spaces.Space, trained: spaces.Space) -> None:
    if shape_of(trained) is not None and shape_of(given) != shape_of(trained):
        raise ValueError(
            f"venv has {what} of shape {shape_of(given)}, but training had {shape_of(trained)}. "
            "Pass the environment that was trained on, with the wrappers that it had."
        )


def _check_bounds(given: spaces.Space, trained: spaces.Space) -> None:
    if isinstance(given, spaces.Box) and isinstance(trained, spaces.Box):
        ours, theirs = ([space.low, space.high] for space in (given, trained))
        if not np.allclose(ours, theirs):
            raise ValueError(
                f"venv takes actions from {given.low} to {given.high}, but training had {trained.low} to "
                f"{trained.high}. Give it the wrappers that training had, such as RescaleAction."
            )


def with_sb3s_layers(space: spaces.Space, action_space: spaces.Space) -> list[sb3.VecEnvWrapper]:
    """The layers that SB3 adds by itself to an environment with these spaces: the transpose of images."""
    return chain(BaseAlgorithm._wrap_env(SpacesOnly(space, action_space)))[1:]  # noqa: SLF001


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
        members += with_sb3s_layers(gives, members[-1].action_space)
        if shape_of(members[-1].observation_space) != shape_of(takes):
            raise ValueError(
                f"The layers give observations of shape {shape_of(gives)}, but the policy takes {shape_of(takes)}. "
                "If a frame stack lies outside VecNormalize, pass that outermost layer."
            )
    return members
