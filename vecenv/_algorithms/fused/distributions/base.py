"""What a distribution over actions offers. Each draws from torch's generator exactly as SB3's does."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from vecenv._algorithms.fused.kernels.compiling import Matrix, OutMatrix, Real, Vector, kernel


class Distribution(ABC):
    """Its methods take the policy's last hidden layer and its outputs, with one row for each observation."""

    #: Whether `backward` leaves a gradient in `d_latent`.
    learns_latent = False
    d_latent: np.ndarray
    #: What the latest call was given, or found. It is enough to build torch's distribution.
    latest: Any = None

    @abstractmethod
    def sample(self, latent: np.ndarray, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return actions and their log-probabilities."""

    @abstractmethod
    def mode(self, latent: np.ndarray, outputs: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def as_torch(self) -> object:
        """Return the latest distribution as SB3 holds it."""


class OnPolicyDistribution(Distribution):
    """One that learns from the log-probabilities of given actions."""

    @abstractmethod
    def evaluate(self, latent: np.ndarray, outputs: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the log-probabilities of `actions`, and the entropies."""

    @abstractmethod
    def backward(self, d_log_probs: np.ndarray, d_entropy: float) -> np.ndarray:
        """Return the gradient of the outputs that were last evaluated, and write that of any own parameter."""


@kernel(Vector, Real, OutMatrix, Matrix)
def _chain(d_log_probs: np.ndarray, d_entropy: float, log_prob_slopes: np.ndarray, entropy_slopes: np.ndarray) -> None:
    """The chain rule, into `log_prob_slopes`."""
    for row in range(len(d_log_probs)):
        for k in range(log_prob_slopes.shape[1]):
            log_prob_slopes[row, k] = d_log_probs[row] * log_prob_slopes[row, k] + d_entropy * entropy_slopes[row, k]


class OfLogits(OnPolicyDistribution):
    """`evaluate` keeps the slopes of the log-probability and of the entropy."""

    _slopes: tuple[np.ndarray, np.ndarray]

    def backward(self, d_log_probs: np.ndarray, d_entropy: float) -> np.ndarray:
        _chain(d_log_probs, d_entropy, *self._slopes)
        return self._slopes[0]
