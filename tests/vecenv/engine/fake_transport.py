"""A transport with no processes, and a clock that only moves when the scheduler waits. A timeout takes no time."""

from tests import envs
from vecenv._backends.backend import Backend
from vecenv._engine import scheduler, worker
from vecenv._engine.shard import Shard
from vecenv._engine.worker import Transport, Worker, WorkerLost


class Hung(BaseException):
    pass


class Died(BaseException):
    pass


class Clock:
    now = 0.0

    def monotonic(self):
        return self.now

    perf_counter = monotonic


class FakeWorker(Worker):
    def __init__(self, indices, env_fns, clock):
        super().__init__(indices)
        self.shard, self.clock = Shard(indices.start, dict(enumerate(env_fns)), remote=False), clock

    def _send(self, command):
        try:
            self.outcome = self.shard.execute(command)
        except (Hung, Died) as fault:
            self.outcome, self.shard.envs = fault, []

    def ready(self, seconds):
        self.clock.now += seconds * isinstance(self.outcome, Hung)
        return not isinstance(self.outcome, Hung)

    def take(self, command):
        if isinstance(self.outcome, Died):
            raise WorkerLost(str(self.outcome))
        return self.outcome

    def attach(self, space, buffer):
        self.shard.buffer = self.buffer = buffer

    def abort(self):
        return str(self.outcome) if isinstance(self.outcome, Hung) else ""

    def relaunch(self):
        self.shard = Shard(self.indices.start, self.shard.env_fns, remote=False)
        self.shard.buffer = self.buffer


class FakeTransport(Transport):
    def __init__(self, env_fns, clock):
        self.env_fns, self.clock, self.workers = env_fns, clock, []

    def usable_cores(self):
        return 2

    def launch(self, indices):
        self.workers.append(FakeWorker(indices, self.env_fns, self.clock))
        return self.workers[-1]

    def wait(self, workers, seconds):
        self.clock.now += seconds

    def close(self):
        for each in self.workers:
            each.shard.close()


def fake_backend(monkeypatch):
    """Return a backend class, under which the faults of `tests.envs` are only simulated."""
    clock = Clock()
    for module in (scheduler, worker):
        monkeypatch.setattr(module, "time", clock)
    faults = {"hang": Hung("stuck_in_the_simulator"), "kill": Died("was killed by SIGKILL")}
    for name, fault in faults.items():
        monkeypatch.setitem(envs.FAULTS, name, lambda fault=fault: (_ for _ in ()).throw(fault))

    class FakeVecEnv(Backend):
        def __init__(self, env_fns, timeout=None, on_failure="raise"):
            n_envs = len(env_fns)
            self._start(n_envs, lambda: FakeTransport(env_fns, clock), None, n_envs, timeout, on_failure, 10, None)

    return FakeVecEnv
