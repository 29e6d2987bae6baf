"""Environments for evaluation, with the layers of training."""

from collections.abc import Sequence
from functools import partial
from numbers import Integral
from typing import Any

import gymnasium as gym
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs

from vecenv._backends.chain import chain
from vecenv._backends.dummy_vec_env import DummyVecEnv
from vecenv._backends.make_vec_env import RECIPE, KeptRecipe
from vecenv._code.shadows import Shadow
from vecenv._data.types import PathLike
from vecenv._engine.restarts import seed_for_life
from vecenv.serialize._checkpoint import environments
from vecenv.serialize._checkpoint.layers import IgnoredLayer, names_of, wrap
from vecenv.serialize._checkpoint.pipeline import Pipeline
from vecenv.serialize._checkpoint.wrapper_statistics import has_normalizing_wrapper, merged_statistics, put_into
from vecenv.serialize._play.loading import vectorized
from vecenv.serialize._play.pipeline import missing_from
from vecenv.serialize._play.reading import Statistics, read_agent
from vecenv.serialize._play.rebuilding import build_engine, build_env, env_from_recipe

# Sets the seed of evaluation apart from those of restarts.
_EVALUATION = 2**31
# A policy that does not explore may never end an episode. It gets this many steps, or ten times training's longest.
_MAX_EPISODE_STEPS = 100_000


def check_length(n_steps: int, longest_in_training: int) -> None:
    """Raise if an episode that is being scored has gone on for too long."""
    if n_steps > (limit := max(_MAX_EPISODE_STEPS, 10 * longest_in_training)):
        raise ValueError(f"An episode has not ended after {limit:,} steps. Give the environment a TimeLimit.")


def make_eval_env(
    source: BaseAlgorithm | VecEnv | PathLike,
    venv: VecEnv | gym.Env | None = None,
    *,
    n_envs: int = 1,
    env_kwargs: dict[str, Any] | None = None,
    statistics: Statistics = None,
    ignore_layers: Sequence[IgnoredLayer] = (),
    trust_code: bool = False,
) -> VecEnv:
    """Wrap `venv` in the training layers, with frozen copies of the statistics, and raw rewards.

    :param source: a model, its training environment, or a saved agent.
    :param venv: the bare environment. The default is one like that of training, whose scores are those that training's
        `Monitor` would log. If training was seeded, so is this, with another seed.
    :param n_envs: how many such environments to build. Several play their episodes sooner.
    :param env_kwargs: arguments for them, in the place of those of training. "Wrapper.name" is one of a saved wrapper,
        and ".name" an attribute.
    :param statistics: for a saved agent, the statistics file to use, or False for none.
    :param ignore_layers: as for `load_policy`.
    :param trust_code: import the modules that a saved agent names for its environment and wrappers.
    :return: an environment for `EvalCallback` and `evaluate_policy`.
    :raises ValueError: if `venv` does not fit the layers, or is needed because the environment cannot be built.
    """
    layered = vectorized(venv)
    if layered is not None and (n_envs != 1 or env_kwargs):
        raise ValueError("n_envs and env_kwargs are for building the environment. Drop them, or drop venv.")
    if not (isinstance(n_envs, Integral) and n_envs >= 1):
        raise ValueError(f"n_envs must be a positive integer, not {n_envs!r}.")
    recipe = agent = None
    if isinstance(source, BaseAlgorithm | VecEnv):
        training_env = source.get_env() if isinstance(source, BaseAlgorithm) else source
        if training_env is None:
            raise ValueError("The model has no environment whose layers could be mirrored. Pass its checkpoint's path.")
        if statistics is not None:
            raise ValueError("statistics= is for a saved agent. A model in memory has its own.")
        backend, name = chain(training_env)[0], "the model"
        pipeline, environment = Pipeline.of(chain(training_env)), environments.description_of(training_env)
        pipeline.ignore(ignore_layers)
        environments.check_wrappers(environment, environments.description_of(layered), names_of(ignore_layers))
        if not (environment or {}).get("own_log"):
            recipe = vars(backend).get(RECIPE, KeptRecipe()).recipe
        seed = vars(source).get("seed")
        seed = (recipe.seed if recipe else vars(backend).get("_seeds", [None])[0]) if seed is None else seed
    else:
        agent = read_agent(source, layered, statistics, ignore_layers=ignore_layers, trust_code=trust_code)
        pipeline, environment, name = agent.pipeline, agent.environment, str(source)
        seed = agent.archive.data.get("seed")
    if layered is None:
        if environment and "engine" in environment:
            layered = build_engine(environment, name, n_envs, env_kwargs or {})
        elif recipe:
            layered = DummyVecEnv([partial(env_from_recipe, recipe, environment, env_kwargs or {})] * n_envs)
        else:
            layered = DummyVecEnv([partial(build_env, environment, name, env_kwargs or {}, trust_code)] * n_envs)
        if isinstance(seed, Integral):
            layered.seed(seed_for_life(abs(int(seed)), 0, _EVALUATION))
    if agent:
        agent.environment = agent.environment if venv is not None else None  # it was built just so
        agent.fit_to(layered)
    elif has_normalizing_wrapper(layered) and has_normalizing_wrapper(backend):
        Shadow(chain(layered)[0], "reset", partial(_reset_with_statistics_of, backend, chain(layered)[0]))
    return wrap(layered, missing_from(pipeline, layered), for_evaluation=True)


def _reset_with_statistics_of(training: VecEnv, backend: VecEnv) -> VecEnvObs:
    """`EvalCallback` copies the statistics of layers before each evaluation, but knows nothing of those of wrappers."""
    if statistics := merged_statistics(training):
        put_into(backend, statistics, frozen=True)
    return type(backend).reset(backend)
