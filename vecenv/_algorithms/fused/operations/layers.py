"""The kernels of linear layers and their activations: forward, and backward by hand."""

import numba
import numpy as np
from numba import types

from vecenv._algorithms.fused.kernels.compiling import Matrix, OutMatrix, OutVector, helper, kernel
from vecenv._algorithms.fused.kernels.native import pointer
from vecenv._algorithms.fused.kernels.product import (
    THEN_RELU,
    TRANSPOSED_A,
    TRANSPOSED_B,
    WRONG_SIZE,
    address,
    multiply,
)
from vecenv._algorithms.fused.kernels.threads import BLOCK, piece_kernel
from vecenv._algorithms.fused.operations.activations import NONE, RELU, TANH, activate, tanh_slope

# A network is a table with one row for each layer, and these columns. `BEFORE` counts the outputs of earlier layers.
N_IN, N_OUT, WEIGHT, BIAS, BEFORE, ACTIVATION, SETTING = range(7)
Table = types.float64[:, ::1]
Count = types.int64
# For so few rows, plain loops are done before a product has packed its operands.
_FEW_ROWS = 4
f32 = np.float32
ZERO, ONE = f32(0), f32(1)


@helper
def _layout(table: np.ndarray, layer: int) -> tuple[int, int, int, int]:
    return int(table[layer, N_IN]), int(table[layer, N_OUT]), int(table[layer, WEIGHT]), int(table[layer, BIAS])


@helper
def _part(work: np.ndarray, table: np.ndarray, n_rows: int, section: int, layer: int) -> np.ndarray:
    """`work` has three sections, with a part for each layer: outputs, slopes, and the gradients of the outputs."""
    start = n_rows * int(section * (table[-1, BEFORE] + table[-1, N_OUT]) + table[layer, BEFORE])
    return work[start : start + n_rows * int(table[layer, N_OUT])]


@helper
def _rows(
    work: np.ndarray, table: np.ndarray, n_rows: int, section: int, layer: int, first: int, last: int
) -> np.ndarray:
    n_out = int(table[layer, N_OUT])
    return _part(work, table, n_rows, section, layer)[first * n_out : last * n_out]


@kernel(OutVector, Table, Matrix, OutVector, Count, Count)
def forward(
    weights: np.ndarray, table: np.ndarray, inputs: np.ndarray, work: np.ndarray, first: int, last: int
) -> None:
    """Take those rows through all layers."""
    n_rows, count, x = len(inputs), last - first, inputs[first:last]
    if inputs.shape[1] != table[0, N_IN]:  # nothing below checks bounds
        raise ValueError(WRONG_SIZE)
    for layer in range(len(table)):
        n_in, n_out, start, bias_start = _layout(table, layer)
        weight = weights[start : start + n_out * n_in].reshape(n_out, n_in)
        flat = _rows(work, table, n_rows, 0, layer, first, last)
        y, bias = flat.reshape(count, n_out), weights[bias_start : bias_start + n_out]
        code, setting = int(table[layer, ACTIVATION]), f32(table[layer, SETTING])
        if n_rows <= _FEW_ROWS or n_out == 1:
            for row in range(count):
                for j in range(n_out):
                    total = ZERO
                    for i in range(n_in):
                        total += x[row, i] * weight[j, i]
                    y[row, j] = total + bias[j] if bias_start >= 0 else total
        else:
            how = TRANSPOSED_B | THEN_RELU if code == RELU else TRANSPOSED_B
            of_bias = address(bias) if bias_start >= 0 else 0
            multiply(address(x), n_in, address(weight), address(y), count, n_out, n_in, how, of_bias, 0)
            code = NONE if code == RELU else code
        slopes, size = _rows(work, table, n_rows, 1, layer, first, last), BLOCK * n_out
        # In the same blocks for any piece, since a loop's last numbers may be rounded otherwise.
        for begin in range(0, len(flat) if code != NONE else 0, size):
            activate(code, setting, flat[begin : begin + size], slopes[begin : begin + size])
        x = y


@kernel(OutVector, Table, Matrix, OutMatrix)
def infer(weights: np.ndarray, table: np.ndarray, inputs: np.ndarray, outputs: np.ndarray) -> int:
    """Return the first row that has a NaN, or -1."""
    n_rows, n_out = outputs.shape
    work = np.empty(2 * n_rows * int(table[-1, BEFORE] + n_out), f32)
    forward(weights, table, inputs, work, 0, n_rows)
    last, bad_row = _part(work, table, n_rows, 0, len(table) - 1), -1
    for row in range(n_rows):
        for j in range(n_out):
            outputs[row, j] = value = last[row * n_out + j]
            bad_row = row if bad_row < 0 and value != value else bad_row
    return bad_row


@kernel(OutVector, Table, OutVector, Matrix, OutMatrix, Count, Count)
def _backward(
    weights: np.ndarray,
    table: np.ndarray,
    work: np.ndarray,
    d_outputs: np.ndarray,
    d_inputs: np.ndarray,
    first: int,
    last: int,
) -> None:
    """Take those rows back through all layers, and on to `d_inputs` unless that is empty."""
    n_rows, count = len(d_outputs), last - first
    for layer in range(len(table) - 1, -1, -1):
        n_in, n_out, start, _ = _layout(table, layer)
        y, slopes = _rows(work, table, n_rows, 0, layer, first, last), _rows(work, table, n_rows, 1, layer, first, last)
        flat = _rows(work, table, n_rows, 2, layer, first, last)
        delta, code = flat.reshape(count, n_out), int(table[layer, ACTIVATION])
        for row in range(count if layer == len(table) - 1 else 0):
            for j in range(n_out):
                delta[row, j] = d_outputs[first + row, j]
        if code == TANH:
            for i in range(len(flat)):
                flat[i] *= tanh_slope(y[i])
        elif code == RELU:
            for i in range(len(flat) if layer == len(table) - 1 else 0):  # the product has done so for any other
                flat[i] *= f32(y[i] > 0)
        elif code != NONE:
            for i in range(len(flat)):
                flat[i] *= slopes[i]
        weight = address(weights[start:])
        if layer:
            below = address(_rows(work, table, n_rows, 2, layer - 1, first, last))
            is_masked = int(table[layer - 1, ACTIVATION]) == RELU
            mask = address(_rows(work, table, n_rows, 0, layer - 1, first, last)) if is_masked else 0
            multiply(address(flat), n_out, weight, below, count, n_in, n_out, 0, 0, mask)
        elif len(d_inputs):
            multiply(address(flat), n_out, weight, address(d_inputs[first:last]), count, n_in, n_out, 0, 0, 0)


@kernel(OutVector, Table, Matrix, OutVector, Count, Count, Count)
def _weight_gradient(
    d_weights: np.ndarray, table: np.ndarray, inputs: np.ndarray, work: np.ndarray, first: int, last: int, layer: int
) -> None:
    """Write the gradients of the weights of those units of a layer, once all rows have gone back."""
    n_rows, (n_in, n_out, start, bias_start) = len(inputs), _layout(table, layer)
    delta, into = _part(work, table, n_rows, 2, layer), d_weights[start + first * n_in :]
    x = _part(work, table, n_rows, 0, layer - 1).reshape(n_rows, n_in) if layer else inputs
    multiply(address(delta[first:]), n_out, address(x), address(into), last - first, n_in, n_rows, TRANSPOSED_A, 0, 0)
    if bias_start >= 0:
        d_bias = d_weights[bias_start + first : bias_start + last]
        for j in range(len(d_bias)):
            d_bias[j] = ZERO
        for row in range(n_rows):
            of_row = delta[row * n_out + first : row * n_out + last]
            for j in range(len(d_bias)):
                d_bias[j] += of_row[j]


@kernel(OutVector, Table, Matrix, OutVector, Matrix, OutVector, OutMatrix)
def whole_backward(
    weights: np.ndarray,
    table: np.ndarray,
    inputs: np.ndarray,
    work: np.ndarray,
    d_outputs: np.ndarray,
    d_weights: np.ndarray,
    d_inputs: np.ndarray,
) -> None:
    """An empty array stands for a gradient that is not wanted."""
    _backward(weights, table, work, d_outputs, d_inputs, 0, len(inputs))
    for layer in range(len(table) if len(d_weights) else 0):
        _weight_gradient(d_weights, table, inputs, work, 0, int(table[layer, N_OUT]), layer)


#: What the pieces of one pass share. The first seven are addresses, of which the last is 0 if it is not wanted.
WEIGHTS, D_WEIGHTS, TABLE, WORK, INPUTS, D_OUTPUTS, D_INPUTS, N_WEIGHTS, N_LAYERS, N_WORK, N_ROWS = range(11)
FORWARD_PIECE, BACKWARD_PIECE = -1, -2


@piece_kernel
def pass_piece(arguments: int, first: int, last: int, layer: int) -> int:
    """:param layer: that of a weight gradient, or else `FORWARD_PIECE` or `BACKWARD_PIECE`."""
    given = numba.carray(pointer(arguments), N_ROWS + 1, np.int64)
    table = numba.carray(pointer(given[TABLE]), (given[N_LAYERS], SETTING + 1), np.float64)
    n_rows, n_in, n_out = given[N_ROWS], int(table[0, N_IN]), int(table[-1, N_OUT])
    weights = numba.carray(pointer(given[D_WEIGHTS if layer >= 0 else WEIGHTS]), given[N_WEIGHTS], f32)
    work = numba.carray(pointer(given[WORK]), given[N_WORK], f32)
    inputs = numba.carray(pointer(given[INPUTS]), (n_rows, n_in), f32)
    if layer == FORWARD_PIECE:
        forward(weights, table, inputs, work, first, last)
    elif layer == BACKWARD_PIECE:
        d_outputs = numba.carray(pointer(given[D_OUTPUTS]), (n_rows, n_out), f32)
        d_inputs = numba.carray(pointer(given[D_INPUTS]), (n_rows if given[D_INPUTS] else 0, n_in), f32)
        _backward(weights, table, work, d_outputs, d_inputs, first, last)
    else:
        _weight_gradient(weights, table, inputs, work, first, last, layer)
    return 0
