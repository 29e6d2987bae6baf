"""`--resume`: hands each call of `learn`, and each save of a model, to the program's `Launch`."""

import atexit
import functools
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from stable_baselines3.common.base_class import BaseAlgorithm

from vecenv._errors import say
from vecenv._program import PROGRAM
from vecenv._programs.wrapping import algorithm_classes, wrap
from vecenv.wrappers._vec_normalize import VecNormalize

if TYPE_CHECKING:
    from vecenv.serialize._resuming.program.launch import Launch

Method = Callable[..., object]
#: None until SB3 is imported, in any other process, and if the folder cannot be written.
launch: "Launch | None" = None
_is_due = True
_say_once = functools.cache(say)


def start_anew() -> None:
    """For a notebook's cell that is run again: its calls count from the first."""
    global launch, _is_due
    if launch:
        launch.close()
    launch, _is_due = None, True


def wrap_what_is_new() -> None:
    global _is_due
    for kind in algorithm_classes():
        wrap(kind, "learn", _learn)
        wrap(kind, "save", _save)
        wrap(kind, "save_replay_buffer", _save_replay_buffer)
    wrap(VecNormalize, "save", _save)
    if _is_due and PROGRAM.resumed_process == os.getpid():
        _is_due = False
        _start()


def _start() -> None:
    global launch
    from vecenv.serialize._resuming.program.launch import Launch

    try:
        launch = Launch(Path(str(PROGRAM.resume)), PROGRAM.ignore)
    except (RuntimeError, ValueError) as error:
        if not PROGRAM.is_unedited:
            raise
        raise SystemExit(f"vecenv run: error: {error}") from None
    except OSError as error:
        _say_once(f"This run cannot be saved: {str(error).rstrip('.')}. It trains all the same.")
    else:
        atexit.register(launch.close)


def _learn(model: BaseAlgorithm, stock: Method, arguments: dict[str, object]) -> object:
    if PROGRAM.resumed_process != os.getpid() or threading.current_thread() is not threading.main_thread():
        _say_once("A model that learns in another process or thread than the program's first cannot be resumed.")
    elif launch and "total_timesteps" in arguments:
        return launch.learn(model, stock, arguments)
    return stock(**arguments)


def _save(saved: object, stock: Method, arguments: dict[str, object]) -> object:
    return _save_to(stock, arguments, *(("path", ".zip") if isinstance(saved, BaseAlgorithm) else ("save_path", "")))


def _save_replay_buffer(model: BaseAlgorithm, stock: Method, arguments: dict[str, object]) -> object:
    return _save_to(stock, arguments, "path", ".pkl", vars(model).get("replay_buffer"))


def _save_to(stock: Method, arguments: dict[str, object], name: str, suffix: str, buffer: object = None) -> object:
    if not (launch and name in arguments and PROGRAM.resumed_process == os.getpid()):
        return stock(**arguments)
    return launch.save(lambda path: stock(**{**arguments, name: path}), arguments[name], suffix, buffer)
