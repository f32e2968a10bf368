"""Each object's view in Jupyter. None reads any data."""

from __future__ import annotations

import bisect
import contextlib
import itertools
import math
import sys
from typing import TYPE_CHECKING, Any, Callable

import numpy as np

from gpuslab import framework
from gpuslab.array.contents import layout_warnings
from gpuslab.common import settings
from gpuslab.common.sizes import format_size
from gpuslab.device.backends.choice import backend_for
from gpuslab.device.cards import visible_cards
from gpuslab.device.windows import shapes_to_keep
from gpuslab.display import html, text
from gpuslab.planning.budget import default_budget
from gpuslab.sampling.bucket_sampler import BucketSampler
from gpuslab.sources.derived.bus import for_the_bus
from gpuslab.sources.protocol import details_of
from gpuslab.sources.view import Derived, View
from gpuslab.sources.wrappers.composite import Shards

if TYPE_CHECKING:
    from gpuslab.array.contents import Contents
    from gpuslab.array.preview import PreviewMixin
    from gpuslab.array.reductions import Description
    from gpuslab.array.sequences import Sequences
    from gpuslab.diagnosis.diagnose import Diagnosis
    from gpuslab.epochs.loop import Epochs
    from gpuslab.graph.estimate.report import Estimate
    from gpuslab.tools.calculator import Plan

_MOST_ATTRIBUTES = 8


def _device_fact(view: View) -> str:
    """A few words on whether the view fits the device's budget."""
    budget = settings.memory()
    if budget is None and any(name in sys.modules for name in framework.NAMES):
        budget = default_budget(backend_for().free_bytes())
    elif budget is None and (cards := visible_cards()):
        budget = default_budget(cards[0].free_bytes)
    if not budget:
        return "no GPU here. To see if it fits one, pass its size: gpuslab.plan(array, memory='4GB')"
    view = for_the_bus(view)[0]
    nbytes = view.nbytes
    if 0 < sum(map(math.prod, shapes_to_keep(view))) * view.narrowest().dtype.itemsize <= budget:
        return f"its source fits the budget of {format_size(budget)}, and the windows are cut there"
    if nbytes <= budget:
        return f"fits the budget of {format_size(budget)}"
    return f"doesn't fit: {nbytes / budget:,.1f} times the budget of {format_size(budget)}, so it streams"


def _part(view: View) -> str | None:
    """How a slice is cut from what is stored."""
    if view.axes == tuple(map(range, view.source.shape)) and not view.dropped:
        return None
    entries = []
    for axis, (taken, length) in enumerate(zip(view.axes, view.source.shape)):
        run = f"{taken.start}:{taken.stop if taken.stop >= 0 else ''}"
        run += f":{taken.step}" if taken.step != 1 else ""
        entries.append(str(taken[0]) if axis in view.dropped else ":" if taken == range(length) else run)
    return f"[{', '.join(entries)}] of {text.lengths(view.source.shape)}"


def _layout(view: View) -> str:
    """A picture of the view's rows and values, cut where its chunks or its files end."""
    source, lengths = view.source, list(map(len, view.axes))
    edges = source.edges if isinstance(source, Shards) else [0, source.shape[0]]
    files = [rows for start, stop in zip(edges, edges[1:]) if (rows := _within(view.axes[0], int(start), int(stop)))]
    cells, caption = [-(-lengths[0] // max(1, len(files))), *lengths[1:]], "stored in one piece"
    if isinstance(source, Derived):
        caption = "worked out from other arrays"
    elif source.chunks:
        cells = [min(n, -(-size // abs(taken.step))) for n, size, taken in zip(lengths, source.chunks, view.axes)]
        bands = sum(_n_chunks(rows, source.chunks[0]) for rows in files)
        caption = f"in {text.counted(bands * math.prod(map(_n_chunks, view.axes[1:], source.chunks[1:])), 'chunk')}"
    if isinstance(source, Shards):
        in_files = f"in {text.counted(len(files), 'file')}"
        caption = f"{caption}, {in_files}" if source.chunks else in_files
    whole, cell = ((shape[0], math.prod(shape[1:])) for shape in (lengths, cells))
    return html.grid(whole, cell, (96, 168), f"{caption}; rows go down")


def _within(taken: range, start: int, stop: int) -> range:
    """The rows of `taken` that lie in a file with these rows, counted from its first."""
    taken = taken if taken.step > 0 else taken[::-1]
    some = taken[bisect.bisect_left(taken, start) : bisect.bisect_left(taken, stop)]
    return range(some.start - start, some.stop - start, some.step)


def _n_chunks(taken: range, size: int) -> int:
    return min(len(taken), abs(taken[-1] // size - taken[0] // size) + 1) if taken else 0


def _dataset(dataset: PreviewMixin) -> str:
    view, details = dataset._view, details_of(dataset._view.source)
    attributes = []
    for name in itertools.islice(details.attributes, _MOST_ATTRIBUTES):
        with contextlib.suppress(OSError, TypeError):  # of a type that h5py can't read
            attributes.append(f"{name}: {details.attributes[name]}"[:80])
    facts = [
        ("Shape", text.lengths(view.shape)),
        ("Part", _part(view)),
        ("Type", view.dtype.name),
        ("Size", f"{format_size(view.nbytes)}, {format_size(view.row_bytes)} a row"),
        ("Chunks", ", ".join(filter(None, [text.lengths(view.source.chunks), details.compression])) or "none"),
        ("Device", _device_fact(view)),
        ("Attributes", "\n".join(attributes)),
    ]
    notes = "".join(map(html.paragraph, layout_warnings(view)))
    return html.card(view.source.name, html.side_by_side(_layout(view), html.facts(facts)), notes)


def _sequences(sequences: Sequences) -> str:
    spread = np.percentile(sequences.lengths, [0, 50, 100]) if len(sequences) else None
    facts = [
        ("Shape", text.lengths(sequences.shape)),
        ("Type", sequences.dtype.name),
        ("Size", format_size(sequences.nbytes)),
        ("Lengths", spread is not None and "from {:,.0f}, median {:,.0f}, to {:,.0f}".format(*spread)),
    ]
    return html.card(f"Sequences in {sequences._elements.name}", html.facts(facts))


def _plan(plan: Plan) -> str:
    parts = {f"{name} {text.card_size(plan, nbytes)}": nbytes for name, nbytes in text.card_parts(plan).items()}
    memory = html.bar(parts, [html.BLUE, html.ORANGE, html.RED, f"{html.GREY}66"])
    n_rows = max(array.shape[0] for array in plan.arrays)
    caption = f"the data, in {text.counted(plan.n_slabs, 'chunk')}"
    chunks = (
        html.grid((1, n_rows), (1, plan.rows_per_slab), (16, 858), caption) if plan.batch_fits and plan.n_slabs else ""
    )
    facts = html.facts(text.plan_facts(plan), code=["Flags", "Python"])
    return html.card(text.plan_verdict(plan), memory, chunks, facts)


def _contents(contents: Contents) -> str:
    rows, notes = text.contents_table(contents)
    return html.card(contents.path, html.table(text.CONTENTS_HEADERS, rows), "".join(map(html.paragraph, notes)))


def _description(description: Description) -> str:
    rows, headers, notes = text.description_table(description)
    return html.card("Statistics, without NaNs", html.table(headers, rows), *map(html.paragraph, notes))


def _epochs(epochs: Epochs[Any]) -> str:
    sampler, done, given = epochs._sampler, epochs._position.batch, epochs._settings
    blocking, draws, shuffle = sampler.order.blocking, sampler.order.draws, given["shuffle"]
    if isinstance(sampler, BucketSampler):
        order = "by buckets of like lengths"
    elif blocking.block_rows > 1:
        order = f"blocks of {blocking.block_rows:,} rows, mixed in buffers of {blocking.window_rows:,}"
    else:
        order = "a true shuffle"
    bounds = [f"{sampler.batch_size:,} rows", given["max_tokens"] and f"{given['max_tokens']:,} tokens"]
    facts = [
        ("Arrays", "\n".join(f"{text.lengths(array['shape'])} {array['dtype']}" for array in epochs._arrays)),
        ("Batches", f"{len(epochs):,} an epoch, of at most {' and '.join(filter(None, bounds))}"),
        ("Order", f"{order}; seed {given['seed']}" if shuffle else "as stored"),
        ("Draws", draws and f"{draws.size:,} rows an epoch, {'in turn' if draws.edges is None else 'by weight'}"),
        ("Rank", sampler.world > 1 and f"{sampler.rank} of {sampler.world}"),
    ]
    left = len(epochs) - done
    progress = html.bar({f"{done:,} served": done, f"{left:,} to come": left}, [html.BLUE, f"{html.GREY}66"])
    return html.card(f"{type(epochs).__name__}, in epoch {epochs.epoch}", progress, html.facts(facts))


def _estimate(estimate: Estimate) -> str:
    call = estimate.peak_bytes - estimate.shared_bytes
    parts = {
        f"shared variables {format_size(estimate.shared_bytes)}": estimate.shared_bytes,
        f"the call {format_size(call)}": call,
    }
    largest, doubles = (
        html.table(text.ALLOCATION_HEADERS, text.allocation_rows(some))
        for some in (estimate.allocations, estimate.float64[:3])
    )
    notes = [html.paragraph(text.FLOAT64_NOTE), doubles] if estimate.float64 else []
    return html.card(text.estimate_verdict(estimate), html.bar(parts, [html.BLUE, html.ORANGE]), largest, *notes)


def _diagnosis(diagnosis: Diagnosis) -> str:
    return html.card(
        f"{diagnosis.kind}: {diagnosis.summary}", html.facts(text.diagnosis_facts(diagnosis), ["Evidence"])
    )


# By name, since importing some of these classes would import Theano.
_VIEWS: dict[str, Callable[[Any], str]] = {
    "Contents": _contents,
    "Description": _description,
    "Diagnosis": _diagnosis,
    "Epochs": _epochs,
    "Estimate": _estimate,
    "PreviewMixin": _dataset,
    "Plan": _plan,
    "Sequences": _sequences,
}


def html_of(value: object) -> str:
    return next(_VIEWS[kind.__name__] for kind in type(value).__mro__ if kind.__name__ in _VIEWS)(value)
