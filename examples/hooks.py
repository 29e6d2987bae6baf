"""Log a metric that only the environment knows, record episodes, and stop at a frame budget."""

from stable_baselines3.common.atari_wrappers import MaxAndSkipEnv

from vecenv import PPO, SubprocVecEnv, make_vec_env
from vecenv.wrappers import (
    CountFrames,
    EpisodeHook,
    LogEpisodeMetrics,
    RecordEpisodes,
    StopAtFrameBudget,
    VecEpisodeHooks,
)


class WidestAngle(EpisodeHook):
    beside_env = True  # runs in the worker, where episode.env is the environment itself

    def on_episode_step(self, episode):
        angle = abs(episode.env.unwrapped.state[2])
        episode.metrics["widest_angle"] = max(angle, episode.metrics.get("widest_angle", 0))


bare = make_vec_env(
    "CartPole-v1",
    4,
    wrapper_class=MaxAndSkipEnv,
    wrapper_kwargs={"skip": 2},
    train_wrappers=[CountFrames],
    vec_env_cls=SubprocVecEnv,
)
with VecEpisodeHooks(bare, [WidestAngle(), RecordEpisodes(when=100, format="gif")], log_dir="runs/hooks") as venv:
    model = PPO("MlpPolicy", venv, n_steps=256, verbose=1, device="cpu")
    model.learn(1_000_000, callback=[LogEpisodeMetrics(), budget := StopAtFrameBudget(5000)])
print(f"Stopped after {budget.frames} frames in {model.num_timesteps} steps. The videos are in runs/hooks/videos.")
