"""Gives objects their views from `display`, which is imported only when someone looks."""

from __future__ import annotations

import importlib
from typing import Any


def display(module: str) -> Any:
    return importlib.import_module(f"gpuslab.display.{module}")


class ShownInJupyter:
    def _repr_html_(self) -> str:
        return display("summaries").html_of(self)


class Shown(ShownInJupyter):
    def __repr__(self) -> str:
        return display("text").text_of(self)
