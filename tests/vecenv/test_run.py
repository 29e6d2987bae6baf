"""`vecenv run` and `vecenv.install`: a program that was written for SB3 runs on vecenv, with no edit."""

import os
import signal
import subprocess
import sys
import textwrap

import pytest

from tests.oracle import run_script

WHERE = """
import atexit, os, signal, sys
print(sys.argv, sys.path[0], __name__, __file__, __package__, "torch" in sys.modules)
atexit.register(lambda: print(sys.modules["__main__"].__dict__ is globals()))
sys.stdout.flush()
if "interrupt" in sys.argv:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.raise_signal(signal.SIGINT)
sys.exit(1 / 0 if "raise" in sys.argv else 3)
"""
TRAINS = """
import hashlib, os, pickle
import stable_baselines3 as sb3
from sb3_contrib.tqc.tqc import TQC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env.vec_normalize import VecNormalize

class Mine(sb3.ppo.PPO):
    pass

venv = VecNormalize(sb3.common.vec_env.VecFrameStack(make_vec_env("Pendulum-v1", 2, seed=0), 2))
Mine("MlpPolicy", venv, n_steps=32, seed=0).save("model")
models = [Mine.load("model", venv).learn(128), TQC("MlpPolicy", "Pendulum-v1", batch_size=8, seed=0).learn(104)]
assert isinstance(models[1].env, sb3.common.vec_env.DummyVecEnv) and issubclass(sb3.DDPG, sb3.TD3)
models[0].save("model")
venv.save("statistics.pkl")
with open("pickled.pkl", "wb") as file:
    pickle.dump(venv, file)
weights = [each.detach().numpy().tobytes() for model in models for each in model.policy.parameters()]
print(hashlib.sha256(b"".join(weights)).hexdigest())
"""


def python(folder, *words):
    done = subprocess.run([sys.executable, *words], cwd=folder, capture_output=True, text=True, timeout=170)
    return done.returncode, done.stdout, done.stderr


def run(folder, *words):
    return python(folder, "-m", "vecenv", "run", *words)


@pytest.mark.parametrize("program", [["sub/where.py"], ["-m", "sub.where"], ["sub"]])
def test_it_runs_as_under_python(program, tmp_path):
    (tmp_path / "sub").mkdir()
    for name in ("where", "__main__"):
        (tmp_path / f"sub/{name}.py").write_text(WHERE)
    for arguments, status in ((["--fused", "--", "-m"], 3), (["raise"], 1), (["interrupt"], -signal.SIGINT)):
        ours = run(tmp_path, *program, *arguments)
        assert ours[:2] == python(tmp_path, *program, *arguments)[:2]
        assert ours[0] == status or os.name == "nt"


@pytest.mark.parametrize("words", [[], ["-m"], ["absent.py"], ["--fast", "absent.py"]])
def test_a_bad_command_line(words, tmp_path):
    status, _, error = run(tmp_path, *words)
    assert status == 2 and error.count("\n") == 1 and "--help" in error


@pytest.mark.extended
def test_the_weights_are_the_plain_runs_and_its_files_need_no_vecenv(tmp_path):
    (tmp_path / "train.py").write_text(TRAINS)
    plain, (status, printed, said) = python(tmp_path, "train.py"), run(tmp_path, "train.py")
    assert (status, printed) == plain[:2] and status == 0
    assert "vecenv: Mine: default path, because --fused" in said and "vecenv: TQC:" in said
    status, _, said = run(tmp_path, "--fused", "--profile", "train.py")
    assert "vecenv: Mine: fused path." in said and "vecenv: TQC: fused path." in said and "To gain most" in said
    code = """
        import pickle, sys
        sys.modules["vecenv"] = None
        import stable_baselines3 as sb3
        print(sb3.PPO.load("model").num_timesteps)
        print([pickle.load(open(name, "rb")).obs_rms.count > 128 for name in ("statistics.pkl", "pickled.pkl")])
    """
    assert python(tmp_path, "-c", textwrap.dedent(code))[:2] == (0, "128\n[True, True]\n")


@pytest.mark.extended
def test_the_programs_own_children_get_it_too(tmp_path):
    code = """
        import multiprocessing
        from stable_baselines3 import A2C
        def child():
            print(A2C.__module__.partition(".")[0], A2C("MlpPolicy", "CartPole-v1").fused, flush=True)
        if __name__ == "__main__":
            for method in multiprocessing.get_all_start_methods():
                (process := multiprocessing.get_context(method).Process(target=child)).start()
                process.join()
    """
    (tmp_path / "parent.py").write_text(textwrap.dedent(code))
    assert set(run(tmp_path, "--fused", "parent.py")[1].splitlines()) == {"vecenv True"}


def test_install_says_what_it_could_not_reach_and_the_rest_of_vecenv_works_under_it(tmp_path):
    code = """
        import copy, importlib, vecenv
        from stable_baselines3 import DQN as Early
        vecenv.install(fused=True)
        import torch
        from sb3_contrib import TRPO
        from stable_baselines3.common.env_util import make_vec_env
        from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize
        from vecenv.serialize import load_model, resumable_learn
        A2C = importlib.import_module("stable_baselines3.a2c.a2c").A2C
        assert (A2C, SubprocVecEnv, VecNormalize) == (vecenv.A2C, vecenv.SubprocVecEnv, vecenv.VecNormalize)
        with VecNormalize(make_vec_env("CartPole-v1", 2, vec_env_cls=SubprocVecEnv)) as venv:
            for steps in (20, 40):
                resumable_learn(A2C("MlpPolicy", venv), steps, "run")
            assert type(copy.copy(venv)) is VecNormalize
        print(load_model("run", make_vec_env("CartPole-v1")).learn(5)._fast.is_fused())
        print(A2C("MlpPolicy", "CartPole-v1", fused=False).fused)
        A2C("MlpPolicy", "CartPole-v1", policy_kwargs={"optimizer_class": torch.optim.SGD}).learn(5)
    """
    result = run_script(tmp_path, code, fresh=True)
    assert result.stdout == "True\nFalse\n"
    assert "too late for __main__.Early," in result.stderr and "despite" not in result.stderr
    assert "vecenv: A2C: default path, because it is a SGD" in result.stderr
