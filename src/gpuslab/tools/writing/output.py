"""A file or a store that is being written under another name, and appears whole or not at all."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import posixpath
import re
import shutil
import uuid
from pathlib import Path
from typing import Any, Callable, Collection, Iterable, Iterator, NamedTuple, Sequence

import numpy as np
from filelock import Timeout

from gpuslab.array.text import BLOCK_ROWS, TextArray
from gpuslab.common import atomic, settings
from gpuslab.common.arguments import whole_number
from gpuslab.common.locks import file_lock
from gpuslab.common.sizes import MiB, format_size
from gpuslab.errors import ArgumentError, ExistsError, GpuslabError, TooLargeError, WriteError
from gpuslab.sources.names import is_path, is_url
from gpuslab.sources.storage.magic import is_zarr
from gpuslab.sources.view import View
from gpuslab.tools.writing.appending import Appender
from gpuslab.tools.writing.numpy_sinks import NpyFile, NpzFile
from gpuslab.tools.writing.sink import Container, OutputLayout

_FORMATS = {".npy": "npy", ".h5": "hdf5", ".hdf5": "hdf5", ".hdf": "hdf5", ".zarr": "zarr", ".npz": "npz"}
# The first is the default.
_COMPRESSIONS = {
    "npy": ["none"],
    "npz": ["none"],
    "hdf5": ["none", "gzip", "lzf", "lz4", "zstd"],
    "zarr": ["lz4", "zstd", "gzip", "none"],
}

_held: set[Any] = set()


def _leave_locks_to_the_parent() -> None:
    """Disown the locks in a forked child. It shares them, and older filelocks would release them when it ends."""
    for lock in _held:
        lock.release = lambda force=False: None


os.register_at_fork(after_in_child=_leave_locks_to_the_parent)


class Written(NamedTuple):
    key: str
    source: str
    shape: tuple[int, ...]
    dtype: str


class ImageClass(NamedTuple):
    name: str
    images: int


class Conversion(NamedTuple):
    """The report of `gpuslab convert`."""

    path: str
    arrays: list[Written]
    not_carried: list[str]
    classes: Sequence[ImageClass] = ()  # in the order of their numbers
    notes: Sequence[str] = ()


class Output:
    """The destination of `create`, `save` or `convert`: `begin`, `add` arrays, then `publish` or `discard`.

    Attributes:
        key: The array or the group that the name gives after its colon, or "".
        is_bare: Whether the format holds one array, and neither its name nor attributes.
        scratch: A folder beside the result, for temporary files. It is there from `begin` on.
    """

    def __init__(
        self, name: str | os.PathLike[str], chunk_rows: int | None, compression: str | None, force: bool
    ) -> None:
        """Checks the arguments. Nothing is written before `begin`."""
        text = os.path.expanduser(os.fsdecode(name)) if is_path(name) else ""
        match = re.fullmatch(r"(?is)(.*(\.np[yz]|\.h5|\.hdf5?|\.zarr))/*(?::/*(.*))?", text)
        if match is None or is_url(text):
            raise ArgumentError(
                "The name to write to must be a local path that ends in .npy, .h5 or .zarr, or if sparse in .npz."
            )
        self.path, self.format = Path(os.path.realpath(match[1])), _FORMATS[match[2].lower()]
        self.key = (match[3] or "").strip("/")
        self._chunk_rows = None if chunk_rows is None else whole_number(chunk_rows, "chunk_rows", 1)
        self._compression, self._force = compression or _COMPRESSIONS[self.format][0], force
        self.is_bare = self.format in ("npy", "npz")
        if self._compression not in _COMPRESSIONS[self.format]:
            advice = "Write to .h5 or .zarr" if self.is_bare else f"Choose from {', '.join(_COMPRESSIONS[self.format])}"
            raise ArgumentError(f"{self.format} has no compression {compression!r}. {advice}.")
        if self.is_bare and (self.key or chunk_rows):
            raise ArgumentError(
                f"An {self.format} file is written with neither keys nor chunks. Write to .h5 or .zarr."
            )
        self._require_free()
        self.scratch = self.path.with_name(f".{self.path.name}.partial")
        self._new = self.scratch / f"new-{uuid.uuid4().hex}"  # its own, where the file system has no locks
        self._process = os.getpid()
        self._lock: Any = None  # while it is held
        self._appenders: list[Appender] = []
        self.container: Container

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a fork of the one that writes."""
        return self._process != os.getpid()

    @property
    def is_open(self) -> bool:
        return not self.is_inherited and self._lock is not None

    @property
    def only_key(self) -> str:
        """The key of a single array that was given no name. Only HDF5 needs one."""
        return self.key or ("data" if self.format == "hdf5" else "")

    def keys_of(self, names: Collection[str]) -> list[str]:
        """The keys of the arrays with these names, in the group `key`."""
        if not names or not all(isinstance(name, str) and name.strip("/") for name in names):
            raise ArgumentError("The dict needs a name for each array, such as 'images', and at least one array.")
        if self.is_bare:
            if len(names) > 1:
                raise ArgumentError(f"{self.path} can hold one array, without a name. Write to .h5 or .zarr.")
            return [""]
        keys = [posixpath.join(self.key, name.strip("/")) for name in names]
        for outer, inner in itertools.permutations(keys, 2):
            if lies_in(inner, outer):
                raise ArgumentError(f"{inner!r} can't lie in the array {outer!r}. Rename one.")
        return keys

    def _require_free(self) -> None:
        if self.path.is_dir() and not is_zarr(self.path):
            raise ExistsError(f"{self.path} is a folder, and no Zarr store. Choose another name.")
        if self.path.exists() and not self._force:
            raise ExistsError(
                f"{self.path} exists. Choose another name, or replace all of it with --force or force=True."
            )

    def require_apart(self, name: str) -> None:
        """Refuse a result that would overlap a file or a store that is read for it."""
        source = Path(os.path.realpath(name))
        is_same = self.path.exists() and source.exists() and source.samefile(self.path)
        if not is_url(name) and (is_same or source in self.path.parents or self.path in source.parents):
            raise ExistsError(f"{self.path} is the source, or lies in or around it. Choose another name.")

    def require_apart_from(self, arrays: Iterable[View | TextArray]) -> None:
        for array in arrays:
            for name in array.files:
                self.require_apart(name)

    @contextlib.contextmanager
    def discarded_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.discard()
            if isinstance(error, OSError) and not isinstance(error, GpuslabError):
                raise WriteError(f"{self.path} can't be written: {error}. Nothing of it was kept.") from error
            raise

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """A block in which the arrays are added and filled. The result is published if the block ends well."""
        self.begin()
        with self.discarded_on_failure():
            yield
        self.publish()

    def begin(self) -> None:
        with self.discarded_on_failure():
            self.scratch.mkdir(exist_ok=True)
            lock = file_lock(self.scratch / "lock", timeout=0, thread_local=False)
            try:
                lock.acquire()
            except Timeout:
                raise ExistsError(f"Something else is writing {self.path}. Wait for it.") from None
            self._lock = lock
            _held.add(lock)
            for left in [*self.scratch.glob("new*"), self.scratch / "old"]:  # by a killed run
                if left.is_dir():
                    shutil.rmtree(left, ignore_errors=True)
                else:
                    left.unlink(missing_ok=True)
            self.container = _container(self.format)(self._new)

    def add(
        self,
        key: str,
        row_shape: tuple[int, ...],
        dtype: np.dtype,
        n_rows: int | None = None,
        fill_value: object = None,
    ) -> Appender:
        """A new array, which takes its rows through the appender. `n_rows` is their number, if that is known."""
        if key and {"", ".", ".."} & set(key.split("/")):
            raise ArgumentError(f"{key!r} can't be a key. Give a name such as 'train/images'.")
        row_bytes = MiB // BLOCK_ROWS if dtype.hasobject else math.prod(row_shape) * dtype.itemsize
        chunk_rows = self._chunk_rows or max(1, min(MiB // max(1, row_bytes), n_rows or MiB))
        if chunk_rows * row_bytes > min(settings.host_memory() // 4, 1024 * MiB):
            raise TooLargeError(
                f"A chunk of {chunk_rows:,} rows takes {format_size(chunk_rows * row_bytes)}, and may take a quarter "
                "of host_memory, and 1 GiB at most. Use fewer rows, or raise GPUSLAB_HOST_MEMORY."
            )
        is_flat = (self._chunk_rows is None and self._compression == "none") or not row_bytes
        compression = self._compression if row_bytes else "none"
        layout = OutputLayout(row_shape, dtype, chunk_rows, compression, fill_value, n_rows if is_flat else None)
        self._appenders.append(Appender(self.container.add(key, layout), layout))
        return self._appenders[-1]

    def name_classes(self, key: str, classes: list[str]) -> None:
        try:
            self.container.set_attribute(key, "classes", classes)
        except ValueError:
            raise ArgumentError(
                f"HDF5 has no room for the names of {len(classes):,} classes. Write to .zarr."
            ) from None

    def publish(self) -> None:
        """Write what is left of each array, and give the result its name."""
        with self.discarded_on_failure():
            for appender in self._appenders:
                appender.finish()
            self.container.close()
            self._require_free()
            atomic.publish(self._new, self.path, aside=self.scratch / "old" if self.path.exists() else None)
        self.discard()

    def rename_as_unfinished(self) -> None:
        """The result will appear as NAME.unfinished.npy or the like, and replace nothing."""
        numbers = itertools.chain([""], map("-{}".format, itertools.count(2)))
        paths = (self.path.with_name(f"{self.path.stem}.unfinished{n}{self.path.suffix}") for n in numbers)
        self.path, self._force = next(path for path in paths if not os.path.lexists(path)), False

    def discard(self) -> None:
        """Remove all that isn't published, and let others write to this name."""
        if self.is_inherited or (lock := self._lock) is None:
            return
        for appender in self._appenders:
            appender.abandon()
        self._appenders.clear()
        with contextlib.suppress(Exception):
            self.container.close()
        shutil.rmtree(self.scratch, ignore_errors=True)
        self._lock = None
        _held.discard(lock)
        lock.release()


def lies_in(inner: str, outer: str) -> bool:
    """Whether the key `inner` is `outer`, or names something within it."""
    return f"{inner}/".startswith(f"{outer}/")


def _container(format: str) -> Callable[[Path], Container]:
    if format == "hdf5":
        from gpuslab.tools.writing.hdf5_sink import Hdf5File

        return Hdf5File
    if format == "zarr":
        from gpuslab.tools.writing.zarr_sink import ZarrFolder

        return ZarrFolder
    return NpzFile if format == "npz" else NpyFile
