"""rl-zoo3's training script, with vecenv's backend and algorithms. It takes the zoo's own arguments."""

import rl_zoo3
from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.train import train

import vecenv

ExperimentManager.default_vec_env_cls = vecenv.SubprocVecEnv
for name in ("a2c", "ddpg", "dqn", "ppo", "sac", "td3"):
    rl_zoo3.ALGOS[name] = getattr(vecenv, name.upper())
train()
