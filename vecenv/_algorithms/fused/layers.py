"""Linear layers and their activations: forward, and backward by hand."""

import numpy as np
from numba import types
from torch import nn

from vecenv._algorithms.fused.compiling import Flag, Matrix, OutMatrix, OutVector, helper, kernel
from vecenv._algorithms.fused.weights import Weights
from vecenv._policies.distributions import nan_error
from vecenv._policies.stock import NotStock
from vecenv._policies.structure import Layers

NONE, TANH, RELU, LEAKY_RELU, ELU, GELU, SILU, CLIP = range(8)
#: Each activation's code, and the attribute that holds its setting.
_ACTIVATIONS = {
    nn.Tanh: (TANH, None),
    nn.ReLU: (RELU, None),
    nn.LeakyReLU: (LEAKY_RELU, "negative_slope"),
    nn.ELU: (ELU, "alpha"),
    nn.GELU: (GELU, None),
    nn.SiLU: (SILU, None),
    nn.Hardtanh: (CLIP, "max_val"),
}
# A network is a table with one row for each layer, and these columns. `BEFORE` counts the outputs of earlier layers.
N_IN, N_OUT, WEIGHT, BIAS, BEFORE, ACTIVATION, SETTING = range(7)
Table = types.float64[:, ::1]
# For so few rows, plain loops are done before BLAS has packed its operands.
_FEW_ROWS = 4
f32 = np.float32
ZERO, HALF, ONE = f32(0), f32(0.5), f32(1)
_SATURATED = f32(7.9053111)


# The C library's tanh, exp and erf do not vectorize. These rational functions do, and are right to within a few
# roundings of float32. Their coefficients are those published with the Eigen library.
@helper
def tanh(x: f32) -> f32:
    s = x * x
    p = f32(-8.60467152213735e-11) + s * (f32(2.00018790482477e-13) + s * f32(-2.76076847742355e-16))
    p = f32(6.37261928875436e-04) + s * (f32(1.48572235717979e-05) + s * (f32(5.12229709037114e-08) + s * p))
    q = f32(2.26843463243900e-03) + s * (f32(1.18534705686654e-04) + s * f32(1.19825839466702e-06))
    y = x * (f32(4.89352455891786e-03) + s * p) / (f32(4.89352518554385e-03) + s * q)
    # Exactly 1, whatever the rounding: Adam would turn the slightest slope into full steps.
    return ONE if x > _SATURATED else -ONE if x < -_SATURATED else y


@helper
def _erf(x: f32) -> f32:
    x = f32(4) if x > f32(4) else x
    x = f32(-4) if x < f32(-4) else x
    s = x * x
    p = f32(-2.10102402082508e-06) + s * (f32(2.77068142495902e-08) + s * f32(-2.72614225801306e-10))
    p = f32(-2.95459980854025e-03) + s * (f32(-7.34990630326855e-04) + s * (f32(-5.69250639462346e-05) + s * p))
    q = f32(-1.68282697438203e-03) + s * (f32(-2.13374055278905e-04) + s * f32(-1.45660718464996e-05))
    q = f32(-1.42647390514189e-02) + s * (f32(-7.37332916720468e-03) + s * q)
    return x * (f32(-1.60960333262415e-02) + s * p) / q


@helper
def _expm1(x: f32) -> f32:
    """For x <= 0."""
    t = tanh(HALF * x)
    return (t + t) / (ONE - t)


@helper
def _activate(code: int, setting: f32, y: np.ndarray, slopes: np.ndarray) -> None:
    """Apply an activation in place. Its slopes are kept, except where they follow from its output."""
    if code == TANH:
        for i in range(len(y)):
            y[i] = tanh(y[i])
    elif code == RELU:
        for i in range(len(y)):
            y[i] = ZERO if y[i] < 0 else y[i]
    elif code == LEAKY_RELU:
        for i in range(len(y)):
            slopes[i] = slope = ONE if y[i] > 0 else setting
            y[i] *= slope
    elif code == ELU:
        for i in range(len(y)):
            x = y[i]
            below = setting * _expm1(ZERO if x > 0 else x)
            y[i], slopes[i] = x if x > 0 else below, ONE if x > 0 else below + setting
    elif code == GELU:
        for i in range(len(y)):
            x = y[i]
            share, density = HALF + HALF * _erf(x * f32(0.5**0.5)), (ONE + _expm1(-HALF * x * x)) * f32(0.39894228)
            y[i], slopes[i] = x * share, share + x * density
    elif code == SILU:
        for i in range(len(y)):
            x = y[i]
            share = HALF + HALF * tanh(HALF * x)
            y[i], slopes[i] = x * share, share + x * share * (ONE - share)
    elif code == CLIP:
        for i in range(len(y)):
            x = y[i]
            y[i], slopes[i] = setting if x > setting else -setting if x < -setting else x, f32(abs(x) < setting)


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
        _activate(int(table[layer, ACTIVATION]), f32(table[layer, SETTING]), flat, _part(work, table, n_rows, 1, layer))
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
                code, setting = _ACTIVATIONS[type(layer)]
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


def is_activation(layer: object) -> bool:
    """Whether it is one that the kernels have."""
    if isinstance(layer, nn.Hardtanh) and layer.min_val != -layer.max_val:
        return False
    return type(layer) in _ACTIVATIONS and getattr(layer, "approximate", "none") == "none"
