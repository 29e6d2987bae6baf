"""The algorithms of sb3-contrib that have a fast path."""

from vecenv._algorithms.off_policy import LeanOffPolicy
from vecenv._algorithms.on_policy import LeanOnPolicyMixin
from vecenv._installing import stock_names

with stock_names():
    from sb3_contrib import QRDQN as StockQRDQN
    from sb3_contrib import TQC as StockTQC
    from sb3_contrib import TRPO as StockTRPO
    from sb3_contrib import MaskablePPO as StockMaskablePPO
    from sb3_contrib import RecurrentPPO as StockRecurrentPPO


class MaskablePPO(LeanOnPolicyMixin, StockMaskablePPO):
    """sb3-contrib's MaskablePPO, with its arguments and its results bit for bit, in less time."""


class RecurrentPPO(LeanOnPolicyMixin, StockRecurrentPPO):
    """sb3-contrib's RecurrentPPO, with its arguments and its results bit for bit. `fused=True` makes it faster."""


class TRPO(LeanOnPolicyMixin, StockTRPO):
    """sb3-contrib's TRPO, with its arguments and its results bit for bit. It collects in less time."""


class QRDQN(LeanOffPolicy, StockQRDQN):
    """sb3-contrib's QRDQN, with its arguments and its results bit for bit. `fused=True` makes it faster."""


class TQC(LeanOffPolicy, StockTQC):
    """sb3-contrib's TQC, with its arguments and its results bit for bit. `fused=True` makes it faster."""
