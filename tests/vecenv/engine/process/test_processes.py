"""Workers as processes: what they inherit, where they run, and that nothing is left of them."""

import errno
import gc
import os
import signal
import subprocess
import sys
import time
from functools import partial

import gymnasium as gym
import numpy as np
import psutil
import pytest

import vecenv
from tests import envs
from tests.conftest import BACKENDS, QUICKEST, START_METHODS, WINDOWS, linux_only, on, posix_only
from tests.envs import Counter
from tests.oracle import ROOT, assert_same, play, run_cell, run_script
from vecenv._engine.placement import usable_cores
from vecenv._engine.process.load import Load
from vecenv._engine.process.shared_memory import SharedMemory
from vecenv._platform import LINUX


def _alive(processes):
    alive = []
    for process in processes:
        try:
            if process.status() != psutil.STATUS_ZOMBIE:
                alive.append(process)
        except psutil.NoSuchProcess:
            pass
    return alive


@pytest.mark.extended
def test_auto_packs_only_known_environments():
    def workers(env_fns):
        with vecenv.SubprocVecEnv(env_fns, QUICKEST) as venv:
            return [*map(venv._scheduler.workers.index, venv._scheduler.owners)]

    many = 2 * usable_cores()
    assert len(set(workers([envs.cartpole] * many))) == usable_cores()
    assert workers([Counter] * many) == workers([lambda: envs.Jittery(envs.cartpole())] * many) == list(range(many))
    mixed = workers([envs.cartpole] + [lambda: envs.Jittery(envs.cartpole())] * (2 * many))
    assert len(set(mixed[1:])) == 2 * many


def test_one_instance_for_all_is_copied_to_workers_and_refused_in_the_caller():
    env = envs.cartpole()
    with vecenv.SubprocVecEnv([lambda: env] * 5, QUICKEST) as venv:
        assert_same(play(venv, 9), play(vecenv.DummyVecEnv([envs.cartpole] * 5), 9))
    with pytest.raises(ValueError, match="Environment 1 is the same instance"):
        vecenv.DummyVecEnv([lambda: env] * 2)


@linux_only
@pytest.mark.parametrize(
    "files", [{"a/cpu.max": "100000 100000"}, {"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}]
)
def test_a_cgroup_quota_limits_the_cores(tmp_path, files):
    (tmp_path / "self").write_text("0::/a/b\n")
    (tmp_path / "cpu.max").write_text("max 100000")
    assert usable_cores(tmp_path, tmp_path / "self") == len(os.sched_getaffinity(0))
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path, tmp_path / "self") == 1


@on("subproc", "fork", "spawn", "ray")
def test_global_generators_differ_between_workers_and_follow_the_seed(backend):
    venv = backend([envs.GlobalRandom] * 2)
    unseeded, first, again = venv.reset(), play(venv, 2), play(venv, 2)
    assert (unseeded[0] != unseeded[1]).all()
    assert (first[0][0] != first[0][1]).all()
    assert_same(first, again)


def test_workers_import_no_torch_and_limit_their_threads(monkeypatch):
    class Prying(Counter):
        def facts(self):
            return "torch" in sys.modules, os.environ.get("OMP_NUM_THREADS")

    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    for expected in ("1", "3"):
        with vecenv.make_vec_env(Prying, vec_env_cls=vecenv.SubprocVecEnv) as venv:
            assert venv.env_method("facts") == [(False, expected)]
        monkeypatch.setenv("OMP_NUM_THREADS", "3")


def test_without_room_for_shared_memory_observations_are_pickled(monkeypatch, caplog):
    def full(self, size):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(SharedMemory, "allocate", full)
    env_fns = [partial(envs.Sampled, envs.DICT)] * 3
    with BACKENDS["packed"](env_fns) as venv:
        assert_same(play(venv, 9), play(vecenv.DummyVecEnv(env_fns), 9))
    assert "No room" in caplog.text


@linux_only
@pytest.mark.parametrize("method", START_METHODS)
@pytest.mark.parametrize("ending", ["close", "collection"])
@pytest.mark.extended
def test_nothing_is_left(method, ending, tmp_path):
    def holdings():
        gc.collect()
        me = psutil.Process()
        names = [
            os.readlink(f"/proc/self/fd/{fd}")
            for fd in os.listdir("/proc/self/fd")
            if os.path.exists(f"/proc/self/fd/{fd}")
        ]
        maps = [mapping.path for mapping in me.memory_maps() if "memfd:vecenv" in mapping.path]
        return {child.pid for child in me.children(recursive=True)}, set(names), maps

    before = holdings()
    venv = vecenv.VecNormalize(vecenv.SubprocVecEnv([partial(Counter, closed_in=tmp_path)] * 2, method))
    play(venv, 2)
    ours = [set(now) - set(then) for now, then in zip(holdings(), before)]
    assert all(ours)
    venv.step_async(np.zeros(2, int))
    if ending == "close":
        venv.close()
    else:
        del venv
    assert not any(added & set(now) for added, now in zip(ours, holdings()))
    assert envs.closed_count(tmp_path) == 2


class WithSimulator(Counter):
    """Starts a simulator in a session of its own, whose child may ignore SIGTERM, and a helper that is orphaned."""

    def __init__(self, stubborn):
        super().__init__()
        start = partial(subprocess.Popen, shell=True, stdout=subprocess.PIPE)
        trap = "trap '' TERM;" * stubborn
        simulator = start(f"({trap} exec sleep 100) & echo $!; wait", start_new_session=True)
        helper = start("sleep 100 & echo $!")
        self.pids = [simulator.pid, *(int(shell.stdout.readline()) for shell in (simulator, helper))]


@linux_only
@on("subproc", "fork", "spawn")
@pytest.mark.extended
def test_a_crashed_workers_simulator_is_ended_and_the_others_are_not(backend, tmp_path):
    def crash(processes):
        started = [list(map(psutil.Process, pids)) for pids in venv.get_attr("pids")]
        for process in processes:
            process.kill()
            process.join()
        return started

    venv = backend(
        [lambda: WithSimulator(stubborn=not (tmp_path / "crashed").exists()), partial(WithSimulator, False)],
        on_failure="restart",
    )
    venv.reset()
    (tmp_path / "crashed").touch()  # each stubborn simulator is waited for
    first, second = crash(venv.processes[:1])
    assert venv.step([0, 0])[2].tolist() == [True, False]
    assert (_alive(first), _alive(second)) == ([], second)
    third, _ = crash(venv.processes)
    venv.close()
    assert not _alive(second + third)


@linux_only
@pytest.mark.skipif(usable_cores() < 2, reason="pinning needs two cores")
def test_only_known_environments_are_pinned_and_leave_the_callers_session(monkeypatch):
    monkeypatch.setattr(Load, "read", lambda *_: 0.0)
    for env_fn, known in ((envs.cartpole, True), (Counter, False)):
        n_envs = len(os.sched_getaffinity(0))
        with vecenv.SubprocVecEnv([env_fn] * n_envs, "fork", step_in_caller=True) as venv:
            play(venv, 2)
            for process in venv.processes:
                assert (len(os.sched_getaffinity(process.pid)) == 1) == known
                assert (os.getsid(process.pid) == process.pid) == (known and os.nice(0) <= 0)


class WithChild(Counter):
    def __init__(self):
        super().__init__()
        self.child = subprocess.Popen([sys._base_executable, "-c", "import time; time.sleep(100)"]).pid


@pytest.mark.skipif(not (WINDOWS or LINUX), reason="macOS has no way to find a dead process's children")
@on("spawn", "ray")
@pytest.mark.extended
def test_a_crashed_workers_child_is_ended(backend):
    venv = backend([WithChild])
    worker, child = (psutil.Process(venv.get_attr(name)[0]) for name in ("pid", "child"))
    worker.kill()
    with pytest.raises(vecenv.WorkerDiedError):
        venv.reset()
    venv.close()
    deadline = time.monotonic() + 20
    while _alive([child]) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not _alive([child])


_TRAINER = """
import sys, numpy as np, vecenv
from functools import partial
from stable_baselines3 import PPO
from tests.envs import Counter
from vecenv.serialize import save_stable_model
venv = vecenv.SubprocVecEnv([partial(Counter, closed_in=sys.argv[2], delay=delay) for delay in (0, 600)], sys.argv[1])
model = PPO("MlpPolicy", vecenv.VecNormalize(venv))
try:
    print("ready", flush=True)
    model.learn(100)
finally:
    save_stable_model(sys.argv[2], model)
"""


@pytest.mark.parametrize(
    ("method", "ending"),
    [
        pytest.param("forkserver", "Ctrl-C", marks=posix_only),
        pytest.param("fork", "kill", marks=posix_only),
        ("spawn", "kill"),
    ],
)
@pytest.mark.first_stage(method=["fork"], ending=["kill"])
def test_ctrl_c_or_the_callers_death_leaves_nothing(method, ending, tmp_path):
    command = [sys.executable, "-c", _TRAINER, method, tmp_path]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as trainer:
        try:
            assert trainer.stdout.readline() == "ready\n"
            time.sleep(0.5)
            family = psutil.Process(trainer.pid).children(recursive=True)
            if ending == "kill":  # on Windows, a virtual environment's python.exe is the parent of the real one
                (family.pop(0) if WINDOWS and sys.prefix != sys.base_prefix else trainer).kill()
            for process in [trainer, *family] if ending == "Ctrl-C" else ():  # a terminal signals them all
                process.send_signal(signal.SIGINT)
            errors = trainer.communicate(timeout=30)[1]
        finally:
            trainer.kill()
    deadline = time.monotonic() + 10
    while _alive(family) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert len(family) >= 2
    assert not _alive(family)
    assert envs.closed_count(tmp_path) == 2
    assert errors.count("Traceback") == (tmp_path / "manifest.json").exists() == (ending == "Ctrl-C")


_WHAT_WORKS_IN_THE_CALLER = """
import dataclasses, multiprocessing, os, pathlib, sys, time
import gymnasium as gym
from tests.envs import Counter
import vecenv

os.makedirs("lib", exist_ok=True)
pathlib.Path("lib/settings.py").write_text("import numpy; DRAW = numpy.random.default_rng().random()")
pathlib.Path("lib/level.txt").write_text("seven")
sys.path.insert(0, os.path.abspath("lib"))
os.chdir("lib")
os.environ["GRAVITY"] = "low"

@dataclasses.dataclass
class Note:
    text: str

class Stalled(Exception):
    pass

class Mine(Counter):
    def __init__(self):
        super().__init__()
        self.child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,), daemon=True)
        self.child.start()

    def facts(self):
        import settings
        return Note(open("level.txt").read() + os.environ["GRAVITY"]), settings.DRAW, self.child.pid

    def stall(self):
        raise Stalled("no fuel")

gym.register("Mine-v0", Mine)
for method in ("forkserver", "fork", "spawn"):
    with vecenv.make_vec_env("Mine-v0", 2, vec_env_cls=lambda fns: vecenv.SubprocVecEnv(fns, method)) as venv:
        venv.reset()
        notes, draws, children = zip(*venv.env_method("facts"))
        try:
            venv.env_method("stall")
        except Stalled:
            print(method, notes == (Note("sevenlow"),) * 2, len(set(draws)), end=" ")
    print(any(os.path.exists(f"/proc/{pid}") for pid in children))
"""
_EXPECTED = [f"{method} True 2 False" for method in ("forkserver", "fork", "spawn")]


@posix_only
@pytest.mark.extended
def test_what_works_in_the_caller_works_in_workers_with_no_main_guard(tmp_path):
    assert run_script(tmp_path, _WHAT_WORKS_IN_THE_CALLER, fresh=True).stdout.splitlines() == _EXPECTED


@posix_only
@pytest.mark.extended
def test_classes_defined_in_a_notebook_work(tmp_path):
    assert run_cell(tmp_path, _WHAT_WORKS_IN_THE_CALLER).splitlines() == _EXPECTED


@posix_only
@pytest.mark.extended
def test_workers_start_inside_a_daemon_process(tmp_path):
    code = """
        import multiprocessing, vecenv
        from tests.envs import cartpole
        def inside():
            for method in ("forkserver", "fork"):
                with vecenv.SubprocVecEnv([cartpole] * 2, method) as venv:
                    print(venv.reset().shape, flush=True)
        process = multiprocessing.get_context("fork").Process(target=inside, daemon=True)
        process.start()
        process.join()
    """
    assert run_script(tmp_path, code, fresh=True).stdout == "(2, 4)\n" * 2


def test_a_module_is_found_after_its_path_has_gone(tmp_path, monkeypatch):
    (tmp_path / "moved_env.py").write_text("from tests.envs import Counter\nclass Moved(Counter): pass")
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        gym.register("Moved-v0", __import__("moved_env").Moved)
    try:
        with vecenv.SubprocVecEnv([partial(gym.make, "Moved-v0")]) as venv:
            assert venv.reset().shape == (1, 3)
    finally:
        del gym.registry["Moved-v0"], sys.modules["moved_env"]


@pytest.mark.extended
@pytest.mark.skipif("VECENV_LEGACY_GYM" not in os.environ, reason="VECENV_LEGACY_GYM names no folder with legacy Gym")
def test_a_legacy_gym_env_works_through_shimmy(tmp_path):
    code = """
        import os
        sys.path.append(os.environ["VECENV_LEGACY_GYM"])
        import gym, numpy as np, vecenv
        class Old(gym.Env):
            observation_space, action_space = gym.spaces.Box(0, 9, (1,)), gym.spaces.Discrete(2)
            def reset(self): return np.float32([0])
            def seed(self, seed): pass
            def step(self, action): return np.float32([4]), 1.0, True, {}
        for backend in (vecenv.DummyVecEnv, vecenv.SubprocVecEnv):
            with backend([Old] * 2) as venv:
                venv.reset()
                print(venv.step([0, 1])[3][1]["terminal_observation"])
    """
    assert run_script(tmp_path, code, fresh=True).stdout == "[4.]\n" * 2
