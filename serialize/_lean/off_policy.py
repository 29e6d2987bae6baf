"""The lean forms of the policies of DQN, SAC, TD3 and DDPG."""

from typing import Any

import torch
from stable_baselines3.common.distributions import SquashedDiagGaussianDistribution
from stable_baselines3.common.policies import BasePolicy, ContinuousCritic
from stable_baselines3.dqn.policies import QNetwork
from stable_baselines3.sac import policies as sac
from stable_baselines3.td3 import policies as td3
from torch import Tensor

from vecenv.serialize._lean.distributions import Gaussian, checked_std
from vecenv.serialize._lean.networks import Compiler, Forward, TensorObs, mode_setter, parameter_lister
from vecenv.serialize._lean.policy import LeanPolicy
from vecenv.serialize._lean.stock import check_methods, check_module

_METHODS = ("extract_features", "set_training_mode", "parameters")


def _network(compiler: Compiler, model: Any, base: type, layers: str) -> Forward:
    """The function of a model that extracts features, and passes them through its module `layers`."""
    check_module(model, base, ("_predict", *_METHODS))
    features, rest = compiler.features(model, model.features_extractor), compiler.function(getattr(model, layers))
    return lambda observations: rest(features(observations))


class LeanQPolicy(LeanPolicy):
    """`DQNPolicy`."""

    def __init__(self, policy: Any, base: type[BasePolicy]) -> None:
        super().__init__(policy, base)
        self.q_net = _network(self.compiler, policy.q_net, QNetwork, "q_net")
        self.q_net_target = _network(self.compiler, policy.q_net_target, QNetwork, "q_net")
        self.set_training_mode = mode_setter(policy, policy.q_net)

    def actions(self, observations: TensorObs, deterministic: bool) -> Tensor:  # type: ignore[override]
        return self.q_net(observations).argmax(1)


class LeanCritic:
    """`ContinuousCritic`. Given actions that need a gradient, it records none for its own weights.

    Those actions are the actor's, and SB3 throws away the critic's gradients from the actor's loss.
    """

    def __init__(self, critic: Any) -> None:
        check_module(critic, ContinuousCritic, ("q1_forward", *_METHODS))
        self._critic, self._compiler = critic, Compiler()
        self._features = self._compiler.features(critic, critic.features_extractor)
        self._heads = [self._compiler.function(head) for head in critic.q_networks]
        self.parameters = parameter_lister(critic)

    def forward(self, observations: TensorObs, actions: Tensor) -> tuple[Tensor, ...]:
        return self._values(observations, actions, self._heads, not self._critic.share_features_extractor)

    def q1_forward(self, observations: TensorObs, actions: Tensor) -> Tensor:
        return self._values(observations, actions, self._heads[:1], False)[0]

    def _values(
        self, observations: TensorObs, actions: Tensor, heads: list[Forward], learn_features: bool
    ) -> tuple[Tensor, ...]:
        wasted = actions.requires_grad and not self._compiler.opaque
        frozen = [parameter for parameter in self.parameters() if parameter.requires_grad] if wasted else []
        try:
            for parameter in frozen:
                parameter.requires_grad = False
            with torch.set_grad_enabled(learn_features):
                features = self._features(observations)
            inputs = torch.cat([features, actions], 1)
            return tuple(head(inputs) for head in heads)
        finally:
            for parameter in frozen:
                parameter.requires_grad = True


class LeanSACPolicy(LeanPolicy):
    """`SACPolicy`."""

    def __init__(self, policy: Any, base: type[BasePolicy]) -> None:
        super().__init__(policy, base)
        self._actor = actor = policy.actor
        self._latent = _network(self.compiler, actor, sac.Actor, "latent_pi")
        check_methods(actor, sac.Actor, ("get_action_dist_params", "action_log_prob"))
        self._dist, self._mean = actor.action_dist, self.compiler.function(actor.mu)
        if actor.use_sde:
            self.compiler.weights = None  # its distribution multiplies matrices of its own
        else:
            methods = ("proba_distribution", "sample", "mode", "log_prob", "log_prob_from_params")
            check_methods(self._dist, SquashedDiagGaussianDistribution, methods)
            self._log_std = self.compiler.function(actor.log_std)
        self.set_training_mode = mode_setter(policy, actor, policy.critic)

    def is_current(self) -> bool:
        return self._actor.action_dist is self._dist and super().is_current()

    def actions(self, observations: TensorObs, deterministic: bool) -> Tensor:  # type: ignore[override]
        latent = self._latent(observations)
        if self._actor.use_sde:
            return self._dist.actions_from_params(self._mean(latent), self._actor.log_std, latent, deterministic)
        gaussian = self._gaussian(latent)
        return (gaussian.mode() if deterministic else gaussian.sample()).tanh()

    def action_log_prob(self, observations: TensorObs) -> tuple[Tensor, Tensor]:
        latent = self._latent(observations)
        if self._actor.use_sde:
            return self._dist.log_prob_from_params(self._mean(latent), self._actor.log_std, latent)
        gaussian = self._gaussian(latent)
        unsquashed = gaussian.sample()
        actions = unsquashed.tanh()
        # Squashing changes the density by the derivative of tanh.
        return actions, gaussian.log_prob(unsquashed) - (1 - actions.pow(2) + self._dist.epsilon).log().sum(1)

    def _gaussian(self, latent: Tensor) -> Gaussian:
        gaussian = Gaussian(self._mean(latent), self._log_std(latent).clamp(sac.LOG_STD_MIN, sac.LOG_STD_MAX).exp())
        checked_std(gaussian.std)
        return gaussian


class LeanTD3Policy(LeanPolicy):
    """`TD3Policy`, which DDPG uses too."""

    def __init__(self, policy: Any, base: type[BasePolicy]) -> None:
        super().__init__(policy, base)
        self.actor = _network(self.compiler, policy.actor, td3.Actor, "mu")
        self.actor_target = _network(self.compiler, policy.actor_target, td3.Actor, "mu")
        self.set_training_mode = mode_setter(policy, policy.actor, policy.critic)

    def actions(self, observations: TensorObs, deterministic: bool) -> Tensor:  # type: ignore[override]
        return self.actor(observations)
