"""Distributions over continuous actions: normal, state-dependent and squashed."""

import math
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.distributions import StateDependentNoiseDistribution
from torch import Tensor

from vecenv._algorithms.fused.distributions.base import Distribution, OnPolicyDistribution
from vecenv._algorithms.fused.kernels.compiling import Matrix, OutMatrix, OutVector, Real, Vector, kernel
from vecenv._algorithms.fused.kernels.weights import Weights
from vecenv._algorithms.fused.operations.layers import product
from vecenv._algorithms.lean import distributions as lean
from vecenv._gate.internals import unchecked

f32 = np.float32
ZERO, HALF, ONE = f32(0), f32(0.5), f32(1)
_LOG_SQRT_TWO_PI = f32(math.log(2 * math.pi) / 2)
_BELOW_ONE = ONE - np.finfo(f32).eps


def _tanh(x: np.ndarray) -> np.ndarray:
    """torch's. Near ±1, the last bit of an action changes its log-probability by a percent."""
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
        self._tensor.normal_() if std == 1 else self._tensor.normal_(0, std)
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


class _Normal(Distribution):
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


class _LearntStd(_Normal, OnPolicyDistribution):
    """Its standard deviation comes from the parameter `log_std`."""

    def __init__(self, weights: Weights, log_std: Tensor) -> None:
        start = weights.claim(log_std)
        self._weights, self.place, self.noise = weights, slice(start, start + log_std.numel()), Noise()


class Gaussian(_LearntStd):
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


class StateDependent(_LearntStd):
    """gSDE (Raffin et al., 2021): the noise is the last hidden layer times a random matrix."""

    def __init__(self, weights: Weights, log_std: Tensor, stock: StateDependentNoiseDistribution) -> None:
        super().__init__(weights, log_std)
        self._stock, self._shape = stock, (len(log_std), stock.action_dim)
        self.learns_latent = stock.learn_features

    def _matrix_std(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the standard deviation of each element of the random matrix, and its slope in `log_std`."""
        log_std = self._weights.values[self.place].reshape(self._shape[0], -1)
        if self._stock.use_expln:
            below, above = np.exp(np.minimum(log_std, 0)), np.maximum(log_std, 0) + f32(self._stock.epsilon)
            std, slope = (
                np.where(log_std > 0, np.log1p(above) + 1, below),
                np.where(log_std > 0, 1 / (1 + above), below),
            )
        else:
            std = slope = np.exp(log_std)
        return std if std.shape == self._shape else std.repeat(self._shape[1], 1), slope

    def reset_noise(self, n_envs: int = 1) -> None:
        """Draw one random matrix, and then one for each environment."""
        std = torch.from_numpy(self._matrix_std()[0])
        self._stock.weights_dist = unchecked(
            torch.distributions.Normal, std.shape, loc=torch.zeros_like(std), scale=std
        )
        self._stock.exploration_mat = torch.randn_like(std).mul_(std)
        self._stock.exploration_matrices = torch.randn(n_envs, *self._shape).mul_(std)

    def _std(self, latent: np.ndarray) -> np.ndarray:
        self._latent, (self._spread, self._slope) = latent, self._matrix_std()
        return np.sqrt(product(latent * latent, self._spread * self._spread, False) + f32(self._stock.epsilon))

    def sample(self, latent: np.ndarray, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        matrices = self._stock.exploration_matrices.detach().numpy()
        if len(latent) == len(matrices) > 1:
            actions = outputs + (latent[:, None] @ matrices)[:, 0]
        else:
            actions = outputs + product(latent, self._matrix(), False)
        self._actions = actions = _tanh(actions) if self._stock.bijector else actions
        return actions, self.evaluate(latent, outputs, actions)[0]

    def _matrix(self) -> np.ndarray:
        return np.ascontiguousarray(self._stock.exploration_mat.detach().numpy())

    def mode(self, latent: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        self.latest = outputs, self._std(latent)
        return _tanh(outputs) if self._stock.bijector else outputs

    def evaluate(self, latent: np.ndarray, outputs: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if not self._stock.bijector:
            return self._evaluate(outputs, self._std(latent), actions)
        inside = actions.clip(-_BELOW_ONE, _BELOW_ONE)
        log_probs = self._evaluate(outputs, self._std(latent), np.arctanh(inside))[0]
        log_probs -= np.log(1 - inside * inside + f32(self._stock.bijector.epsilon)).sum(1)
        return log_probs, -log_probs  # the entropy has no closed form, and SB3 estimates it so

    def backward(self, d_log_probs: np.ndarray, d_entropy: float) -> np.ndarray:
        if self._stock.bijector:
            d_log_probs, d_entropy = d_log_probs - f32(d_entropy), 0
        d_mean, d_log_std = self._backward(d_log_probs, d_entropy)
        self._to_parameters(d_log_std, ZERO)
        return d_mean

    def backward_through_sample(self, d_actions: np.ndarray, d_log_probs: np.ndarray) -> np.ndarray:
        """For SAC, whose squashed actions are a function of the weights too. All rows used the single matrix."""
        assert self._stock.bijector
        d_mean, d_log_std = self._backward(d_log_probs, 0)
        actions, matrix, room = self._actions, self._matrix(), 1 - self._actions * self._actions
        of_squashing = 2 * actions * room / (room + f32(self._stock.bijector.epsilon))
        d_point = d_actions * room + (d_log_probs[:, None] * of_squashing - d_mean) * (abs(actions) <= _BELOW_ONE)
        self._to_parameters(d_log_std, product(self._latent, d_point, True) * matrix / self._spread)
        if self.learns_latent:
            self.d_latent += product(d_point, matrix.T.copy(), False)
        return d_mean + d_point

    def _to_parameters(self, d_log_std: np.ndarray, d_spread: np.ndarray | f32) -> None:
        latent, spread, twice_d_variance = self._latent, self._spread, d_log_std / self.latest[1] ** 2
        d_spread = d_spread + spread * product(latent * latent, twice_d_variance, True)
        d_spread = d_spread if self._slope.shape == self._shape else d_spread.sum(1, keepdims=True)
        self._weights.gradients[self.place] = (d_spread * self._slope).ravel()
        if self.learns_latent:
            self.d_latent = latent * product(twice_d_variance, (spread * spread).T.copy(), False)

    def as_torch(self) -> object:
        vars(self._stock)["_latent_sde"] = torch.from_numpy(self._latent.copy())
        return super().as_torch()


class Squashed(_Normal):
    """SAC's distribution: the tanh of a normal draw. Its `latent` is the logarithm of the standard deviation."""

    def __init__(self, stock: Any) -> None:
        self._stock, self.noise = stock, Noise()

    def sample(self, latent: np.ndarray, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        std = np.exp(latent)
        self._offset = self.noise.normal(outputs.shape) * std
        log_probs = self._evaluate(outputs, std, outputs + self._offset)[0]
        self._actions = actions = _tanh(self._points)
        return actions, log_probs - np.log(1 - actions * actions + f32(self._stock.epsilon)).sum(1)

    def mode(self, latent: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        self.latest, self._points = (outputs, np.exp(latent)), outputs
        return _tanh(outputs)

    def backward_through_sample(self, d_actions: np.ndarray, d_log_probs: np.ndarray) -> np.ndarray:
        """Return the gradient of the mean, and leave that of the logarithm in `d_latent`."""
        room, d_log_probs = 1 - self._actions * self._actions, d_log_probs[:, None]
        d_point = (d_actions + d_log_probs * 2 * self._actions / (room + f32(self._stock.epsilon))) * room
        self.d_latent = d_point * self._offset - d_log_probs
        return d_point

    def as_torch(self) -> object:
        self._stock.gaussian_actions = torch.from_numpy(self._points.copy())
        return super().as_torch()
