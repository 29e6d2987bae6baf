"""What all lean policies share: `predict`, from NumPy observations to NumPy actions."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from torch import Tensor

from vecenv._types import Observations
from vecenv.serialize._lean.networks import Compiler, TensorObs
from vecenv.serialize._lean.stock import NotStock, check_module
from vecenv.serialize._lean.threads import SmallInference, suits_one_thread

RecurrentState = tuple[np.ndarray, ...] | None
_METHODS = ("predict", "_predict", "obs_to_tensor", "extract_features", "set_training_mode", "parameters")


class LeanPolicy(ABC):
    """Stands in for one of SB3's policies, and shares its parameters.

    :param base: the library's class that `policy` must not differ from.
    :raises NotStock: if it does differ.
    """

    #: The methods whose work is done here, besides those that every policy has.
    replaced: ClassVar[tuple[str, ...]] = ()
    set_training_mode: Callable[[bool], None]

    def __init__(self, policy: BasePolicy, base: type[BasePolicy]) -> None:
        check_module(policy, base, (*_METHODS, *self.replaced))
        for parameter in policy.parameters():
            if not parameter.is_cpu or parameter.dtype != torch.float32:
                raise NotStock(f"lean code is untried with {parameter.dtype} on {parameter.device.type}")
        self.policy: Any = policy
        self.compiler = Compiler()
        self._small: dict[tuple[int, int], bool] = {}
        self._first = next(policy.parameters())
        space = policy.observation_space
        # Anything else may need a transpose, or a look at its dtype: that is left to `obs_to_tensor`.
        self._shape = space.shape if isinstance(space, spaces.Box) and len(space.shape) != 3 else None

    def is_current(self) -> bool:
        """False after a change that no `Watch` sees, such as `policy.to(...)`."""
        return self._first.is_cpu and self._first.dtype is torch.float32

    def is_small(self, n_rows: int) -> bool:
        """Whether a batch of that size is best computed on one thread, and has the same bits there."""
        key = n_rows, torch.get_num_threads()
        if key not in self._small:
            weights = self.compiler.weights
            self._small[key] = weights is not None and suits_one_thread(n_rows, weights)
        return self._small[key]

    def inferring(self, n_rows: int) -> AbstractContextManager[None]:
        """Return the context in which to compute a batch of that size. It records no gradients."""
        return SmallInference(n_rows) if self.is_small(n_rows) else torch.no_grad()

    @abstractmethod
    def actions(self, observations: TensorObs, deterministic: bool, **kwargs: Any) -> Tensor:
        """Return what the policy's `_predict` does."""

    def predict(
        self,
        observation: Observations,
        state: RecurrentState = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        **kwargs: Any,
    ) -> tuple[np.ndarray, RecurrentState]:
        """Return what the policy's `predict` does."""
        policy, shape = self.policy, self._shape
        if isinstance(observation, tuple):  # SB3 explains what is wrong with that
            return type(policy).predict(policy, observation, state, episode_start, deterministic, **kwargs)
        self.set_training_mode(False)
        if type(observation) is np.ndarray and shape in (observation.shape, observation.shape[1:]):
            batched = observation.shape != shape
            inputs = torch.from_numpy(np.array(observation if batched else observation[None]))
        else:
            inputs, batched = policy.obs_to_tensor(observation)
        with self.inferring(len(next(iter(inputs.values())) if isinstance(inputs, dict) else inputs)):
            actions = self.actions(inputs, deterministic, **kwargs).numpy()
        actions = env_actions(policy, actions.reshape(-1, *policy.action_space.shape))
        return actions if batched else actions[0, ...], state


def env_actions(policy: BasePolicy, actions: np.ndarray) -> np.ndarray:
    """Return a batch of the policy's actions as environments take them: unsquashed, or clipped to their bounds."""
    space = policy.action_space
    if not isinstance(space, spaces.Box):
        return actions
    return policy.unscale_action(actions) if policy.squash_output else actions.clip(space.low, space.high)
