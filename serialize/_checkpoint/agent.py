"""What a checkpoint holds, and its format; see docs/formats.md."""

import copy
import dataclasses
import io
import json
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
from vecenv._files.reading import BadFileError, check_size, naming
from vecenv._version import __version__
from vecenv.serialize._checkpoint import environments, replay_buffers, wrapper_statistics
from vecenv.serialize._checkpoint.archive import Archive, marked
from vecenv.serialize._checkpoint.folder import (
    BUFFER_INDEX,
    MANIFEST,
    MODEL,
    PROGRESS,
    REPLAY_BUFFER,
    STATISTICS,
    WRAPPER_STATISTICS,
    open_folder,
    write_folder,
)
from vecenv.serialize._checkpoint.layers import transform_from, wrap
from vecenv.serialize._checkpoint.pieces import Pieces
from vecenv.serialize._checkpoint.pipeline import Pipeline
from vecenv.serialize._checkpoint.spaces import SpacesOnly, shape_of, space_from_json, space_to_json
from vecenv.serialize._checkpoint.withholding import withheld
from vecenv.wrappers._statistics.files import (
    MAX_STATISTICS_BYTES,
    NOT_SAVED,
    pickled,
    read_normalizer,
    stock_normalizer,
)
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
    #: `mean_return` and its `standard_error`, over that many `episodes` of "training" or "evaluation" (`source`).
    score: dict[str, Any] | None = None
    #: What `resumable_learn` needs besides, pickled.
    progress: bytes | None = None
    #: The names of the layers and wrappers of which the loader was told that they only served training.
    ignored: Collection[str] = ()
    #: The statistics of Gymnasium's `NormalizeObservation`, merged over the environments.
    wrapper_statistics: Normalize | None = None
    #: Why it may not play until the user has said which statistics it has.
    doubt: str | None = None
    #: Whether its replay buffer was only carried over from an earlier save into the same folder.
    buffer_is_stale: bool = False
    #: Whether `environment` has only the texts that the user chose to record.
    texts_are_withheld: bool = False

    def withhold_texts(self, recorded: Collection[str] = ()) -> None:
        if not self.texts_are_withheld:
            self.environment, self.texts_are_withheld = withheld(self.environment, recorded), True

    def fit_to(self, venv: VecEnv | None, frozen: bool = True) -> None:
        """Make ready to run on `venv`, or on the bare environment. Raise if that would be wrong, and name differences.

        The statistics of a wrapper go into that of `venv`. If it has none, they become the innermost layer.
        """
        if self.doubt:
            raise ValueError(f"{self.archive.path} {self.doubt}")
        if normalizer := self.wrapper_statistics:
            if venv is not None and wrapper_statistics.has_normalizing_wrapper(venv):
                wrapper_statistics.put_into(venv, normalizer, frozen)
            elif self.replay_buffer is None and (bare := wrapper_statistics.without_the_wrapper(self.environment)):
                self.environment, self.pipeline.transforms = bare, [normalizer, *self.pipeline.transforms]
            else:
                raise ValueError(
                    f"{self.archive.path} was trained under Gymnasium's NormalizeObservation, which no layer can stand "
                    "in for here. Pass a venv that has the wrappers of training, and it gets the saved statistics."
                )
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
    carried: Collection[str] = (),
) -> None:
    """Save `agent` in `folder`, all of it or nothing.

    :param further: the files of a replay buffer and of a run.
    :param pieces: those that the further files refer to, which have been written.
    :param carried: as for `write_folder`.
    """
    agent.withhold_texts()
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
        plain = Normalize(transform.state) if isinstance(transform, Normalize) else transform
        venv, entry = wrap(venv, [plain]), transform.entry()
        if isinstance(transform, Normalize):
            entry["file"] = name = STATISTICS if len(files) == 1 else f"vec_normalize_{len(files)}.pkl"
            state = {name: each for name, each in venv.__getstate__().items() if name not in NOT_SAVED}
            if not transform.subclass:
                state.update({key: _stock_statistics(state[key]) for key in ("obs_rms", "ret_rms") if key in state})
            files[name] = pickled(stock_normalizer(state))
        layers.append(entry)
    libraries = (stable_baselines3, gymnasium, np, torch)
    versions = {
        "python": platform.python_version(),
        "vecenv": __version__,
        **{module.__name__: str(module.__version__) for module in libraries},
    }
    manifest: dict[str, Any] = {
        "algorithm": agent.algorithm,
        "algorithm_class": agent.algorithm_class,
        "score": agent.score,
        "environment": environments.checked(agent.environment),
        **described,
        "layers": layers,
        "notes": agent.notes,
        "versions": versions,
    }
    if normalizer := agent.wrapper_statistics:
        files[WRAPPER_STATISTICS] = pickle.dumps(normalizer.state["obs_rms"], 4)
        manifest["wrapper_epsilon"] = normalizer.state["epsilon"]
    try:
        for name in files.keys() - {MODEL}:
            with naming(name):
                check_size(len(files[name]), MAX_STATISTICS_BYTES)
        _agent_from(folder, manifest, {name: io.BytesIO(content) for name, content in files.items()})
    except BadFileError as error:
        raise ValueError(f"Nothing was saved, because the result would not load: {error}") from error
    write_folder(
        folder, manifest | ({"pieces": sorted(pieces)} if pieces else {}), files | dict(further or {}), carried
    )


def _stock_statistics(statistics: RunningMeanStd | dict[str, RunningMeanStd]) -> object:
    if isinstance(statistics, dict):
        return {key: _stock_statistics(part) for key, part in statistics.items()}
    stock = RunningMeanStd()
    stock.mean, stock.var, stock.count = copy.copy(statistics.mean), copy.copy(statistics.var), statistics.count
    return stock


def read_checkpoint(
    folder: Path, optional: Collection[str] = (), pieces: Pieces | None = None, trust_code: bool = False
) -> Agent:
    """Read and verify the checkpoint in `folder`.

    :param optional: which of `REPLAY_BUFFER` and `PROGRESS` to read too, if they are there.
    """
    if REPLAY_BUFFER in optional:
        optional = [*optional, BUFFER_INDEX]
    with open_folder(folder, optional) as (manifest, files):
        agent = _agent_from(folder, manifest, files)
        for name in {REPLAY_BUFFER, BUFFER_INDEX} & manifest["files"].keys():
            agent.buffer_file, agent.buffer_is_stale = folder / name, "of_earlier_save" in manifest["files"][name]
            if name in files:
                agent.replay_buffer = replay_buffers.read(
                    folder / name, files[name], pieces or Pieces(folder), trust_code
                )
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
            agent.texts_are_withheld = manifest.get("format_version", 4) >= 4
            if WRAPPER_STATISTICS in files:
                path, epsilon = folder / WRAPPER_STATISTICS, float(manifest["wrapper_epsilon"])
                statistics = read_normalizer(path, files[WRAPPER_STATISTICS].read())[1]["obs_rms"]
                agent.wrapper_statistics = wrapper_statistics.as_normalizer(statistics, epsilon, path)
            elif wrapper_statistics.normalizing(agent.environment):
                agent.doubt = (
                    "was trained under Gymnasium's NormalizeObservation, whose statistics vecenv 0.1 did not save. To "
                    "use it regardless, pass statistics=False."
                )
            if score := manifest.get("score"):
                agent.score = {"episodes": 0, "source": "training", **score, "mean_return": float(score["mean_return"])}
                if score.get("standard_error") is not None:
                    agent.score["standard_error"] = float(score["standard_error"])
            gives = pipeline.output_space
        except BadFileError:
            raise
        except (LookupError, TypeError, AttributeError, AssertionError, ArithmeticError, RecursionError) as error:
            raise ValueError(f"its description of the layers and spaces is damaged ({error!r})") from error
        used = {
            MODEL,
            REPLAY_BUFFER,
            BUFFER_INDEX,
            PROGRESS,
            WRAPPER_STATISTICS,
            *(entry.get("file") for entry in manifest["layers"]),
        }
        if unused := files.keys() - used:
            raise ValueError(f"it lists {min(unused)}, but no layer that uses it")
        if shape_of(gives) != (takes := shape_of(archive.space("observation_space"))):
            raise ValueError(f"its layers give observations of shape {shape_of(gives)}, but {MODEL} takes {takes}")
    return agent


def _read_layer(folder: Path, entry: Entry, files: Mapping[str, BinaryIO]) -> Transform:
    for key in entry.keys() & {"type", "name", "file", "subclass", "module", "key", "on_nonfinite"}:
        if not isinstance(entry[key], str) and (key in ("type", "name", "file") or isinstance(entry[key], dict | list)):
            raise ValueError(
                f"the {key} of one of its layers is {json.dumps(entry[key]):.40}, where a text is expected"
            )
    if int(entry.get("n_stack", 1)) * int(entry.get("n_offset", 1)) > _MAX_HISTORY:
        raise ValueError(f"its frame stack spans more than the limit of {_MAX_HISTORY:,} steps")
    if name := entry.get("file"):
        entry = {**entry, "file": folder / name, "state": read_normalizer(folder / name, files[name].read())[1]}
    return transform_from(entry)
