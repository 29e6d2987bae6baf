"""Environments for evaluation, with the layers of training."""

from numbers import Integral

import gymnasium as gym
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv

from vecenv._backends.native.single import SingleOfEngine
from vecenv._engine.restarts import seed_for_life
from vecenv._types import PathLike
from vecenv.serialize._checkpoint import environments
from vecenv.serialize._checkpoint.layers import wrap
from vecenv.serialize._checkpoint.pipeline import Pipeline
from vecenv.serialize._play.loading import vectorized
from vecenv.serialize._play.pipeline import missing_from
from vecenv.serialize._play.reading import Statistics, read_agent
from vecenv.wrappers._layer import chain

# Sets the seed of evaluation apart from those of restarts.
_EVALUATION = 2**31


def make_eval_env(
    source: BaseAlgorithm | VecEnv | PathLike, venv: VecEnv | gym.Env | None = None, *, statistics: Statistics = None
) -> VecEnv:
    """Wrap `venv` in the training layers, with frozen copies of the statistics, and raw rewards.

    :param source: a model, its training environment, or a saved agent.
    :param venv: the bare environment. The default is one like that of training, built from its id or class and
        its wrappers. If training was seeded, so is this, with another seed.
    :param statistics: for a saved agent, the statistics file to use, or False for none.
    :return: an environment for `EvalCallback` and `evaluate_policy`.
    :raises ValueError: if `venv` does not fit the layers, or is needed because the environment cannot be built.
    """
    layered = vectorized(venv)
    if isinstance(source, BaseAlgorithm | VecEnv):
        training_env = source.get_env() if isinstance(source, BaseAlgorithm) else source
        if training_env is None:
            raise ValueError("The model has no environment whose layers could be mirrored. Pass its checkpoint's path.")
        if statistics is not None:
            raise ValueError("statistics= is for a saved agent. A model in memory has its own.")
        pipeline, environment = Pipeline.of(chain(training_env)), environments.description_of(training_env)
        seed = vars(source).get("seed")
        seed = vars(chain(training_env)[0]).get("_seeds", [None])[0] if seed is None else seed
    else:
        agent = read_agent(source, layered, statistics)
        agent.warn_of_notes(layered)
        pipeline, environment = agent.pipeline, agent.environment
        seed = agent.archive.data.get("seed")
    if layered is None:
        env = environments.build_env(environment, source)
        layered = env.venv if isinstance(env, SingleOfEngine) else vectorized(Monitor(env))
        if isinstance(seed, Integral):
            layered.seed(seed_for_life(abs(int(seed)), 0, _EVALUATION))
    return wrap(layered, missing_from(pipeline, layered), for_evaluation=True)
