"""Whether a schedule of the user's is still the one of the saved run.

A call may change such a schedule, so it is only called if something that it can reach differs. It then has to give
the values that SB3 had logged.
"""

from collections.abc import Collection
from types import SimpleNamespace
from typing import Any, TypedDict

import gymnasium as gym
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv
from torch.optim import Optimizer

from vecenv._state.facts import Fact, SavedFacts, differences, saved_facts
from vecenv._state.tasks import TaskAnalysis, task_fingerprinter

#: The settings that may be schedules. SB3 logs each as "train/NAME".
SCHEDULES = "learning_rate", "clip_range", "clip_range_vf", "delta_std"
#: For each of the user's schedules, the facts of all that it can reach.
ScheduleFacts = dict[str, dict[str, Fact]]
# Of the updates from number 2**k to number 2**(k + 1), the values of this many are kept.
_KEPT_IN_A_DOUBLING = 16


class SavedSchedule(TypedDict):
    """Plain data, as a run's folder holds it; see docs/formats.md."""

    facts: SavedFacts
    #: By the progress that remained. None if the model has been updated, and has logged none.
    values: dict[float, float] | None


def is_another_part(value: object) -> bool:
    return issubclass(type(value), BaseAlgorithm | BaseBuffer | BaseCallback | VecEnv | gym.Env)


def own_schedules(model: BaseAlgorithm) -> ScheduleFacts:
    fingerprint = task_fingerprinter(is_another_part)
    tasks = {
        name: TaskAnalysis({"model": SimpleNamespace(**{name: vars(model)[name]})}, is_another_part, fingerprint)
        for name in vars(model).keys() & SCHEDULES
    }
    facts = {name: task.facts for name, task in tasks.items() if task.functions}
    if "learning_rate" in facts:
        # SB3 built the optimizers with the first value. It shows a change that is out of reach, as in `os.environ`.
        optimizers = (getattr(part, "optimizer", None) for part in model.policy.modules())
        rates = [each.defaults.get("lr") for each in optimizers if isinstance(each, Optimizer)]
        facts["learning_rate"]["its first value"] = Fact((fingerprint(rates).digest,), own=False)
    return facts


class ScheduleValues:
    """A sample of what the user's schedules have given."""

    def __init__(self, facts: ScheduleFacts, saved: dict[str, SavedSchedule]) -> None:
        self._facts = facts
        self._values = {name: dict(saved[name]["values"] or {}) if name in saved else {} for name in facts}

    def note(self, model: Any, n_rollouts: int, is_saving: bool) -> None:
        """After an update, while the logger still has its values."""
        for name, values in self._values.items():
            stride = 1 << (n_rollouts // (2 * _KEPT_IN_A_DOUBLING)).bit_length()
            value = model.logger.name_to_value.get(f"train/{name}")
            if n_rollouts and value is not None and (is_saving or n_rollouts % stride == 0):
                values[model._current_progress_remaining] = float(value)

    def to_save(self, model: Any, salt: bytes) -> dict[str, SavedSchedule]:
        return {
            name: {
                "facts": saved_facts(self._facts[name], salt),
                "values": values or (None if model._n_updates else {}),
            }
            for name, values in self._values.items()
        }


def changed_schedules(
    saved: dict[str, SavedSchedule], now: ScheduleFacts, model: BaseAlgorithm, salt: bytes, ignore: Collection[str]
) -> dict[str, str]:
    """How each has changed, by its name for `ignore`."""
    changed = {}
    for name in (saved.keys() & now.keys()).difference(ignore):
        labels, values = ", ".join(differences(saved[name]["facts"], now[name], salt, ignore)), saved[name]["values"]
        if labels and values is None:
            changed[name] = f"{name} may give other values, since it can read {labels}, which changed"
        elif labels and values:
            for remaining, was in values.items():
                if (value := float(vars(model)[name](remaining))) != was:
                    changed[name] = f"{name} gave {was} where it now gives {value}, after a change of {labels}"
                    break
    return changed
