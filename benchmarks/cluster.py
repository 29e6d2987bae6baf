"""RayVecEnv and DistributedPPO on a private local Ray."""

import time
from contextlib import ExitStack
from functools import partial

import numpy as np
import psutil

from benchmarks.contenders import timed
from benchmarks.timing import interleave, ratio, stepper
from benchmarks.workloads import WORKLOADS, Episodic, Pixels, Sleeper
from vecenv import DummyVecEnv, RayVecEnv
from vecenv.rollout import DistributedPPO

_CARTPOLE = WORKLOADS["CartPole"][0]


class _OneEnv:
    """The plain design: an actor for each environment."""

    def __init__(self, seed):
        self.env = _CARTPOLE()
        self.env.reset(seed=seed)

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self.env.reset()[0] if terminated or truncated else observation, reward, terminated or truncated, info


def _plain(stack, space, n_envs):
    import ray

    actors = [ray.remote(_OneEnv).options(num_cpus=0).remote(seed) for seed in range(n_envs)]
    for actor in actors:
        stack.callback(ray.kill, actor)

    def step(actions):
        observations, rewards, dones, infos = zip(*ray.get([a.step.remote(x) for a, x in zip(actors, actions)]))
        return np.stack(observations), np.array(rewards), np.array(dones), infos

    return stepper(step, space, n_envs)


def ray(report):
    """Scaling with actors, the gain from packing them, and what a message costs."""
    most, n_envs = (1, 1) if report.quick else (8, 16)
    with RayVecEnv([_CARTPOLE] * n_envs) as packed:  # keeps the one Ray running throughout
        with ExitStack() as stack:
            packed.reset()
            runs = {
                "RayVecEnv": stepper(packed.step, packed.action_space, n_envs),
                "an actor each": _plain(stack, packed.action_space, n_envs),
            }
            rates = interleave(runs, report.rounds, report.seconds)
        report.table(f"CartPole x {n_envs} on Ray", "steps/s", rates)
        report.target("RayVecEnv / an actor each", ratio(*rates.values()), 4)

        with ExitStack() as stack:
            counts = [count for count in (1, 2, 4, 8) if count <= most]
            runs = {
                f"{n} actors": timed(stack, RayVecEnv([partial(Sleeper, 0.01)] * 4 * n, n_workers=n)) for n in counts
            }
            rates = interleave(runs, report.rounds, report.seconds * 2)
        report.table("10 ms waits, 4 environments to an actor", "steps/s", rates)
        report.target(f"{most} actors / linear", ratio(rates[f"{most} actors"], rates["1 actors"]) / most, 0.8)

        with ExitStack() as stack:
            shapes = {
                "1 actor x 1": (Episodic, 1, 1),
                f"{most} actors x 1": (Episodic, most, 1),
                "1 actor x 128": (Episodic, 1, 128),
                "1 actor x 128 frames": (Pixels, 1, 128),
            }
            runs = {
                name: timed(stack, RayVecEnv([kind] * actors * each, n_workers=actors))
                for name, (kind, actors, each) in shapes.items()
            }
            rates = interleave(runs, report.rounds, report.seconds)
        times = {
            name: [shapes[name][1] * shapes[name][2] / rate * 1e6 for rate in values] for name, values in rates.items()
        }
        report.table("One step() of environments that cost nothing", "µs", times)


def _rate(model, steps):
    model.learn(1, reset_num_timesteps=False)  # takes the answers that were ready meanwhile
    start = time.perf_counter()
    model.learn(steps, reset_num_timesteps=False)
    return steps / (time.perf_counter() - start)


def distributed(report):
    """DistributedPPO on environments that wait 10 ms, and the driver's memory when collectors outrun it."""
    most, n_steps = (1, 8) if report.quick else (8, 128)
    with ExitStack() as stack:
        runs = {}
        for n in sorted({1, most}):
            model = DistributedPPO(
                "MlpPolicy", lambda _: DummyVecEnv([partial(Sleeper, 0.01)] * 2), n_collectors=n, n_steps=n_steps
            )
            runs[f"{n} collectors"] = partial(_rate, stack.enter_context(model), 2 * n_steps * n * 2)
        rates = interleave(runs, 1 if report.quick else 3, warm_up=False)
        report.table("DistributedPPO, 2 environments to a collector, 10 ms waits", "steps/s", rates)
        report.target(f"{most} collectors / 1", ratio(rates[f"{most} collectors"], rates["1 collectors"]), 6)

    with DistributedPPO(
        "MlpPolicy", lambda _: DummyVecEnv([Pixels] * 2), n_collectors=min(most, 2), n_steps=n_steps, n_epochs=1
    ) as model:
        sizes = []
        for _ in range(2 if report.quick else 60):
            model.learn(1, reset_num_timesteps=False)
            time.sleep(0.2)
            sizes.append(psutil.Process().memory_full_info().uss / 2**20)
    third = -(-len(sizes) // 3)
    report.table(
        "The driver, while collectors outrun it",
        "MB",
        {"middle third": sizes[-2 * third : -third], "last third": sizes[-third:]},
    )
    report.target("its memory, last / middle third", ratio(sizes[-third:], sizes[-2 * third : -third]), at_most=1.05)
