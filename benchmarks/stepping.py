"""Steps per second on every workload, with the layers and without."""

import importlib.util
from contextlib import ExitStack
from statistics import median

import gymnasium as gym

from benchmarks import contenders
from benchmarks.contenders import OURS, SB3, make, timed
from benchmarks.timing import interleave, ratio
from benchmarks.workloads import WORKLOADS
from vecenv._engine.placement import usable_cores

_AUTO_TARGETS = {"CartPole": 2, "HalfCheetah": 2, "pixels": 5, "Pong": 1.6}
_SUBPROC_TARGETS = {"CartPole": (1.3, 8), "HalfCheetah": (1.5, 3)}
_EACH = "vecenv SubprocVecEnv, a process each"


def _workloads(report, only):
    for name, (factory, n_envs, task) in list(WORKLOADS.items())[: 2 if report.quick else None]:
        if not only or name in only:
            yield name, factory, 2 if report.quick else n_envs, task


def _recommended(workload):
    """For a slow environment of one's own, "auto" takes no workers, and names the backend that does."""
    return "vecenv SubprocVecEnv" if workload == "sleep" else "vecenv auto"


def layers(report, only=()):
    """SB3's two backends and ours, under 4 frames and normalization."""
    for workload, factory, n_envs, _ in _workloads(report, only):
        with ExitStack() as stack:
            runs = {name: timed(stack, make(name, factory, n_envs, True)) for name in {**SB3, **OURS}}
            if workload == "CartPole":
                runs[_EACH] = timed(stack, make("vecenv SubprocVecEnv", factory, n_envs, True, n_workers=n_envs))
            rates = interleave(runs, report.rounds, report.seconds)
        report.table(f"{workload} x {n_envs}, layers on", "steps/s", rates)
        for peer, target in zip(SB3, _SUBPROC_TARGETS.get(workload, ())):
            report.target(
                f"{workload}: SubprocVecEnv / {peer}", ratio(rates["vecenv SubprocVecEnv"], rates[peer]), target
            )
        faster = max((rates[name] for name in SB3), key=median)
        ours = _recommended(workload)
        report.target(f"{workload}: {ours} / SB3's faster", ratio(rates[ours], faster), _AUTO_TARGETS.get(workload, 1))
        if workload == "CartPole":
            report.target(
                "CartPole: auto / SB3 SubprocVecEnv", ratio(rates["vecenv auto"], rates["SB3 SubprocVecEnv"]), 12
            )
            report.target(
                "CartPole: a process each / SB3 SubprocVecEnv", ratio(rates[_EACH], rates["SB3 SubprocVecEnv"]), 3
            )


def peers(report, only=()):
    """Without layers: Gymnasium, EnvPool, Tianshou, and the limit of cores x a bare loop."""
    absent = [name for name in ("envpool", "tianshou") if not importlib.util.find_spec(name)]
    print(
        f"\nNot measured: PufferLib (see docs/performance.md){''.join(f', {name} (not installed)' for name in absent)}"
    )
    for workload, factory, n_envs, task in _workloads(report, only):
        with ExitStack() as stack:
            runs = {
                "bare loop, one core": contenders.bare_loop(stack, factory, n_envs),
                "Gymnasium SyncVectorEnv": contenders.gymnasium(stack, gym.vector.SyncVectorEnv, factory, n_envs),
                "Gymnasium AsyncVectorEnv": contenders.gymnasium(stack, gym.vector.AsyncVectorEnv, factory, n_envs),
            }
            if usable_cores() == 2 and workload in ("HalfCheetah", "Pong"):
                runs["bare loops in lockstep, two cores"] = contenders.lockstep(stack, factory, n_envs)
            if "tianshou" not in absent:
                runs["Tianshou ShmemVectorEnv"] = contenders.tianshou(stack, factory, n_envs)
            runs |= {
                name: timed(stack, make(name, factory, n_envs))
                for name in ("vecenv DummyVecEnv", _recommended(workload))
            }
            view = contenders.gymnasium_view(stack, _recommended(workload), factory, n_envs)
            runs[f"{_recommended(workload)}, as a Gymnasium VectorEnv"] = view
            if task and "envpool" not in absent:
                runs["EnvPool (C++ environments)"] = contenders.envpool(stack, task, n_envs)
            rates = interleave(runs, report.rounds, report.seconds)
        report.table(f"{workload} x {n_envs}, no layers", "steps/s", rates)
        auto, bare = rates[_recommended(workload)], rates["bare loop, one core"]
        faster = max((values for name, values in rates.items() if name.startswith("Gymnasium")), key=median)
        report.target(f"{workload}: {_recommended(workload)} / Gymnasium's faster", ratio(auto, faster), 1)
        if workload == "CartPole":
            report.target("CartPole: DummyVecEnv / bare loop", ratio(rates["vecenv DummyVecEnv"], bare), 0.9)
        if workload in ("HalfCheetah", "Pong"):
            report.target(f"{workload}: auto / (cores x bare loop)", ratio(auto, bare) / usable_cores(), 0.85)
        if workload == "HalfCheetah" and "envpool" not in absent:
            report.target("HalfCheetah: auto / EnvPool", ratio(auto, rates["EnvPool (C++ environments)"]), 1)
