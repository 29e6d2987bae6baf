"""Brings an environment back to where it was, by repeating its current episode.

Pickling a MuJoCo or Box2D environment silently loses its state. So a journal keeps the generators' states before
the episode's reset, and the actions since. An environment that offers its state, as ALE's do, is asked for that.
"""

from contextlib import suppress
from typing import Any

import gymnasium as gym
import numpy as np

from vecenv._engine.snapshots import snapshot

#: An episode that is longer is not kept.
_MAX_STEPS = 200_000
#: Plain data, as it is stored in a checkpoint.
Record = dict[str, Any]


class _Journal:
    """Shadows `step` and `reset` on the environment itself: a wrapper would be the target of `set_attr`."""

    def __init__(self, env: gym.Env) -> None:
        self.env = env
        self.shadowed: dict[str, Any] = {name: vars(env)[name] for name in ("step", "reset") if name in vars(env)}
        self._step, self._reset = env.step, env.reset
        self.start: Record | None = None
        self.actions: list[Any] = []
        self.latest: tuple[Any, ...] = ()

    def reset(self, **kwargs: Any) -> Any:
        self.start, self.actions = {"generators": _states(self.env), "reset": snapshot(kwargs)}, []
        result = self._reset(**kwargs)
        self.latest = result[:1]
        return result

    def step(self, action: Any) -> Any:
        if len(self.actions) < _MAX_STEPS:
            self.actions.append(snapshot(action))
        result = self._step(action)
        self.latest = result[:2]
        return result


def _generators(env: gym.Env) -> dict[str, np.random.Generator]:
    """`np_random`, and any other generator or seeded space among the environment's attributes."""
    found: dict[str, Any] = {"_np_random": env.unwrapped.np_random}
    for name, value in vars(env.unwrapped).items():
        # The action space's is the learner's, which draws from it between steps.
        found[name] = (
            vars(value).get("_np_random") if isinstance(value, gym.Space) and name != "action_space" else value
        )
    return {name: each for name, each in found.items() if isinstance(each, np.random.Generator)}


def _states(env: gym.Env) -> dict[str, Any]:
    return {name: generator.bit_generator.state for name, generator in _generators(env).items()}


def _set_states(env: gym.Env, states: dict[str, Any]) -> None:
    for name, generator in _generators(env).items():
        generator.bit_generator.state = states.get(name, generator.bit_generator.state)


def _journal_of(env: gym.Env) -> _Journal | None:
    owner = getattr(vars(env).get("step"), "__self__", None)
    return owner if isinstance(owner, _Journal) else None


def _members(env: Any) -> list[Any]:
    return [env, *_members(env.env)] if isinstance(env, gym.Wrapper) else [env]


def start(env: gym.Env) -> None:
    """Keep a journal from the next reset on."""
    if not _journal_of(env):
        journal = _Journal(env)
        vars(env).update(step=journal.step, reset=journal.reset)


def stop(env: gym.Env) -> None:
    if journal := _journal_of(env):
        del vars(env)["step"], vars(env)["reset"]
        vars(env).update(journal.shadowed)


def read(env: gym.Env) -> Record:
    """Return what `replay` and `restore_logs` need."""
    logs = [read_log(writer.file_handler) for writer in _writers(env)]
    journal, base = _journal_of(env), env.unwrapped
    if not (journal and journal.start and len(journal.actions) < _MAX_STEPS):
        return {"logs": logs}
    if hasattr(base, "clone_state") and hasattr(base, "restore_state"):
        plain = bool | int | float | list | np.ndarray | np.generic
        wrappers = [{k: snapshot(v) for k, v in vars(each).items() if isinstance(v, plain)} for each in _members(env)]
        state = base.clone_state(include_rng=True) if hasattr(base, "ale") else base.clone_state()
        return {"logs": logs, "state": state, "generators": _states(env), "wrappers": wrappers[:-1]}
    return {"logs": logs, **journal.start, "actions": list(journal.actions), "latest": snapshot(journal.latest)}


def replay(env: Any, record: Record) -> bool:
    """Bring `env` back, and return whether it gave the observation and the reward that it had given."""
    if "generators" not in record:
        return False
    with suppress(Exception):  # an environment that went another way may refuse the actions
        _set_states(env, record["generators"])
        if "state" in record:
            env.reset()
            env.unwrapped.restore_state(record["state"])
            _set_states(env, record["generators"])
            for wrapper, attributes in zip(_members(env), record["wrappers"]):
                vars(wrapper).update(attributes)
            return True
        latest, ended = env.reset(**record["reset"])[:1], False
        for action in record["actions"]:
            if ended:
                return False
            *latest, terminated, truncated, _ = env.step(action)
            ended = terminated or truncated
        return not ended and _equal(tuple(latest), record["latest"])
    return False


def _equal(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, tuple):
        return len(ours) == len(theirs) and all(map(_equal, ours, theirs))
    if isinstance(ours, dict):
        return all(_equal(part, theirs[key]) for key, part in ours.items())
    return np.array_equal(ours, theirs)


def _writers(env: gym.Env) -> list[Any]:
    """Those of SB3's Monitors that write a file."""
    return [writer for each in _members(env) if hasattr(writer := vars(each).get("results_writer"), "file_handler")]


def restore_logs(env: gym.Env, record: Record) -> None:
    for writer, text in zip(_writers(env), record["logs"]):
        restore_log(writer.file_handler, text)


def read_log(file: Any) -> bytes:
    """Return what an open log holds. Running the script again empties it."""
    file.flush()
    with open(file.name, "rb") as copy:
        return copy.read()


def restore_log(file: Any, content: bytes) -> None:
    file.seek(0)
    file.truncate()
    file.buffer.write(content)
    file.flush()
