"""The wordings of failures, and the cause that each points to.

They are matched in lower case and without white space, so that no line break can hide one. A space here is for the eye.
They come from the frameworks' sources.
Python's MemoryError is told from prose by its case: "~emoryerror" where it begins a line, "%emoryerror" elsewhere.
"""

from __future__ import annotations

import re
from typing import NamedTuple

NO_MEMORY = "no-memory"  # not yet a kind: figures and the Op decide

_FAILURES = {
    "context-lost": [
        "unspecified launch failure",
        "launch timed out",
        "illegal memory access",
        "device-side assert(?!ions)",
        "cuda_?error_?(launch_?(fail|timeout)|illegal_?(address|instruction)|misaligned|ecc_?uncorrectable|assert)",
        "cuda_?error_?(context_?is_?destroyed|hardware_?stack)",
        "cuda.{0,60}?(misaligned address|illegal instruction|uncorrectable ecc error encountered)",
        "gpuarray.{0,60}?(misaligned address|illegal instruction|uncorrectable ecc error encountered)",
        "memory.{0,80}?driver report 0 bytes free and 0 bytes total",
        "error freeing device pointer",
        "an access to gpu memory space failed",
        "gpu has fallen off the bus",
        "gpu is lost",
        "nvrm: xid",
    ],
    "device-busy": [
        r"cuda-capable device(s are|\(s\) is/are) busy or unavailable",
        "cuda_?error_?(devices?_?unavailable|context_?already_?in_?use|device_?already_?in_?use)",
        "exclusive-thread device already in use",
        "no more unused (cuda)? gpus",
        "device cannot be accessed, used exclusive",
        "(ctxretain|ctxcreate(_v2)?|cuinit):? cuda_error_out_of_memory",
        "can not enable cudnn as there is only",
        "cl[a-z]{1,24}: device not available",
    ],
    "host-memory": [
        "defaultcpuallocator: (can't allocate|not enough) memory",
        "torch: not enough memory",
        "std::bad_alloc",
        "cannot allocate memory(?! in static)",
        "unable to allocate .{1,14} for an array",
        "out of host memory",
        "(could not|failed to|unable to) allocate (pinned|host|page-locked) ",
        r"failed to alloc(ate)? \d+ bytes (on|of) host",
        "allochost.{0,30}?(failed|out_?of_?memory)",
        "hostalloc.{0,30}?(failed|out_?of_?memory)",
        "out of memory: kill(ed)? process",
        "oom[-_]kill(er| event|:constraint)",
        'oomkilled": true',
        "reason: oomkilled",
        "exceeded (job|step) memory limit",
        "is killed by signal: killed",
        r"line \d+: \d+ killed",
    ],
    "setup": [
        "could not initialize pygpu",
        "pygpu was configured but could not be imported",
        "no module named '?(pygpu|cudandarray|cuda_ndarray)",
        "your installed version of (pygpu|libgpuarray)",
        "wrong major api version for gpuarray",
        r"gpu-?backend need a c\+\+ compiler",
        "can't initialize the gpu in a subprocess",
        "cannot re-initialize cuda in forked",
        "cuda.{0,40}?initialization error",
        r"device memory \(initialization error",
        "cuda_?error_?(?<!failed call to cuinit: cuda_error_)(?<!failed call to cuinit: cuda_error)"
        "(not_?initialized|no_?device|invalid_?device(?!_?pointer)|insufficient_?driver|stub_?library)",
        "cuda_?error_?(no_?binary_?for_?gpu|invalid_?ptx|unsupported_?ptx|system_?driver_?mismatch|compat_?not)",
        "cuda driver version is insufficient",
        "cuda.{0,60}?invalid device (function|ordinal)",
        "no cuda(?<!call to cuinit: cuda_error_no_device: no cuda)"
        "(-capable)? (devices?|gpus?) (is |are )?(detected|available|found)",
        "no kernel image is available for execution on the device",
        "not using gpu. initialisation of device",
        "cuda is installed, but device",
        "you forced the use of gpu device",
        "unable to get the number of gpus",
        "old gpu back-?end",
        "trying to preallocate",
        "cnmeminit call failed! reason=cnmem_status_[a-z_]*?(memory|error|argument)",
        "nvcc compiler not found",
        "nvcc (fatal|return status)",
        "failed to compile cuda_ndarray",
        "nvrtc_error",
        "nvrtc: error: invalid value for --gpu-architecture",
        "error creating cudnn handle",
        "cuda_?error_?invalid_?context",
        "gpuarray.{0,60}?invalid device context",
        'could not load "?(lib)?(cuda|nvcuda|nvrtc|cublas)',
        "could not (find|load) cudnn library",
        "you enabled cudnn, but we aren't able",
        "importerror: lib(cuda|cublas|cudnn|nvrtc|gpuarray)",
        "(mixed dnn version|loaded runtime cudnn library).{0,200}?(header|compiled)",
        "gpu is too old for cuda",
        "gpuarrayexception: (b['\"])?(error loading library|could not (load|find symbol)|clget(platform|device))",
        "found no nvidia driver",
        "nvidia driver on your system is too old",
        "couldn't communicate with the nvidia driver",
        "nvml: driver/library version mismatch",
        "not compiled with cuda enabled",
        "cannot open libcuda",
    ],
    NO_MEMORY: [
        r"error allocating (\d+|%li) bytes of device memory [(<](out of memory|cnmem_status_out_of_memory)",
        "cudandarray_[a-z_]{1,20}: (allocation failed|error allocating|failed to allocate)",
        "(cumemalloc(pitch|managed)?(_v2)?( failed)?|gpuarrayexception|cuda_?error)"
        "[:= b'\"]{0,4}(cuda_error)?_?out_?of_?memory(?<!from device: cuda_error_out_of_memory)",
        r"cuda runtime error \(2\)",
        "error=2 : out of memory",
        'cudaerror_t 2 : "',
        "cudaerrormemoryallocation",
        "cuda out of memory",
        "hip out of memory",
        r"allocation on device \d+ would exceed",
        "clcreatebuffer: invalid buffer size",
        "memory object allocation failure",
        "gpuarrayexception: (b['\"])?maximum cache size reached",
        "could not allocate (working|gpu) (gpu )?memory",
        "(cublas|cudnn|cusolver|cusparse)_status_alloc_failed",
        "gpu resource allocation failed",
        "(unable to find a|no) valid cudnn algorithm",
        "unable to find an engine to execute this computation",
        "no algorithm worked",
        "failed to allocate a memory region",
        "cannot allocate the requested memory",
        "memory allocation failure",
        "oom when allocating tensor",
        r"ran out of memory trying to allocate [\d.]+[kmgt]?i?b(\(rounded|\. (see logs|current alloc))",
        "cumemallocasync failed to allocate",
        "out of memory (while trying to allocate|allocating|to allocate)",
        "failed to allocate request for",
        "failed to allocate memory .op:",
        r"failed to allocate [\d.]+[kmgt]?i?b \(\d+b\) on device",
        "mem_object_allocation_failure",
        "~emoryerror(?!:.{0,40}?(error allocating|freeing))",
    ],
}

# Runs often go on after these, so they count only in a log that has nothing else.
_HINTS = {
    "context-lost": [r"error when try?ing to find the memory information", "cudnn_status_execution_failed"],
    "device-busy": ["cublas_status_not_initialized", r"\(cublas\) library not initialized"],
    "setup": [
        "can not use cudnn on context.{0,20}?: (?!disabled)(?!.{0,2000}?mapped name)",
        "failed call to cuinit",
        "cudnn_status_not_initialized",
        "could not create cudnn handle: cudnn_status",
        "unable to initialize backend '(cuda|gpu)': (?!module|not_found)",
        "could not load dynamic library '?lib(cuda|cublas|cudnn)",
        "cuda-enabled jaxlib is not installed",
        "the gpu did not start",
    ],
    NO_MEMORY: [
        "from device: cuda_error_out_of_memory",
        "gpu.{0,200}?dst tensor is not initialized",
        "cl[a-z]{1,24}: out of resources",
        "%emoryerror(?<!except.{11})(?<!raise.{11})(?<!toolarge.{11})",
    ],
}


def pattern(wording: str) -> re.Pattern[str]:
    return re.compile(wording.replace(" ", ""))


class Sign(NamedTuple):
    """One wording of a failure."""

    cause: str
    pattern: re.Pattern[str]
    literal: str  # that any match holds; looking for it is far quicker than matching


class Found(NamedTuple):
    """The place of a sign in a squeezed text."""

    start: int
    end: int
    cause: str


def _longest_literal(wording: str) -> str:
    required = wording.replace(" ", "")
    while (shorter := re.sub(r"\\.|\[[^\]]*\]|\{[\d,]*\}|\([^()\\\[]*\)", "#", required)) != required:
        required = shorter
    return max(re.split(r".[?*]|[#.+]", required), key=len)


def _signs(table: dict[str, list[str]]) -> list[Sign]:
    return [Sign(cause, pattern(each), _longest_literal(each)) for cause, texts in table.items() for each in texts]


FAILURES, HINTS = _signs(_FAILURES), _signs(_HINTS)


def first_sign(signs: list[Sign], squeezed: str, cause: str | None = None) -> Found | None:
    candidates = (sign for sign in signs if cause in (None, sign.cause) and sign.literal in squeezed)
    matches = ((sign.pattern.search(squeezed), sign.cause) for sign in candidates)
    return min((Found(*match.span(), each) for match, each in matches if match), default=None)
