"""Workers back off on a busy machine, and stand down when they cost more than they save."""

import os
import subprocess
import sys
import time

import psutil
import pytest

import vecenv
from tests.conftest import linux_only
from tests.oracle import assert_same, play
from vecenv._backends import auto
from vecenv._backends.step_timing import StepCost
from vecenv._backends.worker_timing import WorkerCost, measure_worker
from vecenv._engine.placement import usable_cores
from vecenv._engine.process import transport
from vecenv._engine.process.governor import Arrangement, Governor
from vecenv._engine.process.load import Load

two_cores = pytest.mark.skipif(usable_cores() < 2, reason="needs two cores")


def test_the_verdicts():
    governor = Governor()

    def window(now, took, others=0.0):
        governor.note_step(took, 1.0)
        return governor.decide(others, now).name

    assert [window(0, 0.6), window(1, 0.6, others=0.5), window(2, 1.5), window(3, 0.6)] == [
        "APART",
        "FREE",
        "APART",
        "APART",
    ]
    assert [window(4, 1.5), window(5, 1.5), window(8, 1.1)] == ["APART", "TOGETHER", "TOGETHER"]
    assert [window(9, 1.1), window(10, 1.5), window(17, 1.1)] == [
        "APART",
        "TOGETHER",
        "TOGETHER",
    ]  # the wait has doubled
    assert [window(18, 1.1), window(19, 0.6), window(20, 1.5)] == ["APART"] * 3


@linux_only
def test_another_programs_time_counts_and_a_workers_does_not():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            as_other, as_own = Load(), Load([busy.pid])
            while psutil.Process(busy.pid).cpu_times().user < 0.3:
                time.sleep(0.01)
            assert as_other.read() > as_own.read([busy.pid])
            assert measure_worker(1e-4).seconds > 0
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
def test_workers_that_do_not_pay_take_turns_on_the_callers_core_and_change_no_bit(monkeypatch):
    monkeypatch.setattr(auto, "choose", lambda *_: (1, "the test says so"))
    monkeypatch.setattr(transport, "WINDOW_SECONDS", 0)
    with vecenv.make_vec_env("FrozenLake-v1", 2, vec_env_cls="auto") as venv:
        assert_same(play(venv, 200), play(vecenv.make_vec_env("FrozenLake-v1", 2), 200))
        [worker], own = venv.processes, venv._scheduler.transport
        assert own.governor.arrangement is Arrangement.TOGETHER
        assert os.sched_getaffinity(worker.pid) == {own._shared_core} and not own._pool.spin
        monkeypatch.setattr(own.governor, "decide", lambda _: Arrangement.FREE)
        play(venv, 1)
        assert os.sched_getaffinity(worker.pid) == os.sched_getaffinity(0)
