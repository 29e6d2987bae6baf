"""A step of the usual actor and critic in one compiled call: both networks, the draw, its score and its clipping."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numba import types

from vecenv._algorithms.fused import discrete, normal
from vecenv._algorithms.fused.compiling import Matrix, OutMatrix, OutVector, Sizes, Vector, kernel
from vecenv._algorithms.fused.layers import Mlp, Table, infer
from vecenv._algorithms.fused.weights import Weights
from vecenv._policies.distributions import checked_std, nan_error

f32 = np.float32
#: From features to the actions, the actions as environments take them, the values and the log-probabilities.
Act = Callable[[np.ndarray], tuple[np.ndarray, ...]]
_FINE, _BAD_STD = -1, -2


@kernel(OutVector, Table, Table, Matrix, OutMatrix, OutMatrix)
def _infer_both(
    weights: np.ndarray,
    actor: np.ndarray,
    critic: np.ndarray,
    inputs: np.ndarray,
    outputs: np.ndarray,
    values: np.ndarray,
) -> int:
    return max(infer(weights, actor, inputs, outputs), infer(weights, critic, inputs, values))


@kernel(OutVector, Table, Table, Matrix, Sizes, Vector, OutMatrix, types.int64[:, ::1], OutMatrix, OutVector)
def _choose(
    weights: np.ndarray,
    actor: np.ndarray,
    critic: np.ndarray,
    inputs: np.ndarray,
    sizes: np.ndarray,
    noise: np.ndarray,
    logits: np.ndarray,
    actions: np.ndarray,
    values: np.ndarray,
    log_probs: np.ndarray,
) -> int:
    bad_row = _infer_both(weights, actor, critic, inputs, logits, values)
    discrete.choose(logits, sizes, noise, actions, log_probs)
    return bad_row


@kernel(OutVector, Table, Table, Matrix, types.int64, Matrix, Matrix, types.float32[:, :, ::1], OutMatrix, OutVector)
def _draw(
    weights: np.ndarray,
    actor: np.ndarray,
    critic: np.ndarray,
    inputs: np.ndarray,
    log_std_start: int,
    bounds: np.ndarray,
    noise: np.ndarray,
    results: np.ndarray,
    values: np.ndarray,
    log_probs: np.ndarray,
) -> int:
    mean, std, actions, clipped = results[0], results[1], results[2], results[3]
    bad_row = _infer_both(weights, actor, critic, inputs, mean, values)
    if bad_row >= 0:
        return bad_row
    for k in range(mean.shape[1]):
        std[0, k] = np.exp(weights[log_std_start + k])
    positive = normal.draw(mean, std[:1], noise, actions, log_probs)
    for row in range(len(mean)):
        for k in range(mean.shape[1]):
            clipped[row, k] = min(max(actions[row, k], bounds[0, k]), bounds[1, k])
    return _FINE if positive else _BAD_STD


def in_one_call(actor: Mlp, critic: Mlp, weights: Weights, distribution: object, space: Any) -> Act | None:
    """None for a distribution that has no such kernel."""
    tables, shape = (actor.table, critic.table), (-1, *space.shape)

    def choose(features: np.ndarray) -> tuple[np.ndarray, ...]:
        n_rows, sizes = len(features), categorical.sizes
        categorical.latest = logits = np.empty((n_rows, actor.n_outputs), f32)
        actions, values, log_probs = (
            np.empty((n_rows, len(sizes)), np.int64),
            np.empty((n_rows, 1), f32),
            np.empty(n_rows, f32),
        )
        noise = categorical.draw_noise(n_rows)
        if (row := _choose(weights.values, *tables, features, sizes, noise, logits, actions, values, log_probs)) >= 0:
            raise nan_error(row, n_rows)
        return (actions := actions.reshape(shape)), actions, values, log_probs

    def draw(features: np.ndarray) -> tuple[np.ndarray, ...]:
        n_rows = len(features)
        results, values = np.empty((4, n_rows, actor.n_outputs), f32), np.empty((n_rows, 1), f32)
        noise, log_probs = gaussian.noise.normal(results.shape[1:]), np.empty(n_rows, f32)
        outcome = _draw(
            weights.values, *tables, features, gaussian.place.start, bounds, noise, results, values, log_probs
        )
        gaussian.latest = results[0], results[1, :1]
        if outcome == _BAD_STD:
            checked_std(torch.from_numpy(results[1, :1]))
        elif outcome != _FINE:
            raise nan_error(outcome, n_rows)
        return results[2], results[3], values, log_probs

    if type(distribution) is discrete.Categorical:
        categorical = distribution
        return choose
    if type(distribution) is normal.Gaussian and space.dtype == f32 and len(space.shape) == 1:
        gaussian, bounds = distribution, np.array([space.low, space.high])
        return draw
    return None
