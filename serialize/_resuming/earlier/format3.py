"""Goes on with a run in checkpoint format 3."""

import weakref

from vecenv._backends.chain import chain
from vecenv._data.members import members_of
from vecenv._state.fingerprints import Fingerprinter
from vecenv._state.generators import set_global_generators
from vecenv._state.processes import call
from vecenv.serialize._resuming.earlier import format3_objects
from vecenv.serialize._resuming.earlier.settings import CallWithPlainSettings
from vecenv.serialize._resuming.logs import restore_pending
from vecenv.serialize._resuming.same_call import Start, refuse_changes
from vecenv.serialize._resuming.state import RunState, roots_in, weights_of
from vecenv.serialize._resuming.vector_envs import call_on_env, local_envs, remote_processes


class Format3Call(CallWithPlainSettings):
    def check(self, start: Start, state: RunState, is_over: bool) -> None:
        """It also finds the objects that the save names, among those that the script has built."""
        super().check(start, state, is_over)
        model, saved = self._model, self.progress["state"]
        self._saved = (is_over and self.progress["afterwards"]) or saved
        owners = {"model": model, "model.rollout_buffer": vars(model).get("rollout_buffer"), **state.callbacks}
        live = {**weights_of(model), "logger": vars(model).get("_logger")}
        live |= {f"weak reference to model.policy.{k}": weakref.ref(v) for k, v in model.policy.named_parameters()}
        members: dict[str, object] = {}
        for name, venv in state.venvs.items():
            owners |= roots_in(name, venv)
            live[f"backend of {name}"] = chain(venv)[0]
            for index, env in enumerate(local_envs(venv)):
                members |= {
                    f"{name}[{index}] member {n}": each for n, each in enumerate(members_of(env) if env else ())
                }
        owners = {name: owner for name, owner in owners.items() if owner is not None}
        of_the_run = {f"the run's {name}": each for name, each in {**live, **owners, "policy": model.policy}.items()}
        self._objects = format3_objects.objects_of(self._saved, owners, live | members | of_the_run)
        self._envs = [
            (name, venv, index, each)
            for name, venv in state.venvs.items()
            if len(states := saved["envs"].get(name, ())) == len(local_envs(venv))
            for index, each in enumerate(states)
        ]
        labels = []
        for _, venv, index, each in self._envs:
            shared = of_the_run if local_envs(venv)[index] else {}
            labels += call_on_env(venv, index, format3_objects.find_environment, each, shared)
        refuse_changes(self.folder, {}, labels)

    def _restore_state(self, state: RunState, with_envs: bool) -> bool:
        saved, back = self._saved, dict[tuple[str, int], bool]()
        for may_replay in (True, False) if with_envs else ():  # repeating an episode changes what is shared
            state.keeper.revert()
            for venv in state.venvs.values():
                for indices in remote_processes(venv):
                    call_on_env(venv, indices[0], call, "revert")
            extras = format3_objects.restore(saved, self._objects, [], state.ignore)
            sendable = [each if Fingerprinter()(each).is_savable else None for each in extras["shared"]]
            for name, venv, index, each in self._envs:
                shared = extras["shared"] if local_envs(venv)[index] else sendable
                found = call_on_env(venv, index, format3_objects.restore_environment, each, shared, may_replay)
                back[name, index] = back.get((name, index), True) and found
        if not with_envs:
            format3_objects.restore(saved, self._objects, [], state.ignore)
        else:
            restore_pending(self._model.logger, extras)
            for name, venv in state.venvs.items():
                if infos := extras.get(f"reset_infos of {name}"):
                    chain(venv)[0].reset_infos = infos
        set_global_generators(saved["generators"])
        training = [found for (name, _), found in back.items() if name == "env"]
        return bool(training) and all(training)
