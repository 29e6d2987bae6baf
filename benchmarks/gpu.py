"""What `device="auto"` gives on a machine with a GPU."""

import dataclasses
from contextlib import closing
from functools import partial

import torch

from benchmarks.scripts import SCRIPTS
from benchmarks.timing import interleave, ratio
from benchmarks.workloads import Pixels

_ON_GPU = {title: SCRIPTS[title] for title in ("PPO, CartPole", "DQN, CartPole", "SAC, Pendulum")}
_ON_GPU["PPO with a CNN, pixels x 8"] = dataclasses.replace(SCRIPTS["PPO with a CNN, Pong x 8"], env=Pixels)
_CONTENDERS = [("SB3", "cuda"), ("SB3", "cpu"), ("vecenv", "cuda"), ("fused", "cpu"), ("fused", "auto")]


def _seconds(script, library, device):
    with closing(script.backend("SB3 DummyVecEnv" if library == "SB3" else "vecenv auto")) as venv:
        return script.seconds(script.model(library, venv, device))


def gpu(report):
    """learn() on the GPU and on the CPU, if there is a GPU."""
    if not torch.cuda.is_available():
        print("\nThe section gpu needs a GPU.")
        return
    print(f"\n{torch.cuda.get_device_name()}")
    for title, script in _ON_GPU.items():
        for contender in _CONTENDERS:  # which compiles, and starts CUDA
            _seconds(script.shortened(), *contender)
        script = script.shortened() if report.quick else script
        runs = {", ".join(contender): partial(_seconds, script, *contender) for contender in _CONTENDERS}
        times = interleave(runs, 1 if report.quick else 3, warm_up=False)
        report.table(f"{title}, {script.steps:,} steps, by device", "s", times)
        report.target(f"{title}: SB3's time on the GPU / fused", ratio(times["SB3, cuda"], times["fused, auto"]), 1)
