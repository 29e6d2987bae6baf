"""Copies of a set that iterate, and `pop`, in the same order as it does, now and after any further change.

That order follows from the set's history: the size of its hash table, the slots that members have left, and where `pop`
stopped. Python has no call that reads or restores these, so this file goes by CPython's `PySetObject`.
"""

import ctypes
import functools
import struct
from collections.abc import Sequence
from ctypes import c_size_t, c_ssize_t, c_void_p
from itertools import starmap
from typing import TypeAlias

AnySet: TypeAlias = set[object] | frozenset[object]
#: The hash in each slot, or None for one that was never used; and the slot at which the next `pop` starts.
Table: TypeAlias = tuple[list[int | None], int]
#: The address of a member, or 0, and its hash.
_Slot: TypeAlias = tuple[int, int]
_SLOT = struct.Struct("nn")
#: The hash in a slot that a member has left.
_VACATED = -1
_allocate = ctypes.PYFUNCTYPE(c_void_p, c_size_t)(("PyMem_Malloc", ctypes.pythonapi))
_free = ctypes.PYFUNCTYPE(None, c_void_p)(("PyMem_Free", ctypes.pythonapi))
_bytes_at = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, c_ssize_t)(("PyBytes_FromStringAndSize", ctypes.pythonapi))


class _Header(ctypes.Structure):
    _fields_ = [(name, c_ssize_t) for name in ("fill", "used", "mask", "table", "hash", "finger")]

    @property
    def has_inline_table(self) -> bool:
        return self.table == ctypes.addressof(self) + ctypes.sizeof(self)

    def slots(self) -> list[_Slot]:
        return list(_SLOT.iter_unpack(_bytes_at(self.table, (self.mask + 1) * _SLOT.size)))


def _header_of(members: AnySet) -> _Header:
    return _Header.from_address(id(members) + object.__basicsize__)


@functools.cache
def _vacated_slot() -> _Slot:
    """Also checks that sets are what this file takes them for, before any address in one is followed."""
    probe: set[object] = {2, 4, 5}
    probe.pop()
    header = _header_of(probe)
    if (header.fill, header.used, header.mask, header.finger) == (3, 2, 7, 3) and header.has_inline_table:
        slots = header.slots()
        if slots[2][1] == _VACATED and slots[3:5] == [(0, 0), (id(4), 4)]:
            return slots[2]
    raise RuntimeError("vecenv cannot save a set exactly on this Python. Use CPython 3.10 to 3.14.")


def table_of(members: AnySet) -> Table:
    _vacated_slot()
    header = _header_of(members)
    return [hashed if address else None for address, hashed in header.slots()], header.finger


def arrange(target: AnySet, in_order: Sequence[object], table: Table) -> None:
    """Give `target`, which holds the very objects `in_order`, that table.

    Nothing happens if they have other hashes here, as texts do unless PYTHONHASHSEED is set. Their order is then
    another one in each launch, resumed or not.
    """
    header, addresses, (hashes, next_pop) = _header_of(target), map(id, in_order), table
    special = {None: (0, 0), _VACATED: _vacated_slot()}
    slots = [special.get(hashed) or (next(addresses, 0), hashed or 0) for hashed in hashes]
    # The same members keep their counts of references, and only change places.
    if {*slots, *special.values()} != {*header.slots(), *special.values()}:
        return
    data = b"".join(starmap(_SLOT.pack, slots))
    if not (new := _allocate(len(data))):
        raise MemoryError
    ctypes.memmove(new, data, len(data))
    old = None if header.has_inline_table else header.table
    header.table, header.mask, header.fill, header.finger = (
        new,
        len(slots) - 1,
        len(slots) - hashes.count(None),
        next_pop,
    )
    _free(old)


def frozen(in_order: Sequence[object], table: Table) -> frozenset[object]:
    """Stored runs name this function."""
    arrange(members := frozenset(in_order), in_order, table)
    return members


def frozen_copy(members: AnySet) -> frozenset[object]:
    return frozen(tuple(members), table_of(members))


def refill(target: set[object], members: frozenset[object]) -> None:
    set.clear(target)
    set.update(target, members)
    arrange(target, tuple(members), table_of(members))
