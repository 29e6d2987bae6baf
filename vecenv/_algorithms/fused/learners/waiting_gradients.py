"""Lets the gradients wait until someone reads one. For SAC, computing those that SB3 leaves is a fifth of an update."""

from collections.abc import Callable

from torch import Tensor, nn

from vecenv._algorithms.fused.kernels.weights import Weights
from vecenv._gate.structure import PARAMETER_CLASSES


class _Waiting(nn.Parameter):
    """What a parameter's class is until its gradient is read or set, or it is copied."""

    @property
    def grad(self) -> Tensor | None:
        self._deliver()
        return self.grad

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        self._deliver()
        self.grad = value

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        self._deliver()
        return self.__deepcopy__(memo)

    def __reduce_ex__(self, protocol: object) -> str | tuple[object, ...]:
        self._deliver()
        return self.__reduce_ex__(protocol)

    def _deliver(self) -> None:
        vars(self).pop("_vecenv_waiting").deliver()


PARAMETER_CLASSES.add(_Waiting)


class WaitingGradients:
    """:param write: sets the `grad` of each parameter."""

    def __init__(self, write: Callable[[], None]) -> None:
        self._write = write
        self._waiting: list[Weights] = []

    def wait(self, weights: Weights) -> None:
        if weights not in self._waiting:
            self._waiting.append(weights)
            for parameter in weights.parameters:
                parameter.grad, parameter.__class__, vars(parameter)["_vecenv_waiting"] = None, _Waiting, self

    def deliver(self) -> None:
        """A backward pass of the user's may have added to a gradient meanwhile, without reading it."""
        if not self._waiting:
            return self._write()
        parameters, self._waiting = [each for weights in self._waiting for each in weights.parameters], []
        for parameter in parameters:
            parameter.__class__ = nn.Parameter
            vars(parameter).pop("_vecenv_waiting", None)
        added = [(each, each.grad) for each in parameters if each.grad is not None]
        self._write()
        for parameter, gradient in added:
            if parameter.grad is not None and parameter.grad is not gradient:
                parameter.grad += gradient
