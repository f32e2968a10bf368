"""`gpuslab doctor` without a log: is this installation fit to train on?"""

from __future__ import annotations

import contextlib
import importlib.metadata
import json
import os
import platform
import re
import subprocess
import sys
from typing import Iterator, Mapping, NamedTuple

import psutil
from packaging.specifiers import SpecifierSet

from gpuslab.common.sizes import format_size
from gpuslab.device.cards import NvidiaCard, visible_cards
from gpuslab.device.lookup import card_for, theano_device
from gpuslab.diagnosis.diagnose import diagnose
from gpuslab.diagnosis.toolkits import Version, card_mismatch, dotted, driver_mismatch
from gpuslab.framework import PROJECTS

_BESIDE_THEANO = {"python": "<3.11", "theano": ">=1.0.5", "numpy": "<1.24", "setuptools": "<81", "pygpu": ">=0.7,<0.8"}
_SECONDS_FOR_THE_TRIAL = 600
_SECONDS_FOR_A_LIBRARY = 60
# Each loads a library by the name that libgpuarray uses, and prints its CUDA version, if it tells.
_VERSION_PROGRAMS = {
    "libcuda.so": "library.cuDriverGetVersion(byref(a)) or print(a.value // 1000, a.value // 10 % 100)",
    "libnvrtc.so": "library.nvrtcVersion(byref(a), byref(b)) or print(a.value, b.value)",
}


class Finding(NamedTuple):
    level: str  # "ok", "warning" or "problem"
    text: str


class Checkup(NamedTuple):
    ok: bool  # there is no problem
    findings: list[Finding]


def check_installation() -> Checkup:
    versions = {"python": platform.python_version()}
    for name in dict.fromkeys([*_BESIDE_THEANO, *PROJECTS]):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    findings = [*version_findings(versions), *cuda_findings()]
    if "theano" in versions:
        findings += _trial_findings()
    return Checkup(all(finding.level != "problem" for finding in findings), findings)


def version_findings(versions: Mapping[str, str]) -> Iterator[Finding]:
    yield Finding("ok", ", ".join(f"{name} {version}" for name, version in versions.items()))
    forks = [name for name in PROJECTS if name in versions and name != "theano"]
    for name in forks:
        project, supported = PROJECTS[name]
        if SpecifierSet(supported).contains(versions[name], prereleases=True):
            yield Finding("ok", f"gpuslab works with {project} {versions[name]}. Only Theano itself gets a trial run.")
        else:
            level = "warning" if "theano" in versions else "problem"
            yield Finding(level, f"gpuslab doesn't work with {project} {versions[name]}. Install '{name}{supported}'.")
    if "theano" not in versions:
        if not forks:
            yield Finding("warning", "Theano is not installed. gpuslab.open and gpuslab.batches work without it.")
        return
    for name, version in versions.items():
        if name in _BESIDE_THEANO and not SpecifierSet(_BESIDE_THEANO[name]).contains(version, prereleases=True):
            yield Finding(
                "problem", f"{name} {version} doesn't go with Theano 1.0.5. Install {name}{_BESIDE_THEANO[name]}."
            )
    if "pygpu" not in versions:
        yield Finding("warning", "pygpu is not installed, so Theano can't use a GPU. conda-forge has it.")


def cuda_findings() -> Iterator[Finding]:
    """The cards, and what keeps Theano off each. That is a problem only for the card that Theano is set to use."""
    if not (cards := visible_cards()):
        setting = os.environ.get("CUDA_VISIBLE_DEVICES")
        among = "" if setting is None else f" in CUDA_VISIBLE_DEVICES={setting!r}"
        yield Finding("warning", f"NVML finds no NVIDIA card{among}.")
        return
    device = theano_device() or ""
    wanted = None
    if asked := re.fullmatch(r"cuda(\d*)", device):
        wanted = card_for(asked[1], cards)
        if wanted is None:
            yield Finding("warning", f"Theano is set to device={device}, and NVML finds no card of that number.")
    if cards[0].is_number_guessed:
        yield Finding(
            "warning", "CUDA doesn't tell its order of cards, so these numbers follow the bus, and Theano's may differ."
        )
    level = "problem" if wanted else "warning"
    versions: dict[str, Version | None] = {}
    for library in _VERSION_PROGRAMS:
        try:
            versions[library] = _library_version(library)
        except OSError:
            yield Finding("warning", f"{library} doesn't load by that name. Put it in a folder of LD_LIBRARY_PATH.")
    driver, nvrtc = versions.get("libcuda.so"), versions.get("libnvrtc.so")
    if driver and nvrtc:
        mismatch = driver_mismatch(driver, nvrtc)
        fits = Finding("ok", f"NVRTC {dotted(nvrtc)}, and a driver for CUDA {dotted(driver)}")
        yield Finding(level, mismatch) if mismatch else fits
    for card in cards:
        yield from _card_findings(card)
        for obstacle in _obstacles(card, nvrtc):
            yield Finding(level if card is wanted else "warning", f"Theano can't use card {card.number}. {obstacle}")


def _library_version(library: str) -> Version | None:
    """The library's CUDA version, or None if it doesn't tell. Raises an OSError if it doesn't load.

    A child process asks, since a broken library can crash one.
    """
    start = f"from ctypes import *; library, a, b = CDLL({library!r}), c_int(), c_int(); print('loaded', flush=True)"
    command = [sys.executable, "-I", "-S", "-c", f"{start}; {_VERSION_PROGRAMS[library]}"]
    try:
        output = subprocess.run(command, capture_output=True, errors="replace", timeout=_SECONDS_FOR_A_LIBRARY).stdout
    except subprocess.TimeoutExpired:
        return None
    if "loaded" not in output:
        raise OSError(library)
    told = re.search(r"loaded\n(\d+) (\d+)", output)
    return (int(told[1]), int(told[2])) if told else None


def _obstacles(card: NvidiaCard, nvrtc: Version | None) -> Iterator[str]:
    """The reasons why Theano can't use this card, each with its remedy."""
    if card.is_prohibited:
        yield (
            "It is in the prohibited compute mode. "
            f"An administrator can change that with: nvidia-smi -i {card.nvml_index} -c DEFAULT"
        )
    if card.capability and (mismatch := card_mismatch(card.capability, nvrtc)):
        yield mismatch


def _card_findings(card: NvidiaCard) -> Iterator[Finding]:
    number = card.number
    facts = [
        card.name,
        f"{format_size(card.free_bytes)} of {format_size(card.total_bytes)} free",
        card.celsius is not None and f"{card.celsius} C",
        card.is_exclusive and "exclusive mode",
        card.capability and f"compute capability {dotted(card.capability)}",
        card.mig_path and f"MIG instance {card.uuid}",
        card.nvml_index != number and f"GPU {card.nvml_index} in nvidia-smi",
    ]
    level = "warning" if card.free_bytes < card.total_bytes / 2 else "ok"
    yield Finding(level, f"Card {number}: {', '.join(str(fact) for fact in facts if fact)}")
    for pid, nbytes in card.processes.items():
        name = "not visible from here"
        with contextlib.suppress(psutil.Error):
            name = psutil.Process(pid).name()
        yield Finding(
            "warning", f"Process {pid} ({name}) holds {format_size(nbytes) if nbytes else 'some'} of card {number}."
        )
    if card.celsius and card.slowdown_celsius and card.celsius >= card.slowdown_celsius - 5:
        yield Finding(
            "warning", f"Card {number} is hot: it slows down at {card.slowdown_celsius} C. Check its cooling."
        )


def _trial_findings() -> Iterator[Finding]:
    command = [sys.executable, "-m", "gpuslab.tools.trial"]
    try:
        done = subprocess.run(command, capture_output=True, errors="replace", timeout=_SECONDS_FOR_THE_TRIAL)
    except subprocess.TimeoutExpired:
        yield Finding(
            "problem", "Theano didn't finish a small trial. Check the driver, and the compile directory's lock."
        )
        return
    diagnosis = diagnose(done.stderr)
    reason = str(diagnosis) if diagnosis.kind != "unknown" else "\n".join(done.stderr.splitlines()[-3:])
    if done.returncode:
        yield Finding("problem", f"A small trial ended with status {done.returncode}.\n{reason}")
        return
    result = json.loads(done.stdout.splitlines()[-1])
    if result["name"]:
        yield Finding("ok", f"Theano runs on {result['asked']}: {result['name']}")
    elif result["asked"] == "cpu":
        yield Finding("warning", "Theano runs on the CPU. For a GPU, set THEANO_FLAGS=device=cuda.")
    else:
        yield Finding("problem", f"Theano was asked for device={result['asked']}, and runs on the CPU.\n{reason}")
    if result["pins"]:
        yield Finding("ok", "Uploads overlap the kernels, from page-locked memory.")
    elif result["pins"] is not None:
        yield Finding(
            "warning",
            "Host memory can't be page-locked, so uploads are plain copies, which are slower and make the program "
            "wait. Check the free RAM, host_memory, and the container's limit on locked memory (ulimit -l).",
        )
    if result["is_right"]:
        yield Finding("ok", "Rows came back right through a slab.")
    else:
        yield Finding("problem", "Rows came back wrong through a slab. Don't train on this device.")
