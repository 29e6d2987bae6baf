"""The pictures in the docs."""

import matplotlib
import numpy as np

matplotlib.use("Agg")
from matplotlib import pyplot


def throughput(tables, path):
    """A panel of bars for each workload that was measured with the layers on."""
    tables = {title.removesuffix(", layers on"): rows for title, rows in tables.items() if title.endswith("layers on")}
    if not tables:
        return
    names = [name for name in next(iter(tables.values())) if all(name in rows for rows in tables.values())]
    figure, panels = pyplot.subplots(
        -(-len(tables) // 3), 3, figsize=(11, 4.4), sharey=True, squeeze=False, layout="constrained"
    )
    for panel, (title, rows) in zip(panels.flat, tables.items()):
        medians = np.array([rows[name]["median"] for name in names]) / 1000
        spread = np.abs(np.array([rows[name]["quartiles"] for name in names]).T / 1000 - medians)
        bars = panel.barh(
            names, medians, xerr=spread, color=["#1b7f79" if "vecenv" in name else "#a0a4a8" for name in names]
        )
        panel.bar_label(bars, fmt="%.3g", padding=3)
        panel.set(title=title, xticks=[], xlim=(0, (medians + spread[1]).max() * 1.2))
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0, 0].invert_yaxis()
    figure.suptitle("Thousands of steps per second, with frame stack and normalization (median and quartiles)")
    figure.savefig(path, dpi=90)


def learning(curves, path):
    """Mean and range over the seeds."""
    if not curves:
        return
    figure, panels = pyplot.subplots(1, len(curves), figsize=(10, 3.4), layout="constrained")
    for panel, (env_id, curve) in zip(panels, curves.items()):
        for name, runs in curve["returns"].items():
            panel.plot(curve["steps"], np.mean(runs, 0), label=name)
            panel.fill_between(curve["steps"], np.min(runs, 0), np.max(runs, 0), alpha=0.2)
        panel.set(title=env_id, xlabel="samples", ylabel="return: mean and range over seeds")
        panel.legend()
    figure.savefig(path, dpi=90)
