"""Drawing values as images, lines and histograms."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Iterable, Literal, Sequence

import numpy as np

from gpuslab.display.drawing import Figure, drawing, matplotlib
from gpuslab.display.html import BLUE, ORANGE
from gpuslab.display.scales import Scale
from gpuslab.sources.names import in_natural_order

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_POINTS = 4000  # of a line
_GREYS = matplotlib.colormaps["gray"].with_extremes(bad=ORANGE)
_MANY_CLASSES = matplotlib.colormaps["viridis"].with_extremes(bad=ORANGE)
_MOST_GREYS, _MOST_NAMED = 8, 12  # classes
_PIXELS_AN_INCH = 86  # of a panel, less its margins
_MOST_SWING = 2  # of a stacked line, in its usual ranges


def _panels(figure: Figure, count: int, across: int) -> list[Axes]:
    return [figure.add_subplot(-(-count // across), across, number + 1) for number in range(count)]


def _add_heading(figure: Figure, notes: Iterable[str], scales: Iterable[Scale] = (), is_missing: bool = False) -> None:
    fills = sorted({fill for scale in scales for fill in scale.fills if fill == fill})[:3]
    missing = " or ".join(["missing values are orange: NaN", *(f"{fill:.6g}" for fill in fills)])
    if text := "; ".join(filter(None, [*notes, missing if is_missing else ""])):
        figure.suptitle(text, fontsize=9, wrap=True)


def images(values: np.ndarray, captions: Sequence[str], scales: Sequence[Scale], channels: range, note: str) -> Figure:
    """A grid of images. `values` is (rows, panels, height, width), perhaps with colours last; a panel has a scale."""
    n_panels, is_missing = len(scales), False
    across = n_panels * max(1, min(len(values), 6 // n_panels))
    lines = 1 + any("\n" in caption for caption in captions) + (n_panels > 1)
    shape = min(1.0, max(0.5, values.shape[2] / values.shape[3]))
    down, side = -(-len(values) * n_panels // across), max(1.5, 4 / across)
    is_shared = len(set(map(str, scales))) == 1
    with drawing(side * across, 0.35 + (side * shape + 0.18 * lines) * down) as figure:
        for number, axes in enumerate(_panels(figure, len(values) * n_panels, across)):
            row, k = divmod(number, n_panels)
            pixels = side * _PIXELS_AN_INCH
            image = _pooled(values[row, k], scales[k], int(pixels * shape), int(pixels)).clip(0, 1)
            is_missing |= bool(np.isnan(image).any())
            if image.ndim == 3:
                image[np.isnan(image).any(2)] = matplotlib.colors.to_rgba(ORANGE)[: image.shape[2]]
            aspect: Literal["auto", "equal"] = "auto" if _is_stretched(values[row, k]) else "equal"
            shades = _MANY_CLASSES if len(scales[k].classes) > _MOST_GREYS else _GREYS
            axes.imshow(image, cmap=shades, vmin=0, vmax=1, aspect=aspect, interpolation_stage="rgba")
            channel = f"\nchannel {channels[k]}" + (f": {scales[k]._replace(classes=())}" if not is_shared else "")
            axes.set_title(captions[row] + (channel if n_panels > 1 else ""), fontsize=9 if n_panels == 1 else 8)
            axes.set_axis_off()
        ends = "dark to light" if any(len(scale.classes) > _MOST_GREYS for scale in scales) else "black to white"
        span = f"{ends} is {scales[0] if is_shared else 'the range above each channel'}"
        clipped = "values beyond are clipped" if any(scale.is_clipping for scale in scales) else ""
        _add_heading(figure, [span, clipped, note], scales, is_missing)
    return figure


def _pooled(image: np.ndarray, scale: Scale, most_height: int, most_width: int) -> np.ndarray:
    """The image's shades at the size of its panel, with a trace of every pixel.

    A block of pixels gives its mean, or in a mask its rarest class. A block with a missing value is missing.
    """
    steps = [-(-image.shape[0] // most_height), -(-image.shape[1] // most_width)]
    down, across = steps if _is_stretched(image) else [max(steps)] * 2
    if down == across == 1:
        return scale.shares(image)
    starts = np.arange(0, image.shape[1], across)
    bands = (scale.shares(image[top : top + down]) for top in range(0, len(image), down))  # to bound the memory
    if scale.classes:
        return _rarest(bands, starts, len(scale.classes))
    widths = np.diff(starts, append=image.shape[1]).reshape(-1, *[1] * (image.ndim - 2))
    return np.stack([np.add.reduceat(band.mean(0), starts) / widths for band in bands])


def _is_stretched(image: np.ndarray) -> bool:
    return max(image.shape[:2]) > 4 * min(image.shape[:2])


def _rarest(bands: Iterable[np.ndarray], starts: np.ndarray, n_classes: int) -> np.ndarray:
    """The shade of the rarest class in each block of pixels, so that a thin structure stays in the picture."""
    shades = np.append(np.linspace(0, 1, n_classes), np.nan)
    numbers = [np.nan_to_num(band * (n_classes - 1), nan=n_classes).round().astype(np.uint8) for band in bands]
    counts = sum(np.bincount(band.ravel(), minlength=len(shades)) for band in numbers)
    by_rarity = np.append(n_classes, np.argsort(np.asarray(counts)[:-1]))  # the missing first
    ranks = np.argsort(by_rarity)
    return np.stack([shades[by_rarity[np.minimum.reduceat(ranks[band].min(0), starts)]] for band in numbers])


def _line(axes: Axes, line: np.ndarray, places: range, level: float | None = None) -> bool:
    """Draw a line, and tell whether values are missing. A long one shows each stretch's least and greatest value."""
    starts = np.arange(0, len(line), -(-2 * len(line) // _MOST_POINTS) if len(line) > _MOST_POINTS else 1)
    times, is_missing = places.start + starts * places.step, np.logical_or.reduceat(np.isnan(line), starts)
    ends = [np.fmin.reduceat(line, starts), np.fmax.reduceat(line, starts)] if len(starts) < len(line) else [line]
    is_there = np.pad(~np.isnan(ends[0]), 1)
    is_marked = is_there[1:-1] & ((len(line) < 20) | ~(is_there[:-2] | is_there[2:]))  # no line leads to a lone point
    marks = {"marker": ".", "markevery": is_marked.repeat(len(ends)).tolist()} if is_marked.any() else {}
    width = 0.9 if level is None else 0.6
    axes.plot(times.repeat(len(ends)), np.stack(ends, 1).ravel(), linewidth=width, markersize=3, color=BLUE, **marks)
    if is_missing.any():
        transform = axes.get_xaxis_transform() if level is None else axes.transData
        heights = np.full(is_missing.sum(), level or 0.03)
        axes.scatter(times[is_missing], heights, s=20, c=ORANGE, marker="|", transform=transform)
    return bool(is_missing.any())


def signals(
    values: np.ndarray, captions: Sequence[str], scales: Sequence[Scale], channels: range, times: range, note: str
) -> Figure:
    """A panel of lines for each row. `values` is (rows, channels, time), and channels are stacked."""
    across, n_channels, is_missing, clipped = min(2, len(values)), len(scales), False, set()
    with drawing(9, 0.2 + max(1.5, 0.9 + 0.11 * n_channels) * -(-len(values) // across)) as figure:
        for axes, signal, caption in zip(_panels(figure, len(values), across), values, captions):
            if n_channels == 1:
                is_missing |= _line(axes, scales[0].with_nans(signal[0]), times)
            else:
                for k, (channel, scale) in enumerate(zip(signal, scales)):
                    shares = np.ma.masked_invalid(scale.shares(channel))
                    swings = (shares - np.ma.median(shares)).filled(np.nan)
                    clipped.update([channels[k]] if (abs(swings) > _MOST_SWING).any() else [])
                    is_missing |= _line(axes, k - swings.clip(-_MOST_SWING, _MOST_SWING), times, level=k)
                ticks = range(0, n_channels, -(-n_channels // 16))
                axes.set(ylim=(n_channels - 0.3, -0.7), ylabel="channel")
                axes.set_yticks(ticks, [str(channels[k]) for k in ticks])
            axes.set_title(caption, fontsize=9, loc="left")
        notes = ["each channel is centred, and has its own scale" if n_channels > 1 else "", note]
        if clipped:
            listed = ", ".join(map(str, sorted(clipped)[:_MOST_NAMED]))
            notes.append(f"peaks are clipped in channel {listed}{' and more' if len(clipped) > _MOST_NAMED else ''}")
        _add_heading(figure, notes, scales, is_missing)
    return figure


def _coded(labels: Sequence[str]) -> tuple[np.ndarray, dict[int, str]]:
    """A number for each label, and the names of some numbers. Many different numbers stand for themselves."""
    names = in_natural_order(set(labels))
    if len(names) > _MOST_NAMED:
        with contextlib.suppress(ValueError):
            return np.array(labels, float), {}
    codes = {name: code for code, name in enumerate(names)}
    named = range(0, len(names), -(-len(names) // _MOST_NAMED))
    return np.array([codes[label] for label in labels]), {code: names[code][:20] for code in named}


def series(
    columns: np.ndarray, rows: range, scales: Sequence[Scale], names: Sequence[str], labels: list[str] | None, note: str
) -> Figure:
    """A line for each column over its rows, and below them the labels."""
    is_missing, count = False, len(columns) + bool(labels)
    with drawing(9, 1.2 + max(0.5, 1.5 / count**0.5) * count) as figure:
        panels = figure.subplots(count, sharex=True, squeeze=False)[:, 0]
        for axes, column, scale in zip(panels, columns, scales):
            is_missing |= _line(axes, scale.with_nans(column), rows)
        if labels:
            codes, ticks = _coded(labels)
            panels[-1].scatter(rows, codes, s=12, c=BLUE, marker="|")
            if ticks:
                panels[-1].set_yticks(list(ticks), ticks.values(), fontsize=8)
                panels[-1].margins(y=0.2)
        for axes, name in zip(panels, [*names, "label"]):
            axes.set_ylabel(name, rotation=0, ha="right", va="center", fontsize=9)
        panels[-1].set_xlabel("row")
        _add_heading(figure, [note], scales, is_missing)
    return figure


def histograms(
    columns: np.ndarray, scales: Sequence[Scale], names: Sequence[str], labels: list[str] | None, note: str
) -> Figure:
    """A histogram for each column, and one of the labels."""
    count = len(columns) + bool(labels)
    across = min(4, count)
    with drawing(max(4, 2.25 * across), 0.3 + 1.5 * -(-count // across)) as figure:
        panels = _panels(figure, count, across)
        for axes, column, scale, name in zip(panels, columns, scales, names):
            present = (values := scale.with_nans(column).astype(float))[~np.isnan(values)]
            if len(present) and present.min() == present.max():
                axes.bar([0], [len(present)], 0.2, tick_label=f"{present[0]:.10g}")
                axes.set_xlim(-1, 1)
            elif len(present):
                # Bins must be wider than the rounding of their edges.
                offset = present.min() if np.ptp(present) < 1e-6 * abs(present.min()) else 0
                axes.hist(present - offset, bins=24)
                axes.set_xlabel(f"+ {offset:.17g}" if offset else "", fontsize=8)
            missing = f", {len(column) - len(present):,} missing" if len(present) < len(column) else ""
            fills = "".join(f" ({fill:g})" for fill in scale.fills[-1:] if fill in column)
            axes.set_title(f"{name}{missing}{fills}", fontsize=9)
        if labels:
            codes, ticks = _coded(labels)
            if ticks:
                panels[-1].barh(range(codes.max() + 1), np.bincount(codes))
                panels[-1].set_yticks(list(ticks), ticks.values(), fontsize=8)
            else:
                panels[-1].hist(codes[np.isfinite(codes)], bins=24)
            panels[-1].set_title("label", fontsize=9)
        _add_heading(figure, [note])
    return figure
