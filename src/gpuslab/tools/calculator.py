"""`gpuslab.plan`: will this data fit that card, and in what pieces."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, Mapping

from gpuslab.common import settings
from gpuslab.common.arguments import whole_number
from gpuslab.common.shown import Shown
from gpuslab.common.sizes import MiB, Size, parse_shape, parse_size, percentage
from gpuslab.errors import ArgumentError
from gpuslab.pickles import stable_name
from gpuslab.planning.plan import Array, Card, Sizes, plan_sizes
from gpuslab.sources.names import is_path, without_secrets
from gpuslab.sources.options import WHERE_PACKED
from gpuslab.sources.view import numeric_dtype

_LEAST_OUTSIDE_THE_POOL = 256 * MiB  # for the CUDA context, cuBLAS and kernels


@stable_name
@dataclasses.dataclass(frozen=True, repr=False)
class Plan(Sizes, Shown):
    __doc__ = f"""What `plan` worked out. Its attributes are the keys of `gpuslab plan --json`.

    {Sizes.__doc__}    device, arrays: The card's name; each array's name, shape and dtype.
    host_bytes: The most RAM that reading takes, beside the program's own.
    narrower_bytes, narrower_n_slabs: As `dataset_bytes` and `n_slabs`, with each array in the next narrower dtype.
    theano_flags, code: The setting and the lines of Python that carry the plan out.
    """

    device: str
    arrays: tuple[Array, ...]
    host_bytes: int
    narrower_bytes: int
    narrower_n_slabs: int
    theano_flags: str
    code: str


def plan(
    *sources: Any,
    shape: Any = None,
    dtype: Any = None,
    batch_size: int | None = None,
    memory: Size | None = None,
    reserve: Size | None = None,
    device: str | int | None = None,
    unpack: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> Plan:
    """Work the slab out from metadata. Needs neither Theano nor a GPU.

    Args:
        sources: Anything that `open` takes.
        shape: Of data that doesn't exist yet, as a tuple or as text ("34126x187500").
        dtype: That of `shape` (float32 by default), or else what the largest source is loaded as.
        batch_size: Rows in a batch.
        memory: The card's free memory, or a percentage of the live card's. Default: all that the live card has free.
        reserve: The part of that to leave to the model, as a size or a percentage. Default: the loader's headroom.
        device: The live card, as Theano names it ("cuda1", "opencl0:0", "cpu"). Default: as in THEANO_FLAGS or
            .theanorc.
        unpack: As for `open`, in the sources that are packed.
        storage_options: For fsspec, with a URL.

    >>> plan = gpuslab.plan(shape=(34126, 187500), memory="4GiB", batch_size=128)
    >>> plan.fits, plan.batches_per_slab
    (False, 32)
    """
    arrays, n_values, calls = _arrays(sources, shape, dtype, unpack, storage_options)
    batch_size = None if batch_size is None else whole_number(batch_size, "batch_size", 1)
    card = _card(memory, device)
    reserved = (
        None if reserve is None else 0 if reserve in (0, "0", "0%") else parse_size(reserve, "reserve", card.free_bytes)
    )
    if reserved is not None and reserved >= card.free_bytes:
        raise ArgumentError(f"reserve={reserve!r} leaves nothing of the {card.free_bytes:,} free bytes. Lower it.")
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
        code=_code(calls, sizes),
    )


def _arrays(
    sources: tuple[Any, ...], shape: Any, dtype: Any, unpack: bool, storage_options: Any
) -> tuple[list[Array], list[int], list[str]]:
    """With the sizes of the sources of those that are windows, and the arguments that load each."""
    if bool(sources) == (shape is not None):
        raise ArgumentError("Give either files or a shape to plan for.")
    if shape is not None:
        return [Array("data", parse_shape(shape), numeric_dtype(dtype or "float32").name)], [], ["data"]
    from gpuslab.device.window_slab import shapes_to_keep
    from gpuslab.loader.opening import open_view
    from gpuslab.sources.unpacking import is_unpacked

    views = [open_view(source, unpack=unpack and WHERE_PACKED, storage_options=storage_options) for source in sources]
    calls = [repr(without_secrets(str(source))) if is_path(source) else "data" for source in sources]
    calls = [call + ", unpack=True" * bool(unpack and is_unpacked(view.source)) for call, view in zip(calls, views)]
    if dtype is not None:
        largest = max(range(len(views)), key=lambda k: views[k].nbytes)
        views[largest] = views[largest].astype(dtype)
        calls[largest] += f", dtype={views[largest].dtype.name!r}"
    arrays = [Array(view.source.name, view.shape, view.narrowest().dtype.name) for view in views]
    return arrays, [sum(map(math.prod, shapes_to_keep(view))) for view in views], calls


def _card(memory: Size | None, device: str | int | None) -> Card:
    if memory is not None and percentage(memory) is None:
        return Card("the card", *[parse_size(memory, "memory")] * 2)
    from gpuslab.device.lookup import live_card

    card = live_card(device)
    return card if memory is None else card._replace(free_bytes=parse_size(memory, "memory", card.free_bytes))


def _code(calls: list[str], sizes: Sizes) -> str:
    names = ["x", "y", *(f"x{number}" for number in range(3, len(calls) + 1))][: len(calls)]
    lines = [f"gpuslab.configure(memory={sizes.budget_bytes:_})"]
    lines += [f"{name} = gpuslab.load({call})" for name, call in zip(names, calls)]
    if sizes.batch_size and sizes.max_batch_size:
        lines.append(
            f"feed = gpuslab.Feed({', '.join(names)}, batch_size={min(sizes.batch_size, sizes.max_batch_size)})"
        )
    return "\n".join(lines)
