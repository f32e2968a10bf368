"""Running a command as if it had been started directly, while its output is searched for failures."""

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
import tty
from typing import Iterator, Mapping, NamedTuple, Sequence

from gpuslab.diagnosis.logs import Scanner
from gpuslab.errors import ArgumentError

ENDING = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM}
_WATCHED = {*ENDING, signal.SIGUSR1, signal.SIGUSR2, signal.SIGCHLD}
_FROM_THE_KERNEL = 0x80  # SI_KERNEL


class Outcome(NamedTuple):
    status: int  # as a shell gives it
    was_told_to_end: bool
    log: Scanner


@contextlib.contextmanager
def signals_held() -> Iterator[None]:
    """Inside, signals wait to be taken by `run_child` or by `signal.sigtimedwait`."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _WATCHED)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def run_child(command: Sequence[str], variables: Mapping[str, str]) -> Outcome:
    # After 2>&1, two channels would change the order of the lines.
    channels = {stream: _channel(stream) for stream in ((1,) if os.path.sameopenfile(1, 2) else (1, 2))}
    try:
        child = subprocess.Popen(
            command,
            env=variables,
            stdout=channels[1][1],
            stderr=channels[max(channels)][1],
            close_fds=False,  # launchers such as mpirun pass descriptors on
            preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, _WATCHED),
        )
    except OSError as error:
        raise ArgumentError(f"{command[0]} can't be run: {error.strerror}.") from error
    for _, theirs in channels.values():
        os.close(theirs)
    log, was_told_to_end = Scanner(), False
    copier = threading.Thread(target=_copy, args=({ours: to for to, (ours, _) in channels.items()}, child, log))
    copier.start()
    while child.poll() is None:
        received = signal.sigwaitinfo(_WATCHED)
        was_told_to_end |= received.si_signo in ENDING
        is_from_the_keyboard = received.si_code == _FROM_THE_KERNEL and received.si_signo != signal.SIGHUP
        if received.si_signo != signal.SIGCHLD and not is_from_the_keyboard:  # that reaches the child by itself
            child.send_signal(received.si_signo)
    copier.join()
    return Outcome(child.returncode if child.returncode >= 0 else 128 - child.returncode, was_told_to_end, log)


def _channel(stream: int) -> tuple[int, int]:
    """A terminal for a terminal, so that progress bars and colours stay."""
    if not os.isatty(stream):
        return os.pipe()
    ours, theirs = pty.openpty()
    tty.setraw(theirs)
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, fcntl.ioctl(stream, termios.TIOCGWINSZ, bytes(8)))
    return ours, theirs


def _copy(destinations: dict[int, int], child: subprocess.Popen[bytes], log: Scanner) -> None:
    last_rounds = 32  # after the child's end: enough to empty a pipe, though a grandchild may write on
    while destinations:
        has_ended = child.returncode is not None
        last_rounds -= has_ended
        ready = select.select(list(destinations), [], [], 0.02 if has_ended else 0.2)[0] if last_rounds > 0 else []
        for source in ready or (list(destinations) if has_ended else []):
            data = b""
            with contextlib.suppress(OSError):  # a terminal ends with an error, and so does a closed pipe
                data = os.read(source, 2**16) if ready else b""
                log.feed(data.decode("ascii", "ignore"))
                with open(destinations[source], "wb", closefd=False) as stream:
                    stream.write(data)
                if data:
                    continue
            del destinations[source]
            os.close(source)
