"""An environment as the list of its wrappers and itself."""

from typing import Any

import gymnasium as gym


def members_of(env: gym.Env) -> list[Any]:
    """Return the wrappers, outermost first, and then the environment."""
    return [env, *members_of(env.env)] if isinstance(env, gym.Wrapper) else [env]


def named_members(env: gym.Env) -> dict[str, Any]:
    """By the names of their classes."""
    found: dict[str, Any] = {}
    for member in members_of(env):
        found[unique(type(member).__name__, found)] = member
    return found


def unique(name: str, taken: Any) -> str:
    return unique(f"{name}'", taken) if name in taken else name
