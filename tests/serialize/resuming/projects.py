"""Projects with state of their own. As a program, this trains one and may kill itself: see `main`."""

import copy
import os
import signal
import sys

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback

import vecenv
from tests.envs import DataWalk, Duel
from vecenv.serialize import resumable_learn


class Curriculum(BaseCallback):
    def __init__(self, level=0):
        super().__init__()
        self.level = level

    def _on_step(self):
        if self.n_calls % 11 == 0:
            self.level += 1
            self.training_env.env_method("set_wrapper_attr", "g", 2.0 + self.level)
        return True


class SelfPlay(BaseCallback):
    def __init__(self):
        super().__init__()
        self.pool, self.generator = [], torch.Generator().manual_seed(0)

    def _on_step(self):
        if self.n_calls % 13 == 0:
            policy = self.model.policy
            self.pool.append(copy.deepcopy(torch.nn.Sequential(policy.mlp_extractor.policy_net, policy.action_net)))
            chosen = self.pool[torch.randint(len(self.pool), (), generator=self.generator)]
            self.training_env.env_method("set_opponent", [each.detach().numpy() for each in chosen.parameters()])
        return True


PROJECTS = {
    "curriculum": (lambda: gym.make("Pendulum-v1", max_episode_steps=9), lambda: [Curriculum()]),
    "self-play": (Duel, lambda: [SelfPlay()]),
    "data set": (lambda: DataWalk(np.arange(300.0).reshape(100, 3) % 7), list),
}


def build(name, backend, fused, folder):
    options = {"vec_env_kwargs": {"start_method": "fork"}} if backend == "SubprocVecEnv" else {}
    venv = vecenv.make_vec_env(
        PROJECTS[name][0], 2, 0, 0, f"{folder}/logs", vec_env_cls=getattr(vecenv, backend), **options
    )
    settings = {"n_steps": 8, "batch_size": 16, "n_epochs": 1, "policy_kwargs": {"net_arch": [4]}}
    return vecenv.PPO("MlpPolicy", vecenv.VecNormalize(venv), seed=0, fused=fused, **settings)


class Kill(BaseCallback):
    def _on_step(self):
        print(self.num_timesteps, flush=True)
        if self.num_timesteps >= int(os.environ["KILL_AT"]):
            os.kill(os.getpid(), signal.SIGKILL)
        return True


def main():
    name, backend, fused, folder, os.environ["KILL_AT"] = sys.argv[1:]
    model = build(name, backend, fused == "True", folder)
    resumable_learn(model, 192, f"{folder}/run", save_freq=32, callback=[*PROJECTS[name][1](), Kill()])
