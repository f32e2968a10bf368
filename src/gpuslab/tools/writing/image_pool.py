"""Decoding image files in a process for each core. On the worker threads, Pillow's Python would wait for the GIL."""

from __future__ import annotations

import collections
import concurrent.futures
import contextlib
import logging
import multiprocessing
import os
import signal
import threading
import warnings
from typing import Any, Generator, Sequence, Union

from PIL import PngImagePlugin

from gpuslab.common import settings
from gpuslab.common.sizes import MiB
from gpuslab.errors import UnreadableError
from gpuslab.tools.writing.image_decoding import decoded
from gpuslab.tools.writing.image_depth import Picture

Outcome = Union[Picture, str]  # an image, or why there is none

_JOB_BYTES, _MOST_IN_A_JOB = MiB, 128


def _begin() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends the run
    warnings.simplefilter("ignore")  # Pillow's are about odd metadata, and name no file
    logging.disable()  # and so are tifffile's
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY = 256 * MiB  # editors leave megabytes of XMP
    parent: Any = multiprocessing.parent_process()
    threading.Thread(target=lambda: (parent.join(), os._exit(1)), daemon=True).start()  # if that is killed


def _outcome(path: str, size: tuple[int, int] | None, as_bytes: bool) -> Outcome:
    try:
        return decoded(path, size, as_bytes)
    except Exception as error:  # each decoder has its own for damage
        return f"{path} can't be read: {str(error).rstrip('.') or type(error).__name__}."


def _outcomes(paths: Sequence[str], size: tuple[int, int] | None, as_bytes: bool) -> list[Outcome]:
    return [_outcome(path, size, as_bytes) for path in paths]


def decoded_in_order(
    paths: Sequence[str], size: tuple[int, int] | None, as_bytes: bool
) -> Generator[Outcome, None, None]:
    """Jobs have one file each until an image's bytes are known. Then a few are under way for each core."""
    cores, per_job, depth, start = len(os.sched_getaffinity(0)), 1, 1, 0
    jobs: collections.deque[tuple[str, concurrent.futures.Future[list[Outcome]]]] = collections.deque()
    pool = concurrent.futures.ProcessPoolExecutor(cores, multiprocessing.get_context("fork"), _begin)
    with pool, contextlib.ExitStack() as stack:
        stack.callback(lambda: [job.cancel() for _, job in jobs])
        while jobs or start < len(paths):
            try:
                while len(jobs) < depth and start < len(paths):
                    jobs.append((paths[start], pool.submit(_outcomes, paths[start : start + per_job], size, as_bytes)))
                    start += per_job
                outcomes = jobs[0][1].result()
            except concurrent.futures.BrokenExecutor:
                near = jobs[0][0] if jobs else paths[start]
                raise UnreadableError(f"Decoding crashed or ran out of RAM, at {near} or soon after it.") from None
            jobs.popleft()
            if nbytes := max(0 if isinstance(outcome, str) else outcome.pixels.nbytes for outcome in outcomes):
                per_job = max(1, min(_JOB_BYTES // nbytes, _MOST_IN_A_JOB, len(paths) // (8 * cores)))
                depth = max(1, min(3 * cores, settings.host_memory() // (2 * per_job * nbytes)))
            yield from outcomes
