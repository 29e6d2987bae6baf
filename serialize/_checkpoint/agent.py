"""What a checkpoint holds, and its format; see docs/formats.md."""

import copy
import dataclasses
import io
import pickle
import platform
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import gymnasium
import numpy as np
import stable_baselines3
import torch
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv

from vecenv._engine.description import Description
from vecenv._errors import warn
from vecenv._files import BadFileError, naming
from vecenv._version import __version__
from vecenv.serialize._checkpoint import environments, replay_buffers
from vecenv.serialize._checkpoint.archive import Archive, marked
from vecenv.serialize._checkpoint.folder import (
    BUFFER_INDEX,
    MANIFEST,
    MODEL,
    PROGRESS,
    REPLAY_BUFFER,
    STATISTICS,
    open_folder,
    write_folder,
)
from vecenv.serialize._checkpoint.layers import transform_from, wrap
from vecenv.serialize._checkpoint.pieces import Pieces
from vecenv.serialize._checkpoint.pipeline import Pipeline
from vecenv.serialize._checkpoint.spaces import SpacesOnly, shape_of, space_from_json, space_to_json
from vecenv.wrappers._statistics.files import read_normalizer, stock_normalizer
from vecenv.wrappers._transforms.base import Entry, Transform
from vecenv.wrappers._transforms.normalize import Normalize

_MAX_HISTORY = 1_000_000


@dataclasses.dataclass
class Agent:
    """A saved model and its layers, from a checkpoint or from another library's files."""

    algorithm: str
    archive: Archive
    pipeline: Pipeline
    #: The kind of files that it was read from.
    layout: str = "vecenv checkpoint"
    #: What the user must know to play it right.
    notes: list[str] = dataclasses.field(default_factory=list)
    #: False if the files hold only what is needed to play.
    trainable: bool = True
    #: The file of its replay buffer, if it has one, and the buffer itself if that was asked for.
    buffer_file: Path | None = None
    replay_buffer: ReplayBuffer | None = None
    #: "module:class" of the algorithm that trained it.
    algorithm_class: str | None = None
    environment: Description | None = None
    #: `mean_return`, over that many `episodes` of "training" or "evaluation" (`source`).
    score: dict[str, Any] | None = None
    #: What `resumable_learn` needs besides, pickled.
    progress: bytes | None = None
    #: The names of the layers and wrappers of which the loader was told that they only served training.
    ignored: Collection[str] = ()

    def check_environment(self, venv: VecEnv | None = None) -> None:
        """Repeat the notes. Raise if `venv` lacks a wrapper that the policy needs, and say how else it differs."""
        given = environments.description_of(venv)
        environments.check_wrappers(self.environment, given, self.ignored)
        for note in self.notes:
            warn(f"{self.archive.path}: {note}")
        if found := environments.differences(self.environment, given):
            warn(f"venv is not the environment that {self.archive.path} was trained on: {'; '.join(found)}.")


def write_checkpoint(
    folder: Path,
    agent: Agent,
    further: Mapping[str, bytes | Callable[[BinaryIO], Any]] | None = None,
    pieces: Collection[str] = (),
) -> None:
    """Save `agent` in `folder`, all of it or nothing.

    :param further: the files of a replay buffer and of a run.
    :param pieces: those that the further files refer to, which have been written.
    """
    pipeline = agent.pipeline
    files: dict[str, Any] = {MODEL: marked(agent.archive.content)}
    layers = []
    # Plain copies of the spaces, so that the statistics file names no class of the user's.
    described = {
        "observation_space": space_to_json(pipeline.observation_space),
        "action_space": space_to_json(pipeline.action_space),
    }
    venv: Any = SpacesOnly(space_from_json(described["observation_space"]), space_from_json(described["action_space"]))
    for transform in pipeline.transforms:
        venv, entry = wrap(venv, [transform]), transform.entry()
        if isinstance(transform, Normalize):
            entry["file"] = name = STATISTICS if len(files) == 1 else f"vec_normalize_{len(files)}.pkl"
            state = venv.__getstate__()
            state.update({key: _stock_statistics(state[key]) for key in ("obs_rms", "ret_rms") if key in state})
            files[name] = pickle.dumps(stock_normalizer(state), 4)
        layers.append(entry)
    libraries = (stable_baselines3, gymnasium, np, torch)
    versions = {
        "python": platform.python_version(),
        "vecenv": __version__,
        **{module.__name__: str(module.__version__) for module in libraries},
    }
    manifest = {
        "algorithm": agent.algorithm,
        "algorithm_class": agent.algorithm_class,
        "score": agent.score,
        "environment": environments.checked(agent.environment),
        **described,
        "layers": layers,
        "notes": agent.notes,
        "versions": versions,
    }
    try:
        _agent_from(folder, manifest, {name: io.BytesIO(content) for name, content in files.items()})
    except BadFileError as error:
        raise ValueError(f"Nothing was saved, because the result would not load: {error}") from error
    write_folder(folder, manifest | ({"pieces": sorted(pieces)} if pieces else {}), files | dict(further or {}))


def _stock_statistics(statistics: Any) -> Any:
    if isinstance(statistics, dict):
        return {key: _stock_statistics(part) for key, part in statistics.items()}
    stock = RunningMeanStd()
    stock.mean, stock.var, stock.count = copy.copy(statistics.mean), copy.copy(statistics.var), statistics.count
    return stock


def read_checkpoint(folder: Path, optional: Collection[str] = (), pieces: Pieces | None = None) -> Agent:
    """Read and verify the checkpoint in `folder`. Only a replay buffer is unpickled in the usual way.

    :param optional: which of `REPLAY_BUFFER` and `PROGRESS` to read too, if they are there.
    """
    with open_folder(folder, [*optional, *[BUFFER_INDEX] * (REPLAY_BUFFER in optional)]) as (manifest, files):
        agent = _agent_from(folder, manifest, files)
        for name in {REPLAY_BUFFER, BUFFER_INDEX} & manifest["files"].keys():
            agent.buffer_file = folder / name
            if name in files:
                agent.replay_buffer = read_buffer(folder / name, files[name], pieces or Pieces(folder))
        if PROGRESS in files:
            agent.progress = files[PROGRESS].read()
    return agent


def _agent_from(folder: Path, manifest: dict[str, Any], files: Mapping[str, BinaryIO]) -> Agent:
    with naming(folder / MANIFEST):
        archive = Archive(folder / MODEL, files[MODEL].read())
        try:
            transforms = [_read_layer(folder, entry, files) for entry in manifest["layers"]]
            spaces = (space_from_json(manifest[key]) for key in ("observation_space", "action_space"))
            pipeline = Pipeline(next(spaces), next(spaces), transforms)
            agent = Agent(str(manifest["algorithm"]), archive, pipeline)
            agent.notes = list(map(str, manifest.get("notes", [])))
            agent.algorithm_class = manifest.get("algorithm_class") and str(manifest["algorithm_class"])
            agent.environment = environments.checked(manifest.get("environment"))
            if score := manifest.get("score"):
                agent.score = {"episodes": 0, "source": "training", **score, "mean_return": float(score["mean_return"])}
            gives = pipeline.output_space
        except BadFileError:
            raise
        except (LookupError, TypeError, AttributeError, AssertionError, ArithmeticError, RecursionError) as error:
            raise ValueError(f"its description of the layers and spaces is damaged ({error!r})") from error
        used = {MODEL, REPLAY_BUFFER, BUFFER_INDEX, PROGRESS, *(entry.get("file") for entry in manifest["layers"])}
        if unused := files.keys() - used:
            raise ValueError(f"it lists {min(unused)}, but no layer that uses it")
        if shape_of(gives) != (takes := shape_of(archive.space("observation_space"))):
            raise ValueError(f"its layers give observations of shape {shape_of(gives)}, but {MODEL} takes {takes}")
    return agent


def read_buffer(path: Path, file: BinaryIO, pieces: Pieces | None = None) -> ReplayBuffer:
    try:
        return replay_buffers.read(file, pieces)
    except (BadFileError, FileNotFoundError):
        raise
    except Exception as error:
        raise BadFileError(
            f"{path} cannot be unpickled here ({error!r}). Install the packages and the NumPy that it was saved "
            "with, or resume without it."
        ) from error


def _read_layer(folder: Path, entry: Entry, files: Mapping[str, BinaryIO]) -> Transform:
    if int(entry.get("n_stack", 1)) * int(entry.get("n_offset", 1)) > _MAX_HISTORY:
        raise ValueError(f"its frame stack spans more than the limit of {_MAX_HISTORY:,} steps")
    if name := entry.get("file"):
        entry = {**entry, "file": folder / name, "state": read_normalizer(folder / name, files[name].read())[1]}
    return transform_from(entry)
