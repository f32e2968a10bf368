"""The failures of setup that have a name: what exactly keeps Theano off the card, and what to do about it."""

from __future__ import annotations

from typing import NamedTuple

from gpuslab.diagnosis.logs import Excerpt
from gpuslab.diagnosis.signs import pattern
from gpuslab.diagnosis.toolkits import OLDER_CARD, UNNAMEABLE


class Obstacle(NamedTuple):
    """One thing that keeps Theano off a card."""

    summary: str
    remedies: tuple[str, ...]
    repeats: bool = False  # the program itself is at fault


_NEWER_NVRTC = (
    "Use a newer NVRTC and cuBLAS: CUDA 10.0 or later for Turing, 11.1 for Ampere, and 11.8 for Ada and Hopper."
)
_OLDER_NVRTC = "Use an older NVRTC and cuBLAS: CUDA 13 dropped Maxwell, Pascal and Volta, and CUDA 12 dropped Kepler."
_COMPARE = "gpuslab doctor, on that machine, compares NVRTC's version with the card and the driver."

_SECOND_THREAD = Obstacle(
    "The GPU was used from a thread that has no CUDA context. In Theano, that is a call from a second thread.",
    (
        "Call Theano's functions, get_value and set_value only from the thread that imported Theano.",
        "Let other threads, such as a web server's, hand their work to that one through a queue.",
    ),
    repeats=True,
)
_CUDNN_HANDLE = Obstacle(
    "cuDNN was found, but its handle could not be created.",
    (
        "Set dnn.enabled=False. Theano then convolves without cuDNN.",
        "Or use a cuDNN that is built for this card and for a CUDA no newer than the driver. Theano knows 5 to 7.",
        "The handle needs device memory too. See what holds the card with: gpuslab doctor",
    ),
)
_NEWER_THAN_THE_DRIVER = Obstacle(
    "The compiler is too new for the driver, which can't read the kernels that it makes.",
    ("Use an NVRTC no newer than the CUDA version that nvidia-smi shows, or update the driver.", _COMPARE),
)
_UNKNOWN_CARD = Obstacle(
    "NVRTC refuses the card's architecture: it is too old or too new for the card, "
    "or the card has compute capability 10 or more.",
    (_COMPARE, _NEWER_NVRTC, _OLDER_NVRTC, UNNAMEABLE),
)
# NVRTC's words are the same for all three, so the card's name decides. Theano prints it at the start.
_BY_CARD = {
    r"geforce rtx 50\d0|blackwell|nvidia g?b\d": Obstacle(UNNAMEABLE, (OLDER_CARD,)),
    r"tesla [kmpv]\d|gtx (titan|[4-9]\d\d|10\d0)|titan [vx]|quadro (g[pv]|[kmp])\d": Obstacle(
        "NVRTC is too new for this card.", (_OLDER_NVRTC, _COMPARE)
    ),
    r"rtx|gtx 16|tesla t4|(nvidia |^)(gh|[ahlt])\d": Obstacle(
        "NVRTC is too old for this card.", (_NEWER_NVRTC, _COMPARE)
    ),
}


def obstacle_in(log: Excerpt) -> Obstacle | None:
    if log.find("invalid_?context|invalid device context", cite=True):
        return _SECOND_THREAD
    if log.find("(error creating|could not create) cudnn handle", cite=True):
        return _CUDNN_HANDLE
    if log.find(r"unsupported_?ptx|unsupported \.version", cite=True):
        return _NEWER_THAN_THE_DRIVER
    if log.find("invalid value for --gpu-architecture", cite=True):
        return _refused_architecture(log)
    # libgpuarray gives NVRTC no other option, and Theano's Ops drop the compiler's log.
    if log.find("nvrtccompileprogram: nvrtc_error_invalid_option", cite=True):
        return _refused_architecture(log)
    return None


def _refused_architecture(log: Excerpt) -> Obstacle:
    named = log.find(r"mapped name \w{1,40}? to device cuda\d*: ([^(]{1,60})\(", cite=True, or_earlier=True)
    known = (obstacle for wording, obstacle in _BY_CARD.items() if named and pattern(wording).search(named[1]))
    return next(known, _UNKNOWN_CARD)
