"""How an algorithm explores, for a collector that runs its policy without it."""

import copy
import dataclasses
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.noise import ActionNoise, VectorizedActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit


@dataclasses.dataclass
class Exploration:
    """What a model would add to its policy's actions at this moment."""

    #: The chance of a random action: 1 before `learning_starts`, and DQN's epsilon after that.
    epsilon: float = 0.0
    action_noise: ActionNoise | None = None
    #: Steps of each environment between two draws of gSDE's noise. 0 draws only with new weights.
    sde_steps: int = 0

    @classmethod
    def of(cls, model: Any, steps_collected: int) -> "Exploration":
        """Read it off `model`, which may also be a bare policy or a function, and then adds nothing."""
        if not isinstance(model, BaseAlgorithm):
            return cls()
        sde_steps = max(model.sde_sample_freq, 0) if model.use_sde else 0
        if not isinstance(model, OffPolicyAlgorithm):
            return cls(sde_steps=sde_steps)
        rollout = model.train_freq
        if model.use_sde and isinstance(rollout, TrainFreq) and rollout.unit is TrainFrequencyUnit.STEP:
            sde_steps = min(sde_steps or rollout.frequency, rollout.frequency)  # SB3 also draws for each rollout
        warming_up = max(model.num_timesteps, steps_collected) < model.learning_starts
        random = warming_up and not (model.use_sde and model.use_sde_at_warmup)
        noise = model.action_noise
        noise = noise.base_noise if isinstance(noise, VectorizedActionNoise) else noise
        return cls(1.0 if random else getattr(model, "exploration_rate", 0.0), noise, sde_steps)


class Explorer:
    """Applies an `Exploration`. Each environment has a noise process of its own."""

    def __init__(self, action_space: spaces.Space) -> None:
        self._space = copy.deepcopy(action_space)
        self._seeded = False
        self._noises: dict[int, ActionNoise] = {}

    def end_episode(self, env_id: int) -> None:
        """The next episode takes a new copy of the noise, so it also follows a change of the model's."""
        self._noises.pop(env_id, None)

    def apply(self, exploration: Exploration, actions: np.ndarray, env_ids: np.ndarray) -> np.ndarray:
        space = self._space
        if exploration.epsilon:
            if not self._seeded:
                self._seeded = True
                space.seed(int(np.random.randint(2**31)))
            actions = actions.copy()
            for row in np.flatnonzero(np.random.random(len(actions)) < exploration.epsilon):
                actions[row] = space.sample()
        if exploration.action_noise is None or not isinstance(space, spaces.Box):
            return actions
        for env_id in set(env_ids.tolist()) - self._noises.keys():
            self._noises[env_id] = copy.deepcopy(exploration.action_noise)
            self._noises[env_id].reset()
        # The noise is in the units of actions that are scaled to [-1, 1].
        noise = np.array([self._noises[env_id]() for env_id in env_ids.tolist()])
        return (actions + noise * (space.high - space.low) / 2).clip(space.low, space.high).astype(actions.dtype)
