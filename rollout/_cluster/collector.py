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
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from vecenv._engine.caller_state import CallerState
from vecenv._engine.failures import Failure
from vecenv._engine.ray.session import RaySession
from vecenv._errors import WorkerDiedError, WorkerTimeoutError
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
        self._state, self._venv_fn = CallerState([]), cloudpickle.dumps(venv_fn)
        self._streaks = [0] * n_collectors
        self._blocks, self._next_block = [0] * n_collectors, itertools.count()
        self._pending: dict[Any, tuple[int, float]] = {}  # each request's collector, and its deadline
        self._unplaced: set[int] = set()  # the collectors whose request is only a ping
        self._session = session = RaySession(address, num_cpus, num_gpus, resources, placement_timeout)
        self._finalizer = weakref.finalize(self, session.close)
        try:
            session.check_room(n_collectors)
            self._actors = [self._launch(index) for index in range(n_collectors)]
            pings = [actor.ping.remote() for actor in self._actors]
            if late := session.ray.wait(pings, num_returns=n_collectors, timeout=session.placement_seconds)[1]:
                raise WorkerDiedError(f"Collector {pings.index(late[0])} {''.join(session.describe_unplaced())}.")
        except BaseException:
            self._finalizer()
            raise

    def _layouts(self) -> list[Layout]:
        """Have each collector build its environments, and describe them."""
        ray, layouts = self._session.ray, []
        for index, request in enumerate([actor.layout.remote() for actor in self._actors]):
            try:
                answer = ray.get(
                    request, timeout=None if self._timeout == math.inf else self._timeout + _STARTUP_SECONDS
                )
            except ray.exceptions.GetTimeoutError:
                raise WorkerTimeoutError(f"Collector {index} did not finish venv_fn in time. Raise timeout.") from None
            except ray.exceptions.RayError as error:
                raise WorkerDiedError(f"Collector {index} was lost during venv_fn: {str(error).strip()}") from None
            if isinstance(answer, Failure):
                raise answer.error
            layouts.append(pickle.loads(answer))
        return layouts

    def _begin(self, plan: Plan, model: Any, normalizer: VecNormalize | None) -> None:
        """:param model: says how to explore, each time a collector is asked."""
        self._model, self._normalizer = model, normalizer
        self._plan = self._session.ray.put(pack(plan))
        self._publish(None)
        for index in range(len(self._actors)):
            self._request(index, _STARTUP_SECONDS)

    def load_weights(self, weights: Any, version: int | None = None) -> None:
        """Publish a state dict or a policy, with the merged statistics. Each actor takes them with its next request."""
        self._check_open()
        version = self._next_version(version)
        if isinstance(weights, BaseAlgorithm):
            self._model, weights = weights, weights.policy
        self._publish(weights)
        self.policy_version = version

    def _publish(self, weights: Any) -> None:
        self._update = self._session.ray.put(pack((weights, all_statistics(self._normalizer))))

    def _launch(self, index: int) -> Any:
        self._blocks[index], life = next(self._next_block), self.restart_counts[index]
        return self._session.launch(CollectorActor, self._state, self._venv_fn, index, life, self._has_gpu)

    def _request(self, index: int, extra_seconds: float = 0.0) -> None:
        exploration = Exploration.of(self._model, self.summary.steps)
        request = self._actors[index].gather.remote(self.policy_version, exploration, [self._plan, self._update])
        self._pending[request] = index, time.monotonic() + self._timeout + extra_seconds

    def _next_fragment(self) -> Fragment:
        # An actor is asked again only when its last answer is opened, and that is the back-pressure. Of the answers
        # that are ready, Ray names the one that was asked for first.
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
                    if index in self._unplaced:
                        problem = "".join(self._session.describe_unplaced())
                        self.close()
                        raise WorkerDiedError(f"The replacement of collector {index} {problem}.")
                    del self._pending[request]
                    self._replace(
                        index, WorkerTimeoutError(f"Collector {index} gave no answer within {self._timeout} s.")
                    )
        return self._queue.popleft()

    def _open(self, index: int, answer: Answer | Failure | None) -> None:
        self._request(index, _STARTUP_SECONDS if answer is None else 0.0)
        if answer is None:
            self._unplaced.remove(index)
            return
        if isinstance(answer, Failure):
            raise answer.error
        self._streaks[index] = 0
        for key, statistics in all_statistics(self._normalizer).items():
            if (moments := answer.moments[key]).count:
                statistics.combine(moments)
        self.summary.steps += answer.steps
        self.summary.dropped_abnormal += answer.dropped_abnormal
        add_returns(self.summary, answer.returns)
        for fragment in pickle.loads(answer.fragments):
            fragment.env_id += index * answer.n_envs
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
        self._unplaced.add(index)  # the others go on meanwhile
        self._pending[self._actors[index].ping.remote()] = index, time.monotonic() + self._session.placement_seconds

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

    def feed(self, model: Any, plan: Plan) -> None:
        """Start collecting for `model`, or publish its weights."""
        if self.begun:
            self.load_weights(model.policy.state_dict())
        else:
            self.begun, self.fragment_length = True, plan.fragment_length
            self._begin(plan, model, model.get_vec_normalize_env())
