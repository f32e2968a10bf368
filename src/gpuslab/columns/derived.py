"""What the reader of a derived source does. A reader gives the source's own dtype, and its callers convert."""

from __future__ import annotations

from typing import Iterable

import numpy as np

from gpuslab.columns.column import Job, Layout, ShuffleBuffer
from gpuslab.common.rows import Rows
from gpuslab.sources.formats.sparse import is_sparse
from gpuslab.sources.view import View
from gpuslab.sources.wrappers.folded import Folded
from gpuslab.sources.wrappers.joined import Joined
from gpuslab.sources.wrappers.windows import Windows


class Reader:
    """The reader of one view. Rows are numbered as in the source, and `out` has the axes that the view drops, too."""

    converts = False  # true of one that applies the view's casts itself, and fills an `out` of any dtype

    def __init__(self, view: View) -> None:
        self.view = view

    def jobs(self, stored_rows: Rows, out: np.ndarray, keep_chunks: bool) -> Iterable[Job]:
        """Jobs that together fill the C-contiguous `out`."""
        raise NotImplementedError

    def layout(self) -> Layout:
        return Layout(self.view.row_bytes, 1, 0, self.view.in_ram)

    def hold(self, stored_rows: np.ndarray, memory: np.ndarray) -> ShuffleBuffer:
        """Only where the layout has a `sharing`. Rows that these bytes have no room for are read when gathered."""
        raise NotImplementedError


def reader_of(view: View) -> Reader:
    from gpuslab.columns.folded import FoldedReader  # they read their views, perhaps through this function
    from gpuslab.columns.joined import JoinedReader
    from gpuslab.columns.sparse import SparseReader
    from gpuslab.columns.windows import WindowReader

    if is_sparse(view.source):
        return SparseReader(view)
    kinds: dict[type, type[Reader]] = {Folded: FoldedReader, Joined: JoinedReader, Windows: WindowReader}
    return kinds[type(view.source)](view)
