"""Puts the fast methods on SB3's algorithms, and vecenv's backends, layers and functions where SB3 has its own."""

import gc
import importlib
import os
import sys
from collections.abc import Iterator
from types import ModuleType

from stable_baselines3.common import env_util

from vecenv import _stock as sb3
from vecenv._algorithms.classes import speed_up_stock_class
from vecenv._algorithms.table import ALGORITHMS
from vecenv._backends.dummy_vec_env import DummyVecEnv
from vecenv._backends.make_vec_env import make_atari_env, make_vec_env
from vecenv._backends.subproc_vec_env import SubprocVecEnv
from vecenv._choices import PROGRAM
from vecenv._code.modules import Owner, owner_of
from vecenv._errors import warn
from vecenv._gate.releases import NotStock, check_class, check_function
from vecenv._programs import resuming
from vecenv.wrappers._vec_frame_stack import VecFrameStack
from vecenv.wrappers._vec_normalize import VecNormalize

#: By name: SB3's class or function, and vecenv's.
_PAIRS: dict[str, tuple[object, object]] = {
    ours.__name__: (vars(sb3 if isinstance(ours, type) else env_util)[ours.__name__], ours)
    for ours in (DummyVecEnv, SubprocVecEnv, VecFrameStack, VecNormalize, make_vec_env, make_atari_env)
}
_done: set[str] = set()


def replace_what_is_new() -> None:
    if not _done:
        _replace_backends_and_layers()
    for name, row in ALGORITHMS.items():
        if row.is_faster and name not in _done and row.module in sys.modules:
            _done.add(name)
            speed_up_stock_class(name)
    if PROGRAM.resume:
        resuming.wrap_what_is_new()
    if PROGRAM.sweep and PROGRAM.resumed_process == os.getpid():
        importlib.import_module("vecenv._programs.sweep.run_process").this_run().wrap_what_is_new()


def _replace_backends_and_layers() -> None:
    in_use = {} if PROGRAM.is_unedited else dict(_names_in_use())
    if in_use:
        warn(
            f"vecenv.install() came too late for {', '.join(in_use.values())}, which are still SB3's own. Call it "
            "before those imports."
        )
    for name, (stock, ours) in _PAIRS.items():
        try:
            if isinstance(stock, type):
                check_class(stock)
            else:
                check_function(stock)
        except NotStock as reason:
            PROGRAM.reports[f"{name}: SB3's own, because {reason}."] = None
            continue
        # SB3 finds a normalizer by `isinstance`, so it must go on knowing the class of one that a program has.
        if name not in in_use or not isinstance(stock, type):
            for module in _modules_of(Owner.SB3):
                if vars(module).get(name) is stock:
                    setattr(module, name, ours)


def _modules_of(*owners: Owner) -> list[ModuleType]:
    return [each for name, each in list(sys.modules.items()) if type(each) is ModuleType and owner_of(name) in owners]


def _names_in_use() -> Iterator[tuple[str, str]]:
    """Each of SB3's classes and functions that the program has imported, extended or built, and where."""
    names = {id(stock): name for name, (stock, _) in _PAIRS.items()}
    stock_normalizer = sb3.VecNormalize
    own_subclasses = [each for each in stock_normalizer.__subclasses__() if each is not VecNormalize]
    if own_subclasses or any(type(each) is stock_normalizer for each in gc.get_objects()):
        yield "VecNormalize", "a VecNormalize"
    for module in _modules_of(Owner.USER, Owner.KNOWN_LIBRARY, Owner.OTHER_LIBRARY):
        for key, value in list(vars(module).items()):
            if id(value) in names:
                yield names[id(value)], f"{module.__name__}.{key}"
