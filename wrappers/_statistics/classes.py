"""Finds a class that a file names among those that the running program has. Nothing is imported."""

import sys
from collections.abc import Iterator

from vecenv._renamed import current_module
from vecenv._state.modules import is_own_module, module_of


def _family(base: type) -> Iterator[type]:
    yield base
    subclasses: list[type] = type.__subclasses__(base)
    for kind in subclasses:
        yield from _family(kind)


def find_subclass(base: type, module: str, name: str) -> type | None:
    """A class of the script that saved the file may now be in any of the user's modules, or the other way round."""
    named = [kind for kind in dict.fromkeys(_family(base)) if name in (kind.__qualname__, kind.__name__)]
    found = [kind for kind in named if module_of(kind) == current_module(module)]
    if not found:
        found = [kind for kind in named if is_own_module(module_of(kind)) and "__main__" in (module, module_of(kind))]
        if len(set(map(module_of, found))) > 1:
            return None
    # A notebook may have defined it several times.
    current = [kind for kind in found if vars(sys.modules.get(module_of(kind), object)).get(name) is kind]
    return (current or found)[-1] if found else None
