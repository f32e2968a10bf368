"""The commands about runs."""

from __future__ import annotations

import io
import os
import stat
import sys
from typing import BinaryIO, cast

import click

from gpuslab.cli.printing import json_option, show


@click.command(short_help="Explain a failure's log, or check this installation.")
@click.argument("log", type=click.File("rb"), required=False)
@json_option
def doctor(log: BinaryIO | None, as_json: bool) -> int:
    """Explain the failure in a log, or on standard input. With neither, check this installation.

    \b
    Examples:
      gpuslab doctor train.log
      python train.py 2>&1 | gpuslab doctor
      gpuslab doctor
    """
    from gpuslab.diagnosis.diagnose import diagnose_file
    from gpuslab.tools.installation import check_installation

    if log := log or _piped_input():
        show(diagnose_file(log), as_json)
        return 0
    show(checkup := check_installation(), as_json)
    return int(not checkup.ok)


def _piped_input() -> BinaryIO | None:
    if sys.stdin is None or stat.S_IFMT(os.fstat(0).st_mode) not in (stat.S_IFIFO, stat.S_IFREG):
        return None
    return sys.stdin.buffer if cast(io.BufferedReader, sys.stdin.buffer).peek(1) else None


@click.command(
    short_help="Run a job on a free card, and restart it after a failure.",
    context_settings={"allow_interspersed_args": False},
)
@click.argument("command", nargs=-1, required=True)
@click.option("--wait-for", metavar="SIZE", help="Wait until a card has this much free: 6GiB, 90%.")
@click.option("--restarts", type=click.IntRange(0), default=5, show_default=True, help="The most restarts.")
@click.option(
    "--pause",
    type=click.FloatRange(0),
    default=2.0,
    show_default=True,
    help="Seconds before the first restart; it doubles.",
)
def run(command: tuple[str, ...], wait_for: str | None, restarts: int, pause: float) -> int:
    """Run a job on the card with most free memory, and restart it after a device failure.

    The exit status is the job's. With a gpuslab.Checkpoint the job goes on where it was.

    \b
    Examples:
      gpuslab run -- python train.py
      gpuslab run --wait-for 6GiB --restarts 10 -- python train.py --epochs 90
    """
    from gpuslab.run.supervisor import supervise

    return supervise(command, wait_for=wait_for, restarts=restarts, pause=pause)
