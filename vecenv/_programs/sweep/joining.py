"""What each process of a run does as it starts, before anything has imported SB3."""

import os
import signal
from typing import Any

from vecenv._engine.process.orphans import signal_at_parents_death
from vecenv._program import PROGRAM
from vecenv._programs.sweep.accesses import Recorder
from vecenv._programs.sweep.records import Assignment


def join(assignment: dict[str, Any]) -> None:
    Recorder(Assignment(**assignment)).start()
    if PROGRAM.resumed_process == os.getpid():
        signal_at_parents_death(signal.SIGTERM)
