"""Turns layers into plain functions. A call of a module costs as much as a small layer's arithmetic."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BaseModel
from stable_baselines3.common.preprocessing import is_image_space, preprocess_obs
from torch import Tensor, nn

from vecenv._gate import internals
from vecenv._gate.structure import ELEMENTWISE, Layers, Network, OwnModule

#: A batch of observations: a tensor, or a dict of tensors.
TensorObs = Any
Forward = Callable[[TensorObs], Tensor]

_linear = nn.functional.linear
_FUNCTIONS: dict[type, Forward] = {nn.Tanh: torch.tanh, nn.ReLU: torch.relu}


class Compiler:
    """Makes the functions of one policy. They read the modules' current parameters at every call."""

    def __init__(self) -> None:
        #: Whether some function runs the user's code, whose calls must then keep SB3's order.
        self.runs_user_code = False
        #: The shapes of the linear layers' weights, or None if another kind of layer multiplies matrices too.
        self.weights: list[torch.Size] | None = []

    def function(self, layers: Layers) -> Forward:
        """Return what applies `layers` one after another."""
        return _in_turn(self._steps(layers))

    def features(self, network: Network, image_to_floats: Callable[[], Forward] = lambda: _float_copy) -> Forward:
        """Return what the network's `extract_features` does.

        :param image_to_floats: gives, for each image, a function whose result may be changed in place.
        """
        preprocess = _preprocessor(network.model, network.model.observation_space, image_to_floats)
        return _in_turn([preprocess, *self._steps(network.features)])

    def whole(self, network: Network) -> Forward:
        """Return the function from observations to the output of the network's only head."""
        return _in_turn([self.features(network), *self._steps(network.body + network.heads[0])])

    def _steps(self, layers: Layers) -> list[Forward]:
        """A convolution's output is large, and nothing else needs it, so a ReLU changes it in place."""
        return [
            torch.relu_ if (type(before), type(layer)) == (nn.Conv2d, nn.ReLU) else self._step(layer)
            for before, layer in zip([None, *layers], layers)
        ]

    def _step(self, layer: nn.Module | OwnModule | dict[str, Layers]) -> Forward:
        if isinstance(layer, OwnModule):
            self.runs_user_code, self.weights = True, None
            return layer.module
        if isinstance(layer, dict):
            parts = {key: self.function(part) for key, part in layer.items()}
            return lambda batch: torch.cat([part(batch[key]) for key, part in parts.items()], 1)
        if isinstance(layer, nn.Linear):
            table = internals.own_parameters(layer)
            if self.weights is not None:
                self.weights.append(layer.weight.shape)
            return lambda x: _linear(x, table["weight"], table["bias"])
        if type(layer) not in ELEMENTWISE:
            self.weights = None
        return _FUNCTIONS.get(type(layer), layer.forward)


def _in_turn(steps: Sequence[Forward]) -> Forward:
    def forward(x: TensorObs) -> Tensor:
        for step in steps:
            x = step(x)
        return x

    return steps[0] if len(steps) == 1 else forward


def _float_copy(batch: Tensor) -> Tensor:
    return batch.to(torch.float32, copy=True)


def _preprocessor(
    model: BaseModel, space: spaces.Space, image_to_floats: Callable[[], Forward]
) -> Callable[[TensorObs], TensorObs]:
    """SB3's `preprocess_obs`, which would scan an image's bounds at every call."""
    if isinstance(space, spaces.Dict):
        parts = {key: _preprocessor(model, part, image_to_floats) for key, part in space.spaces.items()}
        return lambda batch: {key: parts[key](part) for key, part in batch.items()}
    if is_image_space(space):
        to_floats = image_to_floats()
        return lambda batch: to_floats(batch).div_(255.0) if model.normalize_images else to_floats(batch)
    return Tensor.float if isinstance(space, spaces.Box) else partial(preprocess_obs, observation_space=space)


def parameter_lister(
    root: nn.Module, without: nn.Module | None = None, last: Sequence[str] = ()
) -> Callable[[], list[nn.Parameter]]:
    """Return what lists `root.parameters()`, less those of `without`, and does not walk through the modules."""
    left_out = set(without.parameters()) if without else set()
    names = [name for name, each in root.named_parameters() if each not in left_out and name not in last]
    paths = [name.rpartition(".") for name in (*names, *last)]
    places = [(internals.own_parameters(root.get_submodule(path)), name) for path, _, name in paths]
    return lambda: [table[name] for table, name in places]
