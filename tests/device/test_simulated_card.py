"""The card catches what it is there to catch, such as a double-buffered upload that leaves out a wait."""

import os
from ctypes import c_size_t, c_uint8, c_void_p

import numpy as np
import pygpu
import pytest
import theano
from pygpu.gpuarray import GpuArrayException

from gpuslab.device.backends.choice import backend_for
from gpuslab.device.backends.cpu import Gather
from gpuslab.device.backends.cuda.driver import NO_TIMING, NON_BLOCKING, Driver
from tests.device.card_programs import pinned_copy, unpin
from tests.simulated_card import Card

pytestmark = pytest.mark.graph

BYTES, STEPS = 2**20, 12
WAITS = ["the host waits for the last copy", "the copy waits for the last reader", "the kernel waits for the copy"]


def wrong_batches(waits):
    context = theano.gpuarray.get_context(None)
    driver, seen = Driver(context), pygpu.empty((STEPS, 8), "uint8", context=context)
    copying, computing = driver.create("cuStreamCreate", NON_BLOCKING), driver.theanos_stream
    slots = [
        (
            np.frombuffer((c_uint8 * BYTES).from_address(driver.create("cuMemHostAlloc", c_size_t(BYTES), 0)), "uint8"),
            pygpu.empty(BYTES, "uint8", context=context),
            *(driver.create("cuEventCreate", NO_TIMING) for _ in range(2)),
        )
        for _ in range(2)
    ]
    for step in range(STEPS):
        host, device, copied, consumed = slots[step % 2]
        if WAITS[0] in waits:
            driver.call("cuEventSynchronize", copied)
        host[:] = step
        if WAITS[1] in waits:
            driver.call("cuStreamWaitEvent", copying, consumed, 0)
        driver.call("cuMemcpyHtoDAsync_v2", device.gpudata, host.ctypes.data, BYTES, copying)
        driver.call("cuEventRecord", copied, copying)
        if WAITS[2] in waits:
            driver.call("cuStreamWaitEvent", computing, copied, 0)
        seen[step] = device[:8]
        driver.call("cuEventRecord", consumed, computing)
    count = (np.asarray(seen)[:, 0] != np.arange(STEPS)).sum()
    for host, *_ in slots:
        driver.call("cuMemFreeHost", c_void_p(host.ctypes.data))
    return count


def test_with_all_waits_no_batch_is_wrong():
    assert wrong_batches(WAITS) == 0


@pytest.mark.skipif(os.environ.get("CARD_ORDER", "late") != "late", reason="other orders hide some races")
@pytest.mark.parametrize("left_out", WAITS)
def test_a_missing_wait_shows(left_out):
    assert wrong_batches(set(WAITS) - {left_out}) > 0


def test_a_copy_must_lie_wholly_inside_or_outside_locked_memory():
    context, host = theano.gpuarray.get_context(None), np.zeros(BYTES, "uint8")
    driver, device = Driver(context), pygpu.empty(BYTES, "uint8", context=context)
    driver.call("cuMemHostRegister_v2", host.ctypes.data, BYTES // 2, 0)
    try:
        device[: BYTES // 2].write(host[: BYTES // 2])
        with pytest.raises(GpuArrayException, match="INVALID_VALUE"):
            device.write(host)
    finally:
        driver.call("cuMemHostUnregister", host.ctypes.data)


def test_a_gather_reads_host_memory_late_and_at_the_speed_of_the_bus():
    backend, card, host = backend_for(), Card(), np.zeros((64, BYTES // 64), "uint8")
    borrowed, device = backend.borrow(host), backend.empty(host.shape, host.dtype)
    gather, started = Gather(backend.indices(-1 - np.arange(64)), 0, 64), card["clock"]
    with backend.context:
        backend.begin()
        backend.copy_rows(device, gather, device, borrowed)
        backend.end()
    host += 1
    assert card["clock"] - started >= BYTES / card["pinned_rate"]
    assert np.asarray(device).all() == (os.environ.get("CARD_ORDER", "late") == "late")
    borrowed.page_lock.release()


def test_a_fork_is_counted_while_memory_is_locked():
    card, host = Card(), pinned_copy(np.zeros(BYTES, "uint8"))
    before = card["forks_while_locked"]
    if (child := os.fork()) == 0:
        os._exit(0)
    os.waitpid(child, 0), unpin(host)
    assert card["forks_while_locked"] == before + 1
