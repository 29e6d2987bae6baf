"""SB3 callbacks for what hooks and `CountFrames` put in the infos."""

from stable_baselines3.common.callbacks import BaseCallback


class LogEpisodeMetrics(BaseCallback):
    """Writes the mean of each `episode.metrics` entry to SB3's logger, as `episode/<name>`."""

    def _on_step(self) -> bool:
        for info in self.locals["infos"]:
            for name, value in info.get("episode_metrics", {}).items():
                self.logger.record_mean(f"episode/{name}", value)
        return True


class StopAtFrameBudget(BaseCallback):
    """Stops training once `max_frames` have been run, and logs the count as `time/total_frames`."""

    def __init__(self, max_frames: int) -> None:
        super().__init__()
        self.max_frames = max_frames
        #: The frames so far. Set it to go on from an earlier run.
        self.frames = 0

    def _on_step(self) -> bool:
        for info in self.locals["infos"]:
            if "frames" not in info and not info.get("abnormal"):
                raise ValueError(
                    "StopAtFrameBudget found no info['frames']. Wrap each environment in CountFrames, as in "
                    "make_vec_env(..., train_wrappers=[CountFrames])."
                )
            self.frames += info.get("frames", 0)
        self.logger.record("time/total_frames", self.frames)
        return self.frames < self.max_frames
