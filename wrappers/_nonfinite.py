"""What `VecNormalize` does with values that would ruin its statistics."""

import math

import numpy as np

from vecenv._errors import warn


def replace_nonfinite(
    suspects: list[tuple[str, np.ndarray, np.ndarray | float]], env_ids: np.ndarray, skip: bool
) -> np.ndarray:
    """Raise at the first bad value or, with `skip`, replace them all in place. Return which rows had none.

    :param suspects: for each batch, what to call it, the batch, and the stand-in for a bad value.
    """
    good = np.ones(len(env_ids), np.bool_)
    for what, batch, stand_in in suspects:
        if batch.dtype.kind != "f":
            continue
        # Bad too is a value whose square, summed over the rows, would be infinite.
        bad = ~(np.abs(batch) <= math.sqrt(float(np.finfo(batch.dtype).max) / (4 * len(batch))))
        if not bad.any():
            continue
        position, *feature = np.argwhere(bad)[0].tolist()
        where = f" in feature {feature[0] if len(feature) == 1 else tuple(feature)}" if feature else ""
        problem = f"Environment {env_ids[position]} returned {what} with {batch[bad][0]}{where}"
        if not skip:
            raise ValueError(
                f"{problem}, which would ruin the running statistics. They are unchanged. "
                'Fix the environment, or pass on_nonfinite="skip" to VecNormalize.'
            )
        warn(f"{problem}. The row is left out of the running statistics, and the value is replaced.")
        np.copyto(batch, stand_in, "unsafe", bad)
        good &= ~bad.reshape(len(bad), -1).any(1)
    return good
