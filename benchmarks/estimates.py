"""gpuslab.estimate beside the peak of live bytes on real runs: libgpuarray's allocations, or on the CPU NumPy's.

The counter must be loaded before Theano is, so this module needs a process of its own.
"""

import ctypes
import gc
import subprocess
import tracemalloc
from pathlib import Path

import gpuslab
from benchmarks.measure import report

SIZES = {
    "perceptron": [(16,), (256,), (4096,)],
    "convolutional": [(2, 32), (16, 32), (8, 96)],
    "two_layer_gru": [(4, 10), (64, 20), (16, 200)],
    "encoder_decoder": [(4, 8), (64, 16), (16, 100)],
}


class DeviceBytes:
    def __init__(self, folder):
        source, library = Path(__file__).with_name("live_bytes.c"), folder / "live_bytes.so"
        subprocess.run(["g++", "-x", "c", "-shared", "-fPIC", source, "-o", library, "-ldl"], check=True)
        counter = ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
        self._live, self._peak = (ctypes.c_size_t.in_dll(counter, name) for name in ("live_bytes", "peak_bytes"))

    def peak_of(self, train, inputs):
        """All that is alive, so no other model may be."""
        self._peak.value = self._live.value
        train(*inputs)
        return self._peak.value


def host_peak_of(train, inputs):
    held = [*inputs, *(variable.get_value(borrow=True) for variable in train.get_shared())]
    tracemalloc.start()
    train(*inputs)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak + sum(array.nbytes for array in held)


def measured_and_estimated(folder, names=SIZES):
    device = DeviceBytes(folder)
    import theano

    from examples import models

    for name in names:
        train, inputs_for = getattr(models, name)()
        for size in SIZES[name]:
            inputs = inputs_for(*size)
            estimate = gpuslab.estimate(train, *(array.shape for array in inputs))
            train(*inputs)
            gc.collect()
            peak_of = host_peak_of if theano.config.device == "cpu" else device.peak_of
            yield name, size, peak_of(train, inputs), estimate
        for variable in train.get_shared():  # Theano's caches keep the variables alive
            variable.set_value(variable.get_value()[:0].copy())


def against_real_runs(folder):
    rows = [
        (name, size, f"{real:,}", f"{estimate.peak_bytes:,}", f"{estimate.peak_bytes / real:.3f}", *estimate.unknown)
        for name, size, real, estimate in measured_and_estimated(folder)
    ]
    report("Peak bytes", ["model", "batch", "measured", "estimated", "ratio (target: 1 to 1.15)"], rows)
