"""Saving a model with everything that it needs."""

import pickle
from functools import partial
from pathlib import Path

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from vecenv._errors import warn
from vecenv._types import PathLike
from vecenv.serialize._algorithms import name_of
from vecenv.serialize._archive import Archive, archive_of
from vecenv.serialize._checkpoint import Agent, write_checkpoint
from vecenv.serialize._folder import MODEL
from vecenv.serialize._pipeline import Pipeline, training_chain


def save_stable_model(
    output_dir: PathLike,
    model: BaseAlgorithm,
    vec_normalize: VecEnv | None = None,
    *,
    replay_buffer: bool = False,
) -> None:
    """Write the model, its statistics and the order of its layers into `output_dir`.

    If the save is cut off, the folder holds the checkpoint that it had before, or else the whole new one.

    :param vec_normalize: needed only if the model has no environment, or to save other statistics than its own.
    :param replay_buffer: also save an off-policy model's buffer, for `load_model`.
    """
    if not isinstance(model, BaseAlgorithm):
        raise TypeError(f"The order is save_stable_model(output_dir, model), but model is a {type(model).__name__}.")
    buffer = getattr(model, "replay_buffer", None)
    if replay_buffer and buffer is None:
        raise ValueError(f"{type(model).__name__} has no replay buffer to save. Drop replay_buffer=True.")
    if model.get_env() is None and vec_normalize is None:
        warn("The model has no environment, so it is saved with no layers. Pass any as vec_normalize.")
    folder = Path(output_dir)
    members = training_chain(model, vec_normalize)
    pipeline = Pipeline.of(members)
    for layer, transform in zip(members[::-1], pipeline.transforms[::-1]):
        if isinstance(layer, VecNormalize) and not transform.replayable:
            warn(
                f"{type(layer).__name__} normalizes in a way of its own, so its statistics are not in the "
                "checkpoint. Call its save() too."
            )
    agent = Agent(name_of(type(model)), Archive(folder / MODEL, archive_of(model)), pipeline)
    write_checkpoint(folder, agent, partial(pickle.dump, buffer, protocol=5) if replay_buffer else None)
