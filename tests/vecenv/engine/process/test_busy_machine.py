"""Workers back off on a busy machine."""

import os
import subprocess
import sys
import time

import psutil
import pytest

import vecenv
from tests.conftest import linux_only
from tests.envs import cartpole
from tests.oracle import play
from vecenv._backends import auto
from vecenv._backends.step_timing import StepCost
from vecenv._engine.placement import usable_cores
from vecenv._engine.process import transport
from vecenv._engine.process.load import Load

two_cores = pytest.mark.skipif(usable_cores() < 2, reason="needs two cores")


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
def test_pinning_and_spinning_back_off_and_come_back(monkeypatch):
    monkeypatch.setattr(transport, "REVIEW_SECONDS", 0)
    cores = os.sched_getaffinity(0)
    with vecenv.SubprocVecEnv([cartpole] * len(cores), "fork", step_in_caller=True) as venv:
        for taken in (0, 1, 0):
            monkeypatch.setattr(Load, "read", lambda *_, taken=taken: taken)
            play(venv, 2)
            assert (os.sched_getaffinity(venv.processes[0].pid) == cores) == bool(taken)
            assert bool(venv._scheduler.transport._pool.spin) != bool(taken)


@linux_only
@two_cores
@pytest.mark.parametrize(("cores_taken", "n_workers"), [(0, 1), (999, 0)])
def test_auto_counts_only_the_cores_that_are_free(cores_taken, n_workers, monkeypatch):
    monkeypatch.setattr(auto, "measure_step", lambda _: StepCost(5e-4))
    monkeypatch.setattr(Load, "read", lambda *_: cores_taken)
    with vecenv.make_vec_env("CartPole-v1", 2, vec_env_cls="auto") as venv:
        assert len(getattr(venv, "processes", [])) == n_workers
