"""vecenv's class for each row of the table: a mixin before the library's class. Each is built when it is asked for."""

from functools import cache
from typing import TYPE_CHECKING

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from vecenv._algorithms.base import LeanAlgorithm
from vecenv._algorithms.methods import put_fast_methods
from vecenv._algorithms.off_policy import LeanOffPolicy
from vecenv._algorithms.on_policy import LeanOnPolicyMixin
from vecenv._algorithms.table import ALGORITHMS, rows_of

if TYPE_CHECKING:  # for editors and the API reference, which run no code
    import stable_baselines3 as sb3

    class A2C(LeanOnPolicyMixin, sb3.A2C):
        """SB3's A2C, with its arguments and its results bit for bit, in less time. It also takes `fused`."""

    class PPO(LeanOnPolicyMixin, sb3.PPO):
        """SB3's PPO, with its arguments and its results bit for bit, in less time. It also takes `fused`."""

    class DQN(LeanOffPolicy, sb3.DQN):
        """SB3's DQN, with its arguments and its results bit for bit, in less time. It also takes `fused`."""

    class SAC(LeanOffPolicy, sb3.SAC):
        """SB3's SAC, with its arguments and its results bit for bit, in less time. It also takes `fused`."""

    class TD3(LeanOffPolicy, sb3.TD3):
        """SB3's TD3, with its arguments and its results bit for bit, in less time. It also takes `fused`."""

    class DDPG(LeanOffPolicy, sb3.DDPG):
        """SB3's DDPG, with its arguments and its results bit for bit, in less time. It also takes `fused`."""


def mixin_for(stock: type[BaseAlgorithm]) -> type[LeanAlgorithm]:
    return LeanOnPolicyMixin if issubclass(stock, OnPolicyAlgorithm) else LeanOffPolicy


@cache
def public_class(name: str) -> type[BaseAlgorithm]:
    """The library's own class, for an algorithm that has no faster one."""
    row = ALGORITHMS[name]
    if not row.is_faster:
        return row.stock_class()
    stock = row.stock_class()
    extended = [public_class(each.name) for each in rows_of(stock)[1:]] or [mixin_for(stock)]
    summary = f"The {name} of {row.library}, with its arguments and its results bit for bit. It also takes `fused`."
    return type(name, (*extended, stock), {"__module__": __name__, "__doc__": summary})


def is_public_class(kind: type) -> bool:
    return kind.__module__ == __name__


def __getattr__(name: str) -> type[BaseAlgorithm]:
    if name not in ALGORITHMS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return public_class(name)


def speed_up_stock_class(name: str) -> None:
    """Give the library's own class the methods that `public_class` has from its mixin."""
    stock = ALGORITHMS[name].stock_class()
    functions = [*LeanAlgorithm._FAST_METHODS, *mixin_for(stock)._FAST_METHODS]
    if len(rows_of(stock)) > 1:  # it inherits them, but its constructor must take `fused`
        functions = [each for each in functions if each.__name__ == "__init__"]
    put_fast_methods(stock, functions)
    for attribute in ("fused", "_fast"):
        setattr(stock, attribute, vars(LeanAlgorithm)[attribute])
