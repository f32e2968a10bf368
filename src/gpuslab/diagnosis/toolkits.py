"""Which CUDA versions can compile Theano's kernels for which cards."""

from __future__ import annotations

from typing import NamedTuple, Tuple

Version = Tuple[int, int]


class Generation(NamedTuple):
    """A generation of cards, and the CUDA versions that know it."""

    name: str
    capability: Version  # its lowest
    first_cuda: Version
    last_cuda: int | None  # a major version; None while NVIDIA supports it


# libgpuarray itself needs NVRTC, which came with CUDA 7.0.
GENERATIONS = [
    Generation("Fermi", (2, 0), (7, 0), 8),
    Generation("Kepler", (3, 0), (7, 0), 10),
    Generation("Kepler", (3, 5), (7, 0), 11),
    Generation("Maxwell", (5, 0), (7, 0), 12),
    Generation("Pascal", (6, 0), (8, 0), 12),
    Generation("Volta", (7, 0), (9, 0), 12),
    Generation("Turing", (7, 5), (10, 0), None),
    Generation("Ampere", (8, 0), (11, 0), None),
    Generation("Ampere", (8, 6), (11, 1), None),
    Generation("Ada", (8, 9), (11, 8), None),
    Generation("Hopper", (9, 0), (11, 8), None),
]
# libgpuarray has room for two digits, so it asks NVRTC for compute_12 where it means compute_120.
_FIRST_UNNAMEABLE = (10, 0)
UNNAMEABLE = "libgpuarray can't compile for compute capability 10 and up, with any CUDA version."
OLDER_CARD = "Use a card of capability 9.0 or lower. gpuslab.batches feeds PyTorch or JAX on this one."


def dotted(version: Version) -> str:
    return f"{version[0]}.{version[1]}"


def card_mismatch(capability: Version, nvrtc: Version | None) -> str | None:
    """Why kernels can't be compiled for such a card, with the remedy. None where they can, or nothing tells."""
    if capability >= _FIRST_UNNAMEABLE:
        return f"{UNNAMEABLE} {OLDER_CARD}"
    generation = next((each for each in reversed(GENERATIONS) if each.capability <= capability), None)
    if generation is None or nvrtc is None:
        return None
    span = f"to {generation.last_cuda}.x" if generation.last_cuda else "or later"
    remedy = f"Use the NVRTC and cuBLAS of CUDA {dotted(generation.first_cuda)} {span}."
    if nvrtc < generation.first_cuda:
        return f"NVRTC {dotted(nvrtc)} is too old for this {generation.name} card. {remedy}"
    if generation.last_cuda and nvrtc[0] > generation.last_cuda:
        return f"NVRTC {dotted(nvrtc)} is too new for this {generation.name} card. {remedy}"
    return None


def driver_mismatch(driver: Version, nvrtc: Version) -> str | None:
    """Why the driver can't read NVRTC's kernels, with the remedy. None where it can."""
    if nvrtc <= driver:  # libgpuarray hands the driver PTX, so even a newer minor version is too new
        return None
    return (
        f"NVRTC {dotted(nvrtc)} is too new for the driver, which knows CUDA up to {dotted(driver)}. "
        f"Use NVRTC {dotted(driver)} or older, or update the driver."
    )
