"""Finding a device by the name that Theano gives it, without Theano."""

from __future__ import annotations

import os
import re
from typing import Any

from gpuslab.common.ram import available_ram
from gpuslab.device.backend import CPU
from gpuslab.device.cards import visible_cards
from gpuslab.errors import ArgumentError
from gpuslab.planning.plan import Card


def theano_flag(name: str) -> str | None:
    values = re.findall(rf"(?:^|,)\s*{name}=([^,]+)", os.environ.get("THEANO_FLAGS", ""))
    return values[-1].strip(" '\"") if values else None


def live_card(device: str | int | None) -> Card:
    name = str((theano_flag("device") or "cuda") if device is None else device)
    if name == "cpu":
        return Card(name, CPU.free_bytes(), CPU.free_bytes())
    numbered = re.fullmatch(r"(?:cuda|gpu)?(\d*)", name)
    if numbered and (cards := visible_cards()):
        number = int(numbered[1] or 0)
        if number >= len(cards):
            raise ArgumentError(f"There is no card {name}. The cards go from 0 to {len(cards) - 1}.")
        return Card(cards[number].name, cards[number].total_bytes, cards[number].free_bytes)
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
        raise ArgumentError(f"No device {name} answers ({error}). Give its size with --memory or memory=.") from error
