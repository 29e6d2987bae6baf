"""A worker is a `multiprocessing` process in every way that an environment can see. SB3's workers are the oracle."""

import multiprocessing
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing import shared_memory, util

import numpy as np
import pytest
from stable_baselines3.common import vec_env as sb3

import vecenv
from tests.conftest import START_METHODS, posix_only
from tests.envs import Counter

both = pytest.mark.parametrize("kind", [sb3.SubprocVecEnv, vecenv.SubprocVecEnv], ids=["SB3", "vecenv"])


class Sociable(Counter):
    """Uses what `multiprocessing` offers, and has work left over at `close()`."""

    def __init__(self, index, folder, table, lock):
        super().__init__()
        self.index, self.folder, self.table, self.shared_lock = index, folder, table, lock
        self.pool = ThreadPoolExecutor(1)
        util.Finalize(None, (folder / f"finalized{index}").touch, exitpriority=1)

    def step(self, action):
        self.table[self.index] = mine = (self.index, self.t)
        assert self.table[self.index] == mine
        return super().step(action)

    def facts(self):
        me, parent = multiprocessing.current_process(), multiprocessing.parent_process()
        return me._identity, me.name, parent.pid, parent.is_alive(), self.shared_lock.acquire(False)

    def close(self):
        for number in range(5):
            self.pool.submit(lambda n=number: time.sleep(0.02) or (self.folder / f"write{self.index}{n}").touch())


@both
@pytest.mark.parametrize("method", START_METHODS)
@pytest.mark.first_stage(method=["fork"], kind=[vecenv.SubprocVecEnv])
def test_names_managers_locks_threads_and_finalizers(kind, method, tmp_path):
    context = multiprocessing.get_context(method)
    with context.Manager() as manager:
        table, lock = manager.dict(used=True), context.Lock()
        assert table["used"]
        venv = kind([partial(Sociable, index, tmp_path, table, lock) for index in range(2)], method)
        try:
            venv.reset()
            for _ in range(100):
                venv.step(np.zeros(2, int))
            identities, names, parents, alive, acquired = zip(*venv.env_method("facts"))
        finally:
            venv.close()
        assert set(table) == {"used", 0, 1}
    assert len(set(identities)) == len(set(names)) == 2
    assert all(identities)
    assert (parents, alive, sum(acquired)) == ((multiprocessing.current_process().pid,) * 2, (True, True), 1)
    assert [len(list(tmp_path.glob(pattern))) for pattern in ("write*", "finalized*")] == [10, 2]


class Reporting(Counter):
    def __init__(self, queue, total):
        super().__init__()
        self.queue, self.total = queue, total

    def step(self, action):
        self.queue.put("step")
        with self.total.get_lock():
            self.total.value += 1
        return super().step(action)

    def close(self):
        self.queue.put("close")


@pytest.mark.parametrize(
    ("kind", "method"),
    [
        pytest.param(sb3.SubprocVecEnv, "fork", marks=posix_only),  # its other start methods cannot pass these on
        pytest.param(vecenv.SubprocVecEnv, "fork", marks=posix_only),
        pytest.param(vecenv.SubprocVecEnv, "forkserver", marks=posix_only),
        pytest.param(vecenv.SubprocVecEnv, "spawn", marks=pytest.mark.quick),
    ],
)
@pytest.mark.extended
def test_a_queue_that_the_caller_has_used_and_a_shared_value(kind, method):
    context = multiprocessing.get_context(method)
    queue, total = context.Queue(), context.Value("i", 0)
    queue.put("mine")
    assert queue.get(timeout=10) == "mine"
    venv = kind([partial(Reporting, queue, total)] * 2, method)
    venv.reset()
    for _ in range(10):
        venv.step(np.zeros(2, int))
    venv.close()
    assert sorted(queue.get(timeout=10) for _ in range(22)) == ["close"] * 2 + ["step"] * 20
    assert total.value == 20


@pytest.mark.parametrize("method", START_METHODS)
def test_a_replacement_keeps_its_name_and_the_callers_shared_memory_survives(method):
    block = shared_memory.SharedMemory(create=True, size=1)
    name = block.name

    class Attached(Counter):
        def __init__(self):
            super().__init__()
            self.block, self.name = shared_memory.SharedMemory(name), multiprocessing.current_process().name

    try:
        with vecenv.SubprocVecEnv([Attached] * 2, method, on_failure="restart") as venv:
            names = venv.get_attr("name")
            venv.processes[0].kill()
            venv.reset()
            assert (venv.get_attr("name"), venv.restart_counts) == (names, [1, 0])
        shared_memory.SharedMemory(name).close()
    finally:
        block.unlink()
