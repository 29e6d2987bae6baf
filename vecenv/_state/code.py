"""The code of an environment as facts of its task."""

import functools
import hashlib
import linecache
import sys
from collections.abc import Iterable
from contextlib import suppress
from types import CodeType, FunctionType

from vecenv._digests import Definition, definitions_in, digest_of
from vecenv._state.contents import code_in
from vecenv._state.tasks import Fact


@functools.lru_cache(64)
def _definitions_of(source: str) -> dict[int, tuple[str, Definition]]:
    with suppress(SyntaxError, ValueError):  # a notebook's cell need not be Python
        return definitions_in(source)
    return {}


@functools.cache
def digests_of(code: CodeType) -> tuple[bytes, bytes]:
    """Of what runs on this version of Python; and of the source, which holds on any. A lambda only has the first."""
    parts = [
        (
            each.co_code,
            each.co_names,
            [sorted(map(repr, c)) if type(c) is frozenset else c for c in each.co_consts if type(c) is not CodeType],
        )
        for each in code_in(code)
    ]
    compiled = hashlib.sha256(ascii((sys.version_info[:2], parts)).encode()).digest()
    name, definition = _definitions_of("".join(linecache.getlines(code.co_filename))).get(
        code.co_firstlineno, ("", None)
    )
    return compiled, digest_of("", definition).encode() if definition and name.endswith(code.co_name) else compiled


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
        if not is_generated and function.__name__ not in ("__annotate__", "<lambda>"):
            before = found.get(label, Fact((b"", b""), False)).digests
            digests = tuple(old + new for old, new in zip(before, digests_of(function.__code__)))
            found[label] = Fact(digests, label in overriding)
    return found
