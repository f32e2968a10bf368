"""What the command line prints: reports as text or JSON, and messages in its own words."""

from __future__ import annotations

import dataclasses
import json
import re
import sys

import click

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def show(report: object, as_json: bool) -> None:
    from gpuslab.display.text import text_of

    click.echo(json.dumps(_plain(report), indent=2) if as_json else text_of(report))


def _plain(value: object) -> object:
    """The value as dicts and lists, without private attributes."""
    if dataclasses.is_dataclass(value) or hasattr(value, "_asdict"):
        value = vars(value) if dataclasses.is_dataclass(value) else value._asdict()
    if isinstance(value, dict):
        return {name: _plain(entry) for name, entry in value.items() if not name.startswith("_")}
    return list(map(_plain, value)) if isinstance(value, (list, tuple)) else value


def with_flags(message: str, command: click.Command) -> str:
    """The message with the command's flags in place of Python's arguments of the same names."""
    names = "|".join(str(each.name) for each in command.params if isinstance(each, click.Option))
    # A path that the user typed, such as split=train/x.npy, only looks like an argument.
    typed = "".join(f"{re.escape(word)}|" for word in sys.argv[1:] if re.search(r"\w=.*[/.]", word))
    message = re.sub(r"gpuslab\.configure\((\w+)=\.\.\.\)", lambda call: f"GPUSLAB_{call[1].upper()}", message)
    message = re.sub(r"(--\w+) or \w+=(True)?", r"\1", message).replace("={'anon': True}", """='{"anon": true}'""")
    message = message.replace("unpack=False", "--no-unpack")
    message = re.sub(r"gpuslab\.info\(path\)", "gpuslab info PATH", message)
    return re.sub(rf"{typed}(?<![^\s])({names})=(True\b|(?=([\w'\"(\[-])))?", _as_flag, message)


def _as_flag(match: re.Match[str]) -> str:
    if not match[1]:
        return match[0]
    return f"--{match[1].replace('_', '-')}{' ' if match[3] else ''}"
