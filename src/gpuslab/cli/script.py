"""Running a script in this process as `python` itself would."""

from __future__ import annotations

import builtins
import os
import runpy
import sys
from importlib.machinery import SourceFileLoader
from types import ModuleType, TracebackType
from typing import NoReturn

_USAGE = """usage: python -m gpuslab.auto (SCRIPT | -m MODULE) [ARGUMENT ...]

Runs a Theano or PyTensor program. Its shared arrays are paged where they are larger than a quarter of the card's
free memory, or than GPUSLAB_AUTO_MIN (such as 100MB). GPUSLAB_AUTO_SKIP lists names or shapes to leave alone."""


def run_as_python(arguments: list[str]) -> None:
    """Run the script or module that `arguments` name. They are those that would follow `python`."""
    if arguments[:1] in (["-h"], ["--help"]):
        print(_USAGE)
        return
    is_module = arguments[:1] == ["-m"]
    sys.argv = arguments[1:] if is_module else arguments[:]
    if not sys.argv or sys.argv[0].startswith("-"):
        _refuse(_USAGE)
    try:
        if is_module:
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        else:
            main, source = _main_module(sys.argv[0])
            exec(compile(source, str(main.__file__), "exec", dont_inherit=True), vars(main))
    except SystemExit:
        raise
    except BaseException:
        _hide_own_frames()
        raise


def _refuse(message: str) -> NoReturn:
    print(message, file=sys.stderr)
    sys.exit(2)


def _main_module(script: str) -> tuple[ModuleType, bytes]:
    """A new `__main__` for the script, and the script's source.

    Unlike runpy's it stays to the end, since threads and exit handlers pickle the script's classes too.
    """
    path = os.path.abspath(script)
    try:
        with open(path, "rb") as file:
            source = file.read()
    except OSError as error:
        _refuse(f"gpuslab.auto: can't open file {path!r}: {error.strerror}")
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    main = sys.modules["__main__"] = ModuleType("__main__")
    loader = SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __cached__=None, __loader__=loader, __builtins__=builtins)
    return main, source


def _hide_own_frames() -> None:
    """Leave gpuslab's frames out of the traceback. Python still reports the error, through the script's own hook."""
    report = sys.excepthook

    def report_from_the_script(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        while frames and _is_own(frames.tb_frame.f_globals):
            frames = frames.tb_next
        report(kind, error.with_traceback(frames), frames)

    sys.excepthook = report_from_the_script


def _is_own(variables: dict[str, object]) -> bool:
    return getattr(variables.get("__spec__"), "name", None) in ("runpy", "gpuslab.auto", __name__)
