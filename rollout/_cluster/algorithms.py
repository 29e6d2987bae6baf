"""SB3's algorithms, fed by collectors on a Ray cluster. Their updates stay SB3's."""

from collections.abc import Callable, Generator, Mapping
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector.utils import create_empty_array
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.vec_env import VecEnv, VecTransposeImage

from vecenv._algorithms.classes import PPO, SAC
from vecenv._algorithms.collection.rollout_loop import PassingStopIteration, Step, collect
from vecenv._data.batches import concatenate, map_arrays, stack, take
from vecenv._data.types import Observations, StepBatch
from vecenv._engine.restarts import seed_for_life
from vecenv.rollout._arrivals import ArrivalsMixin, Transition, refuse_evaluation_on
from vecenv.rollout._cluster.actor import Layout, Plan
from vecenv.rollout._cluster.collector import LearnersCollectors
from vecenv.rollout._fragment import Fragment
from vecenv.rollout._slots import SlotsMixin, SlotSource, store
from vecenv.serialize._checkpoint.layers import Named, StandIn, wrap
from vecenv.serialize._checkpoint.spaces import SpacesOnly

_Self = TypeVar("_Self", bound="_Distributed")


class _RemoteEnvs(SpacesOnly):
    """Stands for the collectors' environments, beneath the learner's copies of their layers."""

    def __init__(self, layout: Layout, collectors: LearnersCollectors) -> None:
        n_envs = layout.n_envs * len(collectors.restart_counts)
        super().__init__(layout.pipeline.observation_space, layout.pipeline.action_space, n_envs)
        self._description, self._collectors = layout.description, collectors
        self.restart_counts = collectors.restart_counts

    def reset(self) -> Observations:  # type: ignore[override]
        return create_empty_array(self.observation_space, self.num_envs)

    def close(self) -> None:
        self._collectors.close()

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise RuntimeError("These environments are in the collectors. For one here, use make_eval_env(model).")

    step_async = step_wait = set_attr = env_method = _refuse


def _mirror(collectors: LearnersCollectors) -> VecEnv:
    first, *others = collectors.layouts()
    pipeline = first.pipeline
    facts = [
        (each.n_envs, each.pipeline.observation_space, each.pipeline.action_space, str(each.pipeline))
        for each in (first, *others)
    ]
    for index, each in enumerate(facts):
        if each != facts[0]:
            raise ValueError(
                f"venv_fn must give every collector alike environments: 0 has {facts[0]}, {index} has {each}."
            )
    if len(pipeline.normalizers) > 1:
        raise ValueError("The statistics of only one VecNormalize can be merged, and venv_fn has several. Use one.")
    venv: VecEnv = _RemoteEnvs(first, collectors)
    for transform in pipeline.transforms:
        own = isinstance(transform, Named) and transform.name != VecTransposeImage.__name__
        venv = StandIn(venv, transform) if own else wrap(venv, [transform])
    return venv


class _Distributed(BaseAlgorithm):
    """What the on-policy and the off-policy mixin share."""

    def __init__(
        self,
        policy: str | type[BasePolicy],
        venv_fn: Callable[[int], VecEnv],
        *,
        n_collectors: int,
        max_staleness: int | None = 1,
        collector_kwargs: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self.n_collectors, self.max_staleness = n_collectors, max_staleness
        self._collectors = LearnersCollectors(venv_fn, n_collectors, None, max_staleness, **(collector_kwargs or {}))
        try:
            super().__init__(policy, _mirror(self._collectors), **kwargs)
            self._check_buffer()  # type: ignore[attr-defined]
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """End the collectors. The model can still be saved and played."""
        self._collectors.close()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @classmethod
    def load(cls, *args: object, **kwargs: object) -> NoReturn:
        """Refuse, since an archive does not hold `venv_fn`."""
        raise TypeError(
            f"{cls.__name__} cannot be loaded. Play or train on one machine with the stock class or load_model. On a "
            "cluster, use resumable_learn, or build the model again and call set_parameters()."
        )

    def _setup_learn(self, total_timesteps: int, callback: MaybeCallback = None, *args: Any, **kwargs: Any) -> Any:
        refuse_evaluation_on(self.env, callback)
        normalizer = self._vec_normalize_env
        if not (normalizer and normalizer.training):
            return super()._setup_learn(total_timesteps, callback, *args, **kwargs)
        normalizer.training = False  # SB3 resets the environment, whose observations here are only zeros
        try:
            return super()._setup_learn(total_timesteps, callback, *args, **kwargs)
        finally:
            normalizer.training = True

    def _fragments(self, length: int, n_steps: int, with_raw: bool) -> list[Fragment]:
        """Publish the weights, and return fragments that hold `n_steps`. The collectors go on meanwhile."""
        seed = seed_for_life(self.seed, self.num_timesteps, 0)  # a resumed run gets new episodes
        self._collectors.feed(self, Plan(self.policy, seed, length, with_infos=True, with_raw=with_raw))
        fragments = list(self._collectors.collect(n_steps))
        self.logger.record("collectors/restarts", sum(self._collectors.restart_counts))
        self.logger.record("collectors/dropped_stale", self._collectors.summary.dropped_stale)
        return fragments

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_collectors"]


def _following(fragment: Fragment) -> Observations:
    """What the environment returned after each step."""
    return concatenate([take(fragment.observations, slice(1, None)), stack([fragment.next_observation])])


class _FromFragments(SlotSource):
    """Each column of the buffer is one fragment."""

    model: "DistributedOnPolicyMixin"

    def steps(self) -> Generator[Step, None, None]:
        with PassingStopIteration():
            fragments = self.model._fragments(self.n_steps, self.n_steps * self.env.num_envs, with_raw=False)  # noqa: SLF001
            for column, fragment in enumerate(fragments):
                self._store(column, fragment)
            following = map_arrays(lambda *parts: np.stack(parts, 1), *map(_following, fragments))
            rewards, dones = (np.stack([getattr(each, name) for each in fragments], 1) for name in ("rewards", "dones"))
            self.observations, self.starts = take(following, -1), dones[-1]
            env_ids, columns = np.array([fragment.env_id for fragment in fragments]), np.arange(self.env.num_envs)
            for number, infos in enumerate(zip(*(fragment.metadata["infos"] for fragment in fragments))):
                step = StepBatch(take(following, number), rewards[number], dones[number], list(infos))
                yield from self.show((number, columns), env_ids, step)

    def _store(self, column: int, fragment: Fragment) -> None:
        """Values and log-probabilities are the latest policy's, so that PPO clips around that one.

        Weighting the advantages by the ratio of the two policies, as theory suggests, measured worse on CartPole.
        """
        model, buffer, slots = self.model, self.buffer, (slice(None), column)
        store(buffer.observations, slots, fragment.observations)
        store(buffer.actions, slots, fragment.actions)
        buffer.episode_starts[slots] = fragment.episode_starts
        actions = torch.as_tensor(buffer.actions[slots], device=model.device)
        actions = actions.long().flatten() if isinstance(model.action_space, spaces.Discrete) else actions.float()
        with torch.no_grad():
            scores = model.policy.evaluate_actions(model.policy.obs_to_tensor(fragment.observations)[0], actions)
        buffer.values[slots], buffer.log_probs[slots] = (score.cpu().numpy().reshape(-1) for score in scores[:2])


class DistributedOnPolicyMixin(_Distributed, SlotsMixin):
    """Put it first: `class DistributedA2C(DistributedOnPolicyMixin, A2C)`. Needs the extra `ray`.

    A rollout is `n_steps` steps of as many environments as all the collectors have. The next one is collected during
    the update, with the weights from before it.

    :param venv_fn: builds collector `i`'s vector environment, layers included. It is never called in this process.
    :param n_collectors: how many Ray actors collect. They run until `close()`, or the end of a `with` block.
    :param max_staleness: steps that were collected more than this many updates ago are dropped.
    :param collector_kwargs: `address`, `num_cpus`, `timeout` and the like, as for `DistributedCollector`.
    :param kwargs: the algorithm's own arguments.
    """

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: RolloutBuffer, n_rollout_steps: int
    ) -> bool:
        """Fill `rollout_buffer` with fragments, one in each column. Return False if a callback stopped training."""
        return collect(_FromFragments(self, env, callback, rollout_buffer, n_rollout_steps))


class DistributedOffPolicyMixin(_Distributed, ArrivalsMixin):
    """Put it first: `class DistributedDQN(DistributedOffPolicyMixin, DQN)`. Needs the extra `ray`.

    `train_freq` and `gradient_steps` count as they would with all the collectors' environments on one machine. Each
    collector runs at most one fragment ahead of the learner.

    :param fragment_length: the steps of each environment that a collector takes with one version of the weights.
    :param max_staleness: steps that were collected more than this many versions ago are dropped. The default keeps all.

    The other arguments are those of `DistributedOnPolicyMixin`.
    """

    def __init__(
        self,
        policy: str | type[BasePolicy],
        venv_fn: Callable[[int], VecEnv],
        *,
        n_collectors: int,
        fragment_length: int = 16,
        max_staleness: int | None = None,
        collector_kwargs: Mapping[str, Any] | None = None,
        **kwargs: object,
    ) -> None:
        if fragment_length < 1:
            raise ValueError(f"fragment_length must be at least 1, not {fragment_length}.")
        self.fragment_length = fragment_length
        super().__init__(
            policy,
            venv_fn,
            n_collectors=n_collectors,
            max_staleness=max_staleness,
            collector_kwargs=collector_kwargs,
            **kwargs,
        )

    def _fill(self, n_steps: int, learning_starts: int) -> None:
        if len(self._arrived) < n_steps:
            fragments = self._fragments(self.fragment_length, self.fragment_length * n_steps, with_raw=True)
            for steps in zip(*map(self._transitions, fragments)):
                self._arrived += steps

    def _transitions(self, fragment: Fragment) -> list[Transition]:
        actions, following, extras = fragment.actions, _following(fragment), fragment.metadata
        stored = self.policy.scale_action(actions) if isinstance(self.action_space, spaces.Box) else actions
        return [
            Transition(
                fragment.env_id, take(fragment.observations, t), actions[t], stored[t], take(following, t), *rest
            )
            for t, rest in enumerate(zip(fragment.rewards, fragment.dones, extras["infos"], extras["raw"]))
        ]


class DistributedPPO(DistributedOnPolicyMixin, PPO):
    """SB3's PPO on a Ray cluster: `DistributedPPO("MlpPolicy", venv_fn, n_collectors=8).learn(n)`."""


class DistributedSAC(DistributedOffPolicyMixin, SAC):
    """SB3's SAC on a Ray cluster: `DistributedSAC("MlpPolicy", venv_fn, n_collectors=8).learn(n)`."""
