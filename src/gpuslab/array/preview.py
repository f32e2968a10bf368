"""A first look at a dataset. Each method reads a bounded sample, whatever the dataset's size."""

from __future__ import annotations

import math
from typing import Any, Sequence

import numpy as np

from gpuslab.array.indexing import read_to_ram
from gpuslab.common.arguments import unnamed_in_errors, whole_number
from gpuslab.common.shown import ReprMixin, display
from gpuslab.common.sizes import MiB
from gpuslab.sampling.permutations import key_of, permuted
from gpuslab.sources.view import View

_MOST_DECODED = 64 * MiB  # beyond the rows themselves


def sampled_rows(view: View, n: int, seed: int) -> np.ndarray:
    """Distinct and ascending. Where each would cost a large band of chunks, they share a few bands."""
    n_rows, band = view.shape[0], view.band_rows
    n, key = min(n, n_rows), key_of(seed, "sample")
    band_bytes = band * max(1, math.prod(view.source.shape[1:])) * view.source.dtype.itemsize
    n_bands, affordable = n_rows // band + 1, max(_MOST_DECODED // band_bytes, -(-n // band))
    if affordable >= min(n, n_bands - 2):
        return np.sort(permuted(np.arange(n), n_rows, key)) if n else np.arange(0)
    whole_bands = permuted(np.arange(affordable), n_bands - 2, key) * band + view.band_start(0) % band
    which, within = np.divmod(permuted(np.arange(n), affordable * band, key), band)
    return np.sort(whole_bands[which] + within)


@unnamed_in_errors
class PreviewMixin(ReprMixin):
    __slots__ = ()
    _view: View

    def head(self, n: int = 5) -> np.ndarray:
        """The first rows."""
        return read_to_ram(self._view, range(self._view.shape[0])[: whole_number(n, "n", 0)])

    def sample(self, n: int = 5, seed: int = 0) -> np.ndarray:
        """Random rows in stored order. Of an array with large chunks, they come from a few chunks only."""
        return read_to_ram(self._view, sampled_rows(self._view, whole_number(n, "n", 0), seed))

    def show(
        self,
        n: int | None = None,
        *,
        shape: Sequence[int] | None = None,
        labels: object = None,
        kind: str | None = None,
        seed: int = 0,
    ) -> Any:
        """A matplotlib figure of random rows, or of a stretch of a series.

        Args:
            n: How many. Default: 12 images, 6 signals, or 2,000 rows of a table or a series.
            shape: What a flat row is, such as (250, 250, 3). Channels may come first or last.
            labels: One for each row of the dataset, as captions: an array, a list, a path or a dataset.
            kind: "images", "signals" or "table". Default: by the rows' shape. Short rows as "signals" are a series.
            seed: Chooses other rows. Of a series, it is the number of the stretch.
        """
        return display("gallery").Gallery(self._view, n, shape, labels, kind).sample(seed)

    def browse(
        self,
        n: int | None = None,
        *,
        shape: Sequence[int] | None = None,
        labels: object = None,
        kind: str | None = None,
    ) -> Any:
        """A widget with a slider, which pages through the rows as `show` draws them."""
        return display("gallery").Gallery(self._view, n, shape, labels, kind).pager()
