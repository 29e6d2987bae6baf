"""Loading: to play, to train on, to evaluate, or the statistics alone."""

import io
from pathlib import Path
from typing import Any

import gymnasium as gym
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.noise import VectorizedActionNoise
from stable_baselines3.common.vec_env import VecEnv

from vecenv._dummy_vec_env import DummyVecEnv
from vecenv._errors import warn
from vecenv._types import PathLike
from vecenv.serialize import _algorithms, _replay_buffers
from vecenv.serialize._checkpoint import read_checkpoint
from vecenv.serialize._layer_kinds import wrap
from vecenv.serialize._legacy import discovery
from vecenv.serialize._legacy.foreign import read_settings
from vecenv.serialize._normalize_policy import NormalizePolicy, policy_of
from vecenv.serialize._pipeline import Pipeline
from vecenv.serialize._reading import read_agent
from vecenv.wrappers._layer import chain
from vecenv.wrappers._vec_normalize import VecNormalize, attach, is_normalized


def _vectorized(venv: Any) -> Any:
    if venv is not None and not isinstance(venv, VecEnv | gym.Env):
        raise TypeError(f"venv must be a VecEnv or a Gymnasium environment, not {venv!r}.")
    return DummyVecEnv([lambda: venv]) if isinstance(venv, gym.Env) else venv


def load_policy(
    policy_type: str | type,
    policy_path: PathLike,
    venv: VecEnv | gym.Env | None = None,
    *,
    statistics: PathLike | None = None,
    device: str = "cpu",
) -> NormalizePolicy:
    """Load a saved agent to play. The result also works as a context manager.

    An SB3 archive holds pickled code, so load only one that you trust.

    :param policy_type: "auto", or the algorithm that you expect: "ppo", "sac", ...
    :param policy_path: a folder, or the model file in it.
    :param venv: the environment to play. The policy applies only the layers that this lacks.
    :param statistics: for another library's files, the statistics file if it is not beside the model.
    :return: a policy whose `predict` takes the observations of `venv`, or of the bare environment.
    :raises ValueError: if a file is damaged, or `venv` does not fit the layers used in training.
    """
    venv = _vectorized(venv)
    agent = read_agent(policy_path, venv, statistics)
    _algorithms.check_type(policy_type, agent.algorithm, policy_path)
    return policy_of(agent, venv, device)


def load_model(
    path: PathLike,
    venv: VecEnv | gym.Env,
    *,
    replay_buffer: bool = False,
    algorithm: type[BaseAlgorithm] | None = None,
    **kwargs: Any,
) -> Any:
    """Load a model to train on, with its layers rebuilt around `venv`, which may be of any size.

    Go on with `model.learn(n, reset_num_timesteps=False)`.

    :param replay_buffer: also load the buffer that was saved with `replay_buffer=True`.
    :param algorithm: the class to load as, if not the stock one: `AsyncPPO`, or your own subclass.
    :param kwargs: for SB3's `load`, such as `device` or `custom_objects`.
    :return: the model. Its `get_env()` is `venv` with the layers around it.
    """
    venv = _vectorized(venv)
    agent = read_agent(path, venv, with_buffer=replay_buffer)
    if not agent.trainable:
        raise ValueError(f"{path} is from {agent.layout}, which can be played but not trained on. Use load_policy.")
    if replay_buffer and agent.replay_buffer is None:
        raise FileNotFoundError(f"{path} has no replay buffer. Save with replay_buffer=True, or resume without it.")
    kind = algorithm or _algorithms.class_of(agent.algorithm, path)
    _algorithms.check_type(kind, agent.algorithm, path)
    layered = wrap(venv, agent.pipeline.missing_from(venv))
    agent.warn_of_notes()
    content = (
        agent.archive.content
        if "custom_objects" in kwargs and agent.layout.startswith("vecenv")
        else agent.archive.modernized()
    )
    model = kind.load(io.BytesIO(content), env=layered, **kwargs)
    if isinstance(model.action_noise, VectorizedActionNoise) and model.action_noise.n_envs != model.n_envs:
        model.action_noise = model.action_noise.base_noise  # learn() vectorizes it again
    if replay_buffer:
        _replay_buffers.restore(model, agent.replay_buffer)
    return model


def make_eval_env(source: BaseAlgorithm | VecEnv | PathLike, venv: VecEnv | gym.Env) -> VecEnv:
    """Wrap `venv` in the training layers, with frozen copies of the statistics, and raw rewards.

    :param source: a model, its training environment, or a saved agent.
    :return: an environment for `EvalCallback` and `evaluate_policy`.
    """
    venv = _vectorized(venv)
    if isinstance(source, BaseAlgorithm | VecEnv):
        training_env = source.get_env() if isinstance(source, BaseAlgorithm) else source
        if training_env is None:
            raise ValueError("The model has no environment whose layers could be mirrored. Pass its checkpoint's path.")
        pipeline = Pipeline.of(chain(training_env))
    else:
        pipeline = read_agent(source, venv).pipeline
    return wrap(venv, pipeline.missing_from(venv), for_evaluation=True)


def load_vec_normalize(root_dir: PathLike, venv: VecEnv) -> VecNormalize:
    """Wrap `venv` in a frozen `VecNormalize` with the saved statistics. No code in the files is run.

    :param root_dir: a folder of any known layout, the model file in it, or the statistics file itself.
    :raises FileNotFoundError: if there are no statistics.
    """
    venv = _vectorized(venv)
    if is_normalized(venv):
        raise ValueError("venv is already normalized, and would be normalized twice. Pass it without its VecNormalize.")
    path = discovery.resolve(Path(root_dir))
    if folder := discovery.checkpoint_folder(path):
        saved = max(read_checkpoint(folder).pipeline.normalizers, key=lambda each: each.affects_policy, default=None)
    else:
        notes: list[str] = []
        file = None if path.is_dir() else path
        named = file if file and discovery.is_statistics(file) else None
        saved = read_settings(path.parent if file else path, file, named, notes)[1]
        for note in notes:
            warn(note)
    if saved is None:
        raise FileNotFoundError(
            f"{path} has no statistics: no vec_normalize.pkl, vecnormalize.pkl, normalize.pkl or obs_rms.pkl."
        )
    return attach({**saved.state, "training": False}, venv, saved.source)
