"""The quantile Huber loss (Dabney et al., 2018), which QR-DQN and TQC share."""

import numpy as np

from vecenv._algorithms.fused.kernels.compiling import Matrix, OutMatrix, Real, kernel

f32 = np.float32
ZERO, HALF, ONE = f32(0), f32(0.5), f32(1)


@kernel(Matrix, Matrix, Real, OutMatrix)
def quantile_loss(quantiles: np.ndarray, targets: np.ndarray, scale: float, d_quantiles: np.ndarray) -> float:
    """Return `scale` times the sum over all rows, quantiles and targets, and write its gradient."""
    total, n_quantiles = 0.0, quantiles.shape[1]
    for row in range(len(quantiles)):
        for i in range(n_quantiles):
            level, value, loss, slope = (f32(i) + HALF) / f32(n_quantiles), quantiles[row, i], ZERO, ZERO
            for j in range(targets.shape[1]):
                error = targets[row, j] - value
                bounded = ONE if error > ONE else -ONE if error < -ONE else error
                weighted = bounded * (ONE - level if error < ZERO else level)
                loss += weighted * (error - HALF * bounded)
                slope += weighted
            d_quantiles[row, i] = -scale * slope
            total += float(loss)
    return scale * total
