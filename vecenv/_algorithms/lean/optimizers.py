"""Adam and RMSprop over all of a network's parameters at once.

Both work element by element, so one operation on a flat buffer gives the bits of one for each parameter. The
optimizer stays torch's own object. Its state tensors become views of the buffers, so it saves, loads and steps
as before. The parameters themselves are left where they are.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vecenv._algorithms.lean.flat import Flat
from vecenv._gate.releases import NotStock
from vecenv._gate.structure import check_optimizer

_MOMENTS = {torch.optim.Adam: ("exp_avg", "exp_avg_sq"), torch.optim.RMSprop: ("square_avg",)}
_OPTIONS = ("amsgrad", "centered", "maximize", "momentum", "weight_decay")
_IMPLEMENTATIONS = ("capturable", "differentiable", "foreach", "fused")


@cache
def _rounds_alike_everywhere() -> bool:
    """Whether an element's result is independent of its place. On Windows only the vectorized loop fuses products."""
    values = torch.rand(3, 1024, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    results = []
    for size in (1024, 3):
        moments = values[:2].clone()
        for first, second, gradient in zip(*(row.split(size) for row in (*moments, values[2]))):
            first.lerp_(gradient, 0.1)
            second.mul_(0.9).addcmul_(gradient, gradient, value=0.1).sqrt_().div_(0.7).add_(1e-5)
        results.append(moments)
    return torch.equal(*results)


class FlatOptimizer:
    """Supplies a faster `zero_grad` and `step` for `optimizer`."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = optimizer
        self._parameters: list[Tensor] = []
        self._state: dict[str, Flat] = {}

    def check(self) -> None:
        """Raise `NotStock` unless the optimizer, as it is now, is one that `step` reproduces."""
        check_optimizer(self.optimizer, list(_MOMENTS), _OPTIONS + _IMPLEMENTATIONS)
        if not _rounds_alike_everywhere():
            raise NotStock("this build of torch rounds the ends of a tensor differently from its middle")
        parameters = self.optimizer.param_groups[0]["params"]
        states: list[Any] = [*map(self.optimizer.state.get, parameters)]
        current = all(states) and all(flat.holds([each[name] for each in states]) for name, flat in self._state.items())
        self._parameters = parameters if current and self._state else []

    def zero_grad(self) -> None:
        for parameter in self.optimizer.param_groups[0]["params"]:
            parameter.grad = None

    def step(self) -> None:
        optimizer, parameters = self.optimizer, self._parameters
        gradients: list[Any] = [parameter.grad for parameter in parameters]
        counts = set(self._state["step"].array.tolist()) if parameters else ()
        if len(counts) != 1 or any(gradient is None for gradient in gradients):
            # The first step creates the state. A parameter without a gradient must be left out, and its count too.
            type(optimizer).step(optimizer)
            if not parameters:
                self._adopt()
            return
        self._state["step"].array += 1
        group, gradient, divisor = optimizer.param_groups[0], self._gradient, self._divisor
        with torch.no_grad():
            torch._foreach_copy_(self._gradients, gradients)
            if type(optimizer) is torch.optim.Adam:
                (first, second), (beta1, beta2), count = self._moments, group["betas"], counts.pop() + 1
                first.lerp_(gradient, 1 - beta1)
                second.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
                torch.sqrt(second, out=divisor).div_((1 - beta2**count) ** 0.5).add_(group["eps"])
                rate = group["lr"] / (1 - beta1**count)
            else:
                [second], rate = self._moments, group["lr"]
                second.mul_(group["alpha"]).addcmul_(gradient, gradient, value=1 - group["alpha"])
                torch.sqrt(second, out=divisor).add_(group["eps"])
            torch._foreach_addcdiv_(parameters, self._directions, self._divisors, -rate)

    def _adopt(self) -> None:
        """Move the optimizer's state into flat buffers, once every parameter has some."""
        parameters, names = self.optimizer.param_groups[0]["params"], _MOMENTS[type(self.optimizer)]
        states: list[Any] = [*map(self.optimizer.state.get, parameters)]
        if not all(states) or not all(p.is_cpu and p.is_contiguous() and p.dtype is torch.float32 for p in parameters):
            return
        if not all(isinstance(state["step"], Tensor) for state in states):  # RMSprop's is an int in torch 2.3
            return
        self._state = {name: Flat([state[name] for state in states]) for name in ("step", *names)}
        self._moments, first = [self._state[name].buffer for name in names], self._state[names[0]]
        self._gradient = torch.empty_like(first.buffer)
        # Adam has no more use for the gradient by the time that it needs the divisor.
        self._divisor = self._gradient if "exp_avg" in names else torch.empty_like(self._gradient)
        self._gradients, self._divisors = first.split(self._gradient.numpy()), first.split(self._divisor.numpy())
        self._directions = first.tensors if "exp_avg" in names else self._gradients
        self._parameters = parameters


def clip_gradients(parameters: list[torch.nn.Parameter], max_norm: float) -> None:
    """torch's `clip_grad_norm_`, for float32 on the CPU, which spends most of its time sorting out other cases."""
    gradients = [gradient for parameter in parameters if (gradient := parameter.grad) is not None]
    norm = np.float32(torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients, 2.0)), 2.0).item())
    factor = np.float32(1) / (norm + np.float32(1e-6)) * np.float32(max_norm)
    if not factor >= 1:
        torch._foreach_mul_(gradients, torch.from_numpy(np.array(factor)))
