"""`vecenv run --resume`: a program that is killed ends with the files of one that never was."""

import shutil
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import filelock
import pytest
import stable_baselines3 as sb3

from tests.conftest import posix_only
from tests.oracle import assert_same, run_cell
from tests.script_server import run_forked
from tests.vecenv.programs.outputs import content_of, content_of_model, files_in
from tests.vecenv.programs.test_run import ONE_THREAD
from vecenv.serialize import load_policy

pytestmark = posix_only
START = """
import mortal, os, sys, time
import gymnasium as gym
import numpy as np
from sb3_contrib import ARS, QRDQN, MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, DQN, PPO, SAC
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize

SMALL = dict(n_steps=32, batch_size=32, n_epochs=2)
OFF = dict(learning_starts=20, batch_size=8, buffer_size=500, train_freq=16, policy_kwargs=dict(net_arch=[8]))

class Notes(BaseCallback):
    def __init__(self):
        super().__init__()
        self.file = open("out/notes.txt", "w")

    def _on_step(self):
        if self.n_calls % 20 == 0:
            print(self.num_timesteps, self.locals["new_obs"].sum(), file=self.file)
            with open("out/appended.txt", "a") as file:
                print(self.num_timesteps, self.locals["new_obs"].sum(), file=file)
        return True

if __name__ == "__main__":
    os.makedirs("out", exist_ok=True)
"""
SHAPES = {
    "one long call": """
        venv = VecNormalize(make_vec_env("CartPole-v1", 2, seed=0, monitor_dir="out"))
        scorer = EvalCallback(VecNormalize(make_vec_env("CartPole-v1", seed=1)), eval_freq=64, n_eval_episodes=2,
                              log_path="out", best_model_save_path="out")
        model = PPO("MlpPolicy", venv, seed=0, tensorboard_log="out", **SMALL)
        model.learn(640, [scorer, CheckpointCallback(96, "out", save_vecnormalize=True), Notes()])
        model.save("out/final")
        venv.save("out/statistics.pkl")
    """,
    "a loop": """
        venv = make_vec_env("CartPole-v1", seed=0, monitor_dir="out")
        model = PPO("MlpPolicy", venv, seed=0, tensorboard_log="out", **SMALL)
        judge, notes = make_vec_env("CartPole-v1", seed=1), Notes()
        for number in range(5):
            model.learn(64, notes, reset_num_timesteps=False)
            model.save(f"out/{number}")
            model.save("out/latest")
            with open("out/scores.txt", "a") as file:
                print(number, evaluate_policy(PPO.load("out/latest"), judge, 2), file=file)
    """,
    "a loop that resets the count": """
        model = A2C("MlpPolicy", "Pendulum-v1", seed=0, n_steps=16, tensorboard_log="out")
        for number in range(5):
            model.learn(total_timesteps=32, log_interval=1).save(f"out/{number}")
    """,
    "a loop with a replay buffer": """
        model = SAC("MlpPolicy", "Pendulum-v1", seed=0, **OFF)
        model.set_logger(configure("out", ["csv"]))
        for number in range(5):
            model.learn(32, reset_num_timesteps=False).save(f"out/{number}")
            model.save_replay_buffer(f"out/buffer_{number}")
            model.logger.dump(model.num_timesteps)
    """,
    "a loop on Box2D": """
        model = PPO("MlpPolicy", "LunarLander-v3", seed=0, **SMALL)
        for number in range(5):
            model.learn(64, reset_num_timesteps=False).save(f"out/{number}")
    """,
    "several models": """
        venv = make_vec_env("CartPole-v1", seed=0, monitor_dir="out")
        models = [DQN("MlpPolicy", venv, seed=0, **OFF), A2C("MlpPolicy", venv, seed=1, n_steps=16)]
        models.append(QRDQN("MlpPolicy", "Acrobot-v1", seed=2, **OFF))
        for number, model in enumerate(models * 2):
            model.learn(32, reset_num_timesteps=False).save(f"out/{number}")
        models[0].save_replay_buffer("out/buffer")
    """,
    "a model from load": """
        PPO("MlpPolicy", "CartPole-v1", seed=0, **SMALL).learn(64).save("out/first")
        PPO.load("out/first", gym.make("CartPole-v1")).learn(256, reset_num_timesteps=False).save("out/second")
    """,
    "a script that loads its own latest": """
        venv = make_vec_env("CartPole-v1", seed=0)
        model = PPO("MlpPolicy", venv, seed=0, **SMALL)
        if os.path.exists("out/latest.zip"):
            model = PPO.load("out/latest", venv)
        while model.num_timesteps < 320:
            model.learn(96, reset_num_timesteps=False).save("out/latest")
    """,
    "workers": """
        venv = make_vec_env("CartPole-v1", 2, seed=0, monitor_dir="out", vec_env_cls=SubprocVecEnv)
        model = PPO("MlpPolicy", venv, seed=0, **SMALL)
        for number in range(3):
            model.learn(192, reset_num_timesteps=False).save(f"out/{number}")
        venv.close()
    """,
    "sb3-contrib": """
        model = RecurrentPPO("MlpLstmPolicy", "CartPole-v1", seed=0, policy_kwargs=dict(lstm_hidden_size=8), **SMALL)
        model.learn(160).save("out/first")
        env = gym.make("CartPole-v1")
        env.unwrapped.action_masks = lambda: [True, True]
        MaskablePPO("MlpPolicy", env, seed=0, **SMALL).learn(160).save("out/second")
    """,
}
SHAPES["--fused"] = SHAPES["a loop with a replay buffer"] + SHAPES["a loop"]
# Before a save's manifest is in place, which loses the steps since the last one; and after, but before its model is.
KILLS = ["SIGKILL 4 manifest.json", "SIGKILL 3 model.pkl"]


def launch(folder, *words, kill=None, fresh=False):
    """:param fresh: use a new interpreter, which takes four seconds longer."""
    variables = ONE_THREAD | ({"KILL": kill} if kill else {})
    if not fresh and sys.platform == "linux":
        return run_forked(["vecenv", "run", *words], folder, variables, 170)
    command = [sys.executable, "-m", "vecenv", "run", *words]
    return subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True, timeout=170)


def project(folder, code):
    folder.mkdir(exist_ok=True)
    shutil.copy(Path(__file__).with_name("mortal.py"), folder)
    (folder / "train.py").write_text(START + textwrap.indent(textwrap.dedent(code), "    "))
    return folder


def resume(folder, *flags, kill=None, status=None, program=("train.py",), fresh=False):
    done = launch(folder, "--resume", "job", *flags, *program, kill=kill, fresh=fresh)
    assert done.returncode == (-signal.SIGKILL * bool(kill) if status is None else status), done.stderr
    return done.stderr


def test_a_killed_loop_ends_with_sb3s_weights(tmp_path):
    code = """
        model = A2C("MlpPolicy", "CartPole-v1", seed=0)
        for number in range(3):
            model.learn(10, reset_num_timesteps=False).save("out/model")
    """
    resume(project(tmp_path, code), kill="SIGKILL 6 manifest.json")
    assert "goes on from step 15" in resume(tmp_path, fresh=True)
    sb3.A2C("MlpPolicy", "CartPole-v1", seed=0).learn(30).save(tmp_path / "stock")
    assert_same(content_of(tmp_path / "out/model.zip"), content_of(tmp_path / "stock.zip"))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.extended
def test_two_kills_change_no_file(shape, tmp_path):
    flags = [shape] if shape.startswith("--") else []
    unbroken, killed = (project(tmp_path / name, SHAPES[shape]) for name in ("unbroken", "killed"))
    assert launch(unbroken, *flags, "train.py").returncode == 0
    said = [resume(killed, *flags, kill=kill) for kill in (*KILLS, None)]
    assert "goes on from" in said[1] and "goes on from" in said[2]
    assert "cannot" not in "".join(said) and "new episodes" not in "".join(said)
    assert_same(files_in(killed / "out"), files_in(unbroken / "out"))
    assert len([*killed.glob("job/**/replay_buffer*")]) == {"several models": 2, "--fused": 1}.get(
        shape, "buffer" in shape
    )
    assert load_policy("auto", killed / "job", None).policy


@pytest.mark.extended
def test_a_program_without_a_seed_and_with_the_time_in_its_folder(tmp_path):
    code = """
        folder = f"out/{time.time_ns()}"
        venv = make_vec_env("CartPole-v1", monitor_dir=folder)
        model = PPO("MlpPolicy", venv, seed=np.random.randint(10**6), **SMALL)
        scorer = EvalCallback(make_vec_env("CartPole-v1"), eval_freq=32, n_eval_episodes=1, best_model_save_path=folder)
        model.learn(320, [scorer, CheckpointCallback(32, folder)]).save(f"{folder}/final")
        PPO.load(f"{folder}/best_model")
    """
    project(tmp_path, code)
    resume(tmp_path, kill="SIGTERM 1 begun.pkl", status=143)
    shutil.copytree(tmp_path, other := tmp_path / "unbroken")
    for kill in (*KILLS, None):
        resume(tmp_path, kill=kill)
    resume(other)
    assert_same(*(files_in(max((each / "out").iterdir())) for each in (tmp_path, other)))


@pytest.mark.extended
def test_a_launch_that_is_catching_up_replaces_no_good_file(tmp_path):
    code = """
        model = SAC("MlpPolicy", "Pendulum-v1", seed=0, **OFF)
        for number in range(5):
            model.learn(32, reset_num_timesteps=False).save("out/latest")
            model.save_replay_buffer("out/buffer")
            if os.path.exists("die"):
                os._exit(7)
    """
    resume(project(tmp_path, code), kill="SIGKILL 4 begun.pkl")
    before = files_in(tmp_path / "out")
    (tmp_path / "die").touch()
    resume(tmp_path, status=7)
    assert_same(files_in(tmp_path / "out"), before)
    assert before["latest.zip"]["steps"] == 96


@pytest.mark.extended
def test_sigterm_saves_and_a_changed_program_is_refused_by_name(tmp_path):
    code = """
        class Task(gym.Wrapper):
            def __init__(self, env):
                super().__init__(env)
                self.port = os.getpid()

        model = PPO("MlpPolicy", Task(gym.make("CartPole-v1")), seed=0, gamma=0.9, **SMALL)
        try:
            model.learn(320)
        except Exception:
            pass
        finally:
            model.save("out/model")
    """
    resume(project(tmp_path, code), kill="SIGTERM 2 manifest.json", status=143)
    good = content_of(tmp_path / "out/model.zip")
    assert content_of_model(tmp_path / "job")["steps"] == good["steps"] == 32
    assert "pass --ignore Task.port." in resume(tmp_path, status=1)
    project(tmp_path, code.replace("0.9", "0.8"))
    assert "gamma was 0.9 and is now 0.8" in resume(tmp_path, "--ignore", "Task.port", status=1)
    assert_same(content_of(tmp_path / "out/model.zip"), good)
    with filelock.FileLock(project(tmp_path, code) / "job/calls/.lock"):
        assert "Another process is training" in resume(tmp_path, status=1)
    assert "goes on from step 32" in resume(tmp_path, "--ignore", "Task.port")
    project(tmp_path, code.replace("320", "384"))
    assert "goes on from step 320" in resume(tmp_path, "--ignore=Task.port")
    assert content_of(tmp_path / "out/model.zip")["steps"] == 384


@pytest.mark.extended
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("import vecenv.serialize._resuming.program.launch as launch; launch.MAX_CALLS = 2", "more than 2 times"),
        ("open('job/model.pkl', 'w').close()", "model.pkl is no part of a vecenv checkpoint"),
        ("mortal.calls.write_checkpoint = lambda *_: open('/dev/null/x', 'w')", "Not a directory"),
    ],
)
def test_a_run_that_cannot_be_saved_says_so_and_trains_on(change, reason, tmp_path):
    code = f"""
        {change}
        model = A2C("MlpPolicy", "CartPole-v1", seed=0)
        for _ in range(4):
            model.learn(10, reset_num_timesteps=False).save("out/model")
    """
    said = resume(project(tmp_path, code))
    assert said.count("cannot be saved from here on") == 1 and reason in said
    assert content_of(tmp_path / "out/model.zip")["steps"] == 40


@pytest.mark.extended
def test_resumable_learn_is_left_to_itself(tmp_path):
    code = """
        from vecenv.serialize import resumable_learn
        resumable_learn(PPO("MlpPolicy", "CartPole-v1", seed=0, **SMALL), 256, "own")
    """
    for kill in (KILLS[0], None):
        said = resume(project(tmp_path, code), kill=kill)
    assert "own goes on from step" in said and not (tmp_path / "job/manifest.json").exists()


@pytest.mark.extended
def test_in_a_notebook(tmp_path):
    cell = """
import vecenv
from stable_baselines3 import A2C

def train(folder, n_calls):
    vecenv.install(resume=folder)
    model = A2C("MlpPolicy", "CartPole-v1", seed=0)
    for _ in range(n_calls):
        model.learn(20, reset_num_timesteps=False)

train("unbroken", 3), train("job", 2), train("job", 3)
"""
    run_cell(tmp_path, cell)
    assert_same(*(content_of_model(tmp_path / name) for name in ("job", "unbroken")))
    assert sorted(each.name for each in tmp_path.glob("job/calls/[0-9]")) == ["1", "2"]


@pytest.mark.extended
@pytest.mark.parametrize(
    "words",
    [
        "ppo --env CartPole-v1 -n 2560 --eval-freq 512",
        "sac --env Pendulum-v1 -n 400 --eval-freq 100 -params train_freq:40 batch_size:16",
    ],
)
def test_rl_zoo3(words, tmp_path):
    program = ["train.py", "--seed", "0", "--eval-episodes", "1", "-f", "out", "--algo", *words.split()]
    unbroken, killed = (project(tmp_path / name, "from rl_zoo3.train import train; train()") for name in ("a", "b"))
    assert launch(unbroken, *program).returncode == 0
    for kill in (*KILLS, None):
        said = resume(killed, kill=kill, program=program)
    ours, theirs = (files_in(max(each.glob("out/*/*"))) for each in (killed, unbroken))
    assert "goes on from step" in said and {"best_model.zip", "evaluations.npz"} < ours.keys()
    assert_same(ours, theirs)


@pytest.mark.extended
def test_without_flock_a_killed_run_can_go_on(tmp_path, monkeypatch):
    (tmp_path / "system").mkdir()
    (tmp_path / "system/sitecustomize.py").write_text(
        "import errno, fcntl\ndef flock(*_): raise OSError(errno.ENOSYS, 'no flock')\nfcntl.flock = flock"
    )
    monkeypatch.setitem(ONE_THREAD, "PYTHONPATH", str(tmp_path / "system"))
    project(tmp_path, 'A2C("MlpPolicy", "CartPole-v1", seed=0).learn(30)')
    resume(tmp_path, "--ignore", ".lock", kill=KILLS[0], fresh=True)
    assert "pass --ignore .lock" in resume(tmp_path, status=1, fresh=True)
    assert "goes on from step 10" in resume(tmp_path, "--ignore", ".lock", fresh=True)
