"""Stepping near its limit, on a busy machine too, and what TimeBreakdown costs."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack, closing, contextmanager
from functools import partial

import gymnasium as gym

import vecenv
from benchmarks.contenders import bare_loop, make, timed
from benchmarks.scripts import Script
from benchmarks.timing import interleave, ratio
from vecenv.wrappers import TimeBreakdown

_BUSY = "while True: pass"
# A guest cannot make its host take time. This takes a tenth of one core in bursts of 2 ms, ahead of any other process.
_STEALING = """
import os, random, time
os.sched_setaffinity(0, [{core}])
try:
    os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
except PermissionError:
    pass
while True:
    time.sleep(random.uniform(0, 0.036))
    end = time.perf_counter() + 0.002
    while time.perf_counter() < end:
        pass
"""
_CONTENDERS = ("SB3 DummyVecEnv", "vecenv DummyVecEnv", "vecenv auto")


def overhead(report):
    """CartPole on DummyVecEnv, where little but the overhead is left."""
    for n_envs, layers, target in [(1, False, 2), (1, True, 5.5), (16, True, 2)]:
        with ExitStack() as stack:
            runs = {name: timed(stack, make(name, "CartPole-v1", n_envs, layers)) for name in _CONTENDERS[:2]}
            runs["bare loop"] = bare_loop(stack, partial(gym.make, "CartPole-v1"), n_envs)
            rates = interleave(runs, report.rounds, report.seconds)
        report.table(title := f"CartPole x {n_envs}{', layers' * layers}", "steps/s", rates)
        report.target(f"{title}: ours / SB3's", ratio(rates[_CONTENDERS[1]], rates[_CONTENDERS[0]]), target)


@contextmanager
def _beside(programs):
    processes = [subprocess.Popen([sys.executable, "-c", code]) for code in programs]
    try:
        time.sleep(0.1 * len(processes))
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def busy(report):
    """The backend "auto", with layers: idle, beside a busy process, when that starts later, and with time stolen."""
    stealing = [_STEALING.format(core=core) for core in getattr(os, "sched_getaffinity", lambda _: ())(0)]
    situations = [("idle", [], []), ("beside a busy process", [_BUSY], []), ("the same, begun later", [], [_BUSY])]
    situations += [("a tenth of the time stolen", stealing, [])]
    for env_id in ("Acrobot-v1", "Hopper-v5")[: 2 - report.quick]:
        for situation, before, later in situations[: 2 if report.quick else None]:
            with ExitStack() as stack:
                stack.enter_context(_beside(before))
                venvs = {name: make(name, env_id, 16, layers=True) for name in _CONTENDERS}
                runs = {name: timed(stack, venv) for name, venv in venvs.items()}
                stack.enter_context(_beside(later))
                rates = interleave(runs, *((1, 0.02) if report.quick else (7, 0.6)))
            title = f"{env_id} x 16, {situation}"
            report.table(f"{title}: auto is a {type(venvs['vecenv auto'].unwrapped).__name__}", "steps/s", rates)
            report.target(f"{title}: auto / SB3's", ratio(rates["vecenv auto"], rates[_CONTENDERS[0]]), 1.1)
            report.target(f"{title}: auto / our DummyVecEnv", ratio(rates["vecenv auto"], rates[_CONTENDERS[1]]), 0.9)


_HOPPER = Script("PPO", "Hopper-v5", 16, 8192, None, None, True, True, settings={"n_steps": 128, "batch_size": 512})


def run_when_told(library):
    """One of several processes. Each builds its environments and trains once it reads a line."""
    print(flush=True)
    input()
    with closing(_HOPPER.backend("SB3 DummyVecEnv" if library == "SB3" else "vecenv auto")) as venv:
        print(json.dumps(_HOPPER.run(library, venv)[0]))


def _at_once(library, n_runs):
    command = [sys.executable, "-c", f"from benchmarks.busy import run_when_told; run_when_told({library!r})"]
    with ExitStack() as stack:
        processes = [
            stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
            for _ in range(n_runs)
        ]
        for process in processes:
            stack.callback(process.kill)
            process.stdout.readline()
        for process in processes:
            print(file=process.stdin, flush=True)
        return max(json.loads(process.communicate(timeout=600)[0].splitlines()[-1]) for process in processes)


def runs_at_once(report):
    """Whole PPO runs on Hopper x 16 with layers, each with torch's default threads. The time is the slowest's."""
    for n_runs in () if report.quick else (1, 2, 4):
        times = interleave(
            {name: partial(_at_once, name) for name in ("SB3", "vecenv", "fused")}, 3, n_runs, warm_up=False
        )
        report.table(f"{n_runs} at once", "s", times)
        report.target(f"{n_runs} at once: SB3's time / vecenv's", ratio(times["SB3"], times["vecenv"]), 1.25)


def breakdown(report):
    """What TimeBreakdown costs PPO on CartPole."""

    def seconds(model, callback):
        start = time.perf_counter()
        model.learn(model.n_steps, callback and callback(), reset_num_timesteps=False)
        return time.perf_counter() - start

    for fused in (False, True):
        model = vecenv.PPO("MlpPolicy", "CartPole-v1", n_steps=64 if report.quick else 256 + 1792 * fused, fused=fused)
        runs = {"with": partial(seconds, model, TimeBreakdown), "without": partial(seconds, model, None)}
        report.target(
            f"TimeBreakdown's cost, fused={fused}", ratio(*interleave(runs, report.rounds).values()) - 1, at_most=0.02
        )
