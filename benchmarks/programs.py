"""Whole programs under `vecenv run`, with their start and their evaluations."""

import importlib.util
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.timing import interleave, ratio

_COMMANDS = {"python": [], "vecenv run": ["-m", "vecenv", "run"], "--fused": ["-m", "vecenv", "run", "--fused"]}
#: The zoo's algorithm, an environment, and the steps that take the stock zoo about a minute.
_ZOO = [
    ("ppo", "CartPole-v1", 100_000),
    ("dqn", "CartPole-v1", 40_000),
    ("tqc", "Pendulum-v1", 2500),
    ("ppo_lstm", "CartPoleNoVel-v1", 12_000),
]


def _seconds(folder, *words):
    start = time.perf_counter()
    subprocess.run([sys.executable, *map(str, words)], cwd=folder, capture_output=True, check=True, timeout=900)
    return time.perf_counter() - start


def _scores(folder):
    """Each training episode's return and length, in the first environment."""
    [log] = Path(folder).glob("*/*/0.monitor.csv")
    return [line.split(",")[:2] for line in log.read_text().splitlines()[1:]]


def zoo(report):
    """rl-zoo3's train.py with its own settings, once: as it is, under vecenv run, and with --fused."""
    if report.quick or not importlib.util.find_spec("rl_zoo3"):
        return
    for algorithm, env_id, steps in _ZOO:
        with tempfile.TemporaryDirectory() as folder:
            train = "-m", "rl_zoo3.train", "--algo", algorithm, "--env", env_id, "--seed", 0
            _seconds(folder, *_COMMANDS["--fused"], *train, "-n", 8, "-f", "compiling")
            times = {
                name: [_seconds(folder, *words, *train, "-n", steps, "-f", number)]
                for number, (name, words) in enumerate(_COMMANDS.items())
            }
            assert _scores(f"{folder}/0") == _scores(f"{folder}/1"), algorithm
        report.table(f"rl-zoo3's {algorithm} on {env_id}, {steps:,} steps", "s", times)
        for name in list(_COMMANDS)[1:]:
            wanted = 3 if (algorithm, name) == ("ppo", "--fused") else 1
            report.target(f"{algorithm}: python / {name}", ratio(times["python"], times[name]), wanted)


def program_start(report):
    """What vecenv run adds to a program that only builds a model."""
    if report.quick:
        return
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "start.py").write_text(
            "from stable_baselines3 import PPO\nPPO('MlpPolicy', 'CartPole-v1').learn(0)"
        )
        times = interleave(
            {name: partial(_seconds, folder, *_COMMANDS[name], "start.py") for name in list(_COMMANDS)[:2]}, 5
        )
    report.table("A program's start", "s", times)
    added = median(ours - theirs for ours, theirs in zip(times["vecenv run"], times["python"]))
    report.target("the seconds that vecenv run adds", added, at_most=0.5)
