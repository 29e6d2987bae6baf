"""All that some objects can get at: their attributes, their classes' code, and the globals that this code names."""

import io
import os
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from vecenv._code.modules import Owner, is_own, loaded_classes, module_of, owner_of, package_of
from vecenv._code.signatures import arguments_of
from vecenv._state import contents
from vecenv._state.entries import ITEMS, STATE, Contents, spelled
from vecenv._state.handle_values import access_to
from vecenv._state.inventory import label_of
from vecenv._state.kinds import CACHED_FUNCTION, CSV_WRITER, OUTPUTS, PLAIN, Kind, kind_of
from vecenv._state.walking import children, is_client, is_library_object

#: Beside the known libraries, these keep no state outside the objects that they return, but for the global generators.
#: pybind11's module only has the base of native classes, whose own modules count.
_STATELESS = {"", "matplotlib", "networkx", "numba", "PIL", "pybind11_builtins", "pygame", "sklearn", "tqdm", "yaml"}
#: These lead to state in native code, or in another process.
_STATEFUL = {"ale_py", "ctypes", "http", "socket", "sqlite3", "subprocess", "urllib", "xmlrpc"}
#: Gymnasium's families that keep all their state in attributes.
_TRANSPARENT = ("gymnasium.envs.classic_control.", "gymnasium.envs.toy_text.", "gymnasium.envs.mujoco.")
_CODE = type, types.FunctionType, types.ModuleType, types.BuiltinFunctionType, staticmethod, classmethod, property
_MAX_DEPTH, _MAX_ENTRIES = 4, 100


class Reach:
    """Looks at `members`, such as an environment and its wrappers, without running any of their code.

    It goes depth first, and an object gets its label from the first visit. Stored runs have those labels.

    :param is_outside: whether an object is another part of the run, as the model is for an environment.
    """

    def __init__(self, members: Mapping[str, object], is_outside: Callable[[object], bool]) -> None:
        #: All that they reach, by `id`.
        self.reached: dict[int, object] = {id(member): member for member in members.values()}
        #: Each value with its label, and whether it is in the user's code; and the labels of constructors' arguments.
        self.values: list[tuple[str, Any, bool]] = []
        self.arguments: set[str] = set()
        #: The user's functions, and the globals that those name, each as its module and its name.
        self.functions: list[types.FunctionType] = []
        self.globals: list[tuple[types.ModuleType, str]] = []
        self.written_files: set[str] = set()
        #: Whether they may have state that no attribute shows, and whether any of them is the user's code.
        self.may_hide_state = self.has_own_code = False
        self._is_outside = is_outside
        self._names: set[str] = set()
        self._modules: dict[str, types.ModuleType] = {}
        for name, member in members.items():
            self._look_at_member(name, member)
        while unread := self._unread_globals():
            for module, name in unread:
                self._look_at_global(vars(module), name)

    def _unread_globals(self) -> list[tuple[types.ModuleType, str]]:
        """Code that holds a module of the user's may use any name that it has as an attribute of that."""
        modules = (self._modules[name] for name in sorted(self._modules))
        named = ((module, name) for module in modules for name in sorted(self._names & vars(module).keys()))
        return [each for each in named if each not in self.globals]

    def _look_at_member(self, name: str, member: object) -> None:
        kinds = type(member).__mro__
        own = is_own(kinds[0])
        families = (module_of(kind) for kind in kinds if module_of(kind).startswith("gymnasium.envs."))
        self.may_hide_state |= not all(module.startswith(_TRANSPARENT) for module in families)
        self._look_at_class(kinds[0])
        arguments = arguments_of(kinds[0])
        for entry, value in contents.read(member).items():
            self._look(name + spelled(entry), value, own, 1)
            if entry in arguments and type(value) in PLAIN:
                self.arguments.add(name + spelled(entry))

    def _look_at_class(self, kind: type) -> None:
        for base in kind.__mro__:
            self.may_hide_state |= not _is_stateless(module_of(base))
            if is_own(base) and id(base) not in self.reached:
                self.reached[id(base)], self.has_own_code = base, True
                for entry, value in contents.read(base).items():
                    self._look(base.__name__ + spelled(entry), value, True, 1, is_fact=not _is_code(value))

    def _look_at_function(self, function: types.FunctionType) -> None:
        self.has_own_code = True
        self.functions.append(function)
        names = {name for code in contents.code_in(function.__code__) for name in code.co_names}
        self._names |= names
        # A name that is none of its globals may be a module that it imports itself.
        imported = (names - function.__globals__.keys()) & sys.modules.keys()
        self.may_hide_state |= not all(map(_is_stateless, imported))
        for name in sorted(names):
            if name in function.__globals__:
                self._look_at_global(function.__globals__, name)
            for module in (name, f"{function.__globals__.get('__package__')}.{name}"):  # it may import this itself
                if is_own(module):
                    self._modules[module] = sys.modules[module]
        for entry, value in contents.read(function).items():
            if value is not None:
                self._look(function.__qualname__ + spelled(entry), value, False, 1)

    def _look_at_global(self, variables: dict[str, Any], name: str) -> None:
        module = sys.modules.get(variables["__name__"])
        if module and vars(module) is variables:
            if (module, name) in self.globals:
                return
            self.globals.append((module, name))
        if not name.startswith("__"):
            value = variables[name]
            # Another function under the same name is another task, but a helper that has come or gone is not.
            self._look(label_of(f"{variables['__name__']}.{name}"), value, not _is_code(value), 1)

    def _look(self, label: str, value: object, own: bool, depth: int, is_fact: bool = True) -> None:
        kind = kind_of(value)
        if self._is_outside(value) or isinstance(value, contents.GENERATORS):
            return
        if kind is Kind.HANDLE or is_client(value):
            return self._look_at_handle(label, value, own, is_fact)
        first_visit = type(value) not in PLAIN and id(value) not in self.reached
        has_entries = kind is Kind.FILLABLE and not isinstance(value, type | types.FunctionType)
        held = contents.read(value) if has_entries else {}
        by_entry = bool(held) and depth < _MAX_DEPTH and _has_named_entries(value, held)
        if is_fact and not by_entry and not (isinstance(value, gym.Env) and not first_visit):
            self.values.append((label, value, own))
        if isinstance(value, type):
            self._look_at_class(value)
        if not first_visit:
            return
        self.reached[id(value)] = value
        if isinstance(value, types.ModuleType):
            if is_own(value.__name__):
                self._modules[value.__name__] = value
            self.may_hide_state |= not _is_stateless(value.__name__)
        elif isinstance(value, types.FunctionType) and kind is Kind.FILLABLE:
            self._look_at_function(value)
        elif isinstance(value, types.FunctionType | types.BuiltinFunctionType):
            self.may_hide_state |= not _is_stateless(module_of(value))
        elif kind in (Kind.FILLABLE, Kind.OPAQUE) and not isinstance(value, type):
            self._look_at_class(type(value))
        inner_own = own and not (is_library_object(value) or package_of(module_of(type(value))) == "gymnasium")
        if by_entry:
            for entry, part in held.items():
                self._look(label + spelled(entry), part, inner_own, depth + 1, is_fact)
        elif depth < 3 * _MAX_DEPTH:  # only for the code and the handles in it
            for _, child in children(value, {ITEMS: value} if kind is Kind.COMPOUND else held):
                self._look(label, child, own, depth + 1, is_fact=False)

    def _look_at_handle(self, label: str, handle: object, own: bool, is_fact: bool) -> None:
        if isinstance(handle, loaded_classes(*OUTPUTS)):
            return
        if (access := access_to(handle)) and not access.signals:
            self.reached[id(handle)] = handle
            if is_fact:
                self.values.append((label, tuple(contents.read(handle).items()), own))
        elif isinstance(handle, np.memmap):
            if handle.flags.writeable:
                self.written_files.add(os.path.realpath(str(handle.filename)))
            else:
                self.values.append((label, handle, own))
        elif isinstance(handle, io.IOBase) and _only_writes(handle):
            self.written_files.add(os.path.realpath(str(getattr(handle, "name", ""))))
        elif type(handle) is not CSV_WRITER:
            self.reached[id(handle)] = handle
            self.may_hide_state |= not (isinstance(handle, io.IOBase) and STATE in contents.read(handle))


def _is_code(value: object) -> bool:
    return isinstance(value, _CODE) or type(value) is CACHED_FUNCTION


def _is_stateless(module: str) -> bool:
    package = package_of(module)
    is_unknown = owner_of(module) is owner_of(package) is Owner.OTHER_LIBRARY
    return package in _STATELESS or not (package in _STATEFUL or is_unknown)


def _only_writes(file: Any) -> bool:
    return file.closed or not file.readable() or file in (sys.stdin, sys.stdout, sys.stderr)


def _has_named_entries(value: object, held: Contents) -> bool:
    """Whether its entries are few, and have names that give nothing away."""
    if len(held) > _MAX_ENTRIES or contents.is_mujoco(value) or isinstance(value, np.ndarray):
        return False
    names = (entry[0] if isinstance(entry, tuple) else entry for entry in held)
    return all(isinstance(name, str) and is_name(name.strip("<>")) for name in names)


def is_name(key: str) -> bool:
    """Whether a dict's key could be a variable's name. Any other may be a token or an address."""
    return key.isidentifier() and len(key) < 32
