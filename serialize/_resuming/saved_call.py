"""The latest save of a call of `learn`: whether it fits this launch, and how it goes back into the model."""

import io
import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.save_util import load_from_zip_file, recursive_getattr

from vecenv._files.reading import BadFileError
from vecenv._files.renamed import Unpickler
from vecenv.serialize._checkpoint.agent import read_checkpoint
from vecenv.serialize._checkpoint.folder import MANIFEST, PROGRESS, REPLAY_BUFFER
from vecenv.serialize._checkpoint.pieces import Pieces
from vecenv.serialize._resuming import logs
from vecenv.serialize._resuming.same_call import Start, changed_settings, changed_weights, refuse_changes
from vecenv.serialize._resuming.schedules import changed_schedules
from vecenv.serialize._resuming.state import RunState
from vecenv.serialize._resuming.vector_envs import venvs_of

#: The content of progress.pkl; see docs/formats.md.
Progress = dict[str, Any]


def read_progress(folder: Path) -> Progress | None:
    if not (folder / MANIFEST).exists():
        return None
    data = read_checkpoint(folder, [PROGRESS]).progress
    if data is None:
        raise ValueError(
            f"{folder} holds a checkpoint that resumable_learn did not write, and would overwrite. Use another "
            "folder; load_model trains on from this one."
        )
    with _unpickling(folder, Exception):
        return Unpickler(io.BytesIO(data)).load()


@contextmanager
def _unpickling(folder: Path, *errors: type[Exception]) -> Iterator[None]:
    try:
        yield
    except errors as error:
        raise BadFileError(
            f"{folder / PROGRESS} cannot be unpickled here ({error!r}). Install the versions in {MANIFEST}, or train "
            "on from it with load_model."
        ) from error


class SavedCall:
    """In today's format. Those of earlier releases are subclasses."""

    def __init__(self, folder: Path, progress: Progress, model: Any, callbacks: Sequence[BaseCallback]) -> None:
        self.folder, self.progress, self.pieces = folder, progress, Pieces(folder)
        self._model, self._callbacks = model, callbacks

    def is_over(self, total_timesteps: float) -> bool:
        """Whether it is finished, and is not to train on."""
        progress = self.progress
        is_longer = total_timesteps > max(progress["num_timesteps"], progress["total_timesteps"])
        return progress["finished"] and (progress.get("stopped") or not is_longer)

    def check(self, start: Start, state: RunState, is_over: bool) -> None:
        """Raise unless it is a save of the call that begins with `start`, and all its state can be put back."""
        progress, ignore = self.progress, state.ignore
        changes = changed_settings(progress["settings"], start.settings, ignore)
        changes |= changed_weights(progress, start.weights, ignore)
        changes |= changed_schedules(progress.get("schedules", {}), start.schedules, self._model, start.salt, ignore)
        refuse_changes(state.folder, changes, state.differences(progress["state"]))
        state.check_places(progress["state"])

    def tensorboard_folder(self, arguments: dict[str, Any]) -> str | None:
        """:param arguments: those of `learn`."""
        return self.progress.get("tensorboard")

    def restore_logs(self) -> set[str]:
        """Return the names of the files that could not be taken back to the save."""
        venvs = venvs_of(self._model, self._callbacks)
        return logs.restore_logs(self._model, venvs, self.progress["logs"], self.pieces)

    def restore(self, state: RunState, with_envs: bool = True, with_buffer: bool = True) -> bool:
        """Return whether every training environment is back where it was.

        :param with_envs: False for the state after a finished `resumable_learn`, whose callbacks have heard of the end.
        """
        self._restore_weights(state, with_buffer)
        with _unpickling(self.folder, pickle.UnpicklingError, AttributeError, ImportError):
            return self._restore_state(state, with_envs)

    def _restore_weights(self, state: RunState, with_buffer: bool) -> None:
        """Both go into the objects that are there, which `learn` already holds."""
        model = self._model
        agent = read_checkpoint(self.folder, [REPLAY_BUFFER] if with_buffer else [], self.pieces, trust_code=True)
        _, weights, variables = load_from_zip_file(io.BytesIO(agent.archive.content), False, device=model.device)
        weights |= {name: own for name, own in model.get_parameters().items() if f"model.{name}" in state.ignore}
        model.set_parameters(weights, device=model.device)
        for name, tensor in (variables or {}).items():
            if tensor is not None:
                recursive_getattr(model, name).data.copy_(tensor.data)
        if agent.replay_buffer is not None:
            kept = vars(agent.replay_buffer).items()
            vars(model.replay_buffer).update({name: value for name, value in kept if name not in ("env", "device")})

    def _restore_state(self, state: RunState, with_envs: bool) -> bool:
        if not with_envs:
            state.restore_without_envs(self.progress.get("afterwards") or self.progress["state"])
            return False
        is_exact, extras = state.restore(self.progress["state"])
        logs.restore_pending(self._model.logger, extras)
        return is_exact
