"""Running a command as if it had been started directly, while the end of its output is kept."""

from __future__ import annotations

import contextlib
import fcntl
import os
import pty
import select
import signal
import subprocess
import termios
import threading
import time
import tty
from typing import Mapping, NamedTuple, Sequence

from gpuslab.common.sizes import MiB
from gpuslab.errors import ArgumentError
from gpuslab.run import processes

_KEPT_BYTES = MiB
# After the job's end a filter may still write, and a daemon may never stop. A slow reader's time doesn't count.
_LONGEST_SILENCE, _LAST_SECONDS, _LAST_BYTES = 2, 5, 256 * MiB


class Outcome(NamedTuple):
    """How one run of a job ended."""

    status: int  # as a shell gives it
    was_told_to_end: bool
    last_output: str
    was_cut_short: bool


def run_child(command: Sequence[str], variables: Mapping[str, str], guard: int) -> Outcome:
    """Run the command to its end, with these environment variables. `guard` is the id from `processes.guarded`."""
    # After 2>&1, two channels would change the order of the lines.
    channels = {stream: _channel(stream) for stream in ((1,) if os.path.sameopenfile(1, 2) else (1, 2))}
    try:
        child = subprocess.Popen(
            command,
            env=variables,
            stdout=channels[1][1],
            stderr=channels[max(channels)][1],
            close_fds=False,  # launchers such as mpirun pass descriptors on
            preexec_fn=processes.release_signals,
        )
    except OSError as error:
        raise ArgumentError(f"{command[0]} can't be run: {error.strerror}.") from error
    for _, theirs in channels.values():
        os.close(theirs)
    copier = _Copier({ours: to for to, (ours, _) in channels.items()})
    copier.start()
    status, was_told_to_end = processes.wait_for_job(child.pid, guard)
    child.returncode = status
    copier.job_has_ended = True
    while copier.is_alive():
        copier.join(0.1)
        if signal.sigtimedwait(processes.ENDING, 0):  # the reader may never read on
            copier.join(_LONGEST_SILENCE)
            processes.end_descendants()
            return Outcome(status, True, "", False)
    return Outcome(status, was_told_to_end, copier.kept.decode("ascii", "ignore"), copier.was_cut_short)


def _channel(stream: int) -> tuple[int, int]:
    """Our end and the job's of a pipe, or of a terminal if the stream is one, so that progress bars stay."""
    if not os.isatty(stream):
        return os.pipe()
    ours, theirs = pty.openpty()
    tty.setraw(theirs)
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, fcntl.ioctl(stream, termios.TIOCGWINSZ, bytes(8)))
    return ours, theirs


class _Copier(threading.Thread):
    """Copies each channel to its stream, until all who write to it have closed it."""

    def __init__(self, destinations: dict[int, int]) -> None:
        super().__init__(daemon=True)
        self._destinations = destinations
        self.kept = bytearray()
        self.job_has_ended = self.was_cut_short = False

    def run(self) -> None:
        silence, waited, n_bytes = 0.0, 0.0, 0
        while self._destinations and silence < _LONGEST_SILENCE and not self.was_cut_short:
            has_ended, started = self.job_has_ended, time.monotonic()
            ready = select.select(list(self._destinations), [], [], 0.1)[0]
            seconds = time.monotonic() - started
            n_copied = sum(map(self._copy, ready))
            if has_ended:
                silence, waited, n_bytes = 0 if ready else silence + seconds, waited + seconds, n_bytes + n_copied
                self.was_cut_short = waited > _LAST_SECONDS or n_bytes > _LAST_BYTES
        for source in self._destinations:
            os.close(source)

    def _copy(self, source: int) -> int:
        with contextlib.suppress(OSError):  # a terminal ends with an error, and so does a closed pipe
            if data := os.read(source, 2**16):
                self.kept += data
                del self.kept[:-_KEPT_BYTES]
                _write_all(self._destinations[source], data)
                return len(data)
        del self._destinations[source]
        os.close(source)
        return 0


def _write_all(stream: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(stream, data) :]
        except BlockingIOError:  # whoever shares the stream may have made it non-blocking
            select.select([], [stream], [])
