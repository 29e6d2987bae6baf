"""A run goes on only with its own code and data, leaves other runs' rows alone, and writes no secret."""

import os
import shutil
import sys
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.monitor import Monitor

import vecenv
from tests import envs
from tests.oracle import assert_same, run_script, weights_of
from tests.serialize.resuming.scripts import KillAt, Killed, stop_and_go
from tests.serialize.resuming.test_whole_state import a2c, assert_exact
from vecenv._code.modules import is_own
from vecenv._state import fingerprints
from vecenv.serialize import resumable_learn

TASK = """
import numpy as np
from tests.envs import DataWalk
class Task(DataWalk):
    def __init__(self):
        super().__init__(np.eye(3))
        self.path, self.log = "data.txt", open("steps.log", "a")
        self.log_path = "steps.log"
    def step(self, action):
        print(action, file=self.log, flush=True)
        observation, reward, *rest = super().step(action)
        return observation, +reward, *rest
"""
LAUNCH = """
import task, vecenv
from vecenv.serialize import resumable_learn
venv = vecenv.make_vec_env(task.Task, vec_env_cls=vecenv.{backend})
resumable_learn(vecenv.A2C("MlpPolicy", venv), 10, "run", ignore=sys.argv[1:])
"""


@pytest.mark.parametrize("backend", ["DummyVecEnv", "SubprocVecEnv"])
@pytest.mark.extended
def test_other_code_or_data_is_refused_by_name(backend, tmp_path, monkeypatch):
    def error_with(source, *ignored):
        (tmp_path / "task.py").write_text(source)
        shutil.rmtree(tmp_path / "__pycache__", ignore_errors=True)
        return run_script(tmp_path, LAUNCH.format(backend=backend), *ignored, check=False).stderr

    (tmp_path / "data.txt").write_text("1")
    moved = "# a comment\n\n" + TASK.replace("action):", 'action):\n        "Said."') + "    def helper(self): pass\n"
    assert error_with(TASK) == error_with(moved) == ""
    flipped = TASK.replace("+reward", "-reward")
    assert "differ in Task.step. If" in error_with(flipped) and error_with(flipped, "Task.step") == ""
    assert "differ in Task.reset. If" in error_with(TASK + "    def reset(self, **_): return self.observe(), {}\n")
    (tmp_path / "data.txt").write_text("2")
    assert "differ in Task.path. If" in error_with(TASK)


def test_a_monitor_file_that_is_appended_to_keeps_every_row_and_is_named(tmp_path, capsys):
    def run(stop):
        env = Monitor(gym.make("Pendulum-v1", max_episode_steps=5), str(tmp_path / "all"), override_existing=False)
        with env, pytest.raises(Killed):
            model = vecenv.A2C("MlpPolicy", env, seed=0)
            resumable_learn(model, 999, tmp_path / "run", save_freq=20, callback=KillAt(stop))
        return (tmp_path / "all.monitor.csv").read_text().splitlines()

    assert run(33) == run(36)[:6]
    assert f"may not end as if it had never stopped: {tmp_path / 'all.monitor.csv'}." in capsys.readouterr().err


def test_a_token_that_the_run_copies_is_in_no_file_and_each_launch_has_its_own(tmp_path, monkeypatch):
    code = """
        import argparse, os, numpy as np, vecenv
        from stable_baselines3.common.callbacks import BaseCallback
        from tests.envs import DataWalk
        from vecenv.serialize import resumable_learn
        args = argparse.Namespace(webhook="hush-" + sys.argv[1] + "-of-args")
        class Remote(DataWalk):
            def __init__(self, token):
                super().__init__(np.eye(3))
                self.token = token
            def reset(self, **options):
                self.headers = {"Authorization": f"Bearer {self.token}".encode()}
                return super().reset(**options)
        class Telling(BaseCallback):
            def _on_training_start(self):
                self.token, self.urls = os.environ["TOKEN"], [args.webhook + "/post"]
            def _on_step(self):
                print(self.token, self.urls, self.training_env.get_attr("headers"))
                return True
        venv = vecenv.make_vec_env(Remote, env_kwargs={"token": "hush-" + sys.argv[1] + "-of-env"})
        model = vecenv.A2C("MlpPolicy", venv)
        resumable_learn(model, 10 * int(sys.argv[1]), "run", callback=Telling(), ignore=["Remote.token"])
    """
    for launch in "12":
        monkeypatch.setenv("TOKEN", f"hush-{launch}-of-shell")
        expected = "@-of-shell ['@-of-args/post'] [{'Authorization': b'Bearer @-of-env'}]".replace(
            "@", f"hush-{launch}"
        )
        assert run_script(tmp_path, code, launch).stdout.splitlines() == [expected] * 10
        assert not any(b"hush" in path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file())


class Decaying:
    rate = 0.01

    def __call__(self, _):
        self.rate *= 0.9
        return self.rate


def test_a_schedule_is_called_as_often_as_by_learn_and_still_compared(tmp_path):
    def make(schedule=None):
        return vecenv.A2C("MlpPolicy", "CartPole-v1", schedule or Decaying(), seed=0)

    unbroken = weights_of(make().learn(60))
    assert_same(weights_of(resumable_learn(make(), 60, tmp_path / "whole")), unbroken)
    assert_same(weights_of(stop_and_go(make, 60, tmp_path / "broken", [45])), unbroken)
    (other := Decaying()).rate = 0.5
    with pytest.raises(ValueError, match=r"learning_rate gave 0.00\d+ where it now gives 0.405.*learning_rate.rate"):
        resumable_learn(make(other), 60, tmp_path / "whole")


@pytest.mark.parametrize("kind", ["A2C", "SAC"])
def test_a_learning_rate_from_outside_the_script_is_compared_too(kind, tmp_path, monkeypatch):
    def train(rate, total):
        monkeypatch.setenv("RATE", rate)
        options = {"learning_starts": 4, "batch_size": 4} if kind == "SAC" else {}
        model = getattr(vecenv, kind)(
            "MlpPolicy", "Pendulum-v1", lambda left: left * float(os.environ["RATE"]), seed=0, **options
        )
        return resumable_learn(model, total, tmp_path)

    train("0.01", 10)
    with pytest.raises(ValueError, match="learning_rate gave 0.005 where it now gives 0.01,"):
        train("0.02", 20)
    assert train("1e-2", 20).num_timesteps == 20


@pytest.mark.parametrize(
    ("kind", "options"),
    [("PPO", {"n_steps": 8, "batch_size": 8}), ("PPO", {"n_steps": 8, "fused": True}), ("DQN", {"learning_starts": 8})],
)
@pytest.mark.first_stage(kind=["DQN"])
def test_a_schedule_goes_by_its_values_however_it_finds_its_settings(kind, options, tmp_path):
    def train(total, ignore=(), **changes):
        config = {"ppo_end": 1e-4, "shape": "linear", "eval_freq": 5} | changes

        def schedule(left):
            decay = left if config["shape"] == "linear" else left**2
            return (1 - decay) * config[f"{'PPO'.lower()}_end"] + decay * 1e-3

        model = getattr(vecenv, kind)("MlpPolicy", "CartPole-v1", schedule, seed=0, **options)
        return resumable_learn(model, total, tmp_path, ignore=ignore).num_timesteps

    assert train(32) == 32
    for name, value in {"ppo_end": 2e-4, "shape": "square"}.items():
        with pytest.raises(ValueError, match=rf"learning_rate gave .* after a change of .*{name}"):
            train(32, **{name: value})
    assert train(48, eval_freq=7) == 48
    assert train(64, ["learning_rate"], shape="square") == 64


def test_an_installed_project_is_the_users_own(tmp_path, monkeypatch):
    (package := tmp_path / "target/installed_game").mkdir(parents=True)
    (package.parent / "game_config.py").write_text("level = 0")
    (package.parent / "game-1.dist-info").mkdir()
    (package.parent / "game-1.dist-info/RECORD").write_text("installed_game/__init__.py,,\ngame_config.py,,\n")
    (package / "__init__.py").write_text(
        "import numpy as np\nfrom tests.envs import DataWalk\nimport game_config as config\nclass Game(DataWalk):\n"
        " def __init__(self):\n  super().__init__(np.eye(3), 7)\n"
        " def reset(self, **options):\n  config.level += 1\n  return super().reset(**options)\n"
        " def step(self, action):\n  seen, reward, *rest = super().step(action)\n"
        "  return seen, reward + config.level, *rest\n"
    )
    monkeypatch.syspath_prepend(package.parent)
    import installed_game

    assert not is_own(installed_game.Game) and not is_own("game_config")

    def make():
        installed_game.config.level = 0
        return a2c(installed_game.Game)

    try:
        assert_exact(make, tmp_path / "run")
    finally:
        del sys.modules["installed_game"], sys.modules["game_config"]


class Canvas(envs.DataWalk):
    """What it has drawn is its state."""

    def __init__(self):
        import pygame

        super().__init__(np.eye(3), 11)
        self.box, self.background = pygame.Rect(0, 0, 1, 1), pygame.Surface((8, 8))

    def reset(self, **options):
        self.sprites = [self.background.copy()]
        return super().reset(**options)

    def step(self, action):
        self.box.topleft = int(self.np_random.integers(8)), int(action)
        for surface in (self.background, self.sprites[0]):
            surface.fill((surface.get_at(self.box.topleft).r + 3, 0, 0), self.box)
        observation, _, *rest = super().step(action)
        return observation, self.background.get_at((3, 0)).r + self.sprites[0].get_at(self.box.topleft).r, *rest


class Showing(BaseCallback):
    def _on_step(self):
        import matplotlib.pyplot as plt

        if self.n_calls == 1:
            self.figure, axes = plt.subplots()
            self.lines = axes.plot([], [])
        self.lines[0].set_data([0], [self.n_calls])
        self.training_env.env_method("render")
        return True


@pytest.mark.parametrize("env_fn", [partial(gym.make, "CartPole-v1", render_mode="rgb_array"), Canvas])
@pytest.mark.extended
def test_pictures_and_plots_go_on_exactly(env_fn, tmp_path, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "Agg")
    assert_exact(partial(a2c, env_fn), tmp_path, lambda _: [] if env_fn is Canvas else [Showing()], 80, [50])
    pytest.importorskip("matplotlib.pyplot").close("all")


def test_a_long_global_of_plain_data_is_not_walked(tmp_path, monkeypatch):
    reads, read = [], fingerprints.Fingerprinter._read
    monkeypatch.setattr(fingerprints.Fingerprinter, "_read", lambda *args: reads.append(0) or read(*args))
    resumable_learn(a2c(envs.cartpole), 10, tmp_path / "without")
    without = len(reads)
    monkeypatch.setitem(globals(), "RECORDS", [{"id": number, "tags": ["a"]} for number in range(10_000)])
    resumable_learn(a2c(envs.cartpole), 10, tmp_path / "with")
    assert len(reads) < 2 * without + 1000


class Choosing(envs.DataWalk):
    """Holds one of many items, and changes it."""

    def __init__(self, make_item):
        super().__init__(np.eye(3), 7)
        self.items = [make_item(visits=0) for _ in range(2500)]
        self.costs = {item: 1 for item in self.items if not isinstance(item, dict)}

    def reset(self, **options):
        result = super().reset(**options)
        self.item = self.items[self.row % 2]
        return result

    def step(self, action):
        observation, reward, *rest = super().step(action)
        if self.row > 46:  # so that the first save finds the list as it was built
            (self.item if isinstance(self.item, dict) else vars(self.item))["visits"] += 1
        visits = sum((item if isinstance(item, dict) else vars(item))["visits"] for item in self.items[:2])
        return observation, reward + visits + (self.costs[self.item] if self.costs else 0), *rest


class Item:
    def __init__(self, visits):
        self.visits = visits


@pytest.mark.parametrize("make_item", [dict, Item])
@pytest.mark.extended
def test_one_of_very_many_objects_stays_the_same_object(make_item, tmp_path):
    assert_exact(partial(a2c, partial(Choosing, make_item), n_envs=1), tmp_path, total=60, stops=[45], save_freq=40)
