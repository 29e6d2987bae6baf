"""Pickles a model's attributes without the script's secrets. Stock SB3 opens the result.

A schedule such as `lambda left: left * config.get("lr")` is stored by value, and takes along all of `config`.
"""

import argparse
import copy
import functools
import io
import os
import pickle
import types
from collections.abc import Collection, Iterator
from typing import Any

import cloudpickle
import gymnasium as gym
import torch
from stable_baselines3.common.utils import FloatSchedule

from vecenv._modules import is_own
from vecenv._secrets import Secrets
from vecenv._state import contents

WITHHELD = "<withheld by vecenv>"
_MAX_ENTRIES = 1000


class StoredCode:
    """The user's functions that `value` holds, and the variables that those take along."""

    def __init__(self, value: object) -> None:
        self.functions: list[types.FunctionType] = []
        #: Each name and text that their code has, and the dicts and the attributes of the objects that they can read.
        self._mentioned: set[object] = set()
        self._tables: list[dict[Any, object]] = []
        self._variables: list[tuple[str, object]] = []
        self._seen: set[int] = set()
        self._visit(value, is_captured=False)
        self._mentioned.update([each for _, each in self.values_read() if isinstance(each, str)])  # as in `table[name]`

    def _visit(self, value: object, is_captured: bool) -> None:
        if id(value) in self._seen or isinstance(value, torch.nn.Module | gym.Env):
            return
        self._seen.add(id(value))
        parts: Collection[object] = ()
        if type(value) is types.FunctionType and is_own(value):
            parts, is_captured = [each for _, each in self._note_function(value)], True
        elif isinstance(value, functools.partial | types.MethodType | staticmethod | classmethod | property):
            parts, is_captured = contents.parts_of(value), True
        elif isinstance(value, type) and is_own(value):
            parts, is_captured = [*vars(value).values(), *value.__bases__], True
        elif isinstance(value, list | tuple):
            parts = value
        elif isinstance(value, dict):
            self._tables += [value] * is_captured
            parts = value.values()
        elif is_own(type(value)) or isinstance(value, argparse.Namespace | types.SimpleNamespace | FloatSchedule):
            parts, is_captured = [type(value), getattr(value, "__dict__", None)], is_captured or callable(value)
        elif isinstance(value, types.ModuleType) and is_own(value.__name__):
            self._variables += [(name, each) for name, each in vars(value).items() if name in self._mentioned]
        for part in parts if len(parts) <= _MAX_ENTRIES else ():
            self._visit(part, is_captured)

    def _note_function(self, function: types.FunctionType) -> list[tuple[str, object]]:
        codes = list(contents.code_in(function.__code__))
        names = {name for code in codes for name in code.co_names}
        self._mentioned |= names | {each for code in codes for each in _texts_in(code.co_consts)}
        self._mentioned.update(function.__code__.co_varnames)
        cells = zip(function.__code__.co_freevars, function.__closure__ or ())
        variables = [(name, function.__globals__[name]) for name in sorted(names & function.__globals__.keys())]
        variables += [(name, each) for name, cell in cells for each in contents.read(cell).values()]
        variables += [("a default", each) for each in function.__defaults__ or ()]
        variables += (function.__kwdefaults__ or {}).items()
        self.functions.append(function)
        self._variables += variables
        return variables

    def values_read(self) -> list[tuple[str, object]]:
        """The variables, and those of their entries whose names the code has."""
        entries = [(str(k), v) for table in self._tables for k, v in table.items() if k in self._mentioned]
        return [*self._variables, *entries]

    def stand_ins(self) -> dict[int, object]:
        """By `id`, a copy of each table in which a text whose name the code does not have is withheld."""
        found = {}
        for table in self._tables:
            # A table of which no name is read is passed on whole, as in `Conv2d(**options)`, and needs its plain words.
            keeps_words = self._mentioned.isdisjoint(table)
            withheld = {
                name: WITHHELD
                for name, each in table.items()
                if name not in self._mentioned
                and any(not (keeps_words and t.isidentifier() and len(t) < 16) for t in _texts_in([each]))
            }
            if withheld:
                found[id(table)] = stand_in = copy.copy(table)
                stand_in.update(withheld)
        return found  # type: ignore[return-value]


def _texts_in(values: Any) -> Iterator[str]:
    for value in values:
        if type(value) is str:
            yield value
        elif type(value) in (list, tuple, frozenset):
            yield from _texts_in(value)


class _Call:
    """Its pickle calls `function`."""

    def __init__(self, function: object, *arguments: object) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


class _Writer(pickle._Pickler):  # noqa: SLF001 (the one in C does not let a text or a dict be replaced)
    def __init__(self, file: io.BytesIO, stand_ins: dict[int, object], secrets: Secrets) -> None:
        super().__init__(file, 5)
        by_value = cloudpickle.Pickler(io.BytesIO(), 5)
        vars(self).update(reducer_override=by_value.reducer_override, dispatch_table=by_value.dispatch_table)
        self._stand_ins = stand_ins | {id(os.environ): _Call(getattr, os, "environ")}
        self._secrets = secrets

    def save(self, value: object, save_persistent_id: bool = True) -> None:
        if type(value) is str and (parts := self._secrets.split(value)):
            read = [part if isinstance(part, str) else _Call(os.getenv, *part, WITHHELD) for part in parts]
            value = _Call("".join, read)
        super().save(self._stand_ins.get(id(value), value), save_persistent_id)  # type: ignore[misc]


def pickle_without_secrets(value: object, stand_ins: dict[int, object], secrets: Secrets) -> bytes:
    """The value of an environment variable is read again by whoever loads the pickle."""
    _Writer(file := io.BytesIO(), stand_ins, secrets).dump(value)
    return file.getvalue()
