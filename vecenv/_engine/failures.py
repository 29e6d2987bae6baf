"""An environment's exception on its way to the caller, keeping its type."""

import traceback
from contextlib import suppress
from typing import Any

from vecenv._engine.pickling import loads, reply_if_possible


class ContractError(Exception):
    """An environment broke the Gymnasium contract. The message continues "Environment 3 ..."."""

    def __init__(self, message: str, kind: type[Exception] = ValueError) -> None:
        super().__init__(message)
        self.kind = kind


class RemoteTraceback(Exception):
    """Shows the worker's traceback as the cause of the exception raised in the caller."""


class Failure:
    """What environment `index` raised, with the environment named in it."""

    def __init__(self, index: int, moment: str, error: BaseException, subject: str = "environment") -> None:
        self.index = index
        self.place = f"{subject} {index}, during {moment}"
        if isinstance(error, ContractError):
            self.error: BaseException = error.kind(f"Environment {index} {error}")
            self.error.__cause__ = error.__cause__
        else:
            self.error = error
            _label(error, self.place)

    def __getstate__(self) -> dict[str, Any]:
        error = self.error
        return {
            "index": self.index,
            "place": self.place,
            "text": str(error),
            "traceback": "".join(traceback.format_exception(error)),
            "whole": reply_if_possible(error),
            "classes": [reply_if_possible(kind) for kind in type(error).__mro__ if issubclass(kind, BaseException)],
            "attributes": {name: reply_if_possible(value) for name, value in vars(error).items()},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.index, self.place = state["index"], state["place"]
        self.error = _rebuild(state)
        self.error.__cause__ = RemoteTraceback(f"in {self.place}:\n{state['traceback']}")


def _label(error: BaseException, place: str) -> None:
    """Put `place` in the message where the message is plain text, and in a note otherwise."""
    if isinstance(error, OSError) and isinstance(error.strerror, str):
        error.strerror += f" ({place})"
        error.args = (error.errno, error.strerror)
    elif not error.args and not str(error):
        error.args = (f"({place})",)
    elif len(error.args) == 1 and isinstance(error.args[0], str) and error.args[0] == str(error):
        error.args = (f"{error.args[0]} ({place})",)
    if place not in str(error):
        vars(error).setdefault("__notes__", []).append(f"Raised in {place}.")


def _rebuild(state: dict[str, Any]) -> BaseException:
    with suppress(Exception):
        error = loads(state["whole"])
        if str(error) == state["text"]:
            return error
    # It holds something unpicklable, or its __init__ does not take its own args. So skip __init__,
    # and take the nearest class that can be loaded here and can then print itself.
    for pickled in state["classes"]:
        with suppress(Exception):
            kind = loads(pickled)
            error = kind.__new__(kind)
            error.args = (state["text"],)
            for name, value in state["attributes"].items():
                vars(error)[name] = loads(value) if value else None
            str(error)
            return error
    return RuntimeError(state["text"])
