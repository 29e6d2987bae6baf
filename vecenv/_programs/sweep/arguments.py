"""Puts a run's seed and settings in the place of those that the script gives its algorithms."""

import inspect
import weakref
from dataclasses import dataclass, field
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm

from vecenv._algorithms.methods import BoundMethod, put_before
from vecenv._algorithms.table import ALGORITHMS
from vecenv._code.modules import Owner, owner_of
from vecenv._code.signatures import arguments_of
from vecenv._engine.restarts import seed_for_life
from vecenv._programs.sweep.records import Assignment
from vecenv._programs.sweep.settings import value_of
from vecenv._programs.wrapping import algorithm_classes, before_outermost_call


@dataclass
class _Replaced:
    """What has been done to one model."""

    #: By name: the script's own value, and the model's attribute since.
    of_script: dict[str, object] = field(default_factory=dict)
    attributes: dict[str, object] = field(default_factory=dict)
    #: Whether the script has seeded it since.
    is_reseeded: bool = False


def _merged(of_script: object, value: object) -> object:
    if isinstance(of_script, dict) and isinstance(value, dict):
        return of_script | {key: _merged(of_script.get(key), each) for key, each in value.items()}
    return value


class Arguments:
    """The first constructor that has a name gets its value, and may then do with it what it likes."""

    def __init__(self, run: Assignment) -> None:
        self._run, self._names = run, [*run.settings, *([] if run.seed is None else ["seed"])]
        self._models: weakref.WeakKeyDictionary[BaseAlgorithm, _Replaced] = weakref.WeakKeyDictionary()
        #: The run's seeds, by the script's.
        self._seeds: dict[object, int | None] = {}
        self._wrapped: set[type] = set()
        self._is_loading = False
        put_before(BaseAlgorithm, "load", self._load)
        put_before(BaseAlgorithm, "__init_subclass__", self._init_subclass)
        put_before(BaseAlgorithm, "set_random_seed", self._set_random_seed)

    def wrap_what_is_new(self) -> None:
        for kind in algorithm_classes():
            before_outermost_call(kind, "_setup_model", self._setup_model)
            if kind.__name__ in ALGORITHMS:
                self._wrap_constructor(kind)

    def of_script(self, model: BaseAlgorithm) -> dict[str, object]:
        """The values that were replaced."""
        return self._models.get(model, _Replaced()).of_script

    def fault_of(self, model: BaseAlgorithm) -> str | None:
        """Why the model would not train with the run's values."""
        if not (replaced := self._models.get(model)):  # a copy
            return None
        for name in self._names:
            way_out = f"If the program takes it, put it among its arguments, as in --{name} {{{name}}}."
            if name not in replaced.of_script:
                return f"{type(model).__name__} has no argument {name}. Correct --set. {way_out}"
            is_set = replaced.attributes.get(name) != self._attribute(model, name)
            if is_set or (name == "seed" and replaced.is_reseeded):
                return f"The script sets the model's {name} after building it, which undoes the sweep's. {way_out}"
        return None

    def note_attributes(self, model: BaseAlgorithm) -> None:
        if replaced := self._models.get(model):
            replaced.attributes = {name: self._attribute(model, name) for name in self._names}

    @staticmethod
    def _attribute(model: BaseAlgorithm, name: str) -> object:
        value = vars(model).get(name)
        shown = value if isinstance(value, int | float | str) else id(value)
        return shown, id(vars(model).get("lr_schedule")) if name == "learning_rate" else None

    def _value_for(self, model: BaseAlgorithm, name: str, of_script: Any) -> object:
        self._models[model].of_script[name] = of_script
        if name != "seed":
            return _merged(of_script, value_of(self._run.settings[name]))
        # Models that the script seeds differently, or not at all, stay different.
        key = (len(self._seeds), 1) if of_script is None else (int(of_script), 0)
        return self._seeds.setdefault(key, seed_for_life(self._run.seed, *key) if self._seeds else self._run.seed)

    def _init_subclass(self, kind: type, stock: BoundMethod, /, **kwargs: object) -> None:
        stock(**kwargs)
        if owner_of(kind) not in (Owner.SB3, Owner.VECENV):
            self._wrap_constructor(kind)

    def _wrap_constructor(self, kind: type) -> None:
        if kind not in self._wrapped and inspect.isfunction(vars(kind).get("__init__")):
            self._wrapped.add(kind)
            put_before(kind, "__init__", self._construct)

    def _construct(self, model: BaseAlgorithm, stock: BoundMethod, /, *args: object, **kwargs: object) -> None:
        if self._is_loading:
            return stock(*args, **kwargs)
        parameters, given = inspect.signature(stock).parameters, list(args)
        positions = [name for name, each in parameters.items() if each.kind is each.POSITIONAL_OR_KEYWORD]
        replaced = self._models.setdefault(model, _Replaced())
        for name in self._names:
            if name not in parameters or name in replaced.of_script:
                continue
            if name in positions[: len(given)]:
                given[positions.index(name)] = self._value_for(model, name, given[positions.index(name)])
            else:
                default = parameters[name].default
                default = None if default is inspect.Parameter.empty else default
                kwargs[name] = self._value_for(model, name, kwargs.get(name, default))
        stock(*given, **kwargs)
        self._finish(model)

    def _finish(self, model: BaseAlgorithm) -> None:
        self.note_attributes(model)
        normalizer, of_script = vars(model).get("_vec_normalize_env"), self.of_script(model)
        if normalizer and "gamma" in of_script and normalizer.gamma == of_script["gamma"]:
            normalizer.gamma = vars(model)["gamma"]

    def _load(self, _: type, stock: BoundMethod, /, *args: object, **kwargs: object) -> BaseAlgorithm:
        self._is_loading = True
        try:
            return stock(*args, **kwargs)
        finally:
            self._is_loading = False

    def _setup_model(self, model: BaseAlgorithm, stock: BoundMethod, _: object) -> None:
        """`load` has just written the archive's settings over the constructor's."""
        if self._is_loading:
            replaced = self._models[model] = _Replaced()
            for name in arguments_of(type(model)).intersection(self._names, vars(model)):
                if name == "seed" and model.seed in self._seeds.values():  # this run has saved it
                    replaced.of_script[name] = model.seed
                else:
                    vars(model)[name] = self._value_for(model, name, vars(model)[name])
        stock()
        self._finish(model)

    def _set_random_seed(self, model: BaseAlgorithm, stock: BoundMethod, seed: int | None = None) -> None:
        replaced = self._models.get(model)
        if replaced and seed not in (None, vars(model).get("seed")):
            replaced.is_reseeded = True
        stock(seed)
