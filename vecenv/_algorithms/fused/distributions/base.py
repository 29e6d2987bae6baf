"""What a distribution over actions offers. Each draws from torch's generator exactly as SB3's does."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np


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
