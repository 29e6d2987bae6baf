"""A run's logs, which go on as if it had never stopped: Monitor's files, the logger's, and TensorBoard's folder."""

import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from stable_baselines3.common import logger as sb3
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecVideoRecorder

from vecenv._backends.chain import chain
from vecenv._backends.native.vec_env import NativeVecEnv
from vecenv._code.shadows import Shadow
from vecenv._data.members import unique
from vecenv._state import environments, logs
from vecenv.serialize._checkpoint.pieces import Pieces
from vecenv.serialize._resuming.vector_envs import call_on_env, local_envs

#: The name of a vector environment and an index in it, or ("", None) for the caller's own logs.
Where = tuple[str, int | None]
#: By where a log is written, and then by its name: a clock's seconds, or the names of a file's pieces and its end.
SavedLogs = dict[Where, dict[str, Any]]
_PIECE_BYTES = 2**15


def own_parts(model: BaseAlgorithm, venvs: Mapping[str, VecEnv]) -> dict[str, Any]:
    """The files and clocks in this process. They are named by their role, since the folder may move."""
    parts: dict[str, Any] = {}
    for output in getattr(vars(model).get("_logger"), "output_formats", []):
        kinds = sb3.CSVOutputFormat | sb3.JSONOutputFormat | sb3.HumanOutputFormat
        if isinstance(output, kinds) and getattr(output, "own_file", True):
            parts[unique(type(output).__name__, parts)] = output.file
    for name, venv in venvs.items():
        backend, *layers = chain(venv)
        parts |= logs.monitor_parts(name, layers)
        if isinstance(backend, NativeVecEnv):
            parts[f"{name} clock native"] = backend
            parts |= {f"{name} file native {index}": each.file_handler for index, each in enumerate(backend._writers)}
    return parts


def _with_each_log(
    model: BaseAlgorithm,
    venvs: Mapping[str, VecEnv],
    function: Callable[..., Any],
    arguments: Callable[[Where], tuple[object, ...]] = lambda _: (),
) -> dict[Where, Any]:
    """Call one of the functions in `logs` in this process, and beside each environment."""
    found: dict[Where, Any] = {("", None): function(own_parts(model, venvs), *arguments(("", None)))}
    for name, venv in venvs.items():
        for index in () if getattr(chain(venv)[0], "closed", False) else range(len(local_envs(venv))):
            found[name, index] = call_on_env(venv, index, environments.with_logs, function, *arguments((name, index)))
    return found


def unfinished_videos(venvs: Mapping[str, VecEnv]) -> list[str]:
    """Their frames so far are only in memory."""
    layers = [layer for venv in venvs.values() for layer in chain(venv)]
    return [layer.video_path for layer in layers if isinstance(layer, VecVideoRecorder) and layer.recording]


def save_logs(model: BaseAlgorithm, venvs: Mapping[str, VecEnv], pieces: Pieces) -> SavedLogs:
    def stored(log: bytes | float | None) -> object:
        if not isinstance(log, bytes):
            return log
        whole = len(log) - len(log) % _PIECE_BYTES
        return [pieces.put(log[start : start + _PIECE_BYTES]) for start in range(0, whole, _PIECE_BYTES)], log[whole:]

    found = _with_each_log(model, venvs, logs.read)
    return {where: {name: stored(log) for name, log in each.items()} for where, each in found.items()}


def pieces_in(saved: SavedLogs) -> set[str]:
    return {name for each in saved.values() for log in each.values() if isinstance(log, tuple) for name in log[0]}


def restore_logs(model: BaseAlgorithm, venvs: Mapping[str, VecEnv], saved: SavedLogs, pieces: Pieces) -> set[str]:
    """Return the names of the files that could not be taken back to the save."""
    loaded: dict[Where, logs.Logs] = {
        where: {
            name: b"".join([*map(pieces.get, log[0]), log[1]]) if isinstance(log, tuple) else log
            for name, log in each.items()
        }
        for where, each in saved.items()
    }
    grown = _with_each_log(model, venvs, logs.restore, lambda where: (loaded.get(where, {}),))
    restore_columns(model, loaded.get(("", None), {}))
    return set().union(*grown.values())


def restore_columns(model: BaseAlgorithm, restored: logs.Logs) -> None:
    """A CSV writer goes on with the columns that its file has."""
    names = {id(file): name for name, file in own_parts(model, {}).items()}
    for output in getattr(vars(model).get("_logger"), "output_formats", []):
        if isinstance(output, sb3.CSVOutputFormat) and isinstance(text := restored.get(names[id(output.file)]), bytes):
            output.keys = [
                key for key in text.partition(b"\n")[0].rstrip(b"\r").decode(output.file.encoding).split(",") if key
            ]


def pending_values(logger: sb3.Logger) -> dict[tuple[str, str], tuple[Any, ...]]:
    """What was recorded and not yet written, one entry for each key."""
    return {
        ("pending", key): (value, logger.name_to_count.get(key), logger.name_to_excluded[key])
        for key, value in logger.name_to_value.items()
    }


def restore_pending(logger: sb3.Logger, extras: Mapping[Any, Any]) -> None:
    for table in (logger.name_to_value, logger.name_to_count, logger.name_to_excluded):
        table.clear()
    for key, pending in extras.items():
        if key[0] == "pending":
            logger.name_to_value[key[1]], count, logger.name_to_excluded[key[1]] = pending
            if count is not None:
                logger.name_to_count[key[1]] = count


def tensorboard_folder(model: BaseAlgorithm) -> str | None:
    """The name for `in_saved_folder`."""
    return os.path.basename(model.logger.dir or "") if model.tensorboard_log else None


@contextmanager
def in_saved_folder(model: Any, name: str | None, step: int) -> Iterator[None]:
    """Have TensorBoard go on in the run's own folder, and drop what it shows beyond `step`."""
    made_here = bool(name and model.tensorboard_log and not model._custom_logger)
    if made_here:
        formats = ["stdout", "tensorboard"] if model.verbose >= 1 else ["tensorboard"]
        model.set_logger(sb3.configure(os.path.join(model.tensorboard_log, str(name)), formats))
    for output in model.logger.output_formats if model._custom_logger else ():
        if type(output) is sb3.TensorBoardOutputFormat:
            output.writer.close()
            output.writer = type(output.writer)(output.writer.log_dir, purge_step=step + 1)
    try:
        yield
    finally:
        model._custom_logger &= not made_here


@contextmanager
def counting_on(model: BaseAlgorithm, iterations: int, seconds: float) -> Iterator[None]:
    """SB3 counts iterations in a local variable, so the earlier ones are added as they are logged."""
    logger, record = model.logger, model.logger.record

    def record_with_earlier(key: str, value: Any, *args: Any, **kwargs: Any) -> None:
        record(key, value + iterations if key == "time/iterations" else value, *args, **kwargs)

    model.start_time = time.time_ns() - int(seconds * 1e9)
    shadow = Shadow(logger, "record", record_with_earlier)
    try:
        yield
    finally:
        shadow.remove()
