"""The layout of a feed with sequences: one batch is on the device at a time, and is padded there."""

from __future__ import annotations

from typing import TYPE_CHECKING, Callable, Iterator, List, NoReturn, Sequence, Tuple

import numpy as np

from gpuslab.columns.column import Column
from gpuslab.columns.ragged import RaggedColumn
from gpuslab.common.sizes import Size, format_size
from gpuslab.device.padding import Padding
from gpuslab.device.route import Route
from gpuslab.errors import TooLargeError
from gpuslab.framework import fw
from gpuslab.graph.datasets.dataset import Dataset
from gpuslab.graph.estimate.stand_ins import Staged
from gpuslab.graph.feed.input import FeedInput
from gpuslab.graph.feed.layout import STALE, Expressions, FeedLayout, estimates
from gpuslab.sampling.bucket_sampler import BucketSampler
from gpuslab.sampling.buckets import Buckets
from gpuslab.sampling.epoch_sampler import Sampler

if TYPE_CHECKING:
    from gpuslab.graph.estimate.report import Estimate

_Extent = Tuple[int, List[int]]  # a batch's rows, and the padded length of each array of sequences

_MASK = np.dtype(np.float32)
_FULLEST_TRIED = 6


class SequenceLayout(FeedLayout):
    """Each array of sequences has two inputs, the padded batch and its mask."""

    _sampler: BucketSampler

    def __init__(self, columns: Sequence[Column], datasets: list[Dataset], sampler: Sampler, time_major: bool) -> None:
        super().__init__(columns, datasets, sampler)
        self._time_major = time_major
        inputs, dtypes = self.inputs, self._dtypes
        self._first_inputs = []  # of each column
        self._sequence_numbers: list[int | None] = []  # of each input
        for column, narrow, dataset in zip(columns, self.columns, datasets):
            self._first_inputs.append(len(inputs))
            if isinstance(column, RaggedColumn):
                memory_limit = dataset.memory_limit
                inputs += [
                    FeedInput(narrow.shape[2:], narrow.dtype, memory_limit, False, 2),
                    FeedInput((), _MASK, memory_limit, False, 2),
                ]
                dtypes += [column.dtype, _MASK]
                self._sequence_numbers += [len(set(self._sequence_numbers) - {None})] * 2
            else:
                inputs.append(
                    FeedInput(narrow.shape[1:], narrow.dtype, dataset.memory_limit, dataset.shared_options.on_host)
                )
                dtypes.append(column.dtype)
                self._sequence_numbers.append(None)

    @property
    def largest_rows(self) -> int:
        return _worst_batches(self._sampler.buckets)[0][0]

    def expressions(self, index: fw.Variable, first: fw.Variable) -> tuple[Expressions, Expressions]:
        rows, lengths = _worst_batches(self._sampler.buckets)[0]
        batch, slab = [], []
        for each, dtype, number in zip(self.inputs, self._dtypes, self._sequence_numbers):
            sequence = None if number is None else (number, lengths[number])
            each.variable.tag.gpuslab_stand_in = Staged(rows, each.need.row_shape, sequence, self._time_major)
            piece = fw.T.as_tensor_variable(each.variable)
            # The check rides on a bound, since an Assert of the array itself would move it to the host.
            start = fw.Assert(STALE)(index - first, fw.T.eq(index, first), piece.shape[0] > 0)
            batch.append(fw.T.cast(piece[start:], dtype.name))
            slab.append(fw.T.cast(piece, dtype.name))
        return tuple(batch), tuple(slab)

    def _padded_rows(self, rows: int | np.ndarray, lengths: list[int] | np.ndarray) -> list[int]:
        """The elements that each input must hold for these batches."""
        lengths = np.atleast_2d(lengths)
        return [int(np.max(rows if k is None else rows * lengths[:, k])) for k in self._sequence_numbers]

    def size_pieces(self, most_batches: int) -> int:
        needed = self._padded_rows(*self._sampler.buckets.extents())
        for size, limit in self._bytes_and_limits(needed):
            if size > limit:
                raise TooLargeError(
                    f"The largest padded batch takes {format_size(size)}; the budget is {format_size(limit)}. Use "
                    f"max_tokens={max(needed) * limit // size * 7 // 8}, or gpuslab.configure(memory=...)."
                )
        for n_rows, each in zip(needed, self.inputs):
            each.resize(n_rows)
        return 1

    def routes(self) -> list[Route]:
        routes = []
        for column, k in zip(self.columns, self._first_inputs):
            padding = None
            if isinstance(column, RaggedColumn):
                padding = Padding(column.lengths, self._time_major, self.inputs[k + 1].slots)
            routes.append(Route(column, self.inputs[k].slots, last_stage=padding))
        return routes

    def check(self, fn: fw.Function, examples: Sequence[object], memory: Size | None) -> Estimate:
        fits_beside = estimates().fit_test(memory)

        def trials(batches: list[_Extent]) -> Iterator[tuple[bool, int, list[int], Estimate]]:
            for rows, lengths in batches:
                piece = sum(n * s.need.row_bytes for n, s in zip(self._padded_rows(rows, lengths), self.inputs))
                estimated = estimates().estimate_call(fn, examples, rows, lengths)
                yield fits_beside(estimated, piece), rows, lengths, estimated

        tried = list(trials(_worst_batches(self._sampler.buckets)))
        fits, rows, lengths, worst = max(tried, key=lambda trial: (not trial[0], trial[3].peak_bytes))
        if not fits:
            problem = (
                f"The worst batch, {rows:,} sequences padded to {max(lengths):,}, needs "
                f"{format_size(worst.peak_bytes)}, {format_size(worst.largest_bytes)} of it in one piece, and "
                f"{estimates().describe_memory(memory)}."
            )
            self._refuse(problem, worst, rows * max(lengths), lambda some: all(t[0] for t in trials(some)))
        return worst

    def _refuse(self, problem: str, worst: Estimate, too_many: int, fit: Callable[[list[_Extent]], bool]) -> NoReturn:
        buckets = self._sampler.buckets
        longest = [max(1, int(lengths.max())) for lengths in buckets.lengths]

        def with_tokens(max_tokens: int) -> bool:
            return fit(_worst_batches(buckets.with_max_tokens(max_tokens)))

        if with_tokens(max(longest)):
            max_tokens = estimates().largest_with(with_tokens, max(longest), too_many, within=0.02)
            remedy = f"Use max_tokens={max_tokens}."
        elif fit([(1, [1] * len(longest))]):
            max_tokens = estimates().largest_with(
                lambda n: fit([(1, [min(n, each) for each in longest])]), 1, max(longest)
            )
            remedy = (
                f"{(np.max(buckets.lengths, axis=0) > max_tokens).sum():,} sequences don't fit even alone. Cut them, "
                f"or leave them out with rows=sequences.lengths <= {max_tokens}, and use max_tokens={max_tokens}."
            )
        else:
            max_tokens, remedy = None, "Not even one element fits. Make the model smaller."
        error = TooLargeError(f"{problem} {remedy}\n\n{worst}")
        vars(error)["max_tokens"] = max_tokens
        raise error


def _worst_batches(buckets: Buckets) -> list[_Extent]:
    """The batches at which memory may peak, the fullest first. It grows with rows, length and their product."""
    rows, lengths = buckets.extents()
    tokens = rows * lengths.sum(axis=1)
    extremes = [
        np.lexsort((tokens, key))[-1] for key in (rows, *lengths.T, *(rows * lengths.T), tokens * lengths.max(1))
    ]
    numbers = [*np.argsort(-tokens, kind="stable")[:_FULLEST_TRIED], *extremes]
    distinct = dict.fromkeys((int(rows[k]), tuple(lengths[k].tolist())) for k in numbers)
    return [(n_rows, list(each)) for n_rows, each in distinct]
