"""Distributions over one choice, or several independent ones."""

import math

import numpy as np
import torch
from numba import types

from vecenv._algorithms.fused.distributions.base import OfLogits
from vecenv._algorithms.fused.kernels.compiling import Matrix, OutMatrix, OutVector, Sizes, Vector, helper, kernel
from vecenv._algorithms.lean import distributions as lean

f32 = np.float32
ZERO = f32(0)
_LOWEST = f32(-1e37)  # stands for a logit of minus infinity, which has no finite product with 0


@helper
def _softmax(logits: np.ndarray, start: int, stop: int, probabilities: np.ndarray) -> f32:
    """Fill that range of `probabilities`, and return what normalizes its logits."""
    largest, total = logits[start], ZERO
    for k in range(start + 1, stop):
        largest = logits[k] if logits[k] > largest else largest
    for k in range(start, stop):
        probabilities[k] = math.exp(logits[k] - largest)
        total += probabilities[k]
    for k in range(start, stop):
        probabilities[k] /= total
    return largest + f32(math.log(total))


@kernel(OutMatrix, Sizes, Vector, types.int64[:, ::1], OutVector)
def choose(
    logits: np.ndarray, sizes: np.ndarray, noise: np.ndarray, actions: np.ndarray, log_probs: np.ndarray
) -> None:
    """As `torch.multinomial` does: take the largest probability over an exponential draw.

    `noise` lies part by part. The logits are normalized in place.
    """
    n_rows, probabilities = len(logits), np.empty(logits.shape[1], f32)
    for row in range(n_rows):
        start, log_probs[row] = 0, ZERO
        for part, size in enumerate(sizes):
            shift = _softmax(logits[row], start, start + size, probabilities)
            best, score = 0, f32(-1)
            for k in range(size):
                ratio = probabilities[start + k] / noise[n_rows * start + row * size + k]
                if ratio > score:
                    best, score = k, ratio
                logits[row, start + k] -= shift
            actions[row, part] = best
            log_probs[row] += logits[row, start + best]
            start += size


@kernel(Matrix, Sizes, Matrix, OutVector, OutVector, OutMatrix, OutMatrix)
def _evaluate_choices(
    logits: np.ndarray,
    sizes: np.ndarray,
    actions: np.ndarray,
    log_probs: np.ndarray,
    entropies: np.ndarray,
    log_prob_slopes: np.ndarray,
    entropy_slopes: np.ndarray,
) -> None:
    p = np.empty(logits.shape[1], f32)
    for row in range(len(logits)):
        start, log_probs[row], entropies[row] = 0, ZERO, ZERO
        for part, size in enumerate(sizes):
            shift, entropy = _softmax(logits[row], start, start + size, p), ZERO
            for k in range(start, start + size):
                entropy -= p[k] * max(logits[row, k] - shift, _LOWEST)
            for k in range(start, start + size):
                log_p, chosen = max(logits[row, k] - shift, _LOWEST), k - start == actions[row, part]
                log_probs[row] += log_p if chosen else ZERO
                log_prob_slopes[row, k], entropy_slopes[row, k] = f32(chosen) - p[k], -p[k] * (log_p + entropy)
            entropies[row] += entropy
            start += size


class Categorical(OfLogits):
    """One choice among each of `sizes` options.

    :param several: whether SB3 holds a list of distributions, as for MultiDiscrete.
    """

    _is_normalized = False

    def __init__(self, sizes: list[int], several: bool) -> None:
        self.sizes, self._several, self._n_rows = np.array(sizes, np.int64), several, -1

    def draw_noise(self, n_rows: int) -> np.ndarray:
        if n_rows != self._n_rows:
            self._n_rows, self._noise = n_rows, np.empty(n_rows * self.sizes.sum(), f32)
            self._draws = torch.from_numpy(self._noise).split((n_rows * self.sizes).tolist())
        for part in self._draws:
            part.exponential_()
        return self._noise

    def sample(self, latent: np.ndarray, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._chosen(outputs, self.draw_noise(len(outputs)))

    def mode(self, latent: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        return self._chosen(outputs, np.ones(outputs.size, f32))[0]

    def _chosen(self, logits: np.ndarray, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        self.latest, self._is_normalized, n_rows = logits, True, len(logits)  # by `choose`
        actions, log_probs = np.empty((n_rows, len(self.sizes)), np.int64), np.empty(n_rows, f32)
        choose(logits, self.sizes, noise, actions, log_probs)
        return actions, log_probs

    def evaluate(self, latent: np.ndarray, outputs: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        self.latest, self._slopes = outputs, (np.empty(outputs.shape, f32), np.empty(outputs.shape, f32))
        log_probs, entropies, self._is_normalized = np.empty(len(outputs), f32), np.empty(len(outputs), f32), False
        _evaluate_choices(outputs, self.sizes, actions, log_probs, entropies, *self._slopes)
        return log_probs, entropies

    def as_torch(self) -> object:
        logits = torch.from_numpy(self.latest)
        if not self._is_normalized:
            logits = torch.cat([part.log_softmax(1) for part in logits.split(self.sizes.tolist(), 1)], 1)
        return self.on_normalized(logits)

    def on_normalized(self, logits: torch.Tensor) -> object:
        """Return what SB3 holds for these logits, on their own memory."""
        if self._several:
            return [*map(lean.categorical, logits.split(self.sizes.tolist(), 1))]
        return lean.categorical(logits)
