"""The parts that Jupyter views are made of. Every function takes plain text, and escapes it.

Text has the page's own colour and fills are translucent, so they suit any theme. There is no script or style sheet.
"""

from __future__ import annotations

from html import escape
from typing import Iterable, Mapping, Sequence

BLUE, ORANGE, RED, GREEN, GREY = "#3d8bd9", "#e69f00", "#d55e00", "#009e73", "#888888"
_CELL = "text-align:left;vertical-align:top;padding:2px 14px 2px 0;border:0;white-space:pre-wrap;overflow-wrap:anywhere"
_LONGEST = 2000
_FINEST = 6  # pixels between a grid's lines


def _text(value: object) -> str:
    text = str(value)
    return escape(text if len(text) <= _LONGEST else f"{text[:_LONGEST]}...").replace("$", "<span>$</span>")  # not TeX


def card(title: str, *parts: str) -> str:
    frame = (
        f"border:1px solid {GREY}66;border-radius:6px;padding:10px 14px;max-width:860px;font-size:13px;line-height:1.4"
    )
    body = "".join(f'<div style="margin-top:8px">{part}</div>' for part in parts if part)
    return f'<div style="{frame}"><div style="font-weight:600;overflow-wrap:anywhere">{_text(title)}</div>{body}</div>'


def paragraph(text: str) -> str:
    return f"<div>{_text(text)}</div>"


def side_by_side(*parts: str) -> str:
    boxes = "".join(f"<div>{part}</div>" for part in parts)
    return f'<div style="display:flex;flex-wrap:wrap;gap:8px 32px;align-items:flex-start">{boxes}</div>'


def _table(rows: Iterable[str]) -> str:
    lines = "".join(f'<tr style="background:none;border:0">{row}</tr>' for row in rows)
    return f'<table style="margin:0;border:0;table-layout:auto;font-size:inherit;color:inherit">{lines}</table>'


def _label(text: str) -> str:
    return f'<td style="{_CELL};white-space:nowrap;opacity:.7">{_text(text)}</td>'


def facts(pairs: Iterable[tuple[str, object]], code: Sequence[str] = ()) -> str:
    """A table of the pairs that have a value. The labels in `code` get a fixed font."""
    return _table(
        f'{_label(label)}<td style="{_CELL}{";font-family:monospace" if label in code else ""}">{_text(value)}</td>'
        for label, value in pairs
        if value
    )


def table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    styles = [f"{_CELL};white-space:nowrap"] * (len(headers) - 1) + [_CELL]
    cells = ("".join(f'<td style="{style}">{_text(cell)}</td>' for style, cell in zip(styles, row)) for row in rows)
    return _table(["".join(map(_label, headers)), *cells])


def bar(parts: Mapping[str, float], colours: Sequence[str]) -> str:
    """A bar that is divided by the parts' sizes, with their names as its legend."""
    shown = [(name, size, colour) for (name, size), colour in zip(parts.items(), colours) if size > 0]
    total = sum(size for _, size, _ in shown)
    fills = "".join(f'<div style="width:{size / total:.2%};background:{colour}"></div>' for _, size, colour in shown)
    legend = " &emsp;".join(f'<span style="color:{colour}">&#9632;</span> {_text(name)}' for name, _, colour in shown)
    return f'<div style="display:flex;height:16px;border-radius:3px;overflow:hidden">{fills}</div><div>{legend}</div>'


def grid(lengths: tuple[int, int], cell: tuple[int, int], size: tuple[int, int], caption: str) -> str:
    """A rectangle of `size` pixels (down, across) that is cut into cells. The first cell is marked.

    It is made of boxes, since Jupyter removes SVG from a notebook that it doesn't trust.
    """
    shares = [max(min(1, part / max(1, whole)), _FINEST / pixels) for part, whole, pixels in zip(cell, lengths, size)]
    place, boxes = "position:absolute;left:0;top:0;box-sizing:border-box", []
    boxes.append(f"{place};height:{shares[0]:.2%};width:{shares[1]:.2%};background:{BLUE}")
    for share, along, across, edge in zip(shares, ("height", "width"), ("width", "height"), ("bottom", "right")):
        ends = (k * share for k in range(1, int(1 / share - 1e-9) + 1))
        boxes += [f"{place};{along}:{end:.2%};{across}:100%;border-{edge}:1px solid {BLUE}99" for end in ends]
    frame = f"position:relative;height:{size[0]}px;width:{size[1]}px;max-width:100%"
    frame += f";background:{BLUE}22;border:1px solid {BLUE}"
    inner = "".join(f'<div style="{box}"></div>' for box in boxes)
    return f'<div style="{frame}">{inner}</div><div style="opacity:.7;max-width:{size[1]}px">{_text(caption)}</div>'
