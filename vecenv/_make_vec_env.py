"""One call from an environment's name to a vector environment."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal

import gymnasium as gym
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv

from vecenv._auto import auto_backend
from vecenv._backend import Backend
from vecenv._dummy_vec_env import DummyVecEnv
from vecenv._recipe import Recipe, Wrapper

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    _VecEnv = TypeVar("_VecEnv", bound=VecEnv, default=Backend)


def make_vec_env(
    env_id: str | Callable[..., gym.Env],
    n_envs: int = 1,
    seed: int | None = None,
    start_index: int = 0,
    monitor_dir: str | None = None,
    wrapper_class: Callable[[gym.Env], gym.Env] | None = None,
    env_kwargs: dict[str, Any] | None = None,
    vec_env_cls: "Callable[..., _VecEnv] | Literal['auto'] | None" = None,
    vec_env_kwargs: dict[str, Any] | None = None,
    monitor_kwargs: dict[str, Any] | None = None,
    wrapper_kwargs: dict[str, Any] | None = None,
    *,
    in_evaluation: bool = False,
    train_wrappers: Sequence[Wrapper] = (),
    eval_wrappers: Sequence[Wrapper] = (),
) -> "_VecEnv":
    """Build `n_envs` monitored environments. The positional arguments are those of SB3's function.

    :param env_id: a Gymnasium id, or a factory. A factory with an `in_evaluation` parameter is given that.
    :param env_kwargs: for the factory. Each environment gets a copy of its own.
    :param vec_env_cls: a backend (default `DummyVecEnv`), or "auto" for the one that should be fastest.
        On Linux, "auto" times a few steps in a forked copy of environment 0. Name a backend to avoid that.
    :param in_evaluation: whether this is the evaluation environment of the recipe.
    :param train_wrappers: applied after `wrapper_class`, in order, unless `in_evaluation`.
    :param eval_wrappers: applied after `wrapper_class`, in order, if `in_evaluation`.
    :return: the backend, seeded with `seed` for its next `reset()`.
    """
    if n_envs < 1:
        raise ValueError(f"n_envs must be at least 1, not {n_envs}.")
    build: Any = auto_backend if vec_env_cls == "auto" else vec_env_cls or DummyVecEnv
    if isinstance(build, str):
        raise ValueError(f'vec_env_cls must be a class such as SubprocVecEnv, or "auto", not {vec_env_cls!r}.')
    wrappers: list[tuple[Wrapper, dict[str, Any]]] = [(wrapper_class, wrapper_kwargs or {})] if wrapper_class else []
    wrappers += [(wrapper, {}) for wrapper in (eval_wrappers if in_evaluation else train_wrappers)]
    env_fns = [
        Recipe(
            env_id, env_kwargs or {}, rank, seed, in_evaluation, Monitor, monitor_dir, monitor_kwargs or {}, wrappers
        )
        for rank in range(start_index, start_index + n_envs)
    ]
    venv = build(env_fns, **(vec_env_kwargs or {}))
    venv.seed(seed)
    return venv
