"""The distribution over switches."""

import numpy as np
import torch

from vecenv._algorithms.fused.distributions.base import OfLogits
from vecenv._algorithms.lean import distributions as lean

f32 = np.float32
ZERO = f32(0)


class Bernoulli(OfLogits):
    """Independent switches."""

    def sample(self, latent: np.ndarray, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        actions = torch.bernoulli(torch.from_numpy(outputs).sigmoid()).numpy()
        return actions, self.evaluate(latent, outputs, actions)[0]

    def mode(self, latent: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        self.latest = outputs
        return (outputs > 0).astype(f32)

    def evaluate(self, latent: np.ndarray, outputs: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        self.latest, softplus = outputs, np.logaddexp(ZERO, outputs)
        p = np.exp(outputs - softplus)
        self._slopes = actions - p, -outputs * p * (1 - p)
        return (actions * outputs - softplus).sum(1), (softplus - p * outputs).sum(1)

    def as_torch(self) -> object:
        return lean.Bernoulli(torch.from_numpy(self.latest.copy())).as_torch()
