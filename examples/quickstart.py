"""Train, save, load and play: a Stable-Baselines3 script with its imports changed, and `fused=True`."""

import sys

from stable_baselines3.common.evaluation import evaluate_policy

from vecenv import PPO, SubprocVecEnv, VecFrameStack, VecNormalize, make_vec_env
from vecenv.serialize import load_policy, save_stable_model

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 100_000

with make_vec_env("CartPole-v1", n_envs=16, seed=0, vec_env_cls=SubprocVecEnv) as bare:
    venv = VecNormalize(VecFrameStack(bare, n_stack=4))
    model = PPO(
        "MlpPolicy", venv, n_steps=64, batch_size=256, learning_rate=1e-3, gamma=0.98, seed=0, device="cpu", fused=True
    )
    model.learn(steps, progress_bar=True)
    save_stable_model("runs/quickstart", model)

# The policy stacks and normalizes by itself, so it plays the bare environment.
policy = load_policy("ppo", "runs/quickstart")
mean, spread = evaluate_policy(policy, make_vec_env("CartPole-v1", n_envs=10, seed=100), n_eval_episodes=20)
print(f"Saved to runs/quickstart. Mean return of the loaded policy: {mean:.0f} +/- {spread:.0f} (500 is the most)")
