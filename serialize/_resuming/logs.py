"""A run's logs, which go on as if it had never stopped: Monitor's files, the logger's, and TensorBoard's folder."""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from stable_baselines3.common import logger as sb3
from stable_baselines3.common.vec_env import VecEnv

from vecenv._backends.native.vec_env import NativeVecEnv
from vecenv._state import environments, logs
from vecenv.serialize._checkpoint.pieces import Pieces
from vecenv.serialize._resuming.vector_envs import each_env
from vecenv.wrappers._layer import chain

#: By where a log is written, and then by its name: a clock's seconds, or the names of a file's pieces and its end.
SavedLogs = dict[tuple[str, int | None], dict[str, Any]]
_PIECE_BYTES = 2**15


def own_parts(model: Any, venvs: Mapping[str, VecEnv]) -> dict[str, Any]:
    """The files and clocks in this process. They are named by their role, since the folder may move."""
    parts: dict[str, Any] = {}
    for output in getattr(vars(model).get("_logger"), "output_formats", []):
        kinds = sb3.CSVOutputFormat | sb3.JSONOutputFormat | sb3.HumanOutputFormat
        if isinstance(output, kinds) and getattr(output, "own_file", True):
            name = type(output).__name__
            while name in parts:
                name += "'"
            parts[name] = output.file
    for name, venv in venvs.items():
        backend, *layers = chain(venv)
        parts |= logs.monitor_parts(name, layers)
        if isinstance(backend, NativeVecEnv):
            parts[f"{name} clock native"] = backend
            parts |= {f"{name} file native {index}": each.file_handler for index, each in enumerate(backend._writers)}
    return parts


def save_logs(model: Any, venvs: Mapping[str, VecEnv], pieces: Pieces) -> SavedLogs:
    def stored(log: bytes | float | None) -> object:
        if not isinstance(log, bytes):
            return log
        whole = len(log) - len(log) % _PIECE_BYTES
        return [pieces.put(log[start : start + _PIECE_BYTES]) for start in range(0, whole, _PIECE_BYTES)], log[whole:]

    found: dict[tuple[str, int | None], logs.Logs] = {("", None): logs.read(own_parts(model, venvs))}
    for name, venv in venvs.items():
        if not getattr(chain(venv)[0], "closed", False):
            found |= {(name, index): each for index, each in enumerate(each_env(venv, environments.read_logs))}
    return {where: {name: stored(log) for name, log in each.items()} for where, each in found.items()}


def restore_logs(model: Any, venvs: Mapping[str, VecEnv], saved: SavedLogs, pieces: Pieces) -> None:
    def loaded(where: tuple[str, int | None]) -> logs.Logs:
        return {
            name: b"".join([*map(pieces.get, log[0]), log[1]]) if isinstance(log, tuple) else log
            for name, log in saved.get(where, {}).items()
        }

    logs.restore(own_parts(model, venvs), own := loaded(("", None)))
    restore_columns(model, own)
    for name, venv in venvs.items():
        each_env(venv, environments.restore_logs, lambda index, name=name: (loaded((name, index)),))  # type: ignore[misc]


def restore_columns(model: Any, restored: logs.Logs) -> None:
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
    for (_, key), (value, count, excluded) in ((k, v) for k, v in extras.items() if k[0] == "pending"):
        logger.name_to_value[key], logger.name_to_excluded[key] = value, excluded
        logger.name_to_count.update({} if count is None else {key: count})


@contextmanager
def in_saved_folder(model: Any, name: str | None, step: int) -> Iterator[None]:
    """Have TensorBoard go on in the run's own folder, and drop what it shows beyond `step`."""
    made_here = bool(name and model.tensorboard_log and not model._custom_logger)
    if made_here:
        formats = ["stdout"] * (model.verbose >= 1) + ["tensorboard"]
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
def counting_on(model: Any, iterations: int, seconds: float) -> Iterator[None]:
    """SB3 counts iterations in a local variable, so the earlier ones are added as they are logged."""
    logger, record = model.logger, model.logger.record

    def record_with_earlier(key: str, value: Any, *args: Any, **kwargs: Any) -> None:
        record(key, value + iterations if key == "time/iterations" else value, *args, **kwargs)

    model.start_time = time.time_ns() - int(seconds * 1e9)
    vars(logger).setdefault("record", record_with_earlier)
    try:
        yield
    finally:
        with suppress(KeyError):
            if vars(logger)["record"] is record_with_earlier:
                del vars(logger)["record"]
