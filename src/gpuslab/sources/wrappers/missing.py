"""Integers of which some may be missing. They stay integers, so a missing one that is asked for is an error."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from gpuslab.common.rows import Rows, as_vector
from gpuslab.errors import ArgumentError
from gpuslab.sources.protocol import Details, Source, details_of
from gpuslab.sources.regions import Region
from gpuslab.sources.wrappers.axes import permuted
from gpuslab.sources.wrappers.cf_encoding import CFEncoding, without_meaning
from gpuslab.sources.wrappers.elementwise import Elementwise


class MissingCheck(Elementwise):
    """A source that reads its values unchecked. Whoever chooses rows from them then calls `checked`.

    So the neighbours of a missing value in a chunk can be read.
    """

    def __init__(self, inner: Source, meaning: CFEncoding, mask: np.ndarray | None = None) -> None:
        """`mask` tells the missing rows of a nullable column."""
        super().__init__(inner)
        self.meaning, self.mask = meaning, mask
        self.dtype = inner.dtype
        if meaning.retyped:
            self.dtype = np.dtype(meaning.retyped).newbyteorder("=" if inner.dtype.isnative else "S")

    def details(self) -> Details:
        return without_meaning(details_of(self.inner))

    def permuted(self, order: Sequence[int]) -> MissingCheck:
        return MissingCheck(permuted(self.inner, order), self.meaning)

    def read_region(self, region: Region, out: np.ndarray) -> int:
        return self.inner.read_region(region, out.view(self.inner.dtype))

    def read_chunk(self, index: tuple[int, ...], out: np.ndarray | None) -> np.ndarray:
        return self.inner.read_chunk(index, None).view(self.dtype)

    def checked(self, values: np.ndarray, stored_rows: Rows) -> np.ndarray:
        """These rows' values, with NaN for the missing ones where they are floats."""
        tests = self.meaning.tests(values, values)
        tests += [] if self.mask is None else [self.mask[as_vector(stored_rows)]]
        for is_missing in filter(np.any, tests):
            if values.dtype.kind == "f":
                return np.where(is_missing, values.dtype.type("nan"), values)
            place = np.unravel_index(is_missing.argmax(), is_missing.shape)
            raise ArgumentError(
                f"Row {stored_rows[int(place[0])]} of {self.name} holds a missing value, stored as {values[place]} "
                f"({' and '.join(self.meaning.names) or 'its mask'}), and integers have no NaN. Open it with "
                "unpack=True for floats with NaN, or with unpack=False for what is stored."
            )
        return values
