"""The locks by which a job claims a card and a compile directory while it runs."""

from __future__ import annotations

import contextlib
import itertools
import os
import socket
from pathlib import Path

import platformdirs
from filelock import Timeout

from gpuslab.common.locks import file_lock
from gpuslab.device.cards import NvidiaCard, allowed_cards
from gpuslab.device.lookup import theano_flag


def _try_lock(path: Path, held: contextlib.ExitStack) -> bool:
    """Take the file's lock until `held` closes. Gives False if another job has it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(Timeout):
        held.enter_context(file_lock(path, timeout=0))
        return True
    return False


def take_card(least_free: int, held: contextlib.ExitStack) -> NvidiaCard | None:
    """The card with most free memory that no other job of this user has, or None while there is none."""
    for card in sorted(allowed_cards(), key=lambda card: -card.free_bytes):
        is_open = card.free_bytes >= least_free and card.takes_a_process
        if is_open and _try_lock(platformdirs.user_cache_path("gpuslab") / "locks" / f"{card.uuid}.lock", held):
            return card
    return None


def take_compile_flag(held: contextlib.ExitStack) -> str:
    """Theano's flag for the first directory that no running job has. Jobs that share one wait for its lock."""
    name = "compiledir" if theano_flag("compiledir") else "base_compiledir"
    base = Path(os.path.expanduser(theano_flag(name) or "~/.theano")).absolute()
    # Beside a compiledir, since Theano removes what it doesn't know inside one.
    prefix = f"{base}-job" if name == "compiledir" else base / "job"
    folders = (f"{prefix}-{socket.gethostname()}-{number}" for number in itertools.count())
    return f"{name}={next(folder for folder in folders if _try_lock(Path(f'{folder}.lock'), held))}"
