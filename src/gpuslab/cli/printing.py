"""A report as text or as JSON."""

from __future__ import annotations

import dataclasses
import json
from typing import Any

import click

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def show(report: Any, as_json: bool) -> None:
    from gpuslab.display.text import text_of

    click.echo(json.dumps(_plain(report), indent=2) if as_json else text_of(report))


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value) or hasattr(value, "_asdict"):
        value = vars(value) if dataclasses.is_dataclass(value) else value._asdict()
    if isinstance(value, dict):
        return {name: _plain(entry) for name, entry in value.items() if not name.startswith("_")}
    return list(map(_plain, value)) if isinstance(value, (list, tuple)) else value
