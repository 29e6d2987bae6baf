"""Repeats an environment's current episode, for the state that no attribute shows, such as a Box2D world."""

import copy
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.utils.env_checker import data_equivalence

from vecenv._code.modules import loaded_classes
from vecenv._code.shadows import Shadow
from vecenv._data.members import members_of
from vecenv._state import contents
from vecenv._state.entries import ITEMS, STATE, Contents, Entry
from vecenv._state.generators import global_generators, set_global_generators
from vecenv._state.kinds import Kind, kind_of
from vecenv._state.walking import Walk

#: An episode that is longer is not kept.
_MAX_STEPS = 200_000
# At each reset, this many of the nearest objects are noted, less those with more elements than this.
_MAX_OBJECTS, _MAX_ELEMENTS = 100, 4096


class Episode(NamedTuple):
    #: The arguments of the reset, and the global generators before it.
    arguments: dict[str, Any]
    generators: dict[str, Any]
    actions: list[Any]
    #: The calls that were made in between, each after so many actions.
    calls: list[tuple[int, Callable[..., object], tuple[Any, ...]]]
    #: The observation and the reward that the environment gave last.
    latest: tuple[Any, ...]


class Journal:
    """Shadows `step` and `reset` on the environment itself: a wrapper would be the target of `set_attr`.

    :param variables: the globals that the environment's code uses, each as its module and its name.
    :param is_outside: whether an object is part of the run and not of the environment.
    """

    def __init__(self, env: gym.Env, variables: list[tuple[Any, str]], is_outside: Callable[[object], bool]) -> None:
        self._env, self._variables, self._is_outside = env, variables, is_outside
        self._episode: Episode | None = None
        self._latest: tuple[Any, ...] = ()
        #: Objects, each with its contents before the episode's reset.
        self.before: list[tuple[Any, Contents]] = []

    def start(self) -> None:
        """After `stop`, it goes on with the same episode, which may span two calls of `learn`."""
        env = self._env
        self._step, self._reset = env.step, env.reset
        self._shadows = Shadow(env, "step", self.step), Shadow(env, "reset", self.reset)

    def stop(self) -> None:
        for shadow in self._shadows:
            shadow.remove()

    def reset(self, **kwargs: Any) -> Any:
        self.before = list(self._nearest_objects())
        self._episode = Episode(copy.deepcopy(kwargs), global_generators(), [], [], ())
        result = self._reset(**kwargs)
        self._latest = result[:1]
        return result

    def step(self, action: object) -> tuple[Any, ...]:
        if (episode := self._episode) and len(episode.actions) < _MAX_STEPS:
            episode.actions.append(_copy_of(action))
        result = self._step(action)
        self._latest = result[:2]
        return result

    def note_call(self, function: Callable[..., object], args: tuple[Any, ...]) -> None:
        if (episode := self._episode) and len(episode.actions) < _MAX_STEPS:
            episode.calls.append((len(episode.actions), function, args))

    @property
    def has_begun(self) -> bool:
        return self._episode is not None

    def episode(self) -> Episode | None:
        """None if it has not begun, or is too long."""
        if self._episode and len(self._episode.actions) < _MAX_STEPS:
            return self._episode._replace(latest=copy.deepcopy(tuple(self._latest)))
        return None

    def _nearest_objects(self) -> Iterator[tuple[Any, Contents]]:
        logs = loaded_classes("stable_baselines3.common.monitor.Monitor")  # whose lists grow, and steer nothing
        walk = Walk(first=contents.GENERATORS)
        for member in members_of(self._env):
            walk.add("", member)
        variables = ((module, {name: vars(module)[name]}) for module, name in self._variables if name in vars(module))
        objects = (
            (each, contents.read(each))
            for _, each, _ in walk
            if isinstance(each, gym.Env) or kind_of(each) is Kind.FILLABLE
            if not (isinstance(each, logs) or self._is_outside(each))
            if not (isinstance(each, set) and len(each) > _MAX_ELEMENTS)  # even reading it takes too long
        )
        held: Any
        for holder, held in chain(variables, islice(objects, _MAX_OBJECTS)):
            if len(held) > _MAX_ELEMENTS or len(held.get(ITEMS, ())) > _MAX_ELEMENTS or contents.is_tensor(holder):
                continue
            if type(holder) is not np.ndarray or holder.size <= _MAX_ELEMENTS:
                yield holder, {entry: _kept_apart(holder, entry, value) for entry, value in held.items()}
            walk.enter("", holder, held)

    def replay(self, episode: Episode) -> bool:
        """Return whether the environment ends up as it did before. Its attributes must be as before the reset."""
        set_global_generators(episode.generators)
        result = self.reset(**episode.arguments)[:1]
        calls = episode.calls[::-1]
        for number in range(len(episode.actions) + 1):
            while calls and calls[-1][0] == number:
                _, function, args = calls.pop()
                function(self._env, *args)
                self.note_call(function, args)
            if number < len(episode.actions):
                *result, terminated, truncated, _ = self.step(episode.actions[number])
                if terminated or truncated:
                    return False
        return data_equivalence(tuple(result), tuple(episode.latest), exact=True)


def _copy_of(action: object) -> object:
    """`deepcopy` alone would take a good part of a cheap step."""
    if type(action) is np.ndarray:
        return action.copy()
    return action if np.isscalar(action) else copy.deepcopy(action)


def _kept_apart(holder: object, entry: Entry, value: object) -> object:
    """Copy what changes in place and has no contents of its own to note."""
    if isinstance(value, np.ndarray) and (entry == STATE or contents.is_mujoco(holder)):
        return value.copy()
    if issubclass(type(value), Iterator) and kind_of(value) is Kind.OPAQUE:
        with suppress(TypeError):  # a generator has no copy
            return copy.deepcopy(value)
    return value


def journal_of(env: gym.Env) -> Journal | None:
    owner = getattr(vars(env).get("step"), "__self__", None)
    return owner if isinstance(owner, Journal) else None
