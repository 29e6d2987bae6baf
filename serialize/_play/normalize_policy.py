"""A policy that takes the bare environment's observations."""

import itertools
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.utils import is_vectorized_observation

from vecenv import _stock as sb3
from vecenv._algorithms.lean.gate import Gate
from vecenv._algorithms.lean.policy import RecurrentState
from vecenv._backends.chain import is_layer
from vecenv._data.batches import map_arrays
from vecenv._data.nested import assemble, leaves, part_at
from vecenv._data.types import Observations, PathLike
from vecenv._lazy import maskable_policy_class
from vecenv.serialize._checkpoint.agent import Agent
from vecenv.serialize._checkpoint.layers import IgnoredLayer, transform_of
from vecenv.serialize._checkpoint.models import policy_from
from vecenv.serialize._checkpoint.pipeline import training_chain
from vecenv.serialize._checkpoint.spaces import shape_of
from vecenv.serialize._play import heads
from vecenv.serialize._play.pipeline import stand_in
from vecenv.serialize._play.reading import Statistics, read_agent
from vecenv.wrappers._transforms import one_of
from vecenv.wrappers._transforms.base import State, Transform, initial_states
from vecenv.wrappers._transforms.flatten import Flatten
from vecenv.wrappers._transforms.normalize import Normalize

_USAGE = "Call: action, state = policy.predict(observation, state, episode_start)."


class NormalizePolicy:
    """Applies the layers used in training, and then `policy`. It never updates statistics.

    :param policy: any SB3 model or policy.
    :param vec_normalize: the `VecNormalize`, or the outermost layer. All the layers beneath it are
        applied too, as are those around it in the model's own environment.
    :param ignore_layers: your layers that only serve training.
    """

    _SAVED_AS: ClassVar[dict[str, str | None]] = dict.fromkeys(["_lean"])

    def __init__(
        self, policy: Any, vec_normalize: sb3.VecEnv | None = None, *, ignore_layers: Sequence[IgnoredLayer] = ()
    ) -> None:
        members = training_chain(policy, vec_normalize)
        self.policy = policy
        #: The spaces of the bare environment.
        self.observation_space: spaces.Space = members[0].observation_space
        self.action_space: spaces.Space = getattr(policy, "action_space", members[-1].action_space)
        self._transforms: list[Transform] = []
        for layer in filter(is_layer, members):
            transform = Normalize.of(layer) or transform_of(layer, ignore_layers)
            if not transform.replayable:
                raise ValueError(
                    f"{transform} may change observations or actions, and cannot be replayed. Use the policy itself, "
                    f"on an environment that has all the layers, or pass ignore_layers=[{str(transform)!r}]."
                )
            if transform.affects_policy or isinstance(transform, Normalize):
                self._transforms.append(transform)
        self._policys_actions = self.action_space
        self._flat_actions = [each.actions for each in self._transforms[::-1] if isinstance(each, Flatten)]
        self.action_space = self._flat_actions[-1].source if self._flat_actions else self.action_space
        #: With no rows: they only give the shapes.
        self._blanks = initial_states(self._transforms, self.observation_space, 0)
        self._exploration_rate = 0.0
        self._needs_masks = isinstance(self._network, maskable_policy_class())
        self._has_critic_state = getattr(self._network, "lstm_critic", None) is not None
        self._lean = Gate()

    @classmethod
    def load(
        cls,
        path: PathLike,
        *,
        device: str = "cpu",
        statistics: Statistics = None,
        custom_objects: dict[str, Any] | None = None,
        ignore_layers: Sequence[IgnoredLayer] = (),
        trust_code: bool = False,
    ) -> "NormalizePolicy":
        """Load a checkpoint, or any other known layout. The arguments are those of `load_policy`."""
        return policy_of(
            read_agent(path, None, statistics, False, custom_objects, ignore_layers, trust_code), None, device
        )

    @property
    def vec_normalize(self) -> sb3.VecNormalize | None:
        """The normalizer whose statistics are applied, if there is one."""
        return next((each.layer for each in self._transforms if isinstance(each, Normalize)), None)

    def predict(
        self,
        observation: Observations,
        state: RecurrentState = None,
        episode_start: object = None,
        deterministic: bool = False,
        **kwargs: object,
    ) -> tuple[np.ndarray, RecurrentState]:
        """Return the action for one observation or a batch, and the state to pass to the next call.

        :param state: frame histories, and then any recurrent state, each with the environments on axis 1.
        :param episode_start: for each row, whether it is the first of its episode. A stacking policy needs it.
        :param kwargs: for the policy, such as `action_masks`.
        :raises ValueError: if the observation has another shape, or a stacking policy lacks what it needs.
        """
        self._check_masks(kwargs)
        earlier = state
        observation, batched, histories, state, episode_start = self._through_layers(observation, state, episode_start)
        critic = None
        if self._has_critic_state:
            critic = heads.next_critic_state(
                self._network, observation, state, getattr(earlier, "critic", None), episode_start
            )
        predict = self._lean.predictor(self.policy.predict, deterministic)
        actions, state = predict(observation, state, episode_start, deterministic, **kwargs)
        if not deterministic and self._exploration_rate and np.random.rand() < self._exploration_rate:
            # DQN explores in the algorithm, which a loaded policy no longer has around it.
            actions = np.reshape([self._policys_actions.sample() for _ in range(actions.size)], actions.shape)
        for flat in self._flat_actions:
            actions = flat.for_envs(actions)
        if not batched:
            actions = actions[0] if actions.dtype.hasobject else actions[0, ...]
        whole = (*itertools.chain(*histories), *(state or ()))
        return actions, heads.StateWithCritic.of(whole, critic) if critic else whole or None

    def get_distribution(
        self, observation: Observations, state: RecurrentState = None, episode_start: object = None, **kwargs: object
    ) -> Distribution:
        """Return SB3's distribution of the actions, as a batch. The arguments are those of `predict`.

        Only `predict` moves the state on, so give both calls the same one. Under `VecFlattenSpaces` the actions are
        the flat ones.

        :raises TypeError: if the policy has none, as that of DQN or TD3.
        """
        self._check_masks(kwargs)
        observation, _, _, state, episode_start = self._through_layers(observation, state, episode_start)
        return heads.distribution(self._network, observation, state, episode_start, **kwargs)

    def predict_values(
        self, observation: Observations, state: RecurrentState = None, episode_start: object = None
    ) -> torch.Tensor:
        """Return a row for each observation: its value or, for DQN, its Q-values. The arguments are those of `predict`.

        Under `VecNormalize`, values are on the scale of the normalized rewards.

        :raises TypeError: if the policy has none, as that of SAC, whose critics need an action.
        """
        critic = getattr(state, "critic", None)
        observation, _, _, state, episode_start = self._through_layers(observation, state, episode_start)
        return heads.values(self._network, observation, state, critic, episode_start)

    @property
    def _network(self) -> Any:
        return getattr(self.policy, "policy", self.policy)

    def _check_masks(self, kwargs: dict[str, Any]) -> None:
        if self._needs_masks and "action_masks" not in kwargs:
            raise ValueError(
                "This policy is maskable, and would play forbidden actions. Pass action_masks=, as evaluate_policy "
                "from sb3_contrib.common.maskable.evaluation does. If the environment has none, pass action_masks=None."
            )

    def _through_layers(
        self, observation: Observations, state: RecurrentState, episode_start: Any
    ) -> tuple[Observations, bool, list[State], RecurrentState, np.ndarray | None]:
        """Return the input, whether that was a batch, the layers' next state, the policy's own, and the starts."""
        batched = True
        histories: list[State] = []
        if episode_start is not None:
            episode_start = np.asarray(episode_start, np.bool_).reshape(-1)
        if self._transforms:
            observation, batched = self._as_batch(observation)
            histories, starts = self._blanks, []
            if any(histories):
                histories, state = self._split_state(observation, state, episode_start)
                starts = episode_start.nonzero()[0].tolist()
            for transform, history in zip(self._transforms, histories):
                observation = transform.step(observation, history, starts, {})
        return observation, batched, histories, state, episode_start

    def __enter__(self) -> "NormalizePolicy":
        return self

    def __exit__(self, *_: object) -> None:
        """There is nothing to release, and a `venv` given to `load_policy` stays open."""

    def _as_batch(self, observation: Observations) -> tuple[Observations, bool]:
        """Cast as the backend does in training, and add the batch axis if it is missing."""
        space = self.observation_space
        is_pair = isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], dict)
        is_pair = is_pair and not isinstance(space, spaces.OneOf)
        if is_pair and not (isinstance(space, spaces.Tuple) and len(space) == 2 and isinstance(space[1], spaces.Dict)):
            raise ValueError("predict() was given the (observation, info) pair of reset(). Pass the observation alone.")
        if type(observation) is np.ndarray and type(space) is spaces.Box and observation.shape == space.shape:
            return np.asarray(observation, space.dtype)[None], False
        try:
            if any(isinstance(each, Flatten) for each in self._transforms):
                return _nested_batch(observation, space)
            if isinstance(space, spaces.Dict):
                arrays: Observations = {
                    key: np.asarray(observation[key], part.dtype) for key, part in space.spaces.items()
                }
            else:
                arrays = np.asarray(observation, space.dtype)
            batched = is_vectorized_observation(arrays, space)
        except (ValueError, LookupError, TypeError) as error:
            raise ValueError(
                f"predict() takes the bare environment's observations, of shape {shape_of(space)} or a batch of those, "
                f"but got {map_arrays(np.shape, observation)}. If your environment already has some of the layers, "
                "pass it to load_policy as venv."
            ) from error
        return arrays if batched else map_arrays(lambda array: array[None], arrays), batched

    def _split_state(
        self, batch: Observations, state: RecurrentState, episode_start: np.ndarray | None
    ) -> tuple[list[State], RecurrentState]:
        """Return copies of the layers' part of `state`, and the policy's own part."""
        n_rows = len(batch if isinstance(batch, list) else part_at(batch, next(iter(leaves(self.observation_space)))))
        if episode_start is None or len(episode_start) != n_rows:
            raise ValueError(
                f"This policy stacks frames, so it needs episode_start: for each of the {n_rows} observations, "
                f"whether it is the first of its episode. {_USAGE}"
            )
        shapes = [(len(blank), n_rows, *blank.shape[2:]) for blanks in self._blanks for blank in blanks]
        if state is None:
            if not episode_start.all():
                raise ValueError(
                    f"This policy stacks frames, so in mid-episode it needs the state it last returned. {_USAGE}"
                )
            state = tuple(map(np.zeros, shapes))
        if [np.shape(part) for part in state[: len(shapes)]] != shapes:
            raise ValueError(f"state is not what this policy returned for {n_rows} environments. {_USAGE}")
        parts = iter(state)
        histories = [[np.array(next(parts), blank.dtype) for blank in blanks] for blanks in self._blanks]
        return histories, tuple(parts) or None


def _nested_batch(observation: Observations, space: spaces.Space) -> tuple[Observations, bool]:
    if one_of.occurs_in(space):
        is_batch = one_of.is_batch(space, observation)
        return one_of.rows_of(observation) if is_batch else [observation], is_batch
    parts, batched = {}, set()
    for path, leaf in leaves(space).items():
        part = np.asarray(part_at(observation, path), leaf.dtype)
        if leaf.shape not in (part.shape, part.shape[1:]):
            raise ValueError(path)
        batched.add(part.shape != leaf.shape)
        parts[path] = part.reshape(-1, *leaf.shape)
    [is_batch] = batched
    return assemble(space, parts), is_batch


def policy_of(agent: Agent, venv: sb3.VecEnv | None, device: str) -> NormalizePolicy:
    """Build a saved agent's policy, with the layers that `venv` lacks."""
    agent.fit_to(venv)
    layers = stand_in(agent.pipeline, venv)
    policy = NormalizePolicy(policy_from(agent.archive, device), layers)
    policy._exploration_rate = agent.archive.data.get("exploration_rate", 0.0)  # noqa: SLF001
    if venv is not None and policy._needs_masks:  # noqa: SLF001
        policy._needs_masks = venv.has_attr("action_masks")  # noqa: SLF001
    if policy.vec_normalize:
        policy.vec_normalize.training = False
    return policy
