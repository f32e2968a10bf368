"""The numbers in a failure: bytes, and the Op with its shapes."""

from __future__ import annotations

import dataclasses
import math
import re

from gpuslab.diagnosis.logs import Excerpt

_SIZE = r"(\d[\d,]{0,24}(?:\.\d{1,9})?(?:[kmgtp]i?b|[kmg](?=,)|bytes|b(?!ytes))?)"
_DTYPE = r"(?:float|u?int|complex)\d\d?8?|bool"
_C_TYPES = {"float": "float32", "double": "float64", "half": "float16", "bfloat16": "float16"}

_BACKENDS = {
    "kaldi": r"kaldi|\(\):cu-[a-z]+\.cc",
    "theano-old": "cudandarray|cuda_ndarray|sandbox[./]cuda|bytes of device memory|cnmem|driver report",
    "theano-gpuarray": "gpuarray|pygpu",
    "pytorch": "torch|thcudacheck|already allocated;",
    "jax": "jax|xlaruntimeerror",
    "tensorflow": "tensorflow|_bfc|oom when allocating",
    "cupy": "cupy|allocated so far",
    "theano": "theano|apply node",
}
_REQUESTED = [
    "error allocating #",
    "(?:tried|trying|failed|unable) to alloc(?:ate)? (?:request for|a memory region of)? #",
    "out of memory (?:allocating|to allocate) #",
    r"requested memory \(\d+ x \d+ = #",
    "allocation of memory block of #",
    "requested : #",
]
# Each wording, with the figures that it gives.
_STATES = {
    "driver report # free and # total": ("free", "total"),
    "# total capacity; # already allocated; # free; (?:[^;]{1,16} allowed;)? # reserved": (
        "total",
        "used",
        "free",
        "own",
    ),
    "# total capacity; # already allocated; # free; # cached": ("total", "used", "free", "cached"),
    "total capaci?ty of # of which # is free": ("total", "free"),
    "[;.] # allowed;": ("allowed",),
    "this process has # memory in use": ("own",),
    "memory # is allocated by pytorch,.{0,120}? and # is reserved by pytorch but": ("used", "cached"),
    "currently allocated : # requested : [^d]{1,16} device limit : # free .according to cuda.: #": (
        "own",
        "total",
        "free",
    ),
    "free memory/total memory: #/#": ("free", "total"),
    "memory info: free:#, used:[^,]{1,12}, total:#": ("free", "total"),
    "memory usage: #/# currently allocated/total-held": ("used", "own"),
    "limit: # inuse: # maxinuse": ("pool", "used"),
    "allocated so far: #": ("own",),
    "while only # are available": ("free",),
}
# What Kaldi and TensorFlow report before they have taken anything.
_AT_START = {
    "the active gpu is .{1,80}? free:#, used:[^,]{1,12}, total:#": ("free", "total"),
    "total memory: # free memory: #": ("total", "free"),
}


@dataclasses.dataclass(frozen=True, repr=False)
class Figures:
    """The numbers that a log gives for its failure. `Diagnosis` describes them."""

    backend: str | None = None
    requested_bytes: int | None = None
    free_bytes: int | None = None
    total_bytes: int | None = None
    cached_bytes: int | None = None
    other_bytes: int | None = None
    op: str | None = None
    shapes: tuple[tuple[int, ...], ...] = ()
    dtype: str | None = None


def figures_in(log: Excerpt) -> Figures:
    named = (name for far in (False, True) for name, text in _BACKENDS.items() if log.find(text, or_earlier=far))
    backend = next(named, None)
    requested = next(filter(None, (_sizes(log, wording) for wording in _REQUESTED)), [None])[0]
    state: dict[str, int] = {}
    for wording, names in _STATES.items():
        state.update(zip(names, _sizes(log, wording, or_earlier=backend in ("kaldi", "tensorflow"))))
    if state.get("own", 0) > state.get("total", math.inf):  # under WSL, NVML's "unknown" is printed as 16 EiB
        del state["own"]
    if "pool" in state and log.find("cumemallocasync"):  # this allocator's limit isn't memory that it holds
        state["own"] = state["used"]
    elif "pool" in state:
        state["own"], state["cached"] = state["pool"], state["pool"] - state["used"]
    elif "used" in state:
        state.setdefault("own", state["used"] + state.get("cached", 0))
        state.setdefault("cached", state["own"] - state["used"])
    if {"allowed", "own", "free"} <= set(state) and state["allowed"] - state["own"] < state["free"]:
        state["free"], state["others"] = max(0, state["allowed"] - state["own"]), 0  # its own cap is what it met
    elif {"total", "own", "free"} <= set(state):
        state["others"] = max(0, state["total"] - state["own"] - state["free"])
    else:
        state = {**_at_start(log, state.get("pool", 0)), **state}
    op, shapes, dtype, op_bytes = _op(log)
    free, total, cached, others = (state.get(name) for name in ("free", "total", "cached", "others"))
    return Figures(backend, requested or op_bytes, free, total, cached, others, op, shapes, dtype)


def _at_start(log: Excerpt, taken_since: int) -> dict[str, int]:
    for wording, names in _AT_START.items():
        if state := dict(zip(names, _sizes(log, wording, or_earlier=True))):
            return {**state, "others": state["total"] - state["free"], "free": max(0, state["free"] - taken_since)}
    return {}


def _sizes(log: Excerpt, wording: str, or_earlier: bool = False) -> list[int]:
    # A wording that begins with a number must not begin inside one.
    match = log.find(re.sub("^#", r"(?<![\\d.,])#", wording).replace("#", _SIZE), cite=True, or_earlier=or_earlier)
    return list(map(_bytes, match.groups())) if match else []


def _bytes(size: str) -> int:
    """The bytes of a size in a log. The frameworks mean powers of 1024, whatever unit they write."""
    number = size.rstrip("kmgtpibyes")
    power = "bkmgtp".index(size[len(number) :][:1] or "b")
    return int(float(number.replace(",", "")) * 1024**power)


def _integers(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d{1,18}", text)))


def _op(log: Excerpt) -> tuple[str | None, tuple[tuple[int, ...], ...], str | None, int | None]:
    """The failing Op's name, its inputs' shapes, its dtype, and the bytes of its output where those tell."""
    if tensor := log.find(r"(?:tensor|array) (?:with|of) shape [\[(]([\d,]*)[\])] and (?:data)? type (\w+)", cite=True):
        named = re.match(f"{_DTYPE}|{'|'.join(_C_TYPES)}", tensor[2])
        shape, dtype = _integers(tensor[1]), named and _C_TYPES.get(named[0], named[0])
        return None, (shape,), dtype, _nbytes(shape, dtype) if dtype else None
    node = log.find(r"apply node that caused the error: ([a-z_][\w,]{0,80})", cite=True)
    if node is None:
        return None, (), None, None
    op = log.as_written(*node.span(1))
    listed = log.find(r"inputs shapes: \[([^\]]*)\]", cite=True)
    shapes = tuple(map(_integers, re.findall(r"\(([\d,l]*)\)", listed[1]))) if listed else ()
    typed = log.find(f"error: (?:gpu)?allocempty.{{0,12}}?({_DTYPE})") or log.find(f"inputs types: .*?({_DTYPE})")
    if "alloc" not in node[1]:  # the first input may be a count or an index
        typed = log.find(r"inputs types: [^\]]*?(float\d\d)") or typed
    dtype = typed and typed[1]
    shape = _output_shape(node[1], shapes, log)
    return op, shapes, dtype, _nbytes(shape, dtype) if shape and dtype else None


def _output_shape(op: str, shapes: tuple[tuple[int, ...], ...], log: Excerpt) -> tuple[int, ...]:
    name = re.sub("^gpu", "", op)
    if name.startswith("alloc"):
        values = log.find(r"inputs values: (.{0,4000}?array\(\d+l?(,dtype=\w+)?\))\]", cite=True)
        lengths = re.findall(r"(?<!\.)array\((\d+)l?[,)]", values[1]) if values else []
        rank = len(shapes) - (name == "alloc")
        return tuple(map(int, lengths[-rank:])) if 0 < rank <= len(lengths) else ()
    if name in ("dot", "dot22", "dot22scalar") and len(shapes) > 1:
        return shapes[0][:-1] + shapes[1][1:]
    if name == "elemwise":
        return tuple(map(max, zip(*shapes)))
    if name.startswith(
        ("fromhost", "hostfromgpu", "contiguous", "gemm", "incsubtensor", "softmax", "deepcopy", "reshape")
    ):
        return shapes[0] if shapes else ()
    if name == "advancedsubtensor1" and len(shapes) == 2:
        return shapes[1] + shapes[0][1:]
    return ()


def _nbytes(shape: tuple[int, ...], dtype: str) -> int:
    return math.prod(shape) * (_integers(dtype) or (8,))[0] // 8
