"""The algorithms of SB3 and sb3-contrib, one row each. The public classes, `install` and the loaders all read it."""

import importlib
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from stable_baselines3.common.base_class import BaseAlgorithm


class Algorithm(NamedTuple):
    name: str
    #: The module that defines the library's class.
    module: str
    #: The module in `fused/losses/` whose class of the same name has its loss. Importing it compiles what that needs.
    loss: str | None = None
    #: Whether vecenv has a faster class of it at all, and whether the lean path has networks for its update.
    is_faster: bool = True
    lean_update: bool = True
    #: Whether its rollouts ask the environments for action masks, or carry a state from step to step.
    masked: bool = False
    recurrent: bool = False

    @property
    def library(self) -> str:
        return self.module.partition(".")[0]

    @property
    def public_module(self) -> str:
        """The module from which users import vecenv's class."""
        return "vecenv" if self.library == "stable_baselines3" else "vecenv.contrib"

    def stock_class(self) -> "type[BaseAlgorithm]":
        return vars(importlib.import_module(self.module))[self.name]


_ROWS = (
    Algorithm("A2C", "stable_baselines3.a2c.a2c", "a2c"),
    Algorithm("PPO", "stable_baselines3.ppo.ppo", "ppo"),
    Algorithm("DQN", "stable_baselines3.dqn.dqn", "dqn"),
    Algorithm("SAC", "stable_baselines3.sac.sac", "sac"),
    Algorithm("TD3", "stable_baselines3.td3.td3", "td3"),
    Algorithm("DDPG", "stable_baselines3.ddpg.ddpg"),  # it has the loss of TD3, its base
    Algorithm("MaskablePPO", "sb3_contrib.ppo_mask.ppo_mask", "maskable_ppo", masked=True),
    Algorithm(
        "RecurrentPPO", "sb3_contrib.ppo_recurrent.ppo_recurrent", "recurrent_ppo", lean_update=False, recurrent=True
    ),
    Algorithm("QRDQN", "sb3_contrib.qrdqn.qrdqn", "qrdqn", lean_update=False),
    Algorithm("TQC", "sb3_contrib.tqc.tqc", "tqc", lean_update=False),
    Algorithm("TRPO", "sb3_contrib.trpo.trpo"),
    Algorithm("ARS", "sb3_contrib.ars.ars", is_faster=False),
    Algorithm("CrossQ", "sb3_contrib.crossq.crossq", is_faster=False),
)
ALGORITHMS = {row.name: row for row in _ROWS}


def rows_of(kind: type) -> list[Algorithm]:
    """The rows of the algorithms that `kind` is or extends, the nearest first."""
    named = ((base, ALGORITHMS.get(base.__name__)) for base in kind.__mro__)
    return [row for base, row in named if row and row.module == base.__module__]


def row_with_loss(kind: type) -> Algorithm | None:
    """The row of the algorithm whose `train()` the fast paths know, if `kind` is or extends one."""
    return next((row for row in rows_of(kind) if row.loss), None)
