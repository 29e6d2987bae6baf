"""The curves of a report, as a figure and within a page."""

import io
import re
from html import escape
from pathlib import Path
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from vecenv._files.writing import replace_file
from vecenv._programs.report.curves import EVALUATION, RETURN
from vecenv._programs.report.groups import Group
from vecenv._programs.report.intervals import half_width
from vecenv._programs.report.table import Report

# Petroff's ten (2021), which readers with colour blindness can tell apart.
_COLOURS = "#3f90da", "#e76300", "#832db6", "#bd1f01", "#717581", "#ffa90e", "#a96b59", "#92dadd", "#b9ac70", "#94a4a2"
_DASHES = "-", "--", ":", "-."
# Names stay text, and journals refuse the fonts of type 3 that are the default.
_SETTINGS = {"text.parse_math": False, "svg.fonttype": "none", "pdf.fonttype": 42, "ps.fonttype": 42, "font.size": 9}
_LABELS = {RETURN: "Return", EVALUATION: "Return in evaluation"}
# With fewer runs, a 95% interval is several times as wide as their range. With more curves, faint ones are a haze.
_FEWEST_FOR_AN_INTERVAL, _MOST_FAINT_CURVES = 4, 12
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: #fff }
body { max-width: 78rem; margin: 2rem auto; padding: 0 1rem }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .7rem; border-bottom: 1px solid #ddd; text-align: right; white-space: nowrap }
tr > :first-child, tr > :last-child { text-align: left }
p { color: #555; margin: .4rem 0 } svg { width: 100%; max-width: 52rem; height: auto; margin-top: 1.5rem }
"""


def _draw_group(axes: Axes, group: Group, metric: str, style: dict[str, Any], n_groups: int) -> None:
    curves = [run.curves[metric] for run in group.runs if run.state == "finished" and metric in run.curves]
    if not curves or n_groups * len(curves) <= _MOST_FAINT_CURVES:
        for run in (run for run in group.runs if metric in run.curves):
            axes.plot(*run.curves[metric], color=style["color"], alpha=0.3, linewidth=0.5)
    if not curves:
        return
    # Only where every run has a value, or the mean would jump where one ends.
    steps = np.unique(np.concatenate([curve.steps for curve in curves]))
    steps = steps[
        (steps >= max(curve.steps[0] for curve in curves)) & (steps <= min(curve.steps[-1] for curve in curves))
    ]
    steps = np.linspace(steps[0], steps[-1], 1000) if len(steps) > 1000 else steps
    values = np.array([np.interp(steps, *curve) for curve in curves])
    axes.plot(steps, mean := values.mean(0), linewidth=1.4, zorder=3, marker="o" if len(steps) == 1 else "", **style)
    low, high = values.min(0), values.max(0)
    if len(curves) >= _FEWEST_FOR_AN_INTERVAL:
        low, high = mean - half_width(values), mean + half_width(values)
    axes.fill_between(steps, low, high, color=style["color"], alpha=0.2 if n_groups <= 4 else 0.1, linewidth=0)


def _caption(report: Report) -> str:
    counts = {sum(run.state == "finished" for run in group.runs) for group in report.groups} - {0, 1}
    bands = {"95% interval" if count >= _FEWEST_FOR_AN_INTERVAL else "range" for count in counts}
    if len(bands) > 1:
        return f"Mean and 95% interval, or range of fewer than {_FEWEST_FOR_AN_INTERVAL} runs"
    return f"Mean and {bands.pop()} of the runs" if bands else ""


def _picture(report: Report, kind: str) -> bytes:
    environment_of = report.tables[0].environment_of
    places = list(dict.fromkeys(map(environment_of, report.groups)))
    panels = [(metric, place) for metric in report.metrics for place in places]
    # A group has one colour in the panels of all environments.
    names = [group.name.removesuffix(f" on {group.env_id}") for group in report.groups]
    styles: dict[str, dict[str, Any]] = {
        name: {"color": _COLOURS[number % len(_COLOURS)], "linestyle": _DASHES[number // 5 % len(_DASHES)]}
        for number, name in enumerate(dict.fromkeys(names))
    }
    n_columns = {1: 1, 2: 2, 4: 2}.get(len(panels), min(max(len(places), 3), 4))
    n_rows, width = -(-len(panels) // n_columns), 5.5 if n_columns == 1 else 1 + 3 * n_columns
    in_a_row = max(int(width * 12 // (max(map(len, names)) + 14)), 1)
    height = (3.3 if n_columns == 1 else 2.6) * n_rows + 0.2 * -(-len(styles) // in_a_row) + 0.2
    with matplotlib.style.context(_SETTINGS):
        figure = Figure((width, height), layout="constrained")
        for number, (metric, place) in enumerate(panels, 1):
            axes = figure.add_subplot(n_rows, n_columns, number, xlabel="Timesteps", ylabel=_LABELS.get(metric, metric))
            members = [(name, group) for name, group in zip(names, report.groups) if environment_of(group) == place]
            for name, group in members:
                _draw_group(axes, group, metric, styles[name], len(members))
            axes.set_title(place or "", fontsize=9)
            axes.set_xlim(left=0)
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            axes.spines[["top", "right"]].set_visible(False)
            axes.grid(alpha=0.25, linewidth=0.5)
        samples = [Line2D([], [], **style) for style in styles.values()]
        options: dict[str, Any] = {
            "loc": "outside lower center",
            "ncols": in_a_row,
            "frameon": False,
            "title": _caption(report),
        }
        legend = figure.legend(samples, ["x"] * len(samples), **options)
        for text, name in zip(legend.get_texts(), styles):  # given at once, a name like "_old" would be left out
            groups = (group for each, group in zip(names, report.groups) if each == name)
            counts = sorted({sum(run.state == "finished" for run in group.runs) for group in groups})
            text.set_text(f"{name} ({' or '.join(map(str, counts))} run{'' if counts == [1] else 's'})")
        figure.savefig(picture := io.BytesIO(), format=kind, dpi=300)
    return picture.getvalue()


def write_plot(report: Report, path: Path) -> None:
    """In the format that the name's ending says."""
    replace_file(path, _picture(report, path.suffix[1:].lower() or "png"))


def write_page(report: Report, path: Path) -> None:
    drawing = "<svg" + _picture(report, "svg").decode().partition("<svg")[2]
    drawing = re.sub(r'<metadata>.*?</metadata>| xmlns(:xlink)?="[^"]*"', "", drawing, flags=re.DOTALL)
    lines = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">',
        f"<title>vecenv report</title><style>{_STYLE}</style><h1>Results</h1>",
    ]
    for table in report.tables:
        lines.append("<table>")
        for row, tag in zip(table.cells(), ["th", *["td"] * len(table.rows)]):
            lines.append(f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in row)}</tr>")
        lines += ["</table>", *(f"<p>{escape(note)}</p>" for note in table.notes)]
    lines += [*(f"<p>{escape(note)}</p>" for note in report.notes), f"{drawing}</html>"]
    replace_file(path, "\n".join(lines).encode(errors="replace"))
