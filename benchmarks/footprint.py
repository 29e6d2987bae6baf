"""Start-up time, memory, and what idle workers use."""

import json
import subprocess
import sys
import time
from functools import partial

import numpy as np
import psutil

import vecenv
from benchmarks.contenders import make
from benchmarks.timing import interleave, ratio
from benchmarks.workloads import WORKLOADS

_CARTPOLE = WORKLOADS["CartPole"][0]


def _megabytes(processes):
    """PSS where there is that: it shares out the pages that processes have in common."""
    infos = [process.memory_full_info() for process in processes]
    return sum(getattr(info, "pss", info.uss) for info in infos) / 2**20


def _start_once(name, n_envs, idle_seconds):
    start = time.perf_counter()
    venv = make(name, _CARTPOLE, n_envs, **({"n_workers": n_envs} if name.startswith("vecenv") else {}))
    venv.reset()
    seconds = time.perf_counter() - start
    for _ in range(200):
        venv.step(np.zeros(n_envs, int))
    children = psutil.Process().children(recursive=True)
    before = sum(sum(child.cpu_times()[:2]) for child in children)
    time.sleep(idle_seconds)
    idle = (sum(sum(child.cpu_times()[:2]) for child in children) - before) / idle_seconds * 100
    megabytes = _megabytes(children)
    venv.close()
    return [seconds, megabytes, idle]


def _in_a_new_process(*args):
    code = f"from benchmarks.footprint import _start_once; print(_start_once(*{args!r}))"
    return json.loads(
        subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, check=True, timeout=300).stdout
    )


def startup(report):
    """A process for each of 16 CartPoles, from a fresh caller. Helper processes count too."""
    n_envs, rounds, idle_seconds = (2, 1, 0.1) if report.quick else (16, 3, 5)
    names = ("vecenv SubprocVecEnv", "SB3 SubprocVecEnv")
    start = _start_once if report.quick else _in_a_new_process
    results = interleave({name: partial(start, name, n_envs, idle_seconds) for name in names}, rounds, warm_up=False)
    for column, (what, unit) in enumerate([("start-up", "s"), ("memory", "MB of PSS"), ("idle", "% of a core")]):
        values = {name: [row[column] for row in rows] for name, rows in results.items()}
        report.table(f"{n_envs} workers: {what}", unit, values)
        if what == "idle":
            report.target("idle workers together, % of a core", np.median(values[names[0]]), at_most=1)
        else:
            report.target(f"{what} / SB3's", ratio(*values.values()), at_most=0.2)


def memory(report):
    """The caller and its workers over a million calls of step(), on 4 CartPoles under both layers."""
    calls = 200 if report.quick else 1_000_000

    # No Monitor: it keeps three numbers for every episode, on any backend.
    with vecenv.VecNormalize(vecenv.VecFrameStack(vecenv.SubprocVecEnv([_CARTPOLE] * 4), 4)) as venv:
        venv.reset()
        actions, readings = np.zeros(4, int), []
        for _ in range(10):
            for _ in range(calls // 10):
                venv.step(actions)
            readings.append(_megabytes([psutil.Process(), *psutil.Process().children(recursive=True)]))
    report.table(
        f"Memory during {calls:,} calls of step()",
        "MB of PSS",
        {"after a tenth": readings[:1], "at the end": readings[-1:]},
    )
    report.target("growth, MB", readings[-1] - readings[0], at_most=1)
