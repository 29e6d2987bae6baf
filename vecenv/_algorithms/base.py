"""The fast methods that all algorithms have. Each takes the model, and the method of SB3 that it stands before."""

import os
from collections.abc import Callable
from contextlib import suppress
from inspect import Parameter, signature
from typing import TYPE_CHECKING, ClassVar

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, CallbackList
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.save_util import recursive_getattr
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv

from vecenv._algorithms.collection.lazy_locals import give_lazy_locals
from vecenv._algorithms.fast_paths import ATTRIBUTE, FastPaths, fast_paths_of, require_fused_extra
from vecenv._algorithms.lean.policy import Predict, RecurrentState
from vecenv._algorithms.methods import Before, HasFastMethods, put_fast_methods, show_stock_signature
from vecenv._algorithms.paths_taken import report_at_the_end
from vecenv._algorithms.spaces import check_spaces, keep_fractions
from vecenv._backends.dummy_vec_env import DummyVecEnv
from vecenv._backends.native.vec_env import as_vec_env
from vecenv._choices import PROGRAM
from vecenv._code.modules import Owner, owner_of
from vecenv._data.nested import leaves
from vecenv._data.types import Observations, PathLike
from vecenv._gate.checking import CHECKING
from vecenv._gate.read_only import is_read_only
from vecenv._gate.releases import is_library_code
from vecenv.wrappers._hooks.time_breakdown import TimeBreakdown
from vecenv.wrappers._transforms.flatten import ADVICE, helps_with


class ProgramsDefault:
    """What `install` has chosen, for a model that has not chosen itself."""

    def __get__(self, *_: object) -> bool:
        return PROGRAM.fused


def __init__(model: BaseAlgorithm, stock: Callable[..., None], *args: object, **kwargs: object) -> None:
    fast = fast_paths_of(model)
    if "fused" in kwargs:
        if not isinstance(fused := kwargs.pop("fused"), bool | np.bool_):
            raise TypeError(f"fused must be True or False, not {fused!r}.")
        if fused or fast.wants_fused:
            vars(model)["fused"] = bool(fused)
    if fast.wants_fused:
        require_fused_extra()
    with suppress(TypeError):  # SB3 says what is wrong with the arguments
        given = signature(stock).bind_partial(*args, **kwargs).arguments
        fast.device_is_auto = given.get("device", kwargs.get("device", "auto")) == "auto"
    try:
        stock(*args, **kwargs)
    except (AssertionError, RuntimeError, TypeError, ValueError) as error:
        if "action_space" in vars(model) and helps_with(model.observation_space, model.action_space):
            error.args = (
                f"{error}\nSB3 cannot train on {model.observation_space} with {model.action_space}. {ADVICE}",
            )
        raise
    if "action_space" in vars(model) and "policy" in vars(model):  # one that is being loaded may still play
        check_spaces(model.observation_space, model.action_space)


def _setup_model(model: BaseAlgorithm, stock: Callable[[], None]) -> None:
    fast = fast_paths_of(model)
    if fast.wants_fused and fast.algorithm and fast.device_is_auto:
        parts = leaves(model.observation_space).values()
        if not any(is_image_space(part, normalized_image=True) for part in parts):
            model.device = torch.device("cpu")
    stock()


def load(
    _: type, stock: Callable[..., BaseAlgorithm], path: PathLike, *args: object, **kwargs: object
) -> BaseAlgorithm:
    """Load an archive with SB3's own `load()`, which runs any code that it holds."""
    if isinstance(path, str | os.PathLike) and os.path.isdir(path) and not os.path.isfile(f"{os.fspath(path)}.zip"):
        raise IsADirectoryError(
            f"{path} is a folder. Open a checkpoint with vecenv.serialize.load_model to train on, or with "
            "load_policy to play."
        )
    model = stock(path, *args, **kwargs)
    for name in model._get_torch_save_params()[1]:  # SB3 has put these on the device that "auto" means to it
        with suppress(AttributeError):  # a subclass may name one that it has not made yet
            if isinstance(tensor := recursive_getattr(model, name), torch.Tensor):
                tensor.data = tensor.data.to(model.device)
    return model


def _wrap_env(
    _: type, stock: Callable[..., VecEnv], env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True
) -> VecEnv:
    env = as_vec_env(env)
    if any(len(path) > 1 for path in leaves(getattr(env, "observation_space", None))):  # type: ignore[arg-type]
        raise NotImplementedError(f"Nested observation spaces are not supported by SB3. {ADVICE}")
    wrapped = stock(env, verbose, monitor_wrapper)
    if isinstance(env, VecEnv) or PROGRAM.installed:  # then SB3 builds vecenv's backend itself
        return wrapped
    [monitored] = wrapped.unwrapped.envs  # type: ignore[attr-defined]
    return stock(DummyVecEnv([lambda: monitored]))


def learn(model: BaseAlgorithm, stock: Callable[..., BaseAlgorithm], *args: object, **kwargs: object) -> BaseAlgorithm:
    """Train with SB3's own `learn()`."""
    fast, was_interrupted = fast_paths_of(model), True
    fast.begin_learning()
    try:
        result, was_interrupted = stock(*args, **kwargs), False
        return result
    finally:
        fast.end_learning(was_interrupted)
        if PROGRAM.installed and not CHECKING.get():
            report_at_the_end(fast)


def _setup_learn(
    model: BaseAlgorithm, stock: Callable[..., tuple[int, BaseCallback]], *args: object, **kwargs: object
) -> tuple[int, BaseCallback]:
    check_spaces(model.observation_space, model.action_space)
    fast = fast_paths_of(model)
    given = dict(zip(("total_timesteps", "callback", "reset_num_timesteps"), args)) | kwargs
    fast.episodes.before_learning(goes_on=not given.get("reset_num_timesteps", True))
    total, callback = stock(*args, **kwargs)
    if fast.learning:
        fast.episodes.start_watching(fast.unobserved)
    if fast.learning and fast.wants_fused and not fast.unobserved:
        give_lazy_locals(callback)
    keep_fractions(vars(model).get("rollout_buffer"), model.get_vec_normalize_env())
    return total, callback


def _excluded_save_params(_: BaseAlgorithm, stock: Callable[[], list[str]]) -> list[str]:
    return [*stock(), "fused", ATTRIBUTE]


def _init_callback(
    model: BaseAlgorithm, stock: Callable[..., BaseCallback], *args: object, **kwargs: object
) -> BaseCallback:
    fast, callback = fast_paths_of(model), stock(*args, **kwargs)
    if PROGRAM.profile and not CHECKING.get():
        fast.breakdown = TimeBreakdown()
        callback = CallbackList([callback, stock(fast.breakdown)])
        callback.model = model  # its members are set up already
    fast.reconsider(fast.learning and not _has_own_code(model) and is_read_only(callback, model.env))
    return callback


def _has_own_code(model: BaseAlgorithm) -> bool:
    """Whether a subclass or a patch could look at the model while it learns."""
    kinds = type(model).__mro__
    if any(owner_of(kind) not in (Owner.VECENV, Owner.SB3, Owner.PYTHON) for kind in kinds):
        return True
    methods = (each for kind in kinds[:-1] for each in vars(kind).values() if callable(each))
    return not all(map(is_library_code, methods)) or any(callable(getattr(type(model), k, None)) for k in vars(model))


def train(model: BaseAlgorithm, stock: Callable[..., None], *args: int, **kwargs: int) -> None:
    """Update the policy with SB3's own `train()`, or with its fused form."""
    fast = fast_paths_of(model)
    fast.decided("train", fast.choose_train, stock)(*args, **kwargs)
    if not fast.unobserved:
        fast.copy_results_to_torch(may_wait=True)


def predict(
    model: BaseAlgorithm,
    stock: Predict,
    observation: Observations,
    state: RecurrentState = None,
    episode_start: np.ndarray | None = None,
    deterministic: bool = False,
    *args: np.ndarray | None,
    **kwargs: np.ndarray | None,
) -> tuple[np.ndarray, RecurrentState]:
    """Return the action for one observation or a batch, and `state`, exactly as SB3 does."""
    fast = fast_paths_of(model)
    result = fast.predictor(stock, deterministic)(observation, state, episode_start, deterministic, *args, **kwargs)
    if not fast.unobserved and fast.wants_fused:
        fast.copy_results_to_torch(may_wait=True)
    return result


class LeanAlgorithm(HasFastMethods, BaseAlgorithm):
    """Runs the `train()` of the class that follows it, with cheaper policies and optimizers beneath it."""

    _FAST_METHODS: ClassVar[list[Before]] = [
        __init__, _setup_model, load, _wrap_env, learn, _setup_learn, _excluded_save_params, _init_callback,
        train, predict,
    ]  # fmt: skip

    #: Whether to train on compiled kernels, which keep SB3's run up to rounding and not bit for bit.
    fused = ProgramsDefault()

    if TYPE_CHECKING:

        def __init__(self, *args: object, fused: bool = False, **kwargs: object) -> None: ...

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        if "_FAST_METHODS" in vars(cls):
            return put_fast_methods(cls, cls._FAST_METHODS)
        show_stock_signature(cls, "learn")
        show_stock_signature(cls, "predict")
        show_stock_signature(
            cls, "__init__", Parameter("fused", Parameter.KEYWORD_ONLY, default=False, annotation=bool)
        )

    @property
    def _fast(self) -> FastPaths:
        return fast_paths_of(self)


put_fast_methods(LeanAlgorithm, LeanAlgorithm._FAST_METHODS)
