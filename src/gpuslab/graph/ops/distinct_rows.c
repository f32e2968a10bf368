/* Numbers the distinct rows among some ids with a hash table, since a sort would take longer than a small step. */

/* number_rows(ids, rows, places, n_rows), on vectors of int64. Gives the count of rows, or -1 for an id out of range. */
static PyObject *number_rows(PyObject *self, PyObject *arguments) {
  Py_buffer buffers[3];
  long long n_rows, count = 0;
  if (!PyArg_ParseTuple(arguments, "y*w*w*L", buffers, buffers + 1, buffers + 2, &n_rows)) return NULL;
  const long long *ids = (long long *)buffers[0].buf, n_ids = buffers[0].len / 8;
  long long *rows = (long long *)buffers[1].buf, *places = (long long *)buffers[2].buf;
  int bits = 4;
  while ((1LL << bits) < 4 * n_ids) bits++;
  unsigned *slots = (unsigned *)calloc(1LL << bits, sizeof(unsigned)); /* a row's place and 1, or 0 if free */
  for (long long k = 0; slots && k < n_ids; k++) {
    const long long row = ids[k] < 0 ? ids[k] + n_rows : ids[k];
    if (row < 0 || row >= n_rows) {
      count = -1;
      break;
    }
    unsigned long long slot = (unsigned long long)row * 0x9E3779B97F4A7C15ULL >> (64 - bits);
    while (slots[slot] && rows[slots[slot] - 1] != row) slot = (slot + 1) & ((1ULL << bits) - 1);
    if (!slots[slot]) {
      rows[count] = row;
      slots[slot] = ++count;
    }
    places[k] = slots[slot] - 1;
  }
  PyObject *result = slots ? PyLong_FromLongLong(count) : PyErr_NoMemory();
  free(slots);
  for (int k = 0; k < 3; k++) PyBuffer_Release(buffers + k);
  return result;
}

static PyMethodDef number_rows_definition = {"number_rows", number_rows, METH_VARARGS, NULL};
