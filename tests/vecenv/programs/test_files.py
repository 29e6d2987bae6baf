"""The files of a resumed program end as those of an unbroken run, or the line at the start names them."""

import gzip
import pickle
import signal
import textwrap

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.conftest import linux_only
from tests.oracle import run_script

pytestmark = linux_only
START = """
import os, shutil, signal, vecenv
from pathlib import Path
vecenv.install(resume="job")
import gymnasium as gym, numpy as np
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from vecenv.serialize._resuming import call as calls
calls._SAVE_SECONDS, calls._SAVE_SHARE = 0, float("inf")
os.makedirs("out", exist_ok=True)

def may_die(point):
    if os.environ["KILL"] == str(point):
        os.kill(os.getpid(), signal.SIGKILL)

class Steps(BaseCallback):
    def __init__(self, act=lambda step: None):
        super().__init__()
        self.act = act

    def _on_step(self):
        self.act(self.num_timesteps)
        may_die(self.num_timesteps)
        return True

def new_model(env="CartPole-v1", **options):
    return A2C("MlpPolicy", env, **dict(seed=0, n_steps=2, policy_kwargs=dict(net_arch=[2])) | options)
"""
DRAWN = """
def act(point):
    for number, (verb, name) in enumerate({plan}.get(point, [])):
        path, row = Path("out", name), f"{{verb}} at {{point}}\\n"
        if verb == "write":
            path.write_text(row)
        elif verb == "append":
            with path.open("a") as file:
                file.write(row)
        elif verb == "replace":
            Path("out/staged").write_text(row)
            os.replace("out/staged", path)
        elif verb == "delete":
            path.unlink(missing_ok=True)
        else:
            shutil.rmtree("out")
            os.mkdir("out")
    with open("shared", "a") as file:
        print("ours", point, file=file)

model = new_model()
for call in range(3):
    act(f"before {{call}}")
    may_die(f"before {{call}}")
    model.learn(4, Steps(act), reset_num_timesteps=False)
act("end")
may_die("end")
"""
points = st.sampled_from([*range(1, 13), *["before 0", "before 1", "before 2", "end"] * 2])
verbs = st.sampled_from(["write", "append", "append", "replace", "delete"] * 2 + ["clear"])
plans = st.dictionaries(points, st.lists(st.tuples(verbs, st.sampled_from("abc")), min_size=1, max_size=3), min_size=4)


def launch(folder, code, kill=None, status=None):
    folder.mkdir(exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KILL", str(kill))
        done = run_script(folder, START + textwrap.dedent(code), check=False)
    assert done.returncode in ((0, -signal.SIGKILL) if status is None else [status]), done.stderr
    return done


def contents(folder):
    return {path.name: path.read_bytes() for path in (folder / "out").iterdir()}


def broken_and_unbroken(tmp_path, code, *kills):
    """Return the files of each, and what the broken one has said."""
    launch(tmp_path / "unbroken", code, status=0)
    said = [launch(tmp_path / "broken", code, kill, -signal.SIGKILL if kill else 0).stderr for kill in (*kills, None)]
    assert "goes on from" in said[-1]
    return contents(tmp_path / "broken"), contents(tmp_path / "unbroken"), "".join(said)


@pytest.mark.extended
@settings(max_examples=20)
@given(plans, st.lists(st.tuples(points, st.booleans()), min_size=1, max_size=3))
def test_drawn_programs_that_are_killed_at_drawn_points(tmp_path_factory, plan, kills):
    unbroken, broken, code = tmp_path_factory.mktemp("a"), tmp_path_factory.mktemp("b"), DRAWN.format(plan=plan)
    launch(unbroken, code)
    said = ""
    for point, another_appends in kills:
        said += launch(broken, code, point).stderr
        with open(broken / "shared", "a") as file:
            file.write("theirs\n" * another_appends)
    said += launch(broken, code, status=0).stderr
    ours, expected = contents(broken), contents(unbroken)
    differing = [name for name in {*ours, *expected} if ours.get(name) != expected.get(name)]
    assert all(f"out/{name}" in said for name in differing), (ours, expected, said)
    rows, expected_rows = ((each / "shared").read_text().splitlines() for each in (broken, unbroken))
    assert rows.count("theirs") == sum(another_appends for _, another_appends in kills)
    own_rows = [row for row in rows if row != "theirs"]
    assert own_rows == expected_rows or (f"{broken}/shared" in said and {*expected_rows, "theirs"} == {*rows})


@pytest.mark.parametrize("delete", ["shutil.rmtree('out')", "os.system('rm -r out')"])
@pytest.mark.first_stage(delete=["shutil.rmtree('out')"])
def test_checkpoints_outlive_a_script_that_deletes_their_folder(delete, tmp_path):
    code = f"""
        import torch
        {delete}
        best = EvalCallback(make_vec_env("CartPole-v1", seed=0), None, None, 1, 3, "out", "out", verbose=0)
        native = Steps(lambda step: step == 2 and torch.save(step, "out/native.pt"))
        new_model().learn(8, [CheckpointCallback(2, "out"), best, native])
    """
    launch(tmp_path, code, 7)
    early = contents(tmp_path)
    assert "may not" not in launch(tmp_path, code).stderr
    final = contents(tmp_path)
    assert final["rl_model_2_steps.zip"] == early["rl_model_2_steps.zip"]
    assert len(final) == 7 and {"best_model.zip", "native.pt", "rl_model_8_steps.zip"} < final.keys()
    launch(tmp_path, code)
    assert contents(tmp_path) == final


@pytest.mark.extended
def test_pickles_arrays_and_rows_with_a_time_are_appended_once(tmp_path):
    code = """
        import pickle, time
        model = new_model()
        for stage in range(3):
            model.learn(4, Steps(), reset_num_timesteps=False)
            with open("out/pickles", "ab") as pickles, open("out/arrays", "ab") as arrays:
                pickle.dump(["\\n"] * stage, pickles)
                np.save(arrays, np.full(3, 10 + stage))
            with open("out/rows", "a") as rows:
                print(stage, time.time(), file=rows)
            may_die(f"after {stage}")
    """
    ours, expected, said = broken_and_unbroken(tmp_path, code, "after 0", 7, "after 2")
    assert (ours["pickles"], ours["arrays"]) == (expected["pickles"], expected["arrays"]) and "may not" not in said
    assert [row[:1] for row in ours["rows"].splitlines()] == [b"0", b"1", b"2"]
    with open(tmp_path / "broken/out/pickles", "rb") as pickles, open(tmp_path / "broken/out/arrays", "rb") as arrays:
        assert [(len(pickle.load(pickles)), np.load(arrays)[0]) for _ in range(3)] == [(0, 10), (1, 11), (2, 12)]


@pytest.mark.extended
def test_the_logs_of_an_environment_in_a_worker(tmp_path):
    code = """
        class Logging(gym.Wrapper):
            def __init__(self, env):
                super().__init__(env)
                Path("out/appended").write_text("header\\n")
                self.file = open("out/held", "w")

            def step(self, action):
                with open("out/appended", "a") as file:
                    print(result := self.env.step(action), file=file)
                print(result, file=self.file)
                return result

            def close(self):
                self.file.close()

        venv = vecenv.SubprocVecEnv([lambda: Logging(gym.make("CartPole-v1"))])
        new_model(venv).learn(12, Steps()).env.close()
    """
    ours, expected, said = broken_and_unbroken(tmp_path, code, 5, 10)
    assert ours == expected and len(ours["held"].splitlines()) == 12 and "may not" not in said


@pytest.mark.extended
def test_each_stage_finds_the_files_as_its_own_call_left_them(tmp_path):
    code = """
        def note(step):
            Path("out/best").write_text(str(step)), Path("out/moved").write_text(str(step))

        model = new_model()
        for stage in range(3):
            model.learn(4, Steps(note), reset_num_timesteps=False)
            shutil.copy("out/best", f"out/best_{stage}")
            os.rename("out/moved", f"out/moved_{stage}")
    """
    ours, expected, said = broken_and_unbroken(tmp_path, code, 7, 11)
    assert ours == expected and ours["best_0"] == ours["moved_0"] == b"4" and "may not" not in said


@pytest.mark.extended
def test_a_log_is_not_emptied_if_it_cannot_be_kept(tmp_path):
    code = """
        import resource
        if os.environ["KILL"] == "None":
            resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        log = open("out/log", "w")
        new_model().learn(8, Steps(lambda step: print("x" * 20_000, file=log, flush=True)))
    """
    launch(tmp_path, code, 7)
    assert "out/log was written during training, and vecenv cannot keep" in launch(tmp_path, code, status=1).stderr
    assert len(contents(tmp_path)["log"]) == 7 * 20_001


@pytest.mark.extended
@pytest.mark.parametrize("in_training", [False, True])
def test_another_processs_edit_stays(in_training, tmp_path):
    code = f"""
        Path("out/shared.json").write_text("ours")
        if os.environ["KILL"] == "None":
            os.system("echo theirs > out/shared.json")
        new_model().learn(8, Steps(lambda step: step == 1 and {in_training} and open("out/shared.json", "w")))
    """
    launch(tmp_path, code, 5)
    assert ("out/shared.json" in launch(tmp_path, code).stderr) == in_training
    assert contents(tmp_path)["shared.json"] == b"theirs\n"


@pytest.mark.extended
def test_what_a_longer_run_writes_outside_learn_is_new(tmp_path):
    code = """
        Path("out/config.json").write_text("{0}")
        scores = open("out/scores", "w")
        print(new_model().learn({0}).num_timesteps, file=scores, flush=True)
    """
    for steps in (4, 8):
        launch(tmp_path, code.format(steps))
    assert contents(tmp_path) == {"config.json": b"8", "scores": b"8\n"}


@pytest.mark.extended
def test_a_database_a_video_and_a_compressed_log_are_named(tmp_path):
    code = """
        import gzip, sqlite3
        from stable_baselines3.common.vec_env import VecVideoRecorder
        log, database = gzip.open("out/log.gz", "wt"), sqlite3.connect("out/rows.db", isolation_level=None)
        database.execute("create table if not exists rows (stage)")
        venv = VecVideoRecorder(make_vec_env("CartPole-v1"), "out", lambda step: step == 0, 99)
        model = new_model(venv)
        for stage in range(2):
            model.learn(4, Steps(lambda step: print(step, file=log, flush=True)), reset_num_timesteps=False)
            database.execute("insert into rows values (?)", [stage])
        log.close()
    """
    launch(tmp_path, code, 8)
    said = launch(tmp_path, code, status=0).stderr
    assert all(name in said for name in ("out/log.gz", "out/rows.db", "to-step-99.mp4"))
    assert gzip.decompress(contents(tmp_path)["log.gz"]) == b"7\n8\n"
    with gzip.open(max(tmp_path.glob("out/log.gz.before-resume-*"))) as earlier:
        assert earlier.read1(12) == b"1\n2\n3\n4\n5\n6\n"
