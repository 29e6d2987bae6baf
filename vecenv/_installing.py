"""`install`: SB3's and sb3-contrib's modules hand out vecenv's classes and functions.

Only what is read from such a module changes. Its own globals stay, so the libraries' code still sees its own classes.
Nothing is imported here, since a program may set variables such as OMP_NUM_THREADS before it imports torch.
"""

import atexit
import importlib
import multiprocessing.spawn
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import FunctionType, ModuleType
from typing import Any

from vecenv._errors import warn

_LIBRARIES = ("stable_baselines3", "sb3_contrib")
_OF_SB3 = "A2C DDPG DQN PPO SAC TD3 DummyVecEnv SubprocVecEnv VecFrameStack VecNormalize make_atari_env make_vec_env"
#: For each name that is replaced, the module that has ours.
_HOMES = dict.fromkeys(_OF_SB3.split(), "vecenv")
_HOMES |= dict.fromkeys(["MaskablePPO", "QRDQN", "RecurrentPPO", "TQC", "TRPO"], "vecenv.contrib")
_SUSPENDED = ContextVar("suspended", default=False)


@dataclass
class Program:
    """What has been chosen for every model of this process."""

    installed: bool = False
    fused: bool = False
    profile: bool = False
    #: What is said at the end, each once.
    reports: dict[str, None] = field(default_factory=dict)


PROGRAM = Program()


def install(fused: bool = False) -> None:
    """Have SB3's and sb3-contrib's algorithms, backends, layers and `make_*` functions be vecenv's from now on.

    Call it before you import them. It warns of any that were imported already. At the program's end, standard error
    says which path each model took.

    :param fused: the default of every model that is built or loaded. One that cannot be fused trains as before.
    """
    if not isinstance(fused, bool):
        raise TypeError(f"fused must be True or False, not {fused!r}.")
    is_first = not PROGRAM.installed
    _replace_names(fused)
    if is_first and (missed := _imported_already()):
        warn(
            f"vecenv.install() came too late for {', '.join(missed)}, which are still the library's own. Call it "
            "before those imports."
        )


def _replace_names(fused: bool) -> None:
    PROGRAM.fused = fused
    if PROGRAM.installed:
        return
    PROGRAM.installed = True
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder())
    for name, module in list(sys.modules.items()):
        if _library_of(name) and type(module) is ModuleType:
            module.__class__ = _Redirecting
    prepare = multiprocessing.spawn.get_preparation_data
    multiprocessing.spawn.get_preparation_data = lambda name: {**prepare(name), "vecenv": _InAChild()}
    atexit.register(_report, os.getpid())


class _InAChild:
    """A spawned child unpickles this before it imports the program's script again."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _replace_names, (PROGRAM.fused,)


def _report(pid: int) -> None:
    if os.getpid() == pid:
        for report in PROGRAM.reports:
            print(f"vecenv: {report}", file=sys.stderr)


def _library_of(module: str) -> str | None:
    return library if (library := module.partition(".")[0]) in _LIBRARIES else None


def _is_replaced(value: Any) -> bool:
    is_named = issubclass(type(value), type | FunctionType) and value.__name__ in _HOMES
    return is_named and _library_of(str(value.__module__)) is not None


class _Redirecting(ModuleType):
    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        if name in _HOMES and _is_replaced(value) and not _SUSPENDED.get():
            return getattr(importlib.import_module(_HOMES[name]), name)
        return value


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        with stock_names():  # a library builds on its own classes
            super().exec_module(module)
        module.__class__ = _Redirecting


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if _library_of(name) else None
        if spec and spec.origin and type(spec.loader) is SourceFileLoader:
            spec.loader = _Loader(name, spec.origin)
        return spec


@contextmanager
def stock_names() -> Iterator[None]:
    """Within the block, this thread gets the libraries' own classes. Pickle needs that to write one's name."""
    token = _SUSPENDED.set(True)
    try:
        yield
    finally:
        _SUSPENDED.reset(token)


def _imported_already() -> list[str]:
    others = {
        name: module
        for name, module in list(sys.modules.items())
        if isinstance(module, ModuleType) and name.partition(".")[0] not in (*_LIBRARIES, "vecenv", "__mp_main__")
    }
    return [
        f"{name}.{key}"
        for name, each in others.items()
        for key, value in list(vars(each).items())
        if _is_replaced(value)
    ]
