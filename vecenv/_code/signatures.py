"""What a class or a function takes."""

import inspect
from collections.abc import Callable
from contextlib import suppress


def arguments_of(kind: type) -> set[str]:
    """The names of the parameters of its constructor, and of those of its bases."""
    constructors = (vars(base).get("__init__") for base in kind.__mro__)
    return {name for each in constructors if inspect.isfunction(each) for name in inspect.signature(each).parameters}


def parameters_of(make: Callable[..., object]) -> dict[str, inspect.Parameter]:
    """Empty if it has no signature."""
    with suppress(TypeError, ValueError):
        return dict(inspect.signature(make).parameters)
    return {}


def defaults_of(make: Callable[..., object]) -> dict[str, object]:
    return {name: each.default for name, each in parameters_of(make).items() if each.default is not each.empty}
