"""sb3-contrib's algorithms, by their names. `MaskablePPO`, `RecurrentPPO`, `TQC` and `QRDQN` take `fused=True`."""

from vecenv._lazy import require

require("sb3_contrib", "contrib", "vecenv.contrib")

from sb3_contrib import ARS, CrossQ  # noqa: E402

from vecenv._algorithms.contrib import QRDQN, TQC, TRPO, MaskablePPO, RecurrentPPO  # noqa: E402

__all__ = ["ARS", "QRDQN", "TQC", "TRPO", "CrossQ", "MaskablePPO", "RecurrentPPO"]
