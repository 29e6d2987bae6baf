"""Formats 2 and 3 have an environment's arguments in plain words, which are still compared but no longer saved."""

from vecenv._backends.chain import chain
from vecenv._engine.description import arguments_from
from vecenv.serialize._checkpoint.environments import description_of, wrapper_names
from vecenv.serialize._resuming.same_call import Start, changed_settings, in_words, refuse_changes, ways_to_spell
from vecenv.serialize._resuming.saved_call import SavedCall
from vecenv.serialize._resuming.state import RunState


class CallWithPlainSettings(SavedCall):
    def check(self, start: Start, state: RunState, is_over: bool) -> None:
        # Format 2 has one spelling of each.
        before = {name: [each] if isinstance(each, str) else each for name, each in self.progress["settings"].items()}
        now = {name: ["its default"] for name in before if name.startswith("env_kwargs[") and "has arguments" in before}
        now |= start.settings
        if environment := description_of(chain(self._model.env)[0]):
            wrappers = zip(wrapper_names(environment), (each["kwargs"] for each in environment["wrappers"]))
            values = {"env_kwargs": environment["kwargs"], "wrappers": list(wrappers)}
            for name, value in arguments_from(environment.get("arguments", {})).items():
                values[f"env_kwargs[{name!r}]"] = value
            now |= {
                name: [in_words(each, spell) for spell in ways_to_spell(self.folder)] for name, each in values.items()
            }
        refuse_changes(self.folder, changed_settings(before, now, state.ignore))
