"""All of a run that lies outside the weights, the replay buffer and the logs, in this process and in its workers."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.save_util import recursive_getattr

from vecenv import _stock as sb3
from vecenv._backends.backend import Backend
from vecenv._backends.chain import chain
from vecenv._backends.native.vec_env import NativeVecEnv
from vecenv._choices import how_to_ignore
from vecenv._code.signatures import arguments_of
from vecenv._data.members import by_class_name, members_of, unique
from vecenv._engine.restarts import KEEPING
from vecenv._errors import warn
from vecenv._state import processes
from vecenv._state.changes import Section
from vecenv._state.inventory import is_listed, label_of
from vecenv._state.keeper import KEPT, Keeper, SavedProcess
from vecenv._state.kinds import PLAIN, count_as_own
from vecenv.serialize._checkpoint.withheld import salted_digest
from vecenv.serialize._resuming.same_call import refusal
from vecenv.serialize._resuming.vector_envs import (
    call_on_env,
    hides_environments,
    local_envs,
    remote_processes,
    venvs_of,
)


class SavedState(TypedDict):
    """Plain data, as a run's folder holds it; see docs/formats.md."""

    #: The caller's, and then each worker's.
    processes: list[SavedProcess]
    #: A salted digest of each plain argument of a callback, as the script gave it.
    arguments: dict[str, str]


class _Worker(NamedTuple):
    venv: sb3.VecEnv
    #: Its first environment, and the names of all.
    first: int
    names: list[str]

    def call(self, method: str, *args: Any) -> Any:
        return call_on_env(self.venv, self.first, processes.call, method, *args)


def weights_of(model: Any) -> dict[str, object]:
    """The objects that the model's archive and its replay buffer hold."""
    found = {"model.replay_buffer": vars(model).get("replay_buffer")}
    found |= {f"model.policy.{name}": each for name, each in model.policy.state_dict(keep_vars=True).items()}
    for name in (name for names in model._get_torch_save_params() for name in names):
        value = recursive_getattr(model, name)
        if not hasattr(value, "forward"):
            found[f"model.{name}"] = value
    return found


def _optimizers_of(weights: dict[str, Any]) -> dict[str, object]:
    """What the model's archive does not hold of each optimizer: its class, and which weights it trains."""
    names = {id(each): name for name, each in weights.items()}
    return {
        name: (type(each), [[names.get(id(weight)) for weight in group["params"]] for group in each.param_groups])
        for name, each in weights.items()
        if isinstance(each, torch.optim.Optimizer)
    }


def roots_in(name: str, venv: sb3.VecEnv) -> dict[str, object]:
    backend, *layers = chain(venv)
    roots: dict[str, object] = {}
    for layer in layers:
        roots[unique(f"{type(layer).__name__} of {name}", roots)] = layer
    if local_envs(venv):
        roots[f"{name} backend"] = backend
    if isinstance(backend, Backend) and backend._scheduler.restarts:
        roots[f"{name} restarts"] = backend._scheduler.restarts
    if isinstance(backend, NativeVecEnv) and local_envs(venv):
        roots[f"{name} vector"] = backend.envs
    return roots


class RunState:
    """Notes how the script has built `model`, `callbacks`, their environments and its modules."""

    def __init__(
        self, model: Any, callbacks: Sequence[BaseCallback], folder: Path, ignore: Collection[str], salt: bytes
    ) -> None:
        self._model, self.folder, self._salt, self.ignore = model, folder, salt, ignore
        self.callbacks = by_class_name(callbacks)
        self.venvs = venvs_of(model, callbacks)
        #: The vector environments that only the script's other objects hold are kept too, but are no part of the task.
        self._kept: dict[str, sb3.VecEnv] = {}
        self._workers: list[_Worker] = []
        self._optimizers: dict[str, object] = {}
        backend, self._run = vars(chain(model.env)[0]), str(folder.resolve())
        earlier: Any = backend.get(KEPT)
        is_later_call = earlier and earlier.folder == self._run and earlier.inventory.path_of(model) == "model"
        self.keeper = earlier if is_later_call else Keeper(self._run, (sb3.VecEnv,))
        backend[KEPT], self.keeper.ignore = self.keeper, ignore

    def start(self) -> None:
        keeper, inventory = self.keeper, self.keeper.inventory
        processes.RUNNING[self._run] = keeper
        envs = [env for venv in self.venvs.values() for env in local_envs(venv) if env]
        count_as_own([*self.callbacks.values(), *(member for env in envs for member in members_of(env))])
        keeper.take_over_from_the_script()
        inventory.refer_to(weights_of(self._model))
        inventory.add_roots({"model": self._model})
        keeper.add_modules()
        inventory.add_roots(self.callbacks)
        found = self.venvs
        while found:
            for name, venv in found.items():
                self._keep(name, venv)
            inventory.walk()
            found = {label_of(path): venv for path, venv in inventory.found.items() if self._is_further(venv)}
        keeper.start()
        self._arguments = {
            f"{name}.{attribute}": salted_digest(repr(value).encode(), self._salt)
            for name, callback in self.callbacks.items()
            for attribute, value in inventory.built[name].entries.items()
            if attribute in arguments_of(type(callback)) and type(value) in PLAIN
        }

    def _is_further(self, venv: sb3.VecEnv) -> bool:
        backend = chain(venv)[0]
        return not (vars(backend).get("closed") or any(backend is chain(each)[0] for each in self._kept.values()))

    def _keep(self, name: str, venv: sb3.VecEnv) -> None:
        if not self._is_further(venv):
            return
        if hides_environments(venv) and not is_listed(name, self.ignore):
            raise ValueError(
                f"The environments in the {type(chain(venv)[0]).__name__} of {name} cannot be reached, so their state "
                "would be lost. Use vecenv.SubprocVecEnv or vecenv.DummyVecEnv. If new episodes will do after a kill, "
                f"pass {how_to_ignore([name])}."
            )
        self._kept[name] = venv
        self.keeper.inventory.add_roots(roots_in(name, venv))
        self.keeper.inventory.refer_to({f"{name} backend": chain(venv)[0]})
        for index, env in enumerate(local_envs(venv)):
            arguments = f"{name}[{index}]", self._run, self.ignore, env is None
            call_on_env(venv, index, processes.keep, *arguments, replay_as=KEEPING)
        self._workers += [_Worker(venv, each[0], [f"{name}[{i}]" for i in each]) for each in remote_processes(venv)]

    def _open_workers(self) -> list[_Worker]:
        return [worker for worker in self._workers if not chain(worker.venv)[0].closed]

    def end_setup(self) -> None:
        self.keeper.end_setup()
        self._optimizers = _optimizers_of(weights_of(self._model))
        for worker in self._open_workers():
            worker.call("end_setup")

    def stop(self) -> None:
        for venv in self._kept.values():
            with suppress(Exception):  # the error that ended the run says more
                for index in range(len(local_envs(venv))):
                    call_on_env(venv, index, processes.stop, self._run, replay_as=KEEPING)
        if keeper := processes.RUNNING.pop(self._run, None):
            keeper.stop()

    def save(self, extras: dict[Any, Any], with_envs: bool = True) -> SavedState:
        self.keeper.inventory.refer_to(weights := weights_of(self._model))
        workers = [worker.call("save", self._salt, {}) for worker in self._open_workers() if with_envs]
        here, now = self.keeper.save(self._salt, extras, with_envs), _optimizers_of(weights)
        here["lost"] += [
            name for name, was in self._optimizers.items() if now.get(name) != was and not is_listed(name, self.ignore)
        ]
        return {"processes": [here, *workers], "arguments": self._arguments}

    def _shares(self, saved: SavedState) -> Iterator[tuple[Any, SavedProcess | None, list[Section]]]:
        """For each process: how to call its keeper, the saved process that it stands for, and all its sections."""
        first, *others = saved["processes"]
        everywhere = {name: each for each in saved["processes"] for name in each["tasks"]}

        def here(method: str, *args: Any) -> Any:
            return getattr(self.keeper, method)(*args)

        calls = [(here, list(self.keeper.environments), first)] + [
            (worker.call, worker.names, next((each for each in others if list(each["tasks"]) == worker.names), None))
            for worker in self._open_workers()
        ]
        for call, names, own in calls:
            moved = [name for name in names if name in everywhere and everywhere[name] is not own]
            if stuck := [name for name in moved if name not in everywhere[name]["portable"]]:
                raise refusal(self.folder, [f"{stuck[0]} ran on another backend, or with another n_workers"])
            sections = [own["section"]] if own else []
            yield call, own, sections + [everywhere[name]["portable"][name] for name in moved]

    def differences(self, saved: SavedState) -> list[str]:
        """The labels of what makes the environments another task than that of the saved run."""
        compared = tuple(f"{name}[" for name in self.venvs)
        tasks = {
            name: facts
            for each in saved["processes"]
            for name, facts in each["tasks"].items()
            if name.startswith(compared)
        }
        code = {name: facts for each in saved["processes"] for name, facts in each.get("code", {}).items()}
        other = self.keeper.compare(tasks, code, self._salt)
        for worker in self._open_workers():
            other |= worker.call(
                "compare", {name: tasks[name] for name in worker.names if name in tasks}, code, self._salt
            )
        return [label for name in sorted(other) for label in other[name]]

    def check_places(self, saved: SavedState) -> None:
        """Raise unless all the saved state can be put back."""
        lost = [label for label in lost_in(saved) if not is_listed(label, self.ignore)]
        for call, own, sections in self._shares(saved):
            lost += call("without_a_place", sections, own["modules"] if own else [])
        if lost := list(dict.fromkeys(lost)):
            raise ValueError(
                f"The run in {self.folder} cannot go on exactly, as the state of {', '.join(lost)} was not saved, or "
                "has no place in this script. If the run does not depend on it, pass "
                f"{how_to_ignore(lost)}, and it is as the script makes it. Otherwise keep it in plain attributes, or "
                "give the environment clone_state() and restore_state(state), and use another folder."
            )

    def _edited_arguments(self, saved: SavedState) -> list[str]:
        return [label for label, digest in saved["arguments"].items() if self._arguments.get(label, digest) != digest]

    def restore_without_envs(self, saved: SavedState) -> None:
        self.keeper.inventory.refer_to(weights_of(self._model))
        here = saved["processes"][0]
        self.keeper.restore([here["section"]], here["generators"], self._edited_arguments(saved), with_envs=False)

    def restore(self, saved: SavedState) -> tuple[bool, dict[Any, Any]]:
        """Return whether every training environment is back where it was, and the extras."""
        self.keeper.inventory.refer_to(weights_of(self._model))
        edited = self._edited_arguments(saved)
        (_, first, sections), *workers = self._shares(saved)
        back: dict[str, bool | None] = {}
        for call, own, worker_sections in workers:
            back |= call("restore_environments", worker_sections, own and own["generators"])
        local, extras = self.keeper.restore(sections, first["generators"] if first else None, edited)
        back |= local
        if others := sorted({name.rpartition("[")[0] for name, each in back.items() if each is False} - {"env"}):
            warn(f"The environments of {', '.join(others)} could not be brought back, so they play new episodes.")
        n_envs = len(local_envs(self._model.env))
        return n_envs > 0 and all(back.get(f"env[{index}]") for index in range(n_envs)), extras

    def flush_files(self, put_back: Collection[str]) -> dict[str, str]:
        modes = self.keeper.flush_files(put_back)
        for worker in self._open_workers():
            modes |= worker.call("flush_files", list(put_back))
        return modes

    def inexact(self) -> set[str]:
        return self.keeper.inexact().union(*(worker.call("inexact") for worker in self._open_workers()))


def lost_in(saved: SavedState) -> list[str]:
    return list(dict.fromkeys(label for each in saved["processes"] for label in each["lost"]))
