"""The pictures in the docs."""

import matplotlib
import numpy as np

matplotlib.use("Agg")
from matplotlib import pyplot


def training(tables, path):
    """Bars for each script: vecenv's times as a share of that of SB3 on the faster of its backends."""
    shares = {"vecenv": {}, "fused": {}}
    for title, rows in tables.items():
        if title.startswith("Training: "):
            stock = min((row for name, row in rows.items() if name not in shares), key=lambda row: row["median"])
            for name in shares.keys() & rows.keys():
                script = title.split(": ")[1].rpartition(", ")[0]
                shares[name][script] = 100 * np.median(np.divide(rows[name]["values"], stock["values"]))
    if not (scripts := list(shares["vecenv"])):
        return
    figure, panel = pyplot.subplots(figsize=(8, 4.4), layout="constrained")
    panel.barh(scripts, 100, color="#d5d8db", label="Stable-Baselines3")
    styles = [("vecenv", -0.2, "#7fb8b4", "the lean path"), ("fused", 0.2, "#1b7f79", "fused=True")]
    for name, shift, color, label in styles:
        places = [scripts.index(script) + shift for script in shares[name]]
        bars = panel.barh(places, list(shares[name].values()), 0.4, color=color, label=label)
        panel.bar_label(bars, fmt="%.0f%%", padding=3)
    panel.set(title="Time to train, on 2 cores", xticks=[])
    panel.spines[["top", "right", "bottom"]].set_visible(False)
    panel.invert_yaxis()
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=90)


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
    figure, panels = pyplot.subplots(1, len(curves), figsize=(11, 3.4), squeeze=False, layout="constrained")
    for panel, (env_id, curve) in zip(panels.flat, curves.items()):
        for name, runs in curve["returns"].items():
            panel.plot(curve["steps"], np.mean(runs, 0), label=name)
            panel.fill_between(curve["steps"], np.min(runs, 0), np.max(runs, 0), alpha=0.2)
        panel.set(title=env_id, xlabel="samples", ylabel="return: mean and range over seeds")
        panel.legend()
    figure.savefig(path, dpi=90)


def learning_in_time(curves, path):
    """One line for each seed."""
    if not curves:
        return
    figure, panels = pyplot.subplots(1, len(curves), figsize=(12, 3), squeeze=False, layout="constrained")
    for panel, (title, libraries) in zip(panels.flat, curves.items()):
        for (name, runs), color in zip(libraries.items(), ("#a0a4a8", "#1b7f79")):
            for seed, (seconds, returns) in enumerate(runs):
                panel.plot(seconds, returns, color=color, linewidth=1, label=None if seed else name)
        panel.set(title=title, xlabel="seconds")
    panels[0, 0].set(ylabel="mean return of the last 20 episodes")
    panels[0, 0].legend()
    figure.savefig(path, dpi=90)
