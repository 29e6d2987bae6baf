"""Linear layers and their activations: forward, and backward by hand."""

import numpy as np
from numba import types
from torch import nn

from vecenv._algorithms.fused.kernels.compiling import Flag, Matrix, OutMatrix, OutVector, helper, kernel
from vecenv._algorithms.fused.kernels.weights import Weights
from vecenv._algorithms.fused.operations.activations import ACTIVATIONS, NONE, RELU, TANH, activate
from vecenv._algorithms.lean.distributions import nan_error
from vecenv._gate.stock import NotStock
from vecenv._gate.structure import Layers

# A network is a table with one row for each layer, and these columns. `BEFORE` counts the outputs of earlier layers.
N_IN, N_OUT, WEIGHT, BIAS, BEFORE, ACTIVATION, SETTING = range(7)
Table = types.float64[:, ::1]
# For so few rows, plain loops are done before BLAS has packed its operands.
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


@kernel(OutVector, Table, Matrix, OutVector)
def _forward(weights: np.ndarray, table: np.ndarray, inputs: np.ndarray, work: np.ndarray) -> None:
    n_rows, x = len(inputs), inputs
    if inputs.shape[1] != table[0, N_IN]:  # nothing below checks bounds
        raise ValueError("The observations do not have the size that the network takes. Check the spaces.")
    for layer in range(len(table)):
        n_in, n_out, start, bias_start = _layout(table, layer)
        weight, flat = weights[start : start + n_out * n_in].reshape(n_out, n_in), _part(work, table, n_rows, 0, layer)
        y, bias = flat.reshape(n_rows, n_out), weights[bias_start : bias_start + n_out]
        if n_rows <= _FEW_ROWS:
            for row in range(n_rows):
                for j in range(n_out):
                    total = ZERO
                    for i in range(n_in):
                        total += x[row, i] * weight[j, i]
                    y[row, j] = total
        else:
            np.dot(x, weight.T, y)
        for row in range(n_rows if bias_start >= 0 else 0):
            for j in range(n_out):
                y[row, j] += bias[j]
        activate(int(table[layer, ACTIVATION]), f32(table[layer, SETTING]), flat, _part(work, table, n_rows, 1, layer))
        x = y


@kernel(OutVector, Table, Matrix, OutMatrix)
def infer(weights: np.ndarray, table: np.ndarray, inputs: np.ndarray, outputs: np.ndarray) -> int:
    """Return the first row that has a NaN, or -1."""
    n_rows, n_out = outputs.shape
    work = np.empty(2 * n_rows * int(table[-1, BEFORE] + n_out), f32)
    _forward(weights, table, inputs, work)
    last, bad_row = _part(work, table, n_rows, 0, len(table) - 1), -1
    for row in range(n_rows):
        for j in range(n_out):
            outputs[row, j] = value = last[row * n_out + j]
            bad_row = row if bad_row < 0 and value != value else bad_row
    return bad_row


@kernel(OutVector, Table, Matrix, OutVector, Matrix, OutVector, OutMatrix)
def _backward(
    weights: np.ndarray,
    table: np.ndarray,
    inputs: np.ndarray,
    work: np.ndarray,
    d_outputs: np.ndarray,
    d_weights: np.ndarray,
    d_inputs: np.ndarray,
) -> None:
    """Write the gradients of the weights and of the inputs. An empty array stands for one that is not wanted."""
    n_rows = len(inputs)
    for layer in range(len(table) - 1, -1, -1):
        n_in, n_out, start, bias_start = _layout(table, layer)
        y, slopes = _part(work, table, n_rows, 0, layer), _part(work, table, n_rows, 1, layer)
        flat = _part(work, table, n_rows, 2, layer)
        delta, code = flat.reshape(n_rows, n_out), int(table[layer, ACTIVATION])
        for row in range(n_rows if layer == len(table) - 1 else 0):
            for j in range(n_out):
                delta[row, j] = d_outputs[row, j]
        if code == TANH:
            for i in range(len(flat)):
                flat[i] *= ONE - y[i] * y[i]
        elif code == RELU:
            for i in range(len(flat)):
                flat[i] *= f32(y[i] > 0)
        elif code != NONE:
            for i in range(len(flat)):
                flat[i] *= slopes[i]
        if len(d_weights):
            x = _part(work, table, n_rows, 0, layer - 1).reshape(n_rows, n_in) if layer else inputs
            np.dot(delta.T, x, d_weights[start : start + n_out * n_in].reshape(n_out, n_in))
            if bias_start >= 0:
                d_bias = d_weights[bias_start : bias_start + n_out]
                for j in range(n_out):
                    d_bias[j] = ZERO
                for row in range(n_rows):
                    for j in range(n_out):
                        d_bias[j] += delta[row, j]
        if layer or len(d_inputs):
            below = _part(work, table, n_rows, 2, layer - 1).reshape(n_rows, n_in) if layer else d_inputs
            np.dot(delta, weights[start : start + n_out * n_in].reshape(n_out, n_in), below)


@kernel(Matrix, Matrix, Flag)
def product(a: np.ndarray, b: np.ndarray, transpose_a: bool) -> np.ndarray:
    """`a @ b` or `a.T @ b`. NumPy's own would wake a further pool of threads."""
    result = np.empty((a.shape[1] if transpose_a else a.shape[0], b.shape[1]), f32)
    return np.dot(a.T, b, result) if transpose_a else np.dot(a, b, result)


_NO_VECTOR, _NO_MATRIX = np.empty(0, f32), np.empty((0, 0), f32)


class Mlp:
    """Linear layers, each with one activation at most."""

    def __init__(self, layers: Layers, weights: Weights) -> None:
        rows: list[list[float]] = []
        for layer in layers:
            if isinstance(layer, nn.Linear):
                before, (n_out, n_in) = sum(row[N_OUT] for row in rows), layer.weight.shape
                if rows and rows[-1][N_OUT] != n_in:
                    raise NotStock("the sizes of its layers do not fit together")
                bias = -1 if layer.bias is None else weights.claim(layer.bias)
                rows.append([n_in, n_out, weights.claim(layer.weight), bias, before, NONE, 0])
            else:
                code, setting = ACTIVATIONS[type(layer)]
                rows[-1][ACTIVATION:] = code, getattr(layer, setting) if setting else 0
        self._weights, self.table = weights, np.array(rows, np.float64)
        self.n_outputs = int(rows[-1][N_OUT])
        self._width, self._work = int(sum(row[N_OUT] for row in rows)), _NO_VECTOR
        self._outputs = _NO_MATRIX

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        """Return the outputs in a fresh array, and keep nothing."""
        outputs = np.empty((len(inputs), self.n_outputs), f32)
        if (row := infer(self._weights.values, self.table, inputs, outputs)) >= 0:
            raise nan_error(row, len(inputs))
        return outputs

    def forward(self, inputs: np.ndarray) -> np.ndarray:
        """Return the outputs, which the next call overwrites, and keep what `backward` needs."""
        n_rows, self._inputs = len(inputs), inputs
        if n_rows != len(self._outputs):
            self._work = np.empty(3 * n_rows * self._width, f32)
            self._outputs = self._work[: n_rows * self._width][-n_rows * self.n_outputs :].reshape(n_rows, -1)
        _forward(self._weights.values, self.table, inputs, self._work)
        return self._outputs

    def backward(self, d_outputs: np.ndarray, *, to_inputs: bool = False, to_weights: bool = True) -> np.ndarray:
        """Write the gradients of the weights, and with `to_inputs` return that of the latest inputs."""
        d_inputs = np.empty(self._inputs.shape, f32) if to_inputs else _NO_MATRIX
        d_weights = self._weights.gradients if to_weights else _NO_VECTOR
        _backward(self._weights.values, self.table, self._inputs, self._work, d_outputs, d_weights, d_inputs)
        return d_inputs
