"""The card catches what it is there to catch: a double-buffered upload with one of its three waits left out."""

import os
from ctypes import c_uint8

import numpy as np
import pygpu
import pytest
import theano

from gpuslab.device.cuda_driver import NO_TIMING, NON_BLOCKING, Driver

BYTES, STEPS = 2**20, 12
WAITS = ["the host waits for the last copy", "the copy waits for the last reader", "the kernel waits for the copy"]


def wrong_batches(waits):
    context = theano.gpuarray.get_context(None)
    driver, seen = Driver(context), pygpu.empty((STEPS, 8), "uint8", context=context)
    copying, computing = driver.create("cuStreamCreate", NON_BLOCKING), driver.theanos_stream
    slots = [
        (
            np.frombuffer((c_uint8 * BYTES).from_address(driver.create("cuMemHostAlloc", BYTES, 0)), "uint8"),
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
        driver.call("cuMemFreeHost", host.ctypes.data)
    return count


def test_with_all_waits_no_batch_is_wrong():
    assert wrong_batches(WAITS) == 0


@pytest.mark.skipif(os.environ.get("CARD_ORDER", "late") != "late", reason="other orders hide some races")
@pytest.mark.parametrize("left_out", WAITS)
def test_a_missing_wait_shows(left_out):
    assert wrong_batches(set(WAITS) - {left_out}) > 0
