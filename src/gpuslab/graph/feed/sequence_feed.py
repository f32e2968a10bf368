"""A feed with sequences: one batch is on the device at a time, and is padded there."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable, Iterator, NoReturn

import numpy as np

from gpuslab.columns.ragged import RaggedColumn
from gpuslab.common.sizes import Size, format_size
from gpuslab.device.padding import Padding
from gpuslab.device.route import Route
from gpuslab.errors import ArgumentError, TooLargeError
from gpuslab.framework import fw
from gpuslab.graph.estimate.stand_ins import Staged
from gpuslab.graph.feed.feed import STALE, Feed, estimates
from gpuslab.graph.feed.input import FeedInput
from gpuslab.sampling.bucket_sampler import BucketSampler
from gpuslab.sampling.buckets import Buckets

if TYPE_CHECKING:
    from gpuslab.graph.estimate.report import Estimate

_MASK = np.dtype(np.float32)
_FULLEST_TRIED = 6


class SequenceFeed(Feed):
    _sampler: BucketSampler

    def _make_inputs(self) -> tuple[list[FeedInput], list[np.dtype]]:
        if self._transform:
            raise ArgumentError("A Feed pads sequences on the device, after any transform could run. Use batches.")
        inputs: list[FeedInput] = []
        dtypes = []
        self._first_inputs = []  # of each column
        self._sequence_numbers: list[int | None] = []  # of each input
        for column, narrow, dataset in zip(self._columns, self._narrow_columns, self._datasets):
            self._first_inputs.append(len(inputs))
            if isinstance(column, RaggedColumn):
                allowance = dataset.allowance
                inputs += [
                    FeedInput(narrow.shape[2:], narrow.dtype, allowance, False, 2),
                    FeedInput((), _MASK, allowance, False, 2),
                ]
                dtypes += [column.dtype, _MASK]
                self._sequence_numbers += [len(set(self._sequence_numbers) - {None})] * 2
            else:
                inputs.append(FeedInput(narrow.shape[1:], narrow.dtype, dataset.allowance, dataset.manners.on_host))
                dtypes.append(column.dtype)
                self._sequence_numbers.append(None)
        return inputs, dtypes

    @property
    def _largest_rows(self) -> int:
        return _worst_batches(self._sampler.buckets)[0][0]

    def _expressions(self, dtypes: list[np.dtype]) -> tuple[tuple[fw.TensorVariable, ...], ...]:
        rows, lengths = _worst_batches(self._sampler.buckets)[0]
        batch, slab = [], []
        for each, dtype, number in zip(self._inputs, dtypes, self._sequence_numbers):
            sequence = None if number is None else (number, lengths[number])
            each.variable.tag.gpuslab_stand_in = Staged(rows, each.need.row_shape, sequence, self._time_major)
            piece = fw.T.as_tensor_variable(each.variable)
            # The check rides on a bound, since an Assert of the array itself would move it to the host.
            start = fw.Assert(STALE)(self.index - self._first, fw.T.eq(self.index, self._first), piece.shape[0] > 0)
            batch.append(fw.T.cast(piece[start:], dtype.name))
            slab.append(fw.T.cast(piece, dtype.name))
        return tuple(batch), tuple(slab)

    def _padded_rows(self, rows: Any, lengths: Any) -> list[int]:
        """What each input must hold for these batches."""
        lengths = np.atleast_2d(lengths)
        return [int(np.max(rows if k is None else rows * lengths[:, k])) for k in self._sequence_numbers]

    def _size_pieces(self) -> None:
        needed = self._padded_rows(*self._sampler.buckets.extents())
        for size, limit in self._bytes_and_limits(needed):
            if size > limit:
                raise TooLargeError(
                    f"The largest padded batch takes {format_size(size)}; the budget is {format_size(limit)}. Use "
                    f"max_tokens={max(needed) * limit // size * 7 // 8}, or gpuslab.configure(memory=...)."
                )
        for n_rows, each in zip(needed, self._inputs):
            each.resize(n_rows)

    def _make_routes(self) -> list[Route]:
        routes = []
        for column, k in zip(self._narrow_columns, self._first_inputs):
            padding = None
            if isinstance(column, RaggedColumn):
                padding = Padding(column.lengths, self._time_major, self._inputs[k + 1].slots)
            routes.append(Route(column, self._inputs[k].slots, last_stage=padding))
        return routes

    def check(self, fn: Any, *examples: Any, memory: Size | None = None) -> Estimate:
        fits_beside = estimates().fit_test(memory)

        def trials(batches: list[tuple[int, list[int]]]) -> Iterator[tuple[bool, int, list[int], Estimate]]:
            for rows, lengths in batches:
                piece = sum(n * s.need.row_bytes for n, s in zip(self._padded_rows(rows, lengths), self._inputs))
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

    def _refuse(self, problem: str, worst: Estimate, too_many: int, fit: Callable[[list[Any]], bool]) -> NoReturn:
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


def _worst_batches(buckets: Buckets) -> list[tuple[int, list[int]]]:
    """The fullest first. Memory grows with rows, with length and with their product, so it peaks at one of these."""
    rows, lengths = buckets.extents()
    tokens = rows * lengths.sum(axis=1)
    extremes = [
        np.lexsort((tokens, key))[-1] for key in (rows, *lengths.T, *(rows * lengths.T), tokens * lengths.max(1))
    ]
    numbers = [*np.argsort(-tokens, kind="stable")[:_FULLEST_TRIED], *extremes]
    distinct = dict.fromkeys((int(rows[k]), tuple(lengths[k].tolist())) for k in numbers)
    return [(n_rows, list(each)) for n_rows, each in distinct]
