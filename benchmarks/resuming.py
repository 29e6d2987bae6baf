"""What `resumable_learn` costs."""

import tempfile
import time
from contextlib import closing
from functools import partial
from statistics import median

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback

import vecenv
from benchmarks.timing import interleave, ratio
from vecenv.serialize import resumable_learn, save_stable_model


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
            for name in ("learn", "resumable_learn")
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
