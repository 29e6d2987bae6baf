"""Reads a pickle without importing or calling anything that it names.

The file is first parsed into inert `Node`s. `Builder` then makes objects from those on its allow-list, with
its own code: not even NumPy's `__setstate__` sees the file's bytes.
"""

import io
import math
import mmap
import pickletools
import re
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

#: How much more memory than a file's own size its contents may take.
MAX_BYTES = 256 * 2**20
MAX_OPERATIONS = 500_000
MAX_DEPTH = 32
#: The module and the name of a node that stands for something outside the pickle.
PERSISTENT = "", "persistent id"

# With these, cloudpickle fills in a function or a class.
_STATE_SETTERS = ("_function_setstate", "_class_setstate", "_fill_function", "_rehydrate_skeleton_class")
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_FACTORIES = {f"builtins.{kind.__name__}": kind for kind in (dict, float, int, list, set)}
_LITERALS = re.compile(r"(BIN)?INT[12]?|LONG[14]?|(BIN)?FLOAT|(SHORT_)?(BIN)?(UNICODE|STRING|BYTES)8?|BYTEARRAY8")


class Node:
    """A class or function that the pickle names (`args` is None), or the result of calling one."""

    def __init__(self, module: str, name: str, args: tuple[Any, ...] | None = None) -> None:
        self.module, self.name, self.args = module, name, args
        self.state: Any = None
        self.entries: dict[Any, Any] = {}
        self.elements: list[Any] = []
        #: What was called, which may itself be the result of a call.
        self.callee: Node | None = None

    @property
    def is_class_by_value(self) -> bool:
        """cloudpickle stores a script's class whole, with its code."""
        return self.name == "_make_skeleton_class" and self.callee is not None and self.callee.args is None

    @property
    def class_name(self) -> tuple[str, str]:
        """The module and the name of the class that this is, or is an instance of."""
        if self.callee and self.callee.is_class_by_value:
            return self.callee.class_name
        if self.is_class_by_value and self.args:
            attributes = self.state[0] if isinstance(self.state, tuple) else self.state or {}
            return str(self.args[3].get("__module__") or attributes.get("__module__")), str(self.args[1])
        return self.module, self.name

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"


class NotAllowedError(ValueError):
    """The pickle names a class or function that is not on the allow-list."""


def _operations(stream: Any, size: int) -> Iterator[tuple[Any, Any, int | None]]:
    try:
        yield from pickletools.genops(stream)
    except (ValueError, MemoryError) as error:
        raise ValueError("it is cut short" if stream.tell() >= size else "it is not a pickle, or is damaged") from error


def names_in(data: bytes) -> set[str]:
    """The short strings in a pickle, or in its first part. They include the modules and classes that it names."""
    names: set[str] = set()
    with suppress(ValueError, DeprecationWarning, OverflowError):
        for _, argument, _ in pickletools.genops(data):
            if type(argument) is str and len(argument) < 200:
                names.update(argument.split(" "))
    return names


def parse(data: bytes | mmap.mmap, max_operations: int = MAX_OPERATIONS) -> Any:
    """Return the pickle's value, with a `Node` for each object. Raises `ValueError` for a bad one."""
    stream: Any = data if isinstance(data, mmap.mmap) else io.BytesIO(data)
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}

    def pop_marked() -> list[Any]:
        start = marks.pop()
        items, stack[start:] = stack[start:], []
        return items

    try:
        for count, (opcode, argument, _) in enumerate(_operations(stream, len(data))):
            op = opcode.name
            if count > max_operations:
                raise ValueError(f"it has more than the limit of {max_operations:,} parts")
            if op in ("PROTO", "FRAME", "READONLY_BUFFER"):
                pass
            elif op == "STOP":
                return stack.pop()
            elif op == "MARK":
                marks.append(len(stack))
            elif op in ("MEMOIZE", "PUT", "BINPUT", "LONG_BINPUT"):
                memo[len(memo) if argument is None else argument] = stack[-1]
            elif op in ("GET", "BINGET", "LONG_BINGET"):
                stack.append(memo[argument])
            elif op in _CONSTANTS:
                stack.append(_CONSTANTS[op])
            elif _LITERALS.fullmatch(op):
                stack.append(argument)
            elif op in ("EMPTY_LIST", "EMPTY_DICT", "LIST", "DICT"):
                items = [] if op.startswith("EMPTY") else pop_marked()
                stack.append(items if op.endswith("LIST") else _set_items({}, items))
            elif op in ("EMPTY_SET", "FROZENSET"):
                node = Node("builtins", "frozenset" if op == "FROZENSET" else "set", ())
                node.elements = pop_marked() if op == "FROZENSET" else []
                stack.append(node)
            elif op.startswith("TUPLE"):
                stack.append(tuple(pop_marked() if op == "TUPLE" else [stack.pop() for _ in range(int(op[5]))][::-1]))
            elif op in ("APPEND", "APPENDS", "ADDITEMS"):
                items = [stack.pop()] if op == "APPEND" else pop_marked()
                (stack[-1].elements if isinstance(stack[-1], Node) else stack[-1]).extend(items)
            elif op in ("SETITEM", "SETITEMS"):
                items = [stack.pop(-2), stack.pop()] if op == "SETITEM" else pop_marked()
                _set_items(stack[-1].entries if isinstance(stack[-1], Node) else stack[-1], items)
            elif op in ("GLOBAL", "STACK_GLOBAL"):
                module, name = str(argument).split(" ") if op == "GLOBAL" else (stack.pop(-2), stack.pop())
                if type(module) is not str or type(name) is not str:
                    raise TypeError("a name is not text")
                stack.append(Node(module, name))
            elif op in ("REDUCE", "NEWOBJ", "NEWOBJ_EX"):
                del stack[len(stack) - (op == "NEWOBJ_EX") :]
                args, function = stack.pop(), stack.pop()
                if function.name == "_reconstructor":  # how protocols 0 and 1 spell NEWOBJ
                    function, args = args[0], ()
                if function.name in _STATE_SETTERS and isinstance(args[0], Node):
                    args[0].state = args[1]
                    stack.append(args[0])
                else:
                    stack.append(Node(function.module, function.name, tuple(args)))
                    stack[-1].callee = function
            elif op == "BINPERSID":
                stack.append(Node(*PERSISTENT, (stack.pop(),)))
            elif op == "BUILD":
                state = stack.pop()
                stack[-1].state = state
                if stack[-1].name == "NumpyArrayWrapper":
                    stack[-1].elements = [_read_joblib_array(state, stream)]
            elif op in ("POP", "POP_MARK"):
                if op == "POP":
                    stack.pop()
                else:
                    pop_marked()
            else:
                raise ValueError(f"it uses the pickle operation {op}, which saved models and statistics do not")
    except (LookupError, TypeError, AttributeError, OverflowError, DeprecationWarning) as error:
        raise ValueError("it is not a pickle, or is damaged") from error
    raise ValueError("it is cut short")


def _set_items(target: dict[Any, Any], items: list[Any]) -> dict[Any, Any]:
    for key, value in zip(items[::2], items[1::2]):
        # Hashing a nested tuple can take for ever or overflow the C stack.
        if type(key) is tuple and any(type(part) is tuple for part in key):
            raise ValueError("it has a nested tuple as a dictionary key")
        target[key] = value
    return target


def _read_joblib_array(header: dict[str, Any], stream: Any) -> np.ndarray:
    """joblib writes an array's bytes straight after its header, outside the pickle's own grammar."""
    if header.get("numpy_array_alignment_bytes"):
        stream.read(stream.read(1)[0])
    dtype = dtype_of(header["dtype"])
    data = stream.read(min(count_of(header["shape"]) * dtype.itemsize, 2**62))
    return _array(data, dtype, header["shape"], header["order"] == "F")


def dtype_of(node: Any) -> np.dtype:
    code = node.args[0]
    if node.name != "dtype" or not re.fullmatch(r"b1|[iu][1248]|f[248]", code):
        raise ValueError("it holds an array of something other than numbers")
    return np.dtype((">" if node.state and node.state[1] == ">" else "<") + code)


def count_of(shape: Any) -> int:
    if len(shape) > 32 or any(type(length) is not int or not 0 <= length < 2**32 for length in shape):
        raise ValueError("it holds an array with an impossible shape")
    return math.prod(shape)


def _array(data: Any, dtype: np.dtype, shape: Any, fortran: bool) -> np.ndarray:
    if isinstance(data, Node) and data.name in ("encode", "bytes"):  # how protocol 2 spells bytes
        data = data.args[0] if data.args else b""
    data = data.encode("latin1") if type(data) is str else data
    if len(data) != count_of(shape) * dtype.itemsize:
        raise ValueError("it is cut short, or holds an array whose size does not match its shape")
    array = np.frombuffer(data, dtype).reshape(shape, order="F" if fortran else "C")
    return array.astype(dtype.newbyteorder("="), "C", copy=not array.flags.writeable)


class Builder:
    """Turns parsed values into plain data and arrays. A subclass adds to the allow-list in `build_other`."""

    def __init__(self, file_size: int = 0) -> None:
        self._limit = MAX_BYTES + 2 * file_size
        self._built: dict[int, Any] = {}
        self._keep: list[Any] = []
        self._depth = 0
        self._bytes = 0

    def build(self, value: object) -> Any:
        """Return what `value` stands for. Raises `ValueError` if that is not allowed."""
        if not isinstance(value, Node | dict | list | tuple):
            return value
        if id(value) not in self._built:
            self._depth += 1
            if self._depth > MAX_DEPTH:
                raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
            try:
                self._keep.append(value)
                self._built[id(value)] = built = self._build(value)
            except (LookupError, TypeError, AttributeError, AssertionError, ArithmeticError) as error:
                raise ValueError(f"its {value if isinstance(value, Node) else 'data'} is damaged") from error
            self._depth -= 1
            self._bytes += self.cost_of(value, built)
            if self._bytes > self._limit:
                raise ValueError(f"its arrays are over {MAX_BYTES // 2**20} MiB larger than the file itself")
        return self._built[id(value)]

    def cost_of(self, value: object, built: object) -> int:
        """The memory that `built` takes."""
        return built.nbytes if isinstance(built, np.ndarray) else 0

    def build_other(self, node: Node) -> Any:
        """Build an object that is neither a container nor NumPy's."""
        raise NotAllowedError(f"it names {node}, which is not on the allow-list")

    def _build(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self.build(key): self.build(item) for key, item in value.items()}
        if not isinstance(value, Node):
            return type(value)(self.build(item) for item in value)
        package, args = value.module.partition(".")[0], value.args
        if args is None or (value.callee and value.callee.args is not None):
            return self.build_other(value)
        if value.name == "NumpyArrayWrapper":
            return value.elements[0]
        if package == "numpy":
            if value.name == "_reconstruct" and not isinstance(value.state[4], list):
                _, shape, dtype, fortran, data = value.state
                return _array(data, dtype_of(dtype), shape, fortran)
            if value.name == "_frombuffer":
                array = _array(args[0], dtype_of(args[1]), args[2], args[3] == "F")
                return array.transpose(args[4]).copy() if args[3] == "K" and args[4] else array
            if value.name == "scalar":
                return _array(args[1], dtype_of(args[0]), (), False)[()]
            if value.name == "dtype":
                return dtype_of(value)
            if value.module.startswith("numpy.random") and value.name.endswith("_ctor"):
                return _generator(self, value)
        if (name := str(value).replace("__builtin__", "builtins")) in ("builtins.set", "builtins.frozenset"):
            members = _set_items({}, [x for member in [*(args or [[]])[0], *value.elements] for x in (member, None)])
            return (set if value.name == "set" else frozenset)(self.build(members))
        if name == "collections.OrderedDict":
            return OrderedDict(self.build(_set_items(value.entries, [x for pair in (args or [[]])[0] for x in pair])))
        if name == "collections.defaultdict" and args and str(args[0]) in _FACTORIES:
            return defaultdict(_FACTORIES[str(args[0])], self.build(value.entries))
        if name == "collections.deque":
            return deque(self.build(value.elements), *self.build(args[1:]))
        if name == "collections.Counter" and isinstance(args[0], dict):
            return Counter(self.build(args[0]))
        if name == "builtins.slice":
            return slice(*self.build(args))
        if package == "pathlib" and value.name.endswith("Path"):
            return Path(*self.build(args))
        return self.build_other(value)


def _generator(builder: Builder, node: Node) -> np.random.Generator:
    """NumPy 2 keeps the state, beside the seed, in the bit generator. NumPy 1 keeps it in the generator."""
    state = builder.build(node.state or (node.args or ())[0].state[0])
    if state["bit_generator"] != "PCG64" or node.name != "__generator_ctor":
        return builder.build_other(node)
    generator = np.random.default_rng()
    generator.bit_generator.state = state
    return generator
