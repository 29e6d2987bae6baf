"""The steps of a synchronous rollout, in which all environments step together."""

from collections.abc import Generator
from contextlib import ExitStack, closing
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor

from vecenv._algorithms.collection.masks import masks_for_steps
from vecenv._algorithms.collection.rollout_loop import Step, StepSource
from vecenv._algorithms.lean import buffers
from vecenv._algorithms.lean.actor_critic import LeanActorCritic, Scores
from vecenv._algorithms.lean.gate import Gate
from vecenv._algorithms.lean.networks import TensorObs
from vecenv._algorithms.lean.policy import env_actions
from vecenv._algorithms.lean.threads import SmallInference
from vecenv._gate.structure import check_rollout_buffer
from vecenv._types import Observations
from vecenv.wrappers._hooks.read_only import is_read_only

# Where nothing reads them, values and log-probabilities are computed for this many steps at a time. Each step has
# the kernels that it would have had, but their code is then in the processor's cache: three times as fast.
SCORED_TOGETHER = 128


class Lockstep(StepSource):
    """Gives SB3's bits. The arguments after `masked` are those of `StepSource`."""

    def __init__(self, gate: Gate, masked: bool, *args: Any) -> None:
        super().__init__(*args)
        self._gate, self._masked, self.shows_end = gate, masked, self.shows_end and not masked
        self._unscored: list[Scores] = []
        self._stock_buffer = False

    def prepare(self) -> None:
        (self._lean() or self.model.policy).set_training_mode(False)
        if self.model.use_sde:
            self.model.policy.reset_noise(self.env.num_envs)

    def steps(self, first: int = 0) -> Generator[Step, None, None]:
        model, env, buffer, n_envs = self.model, self.env, self.buffer, self.env.num_envs
        lean = self._lean()
        self._stock_buffer = stock_buffer = self._gate.admits("the rollout buffer", check_rollout_buffer, buffer)
        unread = stock_buffer and is_read_only(self.callback, env)
        in_halves = type(env).step is VecEnv.step and "step" not in vars(env)
        masks: dict[str, Any] = {}
        values = log_probs = None
        with ExitStack() as stack:
            if self._masked:
                mask_source = stack.enter_context(closing(masks_for_steps(env, self.callback, self.n_steps)))
            for number in range(first, self.n_steps):
                if model.use_sde and model.sde_sample_freq > 0 and number % model.sde_sample_freq == 0:
                    model.policy.reset_noise(n_envs)
                if self._masked:
                    masks["action_masks"] = next(mask_source)
                    self.callback.update_locals({**masks, "use_masking": True})
                if not unread:
                    lean = self._lean()  # the callback may have added a hook
                small_batch = n_envs if lean and lean.is_small(n_envs) else 0
                inputs = self._as_tensor(model._last_obs, lean)
                actions, scores = self._decide(lean, inputs, masks)
                clipped = env_actions(model.policy, actions)
                if lean and not unread:
                    lean.publish()
                if small_batch and unread:
                    self._unscored.append(scores)
                    new_obs, rewards, dones, infos = env.step(clipped)
                elif small_batch and in_halves:
                    env.step_async(clipped)
                    try:
                        [(values, log_probs)] = _computed([scores], small_batch)  # while the workers step
                    finally:
                        new_obs, rewards, dones, infos = env.step_wait()
                else:
                    [(values, log_probs)] = _computed([scores], small_batch)
                    new_obs, rewards, dones, infos = env.step(clipped)
                yield inputs, actions, clipped, values, log_probs, new_obs, rewards, dones, infos
                actions = actions.reshape(-1, 1) if model.action_space.shape == () else actions
                step: Any = model._last_obs, actions, rewards, model._last_episode_starts
                if not stock_buffer:
                    buffer.add(*step, values, log_probs, **masks)  # type: ignore[call-arg]
                else:
                    buffers.add_step(buffer, *step, **masks)
                    if not self._unscored:
                        buffers.add_scores(buffer, [(values, log_probs)])  # type: ignore[list-item]
                    elif len(self._unscored) == SCORED_TOGETHER:
                        self._catch_up()
                model._last_obs, model._last_episode_starts = new_obs, dones  # type: ignore[assignment]

    def terminal_values(self, observations: list[Observations], rows: list[int]) -> list[tuple[TensorObs, Tensor]]:
        tensors = [self.model.policy.obs_to_tensor(each)[0] for each in observations]
        return [(each, self._values(each, 1)[0]) for each in tensors]

    def finish(self) -> Tensor:
        self._catch_up()
        dones: Any = self.model._last_episode_starts
        values = self._values(self._as_tensor(self.model._last_obs, self._lean()), self.env.num_envs)
        if self._stock_buffer:
            buffers.compute_advantages(self.buffer, values, dones)
        else:
            self.buffer.compute_returns_and_advantage(last_values=values, dones=dones)
        return values

    def stop(self) -> None:
        del self._unscored[-1:]  # SB3 does not store the step at which it stops
        self._catch_up()

    def _catch_up(self) -> None:
        buffers.add_scores(self.buffer, _computed(self._unscored, self.env.num_envs))
        self._unscored.clear()
        if lean := self._lean():
            lean.publish()

    def _lean(self) -> LeanActorCritic | None:
        lean = self._gate.lean(self.model.policy)
        return lean if isinstance(lean, LeanActorCritic) else None

    def _as_tensor(self, observations: Observations, lean: LeanActorCritic | None) -> TensorObs:
        plain = lean and type(observations) is np.ndarray
        return torch.from_numpy(observations) if plain else obs_as_tensor(observations, self.model.device)

    def _decide(
        self, lean: LeanActorCritic | None, inputs: TensorObs, masks: dict[str, np.ndarray]
    ) -> tuple[np.ndarray, Scores]:
        if lean:
            with lean.inferring(self.env.num_envs):
                actions, scores = lean.decide(inputs, False, masks.get("action_masks"))
            # A copy, since an environment may change its action in place before it has been scored.
            return actions.numpy().reshape(-1, *lean.policy.action_space.shape).copy(), scores
        with torch.no_grad():
            actions, values, log_probs = self.model.policy(inputs, **masks)
        return actions.cpu().numpy(), lambda: (values, log_probs)

    def _values(self, inputs: TensorObs, n_rows: int) -> Tensor:
        lean = self._lean()
        with lean.inferring(n_rows) if lean else torch.no_grad():
            return (lean or self.model.policy).predict_values(inputs)


def _computed(pending: list[Scores], small_batch: int) -> list[tuple[Tensor, Tensor]]:
    with SmallInference(small_batch) if small_batch and pending else torch.no_grad():
        return [scores() for scores in pending]
