"""The lean forms of the policies of DQN, SAC, TD3 and DDPG."""

import torch
from stable_baselines3.sac import policies as sac
from torch import Tensor

from vecenv._algorithms.lean.distributions import Gaussian, checked_std
from vecenv._algorithms.lean.networks import Compiler, Forward, TensorObs, parameter_lister
from vecenv._algorithms.lean.policy import LeanPolicy
from vecenv._gate.structure import Network, Structure, shares_parameters


class LeanQPolicy(LeanPolicy):
    """`DQNPolicy`."""

    def __init__(self, structure: Structure) -> None:
        super().__init__(structure)
        self.q_net, self.q_net_target = map(self.compiler.whole, structure.networks.values())

    def actions(self, observations: TensorObs, deterministic: bool) -> Tensor:  # type: ignore[override]
        return self.q_net(observations).argmax(1)


class LeanCritic:
    """`ContinuousCritic`.

    The actor's loss also gives the critic's weights gradients, which the next update throws away. While `defers` is
    set they are not computed, and `add_deferred_gradients` adds those of the last update.
    """

    defers = False

    def __init__(self, network: Network) -> None:
        self._critic, self._compiler = network.model, Compiler()
        self._features = self._compiler.features(network)
        self._heads = [*map(self._compiler.function, network.heads)]
        self._deferred: tuple[TensorObs, Tensor, bool, tuple[Tensor, ...]] | None = None
        self.parameters = parameter_lister(network.model)

    def forward(self, observations: TensorObs, actions: Tensor) -> tuple[Tensor, ...]:
        return self._values(observations, actions, self._heads, not self._critic.share_features_extractor)

    def q1_forward(self, observations: TensorObs, actions: Tensor) -> Tensor:
        return self._values(observations, actions, self._heads[:1], False)[0]

    def add_deferred_gradients(self) -> None:
        if self._deferred:
            observations, actions, learn_features, earlier = self._deferred
            values = self._values(observations, actions.detach(), self._heads[: len(earlier)], learn_features)
            if values[0].requires_grad and all(each.grad is not None for each in earlier):
                torch.autograd.backward(values, [each.grad for each in earlier])

    def _values(
        self, observations: TensorObs, actions: Tensor, heads: list[Forward], learn_features: bool
    ) -> tuple[Tensor, ...]:
        defer = self.defers and actions.requires_grad and not self._compiler.runs_user_code
        frozen = [parameter for parameter in self.parameters() if parameter.requires_grad] if defer else []
        try:
            for parameter in frozen:
                parameter.requires_grad = False
            with torch.set_grad_enabled(learn_features):
                features = self._features(observations)
            inputs = torch.cat([features, actions], 1)
            values = tuple(head(inputs) for head in heads)
        finally:
            for parameter in frozen:
                parameter.requires_grad = True
        for value in values if defer else ():
            value.retain_grad()
        self._deferred = (observations, actions, learn_features, values) if defer else None
        return values


class LeanActorAndCritics(LeanPolicy):
    """What the policies of SAC and TD3 share."""

    def __init__(self, structure: Structure) -> None:
        super().__init__(structure)
        self.critics = {name: LeanCritic(structure.networks[name]) for name in ("critic", "critic_target")}
        self.has_separate_networks = not shares_parameters(structure)


class LeanSACPolicy(LeanActorAndCritics):
    """`SACPolicy`."""

    def __init__(self, structure: Structure) -> None:
        super().__init__(structure)
        network, self._actor, self._stock = structure.networks["actor"], self.policy.actor, structure.distribution
        self._features, self._body = self.compiler.features(network), self.compiler.function(network.body)
        self._mean, *self._log_std = map(self.compiler.function, network.heads)
        if self._actor.use_sde:
            self.compiler.weights = None  # its distribution multiplies matrices of its own

    def actions(self, observations: TensorObs, deterministic: bool) -> Tensor:  # type: ignore[override]
        latent = self._body(self._features(observations))
        if self._actor.use_sde:
            return self._stock.actions_from_params(self._mean(latent), self._actor.log_std, latent, deterministic)
        gaussian = self._gaussian(latent)
        self._stock.gaussian_actions = unsquashed = gaussian.mode() if deterministic else gaussian.sample()
        return unsquashed.tanh()

    def action_log_prob(self, observations: TensorObs) -> tuple[Tensor, Tensor]:
        latent = self._body(self._features(observations))
        if self._actor.use_sde:
            return self._stock.log_prob_from_params(self._mean(latent), self._actor.log_std, latent)
        gaussian = self._gaussian(latent)
        unsquashed = gaussian.sample()
        actions, self._stock.gaussian_actions = unsquashed.tanh(), unsquashed.detach()
        # Squashing changes the density by the derivative of tanh.
        return actions, gaussian.log_prob(unsquashed) - (1 - actions.pow(2) + self._stock.epsilon).log().sum(-1)

    def _gaussian(self, latent: Tensor) -> Gaussian:
        gaussian = Gaussian(self._mean(latent), self._log_std[0](latent).clamp(sac.LOG_STD_MIN, sac.LOG_STD_MAX).exp())
        checked_std(gaussian.std)
        self._latest = gaussian
        return gaussian


class LeanTD3Policy(LeanActorAndCritics):
    """`TD3Policy`, which DDPG uses too."""

    def __init__(self, structure: Structure) -> None:
        super().__init__(structure)
        self.actor, self.actor_target = (self.compiler.whole(structure.networks[k]) for k in ("actor", "actor_target"))

    def actions(self, observations: TensorObs, deterministic: bool) -> Tensor:  # type: ignore[override]
        return self.actor(observations)
