"""Tensors that lie end to end in one buffer, so that one operation serves them all."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


class Flat:
    """Moves the memory of `tensors` into `buffer`. They stay the same objects, so whoever holds one sees no change."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = list(tensors)
        self.buffer = torch.empty(sum(map(Tensor.numel, tensors)), dtype=tensors[0].dtype)  # aligned alike in each run
        # Copied by NumPy, since torch's threads would wait for cores on which those of BLAS are spinning.
        self.array = np.concatenate([tensor.detach().numpy().ravel() for tensor in tensors], out=self.buffer.numpy())
        stops = list(itertools.accumulate(tensor.numel() for tensor in tensors))
        self._places = [(slice(stop - each.numel(), stop), tuple(each.shape)) for each, stop in zip(tensors, stops)]
        for tensor, view in zip(tensors, self.split(self.array)):
            tensor.data = view
        self._addresses = [*map(Tensor.data_ptr, tensors)]

    def split(self, array: np.ndarray) -> list[Tensor]:
        """Return views with the shapes of `tensors`. Through NumPy, each is saved and pickled without the others."""
        return [torch.from_numpy(array[place].reshape(shape)) for place, shape in self._places]

    def holds(self, tensors: Sequence[Tensor]) -> bool:
        """False once a tensor was replaced, as by `load_state_dict`, or moved, as by another `Flat`."""
        return self._addresses == [*map(Tensor.data_ptr, tensors)]
