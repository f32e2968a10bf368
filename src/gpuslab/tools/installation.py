"""`gpuslab doctor` without a log: is this installation fit to train on?"""

from __future__ import annotations

import contextlib
import importlib.metadata
import json
import platform
import subprocess
import sys
from typing import Iterator, Mapping, NamedTuple

import psutil
from packaging.specifiers import SpecifierSet

from gpuslab.common.sizes import format_size
from gpuslab.device.cards import NvidiaCard, visible_cards
from gpuslab.diagnosis.diagnose import diagnose

_BESIDE_THEANO = {"python": "<3.11", "theano": ">=1.0.5", "numpy": "<1.24", "setuptools": "<81", "pygpu": ">=0.7,<0.8"}
_SECONDS_FOR_THE_TRIAL = 600


class Finding(NamedTuple):
    level: str  # "ok", "warning" or "problem"
    text: str


class Checkup(NamedTuple):
    ok: bool  # there is no problem
    findings: list[Finding]


def check_installation() -> Checkup:
    versions = {"python": platform.python_version()}
    for name in _BESIDE_THEANO:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    cards = visible_cards()
    findings = [
        *version_findings(versions),
        *(each for k, card in enumerate(cards) for each in _card_findings(k, card)),
    ]
    if not cards:
        findings.append(Finding("warning", "NVML finds no NVIDIA card."))
    if "theano" in versions:
        findings += _trial_findings()
    return Checkup(all(finding.level != "problem" for finding in findings), findings)


def version_findings(versions: Mapping[str, str]) -> Iterator[Finding]:
    yield Finding("ok", ", ".join(f"{name} {version}" for name, version in versions.items()))
    if "theano" not in versions:
        yield Finding("warning", "Theano is not installed. gpuslab.open and gpuslab.batches work without it.")
        return
    for name, version in versions.items():
        if not SpecifierSet(_BESIDE_THEANO[name]).contains(version, prereleases=True):
            yield Finding(
                "problem", f"{name} {version} doesn't go with Theano 1.0.5. Install {name}{_BESIDE_THEANO[name]}."
            )
    if "pygpu" not in versions:
        yield Finding("warning", "pygpu is not installed, so Theano can't use a GPU. conda-forge has it.")


def _card_findings(number: int, card: NvidiaCard) -> Iterator[Finding]:
    heat = "" if card.celsius is None else f", {card.celsius} C"
    memory = f"{format_size(card.free_bytes)} of {format_size(card.total_bytes)} free"
    level = "warning" if card.free_bytes < card.total_bytes / 2 else "ok"
    yield Finding(level, f"Card {number}: {card.name}, {memory}{heat}" + ", exclusive mode" * card.is_exclusive)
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
    if result["is_right"]:
        yield Finding("ok", "Rows came back right through a slab.")
    else:
        yield Finding("problem", "Rows came back wrong through a slab. Don't train on this device.")
