"""From the list of codecs in a Zarr array's metadata to the decoder of its chunks."""

from __future__ import annotations

import math
from typing import Any, Dict, Sequence, Tuple

import numpy as np

from gpuslab.sources.formats.zarr.chunks import ChunkDecoder, Filter, Plain, Shard, ShardIndex, Texts, Transpose
from gpuslab.sources.formats.zarr.codecs import FILTERS, SERIALISERS, TEXT_CODECS, Codec, codec_for
from gpuslab.sources.formats.zarr.compressors import Size
from gpuslab.sources.formats.zarr.extensions import NUMCODECS, named_codecs

Named = Tuple[str, Dict[str, Any]]  # a codec's name and configuration

SHARDING = "sharding_indexed"
_MOST_WIDENING = 16  # from a byte to a complex128


def lengths(values: Sequence[int], least: int, rank: int | None = None) -> tuple[int, ...]:
    if rank not in (None, len(values)) or not all(type(value) is int and value >= least for value in values):
        raise ValueError(f"{values} is not a valid shape")
    return tuple(values)


def format_2_decoder(codecs: Sequence[Named], dtype: np.dtype, shape: tuple[int, ...], order: str) -> ChunkDecoder:
    step = {"C": 1, "F": -1}[order]
    on_arrays = [Transpose(tuple(range(len(shape)))[::-1])] if step < 0 else []
    packing: Plain | Texts = Plain(dtype, shape[::step])
    if dtype.kind == "O":  # the first codec is one of `TEXT_CODECS`
        packing, codecs = Texts(shape[::step]), codecs[1:]
    return ChunkDecoder(shape, on_arrays, packing, _chain(codecs, packing.stored_size, dtype))


def format_3_decoder(
    codecs: Sequence[Named], shape: tuple[int, ...], fill_value: np.ndarray
) -> tuple[list[ShardIndex], ChunkDecoder]:
    """The indexes that lead to a chunk, outermost first, and its decoder.

    A shard with a filter before it or a codec after it can't be read in parts, and so is itself the chunk.
    """
    codecs, indexes = _simplified(codecs, len(shape)), []
    while [name for name, _ in codecs] == [SHARDING]:
        index, shape = _shard_index(codecs[0][1], shape)
        indexes.append(index)
        codecs = _simplified(named_codecs(codecs[0][1]["codecs"]), len(shape))
    return indexes, _decoder(codecs, shape, fill_value)


def _simplified(codecs: Sequence[Named], rank: int) -> list[Named]:
    """The codecs less bitround, which leaves nothing to undo, and with the transposes before a shard moved into it."""
    codecs = [codec for codec in codecs if codec[0] not in ("bitround", f"{NUMCODECS}bitround")]
    names = [name for name, _ in codecs]
    at = names.index(SHARDING) if SHARDING in names else 0
    if not at or set(names[:at]) != {"transpose"}:
        return codecs
    sharding = codecs[at][1]
    for _, configuration in reversed(codecs[:at]):
        order, inner = _order(configuration, rank), lengths(sharding["chunk_shape"], 1, rank)
        sharding = {
            **sharding,
            "chunk_shape": [inner[order.index(axis)] for axis in range(rank)],
            "codecs": [_transposing(order), *sharding["codecs"]],
            "index_codecs": [_transposing((*order, rank)), *sharding["index_codecs"]],
        }
    return [(SHARDING, sharding), *codecs[at + 1 :]]


def _transposing(order: Sequence[int]) -> dict[str, Any]:
    return {"name": "transpose", "configuration": {"order": order}}


def _order(configuration: dict[str, Any], rank: int) -> tuple[int, ...]:
    order = tuple(configuration["order"])
    if any(type(axis) is not int for axis in order) or sorted(order) != list(range(rank)):
        raise ValueError(f"{configuration['order']} is not an order of {rank} axes")
    return order


def _shard_index(configuration: dict[str, Any], shard: tuple[int, ...]) -> tuple[ShardIndex, tuple[int, ...]]:
    """A shard's index, and the shape of the chunks in the shard."""
    chunks = lengths(configuration["chunk_shape"], 1, len(shard))
    if any(outer % inner for outer, inner in zip(shard, chunks)):
        raise ValueError(f"chunks of {chunks} don't divide shards of {shard}")
    counts = tuple(outer // inner for outer, inner in zip(shard, chunks))
    decoder = _decoder(named_codecs(configuration["index_codecs"]), (*counts, 2), np.zeros((), np.uint64))
    if not decoder.stored_size.is_exact:
        raise ValueError("the index of its shards is compressed, so its end can't be found")
    return ShardIndex(counts, decoder, _choice(configuration, "index_location", "end", "start") == "end"), chunks


def _choice(configuration: dict[str, Any], field: str, default: str, other: str) -> str:
    value = default if configuration.get(field) is None else configuration[field]
    if value not in (default, other):
        raise ValueError(f"its {field} is {value!r}, and must be {default!r} or {other!r}")
    return value


def _decoder(codecs: Sequence[Named], shape: tuple[int, ...], fill_value: np.ndarray) -> ChunkDecoder:
    codecs = [(_short(name), configuration) for name, configuration in _simplified(codecs, len(shape))]
    on_arrays: list[Transpose | Filter] = []
    dtype, stored_shape = fill_value.dtype, shape
    while codecs and codecs[0][0] in ("transpose", *FILTERS):
        name, configuration = codecs.pop(0)
        if name == "transpose":
            order = _order(configuration, len(stored_shape))
            if list(order) != sorted(order):
                on_arrays.append(Transpose(order))
            stored_shape = tuple(stored_shape[axis] for axis in order)
        else:
            size = Plain(dtype, stored_shape).stored_size
            codec = codec_for(name, _with_defaults(name, configuration, dtype), size, dtype)
            _require_narrow(codec, Plain(fill_value.dtype, shape).stored_size)
            on_arrays.append(Filter(codec, dtype, stored_shape))
            dtype = dtype if codec.stored_dtype == codec.dtype else np.dtype(codec.stored_dtype).newbyteorder("=")
            count = codec.stored_size.nbytes // dtype.itemsize
            stored_shape = stored_shape if count == math.prod(stored_shape) and name != "packbits" else (count,)

    name, configuration = codecs[0] if codecs else ("", {})
    packing: Plain | Texts | Shard
    if name == SHARDING:
        index, chunks = _shard_index(configuration, stored_shape)
        fill_value = fill_value.astype(dtype)  # as zarr-python has it: filters don't apply to it
        packing = Shard(index, _decoder(named_codecs(configuration["codecs"]), chunks, fill_value), fill_value)
    elif dtype.hasobject:
        if name not in TEXT_CODECS:
            raise ValueError(f"its codec {name!r} can't turn texts of any length into bytes")
        packing = Texts(stored_shape)
    elif name == "bytes":
        is_big = _choice(configuration, "endian", "little", "big") == "big"
        packing = Plain(dtype.newbyteorder(">" if is_big else "<"), stored_shape)
    elif name in SERIALISERS:
        packing = Plain(dtype, stored_shape)
    else:
        raise ValueError(f"its codecs have {repr(name) if name else 'nothing'} where one must turn values into bytes")
    if misplaced := {name for name, _ in codecs[1:]} & {"bytes", "transpose", SHARDING}:
        raise ValueError(f"its codec {min(misplaced)!r} takes values, and is given bytes")
    on_bytes = [(name, _with_defaults(name, given, dtype)) for name, given in codecs[name not in SERIALISERS :]]
    return ChunkDecoder(shape, on_arrays, packing, _chain(on_bytes, packing.stored_size, dtype))


def _short(name: str) -> str:
    return name[len(NUMCODECS) :] if name.startswith(NUMCODECS) else name


def _with_defaults(name: str, configuration: dict[str, Any], dtype: np.dtype) -> dict[str, Any]:
    """A codec's configuration, with what it leaves out taken from the array, as zarr-python does."""
    field = {"astype": "decode_dtype", "fixedscaleoffset": "dtype", "quantize": "dtype", "shuffle": "elementsize"}
    if name not in field or configuration.get(field[name]) is not None:
        return configuration
    return {**configuration, field[name]: dtype.itemsize if name == "shuffle" else dtype.str}


def _chain(codecs: Sequence[Named], size: Size, dtype: np.dtype | None) -> list[Codec]:
    chain: list[Codec] = []
    for name, configuration in codecs:
        chain.append(codec_for(name, configuration, chain[-1].stored_size if chain else size, dtype))
        _require_narrow(chain[-1], size)
        dtype = chain[-1].stored_dtype
    return chain


def _require_narrow(codec: Codec, chunk: Size) -> None:
    """Raises if the filters widen a chunk too much, by which they could lift a decompressor's bound without end."""
    if codec.stored_dtype is not None and codec.stored_size.nbytes > _MOST_WIDENING * chunk.nbytes + 2**12:
        raise ValueError(f"its filters make a chunk more than {_MOST_WIDENING} times as large")
