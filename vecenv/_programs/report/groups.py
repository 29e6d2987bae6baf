"""Finds the runs in the folders that a report is given, and the groups that they form."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vecenv._programs.report.monitor_files import is_monitor_file, read_run
from vecenv._programs.sweep import records

#: A final return, and each point of a curve, is the mean of this many episodes.
WINDOW = 100
_CURVE_POINTS = 400


@dataclass
class Run:
    folder: Path
    #: "finished", "unfinished" or "failed", and the error of the last.
    state: str
    error: str | None
    steps: int
    #: Over the last training episodes, and over fresh ones.
    last_mean: float | None
    score: float | None
    #: Timesteps in one row, and returns in the other.
    curve: np.ndarray
    env_id: str | None


@dataclass
class Group:
    name: str
    folder: Path
    runs: list[Run]


def read_groups(folders: Sequence[Path]) -> list[Group]:
    """In the order of `folders`."""
    groups: list[Group] = []
    for folder in folders:
        if not folder.is_dir():
            raise ValueError(f"There is no folder {folder}. Name those of sweeps, or those that hold Monitor files.")
        if not (found := [*_groups_in(folder)]):
            raise ValueError(
                f"{folder} holds no sweep and no Monitor file. Train with vecenv sweep, or give make_vec_env a "
                "monitor_dir."
            )
        groups += found
    counts = Counter(group.name for group in groups)
    for group in (each for each in groups if counts[each.name] > 1):
        group.name = str(group.folder) + f" ({group.name})" * (group.name != group.folder.name)
    return groups


def _groups_in(folder: Path) -> Iterator[Group]:
    if sweep := records.read(folder / records.SWEEP):
        for name, title in sweep["groups"].items():
            if runs := [*_run_folders(folder / name)]:
                yield Group(title, folder / name, [*map(_read_run, runs)])
        return
    if _is_run(folder):
        yield Group(_name_of(folder), folder, [_read_run(folder)])
        return
    by_parent: dict[Path, list[Path]] = defaultdict(list)
    for subfolder in _subfolders(folder):
        if (subfolder / records.SWEEP).exists():
            yield from _groups_in(subfolder)
            continue
        runs = [*_run_folders(subfolder)]
        if len(others := [run for run in runs if not _is_of_zoo(run)]) > 1:
            raise ValueError(
                f"{subfolder} has Monitor files in both {others[0]} and {others[1]}, so it is not one run. If it is a "
                f"group, name each group: vecenv report {folder}{os.sep}*. Otherwise keep only training's files there."
            )
        for run in runs:  # rl-zoo3 has a folder for each algorithm
            by_parent[run.parent if _is_of_zoo(run) else folder].append(run)
    for parent, paths in by_parent.items():
        by_env: dict[str | None, list[Run]] = defaultdict(list)
        found = [*map(_read_run, paths)]
        is_mixed = len({run.env_id for run in found} - {None}) > 1
        for each in found:
            by_env[each.env_id if is_mixed else None].append(each)
        for env_id, members in by_env.items():
            yield Group(_name_of(parent) + f" on {env_id}" * bool(env_id), parent, members)


def _name_of(folder: Path) -> str:
    return os.path.basename(os.path.abspath(folder))


def _subfolders(folder: Path) -> list[Path]:
    """With seed_2 before seed_10."""
    found = [each for each in folder.iterdir() if each.is_dir() and not each.name.startswith(".")]
    return sorted(found, key=lambda each: re.sub(r"\d+", lambda digits: digits[0].zfill(20), each.name))


def _is_run(folder: Path) -> bool:
    return _is_of_sweep(folder) or any(map(is_monitor_file, folder.iterdir()))


def _is_of_sweep(run: Path) -> bool:
    return (run / records.RUN).exists() and (run.resolve().parent.parent / records.SWEEP).exists()


def _is_of_zoo(run: Path) -> bool:
    return any(run.glob("*/args.yml"))


def _run_folders(folder: Path) -> Iterator[Path]:
    if folder.is_dir() and _is_run(folder):
        yield folder
    elif folder.is_dir():
        yield from (run for each in _subfolders(folder) if not each.is_symlink() for run in _run_folders(each))


def _read_run(folder: Path) -> Run:
    record: records.RunRecord = records.read(folder / records.RUN) if _is_of_sweep(folder) else {"state": "finished"}
    rows, env_id = read_run(sorted(filter(is_monitor_file, folder.iterdir())))
    steps, sums = rows[:, 1].cumsum(), np.concatenate([[0], rows[:, 0].cumsum()])
    ends = np.unique(np.linspace(1, len(rows), min(len(rows), _CURVE_POINTS)).round().astype(int))
    starts = np.maximum(ends - WINDOW, 0)
    curve = np.array([steps[ends - 1], (sums[ends] - sums[starts]) / (ends - starts)])
    last_mean, score = float(rows[-WINDOW:, 0].mean()) if len(rows) else None, record.get("score")
    state, error = record["state"], record.get("error")
    if state == "finished" and last_mean is None and not score:
        state, error = "failed", "It has no finished episode."
    n_steps = max(record.get("steps", 0), int(rows[:, 1].sum()))
    return Run(folder, state, error, n_steps, last_mean, score["mean"] if score else None, curve, env_id)
