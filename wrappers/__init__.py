"""Layers that transform what a vector environment returns, and hooks that watch its episodes."""

from typing import TYPE_CHECKING

from vecenv._lazy import lazy_exports as _lazy_exports

__all__ = [
    "CountFrames",
    "Episode",
    "EpisodeHook",
    "Layer",
    "LogEnvHealth",
    "LogEpisodeMetrics",
    "RecordEpisodes",
    "StepBatch",
    "StopAtFrameBudget",
    "VecEpisodeHooks",
    "VecFrameStack",
    "VecNormalize",
    "normalize_reward_fn",
]

if TYPE_CHECKING:
    from vecenv._types import StepBatch
    from vecenv.wrappers._callbacks import LogEnvHealth, LogEpisodeMetrics, StopAtFrameBudget
    from vecenv.wrappers._count_frames import CountFrames
    from vecenv.wrappers._episode import Episode, EpisodeHook
    from vecenv.wrappers._layer import Layer
    from vecenv.wrappers._vec_episode_hooks import VecEpisodeHooks
    from vecenv.wrappers._vec_frame_stack import VecFrameStack
    from vecenv.wrappers._vec_normalize import VecNormalize, normalize_reward_fn
    from vecenv.wrappers._video import RecordEpisodes
else:
    __getattr__ = _lazy_exports(
        __name__,
        {
            "CountFrames": "._count_frames",
            "Episode": "._episode",
            "EpisodeHook": "._episode",
            "Layer": "._layer",
            "StepBatch": "vecenv._types",
            "LogEnvHealth": "._callbacks",
            "LogEpisodeMetrics": "._callbacks",
            "RecordEpisodes": "._video",
            "StopAtFrameBudget": "._callbacks",
            "VecEpisodeHooks": "._vec_episode_hooks",
            "VecFrameStack": "._vec_frame_stack",
            "VecNormalize": "._vec_normalize",
            "normalize_reward_fn": "._vec_normalize",
        },
    )
