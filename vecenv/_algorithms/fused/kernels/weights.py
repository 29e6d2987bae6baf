"""A network's parameters and gradients as flat arrays, which the kernels and torch's tensors share."""

import itertools
from collections.abc import Callable
from operator import is_

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter

from vecenv._algorithms.fused.kernels.compiling import OutVector, Real, Vector, kernel
from vecenv._algorithms.lean.flat import Flat
from vecenv._gate.releases import NotStock


@kernel(OutVector, Vector, Real)
def _blend(target: np.ndarray, source: np.ndarray, share: float) -> None:
    kept = np.float32(1) - share
    for i in range(len(target)):
        target[i] = kept * target[i] + share * source[i]


class Weights:
    """The parameters that `list_parameters` returns, end to end. They are only moved by `adopt`."""

    values: np.ndarray
    address: int

    def __init__(self, list_parameters: Callable[[], list[Parameter]]) -> None:
        self._list, self.parameters = list_parameters, list_parameters()
        *starts, size = itertools.accumulate((each.numel() for each in self.parameters), initial=0)
        self._unclaimed = dict(zip(map(id, self.parameters), starts))
        self.gradients = np.zeros(size, np.float32)
        #: Whether `gradients` has changed since torch's `.grad` was last set.
        self.unpublished = False
        #: The parameters that the latest loss did not depend on.
        self.unreached: set[Tensor] = set()
        self._flat: Flat | None = None

    def claim(self, parameter: Tensor) -> int:
        """Return where `parameter` starts. Each has one use, since a gradient is written and not added."""
        if id(parameter) not in self._unclaimed:
            raise NotStock("it uses a parameter in two places")
        return self._unclaimed.pop(id(parameter))

    def claim_gradient(self, parameter: Tensor) -> np.ndarray:
        start = self.claim(parameter)
        return self.gradients[start : start + parameter.numel()].reshape(parameter.shape)

    def are_listed(self) -> bool:
        """Whether the network still has the same parameters."""
        parameters = self._list()
        return len(parameters) == len(self.parameters) and all(map(is_, parameters, self.parameters))

    def are_adopted(self) -> bool:
        return self._flat is not None and self._flat.holds(self.parameters)

    def adopt(self) -> None:
        """Make the parameters views of `values`, unless they still are."""
        if self.are_adopted():
            return
        if self._unclaimed:
            raise NotStock("it has a parameter that none of its layers uses")
        if any(each.is_shared() or each.dtype is not torch.float32 or not each.is_cpu for each in self.parameters):
            raise NotStock("a parameter is not plain float32 in this process's memory")
        if sum(each.numel() for each in self.parameters) != len(self.gradients):
            raise NotStock("a parameter has changed its size")
        self._flat = Flat(self.parameters)
        self.values, self.address = self._flat.array, self._flat.array.ctypes.data

    def follow(self, source: "Weights", tau: float) -> None:
        """Move a target network's weights that share of the way to those of `source`."""
        _blend(self.values, source.values, tau)

    def publish(self) -> None:
        """Give each parameter a copy of its latest gradient."""
        if self.unpublished and self._flat:
            self.unpublished = False
            for parameter, gradient in zip(self.parameters, self._flat.split(self.gradients.copy())):
                parameter.grad = gradient if parameter.requires_grad and parameter not in self.unreached else None
