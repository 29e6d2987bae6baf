"""The lean form of the policies of PPO, A2C, TRPO and MaskablePPO."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from stable_baselines3.common import distributions as sb3
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import Tensor

from vecenv._algorithms.lean.distributions import (
    Bernoulli,
    Categorical,
    Distribution,
    Gaussian,
    MultiCategorical,
    checked_std,
)
from vecenv._algorithms.lean.networks import TensorObs
from vecenv._algorithms.lean.policy import LeanPolicy
from vecenv._gate.structure import Structure

Masks = np.ndarray | Tensor | None
#: Gives the values and the log-probabilities of actions that were drawn already.
Scores = Callable[[], tuple[Tensor, Tensor]]


class LeanActorCritic(LeanPolicy):
    """`ActorCriticPolicy` or `MaskableActorCriticPolicy`."""

    def __init__(self, structure: Structure) -> None:
        super().__init__(structure)
        compiler, networks = self.compiler, [structure.networks[name] for name in ("actor", "critic")]
        self._maskable, self._shared = structure.base is not ActorCriticPolicy, self.policy.share_features_extractor
        self._features, self._critic_features = map(compiler.features, networks)
        self._actor, self._critic = (compiler.function(network.body) for network in networks)
        self._action_net, self._value_net = (compiler.function(network.heads[0]) for network in networks)
        self._build = self._builder(structure.distribution)

    def actions(self, observations: TensorObs, deterministic: bool, **kwargs: np.ndarray | None) -> Tensor:
        if kwargs.keys() - ({"action_masks"} if self._maskable else set()):
            raise TypeError(
                f"{type(self.policy).__name__}.predict() got an unexpected keyword argument: {min(kwargs)}."
            )
        distribution = self._distribution(self._actor(self._features(observations)), kwargs.get("action_masks"))
        return distribution.mode() if deterministic else distribution.sample()

    def decide(
        self, observations: TensorObs, deterministic: bool = False, masks: Masks = None
    ) -> tuple[Tensor, Scores]:
        """The policy's `forward` in two parts. If the network `is_small`, the second may be computed later."""
        features = self._features(observations)
        critic_features = features if self._shared else self._critic_features(observations)
        latent = self._actor(features)
        if self.compiler.weights is None:
            early = self._value_net(self._critic(critic_features))
        else:
            early, critic_features = None, critic_features.clone()  # they may be the caller's own array
        distribution = self._distribution(latent, masks)
        actions = distribution.mode() if deterministic else distribution.sample()

        def scores() -> tuple[Tensor, Tensor]:
            values = self._value_net(self._critic(critic_features)) if early is None else early
            return values, distribution.log_prob(actions)

        return actions, scores

    def predict_values(self, observations: TensorObs) -> Tensor:
        return self._value_net(self._critic(self._critic_features(observations)))

    def evaluate_actions(
        self, observations: TensorObs, actions: Tensor, action_masks: Masks = None, *, learn_entropy: bool = True
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """:param learn_entropy: False saves the entropy's backward pass, where its gradient is multiplied by 0."""
        features = self._features(observations)
        critic_features = features if self._shared else self._critic_features(observations)
        latent, critic_latent = self._actor(features), self._critic(critic_features)
        distribution = self._distribution(latent, action_masks)
        log_probs, values = distribution.log_prob(actions), self._value_net(critic_latent)
        with torch.set_grad_enabled(learn_entropy):
            return values, log_probs, distribution.entropy()

    def _distribution(self, latent: Tensor, masks: Masks) -> Distribution:
        distribution = self._build(latent, masks)
        self._latest = None if distribution is self.structure.distribution else distribution
        return distribution

    def _builder(self, stock: Any) -> Callable[[Tensor, Masks], Distribution]:
        """Return the function from the actor's last hidden layer, and any masks, to the distribution."""
        policy, head, maskable, kind = self.policy, self._action_net, self._maskable, type(stock)
        known = [torch.empty(0), torch.empty(0)]  # the latest log_std, and its exponential

        def outputs(latent: Tensor, masks: Masks) -> tuple[Tensor, Tensor | None]:
            logits = head(latent)
            return logits, None if masks is None else torch.as_tensor(masks, dtype=torch.bool).reshape(logits.shape)

        def gaussian(latent: Tensor, _: Masks) -> Gaussian:
            mean = head(latent)
            if torch.is_grad_enabled():
                return Gaussian(mean, torch.ones_like(mean) * checked_std(policy.log_std.exp()))
            if not torch.equal(known[0], log_std := policy.log_std):
                known[:] = log_std.clone(), checked_std(log_std.exp())
            return Gaussian(mean, known[1])

        def categorical(latent: Tensor, masks: Masks) -> Categorical:
            logits, mask = outputs(latent, masks)
            return Categorical(logits, maskable, mask)

        def multi_categorical(latent: Tensor, masks: Masks) -> MultiCategorical:
            logits, mask = outputs(latent, masks)
            return MultiCategorical(logits, sizes, maskable, mask)

        if kind is sb3.StateDependentNoiseDistribution:
            self.compiler.weights = None  # it multiplies matrices of its own
            return lambda latent, _: stock.proba_distribution(head(latent), policy.log_std, latent)
        if kind is sb3.DiagGaussianDistribution:
            return gaussian
        if kind is sb3.BernoulliDistribution:
            return lambda latent, _: Bernoulli(head(latent))
        if not hasattr(stock, "action_dims"):
            return categorical
        sizes = [int(size) for size in stock.action_dims]
        return multi_categorical
