"""Trains a tiny model twice, to find out whether the lean code gives the bits of this SB3 and this torch."""

import importlib
import inspect
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.logger import Logger

from vecenv._algorithms.lean.gate import small_space
from vecenv._algorithms.table import ALGORITHMS
from vecenv._gate.checking import self_check

_ON_POLICY = {"n_steps": 6, "batch_size": 3, "n_epochs": 1, "ent_coef": 0.01}
_OFF_POLICY = {"learning_starts": 6, "batch_size": 3, "buffer_size": 16, "train_freq": 2}


class _TinyEnv(gym.Env):
    """Its episodes end in both ways within a few steps."""

    def __init__(self, action_space: gym.Space) -> None:
        self.observation_space, self.action_space = gym.spaces.Box(-9, 9, (3,)), action_space
        self._steps = 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        return self.np_random.random(3, np.float32), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        self._steps += 1
        return self.reset()[0], float(np.sum(action)), self._steps % 5 == 0, self._steps % 4 == 0, {}

    def action_masks(self) -> np.ndarray:
        size = gym.spaces.flatdim(self.action_space) * (1 + isinstance(self.action_space, gym.spaces.MultiBinary))
        return np.arange(size) != self._steps % size


@self_check
def check_training(name: str, action_kind: type[gym.Space], fused: bool) -> bool:
    """vecenv's class of that name ends with the weights and the generator of SB3's: if `fused`, up to rounding."""
    stock: Callable[..., Any] = ALGORITHMS[name].stock_class()
    ours = getattr(importlib.import_module(ALGORITHMS[name].public_module), name)
    accepted = inspect.signature(stock).parameters
    settings = {k: v for k, v in (_OFF_POLICY if "train_freq" in accepted else _ON_POLICY).items() if k in accepted}
    recurrent = "MlpLstmPolicy" in vars(stock)["policy_aliases"]
    policy, sizes = ("MlpLstmPolicy", {"lstm_hidden_size": 5}) if recurrent else ("MlpPolicy", {})
    results = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for kind in (stock, partial(ours, fused=fused)):
            # Seeded by hand: SB3's `seed` would also reseed the generators of every GPU.
            torch.default_generator.manual_seed(0)
            np.random.seed(0)
            env = _TinyEnv(small_space(action_kind))
            env.reset(seed=0)
            env.action_space.seed(0)
            model = kind(policy, env, policy_kwargs={"net_arch": [7], **sizes}, device="cpu", **settings)
            model.set_logger(Logger(None, []))
            model.learn(12)
            results.append([*model.policy.state_dict().values(), torch.get_rng_state()])
    return all(torch.allclose(theirs, ours, rtol=0, atol=1e-5 * fused) for theirs, ours in zip(*results))
