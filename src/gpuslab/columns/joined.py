"""Reading views that stand end to end."""

from __future__ import annotations

from functools import partial
from typing import Iterator, cast

import numpy as np

from gpuslab.columns.column import Job
from gpuslab.columns.derived import Reader
from gpuslab.columns.read_jobs import read_jobs, read_now
from gpuslab.common.rows import Rows, as_slice, as_vector, groups, is_run
from gpuslab.sources.wrappers.joined import Joined


class JoinedReader(Reader):
    def jobs(self, stored_rows: Rows, out: np.ndarray, keep_chunks: bool) -> Iterator[Job]:
        source = cast(Joined, self.view.source)
        columns = [slice(None), *map(as_slice, self.view.axes[1:])]
        edges, views = (
            source.edges,
            source.views if self.view.has_whole_rows else [v.sliced(columns) for v in source.views],
        )
        if is_run(stored_rows):
            first, last = stored_rows[0], stored_rows[-1] + 1
            for number in range(np.searchsorted(edges, first, "right") - 1, np.searchsorted(edges, last)):
                base = int(edges[number])
                rows = range(max(first, base) - base, min(last, int(edges[number + 1])) - base)
                yield from read_jobs(views[number], rows, out[base + rows.start - first :][: len(rows)], keep_chunks)
            return

        def read(number: int, positions: np.ndarray) -> None:
            out[positions] = read_now(views[number], vector[positions] - edges[number])

        vector = as_vector(stored_rows)
        yield from (partial(read, *group) for group in groups(np.searchsorted(edges, vector, "right") - 1))
