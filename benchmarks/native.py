"""EnvPool's and ALE's C++ environments as backends."""

import importlib.util
import time
from contextlib import ExitStack, closing
from functools import partial
from statistics import median

import stable_baselines3 as sb3
from stable_baselines3.common import env_util

import vecenv
from benchmarks.contenders import SB3, timed
from benchmarks.timing import interleave, ratio, stepper

_PONG = "PongNoFrameskip-v4"


def _build(env_id, n_envs, backend, layers=True):
    stock = backend in SB3
    maker, library = (env_util, sb3.common.vec_env) if stock else (vecenv, vecenv)
    make = maker.make_atari_env if env_id == _PONG else maker.make_vec_env
    venv = make(f"ale_py:{env_id}" if env_id == _PONG else env_id, n_envs, 0, vec_env_cls=SB3.get(backend, backend))
    if not layers:
        return venv
    return library.VecFrameStack(venv, 4) if env_id == _PONG else library.VecNormalize(library.VecFrameStack(venv, 4))


def _learn(backend, venv, steps, settings):
    policy = "CnnPolicy" if len(venv.observation_space.shape) == 3 else "MlpPolicy"
    model, start = (sb3 if backend in SB3 else vecenv).PPO(policy, venv, device="cpu", **settings), time.perf_counter()
    model.learn(steps)
    return time.perf_counter() - start


def native(report):
    """Stepping with layers and without, and PPO from end to end, against the faster of SB3's backends."""
    if not importlib.util.find_spec("envpool"):
        print("\nNot measured: native backends (pip install envpool)")
        return
    for env_id, n_envs, engines, target, steps, settings in [
        ("HalfCheetah-v5", 16, ["envpool"], 2.3, 8192, {"n_steps": 128, "batch_size": 512}),
        (_PONG, 8, ["envpool", "ale"], 2, 1024, {"n_steps": 128, "batch_size": 256, "n_epochs": 4}),
    ]:
        stock = list(SB3)
        if report.quick:
            n_envs, stock, steps, settings = 2, stock[:1], 8, {"n_steps": 4, "batch_size": 8, "n_epochs": 1}
        with ExitStack() as stack:
            venvs = {name: _build(env_id, n_envs, name) for name in (*stock, *engines)}
            runs = {name: timed(stack, venv) for name, venv in venvs.items()}
            for engine in engines:
                runs[f"{engine}, no layers"] = timed(stack, _build(env_id, n_envs, engine, layers=False))
                bare = stack.enter_context(closing(_build(env_id, n_envs, engine, layers=False))).envs
                bare.reset()
                runs[f"{engine} alone"] = stepper(bare.step, bare.single_action_space, n_envs)
            rates = interleave(runs, report.rounds, report.seconds)
            learners = {name: partial(_learn, name, venv, steps, settings) for name, venv in venvs.items()}
            times = interleave(learners, 1 if report.quick else 9, warm_up=False)
        report.table(f"{env_id} x {n_envs}, native", "steps/s", rates)
        report.table(f"PPO on {env_id} x {n_envs}, {steps:,} steps", "s", times)
        for engine in engines:
            faster = max((rates[name] for name in stock), key=median)
            report.target(f"{env_id}: {engine} / SB3's faster, with layers", ratio(rates[engine], faster), target)
            own = ratio(rates[f"{engine}, no layers"], rates[f"{engine} alone"])
            report.target(f"{env_id}: {engine} / the engine alone", own, 0.9)
            sooner = ratio(min((times[name] for name in stock), key=median), times[engine])
            report.target(f"{env_id}: SB3's PPO time / vecenv's on {engine}", sooner, 1)
