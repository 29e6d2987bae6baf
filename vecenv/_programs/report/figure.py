"""The curves of a report, as a figure and within a page."""

import io
import re
from html import escape
from pathlib import Path

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from vecenv._files import replace_file
from vecenv._programs.report.groups import WINDOW, Group
from vecenv._programs.report.intervals import half_width
from vecenv._programs.report.table import Table

# Okabe and Ito's, which readers with colour blindness can tell apart.
_COLOURS = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"
_DASHES = "-", "--", ":", "-."
# Names stay text, and journals refuse the fonts of type 3 that are the default.
_SETTINGS = {"text.parse_math": False, "svg.fonttype": "none", "pdf.fonttype": 42, "ps.fonttype": 42, "font.size": 9}
_CAPTION = (
    f"Each faint line is a run: its mean return over the last {WINDOW} episodes of training. A strong line is the mean "
    "of a group's finished runs, and its band the 95% interval."
)
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: #fff }
body { max-width: 78rem; margin: 2rem auto; padding: 0 1rem }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .7rem; border-bottom: 1px solid #ddd; text-align: right; white-space: nowrap }
tr > :first-child, tr > :last-child { text-align: left }
p { color: #555; margin: .4rem 0 } svg { width: 100%; max-width: 52rem; height: auto; margin-top: 1.5rem }
"""


def _draw_group(axes: Axes, group: Group, colour: str, dashes: str) -> None:
    for run in group.runs:
        axes.plot(*run.curve, color=colour, alpha=0.25, linewidth=0.6)
    curves = [run.curve for run in group.runs if run.state == "finished" and run.curve.size]
    if not curves:
        return
    # Only where every run has a value, or the mean would jump where one ends.
    first, last = max(curve[0, 0] for curve in curves), min(curve[0, -1] for curve in curves)
    steps = np.linspace(first, last, 300 * (first <= last))
    returns = np.array([np.interp(steps, *curve) for curve in curves])
    axes.plot(steps, mean := returns.mean(0), color=colour, linestyle=dashes, linewidth=1.6, zorder=3)
    if len(curves) > 1:
        half = half_width(returns)
        axes.fill_between(steps, mean - half, mean + half, color=colour, alpha=0.15, linewidth=0)


def _picture(table: Table, kind: str) -> bytes:
    with matplotlib.style.context(_SETTINGS):
        n_columns = 1 if max(len(group.name) for group in table.groups) > 35 else 2
        figure = Figure((5.5, 3.3 + 0.2 * -(-len(table.groups) // n_columns)), layout="constrained")
        axes, samples = figure.add_subplot(xlabel="Timesteps", ylabel="Return"), []
        for number, group in enumerate(table.groups):
            colour, dashes = _COLOURS[number % len(_COLOURS)], _DASHES[number // len(_COLOURS) % len(_DASHES)]
            _draw_group(axes, group, colour, dashes)
            samples += axes.plot([], [], color=colour, linestyle=dashes)
        if drawn := [run.curve[1] for group in table.groups for run in group.runs if run.curve.size]:
            low, high = min(map(np.min, drawn)), max(map(np.max, drawn))
            margin = 0.15 * (high - low) or 1  # the band of two or three runs would dwarf the curves
            axes.set_ylim(max(axes.get_ylim()[0], low - margin), min(axes.get_ylim()[1], high + margin))
        axes.set_xlim(left=0)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25, linewidth=0.5)
        legend = figure.legend(
            samples, ["x"] * len(samples), loc="outside lower center", ncols=n_columns, frameon=False
        )
        for text, row in zip(legend.get_texts(), table.rows):  # given at once, a name like "_old" would be left out
            text.set_text(f"{row.name} ({row.runs} run{'s' * (row.runs != 1)})")
        figure.savefig(picture := io.BytesIO(), format=kind, dpi=300)
    return picture.getvalue()


def write_plot(table: Table, path: Path) -> None:
    """In the format that the name's ending says."""
    replace_file(path, _picture(table, path.suffix[1:].lower() or "png"))


def write_page(table: Table, path: Path) -> None:
    drawing = "<svg" + _picture(table, "svg").decode().partition("<svg")[2]
    drawing = re.sub(r'<metadata>.*?</metadata>| xmlns(:xlink)?="[^"]*"', "", drawing, flags=re.DOTALL)
    rows = [
        "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row)
        for row, tag in zip(table.cells(), ["th", *["td"] * len(table.rows)])
    ]
    lines = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">',
        f"<title>vecenv report</title><style>{_STYLE}</style><h1>Final returns</h1>",
        f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>",
        *(f"<p>{escape(note)}</p>" for note in table.notes()),
        f"{drawing}<p>{_CAPTION}</p></html>",
    ]
    replace_file(path, "\n".join(lines).encode(errors="replace"))
