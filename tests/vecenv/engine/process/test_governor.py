"""Workers back off on a busy machine, and stand down when they cost more than they save."""

import itertools
import os
import subprocess
import sys
import time

import psutil
import pytest

import vecenv
from tests.conftest import linux_only
from tests.envs import cartpole
from tests.oracle import assert_same, play
from vecenv._backends import auto
from vecenv._backends.step_timing import StepCost
from vecenv._backends.worker_timing import WorkerCost
from vecenv._engine.placement import usable_cores
from vecenv._engine.process import transport
from vecenv._engine.process.governor import Governor
from vecenv._engine.process.load import Load

two_cores = pytest.mark.skipif(usable_cores() < 2, reason="needs two cores")


def test_only_a_lasting_loss_counts():
    governor = Governor()
    assert not any(governor.is_losing(0.1, 0.2 if window % 3 == 0 else 0.05) for window in range(100))
    assert [governor.is_losing(0.1, 0.05) for _ in range(8)][::7] == [False, True]


@linux_only
def test_another_programs_time_counts_and_a_workers_does_not():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            as_other, as_own = Load(), Load([busy.pid])
            while psutil.Process(busy.pid).cpu_times().user < 0.3:
                time.sleep(0.01)
            assert as_other.read() > as_own.read([busy.pid])
        finally:
            busy.kill()


@linux_only
@two_cores
@pytest.mark.parametrize(
    ("worker", "n_workers"), [(WorkerCost(1e-5, 0), 1), (WorkerCost(1e-2, 0), 0), (WorkerCost(1e-5, 999), 0)]
)
def test_the_choice_follows_what_is_measured(worker, n_workers, monkeypatch):
    monkeypatch.setattr(auto, "measure_step", lambda _: StepCost(5e-4, 1))
    monkeypatch.setattr(auto, "measure_worker", lambda _: worker)
    with vecenv.make_vec_env("CartPole-v1", 2, vec_env_cls="auto") as venv:
        assert len(getattr(venv, "processes", [])) == n_workers


@linux_only
@two_cores
def test_pinning_and_spinning_back_off_and_come_back(monkeypatch):
    monkeypatch.setattr(transport, "REVIEW_SECONDS", 0)
    cores = os.sched_getaffinity(0)
    with vecenv.SubprocVecEnv([cartpole] * len(cores), "fork", step_in_caller=True) as venv:
        for taken in (0, 1, 0):
            monkeypatch.setattr(Load, "read", lambda *_, taken=taken: taken)
            play(venv, 2)
            assert (os.sched_getaffinity(venv.processes[0].pid) == cores) == bool(taken)
            assert bool(venv._scheduler.transport._pool.spin) != bool(taken)


@pytest.fixture
def losing_at_step_30(monkeypatch):
    steps = itertools.count()
    monkeypatch.setattr(auto, "choose", lambda *_: (2, "the test says so"))
    monkeypatch.setattr(Governor, "is_losing", lambda *_: next(steps) >= 30)


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Blackjack-v1", "Ant-v5", "Hopper-v5", "Humanoid-v5"])
def test_workers_that_do_not_pay_hand_their_environments_over_and_no_bit_changes(env_id, losing_at_step_30, tmp_path):
    def make(name, backend):
        return vecenv.make_vec_env(env_id, 5, 0, 0, tmp_path / name, None, {"max_episode_steps": 23}, backend)

    with make("moved", "auto") as venv, make("plain", None) as plain:
        workers = venv.processes
        assert_same(play(venv, 80), play(plain, 80))
        assert len(workers) == 2 and venv.processes == [] and len(venv.get_attr("spec")) == 5
    rows = [
        [line.split(",")[:2] for line in (tmp_path / name / "4.monitor.csv").read_text().splitlines()[2:]]
        for name in ("moved", "plain")
    ]
    assert rows[0] == rows[1] != [] and not any(worker.is_alive() for worker in workers)


def test_environments_that_cannot_move_get_one_warning(losing_at_step_30):
    with vecenv.make_vec_env("LunarLander-v3", 3, vec_env_cls="auto") as venv:
        with pytest.warns(UserWarning, match="cost more time than they saved") as caught:
            play(venv, 80)
        assert len(venv.processes) == 2 and sum("workers" in str(each.message) for each in caught) == 1
