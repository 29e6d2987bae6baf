"""Environments whose steps and resets take uneven time: 2 ms steps, one in twenty 40 ms, and 200 ms resets."""

import itertools
import time
from contextlib import ExitStack, closing
from functools import partial
from statistics import median

import numpy as np
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.evaluation import evaluate_policy

import vecenv
from benchmarks.contenders import make
from benchmarks.timing import interleave, ratio
from benchmarks.workloads import uneven_cartpole
from vecenv._engine.ray.session import RaySession
from vecenv.rollout import AsyncPPO, AsyncSAC, DistributedPPO, DistributedSAC, RolloutCollector

# rl-zoo3's settings for CartPole, less its schedules.
_PPO = {
    "n_steps": 32,
    "batch_size": 256,
    "n_epochs": 20,
    "gamma": 0.98,
    "gae_lambda": 0.8,
    "learning_rate": 1e-3,
    "device": "cpu",
}


def collector(report):
    """The same untrained policy chooses the actions for both."""
    n_envs, rounds, seconds = (2, 1, 0.3) if report.quick else (16, 5, 4)
    with ExitStack() as stack:
        stock, ours = (
            stack.enter_context(closing(make(name, uneven_cartpole, n_envs)))
            for name in ("SB3 SubprocVecEnv", "vecenv SubprocVecEnv")
        )
        model = PPO("MlpPolicy", ours, seed=0, device="cpu")
        gatherer = stack.enter_context(RolloutCollector(ours, model, fragment_length=8))
        latest = [stock.reset()]

        def blocking():
            steps, start = 0, time.perf_counter()
            while time.perf_counter() - start < seconds:
                latest[0] = stock.step(model.predict(latest[0])[0])[0]
                steps += n_envs
            return steps / (time.perf_counter() - start)

        def first_ready():
            before, start = gatherer.summary.steps, time.perf_counter()
            for _ in gatherer.collect():
                if time.perf_counter() - start > seconds:
                    return (gatherer.summary.steps - before) / (time.perf_counter() - start)

        rates = interleave({"RolloutCollector": first_ready, "SB3 SubprocVecEnv": blocking}, rounds, warm_up=False)
    report.table(f"Uneven CartPole x {n_envs}", "steps/s", rates)
    report.target("collector / SB3 SubprocVecEnv", ratio(*rates.values()), 4)


class _Curve(BaseCallback):
    """Records each episode's return against the step count, and stops once the last 20 average `goal`."""

    def __init__(self, goal=np.inf):
        super().__init__()
        self.goal, self.steps, self.returns = goal, [], []

    def _on_step(self):
        for info in self.locals["infos"]:
            if "episode" in info:
                self.steps.append(self.num_timesteps)
                self.returns.append(info["episode"]["r"])
        return len(self.returns) < 20 or np.mean(self.returns[-20:]) < self.goal


def time_to_solve(report):
    """Wall time until the last 20 episodes of uneven CartPole average 475. Start-up is not counted."""
    n_envs, seeds, limit = (2, 1, 64) if report.quick else (16, 3, 300_000)
    times = {"AsyncPPO": [], "PPO on SB3 SubprocVecEnv": []}
    for seed in range(seeds):
        for label, kind, backend in zip(times, (AsyncPPO, PPO), ("vecenv SubprocVecEnv", "SB3 SubprocVecEnv")):
            with closing(make(backend, uneven_cartpole, n_envs)) as venv:
                model, start = kind("MlpPolicy", venv, seed=seed, **_PPO), time.perf_counter()
                model.learn(limit, _Curve(475))
                times[label].append(time.perf_counter() - start)
                if model.num_timesteps >= limit and not report.quick:
                    print(
                        f"  {label} did not reach 475 in {limit:,} steps with seed {seed}; its time is a lower bound."
                    )
    report.table("Time to reach 475", "s", times)
    report.target(
        "AsyncPPO's time / PPO's", median(times["AsyncPPO"]) / median(times["PPO on SB3 SubprocVecEnv"]), at_most=0.5
    )


_SAC = {"learning_rate": 1e-3, "gradient_steps": 2, "batch_size": 128, "policy_kwargs": {"net_arch": [64, 64]}}
# rl-zoo3's settings for Pendulum, with a quarter of its rollout.
_PENDULUM = {"n_steps": 256, "gamma": 0.9, "learning_rate": 1e-3, "use_sde": True, "sde_sample_freq": 4}


def _venv(env_id, n_envs, _=None):
    return vecenv.make_vec_env(env_id, n_envs)


def _curve(kind, env_id, n_envs, steps, settings, n_collectors):
    if kind in (DistributedPPO, DistributedSAC):
        model = kind("MlpPolicy", partial(_venv, env_id, n_envs // n_collectors), n_collectors=n_collectors, **settings)
    else:  # with a process each, steps arrive in no fixed order
        backend = partial(vecenv.SubprocVecEnv, n_workers=n_envs) if kind in (AsyncPPO, AsyncSAC) else None
        model = kind("MlpPolicy", vecenv.make_vec_env(env_id, n_envs, vec_env_cls=backend), **settings)
    with closing(model.env):
        model.learn(steps, curve := _Curve())
    return curve, evaluate_policy(model, vecenv.make_vec_env(env_id, 20, seed=1000), 20)[0]


def curves(report, only=()):
    """Return against samples, over 5 seeds. vecenv's PPO and SAC stand for SB3's, whose weights they reach."""
    with closing(RaySession(None, 0, 0, None)):  # one Ray for all the runs
        for title, n_envs, steps, kinds, settings in [
            ("PPO on CartPole-v1", 8, 40_000, (vecenv.PPO, AsyncPPO, DistributedPPO), _PPO),
            ("SAC on Pendulum-v1", 4, 12_000, (vecenv.SAC, AsyncSAC, DistributedSAC), _SAC),
            ("PPO on Pendulum-v1", 4, 60_000, (vecenv.PPO, DistributedPPO), _PENDULUM),
        ][: 1 if report.quick else None]:
            if only and not any(word in title for word in only):
                continue
            steps, seeds = (512, 1) if report.quick else (steps, 5)
            grid, results, scores = np.linspace(steps / 10, steps, 19), {}, {}
            for kind, seed in itertools.product(kinds, range(seeds)):
                curve, score = _curve(
                    kind,
                    title.split()[-1],
                    n_envs,
                    steps,
                    {"device": "cpu", "seed": seed, **settings},
                    2 - report.quick,
                )
                scores.setdefault(kind.__name__, []).append(float(score))
                recent = [np.mean(curve.returns[max(i - 19, 0) : i + 1]) for i in range(len(curve.returns))]
                results.setdefault(kind.__name__, []).append(np.interp(grid, curve.steps, recent).tolist())
            report.curves[title] = {"steps": grid.tolist(), "returns": results}
            finals = {name: [run[-1] for run in runs] for name, runs in results.items()}
            for name, table in (("last 20 episodes of training", finals), ("20 seeded episodes afterwards", scores)):
                report.table(f"{title}, {steps:,} steps: {name}", "return", table)
                stock, *_, distributed = map(median, table.values())
                report.target(
                    f"{title}, {name}: the cluster's shortfall", (stock - distributed) / abs(stock), at_most=0.1
                )
