"""All of a run that lies outside the weights, the replay buffer and the logs, as it is between two rollouts."""

import os
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common import vec_env as sb3
from stable_baselines3.common.callbacks import BaseCallback, ProgressBarCallback
from stable_baselines3.common.save_util import recursive_getattr

from vecenv._backends.backend import Backend
from vecenv._backends.native.vec_env import NativeVecEnv
from vecenv._engine.description import members_of
from vecenv._engine.keeping import contents, environments
from vecenv._engine.keeping.keeper import Difference, Keeper, Owner, Saved
from vecenv._engine.keeping.pickles import print_of
from vecenv._errors import name_envs, warn
from vecenv.serialize._checkpoint.spaces import SpacesOnly
from vecenv.serialize._resuming.vector_envs import each_env, local_envs, unique, venvs_of
from vecenv.wrappers._layer import chain

_MEMORY = "_vecenv_keeper"
_OF_THE_MODEL = {"env", "device", "verbose", "tensorboard_log", "fused", "start_time", "_total_timesteps"}
_OF_THE_MODEL |= {"_logger", "_custom_logger", "replay_buffer", "_vec_normalize_env"}
_OF_THE_MODEL |= {"_feed", "_arrived", "_callback", "_flight", "_collectors"}  # steps in flight are not kept
_OF_A_CALLBACK = {"model", "locals", "globals", "parent"}
_OF_A_LAYER = {"venv", "class_attributes", "metadata", "render_mode", "results_writer", "t_start"}
_OF_A_BACKEND = {_MEMORY, "envs", "env_fns", "metadata", "render_mode", "actions", "keys", "closed", "waiting"}
_OF_A_BACKEND |= {"buf_obs", "buf_rews", "buf_dones", "buf_infos", "observation_space", "action_space"}
_OF_A_BACKEND |= {"_scheduler", "_shard", "_finalizer", "_description", "_engine", "_writers", "t_start", "_everyone"}
_OF_A_BACKEND |= {"_vecenv_recipe", "step_async", "step_wait", "send", "recv"}  # `TimeBreakdown` shadows these


class Restored(NamedTuple):
    #: Whether every training environment is back where it was.
    exact: bool
    extras: dict[str, Any]


class RunState:
    """Notes how the script has built `model`, `callbacks` and their environments, for the run in `folder`."""

    def __init__(self, model: Any, callbacks: Sequence[BaseCallback], folder: Path) -> None:
        self._model, self._run = model, str(folder.resolve())
        self.venvs = venvs_of(model, callbacks)
        owners = {"model": Owner(model, _OF_THE_MODEL)}
        if (buffer := vars(model).get("rollout_buffer")) is not None:  # its arrays are emptied for each rollout
            arrays = [name for name, value in vars(buffer).items() if isinstance(value, np.ndarray | dict)]
            owners["model.rollout_buffer"] = Owner(buffer, [*arrays, "pos", "full", "generator_ready"])
        for callback in callbacks:
            nested = {name for name in ("callback", "callbacks") if _holds_callbacks(vars(callback).get(name))}
            skipped = _OF_A_CALLBACK | nested | ({"pbar"} if isinstance(callback, ProgressBarCallback) else set())
            owners[unique(type(callback).__name__, owners)] = Owner(callback, skipped)
        for name, venv in self.venvs.items():
            owners |= _owners_in(name, venv)
        backend = vars(chain(model.env)[0])
        earlier_run, earlier = backend.get(_MEMORY, (None, None))
        self._keeper = Keeper(owners, self._live(), earlier if earlier_run == self._run else None)
        backend[_MEMORY] = self._run, self._keeper
        live = {**self._live(with_envs=False), **{name: owner.value for name, owner in owners.items()}}
        live = {f"the run's {name}": value for name, value in {**live, "policy": model.policy}.items()}
        self._keeper.refer_to({"what environments refer to": live})  # the books of restarts hold it
        for venv in self.venvs.values():
            each_env(venv, environments.start, lambda _, is_local: (live if is_local else {}, self._run), "keeping")

    def stop(self) -> None:
        for venv in self.venvs.values():
            with suppress(Exception):  # the error that ended the run says more
                each_env(venv, environments.stop, replay_as="keeping")

    def _live(self, with_envs: bool = True) -> dict[str, object]:
        """The objects that are saved in another way, or not at all."""
        model = self._model
        live = {"model.replay_buffer": vars(model).get("replay_buffer"), "logger": vars(model).get("_logger")}
        live |= {f"model.policy.{name}": each for name, each in model.policy.state_dict(keep_vars=True).items()}
        for name, weight in model.policy.named_parameters():  # torch's recurrent layers hold such references
            live[f"weak reference to model.policy.{name}"] = weakref.ref(weight)
        for name in (name for names in model._get_torch_save_params() for name in names):
            value = recursive_getattr(model, name)
            live |= {} if hasattr(value, "forward") else {f"model.{name}": value}
        for number, output in enumerate(getattr(live["logger"], "output_formats", ())):
            live |= {f"logger[{number}]": output, f"logger[{number}].writer": getattr(output, "writer", None)}
        for name, venv in self.venvs.items():
            live[f"backend of {name}"] = chain(venv)[0]
            for index, env in enumerate(local_envs(venv) if with_envs else ()):
                members = members_of(env) if env else ()
                live |= {f"{name}[{index}] member {depth}": member for depth, member in enumerate(members)}
        return live

    def _shared(self) -> list[Any]:
        """Objects in this process that an environment holds, and something else does too."""
        envs = [env for venv in self.venvs.values() for env in local_envs(venv) if env]
        keepers = [self._keeper, *map(environments.keeper_of, envs)] if envs else []
        held = [value for keeper in keepers for value, _ in keeper.reachable()]
        counts = Counter(map(id, held))
        return list({id(value): value for value in held if counts[id(value)] > 1}.values())

    def save(self, extras: dict[Any, Any], with_envs: bool = True) -> tuple[Saved, list[str]]:
        """Return the state, and the names of what could not be saved."""
        self._keeper.refer_to({k: v for k, v in self._live().items() if not self._keeper.name_of(v)})
        shared = [value for value in self._shared() if print_of(value, self._keeper.name_of)] if with_envs else []
        numbers, states, lost = {id(value): number for number, value in enumerate(shared)}, {}, []
        for name, venv in self.venvs.items() if with_envs else ():
            results = each_env(venv, environments.save, lambda _, is_local: (numbers if is_local else None,))
            states[name] = [saved for saved, _ in results]
            lost += [each for _, names in results for each in names]
            if not (results or isinstance(chain(venv)[0], SpacesOnly)):
                lost.append(f"the environments in {type(chain(venv)[0]).__name__}")
        infos = {
            f"reset_infos of {name}": getattr(chain(venv)[0], "reset_infos", []) for name, venv in self.venvs.items()
        }
        saved, own_lost = self._keeper.save({**extras, **infos, "shared": shared}, {})
        return {**saved, "envs": states, "generators": contents.global_generators()}, [*own_lost, *dict.fromkeys(lost)]

    def _saved_envs(self, saved: Saved) -> Iterator[tuple[str, sb3.VecEnv, list[Saved]]]:
        for name, venv in self.venvs.items():
            if (states := saved["envs"].get(name)) and len(states) == len(local_envs(venv)):
                yield name, venv, states

    def warn_of_other_environments(self, saved: Saved, folder: Path) -> None:
        changed: dict[str, tuple[str, list[int]]] = {}
        for _, venv, states in self._saved_envs(saved):
            for index, found in enumerate(each_env(venv, environments.differences, lambda i, _, s=states: (s[i],))):  # type: ignore[misc]
                for each in filter(_is_other_data, found):
                    changed.setdefault(each.name, (_in_words(each), []))[1].append(index)
        if changed:
            listed = [f"{words} in {name_envs(sorted(set(indices)))}" for words, indices in changed.values()]
            warn(
                f"The environments have changed since the run in {folder} began: {'; '.join(listed[:8])}. The saved "
                "model was trained on the old ones. To train anew, use another folder."
            )

    def restore(self, saved: Saved, with_envs: bool) -> Restored:
        self._keeper.refer_to({k: v for k, v in self._live().items() if not self._keeper.name_of(v)})
        differences = self._keeper.differences(saved)
        edited = [each for each in differences if each.changed_by_run and each.is_argument and each.now[0] == "plain"]
        edited = [each for each in edited if not each.name.startswith("model.")]
        left = [each.name for each in edited]
        extras, homeless = self._keeper.restore(saved, [], left)
        outcomes = self._restore_envs(saved, extras["shared"], may_replay=True) if with_envs else {}
        if any(each.replayed for found in outcomes.values() for each in found):
            extras, _ = self._keeper.restore(saved, [], left)  # repeating an episode has changed what is shared
            self._restore_envs(saved, extras["shared"], may_replay=False)
        for name, venv, states in self._saved_envs(saved) if with_envs else ():
            each_env(venv, environments.restore_generators, lambda i, _, s=states: (s[i],))  # type: ignore[misc]
            chain(venv)[0].reset_infos = extras.get(f"reset_infos of {name}") or chain(venv)[0].reset_infos
            homeless += [each for outcome in outcomes[name] for each in outcome.homeless]
            homeless += [name] * (name != "env" and not all(outcome.exact for outcome in outcomes[name]))
        contents.set_global_generators(saved["generators"])
        if unsure := [index for index, each in enumerate(outcomes.get("env", ())) if each.unconfirmed]:
            warn(
                f"All attributes of {name_envs(unsure)} are back, but repeating the episode gave another result. If "
                "it keeps state anywhere else, the run is not exact: give it clone_state() and restore_state(state)."
            )
        if edited:
            warn(f"The script has changed, and its value replaces the run's: {'; '.join(map(_in_words, edited))}.")
        if homeless:
            warn(f"The state of {', '.join(dict.fromkeys(homeless))} could not be put back, and is as it was built.")
        return Restored("env" in outcomes and all(each.exact for each in outcomes["env"]), extras)

    def _restore_envs(self, saved: Saved, shared: list[Any], may_replay: bool) -> dict[str, list[environments.Outcome]]:
        @cache
        def sendable() -> list[Any]:  # for an environment that was in this process, and is in a worker now
            return [each if print_of(each, lambda _: None) else None for each in shared]

        def arguments(name: str, states: list[Saved], index: int, is_local: bool) -> tuple[Any, ...]:
            return states[index], shared if is_local else sendable(), may_replay, name == "env"

        return {
            name: each_env(venv, environments.restore, partial(arguments, name, states))
            for name, venv, states in self._saved_envs(saved)
        }


def _holds_callbacks(value: object) -> bool:
    members = value if isinstance(value, list) else [value]
    return all(isinstance(member, BaseCallback) for member in members)


def _owners_in(name: str, venv: sb3.VecEnv) -> dict[str, Owner]:
    backend, *layers = chain(venv)
    owners: dict[str, Owner] = {}
    for layer in layers:
        owners[unique(f"{type(layer).__name__} of {name}", owners)] = Owner(layer, _OF_A_LAYER)
    if local_envs(venv):
        owners[f"{name} backend"] = Owner(backend, _OF_A_BACKEND)
    if isinstance(backend, Backend) and backend._scheduler.restarts:
        owners[f"{name} restarts"] = Owner(backend._scheduler.restarts, ("_seen", "_born"))
    if isinstance(backend, NativeVecEnv) and local_envs(venv):
        owners[f"{name} vector"] = Owner(backend.envs, _OF_A_BACKEND)
    return owners


def _is_other_data(found: Difference) -> bool:
    """False for a first state, a generator, a moved path, and a global variable such as a command-line option."""
    before, now = (mark[-1] if mark else None for mark in (found.before, found.now))
    if isinstance(before, str) and isinstance(now, str) and os.path.basename(before) == os.path.basename(now):
        return False
    if found.name.endswith("np_random") or (found.in_code and found.now[0] == "plain"):
        return False
    return found.is_argument if found.changed_by_run or found.may_be_random else True


def _in_words(found: Difference) -> str:
    if found.now[:1] == found.before[:1] == ("plain",):
        return f"{found.name} was {found.before[-1]!r:.100} and is now {found.now[-1]!r:.100}"
    return f"{found.name} has other contents"
