"""`vecenv inspect`, `convert` and `export`."""

import json as json_module
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from vecenv._backends.dummy_vec_env import DummyVecEnv
from vecenv._cli.environments import make_env
from vecenv._errors import warn
from vecenv._files.reading import as_path
from vecenv.serialize import export_onnx
from vecenv.serialize._checkpoint.agent import write_checkpoint
from vecenv.serialize._checkpoint.archive import Archive
from vecenv.serialize._checkpoint.environments import wrapper_names
from vecenv.serialize._checkpoint.models import modernized
from vecenv.serialize._checkpoint.spaces import space_to_json
from vecenv.serialize._play.reading import Statistics, read_agent


def inspect(path: str, json: bool, statistics: Statistics) -> None:
    """Describe a saved agent, without running any code in it."""
    agent = read_agent(path, None, statistics)
    pipeline = agent.pipeline
    if agent.doubt:
        agent.notes.append(f"It {agent.doubt}")
    moments: dict[str, Any] = {}
    for normalizer in pipeline.normalizers:
        moments |= {"obs_rms" if key is None else f"obs_rms.{key}": rms for key, rms in normalizer.statistics.items()}
        moments["ret_rms"] = normalizer.state["ret_rms"]
    if agent.wrapper_statistics:
        moments["wrapper obs_rms"] = agent.wrapper_statistics.state["obs_rms"]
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
                for name, rms in moments.items()
            },
            "algorithm_class": agent.algorithm_class,
            "environment": agent.environment,
            "score": agent.score,
            "notes": agent.notes,
        }
        print(json_module.dumps(report, indent=2))
        return
    with np.printoptions(precision=3, threshold=8, linewidth=1000, suppress=True):
        lines = [*facts.items(), *spaces.items(), ("layers", pipeline)]
        if environment := agent.environment:
            lines.append(("environment", " -> ".join([environment["id"] or "no id", *wrapper_names(environment)])))
        if score := agent.score:
            error = (
                f" (standard error {score['standard_error']:.2f})" if score.get("standard_error") is not None else ""
            )
            lines.append(
                ("score", f"{score['mean_return']:.2f} over {score['episodes']} episodes of {score['source']}{error}")
            )
        for name, rms in moments.items():
            lines.append((name, f"{rms.count:,.0f} samples, mean {np.ravel(rms.mean)}, std {np.sqrt(rms.var).ravel()}"))
        for name, value in [*lines, *(("note", note) for note in agent.notes)]:
            print(f"{name:18} {'unknown' if value is None else value}")


def convert(src: str, dst: str, env: str | None, statistics: Statistics, trust_code: bool) -> None:
    """Write a checkpoint. The source's files are never overwritten."""
    with ExitStack() as stack:
        agent = read_agent(
            src, stack.enter_context(DummyVecEnv([lambda: make_env(env, {})])) if env else None, statistics
        )
    sources = [agent.archive.path, *(str(each.source) for each in agent.pipeline.normalizers)]
    if any(Path(source).parent.resolve() == as_path(dst).resolve() for source in sources):
        raise ValueError(f"{dst} holds the source's own files, which would be overwritten. Name another folder.")
    if agent.doubt:
        raise ValueError(f"{agent.archive.path} {agent.doubt}")
    agent.archive.trust_code = trust_code
    for note in agent.notes:
        warn(note)
    agent.archive = Archive(agent.archive.path, modernized(agent.archive))
    write_checkpoint(as_path(dst), agent)
    print(f"Wrote {dst}: {agent.algorithm}, {agent.pipeline}")


def export(path: str, out: str, statistics: Statistics, ignore_layers: list[str], trust_code: bool) -> None:
    """Write an ONNX file."""
    export_onnx(path, out, statistics=statistics, ignore_layers=ignore_layers, trust_code=trust_code)
    print(f"Wrote {out}, which acts as the policy does")
