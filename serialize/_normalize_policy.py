"""A policy that takes the bare environment's observations."""

import os
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common import vec_env as sb3
from stable_baselines3.common.utils import is_vectorized_observation

from vecenv._batches import map_arrays
from vecenv._errors import warn
from vecenv.serialize._lean.cache import LeanCache
from vecenv.serialize._pipeline import record, training_chain
from vecenv.serialize._spaces import shape_of
from vecenv.wrappers._stacking import Stacker
from vecenv.wrappers._vec_frame_stack import stackers_of


class NormalizePolicy:
    """Applies the layers used in training, and then `policy`. It never updates statistics.

    :param policy: any SB3 model or policy.
    :param vec_normalize: the `VecNormalize`, or the outermost layer. All the layers beneath it are
        applied too, as are those around it in the model's own environment.
    """

    def __init__(self, policy: Any, vec_normalize: sb3.VecEnv | None = None) -> None:
        members = training_chain(policy, vec_normalize)
        self.policy = policy
        #: The spaces of the bare environment.
        self.observation_space: spaces.Space = members[0].observation_space
        self.action_space: spaces.Space = getattr(policy, "action_space", members[-1].action_space)
        self._layers: list[Any] = []
        for layer in (member for member in members if isinstance(member, sb3.VecEnvWrapper)):
            described = record(layer)
            if isinstance(layer, sb3.VecNormalize) or described.type not in ("custom", "passive"):
                self._layers.append(layer)
            elif described.type == "custom":
                if self.vec_normalize:
                    raise ValueError(
                        f"{described} lies between VecNormalize and the policy, and cannot be replayed. "
                        "Use the policy itself, on an environment that has all the layers."
                    )
                warn(f"{described} cannot be replayed, so predict() must be given the observations that it returns.")
                self._layers, self.observation_space = [], layer.observation_space
        self._stackers = {layer: stackers_of(layer) for layer in self._layers if isinstance(layer, sb3.VecFrameStack)}
        self._exploration_rate = 0.0
        self._lean = LeanCache()

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, device: str = "cpu") -> "NormalizePolicy":
        """Load a checkpoint, or any other known layout. No environment is needed."""
        from vecenv.serialize._loading import load_policy

        return load_policy("auto", path, device=device)

    @property
    def vec_normalize(self) -> sb3.VecNormalize | None:
        """The normalizer whose statistics are applied, if there is one."""
        return next((layer for layer in self._layers if isinstance(layer, sb3.VecNormalize)), None)

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: Any = None,
        deterministic: bool = False,
        **kwargs: Any,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """Return the action for one observation or a batch, and the state to pass to the next call.

        :param state: frame histories, and then any recurrent state, each with the environments on axis 1.
        :param episode_start: for each row, whether it is the first of its episode. A stacking policy needs it.
        :param kwargs: for the policy, such as `action_masks`.
        """
        batched = True
        histories: list[np.ndarray] = []
        if episode_start is not None:
            episode_start = np.asarray(episode_start, np.bool_).reshape(-1)
        if self._layers:
            observation, batched = self._as_batch(observation)
            earlier = self._histories(observation, state, episode_start)
            state = (tuple(state[len(earlier) :]) or None) if state and earlier else state
            for layer in self._layers:
                if isinstance(layer, sb3.VecNormalize):
                    observation = layer.normalize_obs(observation)
                elif isinstance(layer, sb3.VecFrameStack):
                    stacks = {}
                    for key, stacker in self._stackers[layer].items():
                        history = stacker.push(
                            earlier[len(histories)], observation if key is None else observation[key]
                        )
                        for row in episode_start.nonzero()[0]:
                            stacker.forget(history, row)
                        histories.append(history[None])
                        stacks[key] = stacker.stacked(history)
                    observation = stacks.get(None, stacks)
                elif isinstance(layer, sb3.VecTransposeImage):
                    observation = layer.transpose_observations(observation)
                else:
                    observation = observation[layer.key]
        predict = self._lean.predictor(self.policy.predict, deterministic)
        actions, state = predict(observation, state, episode_start, deterministic, **kwargs)
        if not deterministic and self._exploration_rate and np.random.rand() < self._exploration_rate:
            # DQN explores in the algorithm, which a loaded policy no longer has around it.
            actions = np.reshape([self.action_space.sample() for _ in range(actions.size)], actions.shape)
        return actions if batched else actions[0, ...], (*histories, *(state or ())) or None

    def __enter__(self) -> "NormalizePolicy":
        return self

    def __exit__(self, *_: object) -> None:
        """There is nothing to release, and a `venv` given to `load_policy` stays open."""

    def _all_stackers(self) -> list[Stacker]:
        return [stacker for stackers in self._stackers.values() for stacker in stackers.values()]

    def _as_batch(self, observation: Any) -> tuple[Any, bool]:
        """Cast as the backend does in training, and add the batch axis if it is missing."""
        space = self.observation_space
        if isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], dict):
            raise ValueError("predict() was given the (observation, info) pair of reset(). Pass the observation alone.")
        if type(observation) is np.ndarray and type(space) is spaces.Box and observation.shape == space.shape:
            return np.asarray(observation, space.dtype)[None], False
        try:
            if isinstance(space, spaces.Dict):
                arrays: Any = {key: np.asarray(observation[key], part.dtype) for key, part in space.spaces.items()}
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

    def _histories(self, batch: Any, state: Any, episode_start: Any) -> list[np.ndarray]:
        stackers = self._all_stackers()
        if not stackers:
            return []
        n_rows = len(next(iter(batch.values())) if isinstance(batch, dict) else batch)
        usage = "Call: action, state = policy.predict(observation, state, episode_start)."
        if episode_start is None or len(episode_start) != n_rows:
            raise ValueError(
                f"This policy stacks frames, so it needs episode_start: for each of the {n_rows} observations, "
                f"whether it is the first of its episode. {usage}"
            )
        if state is None:
            if not episode_start.all():
                raise ValueError(
                    f"This policy stacks frames, so in mid-episode it needs the state it last returned. {usage}"
                )
            return [stacker.blank(n_rows) for stacker in stackers]
        if [np.shape(part) for part in state[: len(stackers)]] != [(1, n_rows, *s.history_shape) for s in stackers]:
            raise ValueError(f"state is not what this policy returned for {n_rows} environments. {usage}")
        return [np.asarray(part[0], stacker.dtype) for part, stacker in zip(state, stackers)]
