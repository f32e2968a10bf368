"""The part of a device that one rank may count on."""

from __future__ import annotations

from gpuslab.common.ranks import cards_of_the_job, ranks_on_this_machine, ranks_with_the_same_cards
from gpuslab.device.backends.cpu import Backend


def own_share(backend: Backend) -> int:
    """This rank's part of the free bytes. Ranks start together, and each would see all of them free."""
    n_ranks = _ranks_on_card(backend.bus_id) if backend.is_gpu else ranks_on_this_machine()
    return backend.free_bytes() // n_ranks


def _ranks_on_card(bus_id: str | None) -> int:
    if bus_id is None:  # OpenCL, which Slurm's binding of NVIDIA cards may not reach
        return ranks_on_this_machine()
    if (most := ranks_with_the_same_cards()) == 1:
        return 1
    from gpuslab.device.cards import processes_beside

    if (seen := processes_beside(bus_id)) is None:
        return most
    n_processes, n_cards = seen
    # Each rank's context exists from its import of Theano on, but one may be late: so at least an even spread.
    allotted = cards_of_the_job()
    spread = -(-ranks_on_this_machine() // allotted) if allotted else -(-most // n_cards)
    return min(most, max(n_processes, spread))
