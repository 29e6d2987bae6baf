"""The global generators of a process that steps environments."""

import random
import sys

import numpy as np


def seed_global_generators(seed: int | None) -> None:
    """Seed `random`, `numpy.random` and torch, unlike the streams that `seed` gives the learner."""
    words = np.random.SeedSequence(seed, spawn_key=(0x76656365,)).generate_state(4)
    np.random.seed(words)
    random.seed(words.tobytes())
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.manual_seed(int(words[0]))
