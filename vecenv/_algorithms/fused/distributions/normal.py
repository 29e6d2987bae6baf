"""Normal distributions over continuous actions."""

import math

import numpy as np
import torch
from torch import Tensor

from vecenv._algorithms.fused.distributions.base import Distribution, OnPolicyDistribution
from vecenv._algorithms.fused.kernels.compiling import Matrix, OutMatrix, OutVector, Real, Vector, kernel
from vecenv._algorithms.fused.kernels.weights import Weights
from vecenv._algorithms.lean import distributions as lean
from vecenv._algorithms.lean.threads import OneThread
from vecenv._gate.internals import unchecked

f32 = np.float32
ZERO, HALF, ONE = f32(0), f32(0.5), f32(1)
_LOG_SQRT_TWO_PI = f32(math.log(2 * math.pi) / 2)


def torchs_tanh(x: np.ndarray) -> np.ndarray:
    """torch's. Near ±1, the last bit of an action changes its log-probability by a percent."""
    with OneThread(x.size // 64):  # or it wakes torch's pool
        return torch.from_numpy(x).tanh().numpy()


class Noise:
    """A tensor for torch to fill, with an array that shares its memory."""

    def __init__(self) -> None:
        self._array = np.empty(0, f32)

    def normal(self, shape: tuple[int, ...], std: float = 1.0) -> np.ndarray:
        """Return draws, which the next call overwrites."""
        if self._array.shape != shape:
            self._array = np.empty(shape, f32)
            self._tensor = torch.from_numpy(self._array)
        if std == 1:
            self._tensor.normal_()
        else:
            self._tensor.normal_(0, std)
        return self._array


@kernel(Matrix, Matrix, Matrix, OutVector, OutVector)
def _evaluate_normal(
    mean: np.ndarray, std: np.ndarray, points: np.ndarray, log_probs: np.ndarray, entropies: np.ndarray
) -> bool:
    """`std` has one row, or one for each. Return whether it is positive throughout."""
    log_scale, positive = ZERO, True
    for row in range(len(mean)):
        own = min(row, len(std) - 1)
        if own == row:
            log_scale = ZERO
            for k in range(mean.shape[1]):
                log_scale += f32(math.log(std[own, k])) + _LOG_SQRT_TWO_PI
                positive = positive and std[own, k] > 0
        squares = ZERO
        for k in range(mean.shape[1]):
            squares += ((points[row, k] - mean[row, k]) / std[own, k]) ** 2
        log_probs[row], entropies[row] = -HALF * squares - log_scale, log_scale + HALF * f32(mean.shape[1])
    return positive


@kernel(Matrix, Matrix, Matrix, OutMatrix, OutVector)
def draw(mean: np.ndarray, std: np.ndarray, noise: np.ndarray, points: np.ndarray, log_probs: np.ndarray) -> bool:
    for row in range(len(mean)):
        for k in range(mean.shape[1]):
            points[row, k] = mean[row, k] + noise[row, k] * std[0, k]
    return _evaluate_normal(mean, std, points, log_probs, np.empty(len(mean), f32))


@kernel(Matrix, Matrix, Matrix, Vector, Real, OutMatrix, OutMatrix)
def _normal_backward(
    mean: np.ndarray,
    std: np.ndarray,
    points: np.ndarray,
    d_log_probs: np.ndarray,
    d_entropy: float,
    d_mean: np.ndarray,
    d_log_std: np.ndarray,
) -> None:
    """Adds to `d_log_std`, which has the shape of `std`."""
    for row in range(len(mean)):
        own = min(row, len(std) - 1)
        for k in range(mean.shape[1]):
            z = (points[row, k] - mean[row, k]) / std[own, k]
            d_mean[row, k] = d_log_probs[row] * z / std[own, k]
            d_log_std[own, k] += d_log_probs[row] * (z * z - ONE) + d_entropy


class Normal(Distribution):
    """Independent normal distributions. `latest` is their mean and their standard deviation."""

    def _evaluate(self, mean: np.ndarray, std: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        self.latest, self._points = (mean, std), points
        log_probs, entropies = np.empty(len(mean), f32), np.empty(len(mean), f32)
        if not _evaluate_normal(mean, std, points, log_probs, entropies):
            lean.checked_std(torch.from_numpy(std))
        return log_probs, entropies

    def _backward(self, d_log_probs: np.ndarray, d_entropy: float) -> tuple[np.ndarray, np.ndarray]:
        mean, std = self.latest
        d_mean, d_log_std = np.empty(mean.shape, f32), np.zeros(std.shape, f32)
        _normal_backward(mean, std, self._points, d_log_probs, d_entropy, d_mean, d_log_std)
        return d_mean, d_log_std

    def as_torch(self) -> object:
        mean, std = (torch.from_numpy(each.copy()) for each in self.latest)
        return unchecked(torch.distributions.Normal, mean.shape, loc=mean, scale=std.expand_as(mean))


class LearntStd(Normal, OnPolicyDistribution):
    """Its standard deviation comes from the parameter `log_std`."""

    def __init__(self, weights: Weights, log_std: Tensor) -> None:
        start = weights.claim(log_std)
        self._weights, self.place, self.noise = weights, slice(start, start + log_std.numel()), Noise()


class Gaussian(LearntStd):
    """The on-policy algorithms' distribution for a Box."""

    def _std(self) -> np.ndarray:
        return np.exp(self._weights.values[None, self.place])

    def sample(self, latent: np.ndarray, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        actions, log_probs = np.empty_like(outputs), np.empty(len(outputs), f32)
        self.latest = outputs, (std := self._std())
        if not draw(outputs, std, self.noise.normal(outputs.shape), actions, log_probs):
            lean.checked_std(torch.from_numpy(std))
        return actions, log_probs

    def mode(self, latent: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        self.latest = outputs, self._std()
        return outputs

    def evaluate(self, latent: np.ndarray, outputs: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._evaluate(outputs, self._std(), actions)

    def backward(self, d_log_probs: np.ndarray, d_entropy: float) -> np.ndarray:
        d_mean, self._weights.gradients[self.place] = self._backward(d_log_probs, d_entropy)
        return d_mean
