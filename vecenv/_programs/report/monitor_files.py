"""Reads the episodes in SB3's Monitor files, also after a spreadsheet has saved them again."""

import csv
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vecenv._files import naming

_COLUMNS = "r", "l", "t"


class Episodes(NamedTuple):
    #: A row for each: its return, its length, and the time at which it ended.
    rows: np.ndarray
    env_id: str | None


def is_monitor_file(path: Path) -> bool:
    return path.name.endswith("monitor.csv") and not path.name.startswith(".") and path.is_file()


def read_run(paths: Sequence[Path]) -> Episodes:
    """Those of several environments, in the order in which they ended."""
    parts = [*map(_read_file, paths)]
    if len(ids := {part.env_id for part in parts if part.env_id}) > 1:
        raise ValueError(
            f"{paths[0].parent} has Monitor files of {' and '.join(sorted(ids))}, so they are not of one run. Give "
            "each run a folder of its own."
        )
    rows = np.concatenate([np.empty((0, 3)), *(part.rows for part in parts)])
    return Episodes(rows[np.argsort(rows[:, 2], kind="stable")], min(ids, default=None))


def _read_file(path: Path) -> Episodes:
    with naming(path):
        text = path.read_text("utf-8-sig", "replace")
        if "\0" in text[:4] and text.strip("\0"):
            raise ValueError('it is UTF-16 text, or is damaged. Save it as "CSV UTF-8"')
        *lines, unended = text.replace("\0", "").split("\n")
        # SB3 ends each line, while a spreadsheet may not end the last. It shows by what it did to the first.
        if (
            lines
            and not re.fullmatch(r"#\{.*\}", lines[0])
            and len(lines) > 1
            and _n_cells(unended) >= _n_cells(lines[1])
        ):
            lines.append(unended)
        header = lines.pop(0) if lines and lines[0].lstrip('"').startswith("#") else ""
        if not lines:
            return Episodes(np.empty((0, 3)), None)
        rows = _numbers(lines, first_line=2 + bool(header))
    start, env_id = re.search(r't_start"*: *([\d.]+)', header), re.search(r'env_id"*: *"+([^"]+)', header)
    rows[:, 2] += float(start[1]) if start else 0
    return Episodes(rows, env_id[1] if env_id and env_id[1] != "None" else None)


def _n_cells(line: str) -> int:
    return len([cell for cell in re.split("[;\t]" if re.search("[;\t]", line) else ",", line) if cell])


def _numbers(lines: list[str], first_line: int) -> np.ndarray:
    """The line of names says what lies between two cells. Unless that is a comma, a comma is a decimal point."""
    separator = found[0] if (found := re.search("[,;\t]", lines[0])) else ","
    names = [name.strip() for name in next(csv.reader(lines[:1], delimiter=separator))]
    if not set(_COLUMNS) <= set(names):
        raise ValueError(f"it has the columns {', '.join(names):.80}, where a Monitor file has r, l and t")
    columns = [*map(names.index, _COLUMNS)]

    def parse(some: list[str]) -> np.ndarray:
        some = [line if separator == "," else line.replace(",", ".") for line in some if line.strip(' ,;\t"')]
        if not some:
            return np.empty((0, 3))
        rows = np.loadtxt(some, delimiter=separator, usecols=columns, ndmin=2, quotechar='"', comments=None)
        if not np.isfinite(rows).all() or (rows[:, 1] % 1).any() or (rows[:, 1] < 0).any():
            raise ValueError
        return rows

    try:
        return parse(lines[1:])
    except ValueError:
        for number, line in enumerate(lines[1:], first_line):
            try:
                parse([line])
            except ValueError:
                raise ValueError(
                    f"line {number} is {line!r:.80}, where r and t must be finite numbers and l a whole one. A "
                    "spreadsheet may have shown one as a date, or with its thousands apart"
                ) from None
        raise
