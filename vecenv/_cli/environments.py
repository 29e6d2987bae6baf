"""Environments as they are named on the command line."""

import importlib
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import gymnasium as gym


def find_env(name: str) -> str | Callable[..., gym.Env]:
    """Return a registered id, or the factory that `module:function` names."""
    module_name, _, attribute = name.rpartition(":")
    if module_name:
        sys.path.insert(0, os.getcwd())  # as `python -m` has it
        factory = getattr(importlib.import_module(module_name), attribute, None)
        if callable(factory):
            return factory
        if attribute not in gym.registry:
            raise ValueError(f"{module_name} has no function {attribute!r}, and registers no environment of that name.")
        return name
    if name.startswith("ALE/") or "NoFrameskip" in name:
        with suppress(ImportError):
            importlib.import_module("ale_py")
    try:
        gym.spec(name)
    except gym.error.Error as error:
        raise ValueError(f"{error} Give a registered id, or module:function.") from None
    return name


def make_env(name: str, env_kwargs: dict[str, Any], **options: Any) -> gym.Env:
    """Build the environment of that name. A factory is not given `options`."""
    env = find_env(name)
    return env(**env_kwargs) if callable(env) else gym.make(env, **options | env_kwargs)
