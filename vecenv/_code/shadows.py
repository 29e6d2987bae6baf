"""The one way to stand before a method of one object."""

from collections.abc import Callable


class Shadow:
    """Puts `replacement` into the object's own attributes, where Python finds it before the class's method."""

    def __init__(self, owner: object, name: str, replacement: Callable[..., object]) -> None:
        self._owner, self._name, self._replacement = owner, name, replacement
        self._earlier = vars(owner).get(name)
        vars(owner)[name] = replacement

    def remove(self) -> None:
        """If someone else has replaced the method since, theirs stays."""
        attributes = vars(self._owner)
        if attributes.get(self._name) is self._replacement:
            del attributes[self._name]
            if self._earlier:
                attributes[self._name] = self._earlier
