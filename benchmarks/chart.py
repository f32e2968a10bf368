"""Draws the README's chart from the table in docs/performance.md: scripts/in-env python -m benchmarks.chart"""

from pathlib import Path

import matplotlib
import numpy as np

from gpuslab.display.drawing import drawing
from gpuslab.display.html import BLUE, GREY

DOCS = Path(__file__).parents[1] / "docs"
SVG_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "gpuslab"}  # small, and the same at every run


def cold_speeds(columns):
    """For each format: the MB/s of gpuslab, and of the fastest other loader."""
    speeds = {}
    for line in (DOCS / "performance.md").read_text().splitlines():
        if f", {columns} | cold |" in line:
            name, _, _, *loaders, _, _, _ = line.strip("| ").split("|")
            ours, *peers = (int(cell.split()[0]) for cell in loaders if cell.strip())
            speeds[name.split(",")[0]] = ours, max(peers)
    return speeds


def draw(figure):
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    for panel, columns in zip(panels, (784, 187_500)):
        speeds = cold_speeds(columns)
        places, (ours, best) = np.arange(len(speeds)), zip(*speeds.values())
        panel.bar_label(panel.barh(places - 0.2, ours, 0.38, color=BLUE, label="gpuslab"), padding=3)
        panel.bar_label(panel.barh(places + 0.2, best, 0.38, color=GREY, label="fastest other loader"), padding=3)
        panel.set(yticks=places, yticklabels=speeds, title=f"rows of {columns:,} float32", xlabel="shuffled MB/s, cold")
        panel.margins(x=0.12)
    panel.invert_yaxis()
    figure.legend(*panel.get_legend_handles_labels(), loc="outside lower center", ncols=2)


def main():
    with drawing(9, 3.2) as figure, matplotlib.rc_context(SVG_STYLE):
        draw(figure)
        figure.savefig(DOCS / "shuffled.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
