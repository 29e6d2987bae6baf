"""Goes on with runs in the formats of earlier releases. `saved_call_of` picks the reader."""

from collections.abc import Sequence
from pathlib import Path

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback

from vecenv.serialize._resuming.earlier.format2 import Format2Call
from vecenv.serialize._resuming.earlier.format3 import Format3Call
from vecenv.serialize._resuming.saved_call import Progress, SavedCall


def saved_call_of(
    folder: Path, progress: Progress, model: BaseAlgorithm, callbacks: Sequence[BaseCallback]
) -> SavedCall:
    if "salt" in progress:
        return SavedCall(folder, progress, model, callbacks)
    return (Format3Call if "state" in progress else Format2Call)(folder, progress, model, callbacks)
