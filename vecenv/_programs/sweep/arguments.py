"""Puts a run's seed and settings in the place of those that the script gives its algorithms."""

import functools
import inspect
import weakref
from collections.abc import Callable

from stable_baselines3.common.base_class import BaseAlgorithm

from vecenv._algorithms.table import ALGORITHMS
from vecenv._gate.checking import CHECKING
from vecenv._modules import Owner, owner_of
from vecenv._programs.sweep.records import Assignment
from vecenv._programs.sweep.settings import value_of
from vecenv._programs.wrapping import algorithm_classes


class Arguments:
    """The first constructor that has a name gets its value, and may then do with it what it likes."""

    def __init__(self, run: Assignment) -> None:
        self._texts = run.settings | {"seed": str(run.seed)}
        self._unplaced: weakref.WeakKeyDictionary[BaseAlgorithm, set[str]] = weakref.WeakKeyDictionary()
        self._wrapped: set[type] = set()
        self._wrap_loading()

        def init_subclass(kind: type[BaseAlgorithm], /, **kwargs: object) -> None:
            super(BaseAlgorithm, kind).__init_subclass__(**kwargs)
            if owner_of(kind) not in (Owner.SB3, Owner.VECENV):
                self._wrap_constructor(kind)

        BaseAlgorithm.__init_subclass__ = classmethod(init_subclass)  # type: ignore[assignment]

    def wrap_what_is_new(self) -> None:
        for kind in algorithm_classes():
            if kind not in self._wrapped and kind.__name__ in ALGORITHMS:
                self._wrap_constructor(kind)

    def unknown_to(self, model: BaseAlgorithm) -> list[str]:
        """The names for which the model's class has no argument."""
        return sorted(self._unplaced.get(model, ()))

    def _wrap_constructor(self, kind: type) -> None:
        self._wrapped.add(kind)
        if not inspect.isfunction(own := vars(kind).get("__init__")):
            return
        names = [*inspect.signature(own).parameters.values()][1:]
        positions = [each.name for each in names if each.kind is each.POSITIONAL_OR_KEYWORD]
        known = {each.name for each in names if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)}

        @functools.wraps(own)
        def __init__(model: BaseAlgorithm, /, *args: object, **kwargs: object) -> None:
            given = [*args]
            if not CHECKING.get():
                unplaced = self._unplaced.setdefault(model, set(self._texts))
                for name in unplaced & known:
                    unplaced.remove(name)
                    if name in positions[: len(given)]:
                        given[positions.index(name)] = value_of(self._texts[name])
                    else:
                        kwargs[name] = value_of(self._texts[name])
            own(model, *given, **kwargs)

        kind.__init__ = __init__  # type: ignore[misc]

    def _wrap_loading(self) -> None:
        """`load` writes the archive's settings over the constructor's, and then sets the model up."""
        own: Callable[..., BaseAlgorithm] = vars(BaseAlgorithm)["load"].__func__

        @functools.wraps(own)
        def load(kind: type, /, *args: object, **kwargs: object) -> BaseAlgorithm:
            constructors = (
                vars(base)["__init__"] for base in kind.__mro__ if base in self._wrapped and "__init__" in vars(base)
            )
            known = {name for each in constructors for name in inspect.signature(each).parameters} - {"policy", "env"}
            settings = {name: value_of(text) for name, text in self._texts.items() if name in known}
            return own(kind, *args, **kwargs | settings)

        BaseAlgorithm.load = classmethod(load)  # type: ignore[assignment]
