"""The commands about data files."""

from __future__ import annotations

import json
from typing import Any, Callable, TypeVar

import click

import gpuslab
from gpuslab.cli.printing import json_option, show, with_flags
from gpuslab.common.sizes import parse_shape

Command = TypeVar("Command", bound=Callable[..., object])

_device_option = click.option(
    "--device", help="As Theano names it: cuda1, opencl0:0. Default: as THEANO_FLAGS, or cuda."
)


def _height_and_width(context: click.Context, parameter: click.Parameter, text: str | None) -> tuple[int, ...] | None:
    if text is None:
        return None
    lengths = parse_shape(text, "resize")
    if len(lengths) > 2:
        raise click.BadParameter("it must be a height and a width, such as 250x250.")
    return lengths[0], lengths[-1]


def _json_object(context: click.Context, parameter: click.Parameter, text: str | None) -> dict[str, Any] | None:
    try:
        return dict(json.loads(text)) if text else None
    except (TypeError, ValueError):
        raise click.BadParameter("it must be a JSON object.") from None  # without the text, which may hold a secret


def _raw_shape(context: click.Context, parameter: click.Parameter, text: str | None) -> tuple[int, ...] | None:
    """A shape whose first length may be -1."""
    if text is None:
        return None
    if text.lstrip("([ ").startswith("-1"):
        return (-1, *parse_shape(text.replace("-", "", 1))[1:])
    return parse_shape(text)


def _for_several_arrays(context: click.Context, parameter: click.Parameter, unpack: bool | None) -> bool | str | None:
    from gpuslab.sources.options import for_several_arrays  # which imports NumPy

    return for_several_arrays(unpack)


def source_options(command: Command) -> Command:
    """The command with the options that name an array: those of `gpuslab.open`."""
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


@click.command(short_help="Work out whether data fits a card, and in what chunks.")
@click.argument("paths", nargs=-1)
@click.option("--size", help="Of data that doesn't exist yet, with --row: 28GB.")
@click.option("--row", help="The shape of one row of that: 250x250x3.")
@click.option("--dtype", help="That of --size or --shape (default: float32), or what the largest file is loaded as.")
@click.option("--batch-size", type=click.IntRange(1), help="Rows in a batch.")
@click.option("--memory", help="The card's free memory: 4GB, 4GiB, or 80% of the live card's. Default: ask the card.")
@click.option("--reserve", help="The part of that for the model: 1GiB, 30%. Default: a quarter, at least 512 MiB.")
@_device_option
@source_options
@json_option
def plan(paths: tuple[str, ...], as_json: bool, **options: Any) -> int:
    """Work out whether data fits a card, and in what chunks it goes through if it doesn't.

    \b
    Examples:
      gpuslab plan --size 28GB --row 250x250x3 --memory 4GB
      gpuslab plan train.h5 --memory 4GB
      gpuslab plan train_f.npy data.h5:/labels --batch-size 128
      gpuslab plan --shape 34126x187500 --dtype float32 --memory 4GB --reserve 1GB
    """
    result = gpuslab.plan(*paths, **options)
    show(result, as_json)
    return int(not result.batch_fits)


@click.command(short_help="Measure shuffled reading of a file, and what limits it.")
@click.argument("path")
@click.option("--dtype", help="What it is loaded as.")
@click.option("--batch-size", type=click.IntRange(1), default=128, show_default=True)
@click.option("--seconds", type=click.FloatRange(0), default=3.0, show_default=True, help="For each of the two reads.")
@_device_option
@source_options
@json_option
def bench(path: str, as_json: bool, **options: Any) -> None:
    """Measure shuffled reading of a file, and say whether the disk, decoding or the upload limits it.

    The file is dropped from the page cache first.

    \b
    Example:
      gpuslab bench data.h5:/images --batch-size 64
    """
    from gpuslab.tools.throughput import measure

    show(measure(path, **options), as_json)


@click.command(short_help="List the arrays in a file, and what will be slow.")
@click.argument("path")
@click.option("--stats", is_flag=True, help="Read all values, for min, max, mean, std and the count of NaNs.")
@source_options
@json_option
def info(path: str, as_json: bool, **options: Any) -> None:
    """List the arrays in a file, their layout, and what will be slow.

    \b
    Examples:
      gpuslab info data.h5
      gpuslab info images.zarr --stats
    """
    found = gpuslab.info(path, **options)
    arrays = [entry._replace(error=entry.error and with_flags(entry.error, info)) for entry in found.arrays]
    show(found._replace(arrays=arrays), as_json)


@click.command(short_help="Copy arrays or a folder of images to npy, HDF5 or Zarr.")
@click.argument("sources", nargs=-1, required=True)
@click.argument("destination")
@click.option("--dtype", help="For the largest array, and those of its dtype. uint8 scales deeper images.")
@click.option("--chunk-rows", type=click.IntRange(1), help="Default: about 1 MiB.")
@click.option("--compression", help="none, gzip, lz4, zstd or lzf. Default: lz4 for Zarr, else none.")
@click.option("--shuffle", type=click.IntRange(0), metavar="SEED", help="A true shuffle, the same for every array.")
@click.option(
    "--resize", metavar="HxW", callback=_height_and_width, help="Scale images to cover this; crop the centre."
)
@click.option("--skip-unreadable", is_flag=True, help="Leave broken images out, and list them.")
@click.option("--classes-from", metavar="FILE", help="Number the classes of images as in this earlier result.")
@click.option("--force", is_flag=True, help="Replace the destination.")
@source_options
@json_option
def convert(as_json: bool, **options: Any) -> None:
    """Copy arrays to another format, dtype or chunking, in bounded memory.

    DESTINATION ends in .npy, .h5 or .zarr, or in .npz for a sparse matrix.

    Sources whose names differ in numbers only are joined as shards, and so are any that go to one named array.

    A folder of images gives the arrays "images" and "names", and "labels" if it has a folder for each class.

    \b
    Examples:
      gpuslab convert photos/ train.h5 --resize 250x250
      gpuslab convert slow.h5 fast.zarr --dtype float32
      gpuslab convert train_f.npy train_t.npy train.h5 --shuffle 0
      gpuslab convert part*.npy all.npy
    """
    from gpuslab.tools.writing import conversion

    show(conversion.convert(**options), as_json)
