"""Finding a device by the name that Theano gives it, without Theano."""

from __future__ import annotations

import configparser
import contextlib
import os
import re
from typing import Any

from gpuslab.common.ram import available_ram
from gpuslab.device.backends.cpu import CPU
from gpuslab.device.cards import NvidiaCard, visible_cards
from gpuslab.errors import ArgumentError
from gpuslab.planning.plan import Card


def theano_flag(name: str) -> str | None:
    values = re.findall(rf"(?:^|,)\s*{name}=([^,]+)", os.environ.get("THEANO_FLAGS", ""))
    return values[-1].strip(" '\"") if values else None


def theano_device() -> str | None:
    """The device in THEANO_FLAGS, or else the CUDA card that .theanorc names."""
    if device := theano_flag("device"):
        return device
    files = configparser.ConfigParser(interpolation=None, strict=False)
    with contextlib.suppress(configparser.Error, UnicodeError):  # Theano reports a damaged file itself
        files.read(map(os.path.expanduser, os.environ.get("THEANORC", "~/.theanorc").split(os.pathsep)))
    device = files.get("global", "device", fallback="")
    return device if device.startswith("cuda") else None


def card_for(number: str, cards: list[NvidiaCard]) -> NvidiaCard | None:
    """The card of device=cuda<number>. With no number, libgpuarray takes the first that gives it a context."""
    if number:
        return next((card for card in cards if card.number == int(number)), None)
    # Our own context may be what fills an exclusive card.
    usable = (card for card in cards if card.takes_a_process or os.getpid() in card.processes)
    return next(usable, None) or min(cards, key=lambda card: card.is_prohibited, default=None)


def live_card(device: str | int | None) -> Card:
    """The name and the present memory of a device. Without one, of Theano's, or else of the first CUDA card."""
    name = str((theano_device() or "cuda") if device is None else device)
    if name == "cpu":
        return Card(name, CPU.free_bytes(), CPU.free_bytes())
    numbered = re.fullmatch(r"(?:cuda|gpu)?(\d*)", name)
    if numbered and (cards := visible_cards()):
        if card := card_for(numbered[1], cards):
            if card.is_prohibited:
                raise ArgumentError(
                    f"Card {card.number} ({card.name}) is in the prohibited compute mode, so nothing can run on it. "
                    "Name another device, or give a size with --memory or memory=."
                )
            return Card(card.name, card.total_bytes, card.free_bytes)
        if int(numbered[1]) > (last := cards[-1].number or 0):
            raise ArgumentError(f"There is no card {name}. The cards go from 0 to {last}.")
    context = pygpu_context(f"cuda{numbered[1]}" if numbered else name)
    if context.kind == b"cuda":
        return Card(context.devname, context.total_gmem, context.free_gmem)
    # On OpenCL free_gmem is the limit for one allocation.
    return Card(context.devname, context.total_gmem, min(context.total_gmem, available_ram()), context.free_gmem)


def pygpu_context(name: str) -> Any:
    try:
        import pygpu

        return pygpu.init(name)
    except Exception as error:  # pygpu has several classes, and may not be there
        raise ArgumentError(
            f"No device {name} answers ({error}). To plan for a card that isn't here, pass its size: memory='4GB'."
        ) from error
