/* The hot loops of moments.py and stack.py, with NumPy's operations in NumPy's order, so with the same bits.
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
    Py_buffer view[11];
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

/* Folds `rows` rows of `values` into the statistics. Returns whether they are still finite, or -1 without memory. */
static int fold(const void *values, int single, Py_ssize_t n_rows, Py_ssize_t width, const double *mean,
                const double *var, double before, double *new_mean, double *new_var) {
    const double rows = (double)n_rows, total = before + rows;
    int finite = 1;
    if (!(single ? moments_float(values, n_rows, width, new_mean, new_var)
                 : moments_double(values, n_rows, width, new_mean, new_var)))
        return -1;
    for (Py_ssize_t j = 0; j < width; j++) {
        double gap = new_mean[j] - mean[j];
        new_mean[j] = mean[j] + gap * rows / total;
        new_var[j] = (var[j] * before + new_var[j] + gap * gap * before * rows / total) / total;
        finite &= isfinite(new_var[j]) != 0;
    }
    return finite;
}

/* Returns 0 without memory. */
static int scale(const void *values, int single, Py_ssize_t rows, Py_ssize_t width, const double *mean,
                 const double *var, double epsilon, double clip, float *out) {
    double *std = PyMem_Malloc(width * sizeof(double));
    if (!std) return 0;
    for (Py_ssize_t j = 0; j < width; j++) std[j] = sqrt(var[j] + epsilon);
    for (Py_ssize_t start = 0; start < rows * width; start += width)
        for (Py_ssize_t j = 0; j < width; j++) {
            double value = single ? ((const float *)values)[start + j] : ((const double *)values)[start + j];
            value = (value - mean[j]) / std[j];
            out[start + j] = (float)(value < -clip ? -clip : value > clip ? clip : value);
        }
    PyMem_Free(std);
    return 1;
}

/* update(batch, mean, var, new_mean, new_var, count): whether the new statistics are finite. */
static PyObject *update(PyObject *module, PyObject *const *args, Py_ssize_t n_args) {
    Arrays a = {.held = 0};
    double before = n_args == 6 ? PyFloat_AsDouble(args[5]) : 0;
    if (n_args != 6 || PyErr_Occurred() || !acquire(&a, args, 5) || a.view[0].ndim != a.view[1].ndim + 1 ||
        a.view[3].len != a.view[1].len || a.view[4].len != a.view[1].len)
        return release(&a, Py_None);
    int finite = fold(a.view[0].buf, a.single, a.rows, a.width, a.view[1].buf, a.view[2].buf, before, a.view[3].buf,
                      a.view[4].buf);
    return release(&a, finite < 0 ? Py_None : finite ? Py_True : Py_False);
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
    int done = scale(a.view[0].buf, a.single, a.rows, a.width, a.view[1].buf, a.view[2].buf, epsilon, clip, a.view[3].buf);
    return release(&a, done ? Py_True : Py_None);
}

/* Holds one more array, of `length` bytes unless that is -1. With the code 0 it is an output, of a type that is known. */
static int hold(Arrays *a, PyObject *object, char code, Py_ssize_t length) {
    Py_buffer *view = &a->view[a->held];
    if (PyObject_GetBuffer(object, view, PyBUF_C_CONTIGUOUS | (code ? PyBUF_FORMAT : PyBUF_WRITABLE))) {
        PyErr_Clear();
        return 0;
    }
    a->held++;
    return (length < 0 || view->len == length) && (!code || code == '*' || (has_type(view, code) && view->ndim == 1));
}

static PyObject *rows_that_ended(const Py_buffer *dones) {
    PyObject *rows = PyList_New(0);
    for (Py_ssize_t i = 0; rows && i < dones->len; i++) {
        if (!((const char *)dones->buf)[i]) continue;
        PyObject *row = PyLong_FromSsize_t(i);
        if (!row || PyList_Append(rows, row)) Py_CLEAR(rows);
        Py_XDECREF(row);
    }
    return rows;
}

static PyObject *release_new(Arrays *a, PyObject *result) {
    while (a->held) PyBuffer_Release(&a->view[--a->held]);
    return result;
}

/* A training step of VecNormalize, which changes none of its inputs:
 * normalize_step(observations, mean, var, new_mean, new_var, float32_observations,
 *                rewards, returns, dones, new_returns, float32_rewards,
 *                count, returns_mean, returns_var, returns_count, gamma, epsilon, clip_obs, clip_reward)
 * Returns the new mean and variance of the returns, and the rows that ended. None if a value is not finite.
 */
static PyObject *normalize_step(PyObject *module, PyObject *const *args, Py_ssize_t n_args) {
    enum { COUNT, MEAN, VAR, RETURNS_COUNT, GAMMA, EPSILON, CLIP_OBS, CLIP_REWARD, N_NUMBERS };
    Arrays a = {.held = 0};
    double x[N_NUMBERS], mean, var, zero = 0;
    if (n_args != 11 + N_NUMBERS) return release(&a, Py_None);
    for (int i = 0; i < N_NUMBERS; i++) {
        if (!PyFloat_Check(args[11 + i]) && !PyLong_CheckExact(args[11 + i])) return release(&a, Py_None);
        x[i] = PyFloat_AsDouble(args[11 + i]);
    }
    if (!(x[CLIP_OBS] > 0 && x[CLIP_REWARD] > 0) || !acquire(&a, args, 3) || a.view[0].ndim != a.view[1].ndim + 1 ||
        !a.view[1].ndim || !hold(&a, args[3], 0, 8 * a.width) || !hold(&a, args[4], 0, 8 * a.width) ||
        !hold(&a, args[5], 0, 4 * a.rows * a.width) || !hold(&a, args[6], 'f', 4 * a.rows) ||
        !hold(&a, args[7], 'd', 8 * a.rows) || !hold(&a, args[8], '?', a.rows) || !hold(&a, args[9], 0, 8 * a.rows) ||
        !hold(&a, args[10], 0, 4 * a.rows))
        return release(&a, Py_None);
    const float *rewards = a.view[6].buf;
    double *new_mean = a.view[3].buf, *new_var = a.view[4].buf, *returns = a.view[9].buf;
    for (Py_ssize_t i = 0; i < a.rows; i++) returns[i] = ((const double *)a.view[7].buf)[i] * x[GAMMA] + rewards[i];
    if (fold(a.view[0].buf, a.single, a.rows, a.width, a.view[1].buf, a.view[2].buf, x[COUNT], new_mean, new_var) < 1 ||
        fold(returns, 0, a.rows, 1, &x[MEAN], &x[VAR], x[RETURNS_COUNT], &mean, &var) < 1 ||
        !scale(a.view[0].buf, a.single, a.rows, a.width, new_mean, new_var, x[EPSILON], x[CLIP_OBS], a.view[5].buf) ||
        !scale(rewards, 1, a.rows, 1, &zero, &var, x[EPSILON], x[CLIP_REWARD], a.view[10].buf))
        return release(&a, Py_None);
    for (Py_ssize_t i = 0; i < a.rows; i++)
        if (((const char *)a.view[8].buf)[i]) returns[i] = 0;
    return release_new(&a, Py_BuildValue("ddN", mean, var, rows_that_ended(&a.view[8])));
}

/* push(ring, frames, stacks, dones, channels_first, n_stack): the rows that ended. `ring` has the shape (1, *stacks.shape).
 * Writes its stacks, moved on by `frames`, to `stacks`. If no row ended, they are copied back to `ring` too.
 * Images with their channels last have runs too short for this, and are left to NumPy.
 */
static PyObject *push(PyObject *module, PyObject *const *args, Py_ssize_t n_args) {
    Arrays a = {.held = 0};
    const Py_buffer *ring = &a.view[0], *frames = &a.view[1], *stacks = &a.view[2], *dones = &a.view[3];
    if (n_args != 6 || !hold(&a, args[0], '*', -1) || !hold(&a, args[1], '*', -1) || ring->readonly || !frames->len ||
        strcmp(ring->format, frames->format) || frames->ndim < 2 || ring->ndim != frames->ndim + 1 ||
        (frames->ndim > 2 && args[4] != Py_True) || ring->shape[0] != 1 || ring->shape[1] != frames->shape[0] ||
        ring->len != frames->len * PyLong_AsSsize_t(args[5]) ||
        !hold(&a, args[2], 0, ring->len) || !hold(&a, args[3], '?', frames->shape[0]))
        return release(&a, Py_None);
    const Py_ssize_t rows = frames->shape[0], frame = frames->len / rows, stack = ring->len / rows;
    for (Py_ssize_t i = 0; i < rows; i++) {
        char *to = (char *)stacks->buf + i * stack;
        memcpy(to, (const char *)ring->buf + i * stack + frame, stack - frame);
        memcpy(to + stack - frame, (const char *)frames->buf + i * frame, frame);
    }
    PyObject *ended = rows_that_ended(dones);
    if (ended && !PyList_GET_SIZE(ended)) memcpy(ring->buf, stacks->buf, ring->len);
    return release_new(&a, ended);
}

static PyMethodDef methods[] = {
    {"update", (PyCFunction)(void (*)(void))update, METH_FASTCALL, NULL},
    {"standardize", (PyCFunction)(void (*)(void))standardize, METH_FASTCALL, NULL},
    {"normalize_step", (PyCFunction)(void (*)(void))normalize_step, METH_FASTCALL, NULL},
    {"push", (PyCFunction)(void (*)(void))push, METH_FASTCALL, NULL},
    {NULL},
};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernel", NULL, 0, methods};

PyMODINIT_FUNC PyInit__kernel(void) { return PyModuleDef_Init(&definition); }
