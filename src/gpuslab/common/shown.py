"""Gives objects their views from `display`, which is imported only when someone looks."""

from __future__ import annotations

import importlib
from typing import Any


def display(module: str) -> Any:
    return importlib.import_module(f"gpuslab.display.{module}")


def as_html(value: object) -> str:
    return display("summaries").html_of(value)


def as_text(value: object) -> str:
    return display("text").text_of(value)


class ReprMixin:
    """Gives a class its HTML view in a notebook."""

    __slots__ = ()

    _repr_html_ = as_html


class TextReprMixin(ReprMixin):
    """Gives a class its HTML view, and its text view as `repr`."""

    __repr__ = as_text
