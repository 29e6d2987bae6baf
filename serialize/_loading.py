"""Loading: to play, to train on, to evaluate, or the statistics alone."""

import inspect
import io
from contextlib import suppress
from typing import Any

import gymnasium as gym
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.noise import VectorizedActionNoise
from stable_baselines3.common.vec_env import VecEnv

from vecenv._dummy_vec_env import DummyVecEnv
from vecenv._engine.restarts import seed_for_life
from vecenv._errors import warn
from vecenv._files import as_path
from vecenv._native.vec_env import as_vec_env
from vecenv._types import PathLike
from vecenv.serialize import _algorithms, _environments, _replay_buffers
from vecenv.serialize._checkpoint import Agent, read_checkpoint
from vecenv.serialize._layer_kinds import wrap
from vecenv.serialize._legacy import discovery
from vecenv.serialize._legacy.foreign import read_settings
from vecenv.serialize._normalize_policy import NormalizePolicy, policy_of
from vecenv.serialize._pipeline import Pipeline
from vecenv.serialize._reading import Statistics, read_agent
from vecenv.serialize._spaces import shape_of
from vecenv.wrappers._layer import chain
from vecenv.wrappers._vec_normalize import VecNormalize, attach, is_normalized


def _vectorized(venv: Any) -> Any:
    venv = as_vec_env(venv)
    if venv is not None and not isinstance(venv, VecEnv | gym.Env):
        raise TypeError(f"venv must be a VecEnv or a Gymnasium environment, not {venv!r}.")
    return DummyVecEnv([lambda: venv]) if isinstance(venv, gym.Env) else venv


def load_policy(
    policy_type: str | type,
    policy_path: PathLike,
    venv: VecEnv | gym.Env | None = None,
    *,
    statistics: Statistics = None,
    device: str = "cpu",
    custom_objects: dict[str, Any] | None = None,
) -> NormalizePolicy:
    """Load a saved agent to play. The result also works as a context manager.

    An SB3 archive holds pickled code, so load only one that you trust.

    :param policy_type: "auto", or the algorithm that you expect: "ppo", "sac", ...
    :param policy_path: a folder, or the model file in it.
    :param venv: the environment to play. The policy applies only the layers that this lacks.
    :param statistics: the statistics file to use, or False for none. The default is those saved with the model.
    :param custom_objects: stand-ins for what another Python pickled, such as `{"policy_kwargs": ...}`.
    :return: a policy whose `predict` takes the observations of `venv`, or of the bare environment.
    :raises ValueError: if a file is damaged, or `venv` does not fit the layers used in training.
    """
    venv = _vectorized(venv)
    agent = read_agent(policy_path, venv, statistics, custom_objects=custom_objects)
    _algorithms.check_type(policy_type, agent.algorithm, policy_path)
    return policy_of(agent, venv, device)


def load_model(
    path: PathLike,
    venv: VecEnv | gym.Env,
    *,
    replay_buffer: bool | None = None,
    algorithm: type[BaseAlgorithm] | None = None,
    statistics: Statistics = None,
    **kwargs: Any,
) -> Any:
    """Load a model to train on, with its layers rebuilt around `venv`, which may be of any size.

    Go on with `model.learn(n, reset_num_timesteps=False)`. A seeded run starts episodes that it has not seen.

    :param venv: the bare environment, inside any layers of your own. Those are moved to their places in training.
    :param replay_buffer: whether to load the saved buffer too. The default leaves it, and warns if there is one.
    :param algorithm: the class to load as. The default is the class that was saved, if that can be imported.
    :param statistics: the statistics file to use, or False for none. The default is those saved with the model.
    :param kwargs: for SB3's `load`, such as `device` or `custom_objects`.
    :return: the model. Its `get_env()` is `venv` with the layers around it.
    :raises ValueError: if a file is damaged, or `venv` does not fit the layers used in training.
    """
    venv = _vectorized(venv)
    supplied = dict(kwargs.pop("custom_objects", None) or {})
    agent = read_agent(path, venv, statistics, bool(replay_buffer), supplied)
    if not agent.trainable:
        raise ValueError(f"{path} is from {agent.layout}, which can be played but not trained on. Use load_policy.")
    if replay_buffer and agent.replay_buffer is None:
        raise FileNotFoundError(f"{path} has no replay buffer. Save with replay_buffer=True, or resume without it.")
    kind = algorithm or _saved_class(agent, path)
    _algorithms.check_type(kind, agent.algorithm, path)
    layered = agent.pipeline.for_training(venv)
    agent.warn_of_notes(venv)
    gives, takes = layered.observation_space, agent.archive.space("observation_space")
    if gives != takes and shape_of(gives) == shape_of(takes) and "observation_space" not in supplied:
        warn(f"{path} was trained on observations from {takes}, and goes on with those of venv, {gives}.")
        supplied["observation_space"] = gives
    seed = vars(chain(venv)[0]).get("_seeds", [None])[0]
    model = kind.load(io.BytesIO(agent.archive.modernized()), env=layered, custom_objects=supplied, **kwargs)
    seed = seed if model.seed is None else model.seed
    if seed is not None and model.num_timesteps and "seed" not in kwargs:
        layered.seed(seed_for_life(abs(seed), model.num_timesteps, 0))
    if isinstance(model.action_noise, VectorizedActionNoise) and model.action_noise.n_envs != model.n_envs:
        model.action_noise = model.action_noise.base_noise  # learn() vectorizes it again
    if replay_buffer:
        _replay_buffers.restore(model, agent.replay_buffer)
        _replay_buffers.end_episodes(vars(model)["replay_buffer"])
    elif replay_buffer is None and agent.buffer_file and hasattr(model, "replay_buffer"):
        warn(f"{agent.buffer_file} is not loaded, so training goes on with an empty buffer. Pass replay_buffer=True.")
    return model


def _saved_class(agent: Agent, path: PathLike) -> Any:
    if name := agent.algorithm_class:
        kind = _environments.find_class(name, BaseAlgorithm)
        with suppress(TypeError):  # SB3's `load` calls the constructor like this
            inspect.signature(kind).bind(policy=None, env=None, device=None, _init_setup_model=False)
            return kind
    stock = _algorithms.class_of(agent.algorithm, path)
    if name:
        warn(f"{path} was trained by {name}, which cannot be loaded here, so it is a plain {stock.__name__} now.")
    return stock


def make_eval_env(
    source: BaseAlgorithm | VecEnv | PathLike, venv: VecEnv | gym.Env | None = None, *, statistics: Statistics = None
) -> VecEnv:
    """Wrap `venv` in the training layers, with frozen copies of the statistics, and raw rewards.

    :param source: a model, its training environment, or a saved agent.
    :param venv: the bare environment. The default is one like that of training, built from its id and wrappers.
    :param statistics: for a saved agent, the statistics file to use, or False for none.
    :return: an environment for `EvalCallback` and `evaluate_policy`.
    :raises ValueError: if `venv` does not fit the layers, or is needed because the environment cannot be built.
    """
    layered = _vectorized(venv)
    if isinstance(source, BaseAlgorithm | VecEnv):
        training_env = source.get_env() if isinstance(source, BaseAlgorithm) else source
        if training_env is None:
            raise ValueError("The model has no environment whose layers could be mirrored. Pass its checkpoint's path.")
        if statistics is not None:
            raise ValueError("statistics= is for a saved agent. A model in memory has its own.")
        pipeline, environment = Pipeline.of(chain(training_env)), _environments.description_of(training_env)
    else:
        agent = read_agent(source, layered, statistics)
        agent.warn_of_notes(layered)
        pipeline, environment = agent.pipeline, agent.environment
    layered = layered or _vectorized(Monitor(_environments.build_env(environment, source)))
    return wrap(layered, pipeline.missing_from(layered), for_evaluation=True)


def load_vec_normalize(root_dir: PathLike, venv: VecEnv) -> VecNormalize:
    """Wrap `venv` in a frozen `VecNormalize` with the saved statistics. No code in the files is run.

    :param root_dir: a folder of any known layout, the model file in it, or the statistics file itself.
    :raises FileNotFoundError: if there are no statistics.
    """
    venv = _vectorized(venv)
    if is_normalized(venv):
        raise ValueError("venv is already normalized, and would be normalized twice. Pass it without its VecNormalize.")
    path = discovery.resolve(as_path(root_dir))
    if folder := discovery.checkpoint_folder(path):
        saved = max(read_checkpoint(folder).pipeline.normalizers, key=lambda each: each.affects_policy, default=None)
    else:
        notes: list[str] = []
        file = None if path.is_dir() else path
        named = file if file and (discovery.is_statistics(file) or discovery.holds_statistics(file)) else None
        saved = read_settings(path.parent if file else path, file, named, notes)[1]
        for note in notes:
            warn(note)
    if saved is None:
        raise FileNotFoundError(
            f"{path} has no statistics: no vec_normalize.pkl, vecnormalize.pkl, normalize.pkl or obs_rms.pkl."
        )
    return attach({**saved.state, "training": False}, venv, saved.source)
