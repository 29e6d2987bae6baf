"""What kernels need and Numba lacks: raw addresses, atomic counters, and BLAS on a part of a matrix.

The functions marked `intrinsic` are called in kernels without their first argument. Each returns its signature, and
what writes its instructions.
"""

import ctypes
import sys
from collections.abc import Callable
from typing import Any

import llvmlite.binding
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import get_cython_function_address, intrinsic

_Definition = tuple[object, Callable[..., object]]
_BYTE, _INT32, _INT64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_POINTER = _BYTE.as_pointer()
_ORDER = "seq_cst"

if sys.platform == "win32":
    _yield = ctypes.windll.kernel32.SwitchToThread
else:
    _yield = ctypes.CDLL(None).sched_yield
llvmlite.binding.add_symbol("vecenv_yield", ctypes.cast(_yield, ctypes.c_void_p).value)
llvmlite.binding.add_symbol("vecenv_sgemm", get_cython_function_address("scipy.linalg.cython_blas", "sgemm"))
#: Offers this core to any other thread that is ready to run.
yield_core = types.ExternalFunction("vecenv_yield", types.int32())


def _counter(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.inttoptr(address, _INT64.as_pointer())


def _of_integers(result: object, count: int, write: Callable[[ir.IRBuilder, Any], object]) -> _Definition:
    return result(*[types.int64] * count), lambda _, builder, __, values: write(builder, values)  # type: ignore[operator]


@intrinsic
def pointer(_: object, address: int) -> _Definition:
    """For `numba.carray`."""
    return _of_integers(types.voidptr, 1, lambda builder, values: builder.inttoptr(values[0], _POINTER))


@intrinsic
def load(_: object, address: int) -> _Definition:
    """Read a counter, and see all that was written before it was last changed."""
    return _of_integers(types.int64, 1, lambda b, values: b.load_atomic(_counter(b, values[0]), _ORDER, 8, typ=_INT64))


@intrinsic
def add(_: object, address: int, amount: int) -> _Definition:
    """Add to a counter, and return what it held."""
    return _of_integers(
        types.int64, 2, lambda b, values: b.atomic_rmw("add", _counter(b, values[0]), values[1], _ORDER)
    )


@intrinsic
def replace_if(_: object, address: int, expected: int, new: int) -> _Definition:
    """Set a counter if it still holds `expected`, and return whether it did."""

    def write(builder: ir.IRBuilder, values: list[ir.Value]) -> ir.Value:
        return builder.extract_value(builder.cmpxchg(_counter(builder, values[0]), *values[1:], _ORDER, _ORDER), 1)

    return _of_integers(types.boolean, 3, write)


@intrinsic
def call(_: object, function: int, arguments: int, first: int, last: int, layer: int) -> _Definition:
    """Call the kernel at the address `function`, which takes the other four and returns an integer."""
    kind = ir.FunctionType(_INT64, [_INT64] * 4).as_pointer()
    return _of_integers(types.int64, 5, lambda b, values: b.call(b.inttoptr(values[0], kind), values[1:]))


@intrinsic
def gemm(
    _: object, a: int, a_stride: int, a_is_transposed: int, b: int, b_stride: int, b_is_transposed: int, c: int,
    c_stride: int, n_rows: int, n_columns: int, n_terms: int,
) -> _Definition:  # fmt: skip
    """`c = a @ b`, for matrices of float32 that are given by their addresses and by the lengths of their rows."""

    def write(builder: ir.IRBuilder, values: list[ir.Value]) -> ir.Value:
        def on_stack(value: ir.Value) -> ir.Value:
            return builder.bitcast(cgutils.alloca_once_value(builder, value), _POINTER)

        def letter(flag: ir.Value) -> ir.Value:
            return on_stack(builder.select(cgutils.is_true(builder, flag), _BYTE(ord("T")), _BYTE(ord("N"))))

        a, b, c = (builder.inttoptr(values[place], _POINTER) for place in (0, 3, 6))
        a_stride, b_stride, c_stride, m, n, k = (
            on_stack(builder.trunc(values[i], _INT32)) for i in (1, 4, 7, 8, 9, 10)
        )
        one, zero = (on_stack(ir.FloatType()(each)) for each in (1, 0))
        sgemm = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(ir.VoidType(), [_POINTER] * 13), "vecenv_sgemm"
        )
        # BLAS has its matrices by columns, so it is asked for the transpose.
        builder.call(
            sgemm, [letter(values[5]), letter(values[2]), n, m, k, one, b, b_stride, a, a_stride, zero, c, c_stride]
        )
        return _INT64(0)

    return _of_integers(types.int64, 11, write)
