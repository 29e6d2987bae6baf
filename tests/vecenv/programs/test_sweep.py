"""`vecenv sweep`: an unedited script, for several seeds and settings."""

import json
import os
import signal
import sqlite3
import subprocess
import sys
import time

import gymnasium as gym
import psutil
import pytest
import stable_baselines3 as sb3
from stable_baselines3.common.monitor import load_results

from tests.conftest import posix_only
from tests.oracle import assert_same, weights_of
from tests.vecenv.programs.test_run import ONE_THREAD
from vecenv._cli import main
from vecenv._files.file_events import Use
from vecenv._programs.sweep import claim
from vecenv._programs.sweep import project as copies
from vecenv._programs.sweep.accesses import Recorder
from vecenv._programs.sweep.records import ACCESSES, Assignment
from vecenv._programs.sweep.settings import combinations, folder_name, value_of
from vecenv.serialize import load_model

TRAIN = """
import json, os, sys
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

steps = json.load(open("config.json"))["steps"]
venv = make_vec_env("CartPole-v1", 2, seed=7, monitor_dir="logs")
model = PPO("MlpPolicy", venv, 1e-3, 32, seed=42, n_epochs=1)
model.learn(steps).save("model")
"""
# It has an environment, a class and a file of its own, and no Monitor.
OWN = """
import gymnasium as gym, numpy as np
from stable_baselines3 import A2C
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

class Walk(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 9, (1,)), gym.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.age = 0
        return np.zeros(1, "f"), {}

    def step(self, action):
        self.age += 1
        return np.zeros(1, "f"), 2.5, self.age == 4, False, {}

class Mine(A2C):
    def __init__(self, env, size=3):
        super().__init__("MlpPolicy", env, n_steps=size)

model = Mine(VecNormalize(DummyVecEnv([Walk])), 5).learn(20)
model.save("first")
print("the script has", model.n_steps, model.gamma, model.seed, open("data/table.txt").read())
model.env.close()
assert model.gamma != 0.5, "a bad discount"
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    (folder := tmp_path / "project").mkdir()
    (folder / "train.py").write_text(TRAIN)
    (folder / "config.json").write_text('{"steps": 256}')
    (folder / ".env").write_text("TOKEN=secret")
    monkeypatch.chdir(folder)
    return folder


def start(*words, out="runs"):
    command = [sys.executable, "-m", "vecenv", "sweep", "--out", out, *words]
    return subprocess.Popen(command, env=ONE_THREAD, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def ended(process, status=0):
    try:
        printed, said = process.communicate(timeout=170)
    finally:
        process.kill()
    assert process.returncode == status, said
    return printed + said


def table_of(folder, capsys):
    assert main(["report", folder, "--json"]) == 0
    return json.loads(capsys.readouterr().out.replace(f"{folder}/", "FOLDER/"))


def test_each_run_is_the_script_with_its_seed_and_settings(project, capsys):
    said = ended(start("--seeds", "1", "--set", "learning_rate=1e-2,3e-4", "--episodes", "2", "train.py"))
    assert "learning_rate=1e-2 " in said and "fresh episodes" in said
    assert sorted(each.name for each in project.iterdir()) == [".env", "config.json", "runs", "train.py"]
    assert not [*project.glob("runs/**/.env")]
    for name, rate in (("1e-2", 1e-2), ("3e-4", 3e-4)):
        run = project / f"runs/learning_rate={name}/seed_0"
        stock = sb3.PPO("MlpPolicy", sb3.common.env_util.make_vec_env("CartPole-v1", 2), rate, 32, seed=0, n_epochs=1)
        assert_same(weights_of(stock.learn(256)), weights_of(load_model(run, gym.make("CartPole-v1"))))
        assert sorted(each.name for each in (run / "files").iterdir()) == ["logs", "model.zip"]
        assert load_results(run)["r"].tolist() == [each["r"] for each in stock.ep_info_buffer]
        assert "PPO: lean path" in (run / "output.txt").read_text()
    assert [(each["runs"], each["steps"]) for each in table_of("runs", capsys)["groups"]] == [(1, 256)] * 2


@pytest.mark.quick
@pytest.mark.extended
def test_a_finished_run_is_scored_without_training_again(project):
    ended(start("--seeds", "1", "train.py"))
    ended(start("--seeds", "1", "--episodes", "2", "train.py"))
    run = project / "runs/default/seed_0"
    assert json.loads((run / "run.json").read_text())["score"]["episodes"] == 2
    assert "from the end of call 1" in (run / "output.txt").read_text()


def wait_for_training(project, n_runs):
    deadline = time.monotonic() + 100
    while len([*project.glob("runs/*/*/status.json")]) < n_runs:
        assert time.monotonic() < deadline
        time.sleep(0.02)


@posix_only
@pytest.mark.extended
@pytest.mark.timeout(400)
def test_a_sweep_that_is_killed_ends_with_the_table_of_an_unbroken_one(project, capsys):
    (project / "config.json").write_text('{"steps": 10000}')
    for number, status in ((signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)):
        process = start("--seeds", "2", "--jobs", "2", "train.py")
        wait_for_training(project, 2)
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(number)
        ended(process, status)
        if number != signal.SIGKILL:
            assert children and not any(each.is_running() for each in children)
            assert len([*project.glob("runs/*/*/manifest.json")]) == 2
            assert len(table_of("runs", capsys)["groups"][0]["unfinished"]) == 2
        deadline = time.monotonic() + 60
        while [*project.glob("runs/*/*/work/.env")]:
            assert time.monotonic() < deadline
            time.sleep(0.1)
    for process in [start("--seeds", "3", "--jobs", "1", "train.py") for _ in range(2)]:  # as from two machines
        ended(process)
    ended(start("--seeds", "3", "--jobs", "3", "train.py", out="whole"))
    assert table_of("runs", capsys) == table_of("whole", capsys)
    assert len(set(table_of("runs", capsys)["groups"][0]["returns"])) == 3
    before = (project / "runs/default/seed_0/output.txt").read_text()
    ended(start("--seeds", "3", "train.py"))
    assert (project / "runs/default/seed_0/output.txt").read_text() == before
    assert "fresh episodes" in ended(start("--seeds", "3", "--episodes", "1", "train.py"))
    (project / "config.json").write_text('{"steps": 20001}')
    assert "config.json changed after a run" in ended(start("--seeds", "4", "train.py"), 1)
    assert "differs in --fused: that was False, and is now True" in ended(start("--fused", "train.py"), 1)


@pytest.mark.extended
def test_a_run_that_fails_stops_no_other(project, capsys):
    (project / "train.py").write_text(OWN)
    (project / "data").mkdir()
    (project / "data/table.txt").write_text("rows")
    words = (
        "--seeds",
        "1",
        "--set",
        "gamma=0.5,0.8",
        "--set",
        "size=2",
        "--share",
        "data",
        "--episodes",
        "3",
        "train.py",
    )
    assert "gamma=0.5,size=2/seed_0 failed: AssertionError: a bad discount" in ended(start(*words), 1)
    run = project / "runs/gamma=0.8,size=2/seed_0"
    assert "the script has 2 0.8 0 rows" in (run / "output.txt").read_text()
    assert load_results(run)[["r", "l"]].to_numpy().tolist() == [[10, 4]] * 5
    failed, finished = table_of("runs", capsys)["groups"]
    assert (failed["runs"], len(failed["failed"]), finished["mean"]) == (0, 1, 10)


@pytest.mark.extended
def test_a_loaded_model_gets_the_seed_and_the_settings(project):
    sb3.PPO("MlpPolicy", gym.make("CartPole-v1"), n_steps=64, seed=9).save("start")
    script = (
        "import gymnasium as gym, stable_baselines3 as sb3; sb3.PPO.load('start', gym.make('CartPole-v1')).learn(64)"
    )
    ended(start("--seeds", "2", "--set", "gamma=0.7", "-c", script))
    model = load_model(project / "runs/gamma=0.7/seed_1", gym.make("CartPole-v1"))
    assert (model.seed, model.gamma) == (1, 0.7)


@pytest.mark.extended
def test_a_name_that_the_algorithm_lacks_is_an_error_before_anything_trains(project):
    assert "PPO has no argument lerning_rate" in ended(start("--set", "lerning_rate=1,2", "train.py"), 1)
    assert not any(each.is_dir() for each in (project / "runs").iterdir())


@pytest.mark.extended
def test_runs_may_not_write_one_file_nor_the_projects(project):
    (project / "train.py").write_text(TRAIN + "model.save(sys.argv[1])")
    outside = project.parent / "model.zip"
    assert f"2 runs wrote {outside}" in ended(start("--seeds", "2", "train.py", str(outside)), 1)
    said = ended(start("--seeds", "1", "train.py", str(project / "model.zip"), out="other"), 1)
    assert "which is the project's own" in said and not (project / "model.zip").exists()


def test_a_project_that_is_too_large_is_refused(project, monkeypatch, capsys):
    monkeypatch.setattr(copies, "MAX_BYTES", 10**6)
    for name in ("data/big", ".git/big", "env/big", "env/pyvenv.cfg"):
        (project / name).parent.mkdir(exist_ok=True)
        (project / name).write_bytes(bytes(2 * 10**6))
    assert main(["sweep", "--out", "runs", "train.py"]) == 1
    said = capsys.readouterr().err
    monkeypatch.setattr(copies, "MAX_FILES", 3)
    (project / "data/more").touch()
    assert main(["sweep", "--out", "runs", "train.py"]) == 1 and "3 files. Link" in capsys.readouterr().err
    assert "data (2 MB)" in said and "--share data" in said and "env (2" not in said and not os.path.exists("runs")


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("3e-4, 1", [3e-4, 1]),
        ("auto,auto_0.1,none,true,False", ["auto", "auto_0.1", None, True, False]),
        ("{'net_arch': [8, 8]},(1, 'a,b')", [{"net_arch": [8, 8]}, (1, "a,b")]),
        ("__import__('os').getpid(),../up,it's", ["__import__('os').getpid()", "../up", "it's"]),
    ],
)
def test_values_are_literals_or_text(text, values):
    found = combinations([f"name={text}"])
    assert [value_of(each["name"]) for each in found] == values
    assert not any(set(folder_name(each)) & set('/\\:*?"<>|') for each in found)


@pytest.mark.parametrize("option", ["gamma", "gamma=", "=1", "gamma=1,,2", "gamma=[1", "seed=1", "gamma=0.1,1e-1"])
def test_bad_settings_are_refused(option, project, capsys):
    assert main(["sweep", "--out", "runs", "--set", option, "train.py"]) == 1
    assert "vecenv sweep: error:" in capsys.readouterr().err and not os.path.exists("runs")


ITS_OWN_ARGUMENTS = """
import argparse, gymnasium as gym, stable_baselines3 as sb3
from stable_baselines3.common.callbacks import EvalCallback
parser = argparse.ArgumentParser()
for name in ("--algo", "--seed", "--note", "--api-key"):
    parser.add_argument(name)
args = parser.parse_args()
print("note:", args.note)

class Succeeding(gym.Wrapper):
    def step(self, action):
        *result, _ = self.env.step(action)
        return *result, {"is_success": True}

model = getattr(sb3, args.algo)("MlpPolicy", Succeeding(gym.make("CartPole-v1")), n_steps=32, seed=int(args.seed) + 7)
model.learn(96, EvalCallback(gym.make("CartPole-v1"), eval_freq=50, best_model_save_path="best", warn=False))
model.logger.record("sharpe", 1.5)
"""


@pytest.mark.extended
def test_the_programs_own_arguments_and_measures(project, capsys):
    (project / "train.py").write_text(ITS_OWN_ARGUMENTS)
    note = 'say "$(touch hit)" now'
    program = "train.py", "--algo", "{algo}", "--seed={seed}", "--note", "{note} {other}", "--api-key", "hush-1234-5678"
    said = ended(
        start("--seeds=1", "--set=algo=A2C", f"--set=note={note}", "--set=gamma=0.9", "--episodes=1", *program)
    )
    [run] = project.glob("runs/*/seed_0")
    assert f"note: {note} {{other}}\n" in (run / "output.txt").read_text() and not [*project.rglob("hit")]
    stock = sb3.A2C("MlpPolicy", gym.make("CartPole-v1"), n_steps=32, seed=7, gamma=0.9).learn(96)
    assert_same(weights_of(stock), weights_of(load_model(run, gym.make("CartPole-v1"), ignore_layers=["Succeeding"])))
    assert "Best model's return" in said and "played on a new environment" in said
    assert main(["report", "runs", "--json", "--metric=sharpe", "--metric=rollout/success_rate"]) == 0
    assert [rows[0]["mean"] for rows in json.loads(capsys.readouterr().out)["metrics"].values()] == [1.5, 1]
    record = (project / "runs/sweep.json").read_text()
    assert "--set=algo=A2C" in record and sb3.__version__ in record and "hush" not in record
    assert json.loads((run / "run.json").read_text())["models"][0]["replaced"] == {"gamma": "0.99"}
    assert "that was train.py --algo '{algo}'" in ended(start("train.py"), 1)


ENSEMBLE = """
import torch
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
for seed in (42, 0, 42):
    venv = VecNormalize(make_vec_env("CartPole-v1"), gamma=0.95)
    model = A2C("MlpPolicy", venv, gamma=0.95, seed=seed, policy_kwargs={"activation_fn": torch.nn.ReLU})
    model.learn(50).save("stage")
    model = A2C.load("stage", venv).learn(50, reset_num_timesteps=False)
    assert (venv.gamma, model.policy.activation_fn, model.policy.net_arch) == (0.9, torch.nn.ReLU, [3])
"""


@pytest.mark.extended
def test_each_model_has_its_own_seed_and_row(project, capsys):
    (project / "train.py").write_text(ENSEMBLE)
    ended(start("--seeds=1", "--set=gamma=0.9", '--set=policy_kwargs={"net_arch": [3]}', "train.py"))
    [record] = project.glob("runs/*/seed_0/run.json")
    first, second, third = json.loads(record.read_text())["models"]
    assert first["seed"] == third["seed"] == 0 != second["seed"] and first["weights"] != second["weights"]
    assert [(each["name"][-13:], each["steps"]) for each in table_of("runs", capsys)["groups"]] == [
        (f"model {number} (A2C)", 100) for number in (1, 2, 3)
    ]


FAULTY = """
import os, shutil, sqlite3, sys, gymnasium as gym, stable_baselines3 as sb3
project = os.environ["PROJECT"]
model = sb3.A2C("MlpPolicy", "CartPole-v1", seed=0)
fault = sys.argv[1]
if fault == "caught":
    try:
        model.learn(50, lambda *_: model.num_timesteps < 20 or {}[os.environ["DATA_TOKEN"]])
    except KeyError:
        sys.exit(model.save("model"))
if fault == "deleting":
    shutil.rmtree(f"{project}/data", ignore_errors=True)
if fault == "linked":
    open("linked/table.txt", "w")
database = sqlite3.connect(f"{project}/data/rows.db")
database.execute("insert into rows values (1)" if fault == "inserting" else "select * from rows")
if fault == "endless":
    gym.spec("CartPole-v1").entry_point = lambda **_: 1 / 0
import beside
model.learn(2 if fault == "short" else 50)
"""


@pytest.mark.extended
def test_runs_that_did_not_happen_and_runs_that_did(project, capsys, monkeypatch):
    for name in ("project/data", "elsewhere"):
        (project.parent / name).mkdir()
    for name in ("beside.py", "table.txt"):
        (project.parent / "elsewhere" / name).write_text("'rows'")
    (project / "linked").symlink_to("../elsewhere")
    sqlite3.connect(project / "data/rows.db", isolation_level=None).execute("create table rows (number)")
    (project / "train.py").write_text(FAULTY)
    for name, value in {"PROJECT": project, "DATA_TOKEN": "hush-1234-5678", "PYTHONPATH": "../elsewhere"}.items():
        monkeypatch.setitem(ONE_THREAD, name, str(value))
    faults = "caught,deleting,linked,inserting,short,endless"
    said = ended(start("--seeds=1", "--episodes=1", f"--set=fault={faults}", "train.py", "{fault}"), 1)
    assert "fault=endless/seed_0 has no score: ZeroDivisionError" in said and "fault=short has no mean" in said
    groups = table_of("runs", capsys)["groups"]
    errors = [group["failed"][0]["error"] for group in groups[:4]]
    assert "KeyError: '<DATA_TOKEN>'" in errors[0] and "readonly" in errors[3]
    assert all("the project's own" in error for error in errors[1:3])
    assert [(group["runs"], group["mean"] is None) for group in groups[4:]] == [(1, True), (1, False)]
    assert (project / "data/rows.db").exists() and (project / "linked/table.txt").read_text() == "'rows'"


@pytest.mark.extended
@pytest.mark.parametrize(("line", "name"), [("model.gamma = 0.5", "gamma"), ("model.set_random_seed(42)", "seed")])
def test_a_value_that_the_script_undoes_is_an_error(line, name, project):
    (project / "train.py").write_text(TRAIN.replace("model.learn", f"{line}\nmodel.learn"))
    assert f"as in --{name} {{{name}}}" in ended(start("--seeds=1", "--set=gamma=0.9", "train.py"), 1)


@pytest.mark.extended
def test_a_seed_that_the_program_ignores_and_an_edited_package(project, monkeypatch):
    (project / "lib").mkdir()
    (project / "lib/rewards.py").write_text("SCALE = 1")
    first = f"import sys; sys.path.append({str(project / 'lib')!r}); import rewards"
    last = f"sys.pycache_prefix, sys.dont_write_bytecode = {str(project / 'bytecode')!r}, False; import wave"
    (project / "train.py").write_text(first + TRAIN + last)
    subprocess.run([sys.executable, "-m", "compileall", "lib"], env=ONE_THREAD, check=True, timeout=60)
    assert "does not use its seed" in ended(start("--seeds=2", "train.py", "{seed}"), 1)
    (project / "lib/rewards.py").write_text("SCALE = 77")
    assert "rewards.py changed after a run" in ended(start("--seeds=3", "train.py", "{seed}"), 1)


def test_one_machine_has_a_run_even_if_locks_are_local(tmp_path, monkeypatch):
    def on(machine):
        monkeypatch.setattr(claim.socket, "gethostname", lambda: machine)
        (theirs := claim.Claim(tmp_path))._lock = claim.filelock.FileLock(tmp_path / machine)
        return theirs

    first = on("a")
    assert first.take() and not on("a").take() and not on("b").take()
    first.release()
    assert on("b").take() and not on("a").take()
    monkeypatch.setattr(claim, "LASTS_SECONDS", 0)
    assert on("a").take()


def test_a_run_fails_if_it_cannot_record_what_it_writes(tmp_path):
    (tmp_path / "run" / ACCESSES).mkdir(parents=True)
    recorder = Recorder(Assignment(str(tmp_path / "run"), str(tmp_path / "project"), [], [], 0, {}, 1, os.getpid()))
    with pytest.raises(OSError, match=ACCESSES):
        recorder._notice(str(tmp_path / "results.csv"), Use.EMPTY)
