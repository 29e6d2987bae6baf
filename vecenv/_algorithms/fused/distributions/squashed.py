"""The distribution of SAC and TQC: the tanh of a normal draw."""

import math
from types import ModuleType

import numpy as np
import torch
from stable_baselines3.common.distributions import SquashedDiagGaussianDistribution

from vecenv._algorithms.fused.distributions.normal import Noise, Normal, torchs_tanh
from vecenv._algorithms.fused.kernels.compiling import Matrix, OutMatrix, OutVector, Real, Vector, kernel, plain_helper
from vecenv._algorithms.lean.distributions import nan_error

f32 = np.float32
ZERO, HALF, ONE = f32(0), f32(0.5), f32(1)
_LOG_SQRT_TWO_PI = f32(math.log(2 * math.pi) / 2)


@plain_helper
def _room(action: f32) -> f32:
    """Near ±1 the rounding of the square counts, so it is done as torch does it."""
    return ONE - action * action


@kernel(Matrix, Matrix, Real, Real, OutMatrix, OutMatrix, OutMatrix)
def _draw(
    outputs: np.ndarray,
    noise: np.ndarray,
    lowest: float,
    highest: float,
    mean: np.ndarray,
    std: np.ndarray,
    points: np.ndarray,
) -> int:
    """`outputs` has the means, and then the logarithms. Return the first row that has a NaN, or -1."""
    n_rows, size = mean.shape
    for row in range(n_rows):
        for k in range(size):
            mean[row, k], log_std = outputs[row, k], outputs[row, size + k]
            if math.isnan(mean[row, k]) or math.isnan(log_std):
                return row
            std[row, k] = math.exp(min(max(log_std, lowest), highest))
            points[row, k] = mean[row, k] + noise[row, k] * std[row, k]
    return -1


@kernel(Matrix, Matrix, Matrix, Matrix, Real, OutVector)
def _log_probs(
    mean: np.ndarray, std: np.ndarray, points: np.ndarray, actions: np.ndarray, epsilon: float, log_probs: np.ndarray
) -> None:
    """Squashing divides the density by the derivative of tanh."""
    for row in range(len(mean)):
        total = ZERO
        for k in range(mean.shape[1]):
            z = (points[row, k] - mean[row, k]) / std[row, k]
            total -= HALF * z * z + _LOG_SQRT_TWO_PI + math.log(std[row, k] * (_room(actions[row, k]) + epsilon))
        log_probs[row] = total


@kernel(Matrix, Matrix, Matrix, Matrix, Real, Real, Real, Matrix, Vector, OutMatrix)
def _backward(
    outputs: np.ndarray,
    std: np.ndarray,
    noise: np.ndarray,
    actions: np.ndarray,
    lowest: float,
    highest: float,
    epsilon: float,
    d_actions: np.ndarray,
    d_log_probs: np.ndarray,
    d_outputs: np.ndarray,
) -> None:
    n_rows, size = std.shape
    for row in range(n_rows):
        for k in range(size):
            action, room = actions[row, k], _room(actions[row, k])
            d_point = (d_actions[row, k] + d_log_probs[row] * (action + action) / (room + epsilon)) * room
            d_log_std = d_point * noise[row, k] * std[row, k] - d_log_probs[row]
            d_outputs[row, k] = d_point
            d_outputs[row, size + k] = d_log_std if lowest <= outputs[row, size + k] <= highest else ZERO


class Squashed(Normal):
    """:param library: the module that has `LOG_STD_MIN` and `LOG_STD_MAX`."""

    def __init__(self, stock: SquashedDiagGaussianDistribution, library: ModuleType) -> None:
        self._stock, self._library, self.noise = stock, library, Noise()

    def squash(self, outputs: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """Return the actions for these standard normal draws."""
        self._outputs, self._noise = outputs, noise
        self._bounds = float(self._library.LOG_STD_MIN), float(self._library.LOG_STD_MAX)
        mean, std, self._points = np.empty((3, *noise.shape), f32)
        if (row := _draw(outputs, noise, *self._bounds, mean, std, self._points)) >= 0:
            raise nan_error(row, len(outputs))
        self._mean, self._std = self.latest = mean, std
        self._actions = torchs_tanh(self._points)
        return self._actions

    def sample_with(self, outputs: np.ndarray, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        actions, log_probs = self.squash(outputs, noise), np.empty(len(outputs), f32)
        _log_probs(self._mean, self._std, self._points, actions, self._stock.epsilon, log_probs)
        return actions, log_probs

    def sample(self, latent: np.ndarray, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.sample_with(outputs, self.noise.normal((len(outputs), outputs.shape[1] // 2)))

    def mode(self, latent: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        return self.squash(outputs, np.zeros((len(outputs), outputs.shape[1] // 2), f32))

    def backward_through_sample(self, d_actions: np.ndarray, d_log_probs: np.ndarray) -> np.ndarray:
        """Return the gradient of the outputs."""
        d_outputs, d_actions = np.empty_like(self._outputs), np.ascontiguousarray(d_actions)
        (lowest, highest), std, epsilon = self._bounds, self._std, self._stock.epsilon
        _backward(
            self._outputs, std, self._noise, self._actions, lowest, highest, epsilon, d_actions, d_log_probs, d_outputs
        )
        return d_outputs

    def as_torch(self) -> object:
        self._stock.gaussian_actions = torch.from_numpy(self._points.copy())
        return super().as_torch()
