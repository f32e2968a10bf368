"""Rows as images, signals or histograms."""

from __future__ import annotations

import math
from typing import Any, Sequence

import numpy as np

from gpuslab.common.arguments import whole_number
from gpuslab.common.sizes import MiB
from gpuslab.display.drawing import Figure, drawing
from gpuslab.errors import ArgumentError, NotInstalledError
from gpuslab.loader.indexing import read_to_ram
from gpuslab.loader.opening import open_view
from gpuslab.sources.view import View

_USUAL_COUNT = {"images": 12, "signals": 6, "table": 2000}
_CHANNELS = (1, 3, 4)
_MOST_COLUMNS = 32  # a longer vector is a signal
_MOST_PANELS, _MOST_LINES, _MOST_PIXELS = 100, 8, 400


class Gallery:
    def __init__(self, view: View, n: int | None, shape: Sequence[int] | None, labels: Any, kind: str | None) -> None:
        if not view.nbytes:
            raise ArgumentError(f"{view} has nothing to show.")
        try:
            self._shape = np.broadcast_to(0, view.shape[1:]).reshape(view.shape[1:] if shape is None else shape).shape
        except ValueError:
            raise ArgumentError(f"A row of shape {view.shape[1:]} can't have shape={shape}.") from None
        self._view, self._kind = view, kind or _kind_of(self._shape)
        if self._kind not in _USUAL_COUNT or (self._kind == "images" and len(self._shape) < 2):
            raise ArgumentError(f"kind={kind!r} must be 'signals', 'table', or with a row's shape= 'images'.")
        usual = max(1, min(_USUAL_COUNT[self._kind], 64 * MiB // view.row_bytes))
        self.n = usual if n is None else whole_number(n, "n", 1)
        if self._kind != "table" and self.n > _MOST_PANELS:
            raise ArgumentError(f"n={n} is more than a figure shows ({_MOST_PANELS}). Use browse().")
        is_text = isinstance(labels, (list, tuple)) or getattr(getattr(labels, "dtype", None), "kind", "") in (
            "O",
            "U",
            "S",
        )
        self._labels = None if labels is None else np.asarray(labels) if is_text else open_view(labels)
        if self._labels is not None and self._labels.shape[0] != view.shape[0]:
            raise ArgumentError(f"There are {self._labels.shape[0]:,} labels for {view.shape[0]:,} rows.")

    def figure(self, rows: np.ndarray) -> Figure:
        values = read_to_ram(self._view, rows).reshape(len(rows), *self._shape)
        values = np.abs(values) if values.dtype.kind == "c" else values
        if self._kind == "table":
            return _histograms(values.reshape(len(rows), -1)[:, :_MOST_COLUMNS].astype(float))
        return (_images if self._kind == "images" else _signals)(values, self._captions(rows))

    def _captions(self, rows: np.ndarray) -> list[str]:
        if self._labels is None:
            return [f"row {row:,}" for row in rows]
        labels = read_to_ram(self._labels, rows) if isinstance(self._labels, View) else self._labels[rows]
        return [f"row {row:,}: {_label(np.ravel(label))}"[:32] for row, label in zip(rows, labels)]

    def pager(self) -> Any:
        try:
            import ipywidgets
        except ImportError as error:
            raise NotInstalledError("browse needs ipywidgets: install gpuslab's [jupyter] extra.") from error
        n_rows = self._view.shape[0]
        last = (n_rows - 1) // self.n * self.n
        slider = ipywidgets.IntSlider(
            max=last, step=self.n, description="from row", continuous_update=False, layout={"width": "600px"}
        )
        page = ipywidgets.Image(
            format="png", layout={"object_fit": "contain", "align_self": "flex-start", "margin": "0"}
        )

        def turn(change: object = None) -> None:
            page.value = self.figure(np.arange(slider.value, min(slider.value + self.n, n_rows)))._repr_png_()

        slider.observe(turn, "value")
        turn()
        return ipywidgets.VBox([slider, page])


def _kind_of(shape: tuple[int, ...]) -> str:
    if len(shape) < 2:
        return "table" if math.prod(shape) <= _MOST_COLUMNS else "signals"
    return "signals" if len(shape) == 2 and min(shape) <= _MOST_LINES and max(shape) > 4 * min(shape) else "images"


def _label(values: np.ndarray) -> str:
    if len(values) > 1 and values.dtype.kind in "biuf" and np.count_nonzero(values) == 1 == values.sum():
        return str(values.argmax())  # one-hot
    return " ".join(
        f"{v:g}" if isinstance(v, float) else v.decode(errors="replace") if isinstance(v, bytes) else str(v)
        for v in values[:4].tolist()
    )


def _panels(figure: Figure, count: int, across: int) -> list[Any]:
    return [figure.add_subplot(-(-count // across), across, number + 1) for number in range(count)]


def _images(images: np.ndarray, captions: list[str]) -> Figure:
    if images.ndim == 4 and images.shape[-1] not in _CHANNELS and images.shape[1] in _CHANNELS:
        images = np.moveaxis(images, 1, -1)
    while images.ndim > 4 or (images.ndim == 4 and images.shape[-1] not in _CHANNELS[1:]):
        axis = 1 if images.ndim > 4 else 3 if images.shape[3] < images.shape[1] else 1  # a volume's middle slice
        images = images.take(images.shape[axis] // 2, axis)
    step = -(-max(images.shape[1:3]) // _MOST_PIXELS)
    images = images[:, ::step, ::step].astype(np.float32)
    finite = images[np.isfinite(images)]
    low, high = min(0, finite.min(initial=0)), finite.max(initial=0)
    high = 1 if low == 0 and 0.5 < high <= 1 else 255 if low == 0 and 128 < high <= 255 else high
    images = np.nan_to_num((images - low) / ((high - low) or 1)).clip(0, 1)
    across = min(6, len(images))
    with drawing(1.5 * across, 1.7 * -(-len(images) // across)) as figure:
        for axes, image, caption in zip(_panels(figure, len(images), across), images, captions):
            axes.imshow(image, cmap="gray", vmin=0, vmax=1)
            axes.set_title(caption, fontsize=9)
            axes.set_axis_off()
    return figure


def _signals(signals: np.ndarray, captions: list[str]) -> Figure:
    across = min(2, len(signals))
    with drawing(9, 1.5 * -(-len(signals) // across)) as figure:
        for axes, signal, caption in zip(_panels(figure, len(signals), across), signals, captions):
            signal = np.atleast_1d(signal)
            lines = np.moveaxis(signal, int(np.argmax(signal.shape)), 0).reshape(max(signal.shape), -1)
            axes.plot(lines[:, :_MOST_LINES], linewidth=0.9)
            axes.set_title(caption, fontsize=9, loc="left")
    return figure


def _histograms(table: np.ndarray) -> Figure:
    across = min(4, table.shape[1])
    with drawing(max(4, 2.25 * across), 0.3 + 1.5 * -(-table.shape[1] // across)) as figure:
        for number, (axes, column) in enumerate(zip(_panels(figure, table.shape[1], across), table.T)):
            finite = column[np.isfinite(column)]
            axes.hist(finite, bins=24)
            missing = f", {len(column) - len(finite)} not finite" * (len(finite) < len(column))
            axes.set_title(f"column {number}{missing}", fontsize=9)
        figure.suptitle(f"{len(table):,} rows", fontsize=10)
    return figure
