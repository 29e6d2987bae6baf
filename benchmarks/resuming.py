"""What `resumable_learn` costs."""

import tempfile
import time
from contextlib import closing
from functools import partial
from statistics import median

import vecenv
from benchmarks.timing import interleave, ratio
from vecenv.serialize import resumable_learn


def _seconds(algorithm, env_id, steps, resumable):
    """The time of the steps and updates, and that of the save at the end."""
    marks = []

    class Timed(getattr(vecenv, algorithm)):
        def learn(self, *args, **kwargs):
            marks.append(time.perf_counter())
            super().learn(*args, **kwargs)
            if algorithm == "SAC":
                self.replay_buffer.full = True  # so that all of its million rows are written
            marks.append(time.perf_counter())

    venv = vecenv.VecNormalize(vecenv.VecFrameStack(vecenv.make_vec_env(env_id), 4))
    with closing(venv), tempfile.TemporaryDirectory() as folder:
        model = Timed(
            "MlpPolicy", venv, seed=0, device="cpu", **({"n_steps": min(steps, 2048)} if algorithm == "PPO" else {})
        )
        resumable_learn(model, steps, folder) if resumable else model.learn(steps)
        return marks[1] - marks[0], time.perf_counter() - marks[1]


def resuming(report):
    """The share of training time that goes on keeping the episodes, and on one save a minute."""
    for algorithm, env_id, steps in [("PPO", "CartPole-v1", 4096), ("SAC", "HalfCheetah-v5", 300)][: 2 - report.quick]:
        runs = {
            name: partial(_seconds, algorithm, env_id, 64 if report.quick else steps, name != "learn")
            for name in ("learn", "resumable_learn")
        }
        results = interleave(runs, 1 if report.quick else 11, warm_up=not report.quick)
        times = {name: [training for training, _ in rounds] for name, rounds in results.items()}
        saves = [save for _, save in results["resumable_learn"]]
        report.table(f"{algorithm} on {env_id}, {steps:,} steps", "s", {**times, "one save": saves})
        cost = ratio(times["resumable_learn"], times["learn"]) - 1 + median(saves) / 60
        report.target(f"{algorithm}: cost of resumable_learn with a save a minute", cost, at_most=0.03)
