"""Keeps all that a run changes in one process: in the user's modules, the environments there, and further roots."""

import importlib
import random
import sys
from collections.abc import Collection, Mapping
from contextlib import suppress
from types import ModuleType
from typing import Any, TypedDict

import gymnasium as gym
import numpy as np

from vecenv._code.after_import import AfterImport
from vecenv._code.modules import is_own_file, is_own_spec, own_modules
from vecenv._state import changes
from vecenv._state.changes import Change, Section, find_changes
from vecenv._state.code import code_facts
from vecenv._state.entries import Place
from vecenv._state.environments import Extras, KeptEnvironment
from vecenv._state.facts import SavedFacts, changed_by_the_run, differences, saved_facts, state_in
from vecenv._state.generators import global_generators, set_global_generators
from vecenv._state.inventory import Inventory, is_listed
from vecenv._state.outputs.tracking import flush_files
from vecenv._state.reach import Reach
from vecenv._state.sets import INEXACT
from vecenv._state.tasks import task_fingerprinter
from vecenv._state.views import blocks_of

#: The attribute in which an environment or a backend holds the keeper of its latest run, for a later call.
KEPT = "_vecenv_kept"


class SavedProcess(TypedDict):
    """Plain data, as a run's folder holds it; see docs/formats.md."""

    section: Section
    #: Each environment's facts. Those with none of the user's code also have a section for another process.
    tasks: dict[str, SavedFacts]
    portable: dict[str, Section]
    #: Each environment's functions and methods. Runs of earlier releases lack it.
    code: dict[str, SavedFacts]
    modules: list[str]
    generators: dict[str, Any]
    #: The labels of what may have changed and could not be saved.
    lost: list[str]


class Keeper:
    """Add the roots and the environments as the script has built them, and then call `start`."""

    def __init__(self, folder: str, boundaries: tuple[type, ...] = ()) -> None:
        self.folder, self.inventory = folder, Inventory(boundaries)
        self.environments: dict[str, KeptEnvironment] = {}
        self.ignore: Collection[str] = ()
        self.started = self._is_set_up = False
        self._late_imports = AfterImport(is_own_spec, self._note_module)
        self._modules: set[str] = set()
        #: The digests of the changed entries when the last call ended. None before that.
        self._at_the_stop: dict[Place, bytes] | None = None
        generators = {"random": vars(random)["_inst"], "numpy.random": vars(np.random.mtrand)["_rand"]}
        generators["torch.random"] = getattr(sys.modules.get("torch"), "default_generator", None)
        self.inventory.refer_to({f"the generator of {name}": each for name, each in generators.items()})

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()  # it hangs on an environment, whose copies do not need it

    def take_over_from_the_script(self) -> None:
        """In a later call: what has changed since the last one ended is the script's doing."""
        if self._at_the_stop is not None:
            for change in find_changes(self.inventory).with_unknown:
                if not change.built.group and self._at_the_stop.get(change.place) != change.fingerprint.digest:
                    self.inventory.take_as_built(change.built, change.entry)

    def add_modules(self) -> None:
        modules = own_modules()
        script = vars(modules.get("__main__", sys)).get("__file__")
        if script and not is_own_file(script):  # a library's command, such as `python -m pytest`
            del modules["__main__"]
        self._modules |= modules.keys()
        self.inventory.add_roots(modules)

    def _note_module(self, module: ModuleType) -> None:
        self._modules.add(module.__name__)
        self.inventory.add_roots({module.__name__: module})
        self.inventory.walk()
        self.inventory.measure()

    def add_environment(self, env: gym.Env, name: str) -> None:
        """After `start`, this replaces an environment that was restarted."""
        if not (name in self.environments and self.environments[name].env is env):
            self.environments[name] = KeptEnvironment(env, name, self.inventory, self.folder)
            vars(env)[KEPT] = self
        if self.started:
            self.start()

    def start(self) -> None:
        self.inventory.walk()
        self.inventory.measure()
        fingerprint = task_fingerprinter(self.inventory.is_outside)
        for kept in self.environments.values():
            if "task" not in vars(kept):
                kept.task = kept.look(fingerprint)
                kept.code = code_facts(kept.task.functions, kept.members.values())
            if not self._is_set_up or kept.task.may_hide_state:
                kept.start_journal()
        self._late_imports.install()
        self.started = True

    def end_setup(self) -> None:
        """`learn` has set everything up. What that has changed is saved from now on, even if it changes back."""
        self._is_set_up = True
        for change in find_changes(self.inventory).changes:
            if change.how == changes.SET and not (change.built.group or change.is_handle):
                change.built.digests[change.entry] = b""
        fingerprint = task_fingerprinter(self.inventory.is_outside)
        for kept in self.environments.values():
            if not kept.look(fingerprint).may_hide_state:
                kept.stop_journal()

    def stop(self) -> None:
        self._late_imports.remove()
        self.started = self._is_set_up = False
        for kept in self.environments.values():
            kept.stop_journal()
        self._at_the_stop = {each.place: each.fingerprint.digest for each in find_changes(self.inventory).with_unknown}

    def save(self, salt: bytes, extras: Mapping[Any, Any], with_envs: bool = True) -> SavedProcess:
        """:param extras: further values for the same pickle. Those that cannot be saved are left out."""
        inventory, found = self.inventory, find_changes(self.inventory, self.ignore)
        of_tasks, fingerprint = task_fingerprinter(inventory.is_outside), inventory.fingerprinter(found.replaced)
        roots = {each.root for each in inventory.built.values()} - self._modules
        to_save = [
            each
            for each in (*changes.random_weights(inventory, roots), *found.changes)
            if (with_envs or not each.built.group) and not is_listed(each.label, self.ignore)
        ]
        blocks = blocks_of(each.value for each in inventory.built.values())
        extras = {key: value for key, value in extras.items() if fingerprint(value).is_savable}
        lost, reached, tasks, code, portable = found.unknown, set[int](), {}, {}, {}
        for name, kept in self.environments.items():
            now = kept.look(of_tasks)
            reached.update(now.reached)
            lost = [change for change in lost if not kept.covers(change, now)]
            changed = changed_by_the_run(kept.task.facts, now.facts) | kept.changed_earlier
            tasks[name], code[name] = saved_facts(kept.task.facts, salt, changed), saved_facts(kept.code, salt)
            if with_envs:
                own = {("env", name): kept.extras(now, fingerprint)}
                extras |= own
                if not now.has_own_code:
                    its_changes = [each for each in to_save if each.built.group == name]
                    portable[name] = changes.save(inventory, blocks, its_changes, found.replaced, own)[0]
        lost = self._within_reach(lost, roots, reached)
        section, failed = changes.save(inventory, blocks, to_save, found.replaced, extras)
        return {
            "section": section,
            "tasks": tasks,
            "portable": portable,
            "code": code,
            "modules": sorted({root for _, _, root, _ in section["targets"]} & self._modules),
            "generators": global_generators(),
            "lost": list(dict.fromkeys(each.label for each in (*lost, *failed))),
        }

    def _within_reach(self, unknown: list[Change], roots: set[str], of_environments: set[int]) -> list[Change]:
        """A global that cannot be read may have changed only if some part of the run can get at it."""

        def is_idle(change: Change) -> bool:
            looks_the_same = change.built.digests.get(change.entry) == change.fingerprint.digest
            return looks_the_same and change.built.root in self._modules

        if not any(map(is_idle, unknown)):
            return unknown
        noted = (self.inventory.built[root] for root in roots)
        others = Reach(
            {each.path: each.value for each in noted if each.kind and not each.group}, self.inventory.is_outside
        )
        reached = of_environments.union(others.reached)
        return [change for change in unknown if not is_idle(change) or id(change.built.value) in reached]

    def compare(
        self, tasks: Mapping[str, SavedFacts], code: Mapping[str, SavedFacts], salt: bytes
    ) -> dict[str, list[str]]:
        """For each environment, the labels of what makes it another task than the saved one."""
        found = {}
        for name in tasks.keys() & self.environments.keys():
            kept = self.environments[name]
            kept.changed_earlier = state_in(tasks[name])
            found[name] = differences(tasks[name], kept.task.facts, salt, self.ignore, counts_new=name in code)
            if name in code:
                found[name] += differences(code[name], kept.code, salt, self.ignore)
        return found

    def without_a_place(self, sections: list[Section], modules: Collection[str]) -> list[str]:
        """The labels of the saved state for which this script has built nothing."""
        for name in modules:
            with suppress(ImportError):  # the script no longer has it, and so no use for its state
                importlib.import_module(name)
        missing = (label for section in sections for label in changes.without_a_place(self.inventory, section))
        return [label for label in dict.fromkeys(missing) if not is_listed(label, self.ignore)]

    def revert(self) -> None:
        """Undo what this process has done to the environments and, in a later call, to anything."""
        self._revert(find_changes(self.inventory, self.ignore).changes)

    def _revert(self, present: list[Change]) -> None:
        changes.revert([each for each in present if each.built.group or self._at_the_stop is not None])

    def restore(
        self,
        sections: list[Section],
        generators: dict[str, Any] | None,
        left: Collection[str] = (),
        with_envs: bool = True,
    ) -> tuple[dict[str, bool | None], dict[Any, Any]]:
        """Return for each environment whether it is back where it was, or None if it had not begun; and the extras.

        :param left: further labels for which the script's value stands.
        """

        def put_back(revert: bool) -> dict[Any, Any]:
            present = find_changes(self.inventory, self.ignore).changes
            self._revert(present if revert else [])
            extras: dict[Any, Any] = {}
            for section in sections:
                found, written = changes.restore(self.inventory, section, present, (*self.ignore, *left))
                extras |= found
                for path, entry in written:
                    if entry in (digests := self.inventory.built[path].digests):
                        digests[entry] = b""  # it is the run's from now on, whatever its value
            return extras

        extras = put_back(with_envs)
        own: dict[str, Extras] = {name: extras["env", name] for name in self.environments if ("env", name) in extras}
        back = {
            name: None if "not begun" in each else "episode" not in each or self.environments[name].repeat_episode(each)
            for name, each in own.items()
        }
        if any(each.get("episode") for each in own.values()):
            extras = put_back(True)
        for name in own:
            self.environments[name].restore_states(extras["env", name].get("states", {}))
        if generators:
            set_global_generators(generators)
        return back, extras

    flush_files = staticmethod(flush_files)

    def inexact(self) -> set[str]:
        """Why what was put back in this process, since the last question, may not go on as it would have."""
        reasons = set(INEXACT)
        INEXACT.clear()
        return reasons

    def restore_environments(
        self, sections: list[Section], generators: dict[str, Any] | None
    ) -> dict[str, bool | None]:
        """`restore` for a worker, which has no extras to send back."""
        return self.restore(sections, generators)[0]
