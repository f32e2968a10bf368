"""Reading a small Zarr array whole: a coordinate or a mask, which no dataset is made of."""

from __future__ import annotations

import itertools

import numpy as np

from gpuslab.sources.protocol import ChunkSource, chunk_region


def numbers_of(source: ChunkSource) -> np.ndarray:
    values = np.empty(source.shape, source.dtype)
    for index in itertools.product(*(range(-(-length // size)) for length, size in zip(source.shape, source.chunks))):
        region = chunk_region(source, index)
        values[region] = source.read_chunk(index, None)[tuple(slice(part.stop - part.start) for part in region)]
    return values
