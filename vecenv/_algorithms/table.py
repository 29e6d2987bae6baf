"""The algorithms that vecenv speeds up: one row for each."""

import importlib
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from vecenv._algorithms.fused.learners.model import FusedModel


class Algorithm(NamedTuple):
    #: The module that defines the stock class, and its name.
    module: str
    name: str
    #: The module in `fused/` whose class of the same name has its loss. Importing it compiles only what that needs.
    loss: str
    #: Whether the default path has lean networks for its update.
    lean_update: bool = True
    #: Whether its rollouts ask the environments for action masks, or carry a state from step to step.
    masked: bool = False
    recurrent: bool = False

    def stock_base(self, kind: type) -> type:
        """The library's own class, among the bases of `kind`."""
        return next(base for base in kind.__mro__ if (base.__module__, base.__name__) == (self.module, self.name))

    def fused_form(self) -> "type[FusedModel]":
        return getattr(importlib.import_module(f"vecenv._algorithms.fused.losses.{self.loss}"), self.name)


ALGORITHMS = (
    Algorithm("stable_baselines3.ppo.ppo", "PPO", "ppo"),
    Algorithm("stable_baselines3.a2c.a2c", "A2C", "a2c"),
    Algorithm("stable_baselines3.dqn.dqn", "DQN", "dqn"),
    Algorithm("stable_baselines3.sac.sac", "SAC", "sac"),
    Algorithm("stable_baselines3.td3.td3", "TD3", "td3"),  # and DDPG, its subclass
    Algorithm("sb3_contrib.ppo_mask.ppo_mask", "MaskablePPO", "maskable_ppo", masked=True),
    Algorithm(
        "sb3_contrib.ppo_recurrent.ppo_recurrent", "RecurrentPPO", "recurrent_ppo", lean_update=False, recurrent=True
    ),
    Algorithm("sb3_contrib.qrdqn.qrdqn", "QRDQN", "qrdqn", lean_update=False),
    Algorithm("sb3_contrib.tqc.tqc", "TQC", "tqc", lean_update=False),
)


def row_of(kind: type) -> Algorithm | None:
    """The row of the algorithm that `kind` is or extends."""
    bases = {(base.__module__, base.__name__) for base in kind.__mro__}
    return next((row for row in ALGORITHMS if (row.module, row.name) in bases), None)
