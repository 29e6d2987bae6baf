"""The user's code that a run holds, as facts that two launches can compare."""

import ast
import functools
import hashlib
import linecache
import sys
from collections.abc import Iterable
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any

from vecenv._code.digests import definitions_in, digest_of
from vecenv._state.contents import code_in
from vecenv._state.facts import Fact


@functools.lru_cache(64)
def _definitions_of(source: str) -> dict[tuple[int, str], ast.AST]:
    """By their first line and their name. The lambdas of one line count together."""
    found: dict[tuple[int, str], Any] = {}
    with suppress(SyntaxError, ValueError):  # a notebook's cell need not be Python
        found |= {(line, node.name): node for line, (_, node) in definitions_in(source).items()}
        for node in (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Lambda)):
            found.setdefault((node.lineno, "<lambda>"), ast.Tuple([])).elts.append(node)
    return found


@functools.cache
def digests_of(code: CodeType) -> tuple[bytes, bytes]:
    """Of what runs on this version of Python; and of the source, which holds on any."""
    parts = [
        (
            each.co_code,
            each.co_names,
            [sorted(map(repr, c)) if type(c) is frozenset else c for c in each.co_consts if type(c) is not CodeType],
        )
        for each in code_in(code)
    ]
    compiled = hashlib.sha256(ascii((sys.version_info[:2], parts)).encode()).digest()
    definitions = _definitions_of("".join(linecache.getlines(code.co_filename)))
    definition = definitions.get((code.co_firstlineno, code.co_name))
    return compiled, digest_of("", definition).encode() if definition else compiled


def code_facts(functions: Iterable[FunctionType], members: Iterable[object]) -> dict[str, Fact]:
    """A method that has come or gone only counts if it overrides another. Any other changes what calls it, too."""
    kinds = [type(member).__mro__ for member in members]
    overriding = {
        f"{kind.__name__}.{name}"
        for bases in kinds
        for place, kind in enumerate(bases)
        for name in vars(kind)
        if any(name in vars(base) for base in bases[place + 1 :])
    }
    named = ((".".join(each.__qualname__.split("<locals>.")[-1].split(".")[-2:]), each) for each in functions)
    found: dict[str, Fact] = {}
    for label, function in named:
        # What Python has generated, as for a dataclass, differs between its versions.
        is_generated = function.__code__.co_filename == "<string>" and sys.argv[:1] != ["-c"]
        if not is_generated and function.__name__ != "__annotate__":
            before = found.get(label, Fact((b"", b""), False)).digests
            digests = tuple(old + new for old, new in zip(before, digests_of(function.__code__)))
            found[label] = Fact(digests, label in overriding)
    return found
