"""Goes on with a run in checkpoint format 2, which kept only known kinds of state, and each episode's actions."""

import inspect
import io
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.utils import get_latest_run_id
from stable_baselines3.common.vec_env import VecEnv

from vecenv._backends.chain import chain
from vecenv._state import logs
from vecenv._state.generators import set_global_generators
from vecenv.serialize._resuming.earlier.format2_environments import replay, restore_logs
from vecenv.serialize._resuming.earlier.settings import CallWithPlainSettings
from vecenv.serialize._resuming.logs import own_parts, restore_columns
from vecenv.serialize._resuming.saved_call import Progress
from vecenv.serialize._resuming.state import RunState
from vecenv.serialize._resuming.vector_envs import call_on_env, local_envs
from vecenv.wrappers._vec_frame_stack import VecFrameStack, expose_stacks

_ATTRIBUTES, _WEIGHTS = "vecenv.attributes", "vecenv.weights"


class Format2Call(CallWithPlainSettings):
    def __init__(
        self, folder: Path, progress: Progress, model: BaseAlgorithm, callbacks: Sequence[BaseCallback]
    ) -> None:
        counts = {"num_timesteps": progress["model"]["num_timesteps"], "iterations": 0, "seconds": 0}
        counts["total_timesteps"] = float(progress["settings"]["total_timesteps"])
        super().__init__(folder, progress | counts, model, callbacks)

    def tensorboard_folder(self, arguments: dict[str, Any]) -> str | None:
        """This format does not record it, so it is the latest."""
        name = arguments.get("tb_log_name") or inspect.signature(self._model.learn).parameters.get("tb_log_name")
        name, folder = getattr(name, "default", name), self._model.tensorboard_log
        return f"{name}_{get_latest_run_id(folder, str(name)) or 1}" if folder and name else None

    def restore_logs(self) -> set[str]:
        """This format names files by their paths, of which only the ends are compared."""
        model, records = self._model, self.progress["episodes"][0]
        parts = own_parts(model, {"env": model.env})
        files = {name: part for name, part in parts.items() if isinstance(part, io.TextIOWrapper)}
        by_end = {PurePath(path).name: text for path, text in self.progress["logs"].items()}
        saved = {name: by_end.get(PurePath(file.name).name) for name, file in files.items()}
        logs.restore(files, saved)
        restore_columns(model, saved)
        _with_records(model.env, restore_logs, records)
        return set()

    def _restore_state(self, state: RunState, with_envs: bool) -> bool:
        model, progress, replayed = self._model, self.progress, []
        for venv, records in zip(state.venvs.values(), progress["episodes"] if with_envs else ()):
            replayed.append(_with_records(venv, replay, records) or [False])
            if any(replayed[-1]):
                chain(venv)[0]._reset_seeds()
        _restore(model, {name: value for name, value in progress["model"].items() if name != "_total_timesteps"})
        for layer, attributes in zip(chain(model.env)[1:], progress["layers"]):
            _restore(layer, attributes)
            if isinstance(layer, VecFrameStack):
                expose_stacks(layer)
        saved = list(progress["callbacks"])
        for callback in self._callbacks:
            with suppress(ValueError):  # it is new
                _restore(callback, saved.pop([name for name, _ in saved].index(type(callback).__name__))[1])
        if progress["noise"]:
            vars(getattr(model, "actor", model.policy).action_dist).update(progress["noise"])
        if with_envs:
            model._num_timesteps_at_start, logged = model.num_timesteps, progress["logger"]
            if logged.get("name_to_value", {}).keys() == logged["name_to_excluded"].keys():
                _restore(model.logger, logged)
        model.action_space.np_random.bit_generator.state = progress["generators"]["actions"]
        set_global_generators(progress["generators"])
        return with_envs and all(replayed[0])


def _with_records(venv: VecEnv, function: Callable[..., object], records: Sequence[object]) -> list[object]:
    """Call `function(env, record)` beside each environment, if there is a record for each."""
    if len(records) != len(local_envs(venv)):
        return []
    return [call_on_env(venv, index, function, record) for index, record in enumerate(records)]


def _restore(instance: object, state: dict[str, Any]) -> None:
    for name, saved in state.items():
        vars(instance)[name] = _restored(vars(instance).get(name), saved)


def _restored(current: Any, saved: Any) -> object:
    if type(saved) is dict and (_WEIGHTS in saved or _ATTRIBUTES in saved):
        if current is not None and _WEIGHTS in saved:
            current.load_state_dict(saved[_WEIGHTS])
        elif current is not None:
            _restore(current, saved[_ATTRIBUTES])
        return current
    if isinstance(saved, torch.Tensor) and isinstance(current, torch.Tensor) and current.shape == saved.shape:
        current.data.copy_(saved)
        return current
    if type(saved) is list and type(current) is list and len(saved) == len(current):
        return list(map(_restored, current, saved))
    if type(saved) is dict and type(current) is dict:
        return {key: _restored(current.get(key), item) for key, item in saved.items()}
    return saved
