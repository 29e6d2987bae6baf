"""The lean form of the policies of PPO, A2C, TRPO and MaskablePPO."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import distributions as sb3
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.torch_layers import MlpExtractor
from torch import Tensor

from vecenv.serialize._lean.distributions import Bernoulli, Categorical, Gaussian, MultiCategorical, checked_std
from vecenv.serialize._lean.networks import TensorObs, mode_setter
from vecenv.serialize._lean.policy import LeanPolicy
from vecenv.serialize._lean.stock import NotStock, check_methods, check_module

Masks = np.ndarray | Tensor | None
#: Gives the values and the log-probabilities of actions that were drawn already.
Scores = Callable[[], tuple[Tensor, Tensor]]


class LeanActorCritic(LeanPolicy):
    """`ActorCriticPolicy` or `MaskableActorCriticPolicy`."""

    replaced = ("evaluate_actions", "get_distribution", "predict_values", "_get_action_dist_from_latent")

    def __init__(self, policy: Any, base: type[BasePolicy]) -> None:
        super().__init__(policy, base)
        check_module(policy.mlp_extractor, MlpExtractor, ("forward_actor", "forward_critic"))
        self._dist, self._maskable = policy.action_dist, base is not ActorCriticPolicy
        kind = type(self._dist)
        if not kind.__module__.startswith(("stable_baselines3.", "sb3_contrib.")):
            raise NotStock(f"its distribution is a {kind.__name__}")
        check_methods(self._dist, kind, ("proba_distribution", "sample", "mode", "log_prob", "entropy"))
        compiler, self._shared = self.compiler, policy.share_features_extractor
        self._features = compiler.features(policy, policy.pi_features_extractor)
        self._critic_features = compiler.features(policy, policy.vf_features_extractor)
        if policy.features_extractor is not policy.pi_features_extractor or (
            self._shared and policy.features_extractor is not policy.vf_features_extractor
        ):
            raise NotStock("its features extractor was replaced")
        self._actor, self._critic = map(
            compiler.function, (policy.mlp_extractor.policy_net, policy.mlp_extractor.value_net)
        )
        self._action_net, self._value_net = map(compiler.function, (policy.action_net, policy.value_net))
        self.set_training_mode = mode_setter(policy, policy)
        self._make = self._maker(kind)

    def is_current(self) -> bool:
        return self.policy.action_dist is self._dist and super().is_current()

    def actions(self, observations: TensorObs, deterministic: bool, **kwargs: Any) -> Tensor:
        if kwargs.keys() - ({"action_masks"} if self._maskable else set()):
            raise TypeError(
                f"{type(self.policy).__name__}.predict() got an unexpected keyword argument: {min(kwargs)}."
            )
        distribution = self._make(self._actor(self._features(observations)), kwargs.get("action_masks"))
        return distribution.mode() if deterministic else distribution.sample()

    def decide(
        self, observations: TensorObs, deterministic: bool = False, masks: Masks = None, publish: bool = False
    ) -> tuple[Tensor, Scores]:
        """The policy's `forward` in two parts. If the network `is_small`, the second may wait while environments step.

        :param publish: leave the distribution in `policy.action_dist`, where callbacks look for it.
        """
        features = self._features(observations)
        critic_features = features if self._shared else self._critic_features(observations)
        latent = self._actor(features)
        if self.compiler.weights is None:
            early = self._value_net(self._critic(critic_features))
        else:
            early, critic_features = None, critic_features.clone()  # they may be the caller's own array
        distribution = self._make(latent, masks)
        actions = distribution.mode() if deterministic else distribution.sample()
        if publish and distribution is not self._dist and not self._maskable:
            self._dist.distribution = distribution.as_torch()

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
        distribution = self._make(latent, action_masks)
        log_probs, values = distribution.log_prob(actions), self._value_net(critic_latent)
        with torch.set_grad_enabled(learn_entropy):
            return values, log_probs, distribution.entropy()

    def _maker(self, kind: type) -> Callable[[Tensor, Masks], Any]:
        """Return the function from the actor's last hidden layer, and any masks, to the distribution."""
        policy, head, maskable = self.policy, self._action_net, self._maskable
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
            return lambda latent, _: self._dist.proba_distribution(head(latent), policy.log_std, latent)
        if kind is sb3.DiagGaussianDistribution:
            return gaussian
        if kind is sb3.BernoulliDistribution:
            return lambda latent, _: Bernoulli(head(latent))
        if isinstance(policy.action_space, spaces.Discrete):
            return categorical
        if isinstance(policy.action_space, spaces.Box):
            raise NotStock(f"its distribution is a {kind.__name__}")
        sizes = [int(size) for size in self._dist.action_dims]
        return multi_categorical
