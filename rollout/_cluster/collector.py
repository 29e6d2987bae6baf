"""The driver's side: asks the collectors for fragments, merges their statistics, and replaces those that are lost."""

import itertools
import logging
import math
import pickle
import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import cloudpickle
from stable_baselines3.common.base_class import BaseAlgorithm

from vecenv._engine.failures import Failure
from vecenv._engine.ray.local_settings import state_for_actors
from vecenv._engine.ray.session import RaySession
from vecenv._engine.ray.supervisor import SupervisedActor
from vecenv._engine.worker import WorkerLost
from vecenv._errors import WorkerDiedError, WorkerTimeoutError
from vecenv._stock import VecEnv, VecNormalize
from vecenv.rollout._cluster.actor import Answer, CollectorActor, Layout, Plan, all_statistics, pack
from vecenv.rollout._exploration import Exploration
from vecenv.rollout._fragment import Fragment
from vecenv.rollout._fragment_source import FragmentSource
from vecenv.rollout._reports import add_returns

_log = logging.getLogger("vecenv")
# Episode ids are unique across collectors and their restarts: each life has a block of this size.
_EPISODES_PER_LIFE = 2**40
# What building the environments may add to the first answer's `timeout`.
_STARTUP_SECONDS = 60.0


class _Collector(SupervisedActor):
    """One collector's actor, and its record."""

    def __init__(self, session: RaySession, index: int) -> None:
        self.session, self.index = session, index
        #: How often it was lost since its last answer, and which block of episode ids it uses.
        self.streak = self.block = 0
        #: What its current request may take besides `timeout`.
        self.extra_seconds = _STARTUP_SECONDS


class Collectors(FragmentSource):
    """The actors. They are placed at once, and collect from `begin` on."""

    def __init__(
        self,
        venv_fn: Callable[[int], VecEnv],
        n_collectors: int,
        fragment_length: int | None,
        max_staleness: int | None,
        *,
        timeout: float | None = None,
        max_restarts: int = 10,
        address: str | None = None,
        num_cpus: float = 0,
        num_gpus: float = 0,
        resources: Mapping[str, float] | None = None,
        placement_timeout: float | None = None,
    ) -> None:
        super().__init__(fragment_length, max_staleness)
        if n_collectors < 1:
            raise ValueError(f"n_collectors must be at least 1, not {n_collectors}.")
        if not callable(venv_fn):
            raise TypeError(f"venv_fn must be a function, as in lambda index: make_vec_env(...), not {venv_fn!r}.")
        #: How often each collector was replaced.
        self.restart_counts = [0] * n_collectors
        self._timeout, self._max_restarts, self._has_gpu = timeout or math.inf, max_restarts, num_gpus > 0
        self._state, self._venv_fn = state_for_actors([venv_fn]), cloudpickle.dumps(venv_fn)
        self._next_block = itertools.count()
        self._session = session = RaySession(address, num_cpus, num_gpus, resources, placement_timeout)
        self._finalizer = weakref.finalize(self, session.close)
        try:
            session.check_room(n_collectors)
            self._actors = [_Collector(session, index) for index in range(n_collectors)]
            for each in self._actors:
                self._launch(each)
            for each in self._actors:
                self._await(each, math.inf)
        except BaseException:
            self._finalizer()
            raise

    def _layouts(self) -> list[Layout]:
        """Have each collector build its environments, and describe them."""
        for each in self._actors:
            each.ask("layout")
        return [pickle.loads(self._await(each, self._timeout + _STARTUP_SECONDS)) for each in self._actors]

    def _await(self, collector: _Collector, seconds: float) -> bytes:
        """Return the answer to one of the requests that come before collecting."""
        while not collector.poll(0.1):
            if time.monotonic() - collector.since > seconds:
                raise WorkerTimeoutError(f"Collector {collector.index} did not finish venv_fn in time. Raise timeout.")
        if isinstance(answer := collector.outcome, WorkerLost):
            raise WorkerDiedError(f"Collector {collector.index} {answer.how}{answer.hint}.")
        if isinstance(answer, Failure):
            raise answer.error
        return answer

    def _begin(self, plan: Plan, model: BaseAlgorithm, normalizer: VecNormalize | None) -> None:
        """:param model: says how to explore, each time a collector is asked."""
        self._model, self._normalizer = model, normalizer
        self._plan = self._session.ray.put(pack(plan))
        self._publish(None)
        for each in self._actors:
            self._request(each)

    def load_weights(self, weights: object, version: int | None = None) -> None:
        """Publish a state dict or a policy, with the merged statistics. Each actor takes them with its next request."""
        self._check_open()
        version = self._next_version(version)
        if isinstance(weights, BaseAlgorithm):
            self._model, weights = weights, weights.policy
        self._publish(weights)
        self.policy_version = version

    def _publish(self, weights: object) -> None:
        self._update = self._session.ray.put(pack((weights, all_statistics(self._normalizer))))

    def _launch(self, collector: _Collector) -> None:
        index, collector.block, collector.extra_seconds = collector.index, next(self._next_block), _STARTUP_SECONDS
        collector.start(CollectorActor, self._state, self._venv_fn, index, self.restart_counts[index], self._has_gpu)
        collector.ask("ping")

    def _request(self, collector: _Collector) -> None:
        exploration = Exploration.of(self._model, self.summary.steps)
        collector.ask("gather", self.policy_version, exploration, [self._plan, self._update])

    def _next_fragment(self) -> Fragment:
        # A collector is asked again only when its last answer is opened, so none runs ahead of the learner.
        while not self._queue:
            self._session.ray.wait([each.request for each in self._actors], timeout=0.1)
            for each in sorted(self._actors, key=lambda each: each.since):
                if isinstance(lost := each.poll(0) and each.outcome, WorkerLost):
                    if each.starting:
                        self.close()
                        raise WorkerDiedError(f"The replacement of collector {each.index} {lost.how}{lost.hint}.")
                    self._replace(each, WorkerDiedError(f"Collector {each.index} {lost.how}{lost.hint}."))
                elif each.outcome is None and time.monotonic() - each.since > self._timeout + each.extra_seconds:
                    problem = f"Collector {each.index} gave no answer within {self._timeout} s."
                    self._replace(each, WorkerTimeoutError(problem))
                elif each.outcome is not None and not self._queue:
                    self._open(each, each.outcome)
        return self._queue.popleft()

    def _open(self, collector: _Collector, answer: Answer | Failure | bool) -> None:
        self._request(collector)
        if isinstance(answer, bool):  # a replacement has been placed
            return
        if isinstance(answer, Failure):
            raise answer.error
        collector.streak, collector.extra_seconds = 0, 0.0
        for key, statistics in all_statistics(self._normalizer).items():
            if (moments := answer.moments[key]).count:
                statistics.combine(moments)
        self.summary.steps += answer.steps
        self.summary.dropped_abnormal += answer.dropped_abnormal
        add_returns(self.summary, answer.returns)
        for fragment in pickle.loads(answer.fragments):
            fragment.env_id += collector.index * answer.n_envs
            fragment.episode_ids += collector.block * _EPISODES_PER_LIFE
            self._queue.append(fragment)

    def _replace(self, collector: _Collector, error: Exception) -> None:
        index = collector.index
        collector.streak += 1
        if collector.streak > self._max_restarts:
            self.close()
            raise RuntimeError(f"Collector {index} was lost {collector.streak} times in a row. {error}") from error
        _log.warning("Replacing collector %d after %s: %s", index, type(error).__name__, error)
        self.restart_counts[index] += 1
        collector.retire(1.0, len(self._actors))
        self._launch(collector)  # the others go on meanwhile

    def _release(self) -> None:
        self._finalizer()


class DistributedCollector(Collectors):
    """Runs a `RolloutCollector` in each of `n_collectors` Ray actors. A lost actor is replaced.

    :param venv_fn: builds collector `i`'s vector environment, layers included, in its actor.
    :param policy: an SB3 model or policy, or a function. Each actor gets a copy, and explores as a model does.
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
        placement_timeout: float | None = None,
    ) -> None:
        model = policy
        if isinstance(model, BaseAlgorithm):
            policy, vec_normalize = model.policy, vec_normalize or model.get_vec_normalize_env()
        super().__init__(
            venv_fn, n_collectors, fragment_length, max_staleness, timeout=timeout, max_restarts=max_restarts,
            address=address, num_cpus=num_cpus, num_gpus=num_gpus, resources=resources,
            placement_timeout=placement_timeout,
        )  # fmt: skip
        try:
            self._begin(Plan(policy, seed, fragment_length, deterministic), model, vec_normalize)
        except BaseException:
            self._finalizer()
            raise


class LearnersCollectors(Collectors):
    """Those of a distributed algorithm, which learns its spaces from them before it has a policy."""

    begun = False
    layouts = Collectors._layouts  # noqa: SLF001

    def feed(self, model: BaseAlgorithm, plan: Plan) -> None:
        """Start collecting for `model`, or publish its weights."""
        if self.begun:
            self.load_weights(model.policy.state_dict())
        else:
            self.begun, self.fragment_length = True, plan.fragment_length
            self._begin(plan, model, model.get_vec_normalize_env())
