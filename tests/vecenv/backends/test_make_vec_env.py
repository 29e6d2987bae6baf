import dataclasses
import logging

import gymnasium as gym
import numpy as np
import pytest

import vecenv
from tests import envs
from tests.envs import Counter
from tests.oracle import assert_same, play
from vecenv._backends import auto
from vecenv._backends.auto import best_worker_count
from vecenv._backends.step_timing import StepCost


class Remembering(Counter):
    """Its observations show every step and reset that it ever had."""

    calls = 0

    def observe(self):
        self.calls += 1
        return np.float32([self.calls, self.np_random.random(), self.t])


@pytest.mark.parametrize(("delay", "n_hints"), [(0, 0), (0.003, 1)])
def test_auto_leaves_an_unknown_environment_here_and_names_workers_if_they_would_pay(delay, n_hints, tmp_path, recwarn):
    def logged():
        with open(tmp_path / "built", "a") as log:
            log.write("x")
        return Remembering(delay=delay)

    with vecenv.make_vec_env(logged, 4, 0, vec_env_cls="auto") as venv:
        assert type(venv) is vecenv.DummyVecEnv and venv.get_attr("calls") == [0] * 4
        assert_same(play(venv, 45), play(vecenv.make_vec_env(Remembering, 4, 0), 45))
    assert (tmp_path / "built").read_text() == "xxxx"
    assert sum("SubprocVecEnv" in str(each.message) for each in recwarn) == n_hints


@pytest.fixture
def slow_steps(monkeypatch):
    monkeypatch.setattr(auto, "best_worker_count", lambda *_: 1)


def test_auto_times_a_known_environment_on_an_instance_of_its_own(slow_steps, tmp_path, caplog):
    caplog.set_level(logging.INFO, "vecenv")
    before = np.random.get_state()
    with vecenv.make_vec_env("CartPole-v1", 4, 0, monitor_dir=str(tmp_path), vec_env_cls="auto") as venv:
        assert len(venv.processes) == 1 and venv.get_attr("total_steps") == [0] * 4
        assert len((tmp_path / "0.monitor.csv").read_text().splitlines()) == 2  # its header alone
    assert_same(np.random.get_state(), before)
    assert "auto: SubprocVecEnv" in caplog.text


@pytest.mark.parametrize(
    "options",
    [
        {"wrapper_class": gym.wrappers.TransformReward, "wrapper_kwargs": {"func": lambda reward: reward}},
        {"wrapper_class": lambda env: env},
        {"env_kwargs": {"g": np.array(9.8)}},
    ],
)
def test_auto_gives_no_worker_to_a_known_environment_that_holds_something_of_the_scripts(options, slow_steps):
    assert type(vecenv.make_vec_env("Pendulum-v1", 4, vec_env_cls="auto", **options)) is vecenv.DummyVecEnv


def test_auto_gives_no_worker_to_a_known_environment_with_a_replaced_method(slow_steps, monkeypatch):
    monkeypatch.setattr(gym.make("Pendulum-v1").unwrapped.__class__, "step", lambda *_: None)
    assert type(vecenv.make_vec_env("Pendulum-v1", 4, vec_env_cls="auto")) is vecenv.DummyVecEnv


@pytest.mark.quick
def test_auto_on_a_known_environment_equals_dummy():
    with vecenv.make_vec_env("CartPole-v1", 96, vec_env_cls="auto") as venv:  # enough to be worth a worker
        assert_same(play(venv, 30), play(vecenv.make_vec_env("CartPole-v1", 96), 30))


def test_auto_keeps_isolation_when_asked_for_it():
    with vecenv.make_vec_env(Counter, 2, vec_env_cls="auto", vec_env_kwargs={"timeout": 5}) as venv:
        assert len(venv.processes) == 2


@pytest.mark.parametrize(
    ("n_envs", "cores", "cost", "n_workers"),
    [
        (2, 2, StepCost(8e-6), 0),
        (16, 2, StepCost(12e-6), 0),
        (64, 2, StepCost(12e-6), 1),
        (16, 2, StepCost(60e-6), 1),
        (16, 2, StepCost(60e-6, 60e-6), 0),
        (16, 1, StepCost(1e-3), 0),
        (16, 8, StepCost(2e-3), 7),
    ],
)
def test_the_choice(n_envs, cores, cost, n_workers):
    assert best_worker_count(n_envs, cores, cost, 1000) == n_workers


@pytest.mark.parametrize("in_evaluation", [False, True])
def test_one_recipe_for_training_and_evaluation(in_evaluation):
    @dataclasses.dataclass
    class Settings:
        levels: list

    def factory(config, settings, opponent, in_evaluation):
        env = Counter(config["inner"]["length"] + settings.levels[0])
        env.told, env.opponent, env.settings = in_evaluation, opponent, settings
        return env

    class Training(envs.Jittery):
        pass

    class Evaluation(envs.Jittery):
        pass

    kwargs = {"config": {"inner": {"length": 3}}, "settings": Settings([1]), "opponent": object()}
    venv = vecenv.make_vec_env(
        factory,
        2,
        env_kwargs=kwargs,
        in_evaluation=in_evaluation,
        train_wrappers=[Training],
        eval_wrappers=[Evaluation],
    )
    assert venv.get_attr("told") == venv.env_is_wrapped(Evaluation) == [in_evaluation] * 2
    assert venv.env_is_wrapped(Training) == [not in_evaluation] * 2
    assert (venv.get_attr("length"), kwargs["config"]) == ([4, 4], {"inner": {"length": 3}})
    assert all(each is kwargs["settings"] for each in venv.get_attr("settings"))
    assert venv.get_attr("opponent") == [kwargs["opponent"]] * 2
