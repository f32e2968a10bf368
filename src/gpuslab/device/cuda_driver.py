"""Calls to CUDA's driver beside libgpuarray, in the context that Theano has made."""

from __future__ import annotations

import ctypes
from ctypes import c_size_t, c_uint, c_void_p
from typing import Any

import numpy as np
import pygpu
from pygpu.gpuarray import GpuArray, GpuArrayException

NON_BLOCKING = 1  # a stream that doesn't wait for the default one
NO_TIMING = 2  # an event that costs less

_NEW = ctypes.POINTER(c_void_p)
_ARGUMENTS: dict[str, list[Any]] = {
    "cuMemAlloc_v2": [_NEW, c_size_t],
    "cuMemFree_v2": [c_void_p],
    "cuMemHostAlloc": [_NEW, c_size_t, c_uint],
    "cuMemFreeHost": [c_void_p],
    "cuMemcpyHtoDAsync_v2": [c_void_p, c_void_p, c_size_t, c_void_p],
    "cuStreamCreate": [_NEW, c_uint],
    "cuStreamWaitEvent": [c_void_p, c_void_p, c_uint],
    "cuEventCreate": [_NEW, c_uint],
    "cuEventRecord": [c_void_p, c_void_p],
    "cuEventSynchronize": [c_void_p],
}


class _GpuData(ctypes.Structure):
    """The beginning of libgpuarray 0.7's record of an allocation."""

    _fields_ = (("address", c_void_p), ("context_events_and_stream", c_void_p * 4), ("n_references", c_uint))


class Driver:
    """Errors are raised as libgpuarray raises them, so that they read alike."""

    def __init__(self, context: Any) -> None:
        self._context = context
        self._cuda, self._gpuarray = ctypes.CDLL("libcuda.so"), ctypes.PyDLL(pygpu.gpuarray.__file__)
        for name, types in _ARGUMENTS.items():
            getattr(self._cuda, name).argtypes = types
        self._gpuarray.gpuarray_get_extension.restype = c_void_p
        self._gpuarray.gpudata_release.argtypes = [c_void_p]
        self._make_buffer = self._extension(b"cuda_make_buf", c_void_p, c_void_p, c_size_t)
        self.theanos_stream = self._extension(b"cuda_get_stream", c_void_p)(context.ptr)

    def _extension(self, name: bytes, *types: Any) -> Any:
        return ctypes.PYFUNCTYPE(c_void_p, *types)(self._gpuarray.gpuarray_get_extension(name))

    def attempt(self, name: str, *arguments: Any) -> int:
        """Gives the driver's status."""
        with self._context:
            return getattr(self._cuda, name)(*arguments)

    def call(self, name: str, *arguments: Any) -> None:
        if status := self.attempt(name, *arguments):
            symbol, words = ctypes.c_char_p(b"CUDA_ERROR_UNKNOWN"), ctypes.c_char_p(b"")
            self._cuda.cuGetErrorName(status, ctypes.byref(symbol))
            self._cuda.cuGetErrorString(status, ctypes.byref(words))
            raise GpuArrayException(
                f"{name.split('_')[0]}: {(symbol.value or b'').decode()}: {(words.value or b'').decode()}"
            )

    def create(self, name: str, *arguments: Any) -> int:
        """For a function whose first argument takes a new handle or address."""
        handle = c_void_p()
        self.call(name, ctypes.byref(handle), *arguments)
        return handle.value or 0

    def adopt(self, address: int, nbytes: int) -> int:
        """A record for memory that libgpuarray doesn't own. The caller has one reference to it, for `release`."""
        if not (record := self._make_buffer(self._context.ptr, address, nbytes)):
            raise GpuArrayException("cuda_make_buf: the context can't make events")
        return record

    def array(self, record: int, shape: tuple[int, ...], dtype: np.dtype) -> GpuArray:
        return pygpu.gpuarray.from_gpudata(record, 0, dtype, shape, self._context)

    def has_arrays(self, record: int) -> bool:
        """Python's own count wouldn't do: some of Theano's Ops make views that refer to the record alone."""
        return _GpuData.from_address(record).n_references > 1

    def release(self, record: int) -> None:
        self._gpuarray.gpudata_release(record)
