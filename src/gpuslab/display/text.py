"""Reports for a terminal."""

from __future__ import annotations

import re
import textwrap
from typing import TYPE_CHECKING, Any, Callable, Iterable

import numpy as np

from gpuslab.common.sizes import format_size, percentage

if TYPE_CHECKING:
    from gpuslab.array.contents import Contents
    from gpuslab.array.reductions import Description
    from gpuslab.diagnosis.diagnose import Diagnosis
    from gpuslab.graph.estimate.report import Allocation, Estimate
    from gpuslab.tools.calculator import Plan
    from gpuslab.tools.installation import Checkup
    from gpuslab.tools.throughput import Throughput
    from gpuslab.tools.writing.output import Conversion

_BAR_WIDTH = 50
_REMEDIES = {
    "disk": "The disk limits it. A narrower dtype, compression or a faster disk would help.",
    "decoding": "Decoding limits it. More cores, a faster codec such as Blosc's lz4, or an npy file would help.",
    "upload": "The upload limits it. Store a narrower dtype: it is widened on the card.",
}


def labelled(lines: Iterable[tuple[str, str]]) -> str:
    return "\n".join(f"{label:<10}{textwrap.indent(text, ' ' * 10)[10:]}" for label, text in lines)


def card_parts(plan: Plan) -> dict[str, int]:
    return {"slab": plan.slab_bytes, "model": plan.model_bytes, "others": plan.other_bytes, "free": plan.free_bytes}


def counted(count: int, one: str, many: str = "") -> str:
    return f"{count:,} {one if count == 1 else many or one + 's'}"


def card_size(plan: Plan, nbytes: int) -> str:
    """The size in the units in which the user gave the card's memory."""
    return format_size(nbytes, plan._is_card_in_binary)


def _data_size(plan: Plan, nbytes: int) -> str:
    return format_size(nbytes, plan._is_data_in_binary)


def plan_verdict(plan: Plan) -> str:
    data = _data_size(plan, plan.dataset_bytes)
    if plan.max_batch_size == 0:
        room = card_size(plan, plan.budget_bytes)
        advice = "Store smaller rows, or reserve less."
        if plan.total_bytes < 500:
            advice = f"A number counts bytes. Did you mean memory='{plan.total_bytes}GB'?"
        return f"Not even one row fits the budget of {room}, in one allocation. {advice}"
    if not plan.batch_fits:
        return f"A batch of {plan.batch_size:,} rows doesn't fit. The largest that does has {plan.max_batch_size:,}."
    if plan.fits and plan._n_allocations > 1:
        return (
            f"{data} stays on the card, and is uploaded once. It is too large for one allocation, and lies in "
            f"{plan._n_allocations}.\nBatches and sums over all rows work; an Op that needs it in one piece doesn't."
        )
    if plan.fits:
        return f"{data} fits whole, and is uploaded once."
    how = f"{counted(plan.n_slabs, 'chunk')} of up to {counted(plan.rows_per_slab, 'row')}"
    return f"{data} doesn't fit whole. It goes through the card " + (f"in {how}." if plan.n_slabs else "row by row.")


def _chunk_facts(plan: Plan) -> list[tuple[str, str]]:
    n_rows, size = max(array.shape[0] for array in plan.arrays), plan.batch_size
    slab = f"{card_size(plan, plan.slab_bytes)}: the part of the card that gpuslab keeps for the data"
    if not (plan.batch_fits and plan.n_slabs):
        return []
    if plan.fits:
        batches = f", in {counted(plan.batches_per_slab, 'batch', 'batches')}" if size else ""
        return [
            ("Chunk", f"all {counted(n_rows, 'row')}{batches}"),
            ("Slab", slab + (" and its batches" if size else "")),
        ]
    batches = f" ({counted(plan.batches_per_slab, 'batch', 'batches')} of {min(size or 0, n_rows):,})" if size else ""
    nbytes = sum(min(array.shape[0], plan.rows_per_slab) * array.row_bytes for array in plan.arrays)
    nbytes = min(nbytes, plan.slab_bytes)  # windows may be held as their source
    rest = f", and {card_size(plan, plan.slab_bytes - nbytes)} of further rows" if plan.slab_bytes > nbytes else ""
    chunk = f"{counted(plan.rows_per_slab, 'row')}{batches}, {card_size(plan, nbytes)}"
    return [("Chunk", chunk), ("Slab", f"{slab}.\nIt holds one chunk{rest}.")]


def _narrower_fact(plan: Plan) -> str:
    dtypes = dict.fromkeys(array.narrower.dtype for array in plan.arrays if array.narrower != array)
    saved = _data_size(plan, plan.dataset_bytes - plan.narrower_bytes)
    chunks = f", and take {counted(plan.narrower_n_slabs, 'chunk')}" if 0 < plan.narrower_n_slabs < plan.n_slabs else ""
    return f"{' and '.join(dtypes)} would save {saved}{chunks}, if the values fit {'them' if len(dtypes) > 1 else 'it'}"


def _left_out_fact(plan: Plan) -> str:
    keys = ", ".join(plan.left_out[:8]) + (", ..." if plan.left_out[8:] else "")
    return f"{keys}: text, or another number of rows"


def _model_fact(plan: Plan) -> str:
    share, free = card_size(plan, plan.model_bytes), plan.total_bytes - plan.other_bytes
    if plan._reserve is not None:
        return f"{share}, as you reserved" + (
            f": {plan._reserve} of the free memory" if percentage(plan._reserve) else ""
        )
    rule = {free // 2: "half of the free memory", free // 4: "a quarter of the free memory"}
    reason = rule.get(plan.model_bytes, "the least that is left to a model")
    advice = "No model was measured. Give reserve what gpuslab.estimate finds for yours."
    return f"{share} by default: {reason}.\n{advice}"


def plan_facts(plan: Plan) -> list[tuple[str, str]]:
    data = (f"{a.name}: {lengths(a.shape)} {a.dtype}, {_data_size(plan, a.nbytes)}" for a in plan.arrays)
    return [
        ("Data", "\n".join(data)),
        *([("Left out", _left_out_fact(plan))] if plan.left_out else []),
        *_chunk_facts(plan),
        ("Device", f"{plan.device}, {card_size(plan, plan.total_bytes)}"),
        ("Model", _model_fact(plan)),
        ("Host", f"up to {format_size(plan.host_bytes)} of RAM for reading ahead"),
        *([("Narrower", _narrower_fact(plan))] if plan.narrower_bytes < plan.dataset_bytes else []),
        ("Flags", f"THEANO_FLAGS={plan.theano_flags}"),
        ("Python", plan.code),
    ]


def plan_text(plan: Plan) -> str:
    parts, bar, drawn = card_parts(plan), "", 0
    for mark, nbytes in zip("#=x.", parts.values()):
        drawn += nbytes
        bar = bar.ljust(round(_BAR_WIDTH * drawn / plan.total_bytes), mark)
    legend = "   ".join(f"{mark} {name} {card_size(plan, n)}" for mark, (name, n) in zip("#=x.", parts.items()))
    facts = dict(plan_facts(plan))
    facts["Device"] += f"\n[{bar}]\n{legend}"
    return f"{plan_verdict(plan)}\n\n{labelled(facts.items())}"


def throughput_text(result: Throughput) -> str:
    def speed(rate: float | None) -> str:
        return "no device to measure" if rate is None else f"{rate / 1e6:,.0f} MB/s"

    lines = [
        ("Cold", f"{speed(result.cold_bytes_per_second)}, shuffled, from the disk"),
        ("Warm", f"{speed(result.warm_bytes_per_second)}, the same batches again"),
        ("Upload", speed(result.upload_bytes_per_second)),
    ]
    return f"{result.rows_per_second:,.0f} rows/s. {_REMEDIES[result.limit]}\n\n{labelled(lines)}"


def diagnosis_facts(diagnosis: Diagnosis) -> list[tuple[str, str]]:
    shapes = " ".join(map(str, diagnosis.shapes))[:200]
    facts = [
        ("Evidence", "\n".join(diagnosis.evidence)),
        ("Back end", diagnosis.backend or ""),
        ("Op", " ".join(filter(None, [diagnosis.op, diagnosis.dtype, shapes]))),
        ("Unsure", f"It may also be {diagnosis.alternative}. {diagnosis.how_to_tell}" if diagnosis.alternative else ""),
        ("Remedies", "\n".join(f"{number}. {remedy}" for number, remedy in enumerate(diagnosis.remedies, 1))),
    ]
    return [fact for fact in facts if fact[1]]


def diagnosis_text(diagnosis: Diagnosis) -> str:
    return f"{diagnosis.kind}: {diagnosis.summary}\n\n{labelled(diagnosis_facts(diagnosis))}".strip()


def checkup_text(checkup: Checkup) -> str:
    return labelled((finding.level, finding.text) for finding in checkup.findings)


def lengths(shape: Iterable[int | None] | None) -> str:
    return " x ".join("?" if n is None else str(n) for n in shape or ())


def _printable(text: str) -> str:
    """The text with control characters escaped, since names from files must not steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


CONTENTS_HEADERS = ["array", "shape", "dtype", "size", "chunks", "compression"]
_MOST_DESCRIBED = 40


def _figure(value: float) -> str:
    return f"{value:.0f}" if abs(value) < 1e15 and value % 1 == 0 else f"{value:.7g}"


def contents_table(contents: Contents) -> tuple[list[list[str]], list[str]]:
    """The rows of the table of a file's arrays, and the notes below it."""
    rows, notes = [], []
    for entry in contents.arrays:
        key = entry.key or "(the array)"
        size = "" if entry.nbytes is None else format_size(entry.nbytes)
        rows.append(
            [key, lengths(entry.shape), entry.dtype or "", size, lengths(entry.chunks), entry.compression or ""]
        )
        absent = f"{entry.absent_chunks} chunks are absent, and read as the fill value." if entry.absent_chunks else ""
        stats = ", ".join(f"{name} {'-' if n is None else _figure(n)}" for name, n in (entry.stats or {}).items())
        notes += [f"{key}: {note}" for note in (stats, absent, *entry.warnings, entry.error) if note]
    return rows, notes


def _tabulated(rows: list[list[str]], headers: list[str], notes: list[str]) -> str:
    from tabulate import tabulate

    return "\n\n".join(filter(None, [tabulate(rows, headers, disable_numparse=True), "\n".join(notes)]))


def contents_text(contents: Contents) -> str:
    rows, notes = contents_table(contents)
    return _tabulated(rows, CONTENTS_HEADERS, notes)


def description_table(description: Description) -> tuple[list[list[str]], list[str], list[str]]:
    """The rows and headers of the table of statistics, and the notes below it."""
    shape, size = description.min.shape, description.min.size
    rows = []
    for number in range(min(size, _MOST_DESCRIBED)):
        place = np.unravel_index(number, shape) if shape else ()
        figures = [_figure(each[place]) for each in description[:4]]
        rows.append([", ".join(map(str, place)) or "all", *figures, f"{description.nans[place]:,}"])
    note = f"These are the first {len(rows)} of {size:,}. The attributes, such as .mean, have all."
    return rows, ["column" if len(shape) == 1 else "index", *description._fields], [note] if size > len(rows) else []


def conversion_text(conversion: Conversion) -> str:
    arrays = (f"{a.key or 'the array'}: {lengths(a.shape)} {a.dtype}, from {a.source}" for a in conversion.arrays)
    classes = (f"{number}: {each.name} ({each.images:,})" for number, each in enumerate(conversion.classes))
    lines = [
        ("Wrote", conversion.path),
        ("Arrays", "\n".join(arrays)),
        ("Classes", "\n".join(classes)),
        ("Left out", "\n".join(conversion.not_carried)),
        ("Note", "\n".join(conversion.notes)),
    ]
    return labelled(line for line in lines if line[1])


ALLOCATION_HEADERS = ["size", "array", "made by", "line"]
FLOAT64_NOTE = "float64 in a float32 program, which doubles the memory. Cast where it begins:"


def allocation_rows(allocations: Iterable[Allocation]) -> list[tuple[str, ...]]:
    return [
        (format_size(a.nbytes), f"{a.dtype} {a.shape}", re.sub(r"(?<=\w)(<None>)?{.*|<None>$", "", a.name)[:40], a.line)
        for a in allocations
    ]


def estimate_verdict(estimate: Estimate) -> str:
    verdict = (
        f"Peak {format_size(estimate.peak_bytes)}, of which {format_size(estimate.shared_bytes)} is shared variables."
    )
    guessed = f" It may be higher, since these shapes are guessed: {', '.join(estimate.unknown)}."
    return verdict + guessed if estimate.unknown else verdict


def estimate_text(estimate: Estimate) -> str:
    from tabulate import tabulate

    parts = [estimate_verdict(estimate), tabulate(allocation_rows(estimate.allocations), ALLOCATION_HEADERS)]
    if estimate.float64:
        parts += [FLOAT64_NOTE, tabulate(allocation_rows(estimate.float64[:3]), ALLOCATION_HEADERS)]
    return "\n\n".join(parts)


_TEXTS: dict[str, Callable[[Any], str]] = {
    "Checkup": checkup_text,
    "Contents": contents_text,
    "Conversion": conversion_text,
    "Description": lambda description: _tabulated(*description_table(description)),
    "Diagnosis": diagnosis_text,
    "Estimate": estimate_text,
    "Plan": plan_text,
    "Throughput": throughput_text,
}


def text_of(report: object) -> str:
    return _printable(_TEXTS[type(report).__name__](report))
