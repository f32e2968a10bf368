"""The options that name an array: those of `gpuslab.open`."""

from __future__ import annotations

import json
from typing import Any, Callable, TypeVar

import click

from gpuslab.common.sizes import parse_shape

Command = TypeVar("Command", bound=Callable[..., object])


def _json_object(context: click.Context, parameter: click.Parameter, text: str | None) -> dict[str, Any] | None:
    try:
        return dict(json.loads(text)) if text else None
    except (TypeError, ValueError):
        raise click.BadParameter("it must be a JSON object.") from None  # without the text, which may hold a secret


def _raw_shape(context: click.Context, parameter: click.Parameter, text: str | None) -> tuple[int, ...] | None:
    if text is None or not text.lstrip("([ ").startswith("-1"):
        return None if text is None else parse_shape(text)
    return (-1, *parse_shape(text.replace("-", "", 1))[1:])


def _for_several_arrays(context: click.Context, parameter: click.Parameter, unpack: bool | None) -> bool | str | None:
    from gpuslab.sources.options import for_several_arrays  # which imports NumPy

    return for_several_arrays(unpack)


def source_options(command: Command) -> Command:
    options = [
        click.option("--key", help="One array of the file; the same as PATH:/KEY."),
        click.option("--field", help="One field of a structured array."),
        click.option("--axis", type=int, default=0, help="The axis of the samples."),
        click.option("--split", help="One split of a Fuel file."),
        click.option("--strict", is_flag=True, help="Make an absent chunk an error."),
        click.option(
            "--unpack/--no-unpack",
            default=None,
            callback=_for_several_arrays,
            help="Give floats also for integers that may be missing, or give what is stored.",
        ),
        click.option("--stored-dtype", help="Of a file without a header."),
        click.option(
            "--shape",
            callback=_raw_shape,
            help="Of such a file: -1x784. For plan, also of data that doesn't exist yet.",
        ),
        click.option("--offset", type=click.IntRange(0), default=0, help="The bytes before its values."),
        click.option("--storage-options", metavar="JSON", callback=_json_object, help="For fsspec, with a URL."),
    ]
    for option in reversed(options):
        command = option(command)
    return command
