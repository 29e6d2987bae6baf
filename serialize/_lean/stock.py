"""Tells whether an object behaves as SB3 or torch made it, and reports where it does not."""

import logging
import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
import torch
from torch import nn

_LIBRARIES = ("stable_baselines3", "sb3_contrib", "torch")
# torch has no public way to ask for the hooks that are registered.
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_HOOKS = [vars(nn.modules.module)[f"_global{name}"] for name in _HOOKS]


class NotStock(Exception):
    """Lean code cannot stand in for some object. The message says why."""


@cache
def report(part: str, reason: str) -> None:
    """Say once that `part` takes the slow path."""
    logging.getLogger("vecenv").info("SB3's own code is used for %s, because %s.", part, reason)


def is_library_code(function: object) -> bool:
    """Whether SB3 or torch defined the function. Unlike `__module__`, a decorator does not copy this."""
    return getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0] in _LIBRARIES


def check_methods(instance: object, base: type, names: Iterable[str]) -> None:
    """Raise `NotStock` unless `instance` is a `base` whose methods `names` are as the library wrote them."""
    kind = type(instance)
    if not isinstance(instance, base):
        raise NotStock(f"{kind.__name__} is not a {base.__name__}")
    for name in names:
        method = getattr(kind, name)
        if name in vars(instance) or method is not getattr(base, name) or not is_library_code(method):
            raise NotStock(f"{kind.__name__}.{name} is overridden")


def check_module(module: nn.Module, base: type, names: Iterable[str] = ()) -> None:
    """Raise `NotStock` unless calling `module` does nothing but run the `forward` of `base`."""
    check_methods(module, base, ("__call__", "forward", *names))
    state = vars(module)
    if any(state[name] for name in _HOOKS) or any(_GLOBAL_HOOKS):
        raise NotStock(f"{type(module).__name__} has a hook")
    if state.get("_compiled_call_impl"):
        raise NotStock(f"{type(module).__name__} is compiled")


class Watch:
    """Notices within microseconds that a hook, a submodule or an attribute was added to a network, or replaced."""

    def __init__(self, root: nn.Module) -> None:
        self._attributes = [vars(module) for module in root.modules()]
        self._tables = [state[name] for state in self._attributes for name in (*_HOOKS, "_modules")] + _GLOBAL_HOOKS
        self._before = [dict(table) for table in self._tables]
        self._sizes = [*map(len, self._attributes)]

    def unchanged(self) -> bool:
        return self._before == self._tables and self._sizes == [*map(len, self._attributes)]


@contextmanager
def generators_kept() -> Iterator[None]:
    """Leave the global generators as they were, so that a self-check does not change a run."""
    python_state, numpy_state, torch_state = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)
