"""What `resumable_learn` costs."""

import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import median

import gymnasium as gym
import numpy as np
import pandas
from stable_baselines3.common.callbacks import BaseCallback

import vecenv
from benchmarks.timing import interleave, ratio
from vecenv.serialize import resumable_learn, save_stable_model

_CALLS = "learn", "resumable_learn"


def _seconds(algorithm, env_id, steps, resumable):
    """The time of the steps and updates, and that of the save at the end."""
    marks = []

    class Timed(getattr(vecenv, algorithm)):
        def learn(self, *args, **kwargs):
            marks.append(time.perf_counter())
            super().learn(*args, **kwargs)
            marks.append(time.perf_counter())

    venv = vecenv.VecNormalize(vecenv.VecFrameStack(vecenv.make_vec_env(env_id), 4))
    with closing(venv), tempfile.TemporaryDirectory() as folder:
        model = Timed("MlpPolicy", venv, seed=0, device="cpu", n_steps=min(steps, 2048))
        resumable_learn(model, steps, folder) if resumable else model.learn(steps)
        return marks[1] - marks[0], time.perf_counter() - marks[1]


def resuming(report):
    """The share of training time that goes on keeping the episodes, and on one save a minute."""
    for algorithm, env_id, steps in [("PPO", "CartPole-v1", 4096), ("PPO", "LunarLander-v3", 4096)][: 2 - report.quick]:
        runs = {
            name: partial(_seconds, algorithm, env_id, 64 if report.quick else steps, name != "learn")
            for name in _CALLS
        }
        results = interleave(runs, 1 if report.quick else 5, warm_up=not report.quick)
        times = {name: [training for training, _ in rounds] for name, rounds in results.items()}
        saves = [save for _, save in results["resumable_learn"]]
        report.table(f"{algorithm} on {env_id}, {steps:,} steps", "s", {**times, "one save": saves})
        cost = ratio(times["resumable_learn"], times["learn"]) - 1 + median(saves) / 60
        report.target(f"{algorithm}: cost of resumable_learn with a save a minute", cost, at_most=0.03)
    _periodic_saves(report)


def _periodic_saves(report):
    """A full buffer of stacked HalfCheetah steps, of which 1% are new at each save, against a save of all of it."""
    size, rounds = (2000, 1) if report.quick else (1_000_000, 5)
    venv = vecenv.VecNormalize(vecenv.VecFrameStack(vecenv.make_vec_env("HalfCheetah-v5"), 4))
    model = vecenv.SAC("MlpPolicy", venv, buffer_size=size, learning_starts=np.inf, device="cpu")
    for array in (model.replay_buffer.observations, model.replay_buffer.next_observations, model.replay_buffer.actions):
        array[:] = np.random.default_rng(array.ctypes.data).random(array.shape, np.float32)
    model.replay_buffer.full, times, marks = True, {"periodic": [], "whole": []}, []

    class Timer(BaseCallback):
        def _on_rollout_end(self):
            marks[:] = [time.perf_counter()]

        def _on_rollout_start(self):
            if self.num_timesteps and self.num_timesteps % (size // 100) == 0:
                times["periodic"].append(time.perf_counter() - marks[0])
                start = time.perf_counter()
                save_stable_model(f"{folder}/whole", model, replay_buffer=True)
                times["whole"].append(time.perf_counter() - start)

        def _on_step(self):
            return True

    with closing(venv), tempfile.TemporaryDirectory() as folder:
        resumable_learn(model, size // 100 * (rounds + 1) + 1, f"{folder}/run", save_freq=size // 100, callback=Timer())
    times = {name: values[1:] for name, values in times.items()}  # the first save writes everything
    report.table(f"Saving SAC with {size:,} steps in its buffer", "s", times)
    report.target("a periodic save / a whole one", ratio(times["periodic"], times["whole"]), at_most=0.2)


class _Market(gym.Env):
    """A user's own environment, with episodes of 5 steps over a table."""

    observation_space, action_space = gym.spaces.Box(0, 1, (4,)), gym.spaces.Discrete(2)

    def __init__(self, table):
        self.table, self.prices = table, table.to_numpy()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row = self.first = int(self.np_random.integers(len(self.prices) - 6))
        return np.float32(self.prices[self.row]), {}

    def step(self, action):
        self.row += 1
        observation = np.float32(self.prices[self.row])
        return observation, float(observation[action]), False, self.row == self.first + 5, {}


def _market_run(n_envs, rows, steps, resumable):
    """The seconds of the whole call, the folder's MB, and the process's peak MB."""
    table = pandas.DataFrame(np.random.default_rng(0).random((rows, 4)))
    venv = vecenv.make_vec_env(_Market, n_envs, env_kwargs={"table": table})
    model = vecenv.PPO("MlpPolicy", venv, n_steps=max(2048 // n_envs, 32), seed=0, device="cpu")
    with closing(venv), tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        resumable_learn(model, steps, folder) if resumable else model.learn(steps)
        seconds = time.perf_counter() - start
        size = sum(path.stat().st_size for path in Path(folder).rglob("*"))
    peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    return seconds, size / 1e6, peak / 1e3


def _in_a_new_process(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_market_run, *arguments).result(timeout=600)


def own_state(report):
    """What `resumable_learn` costs with the user's own environment: one with a large table, and short episodes."""
    steps, rounds = (64, 1) if report.quick else (10_240, 3)
    runs = {name: partial(_in_a_new_process, 80, 250_000, steps, name != "learn") for name in _CALLS}
    results = interleave(runs, rounds, warm_up=False)
    peaks = {name: [peak for _, _, peak in each] for name, each in results.items()}
    report.table("Peak memory with 80 environments that share a table of 8 MB", "MB", peaks)
    report.target("peak memory / that of learn", ratio(peaks["resumable_learn"], peaks["learn"]), at_most=1.2)
    report.target("the folder's MB", max(size for _, size, _ in results["resumable_learn"]), at_most=5)

    short, long = (partial(_market_run, 1, 1000, n, True) for n in (steps, 10 * steps))
    for title, runs, n_rounds, limit in [
        (
            "resumable_learn / learn",
            {"learn": partial(_market_run, 1, 1000, steps, False), "resumable": short},
            9,
            1.15,
        ),
        ("ten times the steps", {"short": short, "long": long}, 3, 11),
    ]:
        results = interleave(runs, 1 if report.quick else n_rounds, warm_up=False)
        first, second = ([seconds for seconds, _, _ in each] for each in results.values())
        report.table(f"PPO on episodes of 5 steps, {steps:,} steps", "s", dict(zip(runs, (first, second))))
        report.target(title, ratio(second, first), at_most=limit)
