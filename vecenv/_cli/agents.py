"""`vecenv inspect`, `evaluate`, `convert` and `export`."""

import json as json_module
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from vecenv._cli.environments import find_env
from vecenv._cli.progress import with_progress
from vecenv._dummy_vec_env import DummyVecEnv
from vecenv._errors import warn
from vecenv.serialize import export_onnx, load_policy
from vecenv.serialize._archive import Archive
from vecenv.serialize._checkpoint import write_checkpoint
from vecenv.serialize._lean.cache import maskable_policy_class
from vecenv.serialize._reading import read_agent
from vecenv.serialize._spaces import space_to_json
from vecenv.wrappers._video import VideoWriter


def _make(name: str, **kwargs: Any) -> gym.Env:
    env = find_env(name)
    return env() if callable(env) else gym.make(env, **kwargs)


def inspect(path: str, json: bool) -> None:
    """Describe a saved agent, without running any code in it."""
    agent = read_agent(path)
    pipeline = agent.pipeline
    statistics: dict[str, Any] = {}
    for normalizer in pipeline.normalizers:
        statistics |= {
            "obs_rms" if key is None else f"obs_rms.{key}": rms for key, rms in normalizer.statistics.items()
        }
        statistics["ret_rms"] = normalizer.state["ret_rms"]
    facts = {
        "algorithm": agent.algorithm,
        "layout": agent.layout,
        "timesteps": agent.archive.data.get("num_timesteps") or None,
    }
    spaces = {"observation_space": pipeline.observation_space, "action_space": pipeline.action_space}
    if json:
        report = {
            **facts,
            **{name: space_to_json(space) for name, space in spaces.items()},
            "layers": [transform.entry() for transform in pipeline.transforms],
            "statistics": {
                name: {part: np.asarray(getattr(rms, part)).tolist() for part in ("mean", "var", "count")}
                for name, rms in statistics.items()
            },
            "notes": agent.notes,
        }
        print(json_module.dumps(report, indent=2))
        return
    with np.printoptions(precision=3, threshold=8, linewidth=1000, suppress=True):
        lines = [*facts.items(), *spaces.items(), ("layers", pipeline)]
        for name, rms in statistics.items():
            lines.append((name, f"{rms.count:,.0f} samples, mean {np.ravel(rms.mean)}, std {np.sqrt(rms.var).ravel()}"))
        for name, value in [*lines, *(("note", note) for note in agent.notes)]:
            print(f"{name:18} {'unknown' if value is None else value}")


def evaluate(path: str, env: str, episodes: int, seed: int, stochastic: bool, gif: str | None) -> None:
    """Play whole episodes on the bare environment."""
    returns, lengths = [], []
    with ExitStack() as stack:
        game = stack.enter_context(_make(env, **({"render_mode": "rgb_array"} if gif else {})))
        policy = load_policy("auto", path, game)
        video = VideoWriter(Path(gif), game.metadata.get("render_fps", 30)) if gif else None
        if video:
            stack.callback(video.close)
        masked = isinstance(policy.policy, maskable_policy_class()) and game.has_wrapper_attr("action_masks")
        for episode in with_progress(range(episodes), "Episodes"):
            observation, _ = game.reset(seed=seed + episode)
            state, done = None, False
            rewards: list[float] = []
            while not done:
                if video and episode == 0:
                    video.add(game.render())
                masks = {"action_masks": game.get_wrapper_attr("action_masks")()} if masked else {}
                action, state = policy.predict(observation, state, not rewards, not stochastic, **masks)
                observation, reward, terminated, truncated, _ = game.step(action[()])
                rewards.append(float(reward))
                done = terminated or truncated
            returns.append(sum(rewards))
            lengths.append(len(rewards))
    score = f"{np.mean(returns):.2f} +/- {np.std(returns):.2f}"
    print(f"Mean return {score} over {episodes} episodes of {np.mean(lengths):.0f} steps")


def convert(src: str, dst: str, env: str | None) -> None:
    """Write a checkpoint. The source's files are never overwritten."""
    with ExitStack() as stack:
        agent = read_agent(src, stack.enter_context(DummyVecEnv([lambda: _make(env)])) if env else None)
    sources = [agent.archive.path, *(str(each.source) for each in agent.pipeline.normalizers)]
    if any(Path(source).parent.resolve() == Path(dst).resolve() for source in sources):
        raise ValueError(f"{dst} holds the source's own files, which would be overwritten. Name another folder.")
    for note in agent.notes:
        warn(note)
    agent.archive = Archive(agent.archive.path, agent.archive.modernized())
    write_checkpoint(Path(dst), agent)
    print(f"Wrote {dst}: {agent.algorithm}, {agent.pipeline}")


def export(path: str, out: str) -> None:
    """Write an ONNX file."""
    export_onnx(path, out)
    print(f"Wrote {out}")
