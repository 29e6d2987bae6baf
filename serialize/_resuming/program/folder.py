"""A resumed program's folder. It is the checkpoint of the latest save, and `calls/` has those of earlier calls."""

import hashlib
import os
import pickle
import shutil
from pathlib import Path

from stable_baselines3.common.base_class import BaseAlgorithm

from vecenv._files.rows import append_row_if_possible, read_rows
from vecenv._files.writing import remove, replace_file
from vecenv._state.generators import global_generators, set_global_generators
from vecenv.serialize._checkpoint import folder as files
from vecenv.serialize._checkpoint.pieces import PIECES, remove_pieces
from vecenv.serialize._resuming.logs import pieces_in
from vecenv.serialize._resuming.same_call import weights_sample
from vecenv.serialize._resuming.saved_call import Progress, read_progress

CALLS = "calls"
_BUFFER_FILES = files.REPLAY_BUFFER, files.BUFFER_INDEX


def key_of(model: BaseAlgorithm) -> str:
    """Equal for a model and for one that was loaded from its save."""
    return f"{model.num_timesteps} {hashlib.sha256(weights_sample(model).tobytes()).hexdigest()[:16]}"


class ProgramFolder:
    """Calls are numbered from 1."""

    def __init__(self, root: Path) -> None:
        self.root, self.calls = root, root / CALLS
        files.finish_save(root)
        self.latest_save = read_progress(root)
        begun = self.calls / "begun.pkl"
        #: What was noted as the latest call began, if that has not saved yet.
        self.begun: Progress | None = pickle.loads(begun.read_bytes()) if begun.exists() else None
        if self.begun and self.begun["call"] <= self.saved_call:
            self.begun = None
        #: The call that earlier launches have reached.
        self.reached: int = self.begun["call"] if self.begun else self.saved_call

    @property
    def saved_call(self) -> int:
        return self.latest_save.get("call", 1) if self.latest_save else 0  # a run of `resumable_learn` is one call

    def repeat_first_draws(self) -> None:
        """Start the global generators as the first launch did, so that a program without a seed draws the same."""
        if (path := self.calls / "generators.pkl").exists() and self.reached:
            set_global_generators(pickle.loads(path.read_bytes()))
        else:
            replace_file(path, pickle.dumps(global_generators()))

    def find(self, number: int) -> tuple[Path, Progress | None]:
        """The checkpoint of that call, and its progress. A call that ended with an error has none."""
        if number == self.saved_call:
            return self.root, self.latest_save
        return (folder := self.calls / str(number)), read_progress(folder) if number < self.saved_call else None

    def note_origin(self, model: BaseAlgorithm, call: int) -> None:
        """The model is being saved. One that is loaded from that file goes on with this call."""
        append_row_if_possible(self.calls / "origins.jsonl", key_of(model), call)

    def origin_of(self, model: BaseAlgorithm) -> int | None:
        origins = dict(read_rows(self.calls / "origins.jsonl"))
        return origins.get(key_of(model)) if origins else None

    def note_beginning(self, facts: Progress) -> None:
        replace_file(self.calls / "begun.pkl", pickle.dumps(facts))

    def keep_latest(self, with_buffer: bool) -> None:
        """Before another call saves over a finished one."""
        if not (self.latest_save and self.latest_save["finished"]):
            return
        manifest, target = files.read_manifest(self.root), self.calls / str(self.saved_call)
        pieces = manifest.get("pieces", []) if with_buffer else pieces_in(self.latest_save["logs"])
        names = [name for name in manifest["files"] if with_buffer or name not in _BUFFER_FILES]
        shutil.rmtree(target, ignore_errors=True)
        for name in (*(f"{PIECES}/{piece}" for piece in pieces), *names, files.MANIFEST):
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link(self.root / name, target / name)  # a save never changes a file in place
            except OSError:
                shutil.copy(self.root / name, target / name)

    def has_buffer(self, checkpoint: Path) -> bool:
        return any((checkpoint / name).exists() for name in _BUFFER_FILES)

    def drop_buffer(self, number: int) -> None:
        """Once a later call of the same model has saved."""
        if self.has_buffer(folder := self.calls / str(number)) and (saved := read_progress(folder)):
            for name in _BUFFER_FILES:
                remove(folder / name)
            remove_pieces(folder, pieces_in(saved["logs"]))
