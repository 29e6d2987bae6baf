"""Finds the texts that may be keys or passwords inside other texts, so that a file can refer to them instead."""

import os
import re
from collections.abc import Hashable, Iterable

_SECRET_NAME = re.compile("key|token|secret|pass|auth|credential|cookie", re.IGNORECASE)
#: A word or a number is a setting, unless its name says otherwise.
_PLAIN_TEXT = re.compile(r"[A-Za-z_ ]*|[-+.\de]*")
#: They are the shell's, and may differ at the next launch for reasons of its own.
_OF_THE_SHELL = re.compile(r"(.*PATH|.*PWD|LANG.*|LC_.*|TERM.*|USER.*|LOGNAME|HOSTNAME|SLURM_.*|PYTEST_.*|VECENV_.*)")
_SHORTEST = 4


def may_be_secret(name: str, text: str) -> bool:
    is_long_enough = len(text) >= (_SHORTEST if _SECRET_NAME.search(name) else 8)
    is_plain = _PLAIN_TEXT.fullmatch(text) and not _SECRET_NAME.search(name)
    return is_long_enough and not is_plain and not os.path.exists(text.replace("\0", ""))


def secret_variables() -> list[tuple[str, str]]:
    """The names and the values of the environment variables that may be secrets."""
    return [(k, v) for k, v in sorted(os.environ.items()) if not _OF_THE_SHELL.fullmatch(k) and may_be_secret(k, v)]


class Secrets:
    """:param sources: pairs of where a text can be found again, and the text. The first source of a text counts."""

    def __init__(self, sources: Iterable[tuple[Hashable, str]]) -> None:
        self._by_start: dict[str, dict[str, Hashable]] = {}
        for source, text in sorted(sources, key=lambda pair: -len(pair[1])):
            self._by_start.setdefault(text[:_SHORTEST], {}).setdefault(text, source)

    def split(self, text: str) -> list[str | tuple[Hashable]] | None:
        """Return its parts, with `(source,)` for each secret. None if it holds none."""
        parts: list[str | tuple[Hashable]] = []
        done = 0
        for start in range(len(text) - _SHORTEST + 1) if self._by_start else ():
            candidates = self._by_start.get(text[start : start + _SHORTEST]) if start >= done else None
            if candidates and (secret := next((each for each in candidates if text.startswith(each, start)), None)):
                parts += [text[done:start], (candidates[secret],)]
                done = start + len(secret)
        return [*parts, text[done:]] if parts else None
