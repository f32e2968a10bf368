"""`gpuslab.plan`: will this data fit that card, and in what pieces."""

from __future__ import annotations

import dataclasses
import math
import os
import re
from typing import TYPE_CHECKING, Any, Sequence, Union

import numpy as np

from gpuslab.common import settings
from gpuslab.common.arguments import require_known, whole_number
from gpuslab.common.shown import TextReprMixin
from gpuslab.common.sizes import MiB, Size, format_size, parse_shape, parse_size, percentage
from gpuslab.errors import ArgumentError, ArrayKeyError, UnreadableError
from gpuslab.pickles import stable_name
from gpuslab.planning.plan import Array, Card, Sizes, n_allocations, plan_sizes
from gpuslab.sources.names import is_path, without_secrets
from gpuslab.sources.options import OPEN_ARGUMENTS, Options, for_several_arrays
from gpuslab.sources.view import View, numeric_dtype

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

Shape = Union[Sequence[int], int, str]

_LEAST_OUTSIDE_THE_POOL = 256 * MiB  # for the CUDA context, cuBLAS and kernels
_FEWEST_BYTES = 300_000  # a count below this is more likely one of GB or MiB


@stable_name
@dataclasses.dataclass(frozen=True, repr=False)
class Plan(Sizes, TextReprMixin):
    __doc__ = f"""What `plan` worked out. Its attributes are the keys of `gpuslab plan --json`.

    {Sizes.__doc__}    device, arrays: The card's name; each array's name, shape and dtype.
    host_bytes: The most RAM that reading takes, beside the program's own.
    narrower_bytes, narrower_n_slabs: As `dataset_bytes` and `n_slabs`, with each array in the next narrower dtype.
        No value is read, so it isn't known that they fit that.
    theano_flags, code: The setting and the lines of Python that carry the plan out.
    left_out: The keys of a file's other arrays: text, single numbers, and those with another number of rows.
    """

    device: str
    arrays: tuple[Array, ...]
    host_bytes: int
    narrower_bytes: int
    narrower_n_slabs: int
    theano_flags: str
    code: str
    left_out: tuple[str, ...] = ()
    _n_allocations: int = 1  # of the array that needs most
    _reserve: Size | None = None  # as it was given
    _is_data_in_binary: bool = True  # its sizes are shown in GiB and not in GB
    _is_card_in_binary: bool = True


def plan(
    *sources: object,
    size: Size | None = None,
    row: Shape | None = None,
    shape: Shape | None = None,
    dtype: DTypeLike | None = None,
    batch_size: int | None = None,
    memory: Size | None = None,
    reserve: Size | None = None,
    device: str | int | None = None,
    unpack: bool | None = None,
    **options: Any,
) -> Plan:
    """Work out from metadata whether data fits a card, and in what chunks. Needs neither Theano nor a GPU.

    Args:
        sources: Anything that `open` takes. A file of several arrays stands for those that have equal rows; if there
            are several such sets, for the largest.
        size, row: Of data that doesn't exist yet: its bytes ("28GB"), and the shape of one row ("250x250x3").
        shape: Or else its shape, as a tuple or as text ("34126x187500"). With sources, as for `open`.
        dtype: That of such data (float32 by default), or else what the largest source is loaded as.
        batch_size: Rows in a batch.
        memory: The card's free memory, or a percentage of the live card's. Default: all that the live card has free.
        reserve: The part of that to leave to the model, as a size or a percentage. Default: the loader's headroom.
        device: The live card, as Theano names it ("cuda1", "opencl0:0", "cpu"). Default: as in THEANO_FLAGS or
            .theanorc.
        unpack: As for `open`, in the sources that are packed.
        options: The others of `open`, for each source.

    >>> plan = gpuslab.plan(shape=(34126, 187500), memory="4GiB", batch_size=128)
    >>> plan.fits, plan.batches_per_slab
    (False, 32)
    """
    require_known(options, "plan", [*OPEN_ARGUMENTS, "size", "row", "batch_size", "memory", "reserve", "device"])
    for name, text in {"size": size, "memory": memory, "reserve": reserve}.items():
        _require_unit(name, text)
    if (size is None) != (row is None):
        raise ArgumentError("Give size= with row=, such as size='28GB' row='250x250x3'.")
    if (size is not None) == (bool(sources) or shape is not None):
        raise ArgumentError("Give one of these to plan for: files; size= with row=; or shape=.")
    if sources:
        options = {**options, "shape": shape, "unpack": for_several_arrays(unpack)}
        arrays, n_values, calls, left_out = _opened(sources, dtype, options)
    else:
        Options(**options).refuse("key field axis split strict stored_dtype offset", "No file is given")
        arrays, n_values, calls, left_out = [_imagined(size, row, shape, dtype)], [], [None], []
    batch_size = None if batch_size is None else whole_number(batch_size, "batch_size", 1)
    card = _card(memory, device)
    reserved = None if reserve is None else _reserved_bytes(reserve, card)
    sizes = plan_sizes(arrays, card, batch_size, reserved, n_values)
    narrower = plan_sizes([array.narrower for array in arrays], card, batch_size, reserved, n_values)
    pool = card.free_bytes - max(_LEAST_OUTSIDE_THE_POOL, card.total_bytes // 20)
    pool = pool // MiB if pool >= max(sizes.slab_bytes, 2 * MiB) else 0  # 0 grows on demand, and 1 would mean all
    return Plan(
        **vars(sizes),
        device=card.name,
        arrays=tuple(arrays),
        host_bytes=min(settings.host_memory(), 2 * sizes.dataset_bytes),
        narrower_bytes=narrower.dataset_bytes,
        narrower_n_slabs=narrower.n_slabs,
        theano_flags=f"gpuarray.preallocate={pool}",
        code=_code(arrays, calls, sizes, bool(options.get("storage_options"))),
        left_out=tuple(dict.fromkeys(left_out)),
        _n_allocations=n_allocations(arrays, n_values, card),
        _reserve=reserve,
        _is_data_in_binary=_is_binary(size, memory, reserve),
        _is_card_in_binary=_is_binary(memory, reserve, size),
    )


def _reserved_bytes(reserve: Size, card: Card) -> int:
    if re.fullmatch(r"0(\.0)? ?[A-Za-z%]*", str(reserve)):  # no other size may be nothing
        return 0
    if (nbytes := parse_size(reserve, "reserve", card.free_bytes)) >= card.free_bytes:
        raise ArgumentError(f"reserve={reserve!r} leaves nothing of the {card.free_bytes:,} free bytes. Lower it.")
    return nbytes


def _is_binary(*sizes: Size | None) -> bool:
    """Whether the first of these sizes that has a unit counts in powers of 1024. True if none has one."""
    units = (re.search(r"[kmgtp](i?)", each.lower()) for each in sizes if isinstance(each, str))
    return next((bool(unit[1]) for unit in units if unit), True)


def _require_unit(name: str, size: Size | None) -> None:
    if not isinstance(size, str) or not re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*", size):
        return
    if 0 < (number := float(size)) < _FEWEST_BYTES:
        meant = f"{number:g}{'GB' if number < 500 else 'MiB'}"  # nvidia-smi counts in MiB
        meant = f"{number:.0%}" if number < 1 and name != "size" else meant
        raise ArgumentError(f"{name}={size.strip()} has no unit, and so counts bytes. Did you mean {meant}?")


def _imagined(size: Size | None, row: Shape | None, shape: Shape | None, dtype: DTypeLike | None) -> Array:
    """The array of data that doesn't exist yet."""
    name = numeric_dtype(dtype or "float32").name
    if size is None:
        return Array("data", parse_shape(shape), name)
    one = Array("data", (1, *parse_shape(row, "row")), name)
    if not (n_rows := parse_size(size, "size") // one.row_bytes):
        raise ArgumentError(f"size={size!r} is less than one row, which takes {format_size(one.row_bytes)} in {name}.")
    return one._replace(shape=(n_rows, *one.shape[1:]))


def _opened(
    sources: tuple[object, ...], dtype: DTypeLike | None, options: dict[str, Any]
) -> tuple[list[Array], list[int], list[str | None], list[str]]:
    """The arrays, the number of values under each that is windows, the arguments that load each, and keys left out."""
    from gpuslab.device.windows import shapes_to_keep
    from gpuslab.sources.wrappers.unpacking import is_unpacked

    if options["shape"] is not None and options.get("stored_dtype") is None:
        raise ArgumentError("Give either files or a shape to plan for. A file of bare values needs stored_dtype= too.")
    views: list[View] = []
    places, calls, left_out = [], [], []
    for each in sources:
        source, found, others = _arrays_of(each, options)
        views += found.values()
        places += [(source, key) for key in found]
        left_out += others
    largest = max(range(len(views)), key=lambda k: views[k].nbytes)
    views[largest] = views[largest] if dtype is None else views[largest].astype(dtype)
    for k, ((source, key), view) in enumerate(zip(places, views)):
        given = {**options, "unpack": options["unpack"] and (is_unpacked(view.source) or None), "storage_options": None}
        given["key"] = key
        given["dtype"] = view.dtype.name if k == largest and dtype is not None else None
        calls.append(_arguments(source, given))
    arrays = [Array(view.source.name, view.shape, view.narrowest().dtype.name) for view in views]
    return arrays, [sum(map(math.prod, shapes_to_keep(view))) for view in views], calls, left_out


def _arrays_of(source: object, options: dict[str, Any]) -> tuple[object, dict[str | None, View], list[str]]:
    """The source to load by key, its arrays to plan by key with the largest first, and its other keys."""
    from gpuslab.array.contents import arrays_in
    from gpuslab.array.opening import open_view
    from gpuslab.sources.opening.detect import files_and_keys
    from gpuslab.sources.opening.members import is_text, read_scalar

    try:
        return source, {options.get("key"): open_view(source, passes_over_text=False, **options)}, []
    except ArrayKeyError as error:
        if not (error.choices and _paths(source)):
            raise
    found, (files, groups) = arrays_in(source, options), files_and_keys(_paths(source), options.get("key"))
    by_rows: dict[int, dict[str | None, View]] = {}
    for key, view in found.items():
        member = Options(key, storage_options=options.get("storage_options"))
        if isinstance(view, View):
            by_rows.setdefault(view.shape[0], {})[key] = view
        elif isinstance(view, Exception) and not (is_text(files, member) or read_scalar(files, member)):
            # It may be the largest.
            raise UnreadableError(f"{view} To plan for other arrays of this file, name each as PATH:/KEY.") from view
    if not by_rows:
        raise ArgumentError(f"{without_secrets(files[0])} has no array of numbers to plan for.")
    chosen = max(by_rows.values(), key=lambda views: sum(view.nbytes for view in views.values()))
    chosen = dict(sorted(chosen.items(), key=lambda item: -item[1].nbytes))
    if groups != {None}:  # a name with a group takes no key
        source = files[0] if len(files) == 1 else files
    return source, chosen, [str(key) for key in found if key not in chosen]


def _paths(source: object) -> list[Any]:
    """The source's paths, or none if it isn't in files."""
    paths = list(source) if isinstance(source, (list, tuple)) else [source]
    return paths if all(map(is_path, paths)) else []


def _arguments(source: object, options: dict[str, Any]) -> str | None:
    """The text of `load`'s arguments for a source, or None if it isn't in files."""
    if not (paths := _paths(source)):
        return None
    names = [without_secrets(os.fsdecode(path)) for path in paths]
    options = {**options, "stored_dtype": options.get("stored_dtype") and np.dtype(options["stored_dtype"]).str}
    named = (f", {name}={value!r}" for name, value in options.items() if value or (name, value) == ("unpack", False))
    return repr(names[0] if is_path(source) else names) + "".join(named)


def _card(memory: Size | None, device: str | int | None) -> Card:
    if memory is not None and percentage(memory) is None:
        return Card("the card", *[parse_size(memory, "memory")] * 2)
    from gpuslab.device.lookup import live_card

    card = live_card(device)
    return card if memory is None else card._replace(free_bytes=parse_size(memory, "memory", card.free_bytes))


def _code(arrays: list[Array], calls: list[str | None], sizes: Sizes, has_storage_options: bool) -> str:
    names = ["x", "y", *(f"x{number}" for number in range(3, len(calls) + 1))][: len(calls)]
    lines = ["import gpuslab" if all(calls) else "import gpuslab, numpy"]
    lines.append(f"gpuslab.configure(memory={sizes.budget_bytes:_})")
    for name, array, call in zip(names, arrays, calls):
        if call is None:
            zero = f"numpy.zeros((), {array.dtype!r})"
            lines.append(f"data = numpy.broadcast_to({zero}, {array.shape})  # or yours")
        lines.append(
            f"{name} = gpuslab.load({call or 'data'})" + ("  # add your storage_options" if has_storage_options else "")
        )
    if sizes.batch_size and sizes.max_batch_size and len({array.shape[0] for array in arrays}) == 1:
        size = min(sizes.batch_size, sizes.max_batch_size)
        lines.append(f"feed = gpuslab.Feed({', '.join(names)}, batch_size={size})")
    return "\n".join(lines)
