"""Tells whether an object is as SB3 or torch made it, and notices when that changes."""

import random
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from operator import is_
from types import FunctionType

import numpy as np
import torch
from torch import nn

from vecenv._gate import internals

# The last two supply the decorator with which torch marks a method as deprecated.
_LIBRARIES = ("stable_baselines3", "sb3_contrib", "torch", "typing_extensions", "warnings")
# The plain attributes of modules that a `Structure` depends on.
_SETTINGS = {"action_dist", "observation_space", "share_features_extractor", "use_sde", "normalize_images"}
_SETTINGS |= {"negative_slope", "alpha", "approximate", "min_val", "max_val", "start_dim", "end_dim"}
_AUTOCAST_BY_DEVICE = torch.__version__ >= "2.4"
#: For each class that was found to be stock: its tables of attributes, their contents then, and its methods' names.
_checked: dict[tuple[type, type], tuple[list[Mapping], list[dict], frozenset[str]]] = {}


class NotStock(Exception):
    """A fast path cannot stand in for some object. The message says why, and follows the word "because"."""


def is_library_code(function: object) -> bool:
    """Whether SB3 or torch defined the function. Unlike `__module__`, a decorator does not copy this."""
    return getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0] in _LIBRARIES


def check_stock(instance: object, base: type) -> None:
    """Raise `NotStock` unless `instance` has the methods of `base` as the library wrote them, but for `__init__`."""
    kind = type(instance)
    known = _checked.get((kind, base))
    if known is None or known[0] != known[1]:
        tables: list[Mapping] = [vars(each) for each in kind.__mro__[:-1]]
        known = _checked[kind, base] = tables, [*map(dict, tables)], _stock_methods(kind, base)
    if not known[2].isdisjoint(vars(instance)):
        raise NotStock(f"{kind.__name__}.{min(known[2].intersection(vars(instance)))} is overridden")


def is_stock(instance: object) -> bool:
    """Whether an object of one of the libraries' classes has no replaced method."""
    try:
        check_stock(instance, type(instance))
    except NotStock:
        return False
    return True


def _stock_methods(kind: type, base: type) -> frozenset[str]:
    if not issubclass(kind, base):
        raise NotStock(f"a {kind.__name__} stands in the place of a {base.__name__}")
    inherited = {name: value for each in base.__mro__[::-1] for name, value in vars(each).items()}
    for each in kind.__mro__[:-1]:
        for name, value in vars(each).items():
            if each in base.__mro__:
                replaced = isinstance(value, FunctionType) and not is_library_code(value)
            else:
                replaced = callable(inherited.get(name)) or isinstance(inherited.get(name), property | staticmethod)
            if replaced and name not in ("__init__", "__annotate_func__"):
                raise NotStock(f"{kind.__name__}.{name} is overridden")
    return frozenset(name for name, value in inherited.items() if isinstance(value, FunctionType))


def check_module(module: nn.Module, base: type, children: Iterable[str] | None = ()) -> None:
    """Raise `NotStock` unless calling `module` only runs the `forward` of `base`.

    :param children: the names of all its submodules, or None for a container.
    """
    check_stock(module, base)
    name, found = type(module).__name__, internals.children(module)
    if children is not None and found.keys() != set(children):
        raise NotStock(f"{name} has the submodules {sorted(found)}, where SB3's has {sorted(children)}")
    if any(internals.module_hooks(module)) or any(internals.global_module_hooks()):
        raise NotStock(f"{name} has a hook")
    if internals.is_compiled(module):
        raise NotStock(f"{name} is compiled")


def check_ambient_state() -> None:
    """Raise `NotStock` if a global setting of torch changes what its operations do."""
    if torch.is_autocast_enabled("cpu") if _AUTOCAST_BY_DEVICE else torch.is_autocast_cpu_enabled():
        raise NotStock("autocast is on")
    if torch.get_default_dtype() is not torch.float32:
        raise NotStock(f"torch's default dtype is {torch.get_default_dtype()}")
    if internals.operations_are_intercepted():
        raise NotStock("a torch mode, such as a default device, is on")


class Watch:
    """Notices within microseconds that a hook, a submodule, a parameter, a method or a setting of a policy changed."""

    def __init__(self, root: nn.Module) -> None:
        modules = list(root.modules())
        objects = [*modules, *(vars(each)["action_dist"] for each in modules if vars(each).get("action_dist"))]
        classes = {kind for each in objects for kind in type(each).__mro__[:-1]} - {nn.Module}
        hooks = [table for each in modules for table in internals.module_hooks(each)] + internals.global_module_hooks()
        parameters = [*map(internals.own_parameters, modules)]
        counted = [*map(vars, objects), *parameters, *hooks]
        self._empty, self._counted = [table for table in counted if not table], [*filter(None, counted)]
        self._sizes = [*map(len, self._counted)]
        self._compared = [*map(vars, classes), *filter(None, map(internals.children, modules))]
        self._contents = [*map(dict, self._compared)]
        places = [(vars(each), name) for each in modules for name in _SETTINGS.intersection(vars(each))]
        places += [(table, name) for table in parameters for name in table]
        self._holders, self._names = [holder for holder, _ in places], [name for _, name in places]
        self._values = [holder[name] for holder, name in places]

    def unchanged(self) -> bool:
        return (
            not any(self._empty)
            and self._sizes == [*map(len, self._counted)]
            and self._compared == self._contents
            and all(map(is_, self._values, map(dict.get, self._holders, self._names)))
        )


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
