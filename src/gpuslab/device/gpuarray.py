"""The back end that libgpuarray offers by itself. It serves OpenCL, and CUDA's builds on it."""

from __future__ import annotations

import contextlib
import math
import re
from typing import Any, Iterator

import numpy as np
import pygpu
import theano.gpuarray
from pygpu.gpuarray import GpuArray, GpuArrayException, GpuKernel

from gpuslab.common.ram import available_ram
from gpuslab.device.backend import Backend, Fence
from gpuslab.device.kernels import KERNELS, WORDS
from gpuslab.planning.slab_size import LARGEST_ALLOCATION

_OUT_OF_MEMORY = re.compile(r"out.of.(host.)?memory|allocat|buffer.size|out.of.resources|cache size", re.IGNORECASE)


class GpuArrayBackend(Backend):
    is_gpu = True
    counts_allocations = False

    def __init__(self, context: Any) -> None:
        self._context = context
        self._kernels: dict[tuple[str, int], GpuKernel] = {}

    def free_bytes(self) -> int:
        """OpenCL can't tell what is free, and its device memory may be this machine's RAM."""
        return min(self._context.total_gmem, available_ram())

    def largest_allocation(self) -> int:
        return min(LARGEST_ALLOCATION, self.largest_array())

    def largest_array(self) -> int:
        """On OpenCL `free_gmem` is that limit."""
        return max(self._context.free_gmem, self._context.largest_memblock)

    def is_out_of_memory(self, error: Exception) -> bool:
        is_refusal = isinstance(error, GpuArrayException) and _OUT_OF_MEMORY.search(str(error))
        return bool(is_refusal) or super().is_out_of_memory(error)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> GpuArray:
        return pygpu.empty(shape, dtype, context=self._context)

    def as_shared(self, array: GpuArray) -> Any:
        return theano.gpuarray.gpuarray_shared_constructor(array, name="gpuslab slab", borrow=True, target=None)

    def contiguous(self, array: GpuArray) -> GpuArray:
        return array if array.flags.c_contiguous else array.copy()

    def _write(self, destination: GpuArray, values: np.ndarray) -> Fence:
        destination.write(values)
        return 0

    def copy_rows(
        self, destination: GpuArray, to: np.ndarray, source: GpuArray, rows: np.ndarray, other: Any = None
    ) -> None:
        arrays = (destination, source, source if other is None else other)
        row_bytes = math.prod(source.shape[1:]) * source.itemsize
        word = next(size for size in WORDS if not (row_bytes % size or any(array.offset % size for array in arrays)))
        row_words = row_bytes // word
        span, local, blocks = self._launch_sizes(row_words, len(rows))
        with self._indices(np.concatenate([to, rows])) as pairs:
            arguments = [argument for array in arrays for argument in (array, array.offset // word)]
            self._kernel("copy_rows", word)(*arguments, pairs, len(rows), row_words, span, gs=blocks, ls=local)

    def cut(
        self,
        destination: GpuArray,
        to: np.ndarray,
        source: GpuArray,
        starts: np.ndarray,
        shape: list[int],
        strides: list[int],
    ) -> None:
        axes, word = _merged_axes(shape, strides), source.itemsize
        while len(axes) > 4:  # the parts along the first axis count as windows of their own
            (length, stride), *axes = axes
            to, starts = (
                np.add.outer(a, np.arange(length) * b).ravel() for a, b in ((to * length, 1), (starts, stride))
            )
        lengths, steps = zip(*[(1, 0)] * (4 - len(axes)), *axes)
        span, local, blocks = self._launch_sizes(lengths[-1], math.prod(lengths[:-1]))
        arrays = (destination, destination.offset // word, source, source.offset // word)
        sizes = (len(to), *lengths, *(step % 2**64 for step in steps), span)
        grid = (blocks[0], min(blocks[1], 64), min(len(to), 65535))
        with self._indices(np.concatenate([to, starts])) as pairs:
            self._kernel("cut", word)(*arrays, pairs, *sizes, gs=grid, ls=(*local, 1))

    def _launch_sizes(self, line_words: int, n_lines: int) -> tuple[int, tuple[int, int], tuple[int, int]]:
        """The words that a thread copies at once, a block's threads, and the blocks: along a line, and across lines."""
        # A card wants neighbouring threads on neighbouring words; a CPU wants each on a long stretch.
        if self._context.maxlsize0 <= 1024:
            span, across = 1, min(256, 1 << (line_words - 1).bit_length())
            local = (across, 256 // across)
        else:
            span, local = 4096, (1, 16)
        return span, local, (min(-(-line_words // (span * local[0])), 1024), min(-(-n_lines // local[1]), 65535))

    def pad(
        self, destination: GpuArray, mask: GpuArray, source: GpuArray, lengths: np.ndarray, time_major: bool
    ) -> None:
        assert destination.offset == mask.offset == source.offset == 0
        length, element_bytes = mask.shape[not time_major], math.prod(source.shape[1:]) * source.itemsize
        word = next(size for size in WORDS if element_bytes % size == 0)
        strides, words = (1, len(lengths)) if time_major else (length, 1), element_bytes // word
        blocks = (min(-(-length * words // 128), 1024), min(len(lengths), 65535))
        with self._indices(np.append(0, np.cumsum(lengths))) as edges:
            arguments = (destination, mask, source, edges, len(lengths), length, *strides, words)
            self._kernel("pad", word)(*arguments, gs=blocks, ls=(128, 1))

    @contextlib.contextmanager
    def _indices(self, vector: np.ndarray) -> Iterator[GpuArray]:
        """For a kernel that is launched within the block."""
        yield pygpu.array(vector, np.int64, context=self._context)

    def _kernel(self, name: str, word: int) -> GpuKernel:
        if (name, word) not in self._kernels:
            code, types = KERNELS[name]
            code = code.replace("WORD", WORDS[word])
            self._kernels[name, word] = GpuKernel(code, name, types, context=self._context, have_small=word < 4)
        return self._kernels[name, word]


def _merged_axes(shape: list[int], strides: list[int]) -> list[tuple[int, int]]:
    """The fewest (length, stride) that reach the same values in the same order."""
    axes: list[tuple[int, int]] = []
    for length, stride in zip(shape, strides):
        if axes and axes[-1][1] == length * stride:
            axes[-1] = (axes[-1][0] * length, stride)
        elif length > 1:
            axes.append((length, stride))
    return axes
