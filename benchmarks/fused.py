"""Where `fused=True` gains least and most, what it costs to start, and whether it learns as SB3 does."""

import dataclasses
import importlib.util
import json
import operator
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from multiprocessing import get_context

import numpy as np
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.evaluation import evaluate_policy

import vecenv
from benchmarks.contenders import make
from benchmarks.scripts import SCRIPTS, Script
from benchmarks.timing import interleave, ratio
from vecenv._engine.placement import usable_cores


def fused_limits(report):
    """Wide layers against the lean path, PPO on EnvPool, and RLtools."""
    wide = {"policy_kwargs": {"net_arch": [1024, 1024]}}
    for script in [
        Script("PPO", "Pendulum-v1", 1, 256, None, None, settings={"n_steps": 256, **wide}),
        Script("DQN", "CartPole-v1", 1, 300, None, None, settings=wide),
        Script("SAC", "Pendulum-v1", 1, 160, None, None, settings=wide),
    ][: 1 if report.quick else None]:
        script = script.shortened() if report.quick else script
        with closing(script.backend("vecenv auto")) as venv:
            runs = {name: partial(_seconds, script, name, venv) for name in ("vecenv", "fused")}
            times = interleave(runs, 1 if report.quick else 5)
        report.target(f"{script.algorithm}, 1,024 units: default / fused", ratio(times["vecenv"], times["fused"]), 1)
    if report.quick:
        return
    if importlib.util.find_spec("envpool"):
        script = SCRIPTS["PPO, HalfCheetah x 16"]
        with ExitStack() as stack:
            venvs = {
                "SB3": script.backend("SB3 DummyVecEnv"),
                "fused": vecenv.make_vec_env(script.env, 16, vec_env_cls="envpool"),
            }
            runs = {
                name: partial(_seconds, script, name, stack.enter_context(closing(venv)))
                for name, venv in venvs.items()
            }
            times = interleave(runs, 5)
        report.table(
            "PPO, HalfCheetah x 16, fused on EnvPool", "times SB3's", {"speed": np.divide(times["SB3"], times["fused"])}
        )
    if not importlib.util.find_spec("rltools"):
        print('\nNot measured: RLtools (pip install "rltools[mkl]")')
        return
    for algorithm, tanh in [("PPO", "TANH"), ("PPO", "FAST_TANH"), ("SAC", "TANH"), ("TD3", "TANH")]:
        script = SCRIPTS[f"{algorithm}, Pendulum"]
        with closing(script.backend("SB3 DummyVecEnv")) as venv:
            runs = {"SB3": partial(_seconds, script, "SB3", venv), "RLtools": partial(_rltools, script, tanh)}
            times = interleave(runs, 3, warm_up=False)
        compiling, training = np.transpose(times["RLtools"])
        speeds = {"compiled": times["SB3"] / training, "with compiling": times["SB3"] / (compiling + training)}
        report.table(f"RLtools' {algorithm} on Pendulum, {tanh}", "times SB3's", speeds)


def _seconds(script, library, venv):
    return script.run(library, venv)[0]


def _rltools(script, tanh):
    command = [sys.executable, "-m", "benchmarks.rltools_peer", script.algorithm, str(script.steps), tanh]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=600).stdout.splitlines()[-1])


def fused_start(report):
    """A new process of RecurrentPPO, which has the most kernels: with none compiled, from the cache, and unfused."""
    if report.quick:
        return

    def seconds(flag, cache):
        model = f"RecurrentPPO('MlpLstmPolicy', 'CartPole-v1', n_steps=8, batch_size=8, fused={flag})"
        code, start = f"from vecenv.contrib import RecurrentPPO; {model}.learn(8)", time.perf_counter()
        subprocess.run(
            [sys.executable, "-c", code], env={**os.environ, "NUMBA_CACHE_DIR": cache}, check=True, timeout=300
        )
        return time.perf_counter() - start

    with tempfile.TemporaryDirectory() as cache:
        first = seconds(True, cache)
        times = interleave(
            {"default": partial(seconds, False), "fused": partial(seconds, True)}, 5, cache, warm_up=False
        )
    report.table("A new process", "s", times)
    report.target("the first use, in seconds", first, at_most=30)
    report.target(
        "later uses, seconds beyond the default", np.median(np.subtract(times["fused"], times["default"])), at_most=2
    )


# rl-zoo3's settings and budgets, except that SAC stops once it has learnt.
_CARTPOLE = {"n_steps": 32, "batch_size": 256, "gae_lambda": 0.8, "gamma": 0.98, "n_epochs": 20}
_CARTPOLE |= {"learning_rate": partial(operator.mul, 1e-3), "clip_range": partial(operator.mul, 0.2)}
_DQN = {"learning_rate": 2.3e-3, "batch_size": 64, "buffer_size": 100_000, "learning_starts": 1000, "train_freq": 256}
_DQN |= {"target_update_interval": 10, "gradient_steps": 128, "policy_kwargs": {"net_arch": [256, 256]}}
_DQN |= {"exploration_fraction": 0.16, "exploration_final_eps": 0.04}
_TASKS = {
    "PPO, CartPole": Script("PPO", "CartPole-v1", 8, 100_000, None, None, settings=_CARTPOLE),
    "PPO, LunarLander": dataclasses.replace(SCRIPTS["PPO, LunarLander x 16"], steps=1_000_000),
    "DQN, CartPole": Script("DQN", "CartPole-v1", 1, 50_000, None, None, settings=_DQN),
    "SAC, Pendulum": Script("SAC", "Pendulum-v1", 1, 6000, None, None, settings={"learning_rate": 1e-3}),
}


def _use_one_thread():
    """And load the kernels, so that the first run's clock does not count that."""
    torch.set_num_threads(1)
    vecenv.A2C("MlpPolicy", "CartPole-v1", fused=True).learn(5)


def _learning(script, library, seed):
    """Return the times and returns of the training episodes, and the mean of 20 seeded episodes afterwards."""
    with closing(
        make("SB3 DummyVecEnv" if library == "SB3" else "vecenv DummyVecEnv", script.env, script.n_envs)
    ) as venv:
        kind = (
            getattr(sb3, script.algorithm)
            if library == "SB3"
            else partial(getattr(vecenv, script.algorithm), fused=True)
        )
        model = kind("MlpPolicy", venv, seed=seed, device="cpu", **script.settings).learn(script.steps)
        columns = (sum(venv.env_method(name), []) for name in ("get_episode_times", "get_episode_rewards"))  # noqa: RUF017
        episodes = np.array(sorted(zip(*columns))).reshape(-1, 2)
    return episodes, evaluate_policy(model, vecenv.make_vec_env(script.env, 20, seed=1000), 20)[0]


def fused_curves(report, only=()):
    """Return against seconds, over 5 seeds, for SB3 and for fused=True. Each has one core. It takes an hour."""
    with ProcessPoolExecutor(usable_cores(), get_context("spawn"), _use_one_thread) as pool:
        for title, script in list(_TASKS.items())[: 1 if report.quick else None]:
            if only and not any(word in title for word in only):
                continue
            script, seeds = (dataclasses.replace(script, steps=256), 1) if report.quick else (script, 5)
            curves, scores = {"SB3": [], "fused": []}, {"SB3": [], "fused": []}
            runs = [(name, pool.submit(_learning, script, name, seed)) for seed in range(seeds) for name in curves]
            for library, run in runs:
                episodes, score = run.result()
                recent = [episodes[max(i - 19, 0) : i + 1, 1].mean() for i in range(len(episodes))]
                curves[library].append([episodes[:, 0].tolist(), recent])
                scores[library].append(float(score))
            report.timed_curves[title] = curves
            report.table(f"{title}, {script.steps:,} steps: 20 seeded episodes afterwards", "return", scores)
