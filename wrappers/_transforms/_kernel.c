/* The two hot loops of _normalizing.py, with NumPy's operations in NumPy's order, so with the same bits.
 *
 * It is optional: without a compiler the package installs all the same, and uses NumPy. Arrays come through
 * the buffer protocol, so NumPy's headers are not needed. Each function returns None for arguments that it
 * does not handle, and the caller then uses NumPy too.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <math.h>

/* NumPy adds the rows of a matrix one after another, but sums a vector pairwise in blocks. */
#define DEFINE_MOMENTS(T)                                                                              \
    static T pairwise_##T(const T *x, Py_ssize_t n) {                                                  \
        T sum = 0;                                                                                     \
        Py_ssize_t i = 0;                                                                              \
        if (n > 128) {                                                                                 \
            Py_ssize_t half = n / 2 - n / 2 % 8;                                                       \
            return pairwise_##T(x, half) + pairwise_##T(x + half, n - half);                           \
        }                                                                                              \
        if (n >= 8) {                                                                                  \
            T lane[8];                                                                                 \
            for (; i < 8; i++) lane[i] = x[i];                                                         \
            for (; i < n - n % 8; i++) lane[i % 8] += x[i];                                            \
            sum = ((lane[0] + lane[1]) + (lane[2] + lane[3])) + ((lane[4] + lane[5]) + (lane[6] + lane[7])); \
        }                                                                                              \
        for (; i < n; i++) sum += x[i];                                                                \
        return sum;                                                                                    \
    }                                                                                                  \
                                                                                                       \
    /* Writes each feature's mean, and its variance times `rows`. Returns 0 if out of memory. */       \
    static int moments_##T(const T *x, Py_ssize_t rows, Py_ssize_t width, double *mean, double *spread) { \
        T *sums = PyMem_Calloc(2 * width + rows, sizeof(T));                                           \
        if (!sums) return 0;                                                                           \
        T *squares = sums + width, *column = squares + width;                                          \
        if (width == 1) {                                                                              \
            sums[0] = (sums[0] + pairwise_##T(x, rows)) / (T)rows;                                     \
            for (Py_ssize_t i = 0; i < rows; i++) column[i] = (x[i] - sums[0]) * (x[i] - sums[0]);     \
            squares[0] = pairwise_##T(column, rows);                                                   \
        } else {                                                                                       \
            for (const T *row = x; row < x + rows * width; row += width)                               \
                for (Py_ssize_t j = 0; j < width; j++) sums[j] += row[j];                              \
            for (Py_ssize_t j = 0; j < width; j++) sums[j] /= (T)rows;                                 \
            for (const T *row = x; row < x + rows * width; row += width)                               \
                for (Py_ssize_t j = 0; j < width; j++) squares[j] += (row[j] - sums[j]) * (row[j] - sums[j]); \
        }                                                                                              \
        for (Py_ssize_t j = 0; j < width; j++) {                                                       \
            mean[j] = sums[j];                                                                         \
            spread[j] = (T)(squares[j] / (T)rows * (T)rows);                                           \
        }                                                                                              \
        PyMem_Free(sums);                                                                              \
        return 1;                                                                                      \
    }
DEFINE_MOMENTS(float)
DEFINE_MOMENTS(double)

/* `values` of either float type, float64 `mean` and `var` of its trailing shape, and one or two outputs. */
typedef struct {
    Py_buffer view[5];
    int held, single;
    Py_ssize_t rows, width;
} Arrays;

static int has_type(const Py_buffer *view, char code) { return view->format[0] == code && !view->format[1]; }

static int acquire(Arrays *a, PyObject *const *objects, int count) {
    for (a->held = 0; a->held < count; a->held++) {
        int flags = PyBUF_C_CONTIGUOUS | PyBUF_FORMAT | (a->held > 2 ? PyBUF_WRITABLE : 0);
        if (PyObject_GetBuffer(objects[a->held], &a->view[a->held], flags)) {
            PyErr_Clear();
            return 0;
        }
    }
    const Py_buffer *values = &a->view[0];
    a->single = has_type(values, 'f');
    if (!(a->single || has_type(values, 'd')) || !values->len) return 0;
    for (const Py_buffer *part = &a->view[1]; part < &a->view[3]; part++) {
        if (!has_type(part, 'd') || part->ndim > values->ndim || part->len != a->view[1].len) return 0;
        for (int back = 1; back <= part->ndim; back++)
            if (part->shape[part->ndim - back] != values->shape[values->ndim - back]) return 0;
    }
    a->width = a->view[1].len / sizeof(double);
    a->rows = values->len / values->itemsize / a->width;
    return 1;
}

static PyObject *release(Arrays *a, PyObject *result) {
    while (a->held) PyBuffer_Release(&a->view[--a->held]);
    return PyErr_Occurred() ? NULL : Py_NewRef(result);
}

/* update(batch, mean, var, new_mean, new_var, count): whether the new statistics are finite. */
static PyObject *update(PyObject *module, PyObject *const *args, Py_ssize_t n_args) {
    Arrays a = {.held = 0};
    double before = n_args == 6 ? PyFloat_AsDouble(args[5]) : 0;
    if (n_args != 6 || PyErr_Occurred() || !acquire(&a, args, 5) || a.view[0].ndim != a.view[1].ndim + 1 ||
        a.view[3].len != a.view[1].len || a.view[4].len != a.view[1].len)
        return release(&a, Py_None);
    const double *mean = a.view[1].buf, *var = a.view[2].buf, rows = (double)a.rows, total = before + rows;
    double *new_mean = a.view[3].buf, *new_var = a.view[4].buf;
    int finite = 1;
    if (!(a.single ? moments_float(a.view[0].buf, a.rows, a.width, new_mean, new_var)
                   : moments_double(a.view[0].buf, a.rows, a.width, new_mean, new_var)))
        return release(&a, Py_None);
    for (Py_ssize_t j = 0; j < a.width; j++) {
        double gap = new_mean[j] - mean[j];
        new_mean[j] = mean[j] + gap * rows / total;
        new_var[j] = (var[j] * before + new_var[j] + gap * gap * before * rows / total) / total;
        finite &= isfinite(new_var[j]) != 0;
    }
    return release(&a, finite ? Py_True : Py_False);
}

/* standardize(values, mean, var, float32_out, epsilon, clip): True. */
static PyObject *standardize(PyObject *module, PyObject *const *args, Py_ssize_t n_args) {
    Arrays a = {.held = 0};
    double epsilon = n_args == 6 ? PyFloat_AsDouble(args[4]) : 0, clip = n_args == 6 ? PyFloat_AsDouble(args[5]) : 0;
    if (n_args != 6 || PyErr_Occurred() || !(clip > 0) || !acquire(&a, args, 4) ||
        a.view[3].len != a.rows * a.width * (Py_ssize_t)sizeof(float)) {
        PyErr_Clear(); /* such as a clip that is an array */
        return release(&a, Py_None);
    }
    const double *mean = a.view[1].buf, *var = a.view[2].buf;
    double *std = PyMem_Malloc(a.width * sizeof(double));
    if (!std) return release(&a, Py_None);
    float *out = a.view[3].buf;
    for (Py_ssize_t j = 0; j < a.width; j++) std[j] = sqrt(var[j] + epsilon);
    for (Py_ssize_t start = 0; start < a.rows * a.width; start += a.width)
        for (Py_ssize_t j = 0; j < a.width; j++) {
            double value = a.single ? ((float *)a.view[0].buf)[start + j] : ((double *)a.view[0].buf)[start + j];
            value = (value - mean[j]) / std[j];
            out[start + j] = (float)(value < -clip ? -clip : value > clip ? clip : value);
        }
    PyMem_Free(std);
    return release(&a, Py_True);
}

static PyMethodDef methods[] = {
    {"update", (PyCFunction)(void (*)(void))update, METH_FASTCALL, NULL},
    {"standardize", (PyCFunction)(void (*)(void))standardize, METH_FASTCALL, NULL},
    {NULL},
};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernel", NULL, 0, methods};

PyMODINIT_FUNC PyInit__kernel(void) { return PyModuleDef_Init(&definition); }
