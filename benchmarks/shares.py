"""What is left of a fused run, by a timer that samples the stack."""

import signal
import time
from collections import Counter
from contextlib import closing

import torch

from benchmarks.networks import NETWORK_SCRIPTS
from benchmarks.scripts import SCRIPTS


def _parts():
    """For the code of some functions, the part to which all the time within them belongs."""
    from vecenv._algorithms.fused.kernels.threads import Job
    from vecenv._algorithms.fused.learners import acting
    from vecenv._algorithms.fused.operations import features, lstm, mlp
    from vecenv._backends.dummy_vec_env import DummyVecEnv
    from vecenv._engine.scheduler import Scheduler
    from vecenv._engine.shard import Shard

    networks = [mlp.Mlp.__call__, mlp.Mlp.forward, mlp.Mlp.backward, acting.CompiledActor.values]
    networks += [Job.run, lstm.Lstm.step, lstm.Lstm.forward, lstm.Lstm.backward]
    networks += [vars(kind)["_run"] for kind in acting.CompiledActor.__subclasses__()]
    functions = {
        "environments": [Shard.step, Scheduler.step_wait, Scheduler.reset, DummyVecEnv.step_wait],
        "modules in torch": [features.TorchExtractor.__call__, features.TorchExtractor.forward, torch.Tensor.backward],
        "compiled layers": networks,
    }
    return {function.__code__: part for part, members in functions.items() for function in members}


def _sampled(run, parts):
    """Return the seconds of each part of `run()`. A signal waits for compiled code, so samples count by their time."""
    seconds, latest = Counter(), time.perf_counter()

    def sample(_, frame):
        nonlocal latest
        while frame and frame.f_code not in parts:
            frame = frame.f_back
        seconds[parts[frame.f_code] if frame else "the rest"] += time.perf_counter() - latest
        latest = time.perf_counter()

    before = signal.signal(signal.SIGALRM, sample)
    signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)
    try:
        run()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    return seconds


def shares(report):
    """The shares of a fused run: environments, modules in torch, compiled layers, and the rest."""
    if not hasattr(signal, "setitimer"):
        return
    parts, scripts = _parts(), {"PPO, Pendulum": SCRIPTS["PPO, Pendulum"], "DQN, CartPole": SCRIPTS["DQN, CartPole"]}
    for title, script in list((scripts | NETWORK_SCRIPTS).items())[: 1 if report.quick else None]:
        with closing(script.backend("vecenv auto")) as venv:
            script.run("fused", venv)  # which compiles
            models = (script.model("fused", venv) for _ in range(1 if report.quick else 5))
            runs = [_sampled(lambda model=model, steps=script.steps: model.learn(steps), parts) for model in models]
        names = [*dict.fromkeys(parts.values()), "the rest"]
        report.table(f"{title}, fused", "%", {name: [100 * run[name] / run.total() for run in runs] for name in names})
