"""Arrays and tensors that share memory are saved so that they share it again. Their addresses tell which do."""

import bisect
import ctypes
import operator
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from vecenv._state import contents

Reduced = tuple[Any, ...]
_C_DATA = ctypes.Array, ctypes.Structure


class Block(NamedTuple):
    start: int
    end: int
    #: What names it in a pickle, and what keeps these addresses in use.
    owner: object
    memory: object


class Field(NamedTuple):
    """Stands for an array in MuJoCo's memory, of which each access makes a new view."""

    holder: object
    name: str


def blocks_of(built: Iterable[object]) -> list[Block]:
    """The memory of the objects that the next launch has too, by its addresses."""
    found = [Block(*_extent(whole), owner, whole) for each in built for owner, whole in _wholes_in(each)]
    blocks: list[Block] = []
    for block in sorted(found, key=lambda block: (block.start, -block.end)):
        if block.start < block.end and (not blocks or block.start >= blocks[-1].end):
            blocks.append(block)
    return blocks


class Memory:
    """Serves one pickle, and adds the blocks that it meets to those that were `built`."""

    def __init__(self, built: Sequence[Block]) -> None:
        self._blocks, self._built = list(built), {id(each): each for each in built}
        #: Whether a block that was met later had an earlier one inside it, so that the pickle must be made again.
        self.has_merged = False

    def as_view(self, value: Any) -> Reduced | None:
        """Return how to rebuild `value` on another object's memory, or None if it is to be pickled as usual."""
        if type(value) is Field:
            return getattr, tuple(value)
        if type(value) is np.void and not value.dtype.hasobject:  # a row of a table of records
            return operator.getitem, (np.asarray(value), ())
        if not (_may_be_view(value) and (block := self._block_of(value))) or block.owner is value:
            return None
        offset = _first_address(value) - block.start
        if isinstance(value, np.ndarray):
            return view_of, (block.owner, value.shape, value.dtype, offset, value.strides)
        if contents.is_tensor(value):
            return tensor_view_of, (block.owner, tuple(value.shape), value.dtype, offset, value.stride())
        return c_view_of, (block.owner, type(value), offset)

    def _block_of(self, value: object) -> Block | None:
        start, end = _extent(value)
        overlapped = self._blocks[self._places_of(start, end)] if start < end else []
        if len(overlapped) == 1 and overlapped[0].start <= start and end <= overlapped[0].end:
            return overlapped[0]
        for whole in (_whole_of(value), value) if start < end else ():
            if _is_one_block(whole) and (block := self._add(whole)):
                return block
        if overlapped:
            raise ValueError("it shares only a part of its memory with another array")
        return None

    def _add(self, whole: object) -> Block | None:
        """It takes the place of new blocks that lie inside it. None if it overlaps any other."""
        block = Block(*_extent(whole), whole, whole)
        overlapped = self._blocks[places := self._places_of(block.start, block.end)]
        if any(each.start < block.start or each.end > block.end or id(each) in self._built for each in overlapped):
            return None
        self._blocks[places] = [block]
        self.has_merged |= bool(overlapped)
        return block

    def _places_of(self, start: int, end: int) -> slice:
        """Of the blocks that have any of these addresses."""
        first = bisect.bisect(self._blocks, start, key=lambda each: each.end)
        return slice(first, bisect.bisect_left(self._blocks, end, key=lambda each: each.start))


def _may_be_view(value: Any) -> bool:
    if type(value) is np.ndarray:
        return not value.dtype.hasobject
    if contents.is_tensor(value):
        return type(value) is sys.modules["torch"].Tensor and _is_plain_tensor(value) and not value.requires_grad
    return isinstance(value, _C_DATA)


def _is_plain_tensor(tensor: Any) -> bool:
    is_lazy = tensor.is_conj() or tensor.is_neg() or tensor.is_quantized or tensor.is_nested
    return tensor.is_cpu and tensor.layout is sys.modules["torch"].strided and not is_lazy


def _is_one_block(value: Any) -> bool:
    """Whether it has no gaps, and its pickle keeps the order of its bytes."""
    if isinstance(value, np.ndarray):
        return not value.dtype.hasobject and value.flags.forc
    return _is_plain_tensor(value) and value.is_contiguous() if contents.is_tensor(value) else type(value) is bytearray


def _wholes_in(built: object) -> Iterable[tuple[object, object]]:
    """The `owner` and the `memory` of each block that it has."""
    if contents.is_mujoco(built):
        return [(Field(built, str(name)), each) for name, each in contents.read(built).items() if _is_one_block(each)]
    return [(built, built)] if _is_one_block(built) else []


def _whole_of(value: Any) -> object:
    """Return an object that has the memory of `value` and of its other views, without gaps if that can be."""
    if not (contents.is_tensor(value) or isinstance(value, np.ndarray)):
        return _bytes_of(value)
    if contents.is_tensor(value):
        if value.is_contiguous() and value.nbytes == value.untyped_storage().nbytes():
            return value
        return value.new_empty(0, dtype=sys.modules["torch"].uint8).set_(value.untyped_storage())
    whole = base = value
    while (base := getattr(base, "base", None)) is not None:  # `as_strided` puts an object of its own in between
        if contents.is_tensor(base):
            return _whole_of(base)
        whole = base if type(base) is np.ndarray and not base.dtype.hasobject else whole
    return flat if not whole.flags.forc and _extent(flat := whole.ravel("K")) == _extent(whole) else whole


def _first_address(value: Any) -> int:
    if contents.is_tensor(value):
        return value.data_ptr()
    return (value if isinstance(value, np.ndarray) else np.frombuffer(value, np.uint8)).ctypes.data


def _extent(value: Any) -> tuple[int, int]:
    """The address of its first byte, and the one after its last."""
    if not (contents.is_tensor(value) or isinstance(value, np.ndarray)):
        value = np.frombuffer(value, np.uint8)
    start, size = _first_address(value), value.itemsize
    strides = value.strides if isinstance(value, np.ndarray) else [size * each for each in value.stride()]
    if 0 in value.shape:
        return start, start
    reaches = [(length - 1) * stride for length, stride in zip(value.shape, strides)]
    return start + sum(min(each, 0) for each in reaches), start + sum(max(each, 0) for each in reaches) + size


def _bytes_of(whole: Any) -> np.ndarray:
    if contents.is_tensor(whole):
        return whole.detach().reshape(-1).view(sys.modules["torch"].uint8).numpy()
    return whole.ravel("K").view(np.uint8) if isinstance(whole, np.ndarray) else np.frombuffer(whole, np.uint8)


# Stored runs name the functions below.


def view_of(whole: object, shape: tuple[int, ...], dtype: np.dtype, offset: int, strides: tuple[int, ...]) -> object:
    return np.ndarray(shape, dtype, _bytes_of(whole), offset, strides)


def tensor_view_of(whole: object, shape: tuple[int, ...], dtype: Any, offset: int, strides: tuple[int, ...]) -> object:
    raw, torch = _bytes_of(whole)[offset:], sys.modules["torch"]
    return torch.frombuffer(raw, dtype=dtype, count=len(raw) // dtype.itemsize).as_strided(shape, strides)


def c_view_of(whole: object, kind: Any, offset: int) -> object:
    return kind.from_buffer(_bytes_of(whole), offset)
