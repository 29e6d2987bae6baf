"""Saving a model with everything that it needs."""

import weakref
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from vecenv._algorithms.classes import is_public_class
from vecenv._algorithms.table import ALGORITHMS
from vecenv._backends.chain import is_layer
from vecenv._code.modules import Owner, owner_of
from vecenv._data.types import PathLike
from vecenv._engine.description import class_name
from vecenv._files.reading import as_path
from vecenv.serialize._checkpoint import environments, replay_buffers
from vecenv.serialize._checkpoint.agent import Agent, write_checkpoint
from vecenv.serialize._checkpoint.algorithms import name_of
from vecenv.serialize._checkpoint.archive import Archive, archive_of
from vecenv.serialize._checkpoint.folder import MODEL, REPLAY_BUFFER
from vecenv.serialize._checkpoint.layers import IgnoredLayer, is_named
from vecenv.serialize._checkpoint.pipeline import Pipeline, training_chain
from vecenv.serialize._checkpoint.wrapper_statistics import merged_statistics

_FOLDERS: weakref.WeakKeyDictionary[BaseAlgorithm, set[Path]] = weakref.WeakKeyDictionary()


def save_stable_model(
    output_dir: PathLike,
    model: BaseAlgorithm,
    vec_normalize: VecEnv | Literal[False] | None = None,
    *,
    replay_buffer: bool | None = None,
    ignore_layers: Sequence[IgnoredLayer] = (),
    record_kwargs: Collection[str] = (),
) -> None:
    """Write the model, its statistics, the order of its layers and what its environment is into `output_dir`.

    If the save is cut off, the folder holds the checkpoint that it had before, or else the whole new one.

    :param vec_normalize: needed only if the model has no environment, or to save other statistics than its own.
        False says that a model with no environment has no layers.
    :param replay_buffer: whether to save an off-policy model's buffer too, for `load_model`. By default a folder
        only has one afterwards if it had one before.
    :param ignore_layers: your layers, or their classes, that only serve training. The policy plays without them.
    :param record_kwargs: the arguments of your environment and wrappers whose texts may stand in the checkpoint. Of
        any other text it only has a salted digest.
    :raises TypeError: if the model's policy is not a torch network.
    :raises FileExistsError: if the folder is that of a run, or the save would overwrite a file of your own.
    :raises ValueError: if the result would not load. Nothing is written then.
    """
    folder = as_path(output_dir)
    write_agent(folder, agent_of(folder, model, vec_normalize, ignore_layers, record_kwargs), model, replay_buffer)


def write_agent(folder: Path, agent: Agent, model: BaseAlgorithm, with_buffer: bool | None) -> None:
    buffer = getattr(model, "replay_buffer", None)
    if with_buffer and buffer is None:
        raise ValueError(f"{type(model).__name__} has no replay buffer to save. Drop replay_buffer=True.")
    if with_buffer or (
        with_buffer is None and (folder / REPLAY_BUFFER).exists() and folder.resolve() in folders_of_buffer(model)
    ):
        write_checkpoint(folder, agent, {REPLAY_BUFFER: partial(replay_buffers.write, buffer)})
        folders_of_buffer(model).add(folder.resolve())
    else:
        write_checkpoint(folder, agent, carried=[REPLAY_BUFFER] if with_buffer is None else [])


def folders_of_buffer(model: BaseAlgorithm) -> set[Path]:
    """The folders that hold an earlier state of the model's own replay buffer."""
    return _FOLDERS.setdefault(model, set())


def agent_of(
    folder: Path,
    model: BaseAlgorithm,
    given: VecEnv | Literal[False] | None,
    ignored: Sequence[IgnoredLayer],
    recorded: Collection[str] = (),
) -> Agent:
    """Record a model as it is now."""
    if not isinstance(model, BaseAlgorithm):
        raise TypeError(f"The order is save_stable_model(output_dir, model), but model is a {type(model).__name__}.")
    if not (isinstance(model.policy, torch.nn.Module) and model.policy.state_dict()):
        raise TypeError(
            f"The policy of {class_name(type(model))} has no torch weights, so vecenv could not play it. Use the "
            "model's own save(), and VecNormalize.save()."
        )
    # Only an on-policy model shows that it had no normalizer. A missing stack would fail at the first step.
    may_be_normalized = hasattr(model, "replay_buffer") or vars(model).get("_last_original_obs") is not None
    if model.get_env() is None and given is None and may_be_normalized:
        raise ValueError(
            "The model has no environment, so its statistics would not be saved. Pass its layers as vec_normalize, "
            "or vec_normalize=False if it was trained without any."
        )
    members = training_chain(model, None if given is False else given)
    if unknown := [each for each in ignored if not any(is_named(layer, each) for layer in members)]:
        raise ValueError(f"ignore_layers has {unknown[0]!r}, which is not one of the model's layers.")
    pipeline = Pipeline.of(members, ignored)
    agent = Agent(name_of(type(model)), Archive(folder / MODEL, archive_of(model)), pipeline)
    agent.algorithm_class = _public_name(type(model))
    agent.environment = environments.description_of(members[0])
    agent.wrapper_statistics = merged_statistics(members[0]) if not is_layer(members[0]) else None
    agent.withhold_texts(recorded)
    returns = [episode["r"] for episode in model.ep_info_buffer or () if "r" in episode]
    agent.score = score(returns, "training")
    return agent


def score(returns: Sequence[float], source: str) -> dict[str, object] | None:
    """The manifest's entry, if JSON can hold it. One episode has no standard error."""
    if not (len(returns) and np.isfinite(returns).all()):
        return None
    error = float(np.std(returns, ddof=1, dtype=float) / len(returns) ** 0.5) if len(returns) > 1 else None
    return {"mean_return": float(np.mean(returns)), "standard_error": error, "episodes": len(returns), "source": source}


def _public_name(kind: type) -> str:
    """vecenv's own classes are named by where they are exported, since the modules beneath may move."""
    if is_public_class(kind) and ALGORITHMS[kind.__name__].public_module == "vecenv.contrib":
        return f"vecenv.contrib:{kind.__name__}"
    return f"vecenv.rollout:{kind.__name__}" if owner_of(kind) is Owner.VECENV else class_name(kind)
