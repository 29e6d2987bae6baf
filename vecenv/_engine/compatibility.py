"""What kind of environment this is: whether it may share a process, and whether it has old Gym's API."""

from typing import Any

import gymnasium as gym

from vecenv._engine.failures import ContractError

_KNOWN_ENVS = ("gymnasium.envs.", "ale_py.")
_KNOWN_WRAPPERS = ("gymnasium.wrappers.", "stable_baselines3.common.", "vecenv.")
_PORTING = (
    "Port it to Gymnasium's API, in which reset() returns (observation, info) and step() returns (observation, "
    "reward, terminated, truncated, info), or wrap it in shimmy.GymV21CompatibilityV0(env=env)."
)


def is_packable(env: gym.Env) -> bool:
    """Whether `env` is known to keep no process-wide state and to wait on nothing."""
    if env.render_mode == "human":
        return False
    while isinstance(env, gym.Wrapper):
        if not type(env).__module__.startswith(_KNOWN_WRAPPERS):
            return False
        env = env.env
    return type(env).__module__.startswith(_KNOWN_ENVS)


def as_gymnasium(env: Any) -> gym.Env:
    """Return `env`, through shimmy if it is a legacy `gym.Env`."""
    if isinstance(env, gym.Env):
        return env
    from stable_baselines3.common.vec_env.patch_gym import _patch_env

    return _patch_env(env)


def wrong_count(method: str, result: Any, expected: int) -> ContractError:
    """The error for a `step` or `reset` that returned too few values."""
    got = f"{len(result)} values" if isinstance(result, tuple) else f"one {type(result).__name__}"
    return ContractError(f"returned {got} from {method}, where {expected} values are expected. {_PORTING}")


def explain_old_api(error: Exception) -> Exception:
    """A wrapper such as Monitor meets old Gym's four values before the shard does."""
    if type(error) is ValueError and "(expected 5, got 4)" in str(error):
        explained = ContractError(f"returned 4 values from step(), where 5 values are expected. {_PORTING}")
        explained.__cause__ = error
        return explained
    return error
