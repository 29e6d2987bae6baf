"""The environments that are measured."""

import time
from functools import partial

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Episodic(gym.Env):
    """Episodes of 200 steps, with whatever `observe` and `describe` give."""

    action_space = spaces.Discrete(2)
    observation_space = spaces.Box(-1, 1, (8,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        return self.observe(), 1.0, False, self.t == 200, self.describe()

    def observe(self):
        return np.full(8, self.t / 200, np.float32)

    def describe(self):
        return {}


class Pixels(Episodic):
    """An 84x84 frame at no cost, so that only the vector layer is measured."""

    observation_space = spaces.Box(0, 255, (84, 84, 1), np.uint8)

    def __init__(self):
        self.frame = np.full((84, 84, 1), 7, np.uint8)

    def observe(self):
        return self.frame


class RichDict(Episodic):
    """Dict observations, and infos with scalars, text, an array and a nested dict."""

    observation_space = spaces.Dict(
        {key: spaces.Box(-1, 1, (size,)) for key, size in [("goal", 3), ("lidar", 64), ("state", 12)]}
    )

    def observe(self):
        return {key: self.np_random.random(part.shape, np.float32) for key, part in self.observation_space.items()}

    def describe(self):
        terms = {"speed": np.float64(self.t), "effort": 0.5}
        return {"t": self.t, "phase": "run", "distance": np.float32(self.t), "contacts": np.zeros(4), "terms": terms}


class Sleeper(Episodic):
    """Waits in each step, as the client of a simulator does."""

    def __init__(self, seconds=0.002):
        self.seconds = seconds

    def step(self, action):
        time.sleep(self.seconds)
        return super().step(action)


class Uneven(gym.Wrapper):
    """Steps take 2 ms, one in twenty 40 ms, and resets 200 ms."""

    def __init__(self, env):
        super().__init__(env)
        self.delays = np.random.default_rng()

    def reset(self, **kwargs):
        time.sleep(0.2)
        return self.env.reset(**kwargs)

    def step(self, action):
        time.sleep(0.04 if self.delays.random() < 0.05 else 0.002)
        return self.env.step(action)


def uneven_cartpole():
    return Uneven(gym.make("CartPole-v1"))


def pong():
    import ale_py

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    return gym.wrappers.AtariPreprocessing(gym.make("ALE/Pong-v5", frameskip=1), grayscale_newaxis=True)


#: The same for `make_vec_env`, in the form in which "auto" can tell that it is ALE's own.
PONG_BY_ID = (
    "ale_py:ALE/Pong-v5",
    {
        "env_kwargs": {"frameskip": 1},
        "wrapper_class": gym.wrappers.AtariPreprocessing,
        "wrapper_kwargs": {"grayscale_newaxis": True},
    },
)
#: Each workload's factory, its number of environments, and its name in EnvPool.
WORKLOADS = {
    "CartPole": (partial(gym.make, "CartPole-v1"), 16, "CartPole-v1"),
    "HalfCheetah": (partial(gym.make, "HalfCheetah-v5"), 16, "HalfCheetah-v5"),
    "Pong": (pong, 8, "Pong-v5"),
    "pixels": (Pixels, 16, None),
    "Dict": (RichDict, 16, None),
    "sleep": (Sleeper, 16, None),
}
