"""A file of JSON rows, to which several processes append, and in which a kill spoils one row at most."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any


def append_row(path: Path, *row: object) -> None:
    with open(path, "ab") as file:
        file.write(f"\n{json.dumps(row)}".encode())


def append_row_if_possible(path: Path, *row: object) -> None:
    """For a row that can be missed, where a full disk must not end the program."""
    with suppress(OSError):
        append_row(path, *row)


def rows_in(content: bytes) -> list[list[Any]]:
    rows = []
    for line in content.splitlines():
        with suppress(ValueError):  # a kill has cut it
            rows.append(json.loads(line))
    return rows


def read_rows(path: Path) -> list[list[Any]]:
    """Empty if there is no such file."""
    return rows_in(path.read_bytes()) if path.exists() else []
