"""The part of a device that one rank may count on."""

from __future__ import annotations

from gpuslab.common.ranks import ranks_on_this_machine
from gpuslab.device.backend import Backend


def own_share(memory: Backend) -> int:
    """Ranks start together, and each would see all of it free."""
    n_ranks = ranks_on_this_machine()
    if n_ranks > 1 and memory.is_gpu:
        from gpuslab.device.cards import processes_beside

        # Each rank's context exists from its import of Theano on, but one may be late: so at least an even spread.
        if seen := processes_beside(memory.bus_id):
            n_processes, n_cards = seen
            n_ranks = min(n_ranks, max(n_processes, -(-n_ranks // n_cards)))
    return memory.free_bytes() // n_ranks
