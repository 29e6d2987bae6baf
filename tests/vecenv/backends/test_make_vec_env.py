import dataclasses
import logging
import mmap
import os
import socket
import subprocess
import time
from functools import partial

import numpy as np
import pytest

import vecenv
from tests import envs
from tests.conftest import linux_only
from tests.envs import Counter
from tests.oracle import assert_same, play
from vecenv._backends.auto import choose
from vecenv._backends.step_timing import StepCost, measure_step
from vecenv._engine.isolation import run_isolated


class Remembering(Counter):
    """Its observations show every step and reset that it ever had."""

    calls = 0

    def observe(self):
        self.calls += 1
        return np.float32([self.calls, self.np_random.random(), self.t])


@pytest.mark.parametrize(("delay", "n_envs", "n_workers"), [(0, 1, 0), (0.003, 4, 3)])
def test_auto_builds_nothing_extra_and_disturbs_nothing(delay, n_envs, n_workers, tmp_path, caplog):
    def logged():
        with open(tmp_path / "built", "a") as log:
            log.write("x")
        return Remembering(delay=delay)

    caplog.set_level(logging.INFO, "vecenv")
    before = np.random.get_state()
    with vecenv.make_vec_env(logged, n_envs, 0, monitor_dir=str(tmp_path), vec_env_cls="auto") as venv:
        assert len(getattr(venv, "processes", [])) == n_workers
        assert len((tmp_path / "0.monitor.csv").read_text().splitlines()) == 2  # its header alone
        assert_same(play(venv, 9), play(vecenv.make_vec_env(Remembering, n_envs, 0), 9))
    assert (tmp_path / "built").read_text() == "x" * n_envs
    assert_same(np.random.get_state(), before)
    assert f"auto: {type(venv).__name__}" in caplog.text


@pytest.mark.quick
def test_auto_on_a_known_environment_equals_dummy():
    with vecenv.make_vec_env("CartPole-v1", 96, vec_env_cls="auto") as venv:  # enough to be worth a worker
        assert_same(play(venv, 30), play(vecenv.make_vec_env("CartPole-v1", 96), 30))


def test_auto_keeps_isolation_when_asked_for_it():
    with vecenv.make_vec_env(Counter, 2, vec_env_cls="auto", vec_env_kwargs={"timeout": 5}) as venv:
        assert len(venv.processes) == 2


@pytest.mark.parametrize(
    ("n_envs", "cores", "cost", "known", "n_workers"),
    [
        (16, 2, StepCost(1e-6, 1), False, 0),
        (2, 2, StepCost(8e-6, 1), True, 0),
        (16, 2, StepCost(12e-6, 1), True, 0),
        (64, 2, StepCost(12e-6, 1), True, 1),
        (16, 2, StepCost(60e-6, 1), False, 1),
        (16, 2, StepCost(60e-6, 1, 60e-6), False, 0),
        (16, 1, StepCost(1e-3, 1), True, 0),
        (16, 8, StepCost(2e-3, 1), True, 7),
        (16, 8, StepCost(2e-3, 1), False, 15),
        (16, 2, StepCost(2e-4, 0.1), False, 15),
        (16, 2, None, False, 15),
        (16, 4, None, True, 3),
    ],
)
def test_the_choice(n_envs, cores, cost, known, n_workers):
    assert choose(n_envs, cores, cost, known, 1000)[0] == n_workers


@linux_only
def test_timing_a_step_cannot_reach_outside(tmp_path):
    (tmp_path / "keep").touch()
    ours, theirs = socket.socketpair()
    with ours, theirs, mmap.mmap(-1, 8) as shared:
        for reach in [
            (tmp_path / "new").touch,
            (tmp_path / "keep").unlink,
            partial(ours.send, b"x"),
            partial(shared.write, b"x"),
        ]:
            assert measure_step(Counter(edit=lambda _, result, reach=reach: (reach(), result)[1])) is None
        ours.close()
        assert (theirs.recv(1), shared[0], [path.name for path in tmp_path.iterdir()]) == (b"", 0, ["keep"])
    assert measure_step(Counter()).seconds > 0


@pytest.mark.parametrize("in_evaluation", [False, True])
def test_one_recipe_for_training_and_evaluation(in_evaluation):
    @dataclasses.dataclass
    class Settings:
        levels: list

    def factory(config, settings, opponent, in_evaluation):
        env = Counter(config["inner"].pop("length") + settings.levels.pop())
        env.told, env.opponent = in_evaluation, opponent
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
    assert venv.get_attr("opponent") == [kwargs["opponent"]] * 2


@linux_only
def test_time_spent_waiting_for_a_core_does_not_count_against_an_isolated_function():
    def starved():
        end = time.monotonic() + 1.2
        while time.monotonic() < end:
            os.sched_yield()
        return "done"

    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        with subprocess.Popen(["timeout", "2", "sh", "-c", "while :; do :; done"]):
            assert run_isolated(starved, seconds=1) == "done"
    finally:
        os.sched_setaffinity(0, cores)
    assert run_isolated(lambda: time.sleep(60) or "done", seconds=1) is None
