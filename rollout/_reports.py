"""What a collector tells of its work."""

import dataclasses
import math
from types import SimpleNamespace

import numpy as np
from stable_baselines3.common.logger import Logger

from vecenv.wrappers._transforms.moments import merged


@dataclasses.dataclass
class Summary:
    """Totals of a collector's work, or of one evaluation. Returns are of raw rewards."""

    #: Steps that environments took.
    steps: int = 0
    #: Steps that were handed out in fragments.
    samples: int = 0
    episodes: int = 0
    return_mean: float = math.nan
    return_std: float = math.nan
    #: Fragments dropped for their age, and for a restart in them.
    dropped_stale: int = 0
    dropped_abnormal: int = 0
    seconds: float = 0.0

    def __str__(self) -> str:
        counts = (("step", self.steps), ("sample", self.samples), ("episode", self.episodes))
        each = ", ".join(
            f"{n:,} {name}s" + (f" ({self.seconds / n * 1e3:.3g} ms each)" if n else "") for name, n in counts
        )
        return (
            f"{each} in {self.seconds:.1f} s; return {self.return_mean:.2f} +/- {self.return_std:.2f}; "
            f"dropped {self.dropped_stale} stale and {self.dropped_abnormal} abnormal fragments"
        )


def add_returns(summary: Summary, returns: list[float]) -> None:
    """Count episodes that ended with these returns."""
    if returns:
        mean, var = (summary.return_mean, summary.return_std**2) if summary.episodes else (0.0, 0.0)
        so_far = SimpleNamespace(mean=mean, var=var, count=summary.episodes)
        summary.return_mean, var, count = merged(so_far, float(np.mean(returns)), float(np.var(returns)), len(returns))
        summary.return_std, summary.episodes = math.sqrt(var), int(count)


@dataclasses.dataclass
class PipelineMonitor:
    """Where a collector's time has gone so far, in seconds."""

    #: From sending an action to reading its result, summed over the environments.
    env_seconds: float = 0.0
    #: The collector waiting for any environment to be ready.
    wait_seconds: float = 0.0
    inference_seconds: float = 0.0
    inference_calls: int = 0
    #: Fragments that are complete and not yet handed out.
    queue_length: int = 0

    def write(self, logger: Logger) -> None:
        """Record every figure in an SB3 logger, as `pipeline/<name>`."""
        for name, value in vars(self).items():
            logger.record(f"pipeline/{name}", value)
