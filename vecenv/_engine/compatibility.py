"""What kind of environment this is: whether it may share a process, and whether it has old Gym's API."""

import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FunctionType

import gymnasium as gym

from vecenv._code.modules import is_own
from vecenv._code.shadows import Shadow
from vecenv._data.members import members_of
from vecenv._engine.failures import ContractError

_KNOWN_ENVS = ("gymnasium.envs.", "ale_py.")
# Once rl-zoo3 is imported, `gym.make` uses its `TimeLimit` for every environment.
_KNOWN_WRAPPERS = ("gymnasium.wrappers.", "stable_baselines3.common.", "vecenv.", "rl_zoo3.gym_patches")
_SELF_CONTAINED_WRAPPERS = (
    *(f"gymnasium.wrappers.{name}" for name in ("atari_preprocessing", "common", "stateful_", "transform_")),
    "stable_baselines3.common.atari_wrappers",
    "vecenv.wrappers._hooks.count_frames",
)
_PORTING = (
    "Port it to Gymnasium's API, in which reset() returns (observation, info) and step() returns (observation, "
    "reward, terminated, truncated, info), or wrap it in shimmy.GymV21CompatibilityV0(env=env)."
)


def is_packable(env: gym.Env) -> bool:
    """Whether `env` is known to keep no process-wide state and to wait on nothing."""
    *of_wrappers, of_env = (type(member).__module__ for member in members_of(env))
    has_known_wrappers = all(module.startswith(_KNOWN_WRAPPERS) for module in of_wrappers)
    return env.render_mode != "human" and has_known_wrappers and of_env.startswith(_KNOWN_ENVS)


def is_known_task(source: object) -> bool:
    """Whether the id or class is Gymnasium's or ALE's own, with none of its methods replaced. Nothing is built."""
    if isinstance(source, str):
        if source.startswith("ale_py:") and importlib.util.find_spec("ale_py"):
            importlib.import_module("ale_py")  # which registers the games, as `gym.make` is about to have it do
        spec = gym.registry.get(source.removeprefix("ale_py:"))
        if spec is None or spec.additional_wrappers or spec.kwargs.get("render_mode") == "human":
            return False
        source = spec.entry_point
    if isinstance(source, str):
        module, _, name = source.partition(":")
        if module not in sys.modules:  # so nothing in it has been replaced
            return module.startswith(_KNOWN_ENVS)
        source = getattr(sys.modules[module], name, None)
    return _is_unchanged_class_of(source, _KNOWN_ENVS)


def is_self_contained_wrapper(wrapper: object) -> bool:
    """Whether it is a library's wrapper that writes no file and opens no window."""
    return _is_unchanged_class_of(wrapper, _SELF_CONTAINED_WRAPPERS)


def _is_unchanged_class_of(kind: object, modules: tuple[str, ...]) -> bool:
    if not (isinstance(kind, type) and kind.__module__.startswith(modules)):
        return False
    members = [each for owner in (*kind.__mro__, sys.modules[kind.__module__]) for each in vars(owner).values()]
    return not any(isinstance(each, FunctionType) and is_own(each) for each in members)


def as_gymnasium(env: object) -> gym.Env:
    """Return `env`, through shimmy if it is a legacy `gym.Env`."""
    if isinstance(env, gym.vector.VectorEnv):
        raise ContractError("is itself a vector environment. Use vecenv.NativeVecEnv(envs) for that.", TypeError)
    if isinstance(env, gym.Env):
        return env
    from stable_baselines3.common.vec_env.patch_gym import _patch_env

    return _patch_env(env)


def wrong_count(method: str, result: object, expected: int) -> ContractError:
    """The error for a `step` or `reset` that returned too few values."""
    got = f"{len(result)} values" if isinstance(result, tuple) else f"one {type(result).__name__}"
    return ContractError(f"returned {got} from {method}, where {expected} values are expected. {_PORTING}")


@contextmanager
def checking_step(env: gym.Env) -> Iterator[None]:
    """Check how many values the next step returns beneath the known wrappers, which would only fail to unpack them."""
    inner = env
    while isinstance(inner, gym.Wrapper) and type(inner).__module__.startswith(_KNOWN_WRAPPERS):
        inner = inner.env
    if inner is env:
        yield
        return

    def step(action: object) -> object:
        shadow.remove()  # before any of the user's code runs
        result = inner.step(action)
        if isinstance(result, tuple) and len(result) != 5:
            raise wrong_count("step()", result, 5)
        return result

    shadow = Shadow(inner, "step", step)
    try:
        yield
    finally:
        shadow.remove()
