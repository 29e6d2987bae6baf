"""SB3 callbacks that write whole checkpoints."""

import re
from collections.abc import Sequence
from contextlib import suppress

from stable_baselines3.common.callbacks import BaseCallback, EvalCallback

from vecenv._files import BadFileError, as_path
from vecenv._types import PathLike
from vecenv.serialize._checkpoint.folder import (
    MANIFEST,
    MODEL,
    check_writable,
    clear_remains,
    read_manifest,
    remove_folder,
)
from vecenv.serialize._checkpoint.layers import IgnoredLayer
from vecenv.serialize._checkpoint.saving import agent_of, save_stable_model, score, write_agent
from vecenv.wrappers._hooks.read_only import read_only


@read_only
class SaveCheckpoints(BaseCallback):
    """Writes `save_path/step_<timesteps>/` every `save_freq` calls of `step()`, as SB3 counts them.

    :param keep_last: how many to keep; None keeps all. Only checkpoints of earlier steps are deleted.
    :param replay_buffer: also save an off-policy model's buffer.
    :param ignore_layers: as for `save_stable_model`.
    """

    def __init__(
        self,
        save_freq: int,
        save_path: PathLike,
        *,
        keep_last: int | None = None,
        replay_buffer: bool = False,
        ignore_layers: Sequence[IgnoredLayer] = (),
    ) -> None:
        super().__init__()
        if save_freq < 1 or (keep_last is not None and keep_last < 1):
            raise ValueError(f"save_freq and keep_last must be at least 1, not {save_freq} and {keep_last}.")
        self.save_freq, self.save_path = save_freq, as_path(save_path)
        self.keep_last, self.replay_buffer, self.ignore_layers = keep_last, replay_buffer, ignore_layers

    def _init_callback(self) -> None:
        clear_old_steps(self)

    def _on_step(self) -> bool:
        if self.n_calls % self.save_freq == 0:
            save_stable_model(
                self.save_path / f"step_{self.num_timesteps}",
                self.model,
                replay_buffer=self.replay_buffer,
                ignore_layers=self.ignore_layers,
            )
            if self.keep_last:
                names = (
                    re.fullmatch(r"step_([1-9]\d*)", path.parent.name) for path in self.save_path.glob(f"*/{MANIFEST}")
                )
                steps = sorted(int(name[1]) for name in names if name and int(name[1]) <= self.num_timesteps)
                for step in steps[: -self.keep_last]:
                    remove_folder(self.save_path / f"step_{step}")
        return True


def clear_old_steps(callback: SaveCheckpoints) -> None:
    """Clear away what a kill left of the callback's saves and deletions."""
    for folder in callback.save_path.glob("step_*") if callback.keep_last else ():
        if re.fullmatch(r"step_[1-9]\d*", folder.name) and folder.is_dir():
            clear_remains(folder)


@read_only
class SaveBestCheckpoint(BaseCallback):
    """Writes a checkpoint of each new best: `EvalCallback(..., callback_on_new_best=SaveBestCheckpoint(path))`.

    A model that has been trained before must beat the score of the checkpoint that is there. A new one replaces it.

    :param ignore_layers: as for `save_stable_model`.
    """

    def __init__(self, save_path: PathLike, *, ignore_layers: Sequence[IgnoredLayer] = ()) -> None:
        super().__init__()
        self.save_path, self.ignore_layers = as_path(save_path), ignore_layers

    def _evaluator(self) -> EvalCallback:
        if not isinstance(self.parent, EvalCallback):
            raise ValueError(
                "SaveBestCheckpoint would save at every step. Pass it to EvalCallback as callback_on_new_best."
            )
        return self.parent

    def _init_callback(self) -> None:
        evaluator = self._evaluator()
        check_writable(self.save_path, [MODEL])
        if self.model.num_timesteps or vars(self.model).get("_n_updates"):
            with suppress(FileNotFoundError, BadFileError):
                if (best := read_manifest(self.save_path).get("score") or {}).get("source") == "evaluation":
                    evaluator.best_mean_reward = max(evaluator.best_mean_reward, best["mean_return"])

    def _on_step(self) -> bool:
        evaluator, agent = self._evaluator(), agent_of(self.save_path, self.model, None, self.ignore_layers)
        agent.score = score(evaluator.last_mean_reward, evaluator.n_eval_episodes, "evaluation")
        write_agent(self.save_path, agent, self.model, with_buffer=False)
        return True
