"""How one environment is kept: by its own pair of methods, by its attributes, or by repeating its episode."""

from collections.abc import Callable
from types import GeneratorType
from typing import Any

import gymnasium as gym

from vecenv._data.members import by_class_name, members_of
from vecenv._state import logs, refilling
from vecenv._state.changes import Change
from vecenv._state.entries import is_writable
from vecenv._state.facts import Fact
from vecenv._state.fingerprints import Fingerprinter
from vecenv._state.inventory import GROUP_END, Inventory, NotCopied
from vecenv._state.journal import Episode, Journal, journal_of
from vecenv._state.tasks import TaskAnalysis

#: What an environment needs besides its attributes: "states", by member; or the "episode", and what was "before" it.
Extras = dict[str, Any]


def _gives_its_state(member: gym.Env) -> bool:
    return hasattr(type(member), "clone_state") and hasattr(type(member), "restore_state")


class KeptEnvironment:
    """`env`, which has the name `name` in the run, such as "env[3]"."""

    def __init__(self, env: gym.Env, name: str, inventory: Inventory, folder: str) -> None:
        self.env, self.name, self._inventory, self._folder = env, name, inventory, folder
        self.members = by_class_name(members_of(env))
        self._givers = {name: member for name, member in self.members.items() if _gives_its_state(member)}
        #: As the script built it.
        self.task: TaskAnalysis
        self.code: dict[str, Fact]
        #: The labels of the task's facts that earlier launches have seen the run change.
        self.changed_earlier: set[str] = set()
        self._journal: Journal | None = None
        inventory.add_roots({f"{name}{GROUP_END}{label}": member for label, member in self.members.items()})

    def look(self, fingerprint: Fingerprinter) -> TaskAnalysis:
        return TaskAnalysis(self.members, self._inventory.is_outside, fingerprint, self._folder)

    def start_journal(self) -> None:
        if not (self._givers or journal_of(self.env)):
            self._journal = self._journal or Journal(self.env, self.task.globals, self._inventory.is_outside)
            self._journal.start()

    def stop_journal(self) -> None:
        if journal := journal_of(self.env):
            journal.stop()

    def covers(self, unknown: Change, task: TaskAnalysis) -> bool:
        """Whether its own methods or a repetition of its episode bring back what cannot be saved."""
        is_reached = id(unknown.built.value) in task.reached or id(unknown.value) in task.reached
        if not (is_reached or unknown.built.group == self.name):
            return False
        if self._givers or not (journal := journal_of(self.env)):
            return bool(self._givers)
        if isinstance(unknown.value, GeneratorType):  # only one that the episode itself has made
            return not any(each is unknown.value for _, held in journal.before for each in held.values())
        return True

    def extras(self, task: TaskAnalysis, fingerprint: Fingerprinter) -> Extras:
        if self._givers:
            return {"states": {name: _state_of(name, member, fingerprint) for name, member in self._givers.items()}}
        if not task.may_hide_state:
            return {}
        journal = journal_of(self.env)
        episode = journal.episode() if journal else None
        if journal and not journal.has_begun:
            return {"not begun": True}
        if not (journal and episode) or not fingerprint(tuple(episode)).is_savable:
            return {"episode": None}
        before, as_built = [], []
        for holder, held in journal.before:
            built = self._inventory.of(holder)
            if not built and not fingerprint(holder).is_savable:
                continue
            for entry, value in held.items():
                found = fingerprint(value)
                if built and built.digests.get(entry) == found.digest:
                    as_built.append((built.path, entry))
                elif is_writable(entry) and found.is_savable:
                    before.append((holder, entry, value))
        return {"episode": tuple(episode), "before": before, "as built": as_built}

    def repeat_episode(self, extras: Extras) -> bool:
        """Return whether it is back where it was. Its attributes then have to be put back once more."""
        if not (extras["episode"] and (journal := journal_of(self.env))):
            return False
        for path, entry in extras["as built"]:
            built = self._inventory.built.get(path)
            if built and is_writable(entry) and built.entries.get(entry, NotCopied) is not NotCopied:
                refilling.write(built.value, entry, built.entries[entry])
        for holder, entry, value in extras["before"]:
            refilling.write(holder, entry, value)
        return journal.replay(Episode(*extras["episode"]))

    def restore_states(self, states: dict[str, Any]) -> None:
        for name, state in states.items():
            self.members[name].restore_state(state)


def _state_of(name: str, member: Any, fingerprint: Fingerprinter) -> object:
    state = member.clone_state(include_rng=True) if "ale" in vars(member) else member.clone_state()
    if not fingerprint(state).is_savable:
        raise TypeError(f"{name}.clone_state() returned something that cannot be pickled. Return plain data.")
    return state


def with_logs(env: gym.Env, function: Callable[..., object], *args: object) -> object:
    """Call one of the functions in `logs` on the parts of the environment's monitors."""
    return function(logs.monitor_parts("Monitor", members_of(env)), *args)
