"""A short form for the usual step: every environment's info has the same keys, and only scalars.

Such infos travel as one packed table. Against pickling them, that saves 3% of a HalfCheetah step.
"""

import pickle
import struct
from functools import lru_cache
from itertools import chain
from typing import Any

import numpy as np

#: A table's first byte. A pickle's is never this.
MARK = b"T"
_CODES: dict[type, str] = {
    bool: "?", int: "q", float: "d", np.bool_: "?", np.int32: "i", np.int64: "q", np.float32: "f", np.float64: "d",
}  # fmt: skip
_PREFIX = struct.Struct("<cI")  # the mark, and the length of the header that names the columns


class TableWriter:
    """Packs infos, keeping the header for as long as their keys and types stay the same."""

    def __init__(self) -> None:
        self._layout: tuple[list[Any], list[type]] = ([], [])
        self._header = b""
        self._struct: struct.Struct | None = None

    def pack(self, infos: list[Any]) -> bytes | None:
        """Return the table, or None if `infos` do not make one."""
        values = [*chain.from_iterable(map(dict.values, infos))]
        layout = [*chain.from_iterable(infos)], [*map(type, values)]
        if layout != self._layout:
            self._layout, self._struct = layout, None
            keys, kinds = (part[: len(infos[0])] for part in layout)
            plain = all(type(key) is str for key in keys) and all(kind in _CODES for kind in kinds)
            if plain and all(list(info) == keys for info in infos) and layout[1] == kinds * len(infos):
                header = pickle.dumps((keys, kinds))
                self._header = _PREFIX.pack(MARK, len(header)) + header
                self._struct = struct.Struct("=" + "".join(map(_CODES.__getitem__, layout[1])))
        try:
            return self._header + self._struct.pack(*values) if self._struct else None
        except struct.error:  # an integer beyond 64 bits
            return None


@lru_cache(64)
def _columns(header: bytes) -> tuple[list[str], np.dtype, list[tuple[str, Any]]]:
    keys, kinds = pickle.loads(header)
    dtype = np.dtype([(f"c{position}", np.int64 if kind is int else kind) for position, kind in enumerate(kinds)])
    readers = [list if issubclass(kind, np.generic) else np.ndarray.tolist for kind in kinds]
    return keys, dtype, list(zip(dtype.names or (), readers))


def unpack(data: bytes) -> list[dict[str, Any]]:
    """Return the infos in a table, each value in the type that it had."""
    end = _PREFIX.size + _PREFIX.unpack_from(data)[1]
    keys, dtype, readers = _columns(data[_PREFIX.size : end])
    table = np.frombuffer(data, dtype, offset=end)
    return [dict(zip(keys, row)) for row in zip(*[read(table[name]) for name, read in readers])]
