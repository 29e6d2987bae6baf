"""SB3's own classes, for vecenv's code: after `install`, SB3's modules hand out vecenv's under these names."""

from vecenv._installing import stock_names

with stock_names():
    from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3
    from stable_baselines3.common.vec_env import (
        DummyVecEnv,
        StackedObservations,
        SubprocVecEnv,
        VecCheckNan,
        VecEnv,
        VecEnvWrapper,
        VecExtractDictObs,
        VecFrameStack,
        VecMonitor,
        VecNormalize,
        VecTransposeImage,
        VecVideoRecorder,
        is_vecenv_wrapped,
        unwrap_vec_normalize,
    )

__all__ = [
    "A2C", "DDPG", "DQN", "PPO", "SAC", "TD3", "DummyVecEnv", "StackedObservations", "SubprocVecEnv", "VecCheckNan",
    "VecEnv", "VecEnvWrapper", "VecExtractDictObs", "VecFrameStack", "VecMonitor", "VecNormalize", "VecTransposeImage",
    "VecVideoRecorder", "is_vecenv_wrapped", "unwrap_vec_normalize",
]  # fmt: skip
