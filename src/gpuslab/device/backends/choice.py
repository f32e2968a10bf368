"""The back end that Theano is using."""

from __future__ import annotations

import functools

import numpy as np

from gpuslab import framework
from gpuslab.device.backends.cpu import CPU, Backend
from gpuslab.errors import warn_once


def backend_for(dtype: np.dtype | str = "float32") -> Backend:
    """The back end where `theano.shared` would put an array of this dtype."""
    if framework.fw.gpu_has_started():
        return CPU if np.dtype(dtype).kind == "c" else gpu_backend()
    if (device := getattr(framework.fw.core.config, "device", "cpu")) != "cpu":
        warn_once(
            f"Theano was asked for device={device}, but the GPU did not start, and the program runs on "
            "the CPU. Theano logged the reason when it was imported.",
            about="falling back to the CPU",
        )
    return CPU


@functools.lru_cache(maxsize=None)
def gpu_backend() -> Backend:
    """The back end of Theano's context, which lives as long as that."""
    from gpuslab.device.backends.cuda.backend import CudaBackend
    from gpuslab.device.backends.gpuarray import GpuArrayBackend

    context = framework.fw.core.gpuarray.get_context(None)
    return CudaBackend(context) if context.kind == b"cuda" else GpuArrayBackend(context)
