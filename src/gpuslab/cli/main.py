"""The `gpuslab` command, and how it ends."""

from __future__ import annotations

import sys
import warnings
from typing import NoReturn

import click

import gpuslab
from gpuslab.cli import data, running
from gpuslab.cli.printing import with_flags
from gpuslab.errors import WriteError


@click.group(
    commands=[data.plan, data.info, data.convert, data.bench, running.doctor, running.run],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(gpuslab.__version__, prog_name="gpuslab")
def commands() -> None:
    """Train Theano models on arrays larger than the GPU.

    \b
    Examples:
      gpuslab plan --size 28GB --row 250x250x3 --memory 4GB
      gpuslab convert photos/ train.h5 --resize 250x250
      gpuslab info data.h5
      gpuslab convert data.h5 data.zarr
      gpuslab bench images.zarr
      gpuslab doctor train.log
      gpuslab run -- python train.py

    Exit status: 0 done, 1 the job failed or doesn't fit, 2 wrong usage or unusable input.
    """


def main() -> NoReturn:
    arguments = sys.argv[1:] or ["--help"]
    command = commands.commands.get(arguments[0], commands)
    warnings.formatwarning = lambda message, *place, **more: f"gpuslab: {with_flags(str(message), command)}\n"
    try:
        sys.exit(commands(arguments, prog_name="gpuslab", standalone_mode=False))
    except click.Abort:
        sys.exit(130)
    except click.ClickException as error:
        _fail(error.format_message(), 2)
    except gpuslab.GpuslabError as error:
        _fail(with_flags(str(error), command), 1 if isinstance(error, WriteError) else 2)


def _fail(message: str, status: int) -> NoReturn:
    click.echo(f"gpuslab: {' '.join(message.split())}", err=True)
    sys.exit(status)
