"""Lets SB3's own methods run on faster parts, while the model itself stays untouched."""

from typing import Any


class _Forwarded:
    """An attribute that a view reads from its target, unless it has one of its own."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, view: "View", _: type) -> object:
        return getattr(view._target, self._name)


class View:
    """Stands for `target`, except for the attributes that are given here. Assignments go to `target`.

    Only SB3's code is handed a view. Methods that it reaches through one are bound to `target`, so the user's
    overrides, hooks and callbacks see the stock objects.
    """

    def __init__(self, target: object, /, **replacements: object) -> None:
        vars(self).update(replacements, _target=target)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("__"):
            setattr(View, name, _Forwarded(name))  # five times as fast as coming here again
        return getattr(self._target, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._target, name, value)

    def __call__(self, *inputs: object) -> object:
        return self.forward(*inputs)
