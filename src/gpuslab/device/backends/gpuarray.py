"""The back end that libgpuarray offers by itself. It serves OpenCL, and CUDA's builds on it."""

from __future__ import annotations

import math
from typing import Any, Sequence

import numpy as np
import pygpu
import theano.gpuarray
from pygpu.gpuarray import SIZE, GpuArray, GpuArrayException, GpuContext, GpuKernel

from gpuslab.common.ram import available_ram
from gpuslab.device.backends import kernels
from gpuslab.device.backends.cpu import Backend, Gather, HostArray
from gpuslab.planning.slab_size import LARGEST_ALLOCATION
from gpuslab.sampling.crops import RandomCrop, image_axes

_MOST_BLOCKS = 65535  # along an axis of a launch
_BLOCKS_ON_THE_BUS = 128  # enough reads to fill it; more would take the card from the model's kernels
_WARP, _WORDS_PER_THREAD = 32, 32  # each warp reads its row's number across the bus, so it should copy much


class GpuArrayBackend(Backend):
    """A GPU that is used through pygpu alone. Each copy has ended when its call returns."""

    is_gpu = True
    counts_allocations = False
    # pygpu drops libgpuarray's error code, which is the same for every failure of a driver anyway.
    allocation_errors = (MemoryError, GpuArrayException)

    def __init__(self, context: GpuContext) -> None:
        self._context = context
        self._is_card = context.maxlsize0 <= 1024
        self._kernels: dict[tuple[str, int], GpuKernel] = {}

    def free_bytes(self) -> int:
        """A guess: OpenCL can't tell what is free, and its device memory may be this machine's RAM."""
        return min(self._context.total_gmem, available_ram())

    def largest_allocation(self) -> int:
        """Less than 4 GiB, past which libgpuarray's kernels can address the wrong rows."""
        return min(LARGEST_ALLOCATION, self.largest_array())

    def largest_array(self) -> int:
        """The most bytes in one array. On OpenCL `free_gmem` is that limit."""
        return max(self._context.free_gmem, self._context.largest_memblock)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> GpuArray:
        return pygpu.empty(shape, dtype, context=self._context)

    def as_shared(self, array: GpuArray) -> theano.Variable:
        return theano.gpuarray.gpuarray_shared_constructor(array, name="gpuslab slab", borrow=True, target=None)

    def write(self, destination: GpuArray, parts: Sequence[HostArray]) -> None:
        done = 0
        for values, _, _ in parts:
            destination[done : done + len(values)].write(values)
            done += len(values)

    def copy_rows(self, destination: GpuArray, gather: Gather, source: GpuArray, other: Any) -> None:
        indices, start, n_rows, has_places = gather
        row_bytes = destination.size // destination.shape[0] * destination.itemsize
        is_on_host = type(other) is HostArray
        other_start = other.address if is_on_host else other.offset
        word = kernels.widest_word(row_bytes | destination.offset | source.offset | other_start)
        span, local, blocks = self._launch_sizes(row_bytes // word, n_rows, is_on_host)
        sizes = (start, n_rows, has_places, row_bytes, span)
        self._launch("copy_rows", word, (destination, source, other, indices), sizes, blocks, local)

    def cut(
        self,
        destination: GpuArray,
        places: np.ndarray,
        source: GpuArray,
        starts: np.ndarray,
        shape: list[int],
        strides: list[int],
    ) -> None:
        axes = _merged_axes(shape, strides)
        while len(axes) > 4:  # the parts along the first axis count as windows of their own
            (length, stride), *axes = axes
            places = np.add.outer(places * length, np.arange(length)).ravel()
            starts = np.add.outer(starts, np.arange(length) * stride).ravel()
        lengths, steps = zip(*[(1, 0)] * (4 - len(axes)), *axes)
        span, local, blocks = self._launch_sizes(lengths[-1], math.prod(lengths[:-1]))
        sizes = (len(places), *lengths, *(step % 2**64 for step in steps), span)
        grid = (blocks[0], min(blocks[1], 64), min(len(places), _MOST_BLOCKS))
        self._launch("cut", source.itemsize, (destination, source, self.indices(places, starts)), sizes, grid, local)

    def crop(self, destination: GpuArray, source: GpuArray, gather: Gather | None, crop: RandomCrop, key: int) -> None:
        count, (planes, height, width, depth) = destination.shape[0], image_axes(crop, source.shape[1:])
        word = kernels.widest_word(depth * source.itemsize | destination.offset | source.offset)
        pixel_words = depth * source.itemsize // word
        span, local, blocks = self._launch_sizes(crop.size[1] * pixel_words, planes * crop.size[0])
        rows, start = (gather.indices, gather.start) if gather else (source, 0)
        image_sizes = (planes, height, width, pixel_words)
        sizes = (bool(gather), start, count, key, crop.flip, *image_sizes, *crop.size, *crop.pad, span)
        grid = (blocks[0], min(blocks[1], 64), min(count, _MOST_BLOCKS))
        self._launch("crop", word, (destination, source, rows), sizes, grid, local)

    def pad(
        self, destination: GpuArray, mask: GpuArray, source: GpuArray, lengths: np.ndarray, time_major: bool
    ) -> None:
        length, element_bytes = mask.shape[not time_major], math.prod(source.shape[1:]) * source.itemsize
        word = kernels.widest_word(element_bytes)
        strides, words = (1, len(lengths)) if time_major else (length, 1), element_bytes // word
        blocks = (min(-(-length * words // 128), 1024), min(len(lengths), _MOST_BLOCKS), 1)
        arrays = (destination, mask, source, self.indices(np.append(0, np.cumsum(lengths))))
        self._launch("pad", word, arrays, (len(lengths), length, *strides, words), blocks, (128, 1, 1))

    def _launch_sizes(
        self, line_words: int, n_lines: int, reads_host: bool = False
    ) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
        """The words that a thread copies at once, a block's threads, and the blocks: along a line, and across lines."""
        # A card wants neighbouring threads on neighbouring words; a CPU wants each on a long stretch.
        if self._is_card:
            n_threads = line_words
            if not reads_host and line_words > _WARP:
                n_threads = max(_WARP, line_words // _WORDS_PER_THREAD)
            span, along = 1, 256
            while along >= 2 * n_threads:
                along //= 2
            across = 256 // along
        else:
            span, along, across = 4096, 1, 16
            n_threads = -(-line_words // span)
        most_across = _BLOCKS_ON_THE_BUS if reads_host else _MOST_BLOCKS
        n_along, n_across = -(-n_threads // along), -(-n_lines // across)
        if n_across > most_across:
            n_across = most_across
        most_along = _BLOCKS_ON_THE_BUS // n_across if reads_host else 1024
        if n_along > most_along:
            n_along = most_along
        return span, (along, across, 1), (n_along, n_across, 1)

    def _launch(
        self,
        name: str,
        word: int,
        arrays: Sequence[GpuArray | HostArray],
        sizes: Sequence[int],
        blocks: Sequence[int],
        threads: Sequence[int],
    ) -> None:
        if (name, word) not in self._kernels:
            code, types = kernels.source_code(name, word), [GpuArray, SIZE] * len(arrays) + [SIZE] * len(sizes)
            self._kernels[name, word] = GpuKernel(code, name, types, context=self._context, have_small=True)
        arguments = []
        for array in arrays:
            on_device = pygpu.array(array.values, context=self._context) if isinstance(array, HostArray) else array
            arguments += [on_device, on_device.offset]
        self._kernels[name, word](*arguments, *map(int, sizes), gs=blocks, ls=threads)


def _merged_axes(shape: list[int], strides: list[int]) -> list[tuple[int, int]]:
    """The fewest (length, stride) that reach the same values in the same order."""
    axes: list[tuple[int, int]] = []
    for length, stride in zip(shape, strides):
        if axes and axes[-1][1] == length * stride:
            axes[-1] = (axes[-1][0] * length, stride)
        elif length > 1:
            axes.append((length, stride))
    return axes
