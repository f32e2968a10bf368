"""The process's one account of slab memory.

It owns every allocation, so that the garbage collector never frees one on a worker thread. What it needs from the
layers above, such as the room for a function, is handed down as numbers.
"""

from __future__ import annotations

import collections
import gc
import itertools
import math
import sys
import threading
import warnings
import weakref
from typing import Callable, Generic, NamedTuple, Protocol, Sequence, TypeVar

import numpy as np

from gpuslab.common import counters, settings
from gpuslab.common.cached import cached_property
from gpuslab.common.sizes import MiB, format_size
from gpuslab.device.backends.choice import backend_for
from gpuslab.device.backends.cpu import Backend
from gpuslab.device.sharing import own_share
from gpuslab.errors import GpuslabError, GpuslabWarning
from gpuslab.pickles import (
    __getattr__,  # noqa: F401 (the pickles of the first release look for `Allowance` here)
    stable_name,
)
from gpuslab.planning.budget import default_budget, divide, slab_shares
from gpuslab.planning.slab_size import NO_SLAB, PIECE_BYTES, SlabPlan, plan_slab
from gpuslab.runtime import owned

_WORTH_GROWING = 1.25  # growing costs a new allocation and a second upload
_USES_PER_CHECK = 16  # of whether another process has given memory back


@stable_name
class MemoryLimit:
    """The `memory=` of one `load`, shared by all its slices."""

    def __init__(self, limit: int | None = None) -> None:
        self.limit = limit


class SlabSpec(NamedTuple):
    """The rows that a slab would hold if it could."""

    n_rows: int
    row_shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def row_bytes(self) -> int:
        return math.prod(self.row_shape) * self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.n_rows * self.row_bytes


class Contents(Protocol):
    """What an entry has on the device."""

    @property
    def nbytes(self) -> int: ...

    def close(self) -> None: ...


Kind = TypeVar("Kind", bound=Contents)
Allocator = Callable[[SlabSpec, SlabPlan], Kind]


class LedgerEntry(Generic[Kind]):
    """One slab's line in the ledger.

    Only the ledger refers to its contents for longer than a call, and they must not refer to the entry's owner.
    """

    def __init__(
        self, ledger: Ledger, backend: Backend, need: SlabSpec, memory_limit: MemoryLimit, allocate: Allocator[Kind]
    ) -> None:
        self._ledger = ledger
        self.backend, self.need, self.memory_limit, self.allocate = backend, need, memory_limit, allocate
        self.contents: Kind | None = None
        self.plan = NO_SLAB
        self.last_needed_whole = 0  # by the ledger's clock; 0 if never. The latest are given all their rows first
        self.largest_request = self.n_uses = 0
        self.batch_bytes = 0  # of the latest; two more may be on the device beside it
        self.is_dead = False  # its owner is gone, and its memory waits for Theano's thread
        self.is_in_use = False  # a batch that was handed out: it gives up its share, but not its memory
        self.is_dormant = False  # it has no share until it is used again
        self.made_in_cell = self.used_in_cell = ledger.cell_number
        self.settled_at: tuple[int, int] | None = None  # the ledger's revision and the settings', at its last share

    def release(self) -> None:
        """Give up its share, and its memory unless that is in use."""
        if self.contents is not None:
            self._ledger.invalidate()
        if self.is_in_use and not self.is_dead:
            self.plan = NO_SLAB
        elif self.contents is not None:
            contents, self.contents, self.plan = self.contents, None, NO_SLAB
            contents.close()
            self.backend.free_unused()


class Ledger:
    """Divides the budget between all slabs. Hold `lock` while an entry's contents are in use.

    Attributes:
        generation: While it stays the same, so do all answers of the ledger, and a step needn't ask for any.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.generation = 0
        self.cell_number = 0  # a slab gives way to one that was made in a later cell than its last use
        self._entries: list[LedgerEntry] = []
        self._revision = 0
        self._clock = itertools.count(1)
        self._theanos_thread: int | None = None  # known from the first allocation on
        self._measured: tuple[int, int] | None = None  # the settings' revision, and the free bytes without slabs
        self._least_seen_free = sys.maxsize  # since the last time that it grew
        self._reserved = 0
        self._function_rooms: Sequence[int] = ()
        self._ceiling = sys.maxsize  # lowered when the device has less than it said
        self._largest_allocation: dict[Backend, int] = {}

    @cached_property
    def device(self) -> Backend:
        """The back end whose memory is divided."""
        return backend_for()

    def invalidate(self) -> None:
        """Make each slab and feed settle with the ledger before its next step."""
        self.generation += 1

    after_configure = after_fork = after_fork_in_parent = invalidate  # a fork ends threads and page locks

    def begin_cell(self) -> None:
        self.cell_number += 1
        self.invalidate()

    def _revise(self) -> None:
        """Have the shares worked out anew."""
        self._revision += 1
        self.invalidate()

    def add(
        self, owner: object, backend: Backend, need: SlabSpec, memory_limit: MemoryLimit, allocate: Allocator[Kind]
    ) -> LedgerEntry[Kind]:
        """Ask for a share for as long as `owner` lives. Allocates nothing."""
        entry = LedgerEntry(self, backend, need, memory_limit, allocate)
        with self.lock:
            self._entries.append(entry)
        weakref.finalize(owner, self.remove, entry).atexit = False
        return entry

    def remove(self, entry: LedgerEntry) -> None:
        """End an entry, on any thread. The memory goes back on Theano's, at once or at its next garbage collection."""
        entry.is_dead, entry.allocate = True, lambda need, plan: None  # which may have referred to the data
        if entry.contents is not None:  # what was refused may be granted now
            self._ceiling = sys.maxsize
        self._revise()
        if entry.contents is not None and self._free_dead not in gc.callbacks:
            gc.callbacks.append(self._free_dead)
        self._free_dead()

    def _free_dead(self, phase: str = "stop", details: object = None) -> None:
        """Free ended entries. It is the collector's callback only while some wait, since one swallows a Ctrl-C."""
        if phase == "stop" and threading.get_ident() == self._theanos_thread:
            self._leave_the_collector()
            for entry in self._entries:
                if entry.is_dead:
                    entry.release()

    def close(self) -> None:
        self.invalidate()
        for entry in self._entries:
            entry.release()
        self._leave_the_collector()

    def _leave_the_collector(self) -> None:
        while self._free_dead in gc.callbacks:
            gc.callbacks.remove(self._free_dead)

    def change_need(self, entry: LedgerEntry, need: SlabSpec, whole: bool = False) -> None:
        """Free the entry's contents, and ask for a share for other rows: with `whole`, for all of them."""
        with self.lock:
            entry.release()
            entry.need, entry.last_needed_whole = need, next(self._clock) if whole else 0
            self._revise()

    def reserve(self, nbytes: int) -> None:
        """Keep this much free from now on. Slabs that are in the way go at once."""
        with self.lock:
            self._reserved = max(self._reserved, nbytes)
            self._revise()
            if self.held_bytes():
                self.device.free_unused()
                if self.device.overlaps:  # what Theano has cached since first use is of no use to a larger request
                    self._measured = settings.revision(), min(self._free_at_first_use(), self._measure())
                self._make_room(None, 0, self._shares())

    def keep_to_the_budget(self) -> None:
        """Free the slabs that a lower budget has no room for. Otherwise each goes at the next use of any."""
        with self.lock:
            if (held := self.held_bytes()) and held > self.budget():
                self._make_room(None, 0, self._shares())

    def release_slabs(self) -> None:
        """Free all slabs for an array of the model's. They come back in what is free then."""
        with self.lock:
            for entry in self._entries:
                entry.release()
            self._measured = None
            self._revise()

    def expect_functions(self, rooms: Sequence[int]) -> None:
        """The bytes that each compiled function needs beside the slabs."""
        if rooms != self._function_rooms:
            self._function_rooms = rooms
            self._revise()

    def budget(self) -> int:
        return settings.memory() or default_budget(self._free_at_first_use())

    def limit(self, memory_limit: MemoryLimit) -> int:
        return min(self.budget(), memory_limit.limit or self.budget())

    def held_bytes(self, memory_limit: MemoryLimit | None = None) -> int:
        return sum(entry.plan.slab_bytes for entry in self._entries if memory_limit in (None, entry.memory_limit))

    def free_without_slabs(self) -> int:
        """The bytes that a function could have, since slabs give way."""
        return self.device.free_bytes() + self._allocated_bytes()

    def has_room_for(self, nbytes: int) -> bool:
        """Whether an array of this size fits beside the slabs and the functions."""
        return nbytes <= max(PIECE_BYTES, self._free_at_first_use() - self.held_bytes() - self._room())

    def may_upload_ahead(self, nbytes: int) -> bool:
        """Whether there is room for the next piece, and for the present one while resident rows are mixed in."""
        return self.device.overlaps and self.has_room_for(2 * nbytes)

    def would_fit(self, entry: LedgerEntry) -> bool:
        """Whether all its rows fit its share. If they don't, and it has nothing yet, it has no share until used."""
        with self.lock:
            fits = entry.need.nbytes <= self._fresh_shares(entry)[entry]
            entry.is_dormant = not fits and entry.contents is None
            return fits

    def largest_request(self, entry: LedgerEntry) -> int:
        """The most bytes that one array for this entry may have."""
        if entry.settled_at != (self._revision, settings.revision()):
            entry.largest_request = min(self.limit(entry.memory_limit), self.largest_allocation(entry.backend))
        return entry.largest_request

    def largest_allocation(self, backend: Backend) -> int:
        if backend not in self._largest_allocation:  # asked once: a slab's own memory isn't free later
            self._largest_allocation[backend] = backend.largest_allocation()
        return self._largest_allocation[backend]

    def provide(self, entry: LedgerEntry[Kind], whole: bool = False, checks_free_memory: bool = False) -> Kind:
        """The entry's contents, allocated now if need be.

        Args:
            whole: Take from other slabs what all its rows need.
            checks_free_memory: See whether another process has given memory back, which otherwise only some uses do.
        """
        entry.n_uses += 1
        entry.used_in_cell, is_short = self.cell_number, entry.plan.resident_rows < entry.need.n_rows
        if whole:
            entry.last_needed_whole = next(self._clock)
        elif is_short and entry.backend.overlaps and (checks_free_memory or entry.n_uses % _USES_PER_CHECK == 0):
            self._notice_more_memory(entry.backend)
        if entry.contents is None or entry.settled_at != (self._revision, settings.revision()) or (whole and is_short):
            self._settle(entry)
        assert entry.contents is not None
        return entry.contents

    def _allocated_bytes(self) -> int:
        in_use = [entry.contents for entry in self._entries if entry.backend is self.device]
        return sum(each.nbytes for each in in_use if each is not None) if self.device.counts_allocations else 0

    def _measure(self) -> int:
        return own_share(self.device) + self._allocated_bytes()

    def _free_at_first_use(self) -> int:
        if self._measured is None or (self._measured[0] != settings.revision() and not self.held_bytes()):
            self._measured = settings.revision(), self._measure()
        return self._measured[1]

    def _notice_more_memory(self, backend: Backend) -> None:
        """Raise the budget if the free memory has grown by an eighth since it was least."""
        free = self.free_without_slabs()
        self._least_seen_free = least = min(free, self._least_seen_free)
        if free > least + least // 8:
            self._least_seen_free = free
            self._measured = settings.revision(), max(self._free_at_first_use(), self._measure())
            largest = max(self._largest_allocation.get(backend, 0), backend.largest_allocation())
            self._largest_allocation[backend], self._ceiling = largest, sys.maxsize
            self._revise()

    def _room(self) -> int:
        """The bytes to leave for functions. One that can't run at all takes nothing from the others."""
        return max([self._reserved, *(room for room in self._function_rooms if room <= self._free_at_first_use())])

    def _beside_the_model(self) -> int:
        """The budget, or less where the model needs more than the budget leaves."""
        batches = sum(entry.batch_bytes for entry in self._entries if entry.backend.overlaps)
        reserved = self._reserved + batches if self._reserved else 0
        room = max(self._room(), reserved)  # an estimate has its batch already
        left = self._free_at_first_use() - room - 2 * batches if room else sys.maxsize
        return max(0, min(self.budget(), self._ceiling, left))

    def _settle(self, entry: LedgerEntry) -> None:
        """Give an entry its share. Where the device has less than it said, all slabs together make do with less.

        Any failed allocation is tried again smaller. A fault of another kind recurs at every size, and is then raised.
        """
        if self._theanos_thread is None:
            self._measured = None  # another process may have come since the planning
        self._theanos_thread, before = threading.get_ident(), self._ceiling
        while True:
            try:
                if (smaller := self._allocate(entry)) is None:
                    break
            except entry.backend.allocation_errors as error:
                held = self.held_bytes()
                smaller = min(self._ceiling, held + self._shares().get(entry, 0)) * 2 // 3
                if isinstance(error, GpuslabError) or smaller < MiB or (entry.last_needed_whole and not held):
                    self._ceiling = before
                    raise
            self._ceiling = smaller
            self._revise()
        if entry.backend.overlaps:
            self._least_seen_free = min(self._least_seen_free, self.free_without_slabs())
        if self._ceiling < before:
            message = f"The device refused a slab, so the slabs go on with {format_size(self._ceiling)} in all."
            warnings.warn(message, GpuslabWarning, stacklevel=2)

    def _allocate(self, entry: LedgerEntry) -> int | None:
        """Allocate an entry's share. Gives a lower ceiling instead, where it is plain that the driver would refuse."""
        self.largest_request(entry)
        shares, need, backend = self._fresh_shares(entry), entry.need, entry.backend
        plan = plan_slab(need.n_rows, need.row_bytes, shares[entry], self._largest_allocation[backend])
        now_fits = plan.resident_rows == need.n_rows
        if plan != entry.plan and (now_fits or plan.slab_bytes > entry.plan.slab_bytes * _WORTH_GROWING):
            entry.release()
        if entry.contents is not None:
            self._make_room(entry.memory_limit, 0, shares)
        if entry.contents is None:
            self._make_room(entry.memory_limit, plan.slab_bytes, shares)
            free = backend.free_bytes() if backend.overlaps and not entry.last_needed_whole else sys.maxsize
            smaller = self.held_bytes() + default_budget(free)
            if plan.slab_bytes > free - free // 16 and smaller < self._ceiling:
                return smaller
            entry.contents, entry.plan = entry.allocate(need, plan), plan
            counters.count_slabs(self.held_bytes())
        entry.settled_at = (self._revision, settings.revision())
        return None

    def _fresh_shares(self, entry: LedgerEntry) -> dict[LedgerEntry, int]:
        """The shares, now that this entry is in use. Before its first, the entries that are left over give way."""
        entry.is_dormant = False
        if entry.settled_at is None:
            for other in self._entries:
                if other.used_in_cell < entry.made_in_cell:  # perhaps its predecessor, which a notebook keeps alive
                    other.is_dormant = True
                    other.release()
        shares = self._shares()
        if entry.settled_at is None and shares[entry] < entry.need.nbytes and len(shares) > 1:
            gc.collect()  # Theano's graphs are cycles, so datasets that were dropped may still hold shares
            shares = self._shares()
        return shares

    def _shares(self) -> dict[LedgerEntry, int]:
        """Each entry's bytes. Those that are needed whole come first, and the others divide what is left."""
        self._free_dead()
        self._entries = [entry for entry in self._entries if not entry.is_dead or entry.contents is not None]
        left = budget = self.budget()
        allowed = {entry.memory_limit: self.limit(entry.memory_limit) for entry in self._entries}
        shares: dict[LedgerEntry, int] = {}
        streaming = collections.defaultdict(list)
        for entry in sorted((e for e in self._entries if not e.is_dormant), key=lambda e: -e.last_needed_whole):
            if entry.last_needed_whole and entry.need.nbytes <= min(left, allowed[entry.memory_limit]):
                shares[entry] = entry.need.nbytes
                left -= shares[entry]
                allowed[entry.memory_limit] -= shares[entry]
            else:
                streaming[entry.memory_limit].append(entry)
        wants: dict[LedgerEntry, int] = {}
        for memory_limit, entries in streaming.items():
            wants.update(zip(entries, divide(allowed[memory_limit], [entry.need.nbytes for entry in entries])))
        is_capped = any(want < entry.need.nbytes for entry, want in wants.items())
        for_slabs = self._beside_the_model()
        streamed = slab_shares(for_slabs, for_slabs - (budget - left), list(wants.values()), is_capped)
        return {**shares, **dict(zip(wants, streamed))}

    def _make_room(self, memory_limit: MemoryLimit | None, nbytes: int, shares: dict[LedgerEntry, int]) -> None:
        """Free the slabs that are furthest over their shares, until `nbytes` more fit the limit and the budget."""
        limits = [(memory_limit, self.limit(memory_limit))] if memory_limit else []
        for payer, limit in [*limits, (None, max(self._beside_the_model(), sum(shares.values())))]:
            rivals = [other for other in shares if payer in (None, other.memory_limit) and other.plan.slab_bytes]
            for other in sorted(rivals, key=lambda other: shares[other] - other.plan.slab_bytes):
                if self.held_bytes(payer) + nbytes <= limit:
                    break
                other.release()


def ledger() -> Ledger:
    return owned(Ledger)


def count_cells() -> None:
    """Have IPython tell the ledger of each new cell.

    A notebook keeps old datasets alive, and the ledger tells those by the cell that last used them.
    """
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if shell is not None and _begin_cell not in shell.events.callbacks["pre_run_cell"]:
        shell.events.register("pre_run_cell", _begin_cell)


def _begin_cell(*event: object) -> None:
    ledger().begin_cell()
