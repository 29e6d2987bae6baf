"""Each group's final return, with its interval and its difference from the first group's."""

import math
import statistics
from dataclasses import asdict, dataclass

from vecenv._programs.report import intervals
from vecenv._programs.report.groups import WINDOW, Group, Run
from vecenv._programs.report.intervals import Interval

_HEADINGS = "Group", "Runs", "Steps", "Final return", "95% interval", "Difference", "95% interval", "Best run"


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


class Table:
    def __init__(self, groups: list[Group]) -> None:
        self.groups = groups
        finished = [run for group in groups for run in group.runs if run.state == "finished"]
        self._uses_scores = bool(finished) and all(run.score is not None for run in finished)
        self.rows: list[Row] = []
        for group in groups:
            self.rows.append(self._row_of(group))

    def _final_return(self, run: Run) -> float | None:
        return None if run.state != "finished" else run.score if self._uses_scores else run.last_mean

    def _row_of(self, group: Group) -> Row:
        counted = [(final, run) for run in group.runs if (final := self._final_return(run)) is not None]
        returns, first = [final for final, _ in counted], self.rows[0].returns if self.rows else []
        return Row(
            name=group.name,
            runs=len(returns),
            steps=round(statistics.fmean(run.steps for _, run in counted)) if counted else None,
            mean=statistics.fmean(returns) if returns else None,
            interval=intervals.of_mean(returns),
            difference=statistics.fmean(returns) - statistics.fmean(first) if returns and first else None,
            difference_interval=intervals.of_difference(returns, first),
            best=str(max(counted, key=lambda each: each[0])[1].folder) if counted else None,
            returns=returns,
            failed=[{"folder": str(run.folder), "error": run.error} for run in group.runs if run.state == "failed"],
            unfinished=[str(run.folder) for run in group.runs if run.state == "unfinished"],
        )

    @property
    def _measure(self) -> str:
        return (
            "its score on fresh episodes"
            if self._uses_scores
            else f"the mean of its last {WINDOW} episodes of training"
        )

    def as_json(self) -> dict[str, object]:
        return {"groups": [*map(asdict, self.rows)], "final_return": "fresh" if self._uses_scores else "training"}

    def cells(self) -> list[list[str]]:
        """The headings, and then a row for each group. One group has no differences."""
        largest = max([abs(row.mean) for row in self.rows if row.mean] or [1])
        decimals = min(max(3 - math.floor(math.log10(largest)), 0), 8)

        def number(value: float | None, sign: str = "") -> str:
            return "" if value is None else f"{value:{sign},.{decimals}f}"

        def span(interval: Interval | None, sign: str = "") -> str:
            return f"{number(interval[0], sign)} to {number(interval[1], sign)}" if interval else ""

        rows = [
            [
                row.name, str(row.runs), f"{row.steps or 0:,}", number(row.mean), span(row.interval),
                number(row.difference, "+"), span(row.difference_interval, "+"), row.best or "",
            ]
            for row in self.rows
        ]  # fmt: skip
        return [row if len(rows) > 1 else row[:5] + row[7:] for row in ([*_HEADINGS], *rows)]

    def notes(self) -> list[str]:
        notes = [f"A run's final return is {self._measure}. Steps are the mean for a run."]
        notes += ["Differences are from the first group."] * (len(self.rows) > 1)
        for group in self.groups:
            notes += [f"Failed: {run.folder}: {run.error}" for run in group.runs if run.state == "failed"]
            notes += [
                f"Unfinished: {run.folder}, at {run.steps:,} steps" for run in group.runs if run.state == "unfinished"
            ]
        return notes

    def __str__(self) -> str:
        rows = self.cells()
        widths = [max(map(len, column)) for column in zip(*rows)]
        lines = [
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:-1], widths[1:-1]), row[-1]]) for row in rows
        ]
        return "\n".join([*map(str.rstrip, lines), "", *self.notes()])
