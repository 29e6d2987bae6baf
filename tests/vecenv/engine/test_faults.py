"""The fault matrix: fault x moment x backend, each case under a deadline."""

import csv
import logging
import os
import signal
import threading
import time
import traceback
from functools import partial

import numpy as np
import psutil
import pytest

import vecenv
from tests import envs
from tests.conftest import on, posix_only
from tests.envs import Counter, Faulty
from tests.oracle import assert_same, play
from vecenv import WorkerDiedError, WorkerTimeoutError

pytestmark = pytest.mark.timeout(60)
ZEROS = np.zeros(2, int)
MOMENTS = ["constructor", "step", "reset", "autoreset", "env_method"]
ERRORS = {
    "raise": (ValueError, "joint out of range.*environment 1"),
    "kill": (WorkerDiedError, "environment 1 (was killed by SIGKILL|was lost|exited with code 15)"),
    "exit": (WorkerDiedError, "environment 1 (exited with code 3|was lost)"),
    "hang": (WorkerTimeoutError, "(?s)environment 1 did not finish.*timeout=1.*stuck_in_the_simulator"),
}
# What the scheduler does about a fault depends on its moment, and how a transport notices it does not.
CASES = [(name, "raise", moment) for name in ("dummy", "caller", "fork") for moment in MOMENTS]
CASES += [(name, "kill", moment) for name in ("caller", "fork", "fake") for moment in MOMENTS]
CASES += [("fake", "hang", moment) for moment in MOMENTS]
CASES += [(name, fault, "step") for name in ("subproc", "ray") for fault in ("raise", "kill", "hang")]
CASES += [("subproc", "exit", "step"), ("spawn", "kill", "step"), ("spawn", "hang", "step"), ("fork", "hang", "step")]
CASES += [(name, "hang", "constructor") for name in ("subproc", "ray")]


def _options(fault):
    return {"timeout": 1} if fault == "hang" else {}


@pytest.mark.parametrize(("backend", "fault", "moment"), CASES, indirect=["backend"])
@pytest.mark.first_stage(backend=["dummy", "fake", "subproc"])
def test_a_fault_is_reported_and_the_others_are_closed(backend, fault, moment, tmp_path):
    venv = None
    with pytest.raises(ERRORS[fault][0], match=ERRORS[fault][1]) as caught:
        venv = backend(
            [partial(Counter, closed_in=tmp_path), partial(Faulty, fault, moment, tmp_path)], **_options(fault)
        )
        play(venv, 6)
        venv.env_method("add", 1)
    if fault == "raise":
        assert "maybe_fail" in "".join(traceback.format_exception(caught.value))
    if venv and fault == "raise":
        if moment != "env_method":
            with pytest.raises(RuntimeError, match=r"Call reset\(\)"):
                venv.step(ZEROS)
            venv.reset()
        assert venv.step(ZEROS)[0][:, 0].tolist() == [2 if moment == "env_method" else 1] * 2
    elif venv:
        with pytest.raises(ERRORS[fault][0], match="lost a worker earlier"):
            venv.reset()
    if venv:
        venv.close()
    # A failed constructor is reported at once, which may be before the other worker has built anything.
    assert envs.closed_count(tmp_path) == (tmp_path / "built").exists()


# An exception in env_method is left out: it is the caller's to see, and the environment is still sound.
@pytest.mark.parametrize(
    ("backend", "fault", "moment"),
    [case for case in CASES if case[2] != "constructor" and case[1:] != ("raise", "env_method")],
    indirect=["backend"],
)
@pytest.mark.first_stage(backend=["dummy", "fake", "fork"])
def test_a_restart_truncates_one_episode_and_the_others_never_notice(backend, fault, moment, tmp_path, caplog):
    venv = backend([Counter, partial(Faulty, fault, moment, tmp_path)], on_failure="restart", **_options(fault))
    venv.set_attr("speed", 9)
    venv.seed(0)
    observations, ends = [venv.reset()], []
    for t in range(1, 8):
        if t == 3:
            assert venv.env_method("add", 1) == [1, 1]
        observation, rewards, dones, infos = venv.step(ZEROS)
        assert (observation[0, 0], dones[0], "abnormal" in infos[0]) == (t % 5, t == 5, False)
        if infos[1].get("abnormal"):
            ends.append(t)
            assert (dones[1], rewards[1], infos[1]["TimeLimit.truncated"], observation[1, 0]) == (True, 0, True, 0)
            assert_same(infos[1]["terminal_observation"], observations[-1][1])
        observations.append(observation)
    assert ends == {"reset": [], "step": [2], "autoreset": [5], "env_method": [3]}[moment]
    assert venv.restart_counts == [0, 1]
    assert venv.get_attr("speed") == [9, 9]
    assert "Restarting environment 1" in caplog.text


@on("dummy", "fork")
def test_restart_seeds_are_fresh_and_reproducible(backend):
    def seeds():
        venv = backend([partial(Faulty, "raise", "step")] * 2, on_failure="restart")
        return play(venv, 4, lambda _: venv.get_attr("seen_seed"))[::2]

    first = seeds()
    assert first == seeds()
    assert len({seed for pair in first for seed in pair}) == 6


@on("dummy", "fork")
def test_repeated_failure_ends_in_an_error(backend):
    venv = backend([Counter, partial(Faulty, "raise", "step")], on_failure="restart", max_restarts=2)
    with pytest.raises(RuntimeError, match=r"Environment 1 failed 3 times in a row.*joint out of range"):
        play(venv, 20)
    assert venv.restart_counts == [0, 2]


@on("packed")
@pytest.mark.parametrize(("fault", "counts"), [("raise", [0, 1, 0, 0]), ("kill", [1, 1, 0, 0])])
def test_a_death_takes_the_whole_worker_and_an_exception_one_environment(backend, fault, counts, tmp_path):
    venv = backend([Counter, partial(Faulty, fault, "step", tmp_path), Counter, Counter], on_failure="restart")
    observations, _, dones, infos = play(venv, 2)[2]
    assert venv.restart_counts == dones.tolist() == counts
    assert observations[:, 0].tolist() == [0 if count else 2 for count in counts]
    # Environment 0 had written its row before the death, but the caller never saw that.
    assert [info["terminal_observation"][0] for info in infos if "abnormal" in info] == [1] * sum(counts)


@on("packed", "ray")
def test_a_restart_reaches_first_ready_stepping(backend, tmp_path):
    venv = backend([Counter, partial(Faulty, "kill", "step", tmp_path), Counter], on_failure="restart")
    venv.reset()
    venv.send([0, 0], [1, 2])
    venv.recv(2)
    venv.send([0], [1])
    assert venv.recv()[3][0]["abnormal"]
    venv.send([0, 0, 0])
    *_, infos, env_ids = venv.recv(3)
    assert {index: "abnormal" in info for index, info in zip(env_ids, infos)} == {0: True, 1: False, 2: False}


@pytest.mark.quick
@on("subproc")
def test_a_death_is_reported_while_another_worker_is_still_busy(backend):
    venv = backend([partial(Faulty, "hang", "step"), partial(Faulty, "kill", "step")])
    with pytest.raises(WorkerDiedError, match="environment 1"):
        play(venv, 2)


@posix_only
@on("subproc")
def test_a_death_is_noticed_though_a_child_holds_the_socket(backend, tmp_path):
    def die_leaving_a_child(env, result):
        import ctypes

        if ctypes.CDLL(None).fork() == 0:  # native code runs none of Python's fork handlers
            while not (tmp_path / "gate").exists():
                time.sleep(0.05)
            os._exit(0)
        os._exit(3)

    try:
        with pytest.raises(WorkerDiedError, match="code 3"):
            play(backend([partial(Counter, edit=die_leaving_a_child)]), 1)
    finally:
        (tmp_path / "gate").touch()


@posix_only
@on("subproc")
@pytest.mark.extended
def test_a_frozen_worker_times_out_even_with_a_long_message(backend):
    venv = backend([Counter], timeout=0.5)
    os.kill(venv.processes[0].pid, signal.SIGSTOP)
    with pytest.raises(WorkerTimeoutError):
        venv.set_attr("table", np.zeros(10**6))
    assert not venv.processes[0].is_alive()


@posix_only
@on("subproc")
def test_restarts_outlive_the_template_process(backend):
    venv = backend([Counter] * 2, on_failure="restart")
    venv.reset()
    template = psutil.Process(venv.processes[0].pid).parent()
    assert template.ppid() == os.getpid()
    workers = template.children()
    template.kill()
    while any(worker.is_running() and worker.status() != "zombie" for worker in workers):
        time.sleep(0.05)
    assert venv.step(ZEROS)[2].all()
    assert venv.step(ZEROS)[1].tolist() == [1, 1]


class NeedsArguments(Exception):
    def __init__(self, joint, angle):
        super().__init__(f"joint {joint} at {angle}")
        self.joint = joint


def _holding_a_lock():
    error = AssertionError("bad pose")
    error.lock = threading.Lock()
    return error


@on("dummy", "subproc")
@pytest.mark.parametrize(
    "make",
    [
        partial(NeedsArguments, 2, 90),
        _holding_a_lock,
        partial(KeyError, "k"),
        partial(OSError, 2, "gone"),
        AssertionError,
    ],
)
@pytest.mark.extended
def test_any_exception_keeps_its_type(backend, make):
    def fail(env, result):
        raise make()

    with pytest.raises(type(make())) as caught:
        play(backend([Counter, partial(Counter, edit=fail)]), 1)
    assert type(caught.value) is type(make())
    assert str(make()) in str(caught.value)
    assert "environment 1" in str(caught.value) + str(getattr(caught.value, "__notes__", ""))
    assert getattr(caught.value, "joint", None) == getattr(make(), "joint", None)


@on("subproc", "ray")
def test_what_cannot_be_pickled_fails_only_its_call(backend):
    venv = backend([Counter] * 2)
    with pytest.raises(TypeError, match=r"Environment 0 .*lock that cannot be pickled"):
        venv.get_attr("lock")
    with pytest.raises(TypeError, match="lock"):
        venv.set_attr("lock", threading.Lock())
    assert venv.step(ZEROS)[1].tolist() == [1, 1]
    with pytest.raises(TypeError, match="env_fn of environment 1 cannot be pickled"):
        backend([Counter, partial(Counter, edit=threading.Lock())])


@on("dummy", "subproc", "packed", "ray")
def test_restart_interval_renews_between_episodes_and_changes_no_number(backend, tmp_path, caplog):
    caplog.set_level(logging.INFO, "vecenv")
    options = {"vec_env_cls": backend, "vec_env_kwargs": {"restart_interval": 1e-3}, "monitor_dir": str(tmp_path)}
    venv = vecenv.make_vec_env(partial(Counter, 3, delay=1e-3), 3, **options)
    births = []
    results = play(venv, 7, lambda result: births.append(venv.get_attr("born", 0)[0]) or result)
    assert_same(results, play(vecenv.make_vec_env(partial(Counter, 3), 3), 7))
    assert [births.index(birth) for birth in births] == [0, 0, 0, 3, 3, 3, 6, 6]
    assert venv.restart_counts == [0, 0, 0]
    logs = [csv.DictReader(path.read_text().splitlines()[1:]) for path in tmp_path.glob("*.monitor.csv")]
    assert [[row["l"] for row in log] for log in logs] == [["3", "3"]] * 3  # a replacement appends to the log
    assert "Renewing" in caplog.text


@pytest.mark.parametrize(
    "options",
    [{"n_workers": 0}, {"timeout": -1}, {"on_failure": "ignore"}, {"restart_interval": "1h"}, {"start_method": "x"}],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options)).replace("start_method", "context")):
        vecenv.SubprocVecEnv([Counter], **options)


@pytest.mark.quick
@on("subproc", "ray")
def test_a_stack_keeps_the_environments_frames_whatever_its_file_is_called(backend):
    def make():
        scope = {}
        exec(compile("import time\ndef solve(*_):\n    time.sleep(600)", "physics_engine.py", "exec"), scope)
        return Counter(edit=scope["solve"])

    venv = backend([make], timeout=1)
    venv.reset()
    with pytest.raises(vecenv.WorkerTimeoutError, match=r'physics_engine.py", line 3,? in solve'):
        venv.step([0])
