"""gpuslab's errors and warnings. Each error is also the built-in that a caller would expect.

Theano re-creates an Op's exception from its text, so every class here takes one message and nothing else.
"""

from __future__ import annotations

import itertools
import sys
import traceback
import warnings
from typing import Sequence, Set

from gpuslab.runtime import owned


class GpuslabError(Exception):
    """Base of every error that gpuslab raises."""


class ArgumentError(GpuslabError, ValueError):
    """An argument or a setting has a value that can't work."""


class WrongTypeError(GpuslabError, TypeError, ValueError):
    """An object, a dtype or a rank that can't serve here."""


class MissingFileError(GpuslabError, FileNotFoundError):
    """Nothing is at the path."""


class ArrayKeyError(GpuslabError, KeyError, ValueError):
    """A key or field names no array, or is needed and wasn't given."""

    choices: Sequence[str] = ()  # all keys, where one was needed

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would put quotes around the sentence


class NoKeysError(ArgumentError, ArrayKeyError):
    """A key was given for a source that is one array."""


class UnreadableError(GpuslabError, OSError, ValueError):
    """A file is damaged, changed under the reader, or in a format that can't be streamed."""


class DeniedError(UnreadableError):
    """A server refuses a request for lack of rights."""

    may_mean_absent = False  # it is a plain 403, which some servers also give for an absent key


class AbsentDataError(MissingFileError, UnreadableError):
    """The data that a pickle named is used, and wasn't there when the pickle was loaded."""


class RowIndexError(GpuslabError, IndexError):
    """An index is out of range or malformed."""


class TooLargeError(GpuslabError, MemoryError):
    """A request needs more memory than is allowed or available."""


class DeviceError(GpuslabError, RuntimeError):
    """The device failed inside one of gpuslab's own calls."""


class DeviceMemoryError(DeviceError, MemoryError):
    """The device ran out of memory inside one of gpuslab's own calls."""


class WriteError(GpuslabError, OSError):
    """A file couldn't be written."""


class ExistsError(GpuslabError, FileExistsError):
    """Writing would replace something."""


class ReadOnlyError(GpuslabError, ValueError, TypeError):
    """Something tried to write to a dataset."""


class NotInstalledError(GpuslabError, ImportError):
    """An optional dependency is missing."""


class VersionError(GpuslabError, RuntimeError):
    """The framework is of a version that gpuslab doesn't work with."""


class GpuslabWarning(UserWarning):
    """The run is right, but slower than it could be, or not quite what may be expected."""


class _Warned(Set[str]):
    """What this process has been warned about."""


def warn_once(message: str, *, about: str) -> None:
    """Warn unless this process has already warned `about` the same thing."""
    if about not in owned(_Warned):
        owned(_Warned).add(about)
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        own = itertools.takewhile(lambda frame: frame.f_globals.get("__name__", "").startswith("gpuslab"), frames)
        warnings.warn(message, GpuslabWarning, stacklevel=len(list(own)) + 1)  # the user's line
