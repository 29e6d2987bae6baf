"""SB3's preprocessing and its flattening extractors: a batch of observations becomes a matrix of float32."""

import math
from collections.abc import Callable

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from torch import nn

from vecenv._policies.stock import NotStock
from vecenv._policies.structure import Layers, OwnModule
from vecenv._types import Observations

Features = Callable[[Observations], np.ndarray]


def features_of(space: spaces.Space, layers: Layers) -> Features:
    """Return the function that stands for `layers`, which must only flatten observations from `space`."""
    if isinstance(space, spaces.Dict) and len(layers) == 1 and isinstance(layers[0], dict):
        parts = {key: features_of(space[key], part) for key, part in layers[0].items()}
        return lambda batch: np.concatenate([part(batch[key]) for key, part in parts.items()], 1)
    if is_image_space(space):
        raise NotStock("its observations are images")
    if not (len(layers) == 1 and type(only := layers[0]) is nn.Flatten and (only.start_dim, only.end_dim) == (1, -1)):
        names = [type(each.module if isinstance(each, OwnModule) else each).__name__ for each in layers]
        raise NotStock(f"it extracts features with {', '.join(names)}")
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return _one_hot(np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec))
    size = math.prod(space.shape or ())
    return lambda batch: np.ascontiguousarray(batch, np.float32).reshape(-1, size)


def _one_hot(sizes: np.ndarray) -> Features:
    starts, width = sizes.cumsum(dtype=np.int64) - sizes.astype(np.int64), int(sizes.sum())

    def encode(batch: np.ndarray) -> np.ndarray:
        values = batch.reshape(-1, len(sizes)).astype(np.int64)
        if ((values < 0) | (values >= sizes)).any():
            raise ValueError(f"A discrete observation must be from 0 up to below {sizes}, but the batch is {batch}.")
        features = np.zeros((len(values), width), np.float32)
        features[np.arange(len(values))[:, None], values + starts] = 1
        return features

    return encode
