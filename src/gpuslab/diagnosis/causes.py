"""From a failure's wording and figures to its kind."""

from __future__ import annotations

from typing import NamedTuple

from gpuslab.common.sizes import GiB, MiB
from gpuslab.diagnosis.figures import Figures
from gpuslab.diagnosis.logs import Excerpt
from gpuslab.diagnosis.signs import FAILURES, NO_MEMORY, first_sign

DATASET, WORKSPACE, BUSY, FRAGMENTED = "dataset-too-large", "workspace-too-large", "device-busy", "fragmented"
CONTEXT_LOST, HOST, SETUP, UNKNOWN = "context-lost", "host-memory", "setup", "unknown"

_LARGEST_CONTEXT = 1.25 * GiB  # a framework's own context, which its figures don't count as its own
_LEAST_FREE = 32 * MiB  # a driver that reports less than this as free is simply full
_USUAL_CARD = 4 * GiB  # where the log doesn't give the card's size

_UPLOAD = r"shared_constructor|theano\.shared\(|in shared|set_value|type_support_filter|filter_inplace"
_UPLOAD_OF_OTHERS = (
    r"\.cuda\(|\.to\((device|['\"]cuda|torch\.device)|torch\.(as_)?tensor\(|"
    r"convert_?to_?(eager_?)?tensor|tf\.constant\(|from_tensor_slices|_eagerconst|failed copying input tensor|"
    r"dst tensor is not initialized|device_put|(jnp|jax\.numpy|cp|cupy)\.(as)?array\("
)
_IN_A_LAYER = r"in forward|in backward|in _apply"  # the last moves a model
_NO_ALGORITHM = "valid cudnn algorithm|an engine to execute|no algorithm worked"
_ON_THE_DEVICE = r"device memory|cumemalloc|cuda_?error|cudandarray_new|gpuarrayexception|emoryerror: gpu|mem_object"
_ON_THE_HOST = (
    "cachinghostallocator|in pin_?memory(?!=)|pinned_memory|hostalloc|"
    "(by allocator|allocator \\()(cpu|mklcpu|(gpu|cuda)_host)"
)


class Cause(NamedTuple):
    """A kind of failure."""

    kind: str
    alternative: str | None = None  # that the log can't rule out


def cause_of(log: Excerpt, figures: Figures) -> Cause:
    cause = log.sign.cause
    if cause == NO_MEMORY:
        return _lack_of_memory(log, figures)
    if cause == SETUP:
        return _failed_start(log)
    if cause == CONTEXT_LOST and log.find("memory information on the gpu: out of memory", cite=True):
        return Cause(BUSY, CONTEXT_LOST)  # no room even for a context
    if cause == HOST and log.find(r"line \d+: \d+ killed|by signal: killed"):
        return Cause(HOST, UNKNOWN)
    return Cause(cause, None if log.is_certain else SETUP if cause == BUSY else UNKNOWN)


def _failed_start(log: Excerpt) -> Cause:
    """The cause of a failed start. Theano wraps any failure of its first steps in the same words."""
    for cause in () if log.find("initialization error") else (BUSY, CONTEXT_LOST):
        if inner := first_sign(FAILURES, log.text, cause):
            log.cite(*inner[:2])
            return Cause(cause)
    if log.find("error creating cudnn handle", cite=True):
        # Theano blames the driver for any status, and adds its number: 2 is CUDNN_STATUS_ALLOC_FAILED.
        return Cause(BUSY, SETUP) if log.find(r"too old driver\.', 2\)") else Cause(SETUP, BUSY)
    if log.find("preallocat|cnmem|gmem", cite=True):
        return Cause(SETUP, BUSY)
    return Cause(BUSY, SETUP) if log.find("out_?of_?memory|alloc_failed|allocation failed", cite=True) else Cause(SETUP)


def _lack_of_memory(log: Excerpt, figures: Figures) -> Cause:
    if figures.total_bytes == 0:
        return Cause(CONTEXT_LOST)
    if _is_on_the_host(log, figures):
        return Cause(HOST)
    if log.find("in init_dev|in _lazy_init|in _cuda_init"):
        return Cause(SETUP, BUSY) if log.find("preallocat|gmem") else Cause(BUSY, SETUP)
    requested, total = figures.requested_bytes or 0, figures.total_bytes or 0
    unused = (figures.free_bytes or 0) + (figures.cached_bytes or 0)
    if _is_busy(figures, unused):
        return Cause(BUSY)
    if requested and max(requested, _LEAST_FREE) <= unused:
        # Kaldi asks for a share of what was free a moment ago, so another process came between.
        if log.find("due to sharing the gpu"):
            return Cause(BUSY)
        return Cause(FRAGMENTED, WORKSPACE if unused < total / 32 else None)
    # What is held may be this process's or another's, unless the log says, or the request alone is too much.
    rival = (
        BUSY if figures.other_bytes is None and not (requested > total > 0 or log.find("invalid buffer size")) else None
    )
    op, is_over_half_the_card = (figures.op or "").lower(), requested > (total or _USUAL_CARD) / 2
    if op.startswith("gpu") and "fromhost" in op and is_over_half_the_card:
        return Cause(DATASET, WORKSPACE)  # a host variable, uploaded whole at every call
    is_theano = (figures.backend or "").startswith("theano")
    if log.find(_NO_ALGORITHM) and not requested:
        return Cause(WORKSPACE, SETUP)  # none had room for its workspace, or cuDNN doesn't fit the card
    if not is_theano and not log.find(_IN_A_LAYER, or_earlier=True):
        is_upload = log.find(_UPLOAD_OF_OTHERS, cite=True, or_earlier=True)
        if is_upload and (not requested or is_over_half_the_card):
            return Cause(DATASET, None if requested > total > 0 else WORKSPACE)
    if figures.op or not is_theano or log.find(r"gpuslab.device|self\.fn\(\)"):
        return Cause(WORKSPACE, rival)
    if log.find(_UPLOAD, cite=True, or_earlier=True):
        return Cause(BUSY, DATASET) if 0 < requested < total / 16 else Cause(DATASET, rival)
    # Theano names the Op of any failure inside a function, but the log may have been cut.
    return Cause(DATASET, WORKSPACE) if is_over_half_the_card else Cause(WORKSPACE, DATASET)


def _is_busy(figures: Figures, unused: int) -> bool:
    """Whether over a fifth of the card is someone else's, and the request would have fitted without them."""
    others, total = figures.other_bytes or 0, figures.total_bytes or 0
    context = 0 if figures.backend == "kaldi" else min(_LARGEST_CONTEXT, total / 4)
    return others - context > total / 5 and (figures.requested_bytes or 0) <= unused + others


def _is_on_the_host(log: Excerpt, figures: Figures) -> bool:
    if figures.total_bytes is None and (named := log.find(_ON_THE_HOST)) and named.start() < log.sign.end + 200:
        log.cite(*named.span())
        return True
    if not log.text[log.sign.start : log.sign.end].endswith("emoryerror"):
        return False
    op = (figures.op or "").lower()
    if op.startswith("hostfromgpu") or log.find("unable to allocate .{1,14} for an array"):
        return True
    return not ("gpu" in op or log.find(_ON_THE_DEVICE) or log.find(r"inputs types: [^\]]*(cudandarray|gpuarray)type"))
