"""Whole programs, from the command to its end: under `--resume`, in a sweep, and the report."""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.timing import interleave, ratio

_SCRIPT = """
import sys
from stable_baselines3 import PPO

model = PPO("MlpPolicy", "CartPole-v1", seed=0, n_steps=min(int(sys.argv[2]), 2048))
for number in range(int(sys.argv[1])):
    model.learn(int(sys.argv[2]), reset_num_timesteps=False)
    model.save(f"model_{number}")
"""


def _seconds(*words, **variables):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(_SCRIPT)
        start, options = time.perf_counter(), {"cwd": folder, "env": os.environ | variables, "timeout": 3000}
        subprocess.run([sys.executable, *map(str, words)], check=True, capture_output=True, **options)
        return time.perf_counter() - start


def resumed_program(report):
    """100 calls of learn(10_000), each with a save, with and without --resume. The two run at once, a core each."""
    program = "train.py", *((2, 64) if report.quick else (100, 10_000))
    for flags in [[]] if report.quick else [["--fused"], []]:
        command = partial(_seconds, "-m", "vecenv", "run", *flags, OMP_NUM_THREADS="1")
        with ThreadPoolExecutor(2) as pool:
            runs = {
                "without": pool.submit(command, *program),
                "--resume": pool.submit(command, "--resume", "job", *program),
            }
        times = {name: [run.result()] for name, run in runs.items()}
        report.table(title := f"PPO, CartPole, {'fused' if flags else 'not fused'}", "s", times)
        cost = ratio(times["--resume"], times["without"])
        if flags:
            print(f"  -> {title}: with --resume / without: {cost:.3g}")
        else:
            report.target(f"{title}: with --resume / without", cost, at_most=1.05)


def sweeping(report):
    """Four seeds of PPO on CartPole, 100,000 steps each: a fused sweep with its table, against SB3's runs in turn."""
    n_seeds, program = (1, ("train.py", 1, 64)) if report.quick else (4, ("train.py", 1, 100_000))
    runs = {
        "SB3, in turn": lambda: sum(_seconds(*program) for _ in range(n_seeds)),
        "sweep": partial(_seconds, "-m", "vecenv", "sweep", "--out", "runs", "--seeds", n_seeds, "--fused", *program),
    }
    if not report.quick:
        _seconds("-m", "vecenv", "run", "--fused", "train.py", 1, 64)  # which compiles
    times = interleave(runs, 1, warm_up=False)
    report.table("Four seeds", "s", times)
    report.target("SB3's time / the sweep's", ratio(times["SB3, in turn"], times["sweep"]), 8)


def reporting(report):
    """`vecenv report --html` on 100 runs of 100,000 episodes. Linux only."""
    n_runs, n_episodes = (2, 100) if report.quick else (100, 100_000)
    random = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        for run in range(n_runs):
            rows = np.c_[random.normal(200, 50, n_episodes), random.integers(9, 500, n_episodes), range(n_episodes)]
            Path(folder, str(run)).mkdir()
            header = '#{"t_start": 0.0, "env_id": "CartPole-v1"}\nr,l,t'
            np.savetxt(Path(folder, str(run), "monitor.csv"), rows, "%.6f,%d,%.6f", header=header, comments="")
        code = "import sys, vecenv._cli as cli; assert not cli.main(); print(open('/proc/self/status').read())"
        start, command = (
            time.perf_counter(),
            [sys.executable, "-c", code, "report", folder, "--html", f"{folder}/r.html"],
        )
        printed = subprocess.run(command, check=True, capture_output=True, text=True, timeout=600).stdout
        report.target("seconds", time.perf_counter() - start, at_most=30)
        report.target("gigabytes", int(printed.partition("VmHWM:")[2].split()[0]) / 1e6, at_most=1)
