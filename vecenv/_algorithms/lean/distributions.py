"""Action distributions that run the kernels of `torch.distributions`, in its order, without its checks.

Autograd adds up gradients in the order in which the operations were recorded, so that order matters too.
"""

import importlib
import math
from collections.abc import Sequence
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from vecenv._gate.internals import unchecked
from vecenv._lazy import contrib_class

# An operation wraps a Python number in a tensor at every call. For float32, these give the same bits.
_LOG_SQRT_TWO_PI, _UNIT_ENTROPY, _TWO, _FORBIDDEN, _ZERO = torch.tensor(
    [math.log(math.sqrt(2 * math.pi)), 0.5 + 0.5 * math.log(2 * math.pi), 2, -1e8, 0], dtype=torch.float32, device="cpu"
)
_LOWEST = torch.finfo(torch.float32).min


class Publishable(Protocol):
    def as_torch(self) -> object: ...


class Distribution(Publishable, Protocol):
    """A batch of distributions. Log-probabilities and entropies have one value for each row."""

    def sample(self) -> Tensor: ...
    def mode(self) -> Tensor: ...
    def log_prob(self, actions: Tensor) -> Tensor: ...
    def entropy(self) -> Tensor | None: ...


def publish(distribution: Publishable, target: Any) -> None:
    """Put `distribution` where SB3's object `target` keeps its own."""
    if hasattr(target, "distributions"):  # sb3-contrib's name for several
        target.distributions = distribution.as_torch()
    else:
        target.distribution = distribution.as_torch()


def _plain(tensor: Tensor) -> Tensor:
    """Without its graph, which would keep the policy from being copied."""
    return tensor.detach() if tensor.requires_grad else tensor


def nan_error(row: int, n_rows: int) -> ValueError:
    return ValueError(
        f"The policy's output has invalid values: NaN (nan) in row {row} of {n_rows}. Either an observation was NaN, "
        "which VecCheckNan would locate, or training diverged: lower the learning rate."
    )


def _checked(outputs: Tensor) -> Tensor:
    if not torch.equal(outputs, outputs):
        outputs = torch.atleast_2d(outputs)
        raise nan_error(outputs.isnan().any(1).nonzero().flatten().tolist()[0], len(outputs))
    return outputs


def checked_std(std: Tensor) -> Tensor:
    """Return `std` if it is positive throughout."""
    if not std.min().item() > 0:
        raise ValueError(
            "The policy's standard deviation has invalid values: 0 or NaN (nan). Training diverged: lower the "
            "learning rate."
        )
    return std


class Gaussian:
    """Independent normal distributions. `std` has the shape of `mean`, or of one of its rows."""

    def __init__(self, mean: Tensor, std: Tensor) -> None:
        self.mean, self.std = _checked(mean), std

    def sample(self) -> Tensor:
        return self.mean + torch.randn_like(self.mean) * self.std

    def mode(self) -> Tensor:
        return self.mean

    def log_prob(self, actions: Tensor) -> Tensor:
        variance, log_std = self.std.pow(2), self.std.log()
        return (-(actions - self.mean).pow(2) / (variance * _TWO) - log_std - _LOG_SQRT_TWO_PI).sum(-1)

    def entropy(self) -> Tensor:
        return (self.std.log() + _UNIT_ENTROPY).sum(-1)

    def as_torch(self) -> torch.distributions.Normal:
        mean = _plain(self.mean)
        return unchecked(torch.distributions.Normal, mean.shape, loc=mean, scale=_plain(self.std).expand_as(mean))


@cache
def _computes_probabilities_first() -> bool:
    """sb3-contrib 2.7 does, which changes the order in which gradients are added."""
    return importlib.import_module("sb3_contrib").__version__.startswith("2.7.")


class Categorical:
    """One choice for each row. Where `mask` is false, the choice is ruled out as sb3-contrib does it."""

    def __init__(self, logits: Tensor, maskable: bool = False, mask: Tensor | None = None) -> None:
        logits = logits - logits.logsumexp(-1, True)
        self._unmasked = logits if maskable else None
        if maskable:
            # sb3-contrib normalizes once more, with or without a mask.
            logits = logits if mask is None else torch.where(mask, logits, _FORBIDDEN)
            logits = logits - logits.logsumexp(-1, True)
        self.logits, self._mask = _checked(logits), mask
        self._probabilities = logits.softmax(-1) if maskable and _computes_probabilities_first() else None

    def sample(self) -> Tensor:
        # This is how torch.multinomial draws one sample, after checks that take five times as long.
        probabilities = self.logits.softmax(-1)
        return probabilities.div_(torch.empty_like(probabilities).exponential_()).argmax(-1)

    def mode(self) -> Tensor:
        return self.logits.softmax(-1).argmax(1)

    def log_prob(self, actions: Tensor) -> Tensor:
        return self.logits.gather(-1, actions.long().unsqueeze(-1)).squeeze(-1)

    def entropy(self) -> Tensor:
        logits = self.logits.clamp(min=_LOWEST) if self._mask is None else self.logits
        probabilities = self.logits.softmax(-1) if self._probabilities is None else self._probabilities
        if self._mask is None:
            return -(logits * probabilities).sum(-1)
        return -torch.where(self._mask, self.logits * probabilities, _ZERO).sum(-1)

    def as_torch(self) -> torch.distributions.Categorical:
        if self._unmasked is None:
            return categorical(_plain(self.logits))
        kind = contrib_class("common.maskable.distributions", "MaskableCategorical")
        return categorical(_plain(self.logits), kind, masks=self._mask, _original_logits=_plain(self._unmasked))


def categorical(
    logits: Tensor, kind: type[torch.distributions.Categorical] = torch.distributions.Categorical, **more: object
) -> torch.distributions.Categorical:
    """Return torch's distribution, for logits that are normalized already."""
    return unchecked(kind, logits.shape[:-1], logits=logits, _param=logits, _num_events=logits.shape[-1], **more)


class MultiCategorical:
    """Several independent choices for each row, among `sizes` options each."""

    def __init__(self, logits: Tensor, sizes: Sequence[int], maskable: bool, mask: Tensor | None) -> None:
        masks = [None] * len(sizes) if mask is None else mask.split(sizes, 1)
        self._parts = [Categorical(part, maskable, allowed) for part, allowed in zip(logits.split(sizes, 1), masks)]

    def sample(self) -> Tensor:
        return torch.stack([part.sample() for part in self._parts], 1)

    def mode(self) -> Tensor:
        return torch.stack([part.mode() for part in self._parts], 1)

    def log_prob(self, actions: Tensor) -> Tensor:
        return torch.stack([part.log_prob(column) for part, column in zip(self._parts, actions.unbind(1))], 1).sum(1)

    def entropy(self) -> Tensor:
        return torch.stack([part.entropy() for part in self._parts], 1).sum(1)

    def as_torch(self) -> list[torch.distributions.Categorical]:
        return [part.as_torch() for part in self._parts]


class Bernoulli:
    """Independent switches."""

    def __init__(self, logits: Tensor) -> None:
        self.logits = _checked(logits)

    def sample(self) -> Tensor:
        return torch.bernoulli(self.logits.sigmoid())

    def mode(self) -> Tensor:
        return self.logits.sigmoid().round()

    def log_prob(self, actions: Tensor) -> Tensor:
        return (-binary_cross_entropy_with_logits(self.logits, actions, reduction="none")).sum(1)

    def entropy(self) -> Tensor:
        return binary_cross_entropy_with_logits(self.logits, self.logits.sigmoid(), reduction="none").sum(1)

    def as_torch(self) -> torch.distributions.Bernoulli:
        logits = _plain(self.logits)
        return unchecked(torch.distributions.Bernoulli, logits.shape, logits=logits, _param=logits)
