"""Has new workers compare their modules with the caller's, and gives them what the script has set."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from vecenv._engine import script_globals
from vecenv._engine.caller_state import CallerState
from vecenv._engine.protocol import InProcess
from vecenv._engine.scheduler import Scheduler
from vecenv._engine.worker import Worker

_T = TypeVar("_T")


def _ask(scheduler: Scheduler, workers: Sequence[Worker], function: Callable[..., _T], *args: object) -> list[_T]:
    answers = scheduler.ask({worker: InProcess(worker.indices, function, args) for worker in workers})
    return [answers[worker][0] for worker in workers]


def carry_settings(scheduler: Scheduler, workers: Sequence[Worker], state: CallerState) -> list[str]:
    """Settle `state.settings`, which later workers get at their start. Return the modules that were compared.

    :param workers: on this machine, and with no environments yet.
    """
    if not state.watched or not (modules := _ask(scheduler, workers[:1], script_globals.imported, state.watched)[0]):
        return []
    ours, fresh = (
        script_globals.fingerprint_modules(modules),
        _ask(scheduler, workers[:2], script_globals.fingerprint_modules, modules),
    )
    if len(fresh) == 1 and script_globals.differences(ours, fresh):
        workers[0].relaunch()  # it takes a second import to tell a setting from what each import makes for itself
        fresh += _ask(scheduler, workers, script_globals.fingerprint_modules, modules)
    if paths := script_globals.differences(ours, fresh, script_globals.assigned_since_import(modules)):
        state.settings = script_globals.pack(modules, paths, fresh[0])
        _ask(scheduler, workers, script_globals.apply, state.settings)
    return modules


def check_late_imports(
    scheduler: Scheduler, workers: Sequence[Worker], state: CallerState, compared: list[str]
) -> None:
    """Raise if a constructor has imported, by a name that it computed, a module in which the script set something."""
    own = set(filter(script_globals.is_own, state.watched)).difference(compared)
    if own and (late := _ask(scheduler, workers[:1], script_globals.imported, own)[0]):
        fresh = _ask(scheduler, workers[:2], script_globals.fingerprint_modules, late)
        if paths := script_globals.differences(script_globals.fingerprint_modules(late), fresh):
            raise ValueError(
                f"{script_globals.name_of(paths[0])} has another value in the workers, which only imported "
                f"{paths[0][0]} while they built their environments. Import it at the top of the environment's "
                "module."
            )
