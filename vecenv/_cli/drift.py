"""Tells which features no longer fit the statistics of training."""

from pathlib import Path
from typing import Any

import numpy as np

from vecenv._code.shadows import Shadow
from vecenv._data.batches import by_key
from vecenv._data.types import Observations
from vecenv.wrappers._statistics.files import observation_statistics

# A feature is reported if it is clipped in this share of the steps, or its mean is this many deviations away.
_CLIPPED, _FAR, _MOST_LINES = 0.01, 3.0, 10


class Drift:
    """Watches what `normalizer` is asked to normalize."""

    def __init__(self, normalizer: Any) -> None:
        self._statistics = observation_statistics(vars(normalizer)) if normalizer else {}
        self._count = 0
        #: For each feature, the sums of its distance from the training mean, and of its being clipped.
        self._sums = np.zeros((2, sum(part.mean.size for part in self._statistics.values())))
        #: For each feature, the least and the greatest distance.
        self._range = np.full(self._sums.shape, [[np.inf], [-np.inf]])
        if self._statistics:
            self._normalizer, self._normalize = normalizer, normalizer.normalize_obs
            Shadow(normalizer, "normalize_obs", self._watch)

    def _watch(self, batch: Observations) -> Observations:
        parts, epsilon = by_key(batch), self._normalizer.epsilon
        scores = np.hstack(
            [
                ((parts[key] - part.mean) / np.sqrt(part.var + epsilon)).reshape(-1, part.mean.size)
                for key, part in self._statistics.items()
            ]
        )
        self._count += len(scores)
        self._range[:] = np.minimum(self._range[0], scores.min(0)), np.maximum(self._range[1], scores.max(0))
        self._sums += [scores.sum(0), (np.abs(scores) > self._normalizer.clip_obs).sum(0)]
        return self._normalize(batch)

    def _name(self, position: int) -> str:
        for key, part in self._statistics.items():
            if position < part.mean.size:
                index = ", ".join(map(str, np.unravel_index(position, part.mean.shape or 1)))
                return f"observation{'' if key is None else [key]}[{index}]"
            position -= part.mean.size
        raise IndexError(position)

    def report(self, is_rebuilt: bool) -> list[str]:
        """One line for each feature that does not fit, the worst first.

        :param is_rebuilt: whether the environment is known to be that of training.
        """
        distance, clipped = self._sums / max(self._count, 1)
        bad = [i for i in np.argsort(-np.abs(distance)) if clipped[i] > _CLIPPED or abs(distance[i]) > _FAR]
        # The distances of a switch's two values multiply to -1, however rarely it was set in training.
        bad = [i for i in bad if not np.isclose(self._range[0, i] * self._range[1, i], -1, 0.1)]
        lines = [
            f"  {self._name(i)}: {distance[i]:+.1f} standard deviations from its training mean, "
            f"and clipped in {clipped[i]:.0%} of the steps"
            for i in bad[:_MOST_LINES]
        ]
        heading = f"{len(bad)} of {len(distance)} features do not fit the statistics. "
        heading += "The policy goes where training seldom did." if is_rebuilt else "Is this the same environment?"
        return [heading, *lines] if bad else []

    def plot(self, path: Path) -> None:
        from matplotlib.figure import Figure

        if not self._statistics:
            raise ValueError("There is nothing to plot: this agent has no statistics of observations.")
        distance, clipped = self._sums / max(self._count, 1)
        figure = Figure(figsize=(8, 4.5), layout="constrained")
        upper, lower = figure.subplots(2, sharex=True)
        edges = np.arange(len(distance) + 1) - 0.5
        upper.stairs(distance, edges, fill=True)
        upper.axhspan(-_FAR, _FAR, color="gray", alpha=0.15)
        upper.set(ylabel="standard deviations\nfrom the training mean")
        lower.stairs(100 * clipped, edges, fill=True)
        lower.set(ylabel="% of steps clipped", xlabel="feature", ylim=(0, 100))
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path)
