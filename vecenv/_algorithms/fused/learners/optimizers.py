"""Adam, AdamW, RMSprop and RMSpropTFLike. The state stays in torch's optimizer, as views of flat arrays."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from torch.optim import Adam, AdamW, Optimizer, RMSprop

from vecenv._algorithms.fused.kernels.compiling import Flag, OutVector, Real, helper, kernel
from vecenv._algorithms.fused.kernels.weights import Weights
from vecenv._algorithms.lean.flat import Flat
from vecenv._gate.stock import NotStock
from vecenv._gate.structure import check_gradients, check_optimizer

f32 = np.float32
ZERO, ONE = f32(0), f32(1)
_ABSENT = np.empty(0, f32)


@helper
def _flushed(x: f32) -> f32:
    """A dead unit's moments decay into denormal numbers, on which a processor is many times slower."""
    return ZERO if abs(x) < f32(1e-35) else x


@kernel(OutVector, Real)
def _clip(gradients: np.ndarray, max_norm: float) -> float:
    """torch's `clip_grad_norm_`. Return the norm."""
    squares = 0.0
    for i in range(len(gradients)):
        squares += np.float64(gradients[i]) ** 2
    norm = math.sqrt(squares)
    factor = f32(max_norm / (norm + 1e-6))
    if factor < 1:
        for i in range(len(gradients)):
            gradients[i] *= factor
    return norm


@kernel(*[OutVector] * 5, *[Real] * 7)
def _adam(
    weights: np.ndarray,
    gradients: np.ndarray,
    mean: np.ndarray,
    square: np.ndarray,
    largest_square: np.ndarray,
    rate: float,
    share1: float,
    share2: float,
    correction: float,
    eps: float,
    decay: float,
    kept: float,
) -> None:
    """Kingma and Ba (2015). `decay` goes into the gradient, while AdamW scales the weights by `kept` instead."""
    amsgrad = len(largest_square) > 0
    for i in range(len(weights)):
        gradient = gradients[i] + (decay * weights[i] if decay else ZERO)
        mean[i] = first = _flushed(mean[i] + share1 * (gradient - mean[i]))
        square[i] = second = _flushed(square[i] + share2 * (gradient * gradient - square[i]))
        if amsgrad:
            largest_square[i] = second = max(largest_square[i], second)
        weights[i] = kept * weights[i] - rate * first / (np.sqrt(second) * correction + eps)


@kernel(*[OutVector] * 5, *[Real] * 5, Flag)
def _rmsprop(
    weights: np.ndarray,
    gradients: np.ndarray,
    square: np.ndarray,
    velocity: np.ndarray,
    mean: np.ndarray,
    rate: float,
    share: float,
    eps: float,
    decay: float,
    momentum: float,
    like_tensorflow: bool,
) -> None:
    inside, outside = (eps, ZERO) if like_tensorflow else (ZERO, eps)
    centered, has_momentum = len(mean) > 0, len(velocity) > 0
    for i in range(len(weights)):
        gradient = gradients[i] + (decay * weights[i] if decay else ZERO)
        square[i] = variance = _flushed(square[i] + share * (gradient * gradient - square[i]))
        if centered:
            mean[i] = _flushed(mean[i] + share * (gradient - mean[i]))
            variance -= mean[i] * mean[i]
        direction = gradient / (np.sqrt(variance + inside) + outside)
        if has_momentum:
            velocity[i] = direction = _flushed(momentum * velocity[i] + direction)
        weights[i] -= rate * direction


class FusedOptimizer:
    """Steps `weights` by their `gradients`, with the settings and the state of the optimizer that was last checked.

    :param idle: further parameters that the optimizer may list, and that its loss gives no gradient.
    """

    def __init__(self, weights: Weights, idle: Collection[torch.Tensor] = ()) -> None:
        self._weights, self._idle = weights, set(map(id, idle))
        self._state: dict[str, Flat] = {}

    def check(self, optimizer: Optimizer) -> None:
        """Raise `NotStock` unless `step` would do what the optimizer's own does now."""
        check_optimizer(optimizer, (Adam, AdamW, RMSprop, RMSpropTFLike), ("maximize", "differentiable", "capturable"))
        self._optimizer, self._group, parameters = optimizer, optimizer.param_groups[0], self._weights.parameters
        listed = self._group["params"]
        if not self._weights.are_listed(
            [each for each in listed if id(each) not in self._idle] if self._idle else listed
        ):
            raise NotStock("its parameters are not those of the optimizer")
        check_gradients(parameters)
        self._entries: list[Any] = [*map(optimizer.state.get, parameters)]
        #: Whether some parameters sit steps out, or have done so. torch's own step then serves.
        self._uneven = not all(each.requires_grad for each in parameters) or any(self._entries) != all(self._entries)
        if self._uneven or not any(self._entries):
            self._state = {}
            return
        names = self._names()
        if not all(entry and entry.keys() == {"step", *names} for entry in self._entries):
            raise NotStock("the optimizer's state is incomplete")
        for name in names if type(optimizer) is RMSpropTFLike else ("step", *names):  # that one counts in an int
            tensors = [entry[name] for entry in self._entries]
            if not isinstance(tensors[0], torch.Tensor):  # torch 2.3's RMSprop counts in an int too
                tensors = [torch.tensor(float(count)) for count in tensors]
                for entry, count in zip(self._entries, tensors):
                    entry[name] = count
            if not (name in self._state and self._state[name].holds(tensors)):
                sizes = [1 if name == "step" else each.numel() for each in parameters]
                if [each.numel() for each in tensors] != sizes or any(each.dtype != torch.float32 for each in tensors):
                    raise NotStock("the optimizer's state does not fit the parameters")
                self._state[name] = Flat(tensors)
        self._uneven = "step" in self._state and len(set(self._state["step"].array.tolist())) > 1

    def step(self, max_norm: float = math.inf) -> None:
        """Clip the gradients to that norm, and take a step."""
        weights, group = self._weights, self._group
        weights.unpublished = True
        uneven = self._uneven or weights.unreached
        if not math.isfinite(_clip(weights.gradients, math.inf if uneven else float(max_norm))):
            raise ValueError(
                "The gradients have invalid values: NaN (nan) or infinity. Either an observation or a reward was, "
                "which VecCheckNan would locate, or training diverged: lower the learning rate."
            )
        if uneven:
            return self._step_in_torch(max_norm)
        if not self._state:
            self._create_state()
        state, kind, rate, decay = self._state, type(self._optimizer), group["lr"], group["weight_decay"]
        if kind is RMSpropTFLike:
            for entry in self._entries:
                entry["step"] += 1
        else:
            state["step"].array += 1
        if kind is RMSprop or kind is RMSpropTFLike:
            velocity = state["momentum_buffer"].array if group["momentum"] > 0 else _ABSENT
            moments = state["square_avg"].array, velocity, state["grad_avg"].array if group["centered"] else _ABSENT
            settings = rate, 1 - group["alpha"], group["eps"], decay, group["momentum"], kind is RMSpropTFLike
            _rmsprop(weights.values, weights.gradients, *moments, *settings)
            return
        (beta1, beta2), count = map(float, group["betas"]), state["step"].array.item(0)
        largest = state["max_exp_avg_sq"].array if group["amsgrad"] else _ABSENT
        moments = state["exp_avg"].array, state["exp_avg_sq"].array, largest
        decays = (0.0, 1 - rate * decay) if group.get("decoupled_weight_decay", kind is AdamW) else (float(decay), 1.0)
        corrected = rate / (1 - beta1**count), 1 - beta1, 1 - beta2, (1 - beta2**count) ** -0.5, group["eps"]
        _adam(weights.values, weights.gradients, *moments, *corrected, *decays)

    def _step_in_torch(self, max_norm: float) -> None:
        self._uneven = True
        self._optimizer.zero_grad()
        self._weights.publish()
        if math.isfinite(max_norm):
            torch.nn.utils.clip_grad_norm_(self._weights.parameters, max_norm)
        self._optimizer.step()

    def _names(self) -> list[str]:
        group = self._group
        if isinstance(self._optimizer, Adam | AdamW):
            return ["exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * group["amsgrad"]]
        return ["square_avg", *["momentum_buffer"] * (group["momentum"] > 0), *["grad_avg"] * group["centered"]]

    def _create_state(self) -> None:
        like_tensorflow = type(self._optimizer) is RMSpropTFLike
        for parameter in self._weights.parameters:
            entry = self._optimizer.state[parameter]
            entry["step"] = 0 if like_tensorflow else torch.tensor(0.0)
            for name in self._names():
                first = like_tensorflow and name == "square_avg"
                entry[name] = torch.from_numpy(np.full(parameter.shape, first, f32))
        self.check(self._optimizer)
