"""Puts a function around a method of the algorithms, for what only a whole program chooses."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from vecenv._algorithms.table import ALGORITHMS
from vecenv._gate.checking import CHECKING

#: It gets the object, the method bound to that, and the caller's arguments by their names.
Around = Callable[..., object]
_wrapped: set[tuple[type, str, Around]] = set()


def algorithm_classes() -> Iterator[type]:
    """Those that are imported by now, and their bases."""
    yield from (BaseAlgorithm, OnPolicyAlgorithm, OffPolicyAlgorithm)
    yield from (row.stock_class() for row in ALGORITHMS.values() if row.module in sys.modules)


@functools.cache
def _is_inside(around: Around) -> ContextVar[bool]:
    return ContextVar(around.__name__, default=False)


def wrap(kind: type, name: str, around: Around) -> None:
    """Do so once, if `kind` defines the method. Of nested calls, only the outermost goes through `around`."""
    own = vars(kind).get(name)
    if (kind, name, around) in _wrapped or not inspect.isfunction(own) or getattr(own, "__isabstractmethod__", False):
        return
    _wrapped.add((kind, name, around))
    is_inside, parameters = _is_inside(around), list(inspect.signature(own).parameters)[1:]

    @functools.wraps(own)
    def method(self: object, /, *args: object, **kwargs: object) -> object:
        is_valid = len(args) <= len(parameters) and kwargs.keys().isdisjoint(parameters[: len(args)])
        if is_inside.get() or CHECKING.get() or not is_valid:
            return own(self, *args, **kwargs)
        token = is_inside.set(True)
        try:
            return around(self, own.__get__(self), dict(zip(parameters, args)) | kwargs)
        finally:
            is_inside.reset(token)

    setattr(kind, name, method)
