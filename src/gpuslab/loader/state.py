"""The saved position of a feed: a JSON object, with all that is needed to refuse it where it doesn't belong."""

from __future__ import annotations

import dataclasses
import hashlib
from typing import Any, Mapping, Sequence

import numpy as np

from gpuslab.columns.column import Column
from gpuslab.columns.ragged import RaggedColumn
from gpuslab.common.arguments import whole_number
from gpuslab.errors import ArgumentError
from gpuslab.io.changes import middle_of_rows
from gpuslab.io.reads import read_rows, read_samples
from gpuslab.sampling.epoch_sampler import Position, Sampler
from gpuslab.sampling.order import Blocking

VERSION = 1
_SAMPLED_ROWS = 4
_SAMPLED_BYTES = 1024  # of each


def describe(column: Column) -> dict[str, Any]:
    return {"shape": list(column.shape), "dtype": column.dtype.name}


def fingerprint(column: Column) -> str:
    """A hash of a few values, the same in any format and at any path."""
    rows = np.unique([(column.shape[0] - 1) * k // (_SAMPLED_ROWS - 1) for k in range(_SAMPLED_ROWS)])
    if isinstance(column, RaggedColumn):
        return _digest(column.lengths) + _digest(read_samples(column, rows))
    assert column.view is not None
    return _digest(read_rows(middle_of_rows(column.view, _SAMPLED_BYTES), rows))


def _digest(array: np.ndarray) -> str:
    return hashlib.blake2b(array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes(), digest_size=8).hexdigest()


def settings_of(sampler: Sampler, shuffle: bool | str, max_tokens: int | None) -> dict[str, Any]:
    order = sampler.order
    return {
        "batch_size": sampler.batch_size,
        "max_tokens": max_tokens,
        "shuffle": shuffle,
        "seed": order.seed,
        "drop_last": sampler.drop_last,
        "equal_shards": order.equal_shards,
        "rows": None if order.subset is None else f"{len(order.subset)} rows, hash {_digest(order.subset)}",
    }


def saved(
    sampler: Sampler, position: Position, settings: dict[str, Any], arrays: Sequence[dict[str, Any]]
) -> dict[str, Any]:
    return {
        "version": VERSION,
        "epoch": position.epoch,
        "batch": position.batch,
        "world": sampler.world,
        "earlier": [list(run) for run in position.earlier],
        **settings,
        **sampler.order.blocking._asdict(),
        "arrays": [dict(array) for array in arrays],
    }


def restored(
    state: Any, sampler: Sampler, settings: dict[str, Any], arrays: Sequence[dict[str, Any]]
) -> tuple[Sampler, Position]:
    """Where `state` goes on. `settings` must match; block and window sizes not among them are the state's."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise ArgumentError("This is not a feed's state. Pass what state_dict() gave.")
    if state["version"] != VERSION:
        raise ArgumentError(f"This state has version {state['version']!r}, not {VERSION}. Upgrade gpuslab.")
    try:
        if differences := _differences(state, settings, arrays):
            raise ArgumentError(f"This state belongs to other data or settings: {'; '.join(differences)}.")
        blocking = Blocking(*(whole_number(state[name], name, name != "block_offset") for name in Blocking._fields))
        epoch, batch, world = (whole_number(state[name], name, name == "world") for name in ("epoch", "batch", "world"))
        earlier = tuple((whole_number(n, "world", 1), whole_number(rows, "rows", 0)) for n, rows in state["earlier"])
    except ArgumentError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise ArgumentError(f"This state is damaged or incomplete ({error!r}). Pass what state_dict() gave.") from error

    sampler = dataclasses.replace(sampler, order=sampler.order._replace(blocking=blocking))
    position = Position(epoch, batch, earlier)
    if batch > dataclasses.replace(sampler, rank=0, world=world).n_batches(position):
        raise ArgumentError(f"This state is damaged: its epoch has no batch {batch}.")
    if world != sampler.world and batch:
        position = Position(epoch, 0, (*earlier, (world, batch * sampler.batch_size)))
    return sampler, position


def _differences(state: Mapping[str, Any], settings: dict[str, Any], arrays: Sequence[dict[str, Any]]) -> list[str]:
    found = [f"{name} was {state[name]!r} and is {now!r}" for name, now in settings.items() if state[name] != now]
    if len(state["arrays"]) != len(arrays):
        return [*found, f"the number of arrays was {len(state['arrays'])} and is {len(arrays)}"]
    for number, (then, now) in enumerate(zip(state["arrays"], arrays)):
        changed = [name for name in ("shape", "dtype") if then[name] != now[name]]
        found += [f"the {name} of array {number} was {then[name]} and is {now[name]}" for name in changed]
        if not changed and then["fingerprint"] not in (None, now["fingerprint"]):
            found.append(f"array {number} holds other values")
    return found
