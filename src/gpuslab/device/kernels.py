"""gpuslab's kernels, in libgpuarray's dialect for CUDA and OpenCL. They move words, whatever the dtype."""

from pygpu.gpuarray import SIZE, GpuArray

# libgpuarray's own gather (take1) builds its kernel anew at every call, and can't scatter.
# Row -1 - k is row k of `other`.
COPY_ROWS = """
#include "cluda.h"
KERNEL void copy_rows(GLOBAL_MEM WORD *destination, ga_size destination_offset,
                      GLOBAL_MEM const WORD *source, ga_size source_offset,
                      GLOBAL_MEM const WORD *other, ga_size other_offset,
                      GLOBAL_MEM const ga_long *pairs, ga_size n_rows, ga_size row_words, ga_size span) {
  for (ga_size i = LID_1 + GID_1 * LDIM_1; i < n_rows; i += LDIM_1 * GDIM_1) {
    const ga_long row = pairs[n_rows + i];
    GLOBAL_MEM WORD *to = destination + destination_offset + pairs[i] * row_words;
    GLOBAL_MEM const WORD *from =
        row < 0 ? other + other_offset + (-1 - row) * row_words : source + source_offset + row * row_words;
    for (ga_size first = (LID_0 + GID_0 * LDIM_0) * span; first < row_words; first += LDIM_0 * GDIM_0 * span) {
      const ga_size last = first + span < row_words ? first + span : row_words;
      for (ga_size word = first; word < last; word++) to[word] = from[word];
    }
  }
}
"""
# Sequences that lie end to end, each followed by zeros, and their mask. All three arrays begin where their memory does.
PAD = """
#include "cluda.h"
KERNEL void pad(GLOBAL_MEM WORD *destination, GLOBAL_MEM ga_float *mask, GLOBAL_MEM const WORD *source,
                GLOBAL_MEM const ga_long *edges,
                ga_size n_rows, ga_size length, ga_size row_stride, ga_size time_stride, ga_size element_words) {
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
CUT = """
#include "cluda.h"
KERNEL void cut(GLOBAL_MEM WORD *destination, ga_size destination_offset,
                GLOBAL_MEM const WORD *source, ga_size source_offset, GLOBAL_MEM const ga_long *pairs, ga_size count,
                ga_size n0, ga_size n1, ga_size n2, ga_size n3, ga_size s0, ga_size s1, ga_size s2, ga_size s3,
                ga_size span) {
  for (ga_size i = GID_2; i < count; i += GDIM_2) {
    const ga_size place = pairs[i], start = source_offset + pairs[count + i];
    for (ga_size line = LID_1 + GID_1 * LDIM_1; line < n0 * n1 * n2; line += LDIM_1 * GDIM_1) {
      GLOBAL_MEM WORD *to = destination + destination_offset + (place * n0 * n1 * n2 + line) * n3;
      const ga_size from = start + line / (n1 * n2) * s0 + line / n2 % n1 * s1 + line % n2 * s2;
      for (ga_size first = (LID_0 + GID_0 * LDIM_0) * span; first < n3; first += LDIM_0 * GDIM_0 * span) {
        const ga_size last = first + span < n3 ? first + span : n3;
        for (ga_size word = first; word < last; word++) to[word] = source[from + word * s3];
      }
    }
  }
}
"""
KERNELS = {
    "cut": (CUT, [*[GpuArray, SIZE] * 3, *[SIZE] * 9]),
    "copy_rows": (COPY_ROWS, [*[GpuArray, SIZE] * 3, GpuArray, SIZE, SIZE, SIZE]),
    "pad": (PAD, [*[GpuArray] * 4, *[SIZE] * 5]),
}
WORDS = {8: "ga_ulong", 4: "ga_uint", 2: "ga_ushort", 1: "ga_ubyte"}
