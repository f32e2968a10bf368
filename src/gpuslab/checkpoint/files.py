"""A directory of checkpoints. Each is an npz file: a JSON manifest and one npy member a variable, all under CRC-32.

`checkpoint.json` has `version`, `steps`, `values`, the `feed`'s state, the names of the `variables`, and their
`first_shapes` when the `Checkpoint` was made, and `roles`, which earlier releases didn't write. `0.npy`, `1.npy`, ...
hold the variables. Nothing is pickled.
"""

from __future__ import annotations

import contextlib
import errno
import io
import json
import re
import time
import warnings
import zipfile
from pathlib import Path
from typing import Any, Dict, Iterable, NamedTuple

import numpy as np

from gpuslab.array.lazy import LazyArray
from gpuslab.array.opening import open_view
from gpuslab.common.atomic import publish
from gpuslab.common.sizes import MiB
from gpuslab.errors import ArgumentError, GpuslabWarning, UnreadableError, WrongTypeError

Json = Dict[str, Any]

VERSION = 2  # version 1 lacks "first_shapes"
_MANIFEST = "checkpoint.json"
_LARGEST_READ = 64 * MiB  # a larger array stays in the file until its variable takes it, since it may be a table
_PAUSES = (0, 0.2, 1)  # seconds before each attempt to read


class DamagedError(Exception):
    """A checkpoint's bytes are not those that were written."""


class Newest(NamedTuple):
    """A directory's newest whole checkpoint."""

    path: Path
    manifest: Json
    arrays: dict[str, np.ndarray]
    damaged: dict[Path, str]  # the newer ones, each with its fault
    there: list[Path]  # all that the directory held

    def warn_of_damage(self) -> None:
        for reason in self.damaged.values():
            warnings.warn(f"{reason}. Going on from {self.path.name}.", GpuslabWarning, stacklevel=3)


def as_json(values: Json) -> Json:
    """A deep copy of `checkpoint.values`, as a restored run gets them."""
    try:
        return json.loads(json.dumps(values, default=lambda value: value.tolist()))
    except (AttributeError, TypeError, ValueError) as error:
        raise WrongTypeError(f"checkpoint.values must hold JSON values or NumPy's: {error}") from error


def checkpoints_in(directory: Path) -> list[Path]:
    """The directory's checkpoints, the oldest first."""
    return sorted(
        (path for path in directory.glob("*") if re.fullmatch(r"checkpoint-\d+\.npz", path.name)), key=_number
    )


def _number(path: Path) -> int:
    return int(path.stem.rpartition("-")[2])


def write(directory: Path, contents: Json, arrays: Iterable[tuple[str, np.ndarray]], rank: int) -> None:
    """Add a checkpoint. Ranks may write at once: each has its own unfinished file, and either may take the name."""
    path = directory / f"checkpoint-{max(map(_number, checkpoints_in(directory)), default=0) + 1:08}.npz"
    partial, names = directory / (f".partial-{rank}" if rank else ".partial"), []
    try:
        with zipfile.ZipFile(partial, "w") as archive:
            for number, (name, array) in enumerate(arrays):
                names.append(name)
                with archive.open(f"{number}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)
            archive.writestr(_MANIFEST, json.dumps({"version": VERSION, **contents, "variables": names}))
        publish(partial, path)
    except ValueError as error:  # zipfile's, if it is interrupted between two of its calls
        if isinstance(error.__context__, KeyboardInterrupt):
            raise error.__context__ from None
        raise
    finally:
        partial.unlink(missing_ok=True)


def prune(directory: Path, keep: int) -> None:
    for old in checkpoints_in(directory)[:-keep]:
        old.unlink(missing_ok=True)


def set_aside(damaged: Path) -> None:
    """Rename a damaged checkpoint, so that it doesn't count as one of those kept."""
    with contextlib.suppress(FileNotFoundError):  # another rank was first
        damaged.rename(damaged.with_suffix(".damaged"))


def newest_whole(directory: Path) -> Newest | None:
    """The newest checkpoint that passes its checksums, or None if there is no checkpoint. It writes nothing."""
    there = checkpoints_in(directory)
    damaged: dict[Path, str] = {}
    for path in reversed(there):
        try:
            return Newest(path, *read(path), damaged, there)
        except FileNotFoundError:  # a live run has pruned it
            return newest_whole(directory)
        except DamagedError as error:
            damaged[path] = str(error)
    if damaged:
        reasons = "; ".join(damaged.values())
        raise UnreadableError(f"No checkpoint is whole: {reasons}. To start anew, use another directory.")
    return None


def read(path: Path) -> tuple[Json, dict[str, np.ndarray]]:
    """The manifest and the arrays. A file that the storage fails to give isn't damaged."""
    for seconds in _PAUSES:
        time.sleep(seconds)
        try:
            return _read(path)
        except OSError as error:
            if isinstance(error, FileNotFoundError) and path not in checkpoints_in(path.parent):
                raise
            failure = error
    raise UnreadableError(f"{path} can't be read: {failure}. It is left as it is, so try again.") from failure


def _read_array(archive: zipfile.ZipFile, path: Path, number: int) -> Any:
    """An ndarray or a lazy array. Either way all its bytes have passed the checksum."""
    name = f"{number}.npy"
    if archive.getinfo(name).file_size <= _LARGEST_READ:
        return np.lib.format.read_array(io.BytesIO(archive.read(name)), allow_pickle=False)
    with archive.open(name) as member:
        while member.read(MiB):
            pass
    return LazyArray(open_view(path, str(number)))


def _read(path: Path) -> tuple[Json, dict[str, np.ndarray]]:
    with open(path, "rb") as file:
        try:
            archive = zipfile.ZipFile(file)
            manifest = json.loads(archive.read(_MANIFEST))
            if manifest["version"] in (1, VERSION) and "variables" in manifest:
                arrays = (_read_array(archive, path, number) for number in range(len(manifest["variables"])))
                return {"first_shapes": {}, **manifest}, dict(zip(manifest["variables"], arrays))
        except (MemoryError, FileNotFoundError):  # a large array is opened by the path, which may have been pruned
            raise
        except Exception as error:  # zipfile has an error for each place that can be damaged
            for each in (error, error.__context__):
                if isinstance(each, OSError) and each.errno not in (None, errno.EINVAL):  # that is a damaged offset
                    raise each from None
            raise DamagedError(f"{path} is damaged ({error})") from error
    raise ArgumentError(
        f"This gpuslab doesn't know the format of {path} (version {manifest['version']!r}). Upgrade gpuslab."
    )
