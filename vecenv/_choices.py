"""What has been chosen for the whole program, for the parts of vecenv that act on it."""

import shlex
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Program:
    installed: bool = False
    #: Whether `vecenv run` started it. It was then written for SB3, whose workers run the script's top level.
    is_unedited: bool = False
    fused: bool = False
    profile: bool = False
    #: The folder of `--resume`, the names after `--ignore`, and the process that they are for.
    resume: str | None = None
    ignore: list[str] = field(default_factory=list)
    resumed_process: int | None = None
    #: In a run of `vecenv sweep`, the fields of its `Assignment`.
    sweep: dict[str, Any] | None = None
    #: What is said at the end, each once.
    reports: dict[str, None] = field(default_factory=dict)

    @property
    def is_resumed_by_command(self) -> bool:
        """Whether it runs under `vecenv run --resume`. Errors then name that command's flags."""
        return self.is_unedited and self.resume is not None


PROGRAM = Program()


def how_to_ignore(names: list[str]) -> str:
    """What the user is to pass, so that a run does without these."""
    if PROGRAM.is_resumed_by_command:
        return " ".join(f"--ignore {shlex.quote(name)}" for name in names)
    return f"ignore={names}"


def checked_names(ignore: Collection[str]) -> list[str]:
    if isinstance(ignore, str) or not all(isinstance(name, str) for name in ignore):
        raise TypeError(f'ignore is a list of names, such as ["Task.port"], not {ignore!r}.')
    return list(ignore)
