"""The saved position of a feed: a JSON object, with all that is needed to refuse it where it doesn't belong."""

from __future__ import annotations

import dataclasses
from typing import Any, Mapping, Sequence

import numpy as np

from gpuslab.columns.column import Column
from gpuslab.common.arguments import whole_number
from gpuslab.epochs.fingerprints import digest, fingerprint, fingerprint_of_version_1
from gpuslab.errors import ArgumentError
from gpuslab.sampling.crops import RandomCrop
from gpuslab.sampling.draws import Draws
from gpuslab.sampling.epoch_sampler import Position, Sampler
from gpuslab.sampling.order import Blocking

VERSION = 2
_FINGERPRINTS = {1: fingerprint_of_version_1, 2: fingerprint}  # all else is the same in both versions
_OPTIONAL = dict.fromkeys(["weights", "epoch_size", "window_places", "augment"])  # in a state only where they apply


def describe(column: Column) -> dict[str, Any]:
    return {"shape": list(column.shape), "dtype": column.dtype.name}


def settings_of(
    sampler: Sampler, shuffle: bool | str, max_tokens: int | None, columns: Sequence[Column], crop: RandomCrop | None
) -> dict[str, Any]:
    order, sampled = sampler.order, np.array([(columns[0].shape[0] - 1) * k // 63 for k in range(64)])
    return {
        "batch_size": sampler.batch_size,
        "max_tokens": max_tokens,
        "shuffle": shuffle,
        "seed": order.seed,
        "drop_last": sampler.drop_last,
        "equal_shards": order.equal_shards,
        "rows": None if order.subset is None else f"{len(order.subset)} rows, hash {digest(order.subset)}",
        **(_draw_settings(order.draws) if order.draws else {}),
        **({"window_places": f"hash {digest(order.places(sampled))}"} if order.places else {}),
        **({"augment": repr(crop)} if crop else {}),
    }


def _draw_settings(draws: Draws) -> dict[str, Any]:
    return {"weights": None if draws.edges is None else f"hash {digest(draws.edges)}", "epoch_size": draws.size}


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
    state: object, sampler: Sampler, settings: dict[str, Any], columns: Sequence[Column]
) -> tuple[Sampler, Position]:
    """Where `state` goes on. `settings` must match; shuffle sizes not among them are the state's."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise ArgumentError("This is not a feed's state. Pass what state_dict() gave.")
    if state["version"] not in list(_FINGERPRINTS):
        raise ArgumentError(f"This state has version {state['version']!r}, not {VERSION}. Upgrade gpuslab.")
    try:
        if differences := _differences({**_OPTIONAL, **state}, {**_OPTIONAL, **settings}, columns):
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


def _differences(state: Mapping[str, Any], settings: dict[str, Any], columns: Sequence[Column]) -> list[str]:
    found = [f"{name} was {state[name]!r} and is {now!r}" for name, now in settings.items() if state[name] != now]
    if len(state["arrays"]) != len(columns):
        return [*found, f"the number of arrays was {len(state['arrays'])} and is {len(columns)}"]
    for number, (then, column) in enumerate(zip(state["arrays"], columns)):
        now = describe(column)
        changed = [name for name in ("shape", "dtype") if then[name] != now[name]]
        found += [f"the {name} of array {number} was {then[name]} and is {now[name]}" for name in changed]
        if (
            changed
            or not then["fingerprint"]
            or then["fingerprint"] == (present := _FINGERPRINTS[state["version"]](column))
        ):
            continue
        if then.get("first_fingerprint") == present:
            found.append(
                f"array {number} is as the run began, and lacks the changes that the run then made to it (make them "
                "again before restore(), or restore the model alone, with a Checkpoint that has no feed)"
            )
        else:
            found.append(f"array {number} holds other values")
    return found
