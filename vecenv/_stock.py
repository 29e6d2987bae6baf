"""SB3's own backends and layers. It is imported before `install` gives some of these names to vecenv's."""

from stable_baselines3.common.vec_env import *  # noqa: F403
