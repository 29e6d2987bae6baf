"""Repeats an environment's current episode, for the state that no attribute shows, such as a Box2D world."""

import copy
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.utils.env_checker import data_equivalence

from vecenv._engine.keeping import contents
from vecenv._engine.keeping.keeper import Keeper
from vecenv._engine.snapshots import snapshot

#: An episode that is longer is not kept.
_MAX_STEPS = 200_000
# At each reset, this many of the nearest objects are noted, less those with more elements than this.
_MAX_OBJECTS, _MAX_ELEMENTS = 100, 4096
_NEVER_STATE = (gym.envs.registration.EnvSpec,)


class Journal:
    """Shadows `step` and `reset` on the environment itself: a wrapper would be the target of `set_attr`."""

    def __init__(self, env: gym.Env, keeper: Keeper) -> None:
        self._env, self._keeper = env, keeper
        self._shadowed: dict[str, Any] = {name: vars(env)[name] for name in ("step", "reset") if name in vars(env)}
        self._step, self._reset = env.step, env.reset
        #: The arguments of the reset and the global generators before it, or None until there has been one.
        self._start: tuple[dict[str, Any], dict[str, Any]] | None = None
        #: Objects, each with the name and the value of an entry of its contents before that reset.
        self._before: list[tuple[Any, contents.Contents]] = []
        #: Actions, and by the number of actions before them, the calls that were made in between.
        self._actions: list[Any] = []
        self._calls: list[tuple[int, Any, tuple[Any, ...]]] = []
        self._latest: tuple[Any, ...] = ()
        vars(env).update(step=self.step, reset=self.reset)

    def stop(self) -> None:
        del vars(self._env)["step"], vars(self._env)["reset"]
        vars(self._env).update(self._shadowed)

    def reset(self, **kwargs: Any) -> Any:
        self._before = []
        for value, held in self._keeper.reachable(_MAX_OBJECTS, _NEVER_STATE):
            items = held.get(contents.ITEMS, ())
            if type(items) is np.ndarray and items.size <= _MAX_ELEMENTS:
                self._before.append((value, {contents.ITEMS: items.copy()}))
            elif type(items) is not np.ndarray and len(items) <= _MAX_ELEMENTS and not contents.is_tensor(value):
                self._before.append((value, {name: _kept_apart(entry) for name, entry in held.items()}))
        self._start, self._actions, self._calls = (snapshot(kwargs), contents.global_generators()), [], []
        result = self._reset(**kwargs)
        self._latest = result[:1]
        return result

    def step(self, action: Any) -> Any:
        if len(self._actions) < _MAX_STEPS:
            self._actions.append(snapshot(action))
        result = self._step(action)
        self._latest = result[:2]
        return result

    def note_call(self, function: Any, args: tuple[Any, ...]) -> None:
        if len(self._actions) < _MAX_STEPS:
            self._calls.append((len(self._actions), function, args))

    def entries(self) -> dict[Any, Any]:
        """Return the episode in parts, so that one that cannot be pickled does not spoil the others."""
        if not self._start or len(self._actions) == _MAX_STEPS:
            return {}
        parts: dict[Any, Any] = {"episode": (self._start, self._actions, self._calls, snapshot(self._latest))}
        for number, (value, held) in enumerate(self._before):
            parts |= {("before", number, name): (value, name, entry) for name, entry in held.items()}
        return parts

    def go_on_with(self, entries: dict[Any, Any]) -> None:
        self._start, self._actions, self._calls, self._latest = entries.get("episode", (None, [], [], ()))
        notes = [entry for key, entry in entries.items() if key[0] == "before" and entry[0] is not None]
        self._before = [(value, {name: entry}) for value, name, entry in notes]

    def replay(self) -> bool:
        """Return whether the environment again gave the observation and the reward that it had given last."""
        if not self._start:
            return False
        with suppress(Exception):  # an environment that went another way may refuse the actions
            for value, held in self._before:
                for name, entry in held.items():
                    contents.write(value, name, entry)
            contents.set_global_generators(self._start[1])
            result: tuple[Any, ...] = self._reset(**self._start[0])[:1]
            calls = self._calls[::-1]
            for number in range(len(self._actions) + 1):
                while calls and calls[-1][0] == number:
                    _, function, args = calls.pop()
                    function(self._env, *args)
                if number < len(self._actions):
                    result = self._step(self._actions[number])[:2]
            return data_equivalence(tuple(result), tuple(self._latest), exact=True)
        return False


def _kept_apart(entry: object) -> object:
    """Copy an iterator or an object with slots, which changes in place and has no contents to note."""
    if isinstance(entry, Iterator) or (
        bool(vars(type(entry)).get("__slots__")) and not isinstance(entry, contents.PLAIN)
    ):
        with suppress(Exception):
            return copy.copy(entry)
    return entry


def journal_of(env: gym.Env) -> Journal | None:
    owner = getattr(vars(env).get("step"), "__self__", None)
    return owner if isinstance(owner, Journal) else None
