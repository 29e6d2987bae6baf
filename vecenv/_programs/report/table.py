"""For each metric, each group's final value, with its interval and its difference from the first group's."""

import csv
import io
import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from vecenv._files.writing import replace_file
from vecenv._programs.report import intervals
from vecenv._programs.report.curves import EVALUATION, RETURN, WINDOW
from vecenv._programs.report.groups import Group
from vecenv._programs.report.intervals import Interval
from vecenv._programs.report.runs import BEST_SCORE, SCORE

#: For each kind of return: its name in the JSON, its heading, and what it is.
RETURNS = {
    RETURN: ("training", "Final return", f"the mean of its last {WINDOW} episodes of training"),
    EVALUATION: ("evaluation", "Final return", "that of its last evaluation"),
    SCORE: ("fresh", "Final return", "its score on fresh episodes"),
    BEST_SCORE: ("best", "Best model's return", "that model's score on fresh episodes, with the final statistics"),
}


@dataclass
class Row:
    """Only finished runs count. These are the names in the JSON."""

    name: str
    runs: int
    steps: int | None
    mean: float | None
    interval: Interval | None
    difference: float | None
    difference_interval: Interval | None
    best: str | None
    returns: list[float]
    failed: list[dict[str, str | None]]
    unfinished: list[str]
    environment: str | None


class Table:
    def __init__(self, groups: Sequence[Group], metric: str) -> None:
        self.metric, self.rows, self.notes = metric, list[Row](), list[str]()
        self.kind, self.heading, meaning = RETURNS.get(metric, (metric, metric, "the last that it has logged"))
        self.notes.append(f"A run's {self.heading.lower() if metric in RETURNS else metric} is {meaning}.")
        self.groups = [group for group in groups if self._has_a_row(group)] or list(groups)
        if others := [group.name for group in groups if not any(group is each for each in self.groups)]:
            self.notes.append(f"These have no {metric}: {', '.join(others)}.")
        self._has_many_environments = len({group.env_id for group in groups} - {None}) > 1
        for group in self.groups:
            self.rows.append(self._row_of(group))
        if any(row.difference is not None for row in self.rows):
            where = " on the same environment" if self._has_many_environments else ""
            self.notes.append(f"Differences are from the first group{where}.")

    def _has_a_row(self, group: Group) -> bool:
        return any(run.record is not None or run.error or self.metric in run.curves for run in group.runs)

    def environment_of(self, group: Group) -> str | None:
        return group.env_id if self._has_many_environments else None

    def _row_of(self, group: Group) -> Row:
        finished = [run for run in group.runs if run.state == "finished"]
        finals = [float(run.curves[self.metric].values[-1]) if self.metric in run.curves else None for run in finished]
        for run, final in zip(finished, finals):
            # Such a run is often the worst, so the mean of the others would flatter.
            if final is None or not math.isfinite(final):
                lack = "has finished no episode" if self.metric == RETURN else f"has no {self.metric}"
                self.notes.append(
                    f"{group.name} has no mean, since {run.path} {lack if final is None else f'ends with {final}'}."
                )
                finals = []
                break
        values, environment = [each for each in finals if each is not None], self.environment_of(group)
        first = next((row.returns for row in self.rows if row.environment == environment), [])
        return Row(
            name=group.name,
            runs=len(finished),
            steps=round(statistics.fmean(run.steps for run in finished)) if finished else None,
            mean=statistics.fmean(values) if values else None,
            interval=intervals.of_mean(values),
            difference=statistics.fmean(values) - statistics.fmean(first) if values and first else None,
            difference_interval=intervals.of_difference(values, first),
            best=str(finished[values.index(max(values))].path) if values else None,
            returns=values,
            failed=[{"folder": str(run.path), "error": run.error} for run in group.runs if run.state == "failed"],
            unfinished=[str(run.path) for run in group.runs if run.state == "unfinished"],
            environment=environment,
        )

    def cells(self) -> list[list[str]]:
        """The headings, and then a row for each group."""
        largest = max([abs(row.mean) for row in self.rows if row.mean] or [1])
        decimals = min(max(3 - math.floor(math.log10(largest)), 2 if self._has_many_environments else 0), 8)

        def number(value: float | None, sign: str = "") -> str:
            return "" if value is None else f"{value:{sign},.{decimals}f}"

        def span(interval: Interval | None, sign: str = "") -> str:
            return f"{number(interval[0], sign)} to {number(interval[1], sign)}" if interval else ""

        last = "Best run" if self.metric in RETURNS else "Highest run"
        rows = [["Group", "Runs", "Steps", self.heading, "95% interval", "Difference", "95% interval", last]]
        for row, group in zip(self.rows, self.groups):
            runs = str(row.runs) if row.runs == len(group.runs) else f"{row.runs} of {len(group.runs)}"
            difference = number(row.difference, "+"), span(row.difference_interval, "+")
            rows.append(
                [
                    row.name,
                    runs,
                    f"{row.steps or 0:,}",
                    number(row.mean),
                    span(row.interval),
                    *difference,
                    row.best or "",
                ]
            )
        return rows if any(row[5] for row in rows[1:]) else [row[:5] + row[7:] for row in rows]

    def __str__(self) -> str:
        rows = self.cells()
        widths = [max(map(len, column)) for column in zip(*rows)]
        lines = [
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:-1], widths[1:-1]), row[-1]]) for row in rows
        ]
        return "\n".join([*map(str.rstrip, lines), "", *self.notes])


class Report:
    """:param metrics: none stands for the return."""

    def __init__(self, groups: list[Group], metrics: Sequence[str]) -> None:
        runs = [run for group in groups for run in group.runs]
        names = {name for run in runs for name in run.curves}
        if all(run.error and run.record is None for run in runs):
            raise ValueError(" ".join(f"{run.path}: {run.error}" for run in runs[:5]))
        finished = [run for run in runs if run.state == "finished"]
        #: Those of the figure.
        self.metrics = list(dict.fromkeys(metrics)) or [
            EVALUATION if RETURN not in names and EVALUATION in names else RETURN
        ]
        for name in (name for name in self.metrics if name not in names and (metrics or runs[0].record is None)):
            raise ValueError(f"No run has {name}. Give --metric one of these: {', '.join(sorted(names))}.")
        tabled = self.metrics
        if not metrics and finished and all(SCORE in run.curves for run in finished):
            tabled = [name for name in (SCORE, BEST_SCORE) if name in names]
        self.groups, self.tables = groups, [Table(groups, name) for name in tabled]
        places = {run.record["scored_on"] for run in runs if run.record and "scored_on" in run.record}
        self.notes = [
            "Steps are the mean for a run.",
            *(f"Fresh episodes were played on {each}." for each in sorted(places)),
        ]
        self.notes += dict.fromkeys(note for group in groups for note in group.notes)
        for run in runs:
            self.notes += [f"{run.path}: {note}." for log in run.logs.values() for note in log.notes]
            if run.state == "failed":
                self.notes.append(f"Failed: {run.path}: {run.error}")
            elif run.state == "unfinished":
                cause = "Much shorter than the others" if run.record is None else "Unfinished"
                self.notes.append(f"{cause}: {run.path}, at {run.steps:,} steps")
            elif run.record and "unscored" in run.record:
                self.notes.append(f"Not scored: {run.path}: {run.record['unscored']}")

    def as_json(self) -> dict[str, object]:
        rows = {table.metric: [*map(asdict, table.rows)] for table in self.tables}
        notes = [*(note for table in self.tables for note in table.notes), *self.notes]
        return {
            "groups": rows[self.tables[0].metric],
            "final_return": self.tables[0].kind,
            "metrics": rows,
            "notes": notes,
        }

    def __str__(self) -> str:
        return "\n".join(["\n\n".join(map(str, self.tables)), *self.notes])


def _as_text(cell: str) -> str:
    """A spreadsheet would take any other for a formula, a number or a date."""
    return cell if cell[:1].isalpha() or cell[:1] in "_/" else f"'{cell}"


def write_csv(report: Report, path: Path) -> None:
    writer = csv.writer(text := io.StringIO())
    writer.writerow(["group", "environment", "run", "state", "metric", "step", "value"])
    for metric in dict.fromkeys([*report.metrics, *(table.metric for table in report.tables)]):
        for group, run in [(each, run) for each in report.groups for run in each.runs if metric in run.curves]:
            names = [*map(_as_text, (group.name, group.env_id or "", str(run.path), run.state, metric))]
            writer.writerows([*names, int(step), float(value)] for step, value in zip(*run.curves[metric]))
    replace_file(path, text.getvalue().encode("utf-8-sig", "replace"))
