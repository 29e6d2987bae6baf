"""`vecenv evaluate`."""

import os
import sys
from contextlib import ExitStack
from typing import Any

import gymnasium as gym
import numpy as np

from vecenv._batches import stack
from vecenv._cli.drift import Drift
from vecenv._cli.environments import make_env
from vecenv._cli.progress import with_progress
from vecenv._files import as_path, read_bytes
from vecenv._lazy import maskable_policy_class, require
from vecenv._nested import assemble, batch_at, leaves
from vecenv.serialize import load_policy
from vecenv.serialize._checkpoint.environments import build_env, checked
from vecenv.serialize._onnx.policy import OnnxPolicy
from vecenv.serialize._play.reading import Statistics, read_agent
from vecenv.wrappers._hooks.video import VideoWriter


def evaluate(
    path: str,
    env: str | None,
    episodes: int,
    seed: int,
    stochastic: bool,
    gif: str | None,
    plot: str | None,
    statistics: Statistics,
) -> None:
    """Play whole episodes on the bare environment."""
    if plot:
        require("matplotlib", "plot", "--plot")
    exported = OnnxPolicy(read_bytes(as_path(path)), path) if path.lower().endswith(".onnx") else None
    if exported and (stochastic or plot or statistics is not None):
        raise ValueError("An ONNX file has its statistics built in, and does not sample. Use its checkpoint for that.")
    options = {"render_mode": "rgb_array"} if gif else {}
    if env:
        game = make_env(env, **options)
    else:
        sys.path.append(os.getcwd())  # where the user's own environment and wrappers may be
        saved = exported.metadata.get("environment") if exported else read_agent(path, None, statistics).environment
        game = build_env(checked(saved), path, **options)
    with ExitStack() as resources:
        resources.enter_context(game)
        policy: Any = exported or load_policy("auto", path, game, statistics=statistics)
        masked = "action_masks" in exported.inputs if exported else isinstance(policy.policy, maskable_policy_class())
        masked = masked and game.has_wrapper_attr("action_masks")
        drift = Drift(None if exported else policy.vec_normalize)
        video = VideoWriter(as_path(gif), game.metadata.get("render_fps", 30)) if gif else None
        if video:
            resources.callback(video.close)
        games = [
            _play(policy, game, seed + episode, not stochastic, masked, None if episode else video)
            for episode in with_progress(range(episodes), "Episodes")
        ]
    returns, length = list(map(sum, games)), np.mean(list(map(len, games)))
    print(
        f"Mean return {np.mean(returns):.2f} +/- {np.std(returns):.2f} over {episodes} episodes of {length:.0f} steps"
    )
    for line in drift.report():
        print(line)
    if plot:
        drift.plot(as_path(plot))


def _play(
    policy: Any, game: gym.Env, seed: int, deterministic: bool, masked: bool, video: VideoWriter | None
) -> list[float]:
    """Return the rewards of one episode."""
    observation, _ = game.reset(seed=seed)
    state, done = None, False
    rewards: list[float] = []
    while not done:
        if video:
            video.add(game.render())
        masks = {"action_masks": stack([game.get_wrapper_attr("action_masks")()])} if masked else {}
        space = game.observation_space
        batch = assemble(space, {path: batch_at([observation], path) for path in leaves(space)})
        actions, state = policy.predict(batch, state, np.array([not rewards]), deterministic, **masks)
        observation, reward, terminated, truncated, _ = game.step(actions[0])
        rewards.append(float(reward))
        done = terminated or truncated
    return rewards
