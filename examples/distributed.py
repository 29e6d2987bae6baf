"""Train SB3's PPO on fragments from collectors in Ray actors, and save an ordinary checkpoint."""

import sys

import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy

from vecenv import VecNormalize, make_vec_env
from vecenv.rollout import DistributedCollector
from vecenv.serialize import load_policy, save_stable_model

LENGTH, WIDTH = 64, 16  # each update takes 16 fragments of 64 steps
updates = int(sys.argv[1]) if len(sys.argv) > 1 else 50


def values_of(observations):
    return model.policy.predict_values(torch.as_tensor(observations)).detach().flatten()


# The learner's own environments are never stepped. They give it its spaces, and hold the merged statistics.
model = PPO(
    "MlpPolicy",
    VecNormalize(make_vec_env("CartPole-v1", WIDTH)),
    n_steps=LENGTH,
    batch_size=256,
    learning_rate=1e-3,
    device="cpu",
)
model.learn(0)  # sets up the logger
buffer = model.rollout_buffer

with DistributedCollector(
    lambda index: VecNormalize(make_vec_env("CartPole-v1", 4)),
    model,
    n_collectors=2,
    fragment_length=LENGTH,
    max_staleness=1,
) as collector:
    for _ in range(updates):
        fragments = list(collector.collect(LENGTH * WIDTH))
        buffer.reset()
        for column, fragment in enumerate(fragments):
            for name in ("observations", "rewards", "episode_starts", "values", "log_probs"):
                getattr(buffer, name)[:, column] = getattr(fragment, name)
            buffer.actions[:, column, 0] = fragment.actions
            # An episode that was only cut off is worth what its last state is.
            buffer.rewards[:, column] += (
                model.gamma * values_of(fragment.next_observations).numpy() * fragment.truncated
            )
        last_values = values_of(np.stack([fragment.next_observation for fragment in fragments]))
        buffer.compute_returns_and_advantage(last_values, np.array([fragment.dones[-1] for fragment in fragments]))
        buffer.full = True
        model.num_timesteps += LENGTH * WIDTH
        model.train()
        collector.load_weights(model.policy.state_dict())
    print(collector.summary)

save_stable_model("runs/distributed", model)
mean, _ = evaluate_policy(load_policy("ppo", "runs/distributed"), make_vec_env("CartPole-v1", 10))
print(f"Saved to runs/distributed. Mean return of the loaded policy: {mean:.0f}")
