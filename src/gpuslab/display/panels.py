"""Drawing values as images, lines and histograms."""

from __future__ import annotations

from typing import Any, Iterable, Sequence

import numpy as np

from gpuslab.display.drawing import Figure, drawing, matplotlib
from gpuslab.display.html import BLUE, ORANGE
from gpuslab.display.scales import Scale

_MOST_POINTS = 4000  # of a line
_GREYS = matplotlib.colormaps["gray"].with_extremes(bad=ORANGE)


def _panels(figure: Figure, count: int, across: int) -> list[Any]:
    return [figure.add_subplot(-(-count // across), across, number + 1) for number in range(count)]


def _headed(figure: Figure, notes: Iterable[str], scales: Iterable[Scale] = (), is_missing: bool = False) -> None:
    fills = sorted({fill for scale in scales for fill in scale.fills if fill == fill})[:3]
    missing = " or ".join(["missing values are orange: NaN", *(f"{fill:.6g}" for fill in fills)])
    if text := "; ".join(filter(None, [*notes, missing * is_missing])):
        figure.suptitle(text, fontsize=9, wrap=True)


def images(values: np.ndarray, captions: Sequence[str], scales: Sequence[Scale], note: str) -> Figure:
    """`values` is (rows, panels, height, width), perhaps with a last axis of colours. Each panel has a scale."""
    n_panels, is_missing = len(scales), False
    across = n_panels * max(1, min(len(values), 6 // n_panels))
    lines = 1 + any("\n" in caption for caption in captions) + (n_panels > 1)
    shape = min(1.0, max(0.5, values.shape[2] / values.shape[3]))
    down, side = -(-len(values) * n_panels // across), max(1.5, 4 / across)
    is_shared = len(set(map(str, scales))) == 1
    with drawing(side * across, 0.35 + (side * shape + 0.18 * lines) * down) as figure:
        for number, axes in enumerate(_panels(figure, len(values) * n_panels, across)):
            row, k = divmod(number, n_panels)
            image = scales[k].shares(values[row, k]).clip(0, 1)
            is_missing |= bool(np.isnan(image).any())
            if image.ndim == 3:
                image[np.isnan(image).any(2)] = matplotlib.colors.to_rgba(ORANGE)[: image.shape[2]]
            aspect = "equal" if max(image.shape[:2]) <= 4 * min(image.shape[:2]) else "auto"
            axes.imshow(image, cmap=_GREYS, vmin=0, vmax=1, aspect=aspect)
            channel = f"\nchannel {k}" + f": {scales[k]}" * (not is_shared)
            axes.set_title(captions[row] + channel * (n_panels > 1), fontsize=9 if n_panels == 1 else 8)
            axes.set_axis_off()
        span = f"black to white is {scales[0] if is_shared else 'the range above each channel'}"
        _headed(figure, [span, note], scales, is_missing)
    return figure


def _line(axes: Any, line: np.ndarray, first: int = 0, level: float | None = None) -> bool:
    """Tells whether values are missing. Of a long line, each stretch's least and greatest are drawn."""
    times, is_missing = np.arange(first, first + len(line)), np.isnan(line)
    if len(line) > _MOST_POINTS:
        starts = np.arange(0, len(line), -(-2 * len(line) // _MOST_POINTS))
        line = np.stack([np.fmin.reduceat(line, starts), np.fmax.reduceat(line, starts)], 1).ravel()
        times, is_missing = times[starts].repeat(2), np.logical_or.reduceat(is_missing, starts).repeat(2)
    axes.plot(times, line, linewidth=0.9 if level is None else 0.6, color=BLUE, marker="." if len(line) < 20 else "")
    if is_missing.any():
        place = {"transform": axes.get_xaxis_transform()} if level is None else {}
        axes.scatter(times[is_missing], np.full(is_missing.sum(), level or 0.03), s=20, c=ORANGE, marker="|", **place)
    return bool(is_missing.any())


def signals(values: np.ndarray, captions: Sequence[str], scales: Sequence[Scale], note: str) -> Figure:
    """`values` is (rows, channels, time). Several channels are stacked, each at its own scale."""
    across, n_channels, is_missing = min(2, len(values)), len(scales), False
    with drawing(9, 0.2 + max(1.5, 0.9 + 0.11 * n_channels) * -(-len(values) // across)) as figure:
        for axes, signal, caption in zip(_panels(figure, len(values), across), values, captions):
            if n_channels == 1:
                is_missing |= _line(axes, scales[0].with_nans(signal[0]))
            else:
                for k, (channel, scale) in enumerate(zip(signal, scales)):
                    shares = np.ma.masked_invalid(scale.shares(channel))
                    is_missing |= _line(axes, k - (shares - np.ma.median(shares)).clip(-2, 2).filled(np.nan), level=k)
                ticks = range(0, n_channels, -(-n_channels // 16))
                axes.set(ylim=(n_channels - 0.3, -0.7), yticks=ticks, ylabel="channel")
            axes.set_title(caption, fontsize=9, loc="left")
        _headed(figure, ["each channel is centred, and has its own scale" * (n_channels > 1), note], scales, is_missing)
    return figure


def series(columns: np.ndarray, first: int, scales: Sequence[Scale], note: str) -> Figure:
    """Each column over its rows, of which `first` is the first."""
    is_missing = False
    with drawing(9, 1.2 + max(0.5, 1.5 / len(columns) ** 0.5) * len(columns)) as figure:
        panels = figure.subplots(len(columns), sharex=True, squeeze=False)[:, 0]
        for number, (axes, column, scale) in enumerate(zip(panels, columns, scales)):
            is_missing |= _line(axes, scale.with_nans(column), first)
            axes.set_ylabel(f"column {number}" * (len(columns) > 1), rotation=0, ha="right", va="center", fontsize=9)
        panels[-1].set_xlabel("row")
        _headed(figure, [note], scales, is_missing)
    return figure


def histograms(columns: np.ndarray, scales: Sequence[Scale], note: str) -> Figure:
    across = min(4, len(columns))
    with drawing(max(4, 2.25 * across), 0.3 + 1.5 * -(-len(columns) // across)) as figure:
        for number, (axes, column, scale) in enumerate(zip(_panels(figure, len(columns), across), columns, scales)):
            present = (values := scale.with_nans(column).astype(float))[~np.isnan(values)]
            if len(present) and present.min() == present.max():
                axes.bar([0], [len(present)], 0.2, tick_label=f"{present[0]:.10g}")
                axes.set_xlim(-1, 1)
            elif len(present):
                # Bins must be wider than the rounding of their edges.
                offset = present.min() if np.ptp(present) < 1e-6 * abs(present.min()) else 0
                axes.hist(present - offset, bins=24)
                axes.set_xlabel(f"+ {offset:.17g}" * bool(offset), fontsize=8)
            missing = f", {len(column) - len(present):,} missing" * (len(present) < len(column))
            fills = "".join(f" ({fill:g})" for fill in scale.fills[-1:] if fill in column)
            axes.set_title(f"column {number}{missing}{fills}", fontsize=9)
        _headed(figure, [note])
    return figure
