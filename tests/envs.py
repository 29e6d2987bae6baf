"""Environments for the tests. Nothing here imports SB3, so that workers start quickly."""

import copy
import os
import signal
import threading
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces

cartpole = partial(gym.make, "CartPole-v1")
pendulum = partial(gym.make, "Pendulum-v1")


def pong():
    import ale_py

    gym.register_envs(ale_py)
    return gym.wrappers.AtariPreprocessing(
        gym.make("ALE/Pong-v5", frameskip=1, max_episode_steps=120), grayscale_newaxis=True
    )


class Counter(gym.Env):
    """Observes [t, t, t], in episodes of `length` steps. `edit(env, result)` may change what a step returns."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}

    def __init__(self, length=5, edit=None, delay=0.0, render_mode=None, closed_in=None):
        self.observation_space = spaces.Box(-100, 100, (3,))
        self.action_space = spaces.Discrete(2)
        self.length, self.edit, self.delay, self.render_mode, self.closed_in = (
            length,
            edit,
            delay,
            render_mode,
            closed_in,
        )
        self.t, self.speed, self.seen_seed, self.seen_options, self.action = 0, 1, None, None, None
        self.pid, self.born, self.lock = os.getpid(), time.monotonic_ns(), threading.Lock()
        if closed_in:
            Path(closed_in, "built").touch()

    def observe(self):
        return np.full(3, self.t, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.seen_seed, self.seen_options = 0, seed, options
        return self.observe(), {"level": 7}

    def step(self, action):
        time.sleep(self.delay)
        self.t, self.action = self.t + 1, action
        result = [self.observe(), float(self.t), self.t == self.length, False, {}]
        return tuple(self.edit(self, result) if self.edit else result)

    def render(self):
        return np.full((16, 16, 3), 40 * self.t, np.uint8)

    def add(self, a, b=0):
        return a + b

    def close(self):
        if self.closed_in:
            with open(Path(self.closed_in, "closed"), "a") as log:
                log.write(f"{self.born}\n")


def closed_count(folder):
    path = Path(folder, "closed")
    return len(path.read_text().split()) if path.exists() else 0


def replacing(position, value, at=2):
    """A Counter that returns `value` in that position of step `at`'s result."""
    return partial(Counter, edit=lambda env, r: [*r[:position], value, *r[position + 1 :]] if env.t == at else r)


def stuck_in_the_simulator():
    time.sleep(600)


FAULTS = {
    "raise": lambda: (_ for _ in ()).throw(ValueError("joint out of range")),
    "kill": lambda: os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM)),
    "exit": lambda: os._exit(3),
    "hang": stuck_in_the_simulator,
}


class Faulty(Counter):
    """Has a fault at one moment: once, across all its replacements, if `once_in` is a folder."""

    def __init__(self, fault, moment, once_in=None, **kwargs):
        super().__init__(**kwargs)
        self.fault, self.moment, self.once_in = fault, moment, once_in
        self.maybe_fail("constructor")

    def maybe_fail(self, moment):
        if moment != self.moment:
            return
        if self.once_in:
            if (mark := Path(self.once_in, "failed")).exists():
                return
            mark.touch()
        FAULTS[self.fault]()

    def reset(self, **kwargs):
        self.maybe_fail("autoreset" if self.t == self.length else "reset")
        return super().reset(**kwargs)

    def step(self, action):
        if self.t == 1:
            self.maybe_fail("step")
        return super().step(action)

    def add(self, a, b=0):
        self.maybe_fail("env_method")
        return a + b


class Sampled(gym.Env):
    """Observes samples of any space. Rewards and infos depend on the seed and the action."""

    def __init__(self, observation_space, action_space=None, length=7):
        self.observation_space = copy.deepcopy(observation_space)
        self.action_space = copy.deepcopy(action_space or spaces.Discrete(3))
        # SB3's VecNormalize rewrites a Dict space in place, so sample from another copy.
        self.source, self.length, self.t = copy.deepcopy(observation_space), length, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.source.seed(int(self.np_random.integers(2**31)))
        self.t = 0
        return self.source.sample(), {"first": True}

    def step(self, action):
        self.t += 1
        reward = self.np_random.normal() + float(np.sum(action))
        info = {"t": np.int32(self.t), "x": np.float32(reward), "a": np.arange(2.0), "nest": {"list": [self.t, "s"]}}
        ends = self.t == self.length
        terminated = bool(ends and self.np_random.random() < 0.5)
        return self.source.sample(), reward, terminated, ends and self.np_random.random() < 0.5 + (not terminated), info

    def action_masks(self):
        size = spaces.flatdim(self.action_space) * (1 + isinstance(self.action_space, spaces.MultiBinary))
        return np.arange(size) != self.t % size


VECTOR = spaces.Box(-2, 3, (3,))
IMAGE = spaces.Box(0, 255, (36, 36, 1), np.uint8)
DICT = spaces.Dict({"image": IMAGE, "vector": VECTOR})
TUPLE = spaces.Tuple([VECTOR, spaces.Discrete(4), spaces.MultiBinary(2), spaces.MultiDiscrete([2, 5])])
CONTINUOUS = spaces.Box(np.float32([-1, 0]), np.float32([2, 0.01]))


class Jittery(gym.Wrapper):
    """Takes a random time over each step and reset, so that results arrive in no fixed order."""

    def step(self, action):
        time.sleep(int.from_bytes(os.urandom(1), "big") * 1e-5)
        return self.env.step(action)

    def reset(self, **kwargs):
        time.sleep(0.01)
        return self.env.reset(**kwargs)


class GlobalRandom(Counter):
    def observe(self):
        import random

        return np.float32([np.random.rand(), np.random.rand(), random.random()])


class DataWalk(gym.Env):
    """Walks through the rows of `data`, across episodes."""

    observation_space, action_space = spaces.Box(-99, 99, (3,)), spaces.Discrete(2)

    def __init__(self, data, length=5):
        self.data, self.length, self.row, self.t = data, length, 0, 0

    def observe(self):
        self.row += 1
        return np.float32(self.data[self.row % len(self.data)])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        return self.observe(), float(action == self.row % 2), False, self.t == self.length, {}


class Duel(DataWalk):
    """Rewards the action that the opponent, a network given as its weights, does not take."""

    def __init__(self):
        super().__init__(np.eye(3))
        self.opponent = None

    def set_opponent(self, weights):
        self.opponent = weights

    def step(self, action):
        observation, _, *rest = super().step(action)
        first, _, second, _ = self.opponent or (np.eye(3), 0, np.eye(3), 0)
        return observation, float((second @ np.tanh(first @ observation))[action]), *rest


class Strict(Sampled):
    """Refuses an action that is not in its space."""

    def step(self, action):
        assert self.action_space.contains(action), action
        return super().step(0)
