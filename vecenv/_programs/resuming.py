"""`--resume`: hands each call of `learn`, and each save of a model, to the program's `Launch`."""

import functools
import os
import threading
from typing import Any

import torch
from stable_baselines3.common.base_class import BaseAlgorithm

from vecenv._algorithms.methods import BoundMethod
from vecenv._choices import PROGRAM
from vecenv._errors import say
from vecenv._files.file_events import Use, announce
from vecenv._programs import launching
from vecenv._programs.wrapping import algorithm_classes, before_outermost_call
from vecenv.wrappers._vec_normalize import VecNormalize

_say_once = functools.cache(say)
_torchs_save = torch.save


@functools.wraps(_torchs_save)
def _announced_save(obj: object, f: Any, *args: Any, **kwargs: Any) -> None:
    """torch writes to a path in native code, which raises no event."""
    announce(f, Use.EMPTY)
    _torchs_save(obj, f, *args, **kwargs)


def wrap_what_is_new() -> None:
    for kind in algorithm_classes():
        before_outermost_call(kind, "learn", _learn)
        before_outermost_call(kind, "save", _save)
        before_outermost_call(kind, "save_replay_buffer", _save_replay_buffer)
    before_outermost_call(VecNormalize, "save", _save)
    if torch.save is _torchs_save:
        torch.save = torch.serialization.save = _announced_save
    launching.begin_resuming_calls()


def _learn(model: BaseAlgorithm, stock: BoundMethod, arguments: dict[str, object]) -> object:
    if PROGRAM.resumed_process != os.getpid() or threading.current_thread() is not threading.main_thread():
        _say_once("A model that learns in another process or thread than the program's first cannot be resumed.")
    elif launching.launch and "total_timesteps" in arguments:
        return launching.launch.learn(model, stock, arguments)
    return stock(**arguments)


def _save(saved: object, stock: BoundMethod, arguments: dict[str, object]) -> object:
    if not isinstance(saved, BaseAlgorithm):
        return _save_to(stock, arguments, "save_path", "")
    if launching.launch and PROGRAM.resumed_process == os.getpid():
        launching.launch.note_origin(saved)
    return _save_to(stock, arguments, "path", ".zip")


def _save_replay_buffer(model: BaseAlgorithm, stock: BoundMethod, arguments: dict[str, object]) -> object:
    return _save_to(stock, arguments, "path", ".pkl", vars(model).get("replay_buffer"))


def _save_to(stock: BoundMethod, arguments: dict[str, object], name: str, suffix: str, buffer: object = None) -> object:
    launch = launching.launch
    if not (launch and name in arguments and PROGRAM.resumed_process == os.getpid()):
        return stock(**arguments)
    return launch.save(lambda path: stock(**{**arguments, name: path}), arguments[name], suffix, buffer)
