"""The algorithms of sb3-contrib that have a fast path."""

import sb3_contrib

from vecenv._algorithms.off_policy import LeanOffPolicy
from vecenv._algorithms.on_policy import LeanOnPolicyMixin


class MaskablePPO(LeanOnPolicyMixin, sb3_contrib.MaskablePPO):
    """sb3-contrib's MaskablePPO, with its arguments and its results bit for bit, in less time."""


class RecurrentPPO(LeanOnPolicyMixin, sb3_contrib.RecurrentPPO):
    """sb3-contrib's RecurrentPPO, with its arguments and its results bit for bit. `fused=True` makes it faster."""


class TRPO(LeanOnPolicyMixin, sb3_contrib.TRPO):
    """sb3-contrib's TRPO, with its arguments and its results bit for bit. It collects in less time."""


class QRDQN(LeanOffPolicy, sb3_contrib.QRDQN):
    """sb3-contrib's QRDQN, with its arguments and its results bit for bit. `fused=True` makes it faster."""


class TQC(LeanOffPolicy, sb3_contrib.TQC):
    """sb3-contrib's TQC, with its arguments and its results bit for bit. `fused=True` makes it faster."""
