"""Wide networks on one thread and on two, and what a callback or an evaluation costs."""

import importlib.util
import json
import os
import subprocess
import sys
import time
import timeit
from functools import partial

import numpy as np
import torch
from torch import nn

from benchmarks.networks import LogRewards, _timed
from benchmarks.scripts import SCRIPTS, Script
from benchmarks.timing import Report, interleave, ratio

_ELU = {"batch_size": 256, "policy_kwargs": {"net_arch": [512, 256, 128], "activation_fn": nn.ELU}}
_LANDER = {"batch_size": 128, "gradient_steps": -1, "policy_kwargs": {"net_arch": [256, 256]}}
_CHEETAH = "HalfCheetah-v5"
#: Each script, and the ratios wanted of it on one thread and on two.
WIDE = {
    "SAC, HalfCheetah": (Script("SAC", _CHEETAH, 1, 300, None, None), 2.2, 2.7),
    "TD3, HalfCheetah": (Script("TD3", _CHEETAH, 1, 300, None, None), 1.8, 2.2),
    "TQC, HalfCheetah": (Script("TQC", _CHEETAH, 1, 300, None, None), 2.8, 3.0),
    "PPO, HalfCheetah, ELU layers": (Script("PPO", _CHEETAH, 1, 4096, None, None, settings=_ELU), 2.8, 3.8),
    "DQN, LunarLander, two layers of 256": (
        Script("DQN", "LunarLander-v3", 1, 1000, None, None, settings=_LANDER),
        3,
        3.4,
    ),
}


def _in_a_new_process(call, **variables):
    code = f"import json; from benchmarks.wide import *; print(json.dumps({call}))"
    options = {"env": os.environ | variables, "stdout": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", code], **options)


def _result(process):
    return json.loads(process.communicate(timeout=900)[0].splitlines()[-1])


def times_of(title, threads, quick):
    """:param threads: for `torch.set_num_threads`, or None to leave them."""
    if threads:
        torch.set_num_threads(threads)
    contenders = {name: (name, None) for name in ("SB3", "fused")}
    if title.startswith("SAC"):
        contenders["fused, with a callback"] = "fused", LogRewards
        contenders |= {"SBX": ("SBX", None)} if importlib.util.find_spec("sbx") and threads != 1 else {}
    return _timed(Report(quick), WIDE[title][0], contenders)


def wide(report, only=()):
    """learn() on wide networks, fused against stock: with torch's own threads, and after set_num_threads."""
    for title in [each for each in WIDE if not only or any(word in each for word in only)][
        : 1 if report.quick else None
    ]:
        for threads in (None,) if report.quick else (1, None, 2)[: 3 if title.startswith(("SAC", "TQC")) else 2]:
            times = _result(_in_a_new_process(f"times_of({title!r}, {threads}, {report.quick})"))
            name = f"{title}, {f'set_num_threads({threads})' if threads else 'default threads'}"
            report.table(name, "s", times)
            report.target(
                f"{name}: stock's time / fused",
                ratio(times["SB3"], times["fused"]),
                WIDE[title][1 if threads == 1 else 2],
            )
            if with_callback := times.get("fused, with a callback"):
                report.target(f"{name}: speed with a callback", ratio(times["fused"], with_callback), 0.95)
            if "SBX" in times:
                report.target(f"{name}: SBX's time / fused", ratio(times["SBX"], times["fused"]), 1)


def sac_seconds(steps, start_at=0):
    script = Script("SAC", _CHEETAH, 1, steps, None, None)
    model = script.model("fused", script.backend("vecenv auto")).learn(110)
    time.sleep(max(start_at - time.time(), 0))
    return script.seconds(model)


def wide_at_once(report):
    """Two fused runs of SAC at once, each with the default threads, against one after the other."""
    steps, rounds, wait = (104, 1, 0) if report.quick else (1500, 3, 8)

    def runs(count):
        call = f"sac_seconds({steps}, {time.time() + wait})"
        return max(map(_result, [_in_a_new_process(call) for _ in range(count)]))

    times = interleave({"in turn": lambda: 2 * runs(1), "at once": partial(runs, 2)}, rounds, warm_up=False)
    report.table("Two runs of fused SAC", "s", times)
    report.target("at once / in turn", ratio(times["at once"], times["in turn"]), at_most=1)


def products(report):
    """The share of the matrix products in an update of SAC on one thread, by timing the same products alone."""
    from scipy.linalg.blas import sgemm

    from vecenv._algorithms.fused.kernels.threads import OneBlasThread

    script, threads = WIDE["SAC, HalfCheetah"][0], torch.get_num_threads()
    model = script.model("fused", script.backend("vecenv auto")).learn(104 if report.quick else 400)
    # The sizes of each layer, and how many products an update has with it.
    shapes = {(17, 256): 3, (256, 256): 16, (256, 12): 4, (23, 256): 10}
    operands = [
        (np.ones((256, k), "f", "F"), np.ones((k, n), "f", "F"), np.ones((256, n), "f", "F")) for k, n in shapes
    ]

    def alone():
        for (a, b, c), count in zip(operands, shapes.values()):
            for _ in range(count):
                sgemm(1, a, b, c=c, overwrite_c=True)

    torch.set_num_threads(1)
    with OneBlasThread():
        runs = {
            "update": partial(timeit.timeit, partial(model.train, 20, 256), number=1),
            "products alone": partial(timeit.timeit, alone, number=20),
        }
        times = interleave(runs, 1 if report.quick else 15)
    torch.set_num_threads(threads)
    report.table("An update of SAC", "ms", {name: [50 * each for each in values] for name, values in times.items()})
    report.target("the products' share", ratio(times["products alone"], times["update"]), 0.8)


def predicting(report):
    """A call of predict() on a fused model, against the time for which a step of training chooses its action."""
    for title in ("PPO, CartPole", "DQN, CartPole", "SAC, Pendulum")[: 1 if report.quick else None]:
        script = SCRIPTS[title].shortened()
        models = {
            name: script.model(name, script.backend("SB3 DummyVecEnv")).learn(script.steps) for name in ("SB3", "fused")
        }
        observation, fused = models["SB3"].env.reset(), models["fused"]._fast.fused()  # noqa: SLF001
        runs = {name: partial(model.predict, observation, deterministic=True) for name, model in models.items()}
        runs["in training"] = (
            partial(fused.act, observation, None, False)
            if script.algorithm == "PPO"
            else partial(fused.predict, observation)
        )
        times = interleave(
            {name: partial(timeit.timeit, run, number=1000) for name, run in runs.items()}, 1 if report.quick else 9
        )
        report.table(
            f"{title}: one action", "µs", {name: [1000 * each for each in values] for name, values in times.items()}
        )
        report.target(f"{title}: predict / in training", ratio(times["fused"], times["in training"]), at_most=1)
