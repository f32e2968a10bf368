"""Calls to CUDA's driver, in the context that Theano has made. libgpuarray has one stream and no page-locked memory."""

from __future__ import annotations

import contextlib
import ctypes
from ctypes import c_char_p, c_int, c_size_t, c_uint, c_void_p
from typing import Iterator

import numpy as np
import pygpu
from pygpu.gpuarray import GpuArray, GpuArrayException, GpuContext

NON_BLOCKING = 1  # a stream that doesn't wait for the default one
NO_TIMING = 2  # an event that costs less

_MOST_KERNEL_ARGUMENTS = 20
_NEW = ctypes.POINTER(c_void_p)
_ARGUMENTS: dict[str, list[type]] = {
    "cuCtxGetCurrent": [_NEW],
    "cuCtxPushCurrent_v2": [c_void_p],
    "cuCtxPopCurrent_v2": [_NEW],
    "cuMemAlloc_v2": [_NEW, c_size_t],
    "cuMemFree_v2": [c_void_p],
    "cuMemHostRegister_v2": [c_void_p, c_size_t, c_uint],
    "cuMemHostUnregister": [c_void_p],
    "cuMemcpyHtoDAsync_v2": [c_void_p, c_void_p, c_size_t, c_void_p],
    "cuLaunchKernel": [c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p],
    "cuStreamCreate": [_NEW, c_uint],
    "cuStreamWaitEvent": [c_void_p, c_void_p, c_uint],
    "cuStreamSynchronize": [c_void_p],
    "cuEventCreate": [_NEW, c_uint],
    "cuEventRecord": [c_void_p, c_void_p],
    "cuEventQuery": [c_void_p],
    "cuEventSynchronize": [c_void_p],
}
_BUFFER, _SIZE, _USE_SMALL = -1, 24, 2  # libgpuarray's codes for a kernel's arguments, and for types under 4 bytes


class _GpuData(ctypes.Structure):
    """The beginning of libgpuarray 0.7's record of an allocation."""

    _fields_ = (("address", c_void_p), ("context_events_and_stream", c_void_p * 4), ("n_references", c_uint))


class _GpuKernel(ctypes.Structure):
    """The beginning of libgpuarray's record of a kernel."""

    _fields_ = (("context", c_void_p), ("module", c_void_p), ("function", c_void_p))


class Driver:
    """CUDA's driver. Errors are raised as libgpuarray raises them, so that they read alike.

    Attributes:
        blocking: Its functions, which give up the GIL. They return a status, and need the context.
        quick: The same functions, keeping the GIL, for calls that only queue work. Getting it back would take longer.
        kernel_arguments: The table to fill before each launch. The driver has copied it when the launch returns.
        argument_addresses: The address of each of its entries, for `cuLaunchKernel`.
    """

    def __init__(self, context: GpuContext) -> None:
        self.context = context
        self.blocking, self.quick = ctypes.CDLL("libcuda.so"), ctypes.PyDLL("libcuda.so")
        for name, types in _ARGUMENTS.items():
            getattr(self.blocking, name).argtypes = getattr(self.quick, name).argtypes = types
        self._gpuarray = ctypes.PyDLL(pygpu.gpuarray.__file__)
        self._gpuarray.gpuarray_get_extension.restype = self._gpuarray.gpukernel_init.restype = c_void_p
        self._gpuarray.gpucontext_error.restype = c_char_p
        self._gpuarray.gpudata_release.argtypes = [c_void_p]
        self._make_buffer = ctypes.PYFUNCTYPE(c_void_p, c_void_p, c_void_p, c_size_t)(self.extension("cuda_make_buf"))
        self.theanos_stream = ctypes.PYFUNCTYPE(c_void_p, c_void_p)(self.extension("cuda_get_stream"))(context.ptr)
        self._handle = self.create("cuCtxGetCurrent")
        self.kernel_arguments = table = (ctypes.c_uint64 * _MOST_KERNEL_ARGUMENTS)()
        first = ctypes.addressof(table)
        self.argument_addresses = (c_void_p * len(table))(*range(first, first + ctypes.sizeof(table), 8))

    def extension(self, name: str) -> int:
        """The address of one of libgpuarray's functions for CUDA."""
        return self._gpuarray.gpuarray_get_extension(name.encode())

    def attempt(self, name: str, *arguments: object) -> int:
        """The status of a call."""
        with self.context:
            return getattr(self.blocking, name)(*arguments)

    def call(self, name: str, *arguments: object) -> None:
        if status := self.attempt(name, *arguments):
            raise self.error(name, status)

    def error(self, name: str, status: int) -> GpuArrayException:
        symbol, words = c_char_p(b"CUDA_ERROR_UNKNOWN"), c_char_p(b"")
        self.blocking.cuGetErrorName(status, ctypes.byref(symbol))
        self.blocking.cuGetErrorString(status, ctypes.byref(words))
        return GpuArrayException(
            f"{name.split('_')[0]}: {(symbol.value or b'').decode()}: {(words.value or b'').decode()}"
        )

    def create(self, name: str, *arguments: object) -> int:
        """The handle or address that a function puts in its first argument."""
        handle = c_void_p()
        self.call(name, ctypes.byref(handle), *arguments)
        return handle.value or 0

    @contextlib.contextmanager
    def on_any_thread(self) -> Iterator[None]:
        """The context, entered without libgpuarray, whose count of entries is for one thread."""
        self.blocking.cuCtxPushCurrent_v2(self._handle)
        try:
            yield
        finally:
            self.blocking.cuCtxPopCurrent_v2(ctypes.byref(c_void_p()))

    def device_address(self, locked_address: int) -> int:
        """Where kernels find page-locked host memory. Before Pascal that may differ from the host's address."""
        if not hasattr(self.blocking, "cuMemHostGetDevicePointer_v2"):
            return locked_address
        return self.create("cuMemHostGetDevicePointer_v2", c_void_p(locked_address), 0)

    def compile(self, code: str, name: str, n_arrays: int, n_sizes: int) -> int:
        """A kernel for `cuLaunchKernel`. libgpuarray would launch it on Theano's stream only."""
        codes, context = [_BUFFER, _SIZE] * n_arrays + [_SIZE] * n_sizes, c_void_p(self.context.ptr)
        strings, types, status = (c_char_p * 1)(code.encode()), (c_int * len(codes))(*codes), c_int()
        arguments = (context, 1, strings, None, name.encode(), len(codes), types, _USE_SMALL)
        if not (kernel := self._gpuarray.gpukernel_init(*arguments, ctypes.byref(status), None)):
            raise GpuArrayException(self._gpuarray.gpucontext_error(context, status).decode())
        return _GpuKernel.from_address(kernel).function

    def adopt(self, address: int, nbytes: int) -> int:
        """A record for memory that libgpuarray doesn't own. The caller has one reference to it, for `release`."""
        if not (record := self._make_buffer(self.context.ptr, address, nbytes)):
            raise GpuArrayException("cuda_make_buf: the context can't make events")
        return record

    def array(self, record: int, shape: tuple[int, ...], dtype: np.dtype) -> GpuArray:
        return pygpu.gpuarray.from_gpudata(record, 0, dtype, shape, self.context)

    def references(self, record: int) -> c_uint:
        """A record's live count of references. Python's own wouldn't do: some Ops' views refer to the record alone."""
        return c_uint.from_address(record + _GpuData.n_references.offset)

    def release(self, record: int) -> None:
        self._gpuarray.gpudata_release(record)
