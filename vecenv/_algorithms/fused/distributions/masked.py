"""Choices of which some are ruled out."""

import numpy as np
import torch

from vecenv._algorithms.fused.distributions.categorical import Categorical
from vecenv._algorithms.lean import distributions as lean

_FORBIDDEN = np.float32(-1e8)


class Masked(Categorical):
    """Set `masks` before each call."""

    masks: np.ndarray | None = None

    def _allowed(self, logits: np.ndarray) -> np.ndarray:
        self._unmasked = logits
        self._masks = None if self.masks is None else self.masks.reshape(logits.shape).astype(bool, copy=False)
        self.masks = None
        return logits if self._masks is None else np.where(self._masks, logits, _FORBIDDEN)

    def _chosen(self, logits: np.ndarray, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return super()._chosen(self._allowed(logits), noise)

    def evaluate(self, latent: np.ndarray, outputs: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return super().evaluate(latent, self._allowed(outputs), actions)

    def backward(self, d_log_probs: np.ndarray, d_entropy: float) -> np.ndarray:
        return super().backward(d_log_probs, d_entropy) * self._masks

    def as_torch(self) -> object:
        masks = None if self._masks is None else torch.from_numpy(self._masks)
        parts = lean.MultiCategorical(torch.from_numpy(self._unmasked), self.sizes.tolist(), True, masks).as_torch()
        return parts if self._several else parts[0]
