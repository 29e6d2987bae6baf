"""Adam, AdamW, RMSprop and RMSpropTFLike. The state stays in torch's optimizer, as views of flat arrays."""

import math
from collections.abc import Collection
from typing import Any

import numba
import numpy as np
import torch
from numba import types
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from torch.optim import Adam, AdamW, Optimizer, RMSprop

from vecenv._algorithms.fused.kernels import threads
from vecenv._algorithms.fused.kernels.compiling import Flag, OutVector, Real, helper, kernel
from vecenv._algorithms.fused.kernels.native import pointer
from vecenv._algorithms.fused.kernels.threads import Job, piece_kernel, pieces_of, split
from vecenv._algorithms.fused.kernels.weights import Weights
from vecenv._algorithms.lean.flat import Flat
from vecenv._gate.releases import NotStock
from vecenv._gate.structure import check_gradients, check_optimizer

f32 = np.float32
ZERO, ONE = f32(0), f32(1)
_ABSENT = np.empty(0, f32)


@helper
def _flushed(x: f32) -> f32:
    """A dead unit's moments decay into denormal numbers, on which a processor is many times slower."""
    return ZERO if abs(x) < f32(1e-35) else x


@kernel(OutVector)
def _sum_of_squares(gradients: np.ndarray) -> float:
    squares = 0.0
    for i in range(len(gradients)):
        squares += np.float64(gradients[i]) ** 2
    return squares


@kernel(OutVector, types.float64, Real)
def _clip(gradients: np.ndarray, squares: float, max_norm: float | f32) -> None:
    """torch's `clip_grad_norm_`, given the sum of the squares of all gradients."""
    factor = f32(max_norm / (math.sqrt(squares) + 1e-6))
    if factor < 1:
        for i in range(len(gradients)):
            gradients[i] *= factor


#: What a step of Adam is given, as numbers of float64, which hold an address exactly. The sums of squares follow.
WEIGHTS, GRADIENTS, MEAN, SQUARE, LARGEST_SQUARE = range(5)
MAX_NORM, RATE, SHARE1, SHARE2, CORRECTION, EPS, DECAY, KEPT, _N_PARTS, _SQUARES = range(5, 15)
_MOMENTS = {"exp_avg": MEAN, "exp_avg_sq": SQUARE, "max_exp_avg_sq": LARGEST_SQUARE}
# A wide step has a piece for about this many weights.
_PIECE_SIZE = 2**15


@helper
def _range_of(given: np.ndarray, which: int, first: int, last: int) -> np.ndarray:
    return numba.carray(pointer(np.int64(given[which])), last, f32)[first:]


@piece_kernel
def _norm_piece(address: int, first: int, last: int, part: int) -> int:
    given = numba.carray(pointer(address), _SQUARES + part + 1, np.float64)
    given[_SQUARES + part] = _sum_of_squares(_range_of(given, GRADIENTS, first, last))
    return 0


@kernel(*[OutVector] * 5, types.float64[::1])
def _adam(
    weights: np.ndarray,
    gradients: np.ndarray,
    mean: np.ndarray,
    square: np.ndarray,
    largest_square: np.ndarray,
    given: np.ndarray,
) -> None:
    """Kingma and Ba (2015). `decay` goes into the gradient, while AdamW scales the weights by `kept` instead.

    Each loop touches few arrays, or the compiler would not rule out that they overlap, and use no vector instructions.
    """
    rate, share1, share2, eps = f32(given[RATE]), f32(given[SHARE1]), f32(given[SHARE2]), f32(given[EPS])
    correction, decay, kept = f32(given[CORRECTION]), f32(given[DECAY]), f32(given[KEPT])
    for i in range(len(weights)):
        gradient = gradients[i] + (decay * weights[i] if decay else ZERO)
        mean[i] = _flushed(mean[i] + share1 * (gradient - mean[i]))
        square[i] = _flushed(square[i] + share2 * (gradient * gradient - square[i]))
    for i in range(len(largest_square)):
        largest_square[i] = max(largest_square[i], square[i])
    divisor = largest_square if len(largest_square) else square
    for i in range(len(weights)):
        weights[i] = kept * weights[i] - rate * mean[i] / (np.sqrt(divisor[i]) * correction + eps)


@piece_kernel
def _adam_piece(address: int, first: int, last: int, part: int) -> int:
    given = numba.carray(pointer(address), _SQUARES, np.float64)
    sums, squares = numba.carray(pointer(address + 8 * _SQUARES), int(given[_N_PARTS]), np.float64), 0.0
    for i in range(len(sums)):
        squares += sums[i]
    if not math.isfinite(squares):
        return 1
    weights, gradients = _range_of(given, WEIGHTS, first, last), _range_of(given, GRADIENTS, first, last)
    mean, square = _range_of(given, MEAN, first, last), _range_of(given, SQUARE, first, last)
    largest_square = _range_of(given, LARGEST_SQUARE, first, last if given[LARGEST_SQUARE] else first)
    _clip(gradients, squares, f32(given[MAX_NORM]))
    _adam(weights, gradients, mean, square, largest_square, given)
    return 0


@kernel(types.int64, types.int64)
def _whole_adam(address: int, size: int) -> int:
    """Return 1 if the gradients are not finite, and 0 once the step is taken."""
    _norm_piece(address, 0, size, 0)
    return _adam_piece(address, 0, size, 0)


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

    def __init__(self, weights: Weights, job: Job, idle: Collection[torch.Tensor] = ()) -> None:
        self._weights, self._job, self._idle = weights, job, set(map(id, idle))
        size = len(weights.gradients)
        ranges = split(size, 2 * -(-size // (2 * _PIECE_SIZE)) if size > _PIECE_SIZE else 1)
        parts = [(first, last, part) for part, (first, last, _) in enumerate(ranges)]
        self._given = given = np.zeros(_SQUARES + len(parts))
        given[GRADIENTS], self._address = weights.gradients.ctypes.data, given.ctypes.data
        self._pieces = (
            pieces_of(threads.NORM, _norm_piece, given, parts),
            pieces_of(threads.STEP, _adam_piece, given, parts),
        )
        self._state: dict[str, Flat] = {}

    def check(self, optimizer: Optimizer) -> None:
        """Raise `NotStock` unless `step` would do what the optimizer's own does now."""
        check_optimizer(optimizer, (Adam, AdamW, RMSprop, RMSpropTFLike), ("maximize", "differentiable", "capturable"))
        self._optimizer, self._group, parameters = optimizer, optimizer.param_groups[0], self._weights.parameters
        listed = [each for each in map(id, self._group["params"]) if each not in self._idle]
        if len(listed) != len(parameters) or set(listed) != set(map(id, parameters)):
            raise NotStock("its parameters are not those of the optimizer")
        check_gradients(parameters)
        self._entries: list[Any] = [*map(optimizer.state.get, parameters)]
        #: Whether some parameters sit steps out, or have done so. torch's own step then serves.
        self._uneven = not all(each.requires_grad for each in parameters) or any(self._entries) != all(self._entries)
        if self._uneven or not any(self._entries):
            self._state, self._given[LARGEST_SQUARE] = {}, 0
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
                if name in _MOMENTS:
                    self._given[_MOMENTS[name]] = self._state[name].array.ctypes.data
        if "max_exp_avg_sq" not in names:
            self._state.pop("max_exp_avg_sq", None)
            self._given[LARGEST_SQUARE] = 0
        self._uneven = "step" in self._state and len(set(self._state["step"].array.tolist())) > 1

    def idle_parameters(self) -> list[torch.Tensor]:
        return [each for each in self._group["params"] if id(each) in self._idle] if self._idle else []

    def step(self, max_norm: float = math.inf) -> None:
        """Run the job, which has the backward passes. Clip the gradients to that norm, and take a step."""
        weights = self._weights
        weights.unpublished = True
        if not (self._state or self._uneven or weights.unreached):
            self._create_state()
        if not (self._uneven or weights.unreached) and isinstance(self._optimizer, Adam | AdamW):
            return self._step_adam(float(max_norm))
        self._job.run()
        _check_finite(math.isfinite(squares := _sum_of_squares(weights.gradients)))
        if self._uneven or weights.unreached:
            return self._step_in_torch(max_norm)
        _clip(weights.gradients, squares, float(max_norm))
        self._step_rmsprop()

    def _step_adam(self, max_norm: float) -> None:
        group, given, counts, size = self._group, self._given, self._state["step"].array, len(self._weights.gradients)
        rate, decay, count = group["lr"], group["weight_decay"], counts.item(0) + 1
        beta1, beta2 = map(float, group["betas"])
        is_decoupled = group.get("decoupled_weight_decay", type(self._optimizer) is AdamW)
        given[WEIGHTS], given[_N_PARTS] = self._weights.address, len(self._pieces[0]) if self._job.is_wide else 1
        given[MAX_NORM:_N_PARTS] = (
            max_norm, rate / (1 - beta1**count), 1 - beta1, 1 - beta2, (1 - beta2**count) ** -0.5, group["eps"],
            0 if is_decoupled else decay, 1 - rate * decay if is_decoupled else 1,
        )  # fmt: skip
        if self._job.is_wide and size > _PIECE_SIZE:
            self._job.add(self._pieces[0])
            self._job.add(self._pieces[1])
            self._job.run()
            _check_finite(math.isfinite(sum(given[_SQUARES:].tolist())))
        else:
            self._job.run()
            _check_finite(not _whole_adam(self._address, size))
        counts += 1

    def _step_rmsprop(self) -> None:
        state, group, like_tensorflow = self._state, self._group, type(self._optimizer) is RMSpropTFLike
        if like_tensorflow:
            for entry in self._entries:
                entry["step"] += 1
        else:
            state["step"].array += 1
        velocity = state["momentum_buffer"].array if group["momentum"] > 0 else _ABSENT
        mean = state["grad_avg"].array if group["centered"] else _ABSENT
        _rmsprop(
            self._weights.values, self._weights.gradients, state["square_avg"].array, velocity, mean,
            group["lr"], 1 - group["alpha"], group["eps"], group["weight_decay"], group["momentum"], like_tensorflow,
        )  # fmt: skip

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


def _check_finite(is_finite: bool) -> None:
    if not is_finite:
        raise ValueError(
            "The gradients have invalid values: NaN (nan) or infinity. Either an observation or a reward was, which "
            "VecCheckNan would locate, or training diverged: lower the learning rate."
        )
