"""Adam and RMSprop over all of a network's parameters at once.

Both work element by element, so one operation on a flat buffer gives the bits of one for each parameter. The
optimizer stays torch's own object. Its state tensors become views of the buffers, so it saves, loads and steps
as before. The parameters themselves are left where they are.
"""

import sys
from functools import cache
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vecenv.serialize._lean.stock import NotStock, check_methods, report

_MOMENTS = {torch.optim.Adam: ("exp_avg", "exp_avg_sq"), torch.optim.RMSprop: ("square_avg",)}
_OPTIONS = (
    "amsgrad",
    "capturable",
    "centered",
    "differentiable",
    "foreach",
    "fused",
    "maximize",
    "momentum",
    "weight_decay",
)
_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
_GLOBAL_HOOKS = [
    vars(sys.modules[torch.optim.Optimizer.__module__])[f"_global_optimizer_{when}_hooks"] for when in ("pre", "post")
]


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
        self._adopted: list[object] = []

    def usable(self) -> bool:
        """Whether the optimizer, as it is now, is one that `step` reproduces."""
        optimizer = self.optimizer
        kind = type(optimizer)
        try:
            if kind not in _MOMENTS or len(optimizer.param_groups) != 1:
                raise NotStock(f"it is a {kind.__name__}, and only Adam and RMSprop with one group have a lean form")
            check_methods(optimizer, kind, ("step", "zero_grad"))
            group = optimizer.param_groups[0]
            if any(map(group.get, _OPTIONS)) or isinstance(group["lr"], Tensor):
                raise NotStock(f"it uses {next(filter(group.get, _OPTIONS), 'a tensor as its learning rate')}")
            if any(map(vars(optimizer).get, _HOOKS)) or any(_GLOBAL_HOOKS):
                raise NotStock("it has a hook")
            if not _rounds_alike_everywhere():
                raise NotStock("this build of torch rounds the ends of a tensor differently from its middle")
        except NotStock as reason:
            report("the optimizer", str(reason))
            return False
        if not (len(held := self._held()) == len(self._adopted) and all(map(is_, held, self._adopted))):
            self._parameters = []  # such as after load_state_dict
        return True

    def zero_grad(self) -> None:
        for parameter in self.optimizer.param_groups[0]["params"]:
            parameter.grad = None

    def step(self) -> None:
        optimizer, parameters = self.optimizer, self._parameters
        gradients: list[Any] = [parameter.grad for parameter in parameters]
        counts = set(self._counts.tolist()) if parameters else ()
        if len(counts) != 1 or any(gradient is None for gradient in gradients):
            # The first step creates the state. A parameter without a gradient must be left out, and its count too.
            type(optimizer).step(optimizer)
            if not parameters:
                self._adopt()
            return
        self._counts += 1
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

    def _held(self) -> list[object]:
        """The optimizer's parameters and state tensors."""
        state = self.optimizer.state
        return [*self.optimizer.param_groups[0]["params"], *(v for entry in state.values() for v in entry.values())]

    def _adopt(self) -> None:
        """Move the optimizer's state into flat buffers, once every parameter has some."""
        optimizer = self.optimizer
        parameters = list(optimizer.param_groups[0]["params"])
        states: list[Any] = [optimizer.state.get(parameter) for parameter in parameters]
        if not all(states) or not all(p.is_contiguous() and p.dtype is torch.float32 for p in parameters):
            return
        sizes = [parameter.numel() for parameter in parameters]

        def views(flat: Tensor) -> list[Tensor]:
            return [part.view_as(parameter) for part, parameter in zip(flat.split(sizes), parameters)]

        counts = torch.stack([state["step"] for state in states])
        columns = {"step": list(counts)}
        self._moments = []
        for name in _MOMENTS[type(optimizer)]:
            self._moments.append(torch.cat([state[name].flatten() for state in states]))
            columns[name] = views(self._moments[-1])
        for name, column in columns.items():
            for state, view in zip(states, column):
                state[name] = view
        self._counts = counts.numpy()
        self._gradient = torch.empty_like(self._moments[0])
        # Adam has no more use for the gradient by the time that it needs the divisor.
        self._divisor = self._gradient if "exp_avg" in columns else torch.empty_like(self._gradient)
        self._gradients, self._divisors = views(self._gradient), views(self._divisor)
        self._directions = columns.get("exp_avg", self._gradients)
        self._parameters, self._adopted = parameters, self._held()


def clip_gradients(parameters: list[torch.nn.Parameter], max_norm: float) -> None:
    """torch's `clip_grad_norm_`, for float32 on the CPU, which spends most of its time sorting out other cases."""
    gradients = [gradient for parameter in parameters if (gradient := parameter.grad) is not None]
    norm = np.float32(torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients, 2.0)), 2.0).item())
    factor = np.float32(1) / (norm + np.float32(1e-6)) * np.float32(max_norm)
    if not factor >= 1:
        torch._foreach_mul_(gradients, torch.from_numpy(np.array(factor)))
