"""`vecenv run`: a program runs as under `python`, but on vecenv's classes."""

import builtins
import os
import pkgutil
import runpy
import sys
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader
from types import ModuleType

from vecenv._installing import PROGRAM, install


def run(program: Sequence[str], fused: bool, profile: bool) -> None:
    """:param program: what would follow `python`: a script or "-m" and a module, and then its arguments."""
    install(fused)
    PROGRAM.profile = profile
    as_module = program[0] == "-m"
    name, *arguments = program[as_module:]
    path, sys.argv[:] = os.path.abspath(name), ["-m" if as_module else name, *arguments]
    is_package = not as_module and pkgutil.get_importer(path) is not None  # a folder or a zip file
    first = os.getcwd() if as_module else path if is_package else os.path.dirname(os.path.realpath(path))
    if getattr(sys.flags, "safe_path", False):
        sys.path[:0] = [first] * is_package
    else:
        sys.path[0] = first
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    if as_module or is_package:
        # The interpreter calls this itself. The public `run_module` would take `__main__` away again at the end.
        vars(runpy)["_run_module_as_main"](name if as_module else "__main__", as_module)
        return
    loader = SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __loader__=loader, __cached__=None)
    exec(loader.source_to_code(loader.get_data(path), path), vars(main))
