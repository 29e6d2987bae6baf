"""Interleaved measurement, and the report that it goes into."""

import itertools
import statistics
import time

import numpy as np


def stepper(step, space, n_envs):
    """Return a function that steps for so many seconds, and gives environment steps per second."""
    space.seed(0)
    batches = itertools.cycle([np.array([space.sample() for _ in range(n_envs)]) for _ in range(101)])

    def run(seconds):
        for _ in range(2):  # wakes the workers
            step(next(batches))
        calls, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < seconds:
            step(next(batches))
            calls += 1
        return calls * n_envs / elapsed

    return run


def interleave(runs, rounds, *args, warm_up=True):
    """Call each of `runs` in turn, `rounds` times over, and return every result by name."""
    results = {name: [] for name in runs}
    for number in range(-warm_up, rounds):
        for name in list(runs)[:: 1 if number % 2 else -1]:
            result = runs[name](*args)
            if number >= 0:
                results[name].append(result)
    return results


def ratio(ours, theirs):
    """The median of the ratios within each round, which cancels slow drift of the machine."""
    return statistics.median(a / b for a, b in zip(ours, theirs))


class Report:
    """Prints figures as they come, and keeps them for the JSON file and the plot."""

    def __init__(self, quick):
        self.quick = quick
        self.rounds, self.seconds = (1, 0.02) if quick else (41, 0.08)
        self.tables, self.curves, self.timed_curves, self.targets = {}, {}, {}, []

    def table(self, title, unit, results):
        print(f"\n{title} ({unit}: median, and quartiles)")
        self.tables[title] = rows = {}
        for name, values in results.items():
            low, median, high = map(float, np.percentile(values, [25, 50, 75]))
            rows[name] = {"unit": unit, "median": median, "quartiles": [low, high], "values": list(values)}
            digits = 0 if abs(median) >= 100 else 2
            print(f"  {name:44}{median:12,.{digits}f}   {low:,.{digits}f} to {high:,.{digits}f}", flush=True)

    def target(self, name, value, at_least=None, at_most=None):
        met = bool(value >= at_least if at_most is None else value <= at_most)
        bound = f">= {at_least}" if at_most is None else f"<= {at_most}"
        self.targets.append({"name": name, "value": float(value), "target": bound, "met": met})
        verdict = "too short a run to judge" if self.quick else "met" if met else "MISSED"
        print(f"  -> {name}: {value:.3g} (target {bound}: {verdict})", flush=True)
