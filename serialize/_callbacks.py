"""SB3 callbacks that write whole checkpoints."""

import re
from pathlib import Path

from stable_baselines3.common.callbacks import BaseCallback, EvalCallback

from vecenv._types import PathLike
from vecenv.serialize._folder import MANIFEST, remove_folder
from vecenv.serialize._saving import save_stable_model


class SaveCheckpoints(BaseCallback):
    """Writes `save_path/step_<timesteps>/` every `save_freq` calls of `step()`, as SB3 counts them.

    :param keep_last: how many to keep; None keeps all. Only checkpoints of earlier steps are deleted.
    :param replay_buffer: also save an off-policy model's buffer.
    """

    def __init__(
        self,
        save_freq: int,
        save_path: PathLike,
        *,
        keep_last: int | None = None,
        replay_buffer: bool = False,
    ) -> None:
        super().__init__()
        if save_freq < 1 or (keep_last is not None and keep_last < 1):
            raise ValueError(f"save_freq and keep_last must be at least 1, not {save_freq} and {keep_last}.")
        self.save_freq, self.save_path = save_freq, Path(save_path)
        self.keep_last, self.replay_buffer = keep_last, replay_buffer

    def _on_step(self) -> bool:
        if self.n_calls % self.save_freq == 0:
            save_stable_model(
                self.save_path / f"step_{self.num_timesteps}", self.model, replay_buffer=self.replay_buffer
            )
            if self.keep_last:
                names = (
                    re.fullmatch(r"step_([1-9]\d*)", path.parent.name) for path in self.save_path.glob(f"*/{MANIFEST}")
                )
                steps = sorted(int(name[1]) for name in names if name and int(name[1]) <= self.num_timesteps)
                for step in steps[: -self.keep_last]:
                    remove_folder(self.save_path / f"step_{step}")
        return True


class SaveBestCheckpoint(BaseCallback):
    """Writes a checkpoint of each new best: `EvalCallback(..., callback_on_new_best=SaveBestCheckpoint(path))`."""

    def __init__(self, save_path: PathLike) -> None:
        super().__init__()
        self.save_path = Path(save_path)

    def _init_callback(self) -> None:
        if not isinstance(self.parent, EvalCallback):
            raise ValueError(
                "SaveBestCheckpoint would save at every step. Pass it to EvalCallback as callback_on_new_best."
            )

    def _on_step(self) -> bool:
        save_stable_model(self.save_path, self.model)
        return True
