"""From a live layer or a manifest's entry to its transform, and back."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from gymnasium import Space
from gymnasium.vector.utils import create_empty_array
from stable_baselines3.common.monitor import Monitor

from vecenv import _stock as sb3
from vecenv.serialize._checkpoint.spaces import SpacesOnly, space_from_json, space_to_json
from vecenv.wrappers import VecEpisodeHooks, VecFlattenSpaces, VecFrameStack, VecNormalize  # noqa: F401 (they add their kinds)
from vecenv.wrappers._kinds import KINDS
from vecenv.wrappers._layer import Layer, overrides
from vecenv.wrappers._statistics.files import is_readable
from vecenv.wrappers._transforms.base import Entry, Transform
from vecenv.wrappers._transforms.flatten import Flatten
from vecenv.wrappers._transforms.normalize import Normalize

#: A layer, its class, or the name of its class.
IgnoredLayer = sb3.VecEnvWrapper | type | str
# To override one of these is to declare that observations or actions change.
_DECLARING = ("step", "step_async", "transform_observations", "transform_actions", "normalize_obs", "_normalize_obs")
_STEPPING = ("reset", "step_wait", "transform_step")
_OF_ITS_VENV = ("action_space", "metadata", "reset_infos", "_options")


def layer_name(layer: sb3.VecEnv) -> str:
    """Return the name that a checkpoint records. A class of the user's never gets that of a library's."""
    kind = type(layer)
    clashes = kind not in KINDS and any(kind.__name__ == known.__name__ for known in KINDS)
    return f"{kind.__module__}.{kind.__name__}" if clashes else kind.__name__


@dataclasses.dataclass
class Named(Transform):
    """A layer of which a checkpoint has only the name."""

    name: str

    def __str__(self) -> str:
        return self.name

    def describes(self, layer: sb3.VecEnv) -> bool:
        return self.name == layer_name(layer)


@dataclasses.dataclass
class Passive(Named):
    """A layer that changes no observation and no action, or of which the user has said that it only serves training."""

    kind = "passive"
    #: Whether the user has said that it only serves training.
    ignored: bool = False
    #: False in earlier formats, which judged a layer by a few made-up steps.
    certain: bool = False

    @property
    def affects_policy(self) -> bool:
        return False

    @property
    def library_class(self) -> type | None:
        """None for a layer of the user's. Format 1 recorded a plain `Layer` as "_Spacer"."""
        return {"_Spacer": Layer, **{kind.__name__: kind for kind in KINDS}}.get(self.name)


@dataclasses.dataclass
class Custom(Named):
    """A user's own layer that may change observations or actions."""

    kind = "custom"
    replayable = False
    observation_space: Entry = dataclasses.field(compare=False)

    def describes(self, layer: sb3.VecEnv) -> bool:
        # Earlier releases recorded the bare name even if a library's class has it too.
        return type(layer) not in KINDS and self.name in (layer_name(layer), type(layer).__name__)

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


def _rebuild(venv: sb3.VecEnv, transform: Transform) -> sb3.VecEnv:
    if isinstance(transform, Custom):
        return SpacesOnly(transform.output_space(venv.observation_space), venv.action_space)
    if not isinstance(transform, Passive):
        [build] = [kind.build for kind in KINDS.values() if kind.build and kind.transform is type(transform)]
        return build(venv, transform)
    if transform.library_class is sb3.VecMonitor:
        monitored = sb3.is_vecenv_wrapped(venv, sb3.VecMonitor) or venv.env_is_wrapped(Monitor)[0]
        return venv if monitored else sb3.VecMonitor(venv)
    # A skipped transpose keeps SB3 from adding one that does transpose.
    return sb3.VecTransposeImage(venv, skip=True) if transform.library_class is sb3.VecTransposeImage else venv


def transform_from(entry: Entry) -> Transform:
    """Read one of a manifest's layers."""
    for kind in (Passive, Custom, *(each.transform for each in KINDS.values())):
        if kind and kind.kind == entry["type"]:
            return kind.from_entry(entry)
    raise ValueError(f"it has a layer of the unknown type {entry['type']!r}. Upgrade vecenv")


def names_of(layers: Iterable[IgnoredLayer]) -> set[str]:
    return {
        each if isinstance(each, str) else (each if isinstance(each, type) else type(each)).__name__ for each in layers
    }


def is_named(layer: sb3.VecEnv, by: IgnoredLayer) -> bool:
    if isinstance(layer, StandIn):
        return getattr(by, "__name__", by) == str(layer.transform)
    return (
        by is layer
        or by in (layer_name(layer), type(layer).__name__)
        or (isinstance(by, type) and isinstance(layer, by))
    )


def transform_of(layer: sb3.VecEnvWrapper, ignored: Iterable[IgnoredLayer] = ()) -> Transform:
    """Describe one layer, be it SB3's, vecenv's or the user's."""
    if isinstance(layer, StandIn):
        return (
            Passive(str(layer.transform), True) if any(is_named(layer, each) for each in ignored) else layer.transform
        )
    name = layer_name(layer)
    is_ignored = any(is_named(layer, each) for each in ignored)
    if (normalizer := Normalize.of(layer)) and normalizer.subclass:
        return dataclasses.replace(normalizer, subclass=None) if is_ignored else _with_subclass(normalizer, layer)
    if is_ignored:
        return Passive(name, ignored=True)
    base = next((kind for kind in type(layer).__mro__ if kind in KINDS), sb3.VecEnvWrapper)
    replayed = KINDS[base].transform if base in KINDS else None
    transform = (replayed and replayed.of(layer)) or Passive(name, certain=True)
    if type(layer) is base and not overrides(layer, base, *_DECLARING, *_STEPPING):
        return transform
    # What `transform_step` does shows in the real steps. What any other of these methods does cannot be seen.
    watched = isinstance(layer, Layer) and not replayed
    changes = overrides(layer, base, *_DECLARING, *_STEPPING[: -1 if watched else None])
    if watched:
        changes = changes or vars(layer).get("_changed_observations", False)
    if (inner := layer.venv) is not None:
        reshapes = not replayed and layer.observation_space != inner.observation_space
        changes = (
            changes or reshapes or (not isinstance(transform, Flatten) and layer.action_space != inner.action_space)
        )
    return Custom(name, space_to_json(layer.observation_space)) if changes else transform


def _with_subclass(normalizer: Normalize, layer: sb3.VecEnvWrapper) -> Normalize:
    """Add the attributes of the user's subclass, and what its methods declare."""
    base = VecNormalize if isinstance(layer, VecNormalize) else sb3.VecNormalize
    normalizer.own_formula = overrides(layer, base, "normalize_obs", "_normalize_obs")
    normalizer.own_steps = overrides(layer, base, "step", "step_async", "transform_actions", *_STEPPING)
    further = {name: each for name, each in layer.__getstate__().items() if name not in normalizer.state}  # type: ignore[attr-defined]
    lost = [name for name, each in further.items() if not is_readable(each) and name not in _OF_ITS_VENV]
    if lost and normalizer.own_formula:
        raise ValueError(
            f"{normalizer.subclass} normalizes in a way of its own, and a checkpoint cannot hold its attribute "
            f"{lost[0]}. Keep its state in arrays, numbers and plain containers."
        )
    normalizer.state |= {name: each for name, each in further.items() if name not in (*lost, *_OF_ITS_VENV)}
    normalizer.whole = not lost
    return normalizer


def wrap(venv: sb3.VecEnv, transforms: Iterable[Transform], for_evaluation: bool = False) -> sb3.VecEnv:
    """Put the layers around `venv`, with copies of their statistics."""
    for transform in transforms:
        inner, venv = venv, _rebuild(venv, transform)
        if for_evaluation and venv is inner:
            venv = Layer(venv)  # `sync_envs_normalization` walks two chains in lockstep
        elif for_evaluation and isinstance(venv, sb3.VecNormalize):
            venv.training = venv.norm_reward = False
    return venv
