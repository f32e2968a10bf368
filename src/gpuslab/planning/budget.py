"""How much memory datasets get, together and each."""

from __future__ import annotations

from typing import Sequence

from gpuslab.common.sizes import MiB

_SPARE = 32  # this fraction stays free while datasets stream, so that a small latecomer evicts nothing


def default_budget(free_bytes: int) -> int:
    """The budget: the free memory less the model's headroom, which is a quarter, at least 512 MiB, at most half."""
    return free_bytes - max(free_bytes // 4, min(512 * MiB, free_bytes // 2))


def with_margin(model_bytes: int) -> int:
    """The room for a function's estimate: the allocator rounds up, and can't join freed blocks."""
    return model_bytes + model_bytes // 8


def slab_shares(budget: int, left: int, wants: Sequence[int], is_capped: bool = False) -> list[int]:
    """The bytes of each dataset's slab, out of what is `left`. With `is_capped`, some want less than their data."""
    if is_capped or sum(wants) > left:
        left -= budget // _SPARE
    return divide(max(0, left), wants)


def divide(budget: int, wants: Sequence[int]) -> list[int]:
    """Shares of `budget`. Small wants are met in full, and the others split the rest evenly."""
    shares = [0] * len(wants)
    for served, claimant in enumerate(sorted(range(len(wants)), key=wants.__getitem__)):
        shares[claimant] = min(wants[claimant], budget // (len(wants) - served))
        budget -= shares[claimant]
    return shares
