/* Published.hit, without entering Python. An enum of Run's fields comes before this. */

#include <numpy/ndarraytypes.h>

#define FIELD(name) PyTuple_GET_ITEM(run, name)
#define NUMBER(name) PyLong_AsSsize_t(FIELD(name))

static Py_ssize_t attribute(PyObject *object, const char *name) {
  PyObject *value = PyObject_GetAttrString(object, name);
  Py_ssize_t number = value ? PyLong_AsSsize_t(value) : -1;
  Py_XDECREF(value);
  return number;
}

static void add_to(PyObject *object, const char *name, Py_ssize_t amount) {
  PyObject *sum = PyLong_FromSsize_t(attribute(object, name) + amount);
  if (sum) PyObject_SetAttrString(object, name, sum);
  Py_XDECREF(sum);
}

/* The integer in one of Theano's storage cells. One that is out of range is clipped, as in a slice. */
static Py_ssize_t bound(PyObject *cell, Py_ssize_t absent) {
  return cell == Py_None ? absent : PyNumber_AsSsize_t(PyList_GET_ITEM(cell, 0), NULL);
}

static int are_as_noted(PyObject *flags) {
  for (Py_ssize_t k = 0; k < PyTuple_GET_SIZE(flags); k++) {
    PyObject *pair = PyTuple_GET_ITEM(flags, k);
    int is_writable = PyArray_ISWRITEABLE((PyArrayObject *)PyTuple_GET_ITEM(pair, 0));
    if (is_writable != (PyTuple_GET_ITEM(pair, 1) == Py_True)) return 0;
  }
  return 1;
}

/* The rows that some slices choose, one after another. NULL after an error, and where they aren't ready. */
static PyObject *hit(PyObject *run, PyObject *slices, PyObject *is_awaited_later) {
  Py_ssize_t start = 0, count = NUMBER(N_ROWS);
  for (Py_ssize_t k = 0; k < PyTuple_GET_SIZE(slices); k++) {
    PyObject *cells = PyTuple_GET_ITEM(slices, k);
    Py_ssize_t from = bound(PyTuple_GET_ITEM(cells, 0), 0), to = bound(PyTuple_GET_ITEM(cells, 1), count);
    if (PyErr_Occurred()) return NULL;
    count = PySlice_AdjustIndices(count, &from, &to, 1);
    start += from;
  }
  Py_ssize_t stop = start + count, first = NUMBER(FIRST);
  if (NUMBER(GENERATION) != attribute(FIELD(LEDGER), "generation") || !are_as_noted(FIELD(FLAGS))) return NULL;
  if (start < first || stop > NUMBER(LAST) || count < NUMBER(FEWEST_ROWS) || count > NUMBER(MOST_ROWS)) return NULL;
  if (FIELD(REFILL) != Py_None) {
    PyObject *result = PyObject_CallFunction(FIELD(REFILL), "nnO", start, stop, is_awaited_later);
    int is_copied = result && PyObject_IsTrue(result);
    Py_XDECREF(result);
    if (!is_copied) return NULL;
    add_to(FIELD(TOTALS), "bytes_uploaded", count * NUMBER(ROW_BYTES));
    first = start;
  }
  if (FIELD(TOTALS) != Py_None) add_to(FIELD(TOTALS), "bytes_read", count * NUMBER(ROW_BYTES));
  PyList_SetItem(FIELD(LATEST), 0, PyLong_FromSsize_t(start));
  PyList_SetItem(FIELD(LATEST), 1, PyLong_FromSsize_t(stop));
  PyObject *batch = PyErr_Occurred() ? NULL : PySequence_GetSlice(FIELD(ARRAY), start - first, stop - first);
  if (batch && FIELD(CONVERT) != Py_None) Py_SETREF(batch, PyObject_CallFunctionObjArgs(FIELD(CONVERT), batch, NULL));
  return batch;
}

/* `node` is a list: None or a weak reference to a Published, the cells of each slice's bounds, is_awaited_later, and
   the function for a miss. */
static PyObject *fetch_run(PyObject *node) {
  PyObject *published = PyList_GET_ITEM(node, 0), *batch = NULL;
  if (published != Py_None) published = PyWeakref_GetObject(published);
  if (published != Py_None) {
    PyObject *run = PyObject_GetAttrString(published, "run");
    if (run && run != Py_None) batch = hit(run, PyList_GET_ITEM(node, 1), PyList_GET_ITEM(node, 2));
    Py_XDECREF(run);
  }
  return batch || PyErr_Occurred() ? batch : PyObject_CallFunctionObjArgs(PyList_GET_ITEM(node, 3), node, NULL);
}
