"""Figures that show themselves in Jupyter, need no pyplot, and suit light and dark pages."""

from __future__ import annotations

import contextlib
import io
from typing import Iterator

from gpuslab.display.html import BLUE, GREEN, GREY, ORANGE, RED
from gpuslab.errors import NotInstalledError

try:
    import matplotlib as matplotlib
    import matplotlib.colors
    import matplotlib.figure
    import matplotlib.rcsetup
except ImportError as error:
    raise NotInstalledError("Figures need matplotlib: install gpuslab's [jupyter] extra.") from error

_INK = "#7d7d7d"  # as far from white as from a dark theme's black
_STYLE = {
    **dict.fromkeys(["text.color", "axes.labelcolor", "xtick.color", "ytick.color"], _INK),
    **dict.fromkeys(["figure.facecolor", "axes.facecolor"], "none"),
    **dict.fromkeys(["axes.spines.top", "axes.spines.right", "legend.frameon", "text.parse_math"], False),
    "axes.edgecolor": GREY,
    "axes.prop_cycle": matplotlib.rcsetup.cycler(color=[BLUE, ORANGE, GREEN, RED]),
    "axes.titlesize": 11,
}


class Figure(matplotlib.figure.Figure):
    def _repr_png_(self) -> bytes:
        self.savefig(png := io.BytesIO(), format="png", dpi=96)
        return png.getvalue()


@contextlib.contextmanager
def drawing(width: float, height: float) -> Iterator[Figure]:
    with matplotlib.rc_context(_STYLE):
        yield Figure((width, height), layout="constrained")
