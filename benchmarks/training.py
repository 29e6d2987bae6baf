"""PPO from end to end, and the exported policy."""

import tempfile
import time
import timeit
from contextlib import ExitStack
from functools import partial
from statistics import median

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks.contenders import OURS, SB3, make
from benchmarks.timing import interleave, ratio
from benchmarks.workloads import WORKLOADS
from vecenv.serialize import export_onnx, save_stable_model


def ppo(report):
    """HalfCheetah x 16, layers on, default hyperparameters but n_steps=128 and batch_size=512."""
    n_envs, steps = (4, 512) if report.quick else (16, 4096)
    shares = {}

    def learn(name, model, threads):
        torch.set_num_threads(threads)
        venv, inside = model.get_env(), [0.0]

        def timed_step(actions):
            start = time.perf_counter()
            result = type(venv).step(venv, actions)
            inside[0] += time.perf_counter() - start
            return result

        venv.step = timed_step
        start = time.perf_counter()
        model.learn(steps, reset_num_timesteps=False)
        seconds = time.perf_counter() - start
        shares.setdefault(name, []).append(100 * inside[0] / seconds)
        return steps / seconds

    with ExitStack() as stack:
        runs = {}
        stack.callback(torch.set_num_threads, default := torch.get_num_threads())
        for backend, threads in [
            *((name, default) for name in (*SB3, *OURS)),
            ("SB3 DummyVecEnv", 1),
            ("vecenv auto", 1),
        ]:
            venv = make(backend, WORKLOADS["HalfCheetah"][0], n_envs, layers=True)
            stack.callback(venv.close)
            name = backend if backend not in runs else f"{backend}, one torch thread"
            runs[name] = partial(
                learn, name, PPO("MlpPolicy", venv, n_steps=128, batch_size=512, seed=0, device="cpu"), threads
            )
        rates = interleave(runs, -(-report.rounds // 2))
    report.table(f"PPO on HalfCheetah x {n_envs}", "steps/s", rates)
    report.table("Share of that time in step()", "%", shares)
    report.target(
        "PPO: auto / SB3's faster", ratio(rates["vecenv auto"], max((rates[name] for name in SB3), key=median)), 1.25
    )


def export(report):
    """One observation through an MLP: onnxruntime against SB3's normalize_obs and predict."""
    import onnxruntime

    venv = VecNormalize(make("SB3 DummyVecEnv", "Pendulum-v1", 1))
    model = PPO("MlpPolicy", venv, n_steps=64, device="cpu").learn(64)
    observation = venv.get_original_obs()
    with tempfile.TemporaryDirectory() as folder:
        save_stable_model(folder, model)
        export_onnx(folder, f"{folder}/policy.onnx")
        session = onnxruntime.InferenceSession(f"{folder}/policy.onnx")
    calls = {
        "SB3": lambda: model.predict(venv.normalize_obs(observation), deterministic=True),
        "onnxruntime": lambda: session.run(None, {"observation": observation}),
    }
    runs = {name: lambda call=call: timeit.timeit(call, number=1000) * 1e3 for name, call in calls.items()}
    times = interleave(runs, report.rounds)
    report.table("One action from a raw observation", "µs", times)
    report.target("ONNX time / SB3's", ratio(times["onnxruntime"], times["SB3"]), at_most=0.2)
