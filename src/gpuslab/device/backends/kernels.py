"""gpuslab's kernels, in libgpuarray's dialect for CUDA and OpenCL. They move words, whatever the dtype.

Each takes some arrays, as a pointer and an offset in bytes, and then some sizes.
"""

import functools
import math

_HEADER = """
#include "cluda.h"
#define ARRAY(name) GLOBAL_MEM char *name##_memory, ga_size name##_offset
#define OPEN(type, name) GLOBAL_MEM type *name = (GLOBAL_MEM type *)(name##_memory + name##_offset)
"""
# libgpuarray's own gather (take1) builds its kernel anew at every call, and can't scatter.
# Threads begin a row at a multiple of 128 bytes, since the bus wastes the rest of any such run that they touch.
_COPY_ROWS = """
KERNEL void copy_rows(ARRAY(destination), ARRAY(source), ARRAY(other), ARRAY(indices),
                      ga_size start, ga_size n_rows, ga_size has_places, ga_size row_bytes, ga_size span) {
  OPEN(WORD, destination); OPEN(WORD, source); OPEN(WORD, other); OPEN(ga_long, indices);
  const ga_size row_words = row_bytes / sizeof(WORD);
  for (ga_size i = LID_1 + GID_1 * LDIM_1; i < n_rows; i += LDIM_1 * GDIM_1) {
    const ga_long row = indices[start + i];
    GLOBAL_MEM WORD *to = destination + (has_places ? indices[start + n_rows + i] : i) * row_words;
    GLOBAL_MEM WORD *from = row < 0 ? other + (-1 - row) * row_words : source + row * row_words;
    const ga_size skipped = (size_t)from % 128 / sizeof(WORD), end = skipped + row_words;
    for (ga_size first = (LID_0 + GID_0 * LDIM_0) * span; first < end; first += LDIM_0 * GDIM_0 * span) {
      const ga_size last = first + span < end ? first + span : end;
      for (ga_size word = first < skipped ? skipped : first; word < last; word++) {
        to[word - skipped] = from[word - skipped];
      }
    }
  }
}
"""
# A table's rows, into a batch or from it. Those from `first` to `last` are resident, and those from `first_far` on are
# read or written in the host's array.
_MOVE_ROWS = """
KERNEL void move_rows(ARRAY(batch), ARRAY(resident), ARRAY(host), ARRAY(rows), ga_size n_rows, ga_size is_store,
                      ga_size first, ga_size last, ga_size first_far, ga_size row_bytes) {
  OPEN(WORD, batch); OPEN(WORD, resident); OPEN(WORD, host); OPEN(ga_long, rows);
  const ga_size row_words = row_bytes / sizeof(WORD);
  for (ga_size i = LID_1 + GID_1 * LDIM_1; i < n_rows; i += LDIM_1 * GDIM_1) {
    const ga_size row = rows[i], is_near = first <= row && row < last, is_far = row >= first_far;
    for (ga_size word = LID_0 + GID_0 * LDIM_0; word < row_words; word += LDIM_0 * GDIM_0) {
      const ga_size own = i * row_words + word, near = (row - first) * row_words + word, far = row * row_words + word;
      if (is_store && is_near) resident[near] = batch[own];
      if (is_store && is_far) host[far] = batch[own];
      if (!is_store && (is_near || is_far)) batch[own] = is_near ? resident[near] : host[far];
    }
  }
}
"""
# Sequences that lie end to end, each followed by zeros, and their mask.
_PAD = """
KERNEL void pad(ARRAY(destination), ARRAY(mask), ARRAY(source), ARRAY(edges),
                ga_size n_rows, ga_size length, ga_size row_stride, ga_size time_stride, ga_size element_words) {
  OPEN(WORD, destination); OPEN(ga_float, mask); OPEN(WORD, source); OPEN(ga_long, edges);
  for (ga_size row = GID_1; row < n_rows; row += GDIM_1) {
    const ga_size first = edges[row], real = edges[row + 1] - first;
    for (ga_size i = LID_0 + GID_0 * LDIM_0; i < length * element_words; i += LDIM_0 * GDIM_0) {
      const ga_size time = i / element_words, word = i % element_words, place = row * row_stride + time * time_stride;
      destination[place * element_words + word] = time < real ? source[(first + time) * element_words + word] : 0;
      if (word == 0) mask[place] = time < real;
    }
  }
}
"""
# Windows of up to four axes. Strides count words, and a negative one is given modulo 2**64.
_CUT = """
KERNEL void cut(ARRAY(destination), ARRAY(source), ARRAY(pairs), ga_size count,
                ga_size n0, ga_size n1, ga_size n2, ga_size n3, ga_size s0, ga_size s1, ga_size s2, ga_size s3,
                ga_size span) {
  OPEN(WORD, destination); OPEN(WORD, source); OPEN(ga_long, pairs);
  for (ga_size i = GID_2; i < count; i += GDIM_2) {
    const ga_size place = pairs[i], start = pairs[count + i];
    for (ga_size line = LID_1 + GID_1 * LDIM_1; line < n0 * n1 * n2; line += LDIM_1 * GDIM_1) {
      GLOBAL_MEM WORD *to = destination + (place * n0 * n1 * n2 + line) * n3;
      const ga_size from = start + line / (n1 * n2) * s0 + line / n2 % n1 * s1 + line % n2 * s2;
      for (ga_size first = (LID_0 + GID_0 * LDIM_0) * span; first < n3; first += LDIM_0 * GDIM_0 * span) {
        const ga_size last = first + span < n3 ? first + span : n3;
        for (ga_size word = first; word < last; word++) to[word] = source[from + word * s3];
      }
    }
  }
}
"""
# The crops of `sampling/crops.py`. It draws them itself, so nothing is planned or uploaded for them. A place before the
# image wraps around, and so lies past it.
_CROP = """
KERNEL void crop(ARRAY(destination), ARRAY(source), ARRAY(rows), ga_size has_rows, ga_size start, ga_size count,
                 ga_size key, ga_size flip, ga_size planes, ga_size height, ga_size width, ga_size pixel_words,
                 ga_size out_height, ga_size out_width, ga_size above, ga_size beside, ga_size span) {
  OPEN(WORD, destination); OPEN(WORD, source); OPEN(ga_long, rows);
  const ga_size n_lines = planes * out_height, line_words = out_width * pixel_words;
  for (ga_size i = GID_2; i < count; i += GDIM_2) {
    ga_ulong bits = key + i * 0x9E3779B97F4A7C15UL;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9UL;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EBUL;
    bits ^= bits >> 31;
    const ga_size top = ((bits & 0x7FFFFFFF) * (height + 2 * above - out_height + 1) >> 31) - above;
    const ga_size left = ((bits >> 31 & 0x7FFFFFFF) * (width + 2 * beside - out_width + 1) >> 31) - beside;
    const ga_size is_mirrored = bits >> 62 & flip, row = has_rows ? rows[start + i] : i;
    for (ga_size line = LID_1 + GID_1 * LDIM_1; line < n_lines; line += LDIM_1 * GDIM_1) {
      GLOBAL_MEM WORD *to = destination + (i * n_lines + line) * line_words;
      const ga_size plane = line / out_height, y = top + line - plane * out_height;
      const ga_size from = ((row * planes + plane) * height + y) * width;
      for (ga_size first = (LID_0 + GID_0 * LDIM_0) * span; first < line_words; first += LDIM_0 * GDIM_0 * span) {
        const ga_size last = first + span < line_words ? first + span : line_words;
        for (ga_size word = first; word < last; word++) {
          const ga_size pixel = word / pixel_words, x = left + (is_mirrored ? out_width - 1 - pixel : pixel);
          to[word] = y < height && x < width ? source[(from + x - pixel) * pixel_words + word] : 0;
        }
      }
    }
  }
}
"""
_KERNELS = {"copy_rows": _COPY_ROWS, "move_rows": _MOVE_ROWS, "pad": _PAD, "cut": _CUT, "crop": _CROP}
_WORDS = {8: "ga_ulong", 4: "ga_uint", 2: "ga_ushort", 1: "ga_ubyte"}

# The bytes of the widest word that suits some sizes and addresses, given as their bitwise or. It runs in C.
widest_word = functools.partial(math.gcd, max(_WORDS))


def source_code(name: str, word_bytes: int) -> str:
    return _HEADER + _KERNELS[name].replace("WORD", _WORDS[word_bytes])
