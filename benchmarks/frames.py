"""FrameStackReplayBuffer on Pong, against SB3's buffer."""

import itertools
import time

import numpy as np
import psutil
from stable_baselines3.common.buffers import ReplayBuffer

import vecenv
from benchmarks.timing import interleave, ratio


def _pong(n_steps):
    """Steps with random actions, as DQN's buffer gets them."""
    venv = vecenv.VecTransposeImage(vecenv.VecFrameStack(vecenv.make_atari_env("PongNoFrameskip-v4", seed=0), 4))
    before, steps = venv.reset(), []
    for _ in range(n_steps):
        after, rewards, dones, infos = venv.step(actions := np.array([venv.action_space.sample()]))
        steps.append(
            (before, infos[0]["terminal_observation"][None] if dones[0] else after, actions, rewards, dones, infos)
        )
        before = after
    venv.close()
    return venv, steps


def _memory(report, venv, steps, size):
    memory, used = psutil.Process().memory_info, {}
    before, buffer = memory().rss, vecenv.FrameStackReplayBuffer(size, venv.observation_space, venv.action_space, "cpu")
    for count, step in zip(range(1, size * 6 // 5 + 1), itertools.cycle(steps)):
        buffer.add(*step)
        if count in (size // 100, size // 10, size, size * 6 // 5):
            used[f"after {count:,} steps"] = [(memory().rss - before) / 1e9]
    report.table(f"A buffer of {size:,}", "GB", used)
    report.target("GB when full", max(used.values())[0], at_most=8)


def frames(report):
    """Time for DQN's four adds and one sample, and memory. The steps of 3,000 recorded ones are added in turn."""
    n_recorded, size = (20, 200) if report.quick else (3000, 1_000_000)
    venv, steps = _pong(n_recorded)
    _memory(report, venv, steps, size)  # first, while the process has freed nothing large

    def timer(kind):
        capacity = (report.rounds + 1) * 4 * (n_recorded // 10)  # what one series of rounds adds, with its warm-up
        buffer, upcoming = kind(capacity, venv.observation_space, venv.action_space, "cpu"), itertools.cycle(steps)

        def run():
            start = time.perf_counter()
            for _ in range(n_recorded // 10):
                for step in itertools.islice(upcoming, 4):
                    buffer.add(*step)
                buffer.sample(32)
            return (time.perf_counter() - start) * 1e7 / n_recorded

        return run

    runs = {"SB3": timer(ReplayBuffer), "vecenv": timer(vecenv.FrameStackReplayBuffer)}
    for phase in ("while it fills", "once it is full"):
        times = interleave(runs, report.rounds)
        report.table(f"Four adds and a sample of 32, {phase}", "µs", times)
        report.target(f"our time / SB3's, {phase}", ratio(times["vecenv"], times["SB3"]), at_most=1)
