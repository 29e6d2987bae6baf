"""`install`: SB3 and sb3-contrib get faster as soon as they are imported, in this process and in its children.

Neither is imported here, since a program may set variables such as OMP_NUM_THREADS before it imports torch.
"""

import atexit
import importlib
import json
import os
import sys
from collections.abc import Collection, Mapping
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

from vecenv._choices import PROGRAM, checked_names
from vecenv._code.after_import import AfterImport
from vecenv._code.modules import Owner, owner_of
from vecenv._errors import say

#: The environment variable with the choices for a new interpreter, which `startup/sitecustomize.py` reads.
_VARIABLE = "VECENV_PROGRAM"
_INHERITED = "fused", "is_unedited", "resume", "resumed_process", "sweep"
_STARTUP = str(Path(__file__).with_name("startup"))


def install(fused: bool = False, resume: str | os.PathLike[str] | None = None, ignore: Collection[str] = ()) -> None:
    """Make SB3's and sb3-contrib's algorithms faster, and their backends, layers and `make_*` functions vecenv's.

    Call it before you import them. It warns of any backend or layer that is in use already, and leaves that as it is.
    At the program's end, standard error says which path each model took.

    :param fused: the default of every model that is built or loaded. One that cannot be fused trains as before.
    :param resume: a folder, as for `vecenv run --resume`. The calls of `learn` count from here, so to go on in a
        notebook, run this again and then the cells that build and train the models.
    :param ignore: names, as for `--ignore`.
    """
    if not isinstance(fused, bool):
        raise TypeError(f"fused must be True or False, not {fused!r}.")
    ignore = checked_names(ignore)
    activate({"fused": fused} | ({} if resume is None else resume_choices(resume, ignore)))


def resume_choices(folder: str | os.PathLike[str], ignore: Collection[str]) -> dict[str, object]:
    return {"resume": os.path.abspath(os.path.expanduser(folder)), "ignore": [*ignore], "resumed_process": None}


def environment_with(choices: dict[str, object], variables: Mapping[str, str] = os.environ) -> dict[str, str]:
    """The variables with which a new process of this interpreter calls `activate`, before it runs its program."""
    given = variables.get("PYTHONPATH")
    others = [each for each in given.split(os.pathsep) if each != _STARTUP] if given else []
    home = str(Path(__file__).parents[2])
    return {
        "PYTHONPATH": os.pathsep.join([_STARTUP, *others]),
        _VARIABLE: json.dumps({"prefix": sys.prefix, "home": home, "choices": choices}),
    }


def activate(choices: dict[str, object]) -> None:
    """:param choices: values for the fields of `PROGRAM`."""
    vars(PROGRAM).update(choices)
    PROGRAM.resumed_process = PROGRAM.resumed_process or os.getpid()
    os.environ.update(environment_with({name: vars(PROGRAM)[name] for name in _INHERITED}))
    if choices.get("resume"):
        importlib.import_module("vecenv._programs.launching").begin()
    if not PROGRAM.installed:
        PROGRAM.installed = True
        _HOOK.install()
        if PROGRAM.sweep:
            importlib.import_module("vecenv._programs.sweep.process_start").start(PROGRAM.sweep)
        atexit.register(_report, os.getpid())
    _replace_what_is_imported()


def _is_watched(spec: ModuleSpec) -> bool:
    return owner_of(spec.name) in (Owner.SB3, Owner.VECENV)


def _replace_what_is_imported(_: ModuleType | None = None) -> None:
    """It waits for vecenv's own modules too, since any of them may be what imports SB3."""
    if not _HOOK.unfinished and "PPO" in vars(sys.modules.get("stable_baselines3") or sys):
        _HOOK.unfinished += 1
        try:
            importlib.import_module("vecenv._programs.replacing").replace_what_is_new()
        finally:
            _HOOK.unfinished -= 1


def _report(pid: int) -> None:
    if os.getpid() == pid:
        for report in PROGRAM.reports:
            say(report)


_HOOK = AfterImport(_is_watched, _replace_what_is_imported)
