"""Imports that wait until they are needed: public names, and optional extras."""

import importlib
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any


def lazy_exports(package: str, homes: Mapping[str, str]) -> Callable[[str], Any]:
    """Return a module `__getattr__` that imports each name from its home on first use.

    Importing anything from SB3 imports torch, which workers and `vecenv --help` must not pay for.
    """

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        value = getattr(importlib.import_module(homes[name], package), name)
        setattr(sys.modules[package], name, value)
        return value

    return find


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'{purpose} needs {module}, which is not installed. Run: pip install "vecenv[{extra}]"', name=module
        ) from error


class _Absent:
    """Has no instances."""


def contrib_class(module: str, name: str) -> Any:
    """Return a class of sb3-contrib without importing that. Until it is imported, nothing is an instance."""
    return vars(sys.modules.get(f"sb3_contrib.{module}", sys)).get(name, _Absent)


def maskable_policy_class() -> Any:
    return contrib_class("common.maskable.policies", "MaskableActorCriticPolicy")
