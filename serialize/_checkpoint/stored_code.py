"""Pickles the script's functions and classes without the settings that they never read.

A schedule such as `lambda left: left * args.lr` is stored by value, and would take along all of `args`, tokens too.
"""

import dis
import io
import itertools
import types
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import cloudpickle

from vecenv._state.contents import code_in

#: How code gets from a variable to a value: the name of an attribute, or `(key,)` for an item, and so on.
_Path = tuple[str | tuple[object], ...]
#: A global, as the `id` of its module's variables and its name; or an enclosing variable, as the `id` of its cell.
_Variable = tuple[int, str]
_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF")


def _variables_of(function: types.FunctionType) -> dict[str, _Variable]:
    names = {name for code in code_in(function.__code__) for name in code.co_names} & function.__globals__.keys()
    cells = zip(function.__code__.co_freevars, function.__closure__ or ())
    return {name: (id(function.__globals__), name) for name in names} | {name: (id(cell), "") for name, cell in cells}


def _uses_in(code: types.CodeType) -> Iterator[tuple[object, _Path]]:
    """Each name that `code` mentions, with what it then looks up there. The empty path is any other use."""
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for position, instruction in enumerate(instructions):
        if instruction.opname in _LOADS:
            yield instruction.argval, tuple(_lookups(instructions[position + 1 :]))
        elif instruction.opname not in ("LOAD_ATTR", "LOAD_CONST") and isinstance(instruction.argval, str):
            yield instruction.argval, ()


def _lookups(instructions: list[dis.Instruction]) -> Iterator[str | tuple[object]]:
    pairs = itertools.pairwise(instructions)
    for first, second in pairs:
        if first.opname == "LOAD_ATTR":
            yield first.argval
        elif first.opname == "LOAD_CONST" and (second.opname == "BINARY_SUBSCR" or second.argrepr == "[]"):
            yield (first.argval,)
            next(pairs, None)
        else:
            return


def _part_of(value: Any, paths: set[_Path]) -> Any:
    """A stand-in with only what `paths` lead to. It is `value` itself unless all go through plain entries."""
    if () in paths or isinstance(value, type | types.ModuleType | types.FunctionType):
        return value
    steps = {step: {path[1:] for path in paths if path[0] == step} for step, *_ in paths}
    if type(value) is dict and all(isinstance(step, tuple) and step[0] in value for step in steps):
        return {step[0]: _part_of(value[step[0]], rest) for step, rest in steps.items()}
    held = vars(value) if type(value).__dictoffset__ else {}
    if all(step in held and not hasattr(getattr(type(value), str(step), None), "__set__") for step in steps):
        return types.SimpleNamespace(**{str(step): _part_of(held[step], rest) for step, rest in steps.items()})
    return value


class _Reader(cloudpickle.Pickler):
    """Notes how the functions that go in by value use their variables."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.paths: dict[_Variable, set[_Path]] = {}

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if type(value) is types.FunctionType and reduced is not NotImplemented:
            variables = _variables_of(value)
            for name, path in (use for code in code_in(value.__code__) for use in _uses_in(code)):
                if name in variables:
                    self.paths.setdefault(variables[name], set()).add(path)
        return reduced


class _Writer(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, paths: dict[_Variable, set[_Path]]) -> None:
        super().__init__(file)
        self._paths = paths
        self._globals: dict[int, dict[str, Any]] = {}
        self._cells: dict[int, types.CellType] = {}

    def _needed(self, variable: _Variable, value: object) -> object:
        return _part_of(value, self._paths.get(variable, {()}))

    def _cell(self, cell: types.CellType) -> types.CellType:
        with suppress(ValueError):  # it is not assigned
            return self._cells.setdefault(id(cell), types.CellType(self._needed((id(cell), ""), cell.cell_contents)))
        return cell

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if type(value) is not types.FunctionType or reduced is NotImplemented:
            return reduced
        if (key := id(value.__globals__)) not in self._globals:
            self._globals[key] = {name: self._needed((key, name), each) for name, each in value.__globals__.items()}
        closure = tuple(map(self._cell, value.__closure__ or ()))
        twin = types.FunctionType(value.__code__, self._globals[key], value.__name__, value.__defaults__, closure)
        for name in ("__module__", "__qualname__", "__doc__", "__kwdefaults__", "__annotations__", "__dict__"):
            setattr(twin, name, getattr(value, name))
        return super().reducer_override(twin)


def pickle_of_code(value: object) -> bytes | None:
    """None if no function in `value` reads a variable."""
    (reader := _Reader()).dump(value)
    if not reader.paths:
        return None
    _Writer(file := io.BytesIO(), reader.paths).dump(value)
    return file.getvalue()
