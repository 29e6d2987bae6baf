"""What the script has set in its modules, for actors."""

from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

from vecenv._engine.caller_state import CallerState
from vecenv._engine.carrying import carry_settings
from vecenv._engine.process.transport import ProcessTransport
from vecenv._engine.scheduler import Scheduler


def state_for_actors(functions: Sequence[Callable[..., Any]]) -> CallerState:
    """Compare with an import on this machine: on another, what follows from paths or hardware would seem a setting."""
    state = CallerState(functions)
    if state.used:
        with closing(Scheduler(transport := ProcessTransport(functions, "spawn", None), 1, None)) as scheduler:
            scheduler.workers.append(transport.launch(range(1)))
            carry_settings(scheduler, scheduler.workers, state)
    return state
