"""Which callbacks and layers are known to leave a rollout alone. With any other, each step is done as SB3 does it."""

from stable_baselines3.common import callbacks as sb3
from stable_baselines3.common import vec_env
from stable_baselines3.common.vec_env import VecEnv

from vecenv.serialize import SaveBestCheckpoint, SaveCheckpoints
from vecenv.serialize._lean.cache import contrib_class
from vecenv.serialize._resuming.run import Keeper
from vecenv.wrappers import LogEnvHealth, LogEpisodeMetrics, StopAtFrameBudget, VecFrameStack, VecNormalize
from vecenv.wrappers._layer import chain

_CALLBACKS = (
    sb3.CheckpointCallback,
    sb3.ProgressBarCallback,
    sb3.StopTrainingOnMaxEpisodes,
    sb3.StopTrainingOnNoModelImprovement,
    sb3.StopTrainingOnRewardThreshold,
    Keeper,
    LogEnvHealth,
    LogEpisodeMetrics,
    SaveBestCheckpoint,
    SaveCheckpoints,
    StopAtFrameBudget,
)
_LAYERS = (
    vec_env.VecCheckNan,
    vec_env.VecExtractDictObs,
    vec_env.VecFrameStack,
    vec_env.VecMonitor,
    vec_env.VecNormalize,
    vec_env.VecTransposeImage,
    VecFrameStack,
    VecNormalize,
)


def only_watches(callback: sb3.BaseCallback | None, venv: VecEnv) -> bool:
    """Whether `callback` reads no value or log-probability, and changes neither the policy nor `venv`."""
    kind = type(callback)
    if isinstance(callback, sb3.CallbackList) and kind is sb3.CallbackList:
        return all(only_watches(member, venv) for member in callback.callbacks)
    if isinstance(callback, sb3.ConvertCallback) and kind is sb3.ConvertCallback:
        return callback.callback is None
    evaluators = sb3.EvalCallback, contrib_class("common.maskable.callbacks", "MaskableEvalCallback")
    if isinstance(callback, sb3.EvalCallback) and kind in evaluators:
        children = callback.callback, callback.callback_on_new_best
        return callback.eval_env.unwrapped is not venv.unwrapped and all(only_watches(c, venv) for c in children)
    return callback is None or kind in _CALLBACKS


def only_transforms(venv: VecEnv) -> bool:
    """Whether the layers of `venv` do nothing to the environments but step them."""
    return all(type(layer) in _LAYERS for layer in chain(venv)[1:])
