"""The table of the kinds of layer: from a live layer or a manifest's entry to its transform, and back."""

import copy
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

from gymnasium import Space
from gymnasium.vector.utils import create_empty_array
from stable_baselines3.common import vec_env as sb3
from stable_baselines3.common.monitor import Monitor

from vecenv._errors import warn
from vecenv.serialize._probe import differs
from vecenv.serialize._spaces import SpacesOnly, space_from_json, space_to_json
from vecenv.wrappers._layer import Layer, overrides
from vecenv.wrappers._transforms.base import Entry, Transform
from vecenv.wrappers._transforms.normalize import Normalize
from vecenv.wrappers._transforms.rearrange import ExtractKey, TransposeImage
from vecenv.wrappers._transforms.stack import FrameStack
from vecenv.wrappers._vec_episode_hooks import VecEpisodeHooks
from vecenv.wrappers._vec_frame_stack import VecFrameStack
from vecenv.wrappers._vec_normalize import VecNormalize, attach

#: The libraries' layers that never change an observation or an action. SB3's transpose is one with `skip`.
HARMLESS = (sb3.VecMonitor, sb3.VecCheckNan, sb3.VecVideoRecorder, sb3.VecTransposeImage, VecEpisodeHooks, Layer)
_REPLAYED = (
    VecNormalize,
    VecFrameStack,
    sb3.VecNormalize,
    sb3.VecFrameStack,
    sb3.VecTransposeImage,
    sb3.VecExtractDictObs,
)
#: A layer, its class, or the name of its class.
IgnoredLayer = sb3.VecEnvWrapper | type | str
# To override one of these is to declare that observations or actions change.
_DECLARING = ("step", "step_async", "transform_observations", "transform_actions", "normalize_obs", "_normalize_obs")


@dataclasses.dataclass
class Passive(Transform):
    """A layer that is not known to change observations or actions."""

    kind = "passive"
    name: str
    #: Whether the user has said that it only serves training.
    ignored: bool = False

    def __str__(self) -> str:
        return self.name

    @property
    def affects_policy(self) -> bool:
        return False

    @property
    def is_users(self) -> bool:
        return self.name not in ("_Spacer", *(kind.__name__ for kind in HARMLESS))


@dataclasses.dataclass
class Custom(Transform):
    """A user's own layer that is declared or seen to change observations or actions."""

    kind = "custom"
    replayable = False
    name: str
    observation_space: Entry = dataclasses.field(compare=False)

    def __str__(self) -> str:
        return self.name

    def output_space(self, space: Space) -> Space:
        return space_from_json(self.observation_space)


class StandIn(Layer):
    """Keeps the place of a layer that exists only on other machines, so that checkpoints record it."""

    def __init__(self, venv: sb3.VecEnv, transform: Transform) -> None:
        super().__init__(venv, transform.output_space(venv.observation_space))
        self.transform = transform

    def reset(self) -> Any:
        self.venv.reset()
        return create_empty_array(self.observation_space, self.num_envs)


def _rebuild_passive(venv: sb3.VecEnv, transform: Passive) -> sb3.VecEnv:
    if transform.name == "VecMonitor" and not (
        sb3.is_vecenv_wrapped(venv, sb3.VecMonitor) or venv.env_is_wrapped(Monitor)[0]
    ):
        return sb3.VecMonitor(venv)
    # A skipped transpose keeps SB3 from adding one that does transpose.
    return sb3.VecTransposeImage(venv, skip=True) if transform.name == "VecTransposeImage" else venv


#: Each kind, and how its layer is put around a vector environment.
_KINDS: dict[type[Transform], Callable[[sb3.VecEnv, Any], sb3.VecEnv]] = {
    FrameStack: lambda venv, t: VecFrameStack(venv, t.n_stack, t.channels_order, n_offset=t.n_offset),
    Normalize: lambda venv, t: attach(copy.deepcopy(t.state), venv, t.source),
    TransposeImage: lambda venv, _: sb3.VecTransposeImage(venv),
    ExtractKey: lambda venv, t: sb3.VecExtractDictObs(venv, t.key),
    Passive: _rebuild_passive,
    Custom: lambda venv, t: SpacesOnly(t.output_space(venv.observation_space), venv.action_space),
}


def transform_from(entry: Entry) -> Transform:
    """Read one of a manifest's layers."""
    for kind in _KINDS:
        if kind.kind == entry["type"]:
            return kind.from_entry(entry)
    raise ValueError(f"it has a layer of the unknown type {entry['type']!r}. Upgrade vecenv")


def is_named(layer: sb3.VecEnv, by: IgnoredLayer) -> bool:
    if isinstance(layer, StandIn):
        return getattr(by, "__name__", by) == str(layer.transform)
    return by is layer or by == type(layer).__name__ or (isinstance(by, type) and isinstance(layer, by))


def transform_of(layer: sb3.VecEnvWrapper, ignored: Iterable[IgnoredLayer] = ()) -> Transform:
    """Describe one layer, be it SB3's, vecenv's or the user's."""
    if isinstance(layer, StandIn):
        return (
            Passive(str(layer.transform), True) if any(is_named(layer, each) for each in ignored) else layer.transform
        )
    name = type(layer).__name__
    if any(is_named(layer, each) for each in ignored):
        return Passive(name, ignored=True)
    transform = next(filter(None, (kind.of(layer) for kind in _KINDS)), Passive(name))
    base = next(kind for kind in type(layer).__mro__ if kind in (*_REPLAYED, *HARMLESS, sb3.VecEnvWrapper))
    if not overrides(layer, base, *_DECLARING, "reset", "step_wait", "transform_step") and (
        type(layer) is base or base is not Layer
    ):
        return transform
    inner = layer.venv
    changes: bool | None = overrides(layer, base, *_DECLARING)
    if inner is not None and not changes:
        reshapes = base not in _REPLAYED and layer.observation_space != inner.observation_space
        changes = (
            reshapes or layer.action_space != inner.action_space or differs(layer, lambda venv: wrap(venv, [transform]))
        )
    if changes is None and base is Layer:
        changes = True  # it was made to change something, and cannot be shown not to
    elif changes is None and base in _REPLAYED:
        warn(f"{name} could not be tried out, so it is taken to treat observations as {base.__name__} does.")
    return Custom(name, space_to_json(layer.observation_space)) if changes else transform


def wrap(venv: sb3.VecEnv, transforms: Iterable[Transform], for_evaluation: bool = False) -> sb3.VecEnv:
    """Put the layers around `venv`, with copies of their statistics."""
    for transform in transforms:
        inner, venv = venv, _KINDS[type(transform)](venv, transform)
        if for_evaluation and venv is inner:
            venv = Layer(venv)  # `sync_envs_normalization` walks two chains in lockstep
        elif for_evaluation and isinstance(venv, VecNormalize):
            venv.training = venv.norm_reward = False
    return venv
