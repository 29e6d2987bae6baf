"""sb3-contrib's algorithms, by their names. `MaskablePPO`, `RecurrentPPO`, `TQC` and `QRDQN` take `fused=True`."""

from vecenv._algorithms.classes import public_class
from vecenv._algorithms.table import ALGORITHMS
from vecenv._lazy import require

require("sb3_contrib", "contrib", "vecenv.contrib")

__all__ = sorted(name for name, row in ALGORITHMS.items() if row.public_module == __name__)
globals().update({name: public_class(name) for name in __all__})


def __getattr__(name: str) -> type:
    """Tells type checkers that the module has names which they cannot see."""
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
