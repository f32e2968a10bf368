"""Telling the failure that ended a job from those that it survived."""

from __future__ import annotations

import re

from gpuslab.diagnosis.causes import CONTEXT_LOST
from gpuslab.diagnosis.logs import cleaned, squeeze
from gpuslab.diagnosis.signs import FAILURES, HINTS, NO_MEMORY, first_sign

_MOST_PROGRESS, _MOST_LINES = 2, 200  # after a fatal failure: a last report, and a launcher's farewell

_TRACEBACK = re.compile(r"Traceback \(most recent call last\)")
# A traceback after one of these belongs to the failure before it.
_SEQUEL = re.compile("During handling of|was the direct cause of|Exception ignored|Error in atexit")
# And so does one that only tells of another process's end.
_ECHO = re.compile(
    "ChildFailedError|CalledProcessError|ProcessExitedException|BrokenProcessPool|NCCL|Connection (closed|reset) by"
)
_PROGRESS = re.compile(r"(?=.*\d).*(\b(step|epoch|iter(ation)?|batch|loss)\b|it/s)", re.IGNORECASE)
_REPORT = re.compile(r"\s|$|.*(error|exception|warning|fail|hint:|bfc_allocator|inputs |outputs )", re.IGNORECASE)
_DETAILS = re.compile("Driver report|ran out of memory trying|cuMemAllocAsync")  # printed before the exception
_START = re.compile("The active GPU is|Mapped name|totalMemory:")


def fatal_part(output: str) -> str:
    """The part of a failed job's last output that reports the failure that ended it. Empty if it outlived them all."""
    lines = [line[:2000] for line in cleaned(output).split("\n")]
    signs = _signs(lines)
    if not signs:
        return ""
    last = max(signs)
    ordinary = [k for k, line in enumerate(lines) if k not in signs and not _REPORT.match(line)]
    progress = [k for k in ordinary if _PROGRESS.match(lines[k])]
    tracebacks = _new_tracebacks(lines)
    if (
        any(k > last for k in tracebacks)
        or sum(k > last for k in progress) > _MOST_PROGRESS
        or sum(k > last for k in ordinary) > _MOST_LINES
    ):
        return ""
    quiet_from = max((k for k in progress if k < last), default=-1)
    start = last
    if tracebacks and _is_raised(lines, last):
        start = tracebacks[-1] - ("Could not initialize pygpu" in lines[tracebacks[-1] - 1])
    for k in (k for k in sorted(signs, reverse=True) if quiet_from < k < start):
        gives_figures = signs[last] == NO_MEMORY and _DETAILS.search(lines[k]) and not _DETAILS.search(lines[start])
        if gives_figures or signs[k] == CONTEXT_LOST:  # no job survives the latter, and later errors follow from it
            start = k
    return "\n".join([*filter(_START.search, lines[:start]), *lines[start:]])


def _signs(lines: list[str]) -> dict[int, str]:
    """The cause that each line points to, by the line's number."""
    whole = squeeze("\n".join(lines))
    for table in (FAILURES, HINTS):
        present = [sign for sign in table if sign.literal in whole]
        found = {k: first_sign(present, squeeze("\n" + line)) for k, line in enumerate(lines)}
        if causes := {k: sign.cause for k, sign in found.items() if sign}:
            return causes
    return {}


def _new_tracebacks(lines: list[str]) -> list[int]:
    """The first lines of the tracebacks that report a failure of their own."""
    starts = [k for k, line in enumerate(lines) if _TRACEBACK.search(line)]
    return [
        start
        for start, end in zip(starts, [*starts[1:], len(lines)])
        if not _SEQUEL.search("".join(lines[max(0, start - 2) : start]))
        and not _ECHO.search(next((line for line in lines[start + 1 : end] if line[:1].strip()), ""))
    ]


def _is_raised(lines: list[str], sign: int) -> bool:
    """Whether this line is a traceback's exception, or the rest of its message."""
    start = max(k for k in range(sign + 1) if _TRACEBACK.search(lines[k]))
    before = [line for line in lines[start + 1 : sign] if line[:1].strip()]
    return not before or (len(before) == 1 and before[0].rstrip().endswith(":"))
