"""What to tell the user of each kind of failure, with the numbers worked out."""

from __future__ import annotations

from typing import Iterator

from gpuslab.common.sizes import MiB, format_size
from gpuslab.diagnosis.causes import BUSY, CONTEXT_LOST, DATASET, FRAGMENTED, HOST, SETUP, UNKNOWN, WORKSPACE, Cause
from gpuslab.diagnosis.figures import Figures
from gpuslab.diagnosis.logs import Excerpt
from gpuslab.planning.plan import Array, Card, plan_sizes

_SUMMARIES = {
    DATASET: "The data is too large to be put on the device whole.",
    WORKSPACE: "An allocation inside a function call didn't fit on the device.",
    BUSY: "Something else holds the card or its memory.",
    FRAGMENTED: "Enough device memory is unused, but not in one piece.",
    CONTEXT_LOST: "A kernel failed and took the GPU context with it. This is not a lack of memory.",
    HOST: "The machine's RAM ran out, not the card's memory.",
    SETUP: "The GPU never started.",
    UNKNOWN: "No GPU failure is recognised in this log.",
}
_HOW_TO_TELL = {
    BUSY: "Run gpuslab doctor, or nvidia-smi, while the job is stopped: memory that is in use then is someone else's.",
    SETUP: "Run gpuslab doctor on an idle card: if the GPU starts there, the card was busy.",
    WORKSPACE: "Try a slightly smaller batch, and see whether the traceback names an Op or a layer.",
    CONTEXT_LOST: "If the job had been running for a while, the context was lost; at its start, the card was full.",
    DATASET: "Look at the whole traceback: an upload fails in theano.shared, set_value or .cuda(), and not in a layer.",
    UNKNOWN: "This message is not always fatal, and has other causes too. Look at the lines after it, and at dmesg.",
}
_SETUP_REMEDIES = {
    "subprocess|forked|initialization error|not_?initialized": (
        "If the process forks, start its children before the GPU, or with multiprocessing's spawn method. "
        "Give them device=cpu."
    ),
    "preallocat|cnmem": "Lower gpuarray.preallocate, or lib.cnmem. gpuslab plan gives a value that fits.",
    "cudnn": "Theano needs cuDNN 5 to 7. Point dnn.base_path at one, or set dnn.enabled=False.",
    "nvrtc|nvcc|ptx|kernel image|binary_?for|device function": (
        "Use a CUDA toolkit that is new enough for the card, and no newer than the driver."
    ),
    "could not load|loading library|importerror: lib": (
        "Put the folders of libcuda.so, libnvrtc.so and libcublas.so, by those very names, in LD_LIBRARY_PATH."
    ),
    "could not be imported|no module|installed version|api version": "Install pygpu 0.7.6 from conda-forge.",
    "old gpu back|sandbox.cuda": "Use Theano 1.0.5 with device=cuda, in place of device=gpu.",
    "no cuda device available": (
        "With device=cuda, libgpuarray hides why each card failed: it may be full, or in the exclusive or prohibited "
        "compute mode. device=cuda0 shows the reason."
    ),
    "driver|no_?device|no cuda|ordinal|number of gpus": (
        "Check that nvidia-smi lists the card, and that CUDA_VISIBLE_DEVICES and device= name it."
    ),
}
FAULTY_KERNEL = "device-side assert(?!ions)|cuda_?error_?assert"


def summary(kind: str, figures: Figures) -> str:
    sizes = {
        "requested": figures.requested_bytes,
        "free": figures.free_bytes,
        "unused in the framework's cache": figures.cached_bytes,
        "held outside this process's allocator": figures.other_bytes,
        "in all": figures.total_bytes,
    }
    known = [f"{format_size(nbytes)} {name}" for name, nbytes in sizes.items() if nbytes is not None]
    return _SUMMARIES[kind] + (f" {', '.join(known)}." if known and kind != CONTEXT_LOST else "")


def how_to_tell(cause: Cause) -> str | None:
    return cause.alternative and _HOW_TO_TELL[cause.alternative]


def remedies(kind: str, figures: Figures, log: Excerpt) -> tuple[str, ...]:
    return tuple(_REMEDIES[kind](figures, log))


def _dataset(figures: Figures, log: Excerpt) -> Iterator[str]:
    if not (figures.backend or "theano").startswith("theano"):
        yield "Leave the data on the host or on disk, and upload one batch at a time. A smaller batch alone won't help."
        yield "gpuslab.batches(path, batch_size=...) gives shuffled batches as ndarrays, for any framework."
        return
    slab = ""
    if figures.requested_bytes and figures.free_bytes:
        data = Array("data", (figures.requested_bytes,), "uint8")
        plan = plan_sizes([data], Card("", figures.free_bytes, figures.free_bytes), None, None)
        slab = f" It streams through a slab of {format_size(plan.slab_bytes)}, in {plan.n_slabs} slabs an epoch."
    yield f"Write gpuslab.load(path_or_array) in place of theano.shared(...).{slab}"
    yield f"Work out rows and batches with: gpuslab plan FILE --memory {figures.free_bytes or '4GiB'}"
    yield "Don't use tensor._shared: it uploads the whole array at every step."


def _workspace(figures: Figures, log: Excerpt) -> Iterator[str]:
    requested, is_theano = figures.requested_bytes, (figures.backend or "theano").startswith("theano")
    if figures.dtype == "float64":
        saving = f", and would take {format_size(requested // 2)} as float32" if requested else ""
        yield f"The array is float64{saving}. Set floatX=float32, and cast the inputs."
    unused = (figures.free_bytes or 0) + (figures.cached_bytes or 0)
    share = ""
    if requested and requested > unused > 0:
        share = f": this array alone needs it at {unused / requested:.0%} or less"
    largest = " gpuslab.max_batch_size(fn) gives the largest that fits." if is_theano else ""
    yield f"Use a smaller batch{share}.{largest}"
    if is_theano and log.find("scan"):
        yield "Memory grows with rows times length. Bound it with Feed(max_tokens=...), as feed.check(fn) advises."
    if is_theano:
        yield "Leave the model more room: lower GPUSLAB_MEMORY, or stream data that lies on the card with gpuslab.load."


def _busy(figures: Figures, log: Excerpt) -> Iterator[str]:
    held = f"the {format_size(figures.other_bytes)}" if figures.other_bytes else "the card"
    yield f"See what holds {held} with gpuslab doctor. A desktop, a notebook or a dead job's process may."
    wait = f" --wait-for {figures.total_bytes * 3 // 4 // MiB}MiB" if figures.total_bytes else ""
    yield f"Take a free card, or wait for one: gpuslab run{wait} -- COMMAND"
    if log.find("unavailable"):
        yield "A card in the prohibited compute mode is unavailable even when idle. gpuslab doctor shows the mode."


def _fragmented(figures: Figures, log: Excerpt) -> Iterator[str]:
    yield {
        "pytorch": "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
        "tensorflow": "Set TF_GPU_ALLOCATOR=cuda_malloc_async.",
        "theano-old": "Take the memory in one piece at the start, with lib.cnmem=0.8.",
        "theano-gpuarray": "Take the memory in one piece at the start, with gpuarray.preallocate=0.8.",
    }.get(figures.backend or "", "Take the memory in one piece at the start, with the framework's pool.")
    yield "Keep the batches' shapes few, and run the largest first. Or use a smaller batch."


def _context_lost(figures: Figures, log: Excerpt) -> Iterator[str]:
    if log.find(FAULTY_KERNEL):
        yield "A kernel's own check failed, and will again. Run on the CPU to see it: a label or index is out of range."
        return
    yield "Start a new process: this one can't use the GPU again. gpuslab run with a Checkpoint does so by itself."
    if log.find("timed out|timeout"):
        yield "The display's watchdog ended a long kernel. Use a card without a display, or a smaller batch."
    yield "If it fails at the same step again, find the kernel with CUDA_LAUNCH_BLOCKING=1, and check your indices."
    yield "If it fails at random, check heat and power with gpuslab doctor, and look for Xid in dmesg."


def _host(figures: Figures, log: Excerpt) -> Iterator[str]:
    yield "Leave the data on disk: gpuslab.load(path) or gpuslab.open(path), in place of numpy.load."
    if figures.op:
        narrower = ", and float32" if figures.dtype == "float64" else ""
        yield f"{figures.op} ran on the host. Use a smaller batch{narrower}."
    yield "Use fewer workers, less pinned memory or a lower GPUSLAB_HOST_MEMORY, or ask the scheduler for more RAM."


def _setup(figures: Figures, log: Excerpt) -> Iterator[str]:
    yield from (remedy for wording, remedy in _SETUP_REMEDIES.items() if log.find(wording))
    yield "Check the installation with: gpuslab doctor"


_REMEDIES = {
    DATASET: _dataset,
    WORKSPACE: _workspace,
    BUSY: _busy,
    FRAGMENTED: _fragmented,
    CONTEXT_LOST: _context_lost,
    HOST: _host,
    SETUP: _setup,
}
