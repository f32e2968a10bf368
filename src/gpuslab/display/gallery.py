"""Choosing what figure shows some rows, and paging through them."""

from __future__ import annotations

import contextlib
import math
from typing import TYPE_CHECKING, Sequence

import numpy as np

from gpuslab.array.indexing import read_to_ram
from gpuslab.array.preview import sampled_rows
from gpuslab.common.arguments import whole_number
from gpuslab.common.rows import Rows
from gpuslab.common.sizes import MiB
from gpuslab.display import html, panels
from gpuslab.display.captions import Captions
from gpuslab.display.drawing import Figure
from gpuslab.display.scales import Scale, declared_fills, scale_of
from gpuslab.errors import ArgumentError, GpuslabError, NotInstalledError
from gpuslab.sources.view import View

if TYPE_CHECKING:
    import ipywidgets

_USUAL_COUNT = {"images": 12, "signals": 6, "series": 2000, "table": 2000}
_MOST_COLUMNS = 32  # a longer vector is a signal
_MOST_PANELS, _MOST_CHANNELS, _MOST_STACKED = 100, 8, 128
_SMOOTH = 0.85  # the correlation of neighbouring rows, from which they are taken for steps in time


class Gallery:
    """The figures of one array. Each takes its scales and its missing values from the rows that it draws."""

    def __init__(
        self, view: View, n: int | None, shape: Sequence[int] | None, labels: object, kind: str | None
    ) -> None:
        view = view.unchecked()
        if not view.nbytes:
            raise ArgumentError(f"{view} has nothing to show.")
        try:
            self._shape = np.broadcast_to(0, view.shape[1:]).reshape(view.shape[1:] if shape is None else shape).shape
        except ValueError:
            raise ArgumentError(f"A row of shape {view.shape[1:]} can't have shape={shape}.") from None
        if kind not in (None, "images", "signals", "table") or (kind == "images" and len(self._shape) < 2):
            raise ArgumentError(f"kind={kind!r} must be 'signals', 'table', or with a row's shape= 'images'.")
        self._view, self._fills, self._captions = view, declared_fills(view), Captions(labels, view.shape[0])
        # The stored positions, which the figures name.
        self._stored_rows, *within = (each for axis, each in enumerate(view.axes) if axis not in view.dropped)
        self._places = within if self._shape == view.shape[1:] else list(map(range, self._shape))
        self._kind = self._kind_of(kind)
        usual = max(1, min(-(-_USUAL_COUNT[self._kind] // self._room_of_a_row()), 64 * MiB // view.row_bytes))
        self.n = usual if n is None else whole_number(n, "n", 1)
        if self._kind in ("images", "signals") and self.n > _MOST_PANELS:
            raise ArgumentError(f"n={n} is more than a figure shows ({_MOST_PANELS}). Use browse().")

    def _room_of_a_row(self) -> int:
        """The number of plain panels that one row takes."""
        row = np.broadcast_to(np.uint8(0), (1, *self._shape))
        if self._kind == "signals":
            return 3 if row.size // max(self._shape) > _MOST_CHANNELS else 1
        if self._kind == "images" and self._shape[-1] == 4:
            with contextlib.suppress(GpuslabError):  # only its own page may fail
                row = self._read(range(1))
        return _as_images(row, self._places)[0].shape[1] if self._kind == "images" else 1

    def _read(self, rows: Rows) -> np.ndarray:
        values = read_to_ram(self._view, rows).reshape(len(rows), *self._shape)
        return np.abs(values) if values.dtype.kind == "c" else values

    def _kind_of(self, asked: str | None) -> str:
        lengths = sorted(length for length in self._shape if length > 1)
        size, is_vector = math.prod(lengths), len(lengths) < 2
        if asked == "signals" and size <= _MOST_CHANNELS:
            return "series"
        if asked in (None, "signals") and is_vector and size <= _MOST_COLUMNS and self._is_a_series():
            return "series"
        if asked or is_vector:
            return asked or ("table" if size <= _MOST_COLUMNS else "signals")
        if len(lengths) > 2:
            return "images"
        few, many = lengths
        is_long = many > 4 * few if few <= _MOST_CHANNELS else few <= _MOST_STACKED and many >= 7 * few
        return "signals" if is_long else "images"

    def _is_a_series(self) -> bool:
        """Whether most columns change little from row to row. One column of many values is a signal in any case."""
        for count in (_USUAL_COUNT["series"], 100):
            with contextlib.suppress(GpuslabError):  # only its own page may fail
                return self._changes_slowly(*self._columns(range(min(self._view.shape[0], count))))
        return False

    @staticmethod
    def _changes_slowly(columns: np.ndarray, scales: list[Scale]) -> bool:
        if columns.shape[1] < 50:
            return False
        votes = []
        for column, scale in zip(columns, scales):
            values = (shares := scale.shares(column).clip(-1, 2))[~np.isnan(shares)]
            if len(np.unique(values)) > 20:
                is_alone = len(columns) == 1 and (column.dtype.kind == "f" or column.min() < 0)  # and no labels
                votes.append(is_alone or np.mean(np.diff(values) ** 2) < 2 * (1 - _SMOOTH) * values.var())
        return sum(votes) > len(votes) / 2

    def _columns(self, rows: Rows) -> tuple[np.ndarray, list[Scale]]:
        columns = self._read(rows).reshape(len(rows), -1).T[:_MOST_COLUMNS]
        return columns, [scale_of(column, self._fills) for column in columns]

    def sample(self, seed: int) -> Figure:
        """A figure of random rows. For a series, the seed is the number of the stretch that is drawn."""
        if self._kind != "series":
            return self.figure(sampled_rows(self._view, self.n, seed))
        return self._page(whole_number(seed, "seed", 0) % -(-self._view.shape[0] // self.n) * self.n)

    def _page(self, first: int) -> Figure:
        return self.figure(np.arange(first, min(first + self.n, self._view.shape[0])))

    def figure(self, rows: np.ndarray) -> Figure:
        stored = [self._stored_rows[row] for row in rows.tolist()]
        if self._kind in ("series", "table"):
            return self._figure_of_columns(rows, stored)
        magnitudes = "magnitudes" if self._view.dtype.kind == "c" else ""
        if self._kind == "images":
            values, channels, note = _as_images(self._read(rows), self._places)
        else:
            values, channels, times, note = _as_signals(self._read(rows), self._places)
        scales = [scale_of(each, self._fills, self._kind == "images") for each in values.swapaxes(0, 1)]
        note = ", ".join(filter(None, [note, magnitudes]))
        if self._kind == "images":
            return panels.images(values, self._captions.of(rows, stored, 18), scales, channels, note)
        return panels.signals(values, self._captions.of(rows, stored, 56), scales, channels, times, note)

    def _figure_of_columns(self, rows: np.ndarray, stored: list[int]) -> Figure:
        (columns, scales), n_rows, size = self._columns(rows), self._view.shape[0], math.prod(self._shape)
        left_out = (
            f"; the first {len(columns)} of {size:,} columns, so slice it for others" if size > len(columns) else ""
        )
        names = [f"column {number}" for number in _flat(self._places)[: len(columns)]]
        labels = self._captions.labels_of(rows)
        if self._kind == "table":
            return panels.histograms(columns, scales, names, labels, f"{len(rows):,} of {n_rows:,} rows{left_out}")
        total = f" of {n_rows:,}" if self._stored_rows == range(n_rows) else ""
        note = f"rows {stored[0]:,} to {stored[-1]:,}{total}{left_out}"
        times = self._stored_rows[rows[0] : rows[-1] + 1]
        return panels.series(columns, times, scales, names if self._shape else [""], labels, note)

    def pager(self) -> ipywidgets.VBox:
        """A widget with a slider, which shows a page of rows at a time."""
        try:
            import ipywidgets
        except ImportError as error:
            raise NotInstalledError("browse needs ipywidgets: install gpuslab's [jupyter] extra.") from error
        last = (self._view.shape[0] - 1) // self.n * self.n
        slider = ipywidgets.IntSlider(
            max=last, step=self.n, description="from row", continuous_update=False, layout={"width": "600px"}
        )
        slider.readout = self._stored_rows == range(self._view.shape[0])  # else it would differ from the captions
        layout = {"object_fit": "contain", "align_self": "flex-start", "margin": "0"}
        page = ipywidgets.Image(format="png", layout=layout)
        pager = ipywidgets.VBox([slider, page])

        def turn(change: object) -> None:
            try:
                page.value, pager.children = self._page(slider.value)._repr_png_(), [slider, page]
            except Exception as error:  # a widget's own errors go to a log that nobody sees
                title = f"The rows from {self._stored_rows[slider.value]:,} on can't be shown"
                message = html.card(title, html.paragraph(str(error)))
                page.value, pager.children = b"", [slider, ipywidgets.HTML(message)]

        turn(None)
        slider.observe(turn, "value")
        return pager


def _flat(places: Sequence[range]) -> range:
    """The numbers of these axes' values in a row: the stored ones, if only one axis has several."""
    long = [each for each in places if len(each) > 1] or places[-1:]
    return long[0] if len(long) == 1 else range(math.prod(map(len, places)))


def _as_signals(rows: np.ndarray, places: list[range]) -> tuple[np.ndarray, range, range, str]:
    """The rows as (rows, channels, time), the numbers of the channels and times, and a note on what is left out."""
    time = int(np.argmax(rows.shape[1:]))  # the longest axis
    values = np.moveaxis(rows, 1 + time, -1).reshape(len(rows), -1, len(places[time]))
    note = f"the first {_MOST_STACKED} of {values.shape[1]:,} channels" if values.shape[1] > _MOST_STACKED else ""
    return values[:, :_MOST_STACKED], _flat(places[:time] + places[time + 1 :]), places[time], note


def _has_alpha(rows: np.ndarray) -> bool:
    """Whether a fourth channel is mostly opaque or clear. Otherwise four channels are bands or slices."""
    if rows.ndim != 4 or rows.shape[-1] != 4:
        return False
    fourth, opaque = rows[..., 3], 255 if rows.dtype == "u1" else 1
    return bool((fourth == opaque).any() and np.isin(fourth, (0, opaque)).mean() > 0.9)


def _as_images(rows: np.ndarray, places: list[range]) -> tuple[np.ndarray, range, str]:
    """The rows as (rows, panels, height, width[, colours]), the panels' numbers, and a note on what is left out."""
    notes, places, has_alpha = [], list(places), _has_alpha(rows)
    while rows.ndim > 4 or (rows.ndim == 4 and min(rows.shape[1], rows.shape[3]) > _MOST_CHANNELS):
        lengths = rows.shape[1:]
        is_channels_first = rows.ndim == 5 and lengths[0] <= _MOST_CHANNELS < min(lengths[1:])
        axis = 2 if is_channels_first else 3 if rows.ndim == 4 and lengths[2] < lengths[0] == lengths[1] else 1
        slices = places.pop(axis - 1)
        total = f" of {len(slices)}" if slices == range(len(slices)) else ""
        if len(slices) > 1:
            notes.append(f"slice {slices[len(slices) // 2]}{total}")
        rows = np.moveaxis(rows, axis, 0)[len(slices) // 2]
    rows, channels = (rows[:, None], range(1)) if rows.ndim == 3 else (rows, places[0])
    if rows.shape[3] <= _MOST_CHANNELS and rows.shape[3] <= rows.shape[1] > 1:
        rows, channels = np.moveaxis(rows, 3, 1), places[-1]
    return np.moveaxis(rows, 1, 3)[:, None] if rows.shape[1] == 3 or has_alpha else rows, channels, ", ".join(notes)
