"""The loop of `gpuslab run`: wait for a card, run the job, and start it again where that can help."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import signal
import sys
import tempfile
from pathlib import Path
from typing import Sequence

from gpuslab.common import counters, settings
from gpuslab.common.sizes import Size, format_size, parse_size
from gpuslab.device.cards import NvidiaCard, allowed_cards
from gpuslab.device.lookup import live_card, theano_device
from gpuslab.diagnosis.causes import BUSY, CONTEXT_LOST, WORKSPACE
from gpuslab.diagnosis.diagnose import Diagnosis, diagnose
from gpuslab.diagnosis.ending import fatal_part
from gpuslab.errors import ArgumentError
from gpuslab.planning.budget import default_budget
from gpuslab.run import claims, processes
from gpuslab.run.child import run_child

_LONGEST_PAUSE = 300
_SECONDS_BETWEEN_LOOKS = 0.5


def supervise(command: Sequence[str], wait_for: Size | None, restarts: int, pause: float) -> int:
    """Run the command until it succeeds or a restart wouldn't help. Gives the last run's exit status."""
    return processes.guarded(lambda guard: _supervise(command, wait_for, restarts, pause, guard))


def _supervise(command: Sequence[str], wait_for: Size | None, restarts: int, pause: float, guard: int) -> int:
    if not math.isfinite(pause):
        raise ArgumentError("--pause must be a number of seconds.")
    cards = _usable_cards()
    largest = max((card.total_bytes for card in cards), default=0)
    if wait_for and not cards:
        raise ArgumentError("--wait-for needs an NVIDIA card, and NVML finds none. Check nvidia-smi.")
    least_free = parse_size(wait_for, "--wait-for", largest) if wait_for else 0
    if least_free > largest:
        raise ArgumentError(f"--wait-for {wait_for} would wait for ever: the largest card has {format_size(largest)}.")
    with contextlib.ExitStack() as kept:
        flags = [os.environ.get("THEANO_FLAGS"), claims.take_compile_flag(kept)]
        if cards and (theano_device() or "").startswith("cuda"):
            flags.append("device=cuda")  # the job sees one card only
        peak_file = Path(kept.enter_context(tempfile.TemporaryDirectory()), "peak")
        variables = {"PYTHONUNBUFFERED": "1", **os.environ, counters.PEAK_FILE: str(peak_file)}
        variables["THEANO_FLAGS"] = ",".join(filter(None, flags))
        budget = settings.memory()
        for n_restarts in itertools.count():
            peak_file.write_text("")
            with contextlib.ExitStack() as held:
                card = _wait_for_card(least_free, held) if cards else None
                chosen = {"CUDA_VISIBLE_DEVICES": card.uuid} if card else {}
                outcome = run_child(command, {**variables, **chosen}, guard)
            if outcome.was_cut_short:
                _say("the job has left a process behind that still writes. Its later output is not passed on.")
            if outcome.status == 0 or outcome.was_told_to_end:
                break
            diagnosis = diagnose(fatal_part(outcome.last_output))
            _say(f"the job ended with status {outcome.status}. {diagnosis}")
            if diagnosis.kind not in (BUSY, CONTEXT_LOST, WORKSPACE) or diagnosis.repeats or n_restarts == restarts:
                _say(f"giving up after {restarts} restarts." if n_restarts == restarts else "a restart wouldn't help.")
                break
            processes.end_descendants()  # they may hold the card, or the checkpoints' directory
            if diagnosis.kind == WORKSPACE:
                peaks = list(map(int, peak_file.read_text().split()))
                budget = max(1, (max(peaks, default=0) or budget or _usual_budget(card, diagnosis)) // 2)
                variables["GPUSLAB_MEMORY"] = variables[settings.MEMORY_LIMIT] = str(budget)
                _say(f"the slabs now get GPUSLAB_MEMORY={budget} ({format_size(budget)}).")
            seconds = min(pause * 2 ** min(n_restarts, 30), max(pause, _LONGEST_PAUSE))
            _say(f"restart {n_restarts + 1} of {restarts} in {seconds:g} s.")
            _sleep(seconds)
    return outcome.status


def _usable_cards() -> list[NvidiaCard]:
    cards = allowed_cards()
    if cards and all(card.is_prohibited for card in cards):
        raise ArgumentError(
            "Every card is in the prohibited compute mode, so the job would wait for ever. An administrator can "
            "change that with nvidia-smi -c DEFAULT. To run without a card, set CUDA_VISIBLE_DEVICES to nothing."
        )
    return [card for card in cards if not card.is_prohibited]


def _usual_budget(card: NvidiaCard | None, diagnosis: Diagnosis) -> int:
    return default_budget(card.free_bytes if card else diagnosis.total_bytes or live_card("cpu").free_bytes)


def _wait_for_card(least_free: int, held: contextlib.ExitStack) -> NvidiaCard:
    card = claims.take_card(least_free, held)
    if card is None:
        _say(
            "waiting for a card that no other job has"
            + (f", with {format_size(least_free)} free" if least_free else "")
        )
    while card is None:
        _sleep(_SECONDS_BETWEEN_LOOKS)
        card = claims.take_card(least_free, held)
    _say(f"running on {card.name} ({card.uuid}), with {format_size(card.free_bytes)} free.")
    return card


def _sleep(seconds: float) -> None:
    if received := signal.sigtimedwait(processes.ENDING, seconds):
        raise SystemExit(128 + received.si_signo)


def _say(message: str) -> None:
    print(f"gpuslab: {message}", file=sys.stderr, flush=True)
