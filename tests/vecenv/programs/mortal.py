"""Imported by a program, it has a run save before each rollout, and signals the process as `KILL` says.

That variable has a signal's name, a count, and the end of a file's name: the signal comes at that rename onto it.
"""

import os
import signal
import sys

from vecenv.serialize._resuming import call as calls

calls._SAVE_SECONDS, calls._SAVE_SHARE = 0, float("inf")


def _count_down(event, arguments):
    if event == "os.rename" and "KILL" in os.environ:
        name, count, end = os.environ["KILL"].split()
        if str(arguments[1]).endswith(end):
            os.environ["KILL"] = f"{name} {int(count) - 1} {end}"  # which a run does not save
            if count == "1":
                os.kill(os.getpid(), getattr(signal, name))


sys.addaudithook(_count_down)
