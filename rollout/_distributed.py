"""Collectors in Ray actors, with inference beside their environments."""

import copy
import itertools
import logging
import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize

from vecenv._engine.caller_state import CallerState
from vecenv._engine.failures import Failure
from vecenv._engine.ray.session import PLACEMENT_SECONDS, RaySession
from vecenv._engine.restarts import seed_for_life
from vecenv._engine.shard import REBUILDING, seed_global_generators
from vecenv._errors import WorkerDiedError, WorkerTimeoutError
from vecenv.rollout._collector import RolloutCollector
from vecenv.rollout._fragment import Fragment
from vecenv.rollout._fragment_source import FragmentSource
from vecenv.rollout._reports import Summary, add_returns
from vecenv.wrappers._statistics.files import observation_statistics

_log = logging.getLogger("vecenv")
# Episode ids are unique across collectors and their restarts: each life has a block of this size.
_EPISODES_PER_LIFE = 2**40


def _all_statistics(normalizer: VecNormalize | None) -> dict[Any, RunningMeanStd]:
    if normalizer is None:
        return {}
    observed = observation_statistics(vars(normalizer))
    return {"returns": normalizer.ret_rms, **{("observations", key): part for key, part in observed.items()}}


class _Reporting(RunningMeanStd):
    """Statistics that also keep, in float64, the moments of the samples that the driver has not heard of."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__(shape=shape)
        self.unreported = RunningMeanStd(0, shape)

    def update(self, arr: np.ndarray) -> None:
        super().update(arr)
        self.unreported.update(arr.astype(np.float64))

    def report(self) -> RunningMeanStd:
        moments, self.unreported = self.unreported, RunningMeanStd(0, self.mean.shape)
        return moments


class _Batch(NamedTuple):
    """One answer. Its fragments and moments arrive together or not at all, so no sample counts twice."""

    fragments: list[Fragment]
    moments: dict[Any, RunningMeanStd]
    returns: list[float]
    steps: int
    dropped_abnormal: int
    n_envs: int


class _Gatherer(RolloutCollector):
    returns: list[float]

    def _note_return(self, summary: Summary, total: float) -> None:
        self.returns.append(total)


class _CollectorActor:
    def __init__(self, state: CallerState, recipe: bytes, index: int, life: int) -> None:
        self._setup = state, recipe, index, life
        self._collector: _Gatherer | None = None

    def ping(self) -> None:
        """Returns once the actor has been placed."""

    def gather(self, version: int, update: list[Any]) -> _Batch | Failure:
        try:
            return self._gather(version, update[0])
        except Exception as error:
            return Failure(self._setup[2], "collection", error, subject="collector")

    def close(self) -> None:
        if self._collector:
            self._collector.venv.close()

    def _start(self) -> _Gatherer:
        state, recipe, index, life = self._setup
        state.prepare()
        state.register()
        venv_fn, policy, seed, options = cloudpickle.loads(recipe)
        REBUILDING.set(life > 0)
        venv = venv_fn(index)
        seed = seed_for_life(seed, index, life)
        if seed is not None:
            venv.seed(seed)
        seed_global_generators(seed)
        if normalizer := unwrap_vec_normalize(venv):
            normalizer.ret_rms = _Reporting(())
            if normalizer.norm_obs and isinstance(normalizer.obs_rms, dict):
                normalizer.obs_rms = {key: _Reporting(part.mean.shape) for key, part in normalizer.obs_rms.items()}
            elif normalizer.norm_obs:
                normalizer.obs_rms = _Reporting(normalizer.obs_rms.mean.shape)
        collector = _Gatherer(venv, policy, **options)
        collector.policy_version = -1
        return collector

    def _gather(self, version: int, update: Any) -> _Batch:
        import ray

        collector = self._collector = self._collector or self._start()
        statistics: dict[Any, Any] = _all_statistics(unwrap_vec_normalize(collector.venv))
        if version != collector.policy_version:
            weights, merged = cloudpickle.loads(ray.get(update))
            if merged.keys() != statistics.keys():
                raise ValueError(
                    "venv_fn and the learner must normalize alike. Pass the learner's VecNormalize as vec_normalize "
                    "if venv_fn has one, and none otherwise."
                )
            if weights is None:
                collector.policy_version = version
            else:
                collector.load_weights(weights, version)
            for key, part in statistics.items():
                vars(part).update(vars(merged[key]))
        collector.summary, collector.returns = Summary(), []
        n_envs, length = collector.venv.num_envs, collector.fragment_length
        fragments = list(collector.collect(length * n_envs) if length else collector.collect(n_episodes=1))
        moments = {key: part.report() for key, part in statistics.items()}
        return _Batch(
            fragments, moments, collector.returns, collector.summary.steps, collector.summary.dropped_abnormal, n_envs
        )


class DistributedCollector(FragmentSource):
    """Runs a `RolloutCollector` in each of `n_collectors` Ray actors. A lost actor is replaced.

    :param venv_fn: builds collector `i`'s vector environment, layers included, in its actor.
    :param policy: an SB3 model or policy, or a function. Each actor gets a copy.
    :param vec_normalize: the learner's normalizer, into which every collector's statistics are merged.
        The default is the model's own.
    :param seed: seeds the environments and the policy's sampling, differently in each actor and restart.
    :param timeout: seconds after which an actor that has not answered counts as lost.
    :param max_restarts: losses in a row, of one collector, after which replacing it ends in an error.

    The other arguments are those of `RolloutCollector` and `RayVecEnv`.
    """

    def __init__(
        self,
        venv_fn: Callable[[int], VecEnv],
        policy: Any,
        n_collectors: int,
        *,
        fragment_length: int | None = None,
        deterministic: bool = False,
        max_staleness: int | None = None,
        vec_normalize: VecNormalize | None = None,
        seed: int | None = None,
        timeout: float | None = None,
        max_restarts: int = 10,
        address: str | None = None,
        num_cpus: float = 0,
        num_gpus: float = 0,
        resources: Mapping[str, float] | None = None,
    ) -> None:
        super().__init__(fragment_length, max_staleness)
        if n_collectors < 1:
            raise ValueError(f"n_collectors must be at least 1, not {n_collectors}.")
        if isinstance(policy, BaseAlgorithm):
            policy, vec_normalize = policy.policy, vec_normalize or policy.get_vec_normalize_env()
        #: How often each collector was replaced.
        self.restart_counts = [0] * n_collectors
        self._normalizer, self._timeout, self._max_restarts = vec_normalize, timeout, max_restarts
        self._state = CallerState([])
        self._recipe = cloudpickle.dumps(
            (venv_fn, policy, seed, {"fragment_length": fragment_length, "deterministic": deterministic})
        )
        self._streaks = [0] * n_collectors
        self._blocks, self._next_block = [0] * n_collectors, itertools.count()
        self._pending: dict[Any, tuple[int, float]] = {}  # each request's collector, and its deadline
        self._session = session = RaySession(address, num_cpus, num_gpus, resources)
        self._finalizer = weakref.finalize(self, session.close)
        try:
            session.check_room(n_collectors)
            self._publish(None)
            self._actors = [self._launch(index) for index in range(n_collectors)]
            for index, actor in enumerate(self._actors):
                if not session.ray.wait([actor.ping.remote()], timeout=PLACEMENT_SECONDS)[0]:
                    raise WorkerDiedError(f"Collector {index} {''.join(session.describe_unplaced())}.")
            for index in range(n_collectors):
                self._request(index, starting=True)
        except BaseException:
            self._finalizer()
            raise

    def load_weights(self, weights: Any, version: int | None = None) -> None:
        """Publish a state dict or a policy, with the merged statistics. Each actor takes them with its next request."""
        self._check_open()
        version = self._next_version(version)
        self._publish(weights.policy if isinstance(weights, BaseAlgorithm) else weights)
        self.policy_version = version

    def _publish(self, weights: Any) -> None:
        if isinstance(weights, Mapping):
            weights = {name: tensor.cpu() for name, tensor in weights.items()}
        merged = {key: copy.copy(part) for key, part in _all_statistics(self._normalizer).items()}
        self._update = self._session.ray.put(cloudpickle.dumps((weights, merged)))

    def _launch(self, index: int) -> Any:
        self._blocks[index] = next(self._next_block)
        return self._session.launch(_CollectorActor, self._state, self._recipe, index, self.restart_counts[index])

    def _request(self, index: int, starting: bool = False) -> None:
        # In a list, the reference is fetched only by an actor that needs it.
        request = self._actors[index].gather.remote(self.policy_version, [self._update])
        limit = (np.inf if self._timeout is None else self._timeout) + PLACEMENT_SECONDS * starting
        self._pending[request] = index, time.monotonic() + limit

    def _next_fragment(self) -> Fragment:
        # An actor is asked again only when its last answer is opened, and that is the back-pressure.
        while not self._queue:
            ray = self._session.ray
            done, _ = ray.wait(list(self._pending), timeout=0.1)
            for request, (index, deadline) in list(self._pending.items()):
                if request in done:
                    del self._pending[request]
                    try:
                        self._open(index, ray.get(request))
                    except ray.exceptions.RayError as error:
                        self._replace(index, WorkerDiedError(f"Collector {index} was lost: {str(error).strip()}"))
                elif time.monotonic() > deadline and not ray.wait([request], timeout=0)[0]:
                    del self._pending[request]
                    self._replace(
                        index, WorkerTimeoutError(f"Collector {index} gave no answer within {self._timeout} s.")
                    )
        return self._queue.popleft()

    def _open(self, index: int, batch: _Batch | Failure) -> None:
        self._request(index)
        if isinstance(batch, Failure):
            raise batch.error
        self._streaks[index] = 0
        for key, statistics in _all_statistics(self._normalizer).items():
            if (moments := batch.moments[key]).count:
                statistics.combine(moments)
        self.summary.steps += batch.steps
        self.summary.dropped_abnormal += batch.dropped_abnormal
        add_returns(self.summary, batch.returns)
        for fragment in copy.deepcopy(batch.fragments):  # out of the object store, whose arrays are read-only
            fragment.env_id += index * batch.n_envs
            fragment.episode_ids += self._blocks[index] * _EPISODES_PER_LIFE
            self._queue.append(fragment)

    def _replace(self, index: int, error: Exception) -> None:
        self._streaks[index] += 1
        if self._streaks[index] > self._max_restarts:
            self.close()
            raise RuntimeError(f"Collector {index} was lost {self._streaks[index]} times in a row. {error}") from error
        _log.warning("Replacing collector %d after %s: %s", index, type(error).__name__, error)
        self.restart_counts[index] += 1
        self._session.retire([self._actors[index]], 1.0)
        self._session.check_room(len(self._actors))
        self._actors[index] = self._launch(index)
        self._request(index, starting=True)

    def _release(self) -> None:
        self._finalizer()
