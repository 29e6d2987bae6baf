"""Turns torch modules into plain functions. A call of a module costs as much as a small layer's arithmetic."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BaseModel
from stable_baselines3.common.preprocessing import is_image_space, preprocess_obs
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN
from torch import Tensor, nn

from vecenv.serialize._lean.stock import NotStock, check_module, report

#: A batch of observations: a tensor, or a dict of tensors.
TensorObs = Any
Forward = Callable[[TensorObs], Tensor]

_linear = nn.functional.linear
_FUNCTIONS: dict[type, Forward] = {nn.Tanh: torch.tanh, nn.ReLU: torch.relu}
_CONTAINERS = (nn.Sequential, FlattenExtractor, NatureCNN, CombinedExtractor)
_ELEMENTWISE = {"torch.nn.modules.activation", "torch.nn.modules.flatten"}
_PURE = {*_ELEMENTWISE, "torch.nn.modules.conv", "torch.nn.modules.linear"}


class Compiler:
    """Makes the functions of one policy. They read the modules' current parameters at every call."""

    def __init__(self) -> None:
        #: Whether some function runs the user's code, whose calls must then keep SB3's order.
        self.opaque = False
        #: The shapes of the linear layers' weights, or None if another kind of layer multiplies matrices too.
        self.weights: list[torch.Size] | None = []

    def function(self, *modules: nn.Module) -> Forward:
        """Return what applies `modules` one after another."""
        return _in_turn([step for module in modules for step in self._steps(module)])

    def features(self, model: BaseModel, extractor: nn.Module) -> Forward:
        """Return what `model.extract_features` does with `extractor`."""
        return _in_turn([_preprocessor(model, model.observation_space), *self._steps(extractor)])

    def _steps(self, module: Any) -> list[Forward]:
        kind = type(module)
        if kind not in _CONTAINERS and kind.__module__ not in _PURE:
            return self._as_it_is(module)
        try:
            check_module(module, kind)
        except NotStock as reason:
            report("one module", str(reason))
            return self._as_it_is(module)
        if kind is nn.Linear:
            table = vars(module)["_parameters"]
            if self.weights is not None:
                self.weights.append(module.weight.shape)
            return [lambda x: _linear(x, table["weight"], table["bias"])] if "weight" in table else [module]
        if kind is CombinedExtractor:
            parts = {key: self.function(part) for key, part in module.extractors.items()}
            return [lambda batch: torch.cat([part(batch[key]) for key, part in parts.items()], 1)]
        if kind in _CONTAINERS:
            members = module if kind is nn.Sequential else module.children()
            return [step for member in members for step in self._steps(member)]
        if kind.__module__ not in _ELEMENTWISE:
            self.weights = None
        return [_FUNCTIONS.get(kind, module.forward)]

    def _as_it_is(self, module: nn.Module) -> list[Forward]:
        self.opaque, self.weights = True, None
        return [module]


def _in_turn(steps: Sequence[Forward]) -> Forward:
    def forward(x: TensorObs) -> Tensor:
        for step in steps:
            x = step(x)
        return x

    return steps[0] if len(steps) == 1 else forward


def _preprocessor(model: BaseModel, space: spaces.Space) -> Callable[[TensorObs], TensorObs]:
    """SB3's `preprocess_obs`, which would scan an image's bounds at every call."""
    if isinstance(space, spaces.Dict):
        parts = {key: _preprocessor(model, part) for key, part in space.spaces.items()}
        return lambda batch: {key: parts[key](part) for key, part in batch.items()}
    if is_image_space(space):
        return lambda batch: batch.float() / 255.0 if model.normalize_images else batch.float()
    return Tensor.float if isinstance(space, spaces.Box) else partial(preprocess_obs, observation_space=space)


def mode_setter(root: nn.Module, *parts: nn.Module) -> Callable[[bool], None]:
    """Return what sets `training` on `root` itself, and on `parts` with all their submodules."""
    modules = [module for part in parts for module in part.modules()]
    if any(type(module).train is not nn.Module.train or "train" in vars(module) for module in modules):
        raise NotStock("a module overrides train()")
    states = [vars(module) for module in (root, *modules)]

    def set_training_mode(mode: bool) -> None:
        for state in states:
            state["training"] = mode

    return set_training_mode


def parameter_lister(root: nn.Module) -> Callable[[], list[nn.Parameter]]:
    """Return what lists `root.parameters()` without walking through the modules."""
    paths = [name.rpartition(".") for name, _ in root.named_parameters()]
    places = [(vars(root.get_submodule(path))["_parameters"], name) for path, _, name in paths]
    return lambda: [table[name] for table, name in places]
