"""Training longer, changed environments, logs, costs, and the files of a run."""

import csv
import errno
import json
import os
import shutil
import warnings
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
import stable_baselines3 as sb3
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback, EvalCallback
from stable_baselines3.common.logger import Image, configure

import vecenv
from tests import envs
from tests.oracle import ROOT, assert_same, weights_of
from tests.serialize.resuming.scripts import KillAt, Killed, Tallying, assert_goes_on_as_unbroken, build, stop_and_go
from vecenv.serialize import (
    SaveBestCheckpoint,
    SaveCheckpoints,
    load_model,
    make_eval_env,
    resumable_learn,
    save_stable_model,
)
from vecenv.serialize._checkpoint import folder as files

ppo = partial(build, "PPO Pendulum-v1", learning_rate=1e-3)


def stopped(model, total, folder, step, callbacks=(), **options):
    with pytest.raises(Killed):
        resumable_learn(model, total, folder, **{"save_freq": 30, **options}, callback=[*callbacks, KillAt(step)])
    return model


def episodes(folder):
    return [row for path in folder.glob("*.monitor.csv") for row in csv.DictReader(path.read_text().splitlines()[1:])]


def logged(folder, **options):
    model = ppo(monitor_dir=str(folder / "logs"), **options)
    model.set_logger(configure(str(folder / "logs"), ["csv"]))
    return model


@pytest.mark.parametrize(
    "make",
    [
        ppo,
        pytest.param(partial(build, "SAC Pendulum-v1", use_sde=True), marks=pytest.mark.extended),
        pytest.param(partial(build, "TD3 Pendulum-v1"), marks=pytest.mark.extended),
    ],
)
def test_a_longer_run_equals_one_of_that_length(make, tmp_path):
    resumable_learn(make(), 64, tmp_path)
    stopped(make(), 128, tmp_path, 100)
    model = resumable_learn(make(), 1.6e2, tmp_path)
    resumable_learn(model, 192, str(tmp_path))  # the same model, as in a notebook
    assert_same(weights_of(model), weights_of(make().learn(192)))


@pytest.mark.extended
def test_the_same_model_goes_on_after_an_interrupt_or_is_refused(tmp_path):
    model = stopped(ppo(), 128, tmp_path / "late", 90)
    assert_same(weights_of(resumable_learn(model, 128, tmp_path / "late")), weights_of(ppo().learn(128)))
    model = stopped(ppo(), 128, tmp_path / "early", 10)
    with pytest.raises(ValueError, match="interrupted at step 10, before its first save"):
        resumable_learn(model, 128, tmp_path / "early")


@pytest.mark.extended
def test_a_loaded_model_keeps_its_count(tmp_path):
    save_stable_model(tmp_path / "first", ppo().learn(64))

    def make():
        return load_model(
            tmp_path / "first", vecenv.make_vec_env("Pendulum-v1", 2, env_kwargs={"max_episode_steps": 23})
        )

    resumed = stop_and_go(make, 192, tmp_path / "run", [140])
    assert_same(weights_of(resumed), weights_of(make().learn(128, reset_num_timesteps=False)))
    assert resumed.num_timesteps == 192


def test_other_arguments_and_other_data_are_named(tmp_path):
    def run(folder, data, **arguments):
        venv = vecenv.make_vec_env(partial(envs.DataWalk, data), env_kwargs=arguments)
        resumable_learn(vecenv.A2C("MlpPolicy", venv), 10, tmp_path / folder)

    run("a", np.zeros((9999, 3)), length=4)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        run("a", np.zeros((9999, 3)), length=4.0)
    with pytest.raises(ValueError, match=r"env_kwargs\['length'\] was 4 and is now its default"):
        run("a", np.zeros((9999, 3)))
    with pytest.raises(ValueError, match="differ in DataWalk.data"):
        run("a", np.eye(9999, 3), length=4)


def test_a_data_file_may_move_but_not_change(tmp_path):
    class Reading(envs.DataWalk):
        def __init__(self, path):
            super().__init__(np.eye(3))
            self.path = path

    def run(path):
        venv = vecenv.make_vec_env(Reading, env_kwargs={"path": path})
        resumable_learn(vecenv.A2C("MlpPolicy", venv), 10, Path(path).parent / "run")

    (tmp_path / "a").mkdir()
    (tmp_path / "a/data.csv").write_text("1")
    run(tmp_path / "a/data.csv")
    (tmp_path / "a").rename(tmp_path / "b")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        run(str(tmp_path / "b/data.csv"))
    (tmp_path / "b/data.csv").write_text("22")
    with pytest.raises(ValueError, match="differ in Reading.path"):
        run(tmp_path / "b/data.csv")


@pytest.mark.extended
def test_logs_survive_a_refusal_a_move_and_a_deletion(tmp_path):
    stopped(logged(tmp_path / "a"), 192, tmp_path / "a/run", 100).env.close()
    before = {path.name: path.read_text() for path in (tmp_path / "a/logs").iterdir()}
    with pytest.raises(ValueError, match="gamma"):
        resumable_learn(logged(tmp_path / "a", gamma=0.5), 192, tmp_path / "a/run")
    assert before == {path.name: path.read_text() for path in (tmp_path / "a/logs").iterdir()}
    moved = shutil.copytree(tmp_path / "a", tmp_path / "b")
    resumable_learn(logged(moved), 192, moved / "run")
    assert len((moved / "logs/progress.csv").read_text().splitlines()) == 7 and len(episodes(moved / "logs")) == 8
    deleting = sb3.common.callbacks.ConvertCallback(lambda *_: shutil.rmtree(moved / "logs", True) or True)
    assert resumable_learn(logged(moved), 256, moved / "run", callback=deleting).num_timesteps == 256


@pytest.mark.extended
def test_evaluation_and_native_environments_keep_their_rows(tmp_path):
    def rows(name, stops):
        def make():
            return vecenv.A2C(
                "MlpPolicy", vecenv.make_vec_env("CartPole-v1", 2, 0, 0, tmp_path / name, vec_env_cls="envpool")
            )

        def callbacks(model):
            judge = vecenv.make_vec_env("CartPole-v1", 1, 0, 0, str(tmp_path / name / "eval"))
            judges.append(EvalCallback(judge, eval_freq=25, n_eval_episodes=2, verbose=0))
            return judges[-1:]

        judges = []
        stop_and_go(make, 400, tmp_path / name / "run", stops, callbacks)
        stop_and_go(make, 400, tmp_path / name / "run", [], callbacks)
        assert judges[-1].best_mean_reward == judges[-2].best_mean_reward > 0
        return len(episodes(tmp_path / name / "eval")), sum(int(row["l"]) for row in episodes(tmp_path / name))

    with pytest.warns(UserWarning, match="could not be brought back"):
        evaluated, trained = rows("broken", [340])
    assert evaluated == 16 and trained > 200


class Picture(BaseCallback):
    def _on_step(self):
        if self.n_calls == 1:
            self.logger.record("picture", Image(np.zeros((1, 2, 2)), "CHW"), exclude=("stdout", "csv"))
        return True


@pytest.mark.extended
def test_tensorboard_goes_on_in_its_own_folder_with_each_step_once(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    make = partial(ppo, tensorboard_log=str(tmp_path / "board"))
    stopped(make(), 256, tmp_path / "first", 140, [Picture()], save_freq=90, log_interval=1)
    resumable_learn(make(), 32, tmp_path / "second")
    resumable_learn(make(), 256, tmp_path / "first", callback=Picture())
    events = EventAccumulator(str(tmp_path / "board/PPO_1")).Reload()
    assert [each.step for each in events.Scalars("time/fps")] == list(range(32, 257, 32))
    assert sorted(os.listdir(tmp_path / "board")) == ["PPO_1", "PPO_2"]
    stopped(make(), 128, tmp_path / "third", 40, [Picture()], log_interval=4)
    resumable_learn(make(), 128, tmp_path / "third", callback=Picture(), log_interval=1)
    assert EventAccumulator(str(tmp_path / "board/PPO_3")).Reload().Images("picture")


def test_no_save_overwrites_what_it_did_not_write(tmp_path):
    (tmp_path / "model.pkl").write_text("mine")
    for save in (lambda: resumable_learn(ppo(), 32, tmp_path), lambda: save_stable_model(tmp_path, ppo())):
        with pytest.raises(FileExistsError, match="model.pkl is no part of a vecenv checkpoint"):
            save()
    assert (tmp_path / "model.pkl").read_text() == "mine"
    model = ppo()
    with pytest.raises(FileExistsError, match="folder of a run.*another folder"):
        resumable_learn(
            model,
            32,
            tmp_path / "run",
            callback=EvalCallback(make_eval_env(model), SaveBestCheckpoint(tmp_path / "run")),
        )
    with pytest.raises(FileExistsError, match="folder of a run"):
        save_stable_model(tmp_path / "run", resumable_learn(ppo(), 32, tmp_path / "run"))


@pytest.mark.extended
def test_a_last_save_that_was_cut_off_is_finished(tmp_path, monkeypatch):
    stopped(ppo(), 96, tmp_path, 70)
    with monkeypatch.context() as patch, pytest.raises(Killed):
        real = files.replace_file
        patch.setattr(files, "replace_file", lambda *args: real(*args) or (_ for _ in ()).throw(Killed()))
        resumable_learn(ppo(), 96, tmp_path)
    assert sb3.PPO.load(tmp_path / "model.pkl").num_timesteps == 64
    resumable_learn(ppo(), 96, tmp_path, callback=KillAt(0))
    assert sb3.PPO.load(tmp_path / "model.pkl").num_timesteps == 96 and not list(tmp_path.glob(".*.staged"))


def test_half_deleted_checkpoints_are_cleared_away(tmp_path):
    save_stable_model(tmp_path / "step_900", ppo())
    (tmp_path / "step_900/model.pkl").unlink()
    (tmp_path / "step_901").mkdir()
    ppo().learn(32, SaveCheckpoints(16, tmp_path, keep_last=1))
    assert os.listdir(tmp_path) == ["step_32"]


def test_a_full_disk_names_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: (_ for _ in ()).throw(OSError(errno.ENOSPC, "No space left on device")))
    with pytest.raises(OSError, match=r"No space.*model\.pkl"):
        resumable_learn(ppo(), 32, tmp_path)


def _wide(buffer_size):
    env = envs.Sampled(gym.spaces.Box(-1, 1, (500,)))
    return vecenv.DQN(
        "MlpPolicy", env, buffer_size=buffer_size, learning_starts=900, policy_kwargs={"net_arch": [2]}, seed=0
    )


@pytest.mark.extended
def test_a_save_writes_only_what_is_new_and_sees_edits(tmp_path):
    class Relabel(BaseCallback):
        def _on_step(self):
            if self.n_calls == 850:
                self.model.replay_buffer.observations[5] *= -1
            pieces[self.n_calls] = set(tmp_path.glob("pieces/*")) if self.n_calls in (810, 910) else None
            return True

    pieces = {}
    stopped(_wide(1000), 1000, tmp_path, 950, [Relabel()], save_freq=100)
    assert 0 < len(pieces[910] - pieces[810]) < len(pieces[910]) / 3
    assert len(pieces[910]) == len(json.loads((tmp_path / "manifest.json").read_text())["pieces"])
    unbroken = _wide(1000).learn(1000, Relabel())
    loaded = load_model(tmp_path, _wide(1).env, replay_buffer=True).replay_buffer
    assert_same(loaded.observations[:900], unbroken.replay_buffer.observations[:900])
    assert_same(weights_of(resumable_learn(_wide(1000), 1000, tmp_path, callback=Relabel())), weights_of(unbroken))
    stock = sb3.common.save_util.load_from_pkl(tmp_path / "replay_buffer.pkl")
    assert_same(stock.observations, unbroken.replay_buffer.observations)
    assert sorted(os.listdir(tmp_path))[-4:] == ["manifest.json", "model.pkl", "progress.pkl", "replay_buffer.pkl"]


def test_a_nearly_empty_buffer_takes_little_memory(tmp_path):
    stopped(_wide(500_000), 100, tmp_path, 50)
    before = psutil.Process().memory_info().rss
    model = resumable_learn(_wide(500_000), 100, tmp_path)
    assert psutil.Process().memory_info().rss - before < model.replay_buffer.observations.nbytes / 5


def test_a_damaged_piece_is_named(tmp_path):
    stopped(_wide(1000), 1000, tmp_path, 250, save_freq=200)
    next(tmp_path.glob("pieces/*")).write_bytes(b"other")
    with pytest.raises(ValueError, match=r"\.piece cannot be read"):
        resumable_learn(_wide(1000), 1000, tmp_path)


@pytest.mark.filterwarnings("error::UserWarning")
def test_format_version_3_still_opens_and_goes_on(tmp_path):
    def until_3060(variables, _):
        return variables["self"].num_timesteps < 3060

    folder = shutil.copytree(ROOT / "tests/fixtures/checkpoint_v3", tmp_path / "run")
    assert make_eval_env(folder).reset().shape == (1, 6)
    make = partial(build, "SAC Pendulum-v1", buffer_size=400_000, learning_starts=2990)
    model = resumable_learn(make(), 5000, folder, callback=until_3060)
    assert model._num_timesteps_at_start == 0 and model.replay_buffer.pos == 1529
    assert_goes_on_as_unbroken(model, make().learn(5000, until_3060))


@pytest.mark.filterwarnings("error::UserWarning")
def test_format_version_4_still_opens_and_goes_on(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/checkpoint_v4", tmp_path / "run")
    assert make_eval_env(folder).reset().shape == (1, 6)
    make, steps = partial(build, "SAC Pendulum-v1", buffer_size=400), []
    model = resumable_learn(
        make(), 200, folder, callback=[tallying := Tallying(), ConvertCallback(lambda *_: not steps.append(1))]
    )
    assert (tallying.tally["steps"], len(steps)) == (100, 60)
    assert_goes_on_as_unbroken(model, make().learn(200))


def test_an_evaluation_environment_from_a_class_and_a_seed(tmp_path):
    venv = vecenv.make_vec_env(gym.envs.classic_control.PendulumEnv, env_kwargs={"g": 3.0})
    save_stable_model(tmp_path, model := vecenv.PPO("MlpPolicy", venv, seed=4))
    first, second, third = make_eval_env(tmp_path), make_eval_env(tmp_path), make_eval_env(model)
    assert first.get_attr("g") == [3.0]
    assert first.reset().tolist() == second.reset().tolist() == third.reset().tolist() != venv.reset().tolist()
