"""Plots of a run, of a shuffle and of a function's memory. They need matplotlib, which the [jupyter] extra has."""

from __future__ import annotations

import itertools
import threading
import time
from typing import Any, Iterator

import numpy as np

import gpuslab
from gpuslab.common.arguments import kind_of
from gpuslab.common.counters import Counters
from gpuslab.common.rows import as_vector
from gpuslab.common.sizes import MiB, Size
from gpuslab.display.drawing import Figure, drawing
from gpuslab.display.html import BLUE, GREEN, ORANGE, RED
from gpuslab.epochs.loop import Epochs
from gpuslab.errors import WrongTypeError
from gpuslab.runtime import owned
from gpuslab.sampling.bucket_sampler import BucketSampler
from gpuslab.sampling.epoch_sampler import Position
from gpuslab.sampling.streams import subset_of

__all__ = ["memory", "shuffle_quality", "timeline"]

_MOST_ROWS, _MOST_DOTS, _CLASSES = 200_000, 15_000, 10
_BINS = 256  # of a timeline
_RECORDED = ("reading", "waiting", "uploading")


class timeline:
    """A record of where the time goes inside a `with` block. It shows itself as a figure.

    Attributes:
        seconds: The totals of reading (over all threads), waiting, uploading and computing, which is all the rest.
        verdict: One line on what limits the run.
    """

    def __init__(self) -> None:
        self._bins = np.zeros((len(_RECORDED), _BINS))
        self._width, self._lock = 1e-4, threading.Lock()
        self._started, self._ended = time.perf_counter(), 0.0

    def __enter__(self) -> timeline:
        self._started = time.perf_counter()
        owned(Counters).recorders.append(self._record)
        return self

    def __exit__(self, *exception: object) -> None:
        owned(Counters).recorders.remove(self._record)
        self._ended = time.perf_counter()

    def _record(self, activity: str, started: float, ended: float) -> None:
        start, end = max(0, started - self._started), max(0, ended - self._started)
        with self._lock:
            self._cover(end)
            row = self._bins[_RECORDED.index(activity)]
            for number in range(int(start / self._width), int(end / self._width) + 1):
                row[number] += min(end, (number + 1) * self._width) - max(start, number * self._width)

    def _cover(self, seconds: float) -> None:
        """Widen the bins until they reach this far, so that a long run takes no more memory."""
        while seconds >= self._width * _BINS:
            merged = self._bins.reshape(len(_RECORDED), -1, 2).sum(2)
            self._bins, self._width = np.hstack([merged, np.zeros_like(merged)]), 2 * self._width

    def _binned(self) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The bins' edges, and each activity's seconds in them."""
        elapsed = (self._ended or time.perf_counter()) - self._started
        with self._lock:
            self._cover(elapsed)
            edges = np.append(np.arange(0, elapsed, self._width), elapsed)
            spent = dict(zip(_RECORDED, self._bins[:, : len(edges) - 1].copy()))
        return edges, {**spent, "computing": (np.diff(edges) - spent["waiting"] - spent["uploading"]).clip(0)}

    @property
    def seconds(self) -> dict[str, float]:
        return {activity: float(bins.sum()) for activity, bins in self._binned()[1].items()}

    @property
    def verdict(self) -> str:
        seconds = self.seconds
        total = sum(seconds.values()) - seconds["reading"]
        waiting, uploading, computing = (seconds[name] / total for name in ("waiting", "uploading", "computing"))
        if waiting >= max(uploading, computing):
            return f"Reading limits this run: it waits for data {waiting:.0%} of the time. See gpuslab bench."
        if uploading >= computing:
            return f"Uploading limits this run, with {uploading:.0%} of the time. Store a narrower dtype."
        return f"Computing limits this run, with {computing:.0%} of the time; the data takes {1 - computing:.0%}."

    def figure(self) -> Figure:
        edges, spent = self._binned()
        with drawing(9, 3.2) as figure:
            lanes = figure.subplots(len(spent), sharex=True, squeeze=False)[:, 0]
            for axes, (activity, seconds), colour in zip(lanes, spent.items(), (GREEN, RED, ORANGE, BLUE)):
                axes.stairs((seconds / np.diff(edges)).clip(0, 1), edges, fill=True, color=colour)
                axes.set(ylim=(0, 1), xlim=(0, edges[-1]), yticks=[])
                axes.set_ylabel(f"{activity}\n{seconds.sum():.2f} s", rotation=0, ha="right", va="center")
            lanes[0].set_title(self.verdict, loc="left")
            lanes[-1].set_xlabel("seconds")
        return figure

    def _repr_png_(self) -> bytes:
        return self.figure()._repr_png_()

    def __repr__(self) -> str:
        return self.verdict


def shuffle_quality(feed: Epochs[Any]) -> Figure:
    """A figure of the rows in an epoch's first batches, and of how they would mix ten sorted classes. Reads nothing."""
    if not isinstance(feed, Epochs):
        raise WrongTypeError(f"Pass a gpuslab.Feed or gpuslab.batches, not a {kind_of(feed)}.")
    batches, n_rows, order = list(_first_batches(feed)), feed._arrays[0]["shape"][0], feed._sampler.order
    random = np.random.default_rng(0)
    true = [random.choice(order.n_rows, len(rows), replace=False) for rows in batches]
    subset = subset_of(order, feed.epoch)
    true = true if subset is None else [subset[rows] for rows in true]
    ours, best = (np.mean([_entropy(rows * _CLASSES // n_rows) for rows in each]) for each in (batches, true))
    numbers, rows = np.repeat(np.arange(len(batches)), list(map(len, batches))), np.concatenate(batches)
    step = -(-len(rows) // _MOST_DOTS)
    with drawing(9, 3) as figure:
        axes = figure.subplots()
        axes.scatter(numbers[::step], rows[::step], s=2, linewidths=0)
        axes.set(xlabel="batch", ylabel="row in the file", ylim=(0, n_rows))
        share = ours / best if best else 1
        axes.set_title(
            f"On a file sorted by class, a batch has {share:.0%} of a true shuffle's label entropy", loc="left"
        )
    return figure


def _first_batches(feed: Epochs[Any]) -> Iterator[np.ndarray]:
    sampler, start = feed._sampler, Position(feed.epoch)
    size = sampler.batch_size
    count = min(len(feed), max(1, _MOST_ROWS // size))
    if isinstance(sampler, BucketSampler):
        yield from (as_vector(request.rows) for request in itertools.islice(sampler.requests(start, 0, int), count))
        return
    buffers = sampler.split(start).buffers(sampler.rank, 0, min(count * size, sampler.n_rows(start)))
    rows = np.concatenate(list(buffers))
    yield from np.split(rows, range(size, len(rows), size))


def _entropy(classes: np.ndarray) -> float:
    shares = np.unique(classes, return_counts=True)[1] / len(classes)
    return float(-(shares * np.log(shares)).sum())


def memory(fn: Any, *examples: Any, memory: Size | None = None) -> Figure:
    """A figure of the estimated peak memory against the batch size. Arguments are as for `max_batch_size`."""
    largest = gpuslab.max_batch_size(fn, *examples, memory=memory)
    from gpuslab.graph.estimate.functions import describe_memory, estimate_with_rows

    sizes = np.unique([*np.linspace(1, 1.25 * largest + 1, 12).astype(int), largest]).tolist()
    peaks = [estimate_with_rows(fn, examples, rows).peak_bytes / MiB for rows in sizes]
    with drawing(9, 3) as figure:
        axes = figure.subplots()
        axes.plot(sizes, peaks)
        axes.plot([largest], [peaks[sizes.index(largest)]], "o", color=RED)
        axes.axvspan(largest, sizes[-1], color=RED, alpha=0.15, linewidth=0)
        axes.set(xlabel="rows in a batch", ylabel="peak, MiB", xlim=(0, sizes[-1]), ylim=(0, None))
        axes.set_title(f"Batches of up to {largest:,} rows fit: {describe_memory(memory)}", loc="left")
    return figure
