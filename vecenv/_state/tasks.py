"""What makes an environment the task that it is: its attributes, its data, and the globals that its code uses."""

import enum
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from vecenv._files.writing import is_open_for_writing
from vecenv._state import contents
from vecenv._state.facts import Fact, facts_of_file
from vecenv._state.fingerprints import Fingerprinter
from vecenv._state.reach import Reach
from vecenv._state.walking import is_client


def task_fingerprinter(is_outside: Callable[[object], bool]) -> Fingerprinter:
    """The state of a generator is no part of a task."""
    return Fingerprinter(
        lambda value: "left out" if isinstance(value, contents.GENERATORS) or is_outside(value) else None, is_client
    )


class TaskAnalysis(Reach):
    """Has a fact for each value within reach, and for each data file that one names.

    :param folder: the run's.
    """

    def __init__(
        self,
        members: Mapping[str, object],
        is_outside: Callable[[object], bool],
        fingerprint: Fingerprinter,
        folder: str = os.curdir,
    ) -> None:
        super().__init__(members, is_outside)
        self.facts: dict[str, Fact] = {}
        of_files: dict[str, Fact] = {}
        for label, value, own in self.values:
            if isinstance(value, np.memmap) and value.filename:
                self.facts |= facts_of_file(label, value.filename, own)
            elif spellings := _as_a_path(value, folder):
                self.facts[label] = Fact(tuple(fingerprint(each).digest for each in spellings), own)
                # A file that it holds open for writing is its output, and no data.
                if os.path.isfile(value) and not (spellings[1] in self.written_files or is_open_for_writing(value)):
                    of_files |= facts_of_file(label, spellings[1], own)
            else:
                is_number = isinstance(value, int | float | np.integer | np.floating) and not isinstance(
                    value, enum.Enum
                )
                found = fingerprint(float(value) if is_number and abs(value) < 2**53 else value)
                self.may_hide_state |= found.has_unknown
                self.facts[label] = Fact((found.digest,), own)
        for label in self.arguments:
            self.facts[label] = self.facts[label]._replace(is_argument=True)
        self.facts |= of_files


def _as_a_path(value: Any, folder: str) -> tuple[str, ...]:
    """As it is, from the root, and from `folder`. Empty if it is no path."""
    is_string = issubclass(type(value), str)
    if issubclass(type(value), os.PathLike) or (is_string and (os.sep in value or os.path.exists(value))):
        with suppress(ValueError):  # no path after all, or one on another drive
            real = os.path.realpath(value)
            return os.fspath(value), real, os.path.relpath(real, folder)
    return ()
