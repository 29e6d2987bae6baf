"""Notes one of the user's modules as soon as it is imported, if that only happens during a run."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from vecenv._state.modules import is_own_file, is_own_module


class LateImports:
    """A finder for `sys.meta_path`, which only adds a call of `note` to the loading of the user's source files."""

    def __init__(self, note: Callable[[ModuleType], None]) -> None:
        self._note = note

    def install(self) -> None:
        if self not in sys.meta_path:
            sys.meta_path.insert(sys.meta_path.index(PathFinder), self)

    def remove(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec, note = PathFinder.find_spec(name, path, target), self._note
        if spec and spec.origin and type(spec.loader) is SourceFileLoader and is_own_file(spec.origin):
            plain = spec.loader

            class Loader(SourceFileLoader):
                def exec_module(self, module: ModuleType) -> None:
                    super().exec_module(module)
                    module.__loader__ = plain
                    vars(module.__spec__)["loader"] = plain
                    if is_own_module(name):
                        note(module)

            spec.loader = Loader(name, spec.origin)
        return spec
