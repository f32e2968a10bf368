"""The ledger alone, on a device that only counts."""

import gc
import threading

import numpy as np
import pytest

import gpuslab
from gpuslab.device.backends.cpu import Backend
from gpuslab.device.ledger import MemoryLimit, SlabSpec, ledger

MiB = 2**20


class Device(Backend):
    """It says that it has `said` bytes, and has `real`."""

    def __init__(self, said, real):
        self.said, self.real, self.used, self.freed_on = said, real, 0, []

    def free_bytes(self):
        return self.said - self.used


class Memory:
    def __init__(self, device, nbytes):
        if device.used + nbytes > device.real:
            raise MemoryError
        self.device, self.nbytes = device, nbytes
        device.used += nbytes

    def close(self):
        self.device.used -= self.nbytes
        self.device.freed_on.append(threading.current_thread())


class Slab:
    def __init__(self, device, mib, memory_limit=None):
        need = SlabSpec(mib * 1024, (1024,), np.dtype("uint8"))
        self.entry = ledger().add(
            self, device, need, memory_limit or MemoryLimit(), lambda _, p: Memory(device, p.slab_bytes)
        )

    def use(self, whole=False):
        return ledger().provide(self.entry, whole).nbytes / MiB


@pytest.fixture
def device():
    ledger().device = Device(said=4096 * MiB, real=4096 * MiB)
    return ledger().device


def test_nothing_is_allocated_before_use_and_a_quarter_is_left_for_the_model(device):
    slab = Slab(device, 10_000)
    assert device.used == 0
    assert slab.use() == 3072 - 3072 / 32


def test_small_slabs_fit_and_large_ones_share_the_rest(device):
    gpuslab.configure(memory=320 * MiB)
    slabs = [Slab(device, mib) for mib in (10, 1000, 5000)]
    assert [slab.use() for slab in slabs] == [10, 150, 150]


def test_a_memory_limit_is_shared_by_its_slabs(device):
    memory_limit = MemoryLimit(100 * MiB)
    slabs = [Slab(device, 1000, memory_limit), Slab(device, 1000, memory_limit), Slab(device, 1000)]
    assert [slab.use() for slab in slabs] == [50, 50, 1000]


def test_a_share_shrinks_for_a_newcomer_and_grows_when_that_is_gone(device):
    gpuslab.configure(memory=320 * MiB)
    first = Slab(device, 1000)
    assert first.use() == 310
    second = Slab(device, 1000)
    assert (second.use(), first.use()) == (155, 155)
    del second
    assert (device.used, first.use()) == (155 * MiB, 310)
    assert gpuslab.stats().slab_bytes_peak == 310 * MiB


def test_a_slab_that_is_needed_whole_comes_first(device):
    gpuslab.configure(memory=320 * MiB)
    streaming, whole = Slab(device, 1000), Slab(device, 300)
    streaming.use()
    assert (whole.use(whole=True), streaming.use()) == (300, 10)


def test_room_for_functions_is_given_and_taken_back(device):
    slab = Slab(device, 10_000)
    usual = slab.use()
    ledger().expect_functions([3000 * MiB, 10_000 * MiB])  # the second can't run at all
    assert 1000 < slab.use() <= 1096
    ledger().expect_functions([])
    assert slab.use() == usual


def test_reserve_frees_without_another_use(device):
    slab = Slab(device, 10_000)
    slab.use()
    ledger().reserve(3500 * MiB)
    assert device.used == 0
    assert 500 < slab.use() <= 596


def test_a_refusal_gives_a_smaller_slab_until_memory_comes_back(device):
    device.real = 1500 * MiB
    slab, other = Slab(device, 10_000), Slab(device, 1)
    other.use()
    with pytest.warns(gpuslab.GpuslabWarning, match="refused"):
        assert 1000 < slab.use() < 1500
    device.real = device.said
    del other
    assert slab.use() == 3072 - 3072 / 32


def test_a_slab_of_an_earlier_era_gives_way_until_it_is_used(device):
    gpuslab.configure(memory=320 * MiB)
    old = Slab(device, 1000)
    old.use()
    ledger().begin_cell()
    new = Slab(device, 1000)
    assert (new.use(), old.use(), new.use()) == (310, 155, 155)


def test_a_slab_that_was_only_asked_whether_it_fits_takes_no_share(device):
    gpuslab.configure(memory=320 * MiB)
    asked, used = Slab(device, 1000), Slab(device, 1000)
    assert (ledger().would_fit(asked.entry), used.use(), asked.use()) == (False, 310, 155)


def test_each_of_two_slabs_notices_memory_that_comes_back(device):
    device.overlaps, device.said = True, 1024 * MiB
    large, small = Slab(device, 10_000), Slab(device, 1)
    shrunken = large.use()
    device.said = device.real
    for _ in range(16):  # as a feed's two arrays take turns
        small.use(whole=True), large.use()
    assert large.use() > 4 * shrunken


def test_only_theanos_thread_frees(device):
    box = [Slab(device, 10)]
    box[0].use()
    thread = threading.Thread(target=lambda: (box.clear(), gc.collect()))
    thread.start(), thread.join()
    assert device.used == 10 * MiB
    gc.collect()
    assert (device.used, device.freed_on) == (0, [threading.current_thread()])
