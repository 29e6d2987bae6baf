"""Tensors that lie end to end in one buffer, so that one operation serves them all."""

from collections.abc import Sequence

import torch
from torch import Tensor


class Flat:
    """Moves the memory of `tensors` into `buffer`. They stay the same objects, so whoever holds one sees no change."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = list(tensors)
        self.buffer = torch.cat([tensor.detach().reshape(-1) for tensor in tensors])
        self.array = self.buffer.numpy()
        for tensor, view in zip(tensors, self.split(self.buffer)):
            tensor.data = view
        self._addresses = [*map(Tensor.data_ptr, tensors)]

    def split(self, buffer: Tensor) -> list[Tensor]:
        """Return views of a buffer of the same size, with the shapes of `tensors`."""
        parts = buffer.split([tensor.numel() for tensor in self.tensors])
        return [part.view(tensor.shape) for part, tensor in zip(parts, self.tensors)]

    def holds(self, tensors: Sequence[Tensor]) -> bool:
        """False once a tensor was replaced, as by `load_state_dict`, or moved, as by another `Flat`."""
        return self._addresses == [*map(Tensor.data_ptr, tensors)]
