"""Stands before the algorithms' methods for what only a whole program chooses: resuming, and a sweep's records."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from vecenv._algorithms.methods import BoundMethod, put_before
from vecenv._algorithms.table import ALGORITHMS

#: It gets the object, the method bound to that, and the caller's arguments by their names.
Around = Callable[..., object]
_UNDER_WAY: ContextVar[tuple[Around, ...]] = ContextVar("under way", default=())


def algorithm_classes() -> Iterator[type]:
    """Those that are imported by now, and their bases."""
    yield from (BaseAlgorithm, OnPolicyAlgorithm, OffPolicyAlgorithm)
    yield from (row.stock_class() for row in ALGORITHMS.values() if row.module in sys.modules)


@functools.cache
def before_outermost_call(kind: type, name: str, around: Around) -> None:
    """If `kind` defines the method. Its `super()` calls do not go through `around` again. A second request is void."""
    own = vars(kind).get(name)
    if not inspect.isfunction(own) or getattr(own, "__isabstractmethod__", False):
        return
    parameters = list(inspect.signature(own).parameters)[1:]

    def before(self: object, following: BoundMethod, /, *args: object, **kwargs: object) -> object:
        is_valid = len(args) <= len(parameters) and kwargs.keys().isdisjoint(parameters[: len(args)])
        if around in _UNDER_WAY.get() or not is_valid:
            return following(*args, **kwargs)
        token = _UNDER_WAY.set((*_UNDER_WAY.get(), around))
        try:
            return around(self, following, dict(zip(parameters, args)) | kwargs)
        finally:
            _UNDER_WAY.reset(token)

    put_before(kind, name, before)
