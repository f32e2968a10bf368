"""Zarr's codecs in every order that the format allows, and chunks that claim more than belongs in them."""

import bz2
import gzip
import importlib.metadata
import importlib.util
import json
import lzma
import shutil
import tempfile
import tracemalloc
import zipfile
import zlib
from pathlib import Path

import google_crc32c
import numcodecs
import numpy as np
import pytest
import tensorstore
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from packaging.version import Version

import gpuslab
from gpuslab import GpuslabError
from tests.support import BLOSC, LITTLE, WRITES_SHARDS, assert_same, codec, examples, sample, write_zarr2, write_zarr3
from tests.support.zarr_files import CRC, GZIP, ZSTD, edit, needs_shards, sharded

X = sample((40, 6))
ENCODERS = {
    "crc32c": lambda data: data + google_crc32c.value(data).to_bytes(4, "little"),
    "gzip": gzip.compress,
    "zstd": numcodecs.Zstd().encode,
    "blosc": numcodecs.Blosc().encode,
}
# tensorstore 0.1.78 fails, or loses values, where the transposes before shards add up to a cycle of three axes.
CYCLES_AXES_OF_SHARDS = Version(importlib.metadata.version("tensorstore")) >= Version("0.1.87")
needs_zarr_3 = pytest.mark.skipif(zarr.__version__ < "3", reason="only zarr 3 writes them")


def append_codecs(path, codecs):
    """tensorstore writes no codec after a shard."""
    edit(path / "zarr.json", codecs=[*json.loads((path / "zarr.json").read_text())["codecs"], *codecs])
    for file in path.rglob("*"):
        for each in codecs if file.is_file() and file.name != "zarr.json" else ():
            file.write_bytes(ENCODERS[each["name"]](file.read_bytes()))


def transposes(rank):
    return st.lists(st.permutations(range(rank)).map(lambda order: codec("transpose", order=order)), max_size=2)


ENDIANS = st.sampled_from([LITTLE, codec("bytes", endian="big")])
ON_BYTES = st.lists(st.sampled_from([GZIP, ZSTD, CRC, BLOSC]), max_size=2)


@st.composite
def pipelines(draw, rank, depth):
    """Codecs, and the shape of the chunk that they take."""
    if depth:
        inner, chunks = draw(pipelines(rank, depth - 1))
        index = [*draw(transposes(rank + 1)), draw(ENDIANS), *[CRC] * draw(st.integers(0, 2))]
        codecs = [sharded(chunks, inner, index_codecs=index, index_location=draw(st.sampled_from(["start", "end"])))]
        shape = [length * draw(st.integers(1, 3)) for length in chunks]
    else:
        codecs, shape = [draw(ENDIANS), *draw(ON_BYTES)], [draw(st.integers(1, 4)) for _ in range(rank)]
    before = draw(transposes(rank))
    if depth and not CYCLES_AXES_OF_SHARDS:
        before = [codec("transpose", order=list(range(rank))[::-1])] * bool(before)
    for each in before:
        codecs, shape = [each, *codecs], [shape[each["configuration"]["order"].index(k)] for k in range(rank)]
    return codecs, shape


FILLS = {
    "bool": [False, True],
    "int8": [0, -128],
    "uint16": [0, 258],
    "int64": [0, -(2**63) + 1],
    "uint64": [2**64 - 2],
    "float16": ["NaN", 0.1],
    "float32": [0, -0.0, "0x7fc00001", "-Infinity"],
    "float64": ["NaN", 1e-300],
    "complex64": [["NaN", 2], [1.5, "0x7fc00001"]],
}


@settings(max_examples=examples(240))
@given(st.data())
def test_drawn_pipelines_read_as_tensorstore_reads_them(data):
    draw, folder = data.draw, tempfile.TemporaryDirectory()
    rank, depth = draw(st.integers(1, 3)), draw(st.integers(0, 2 * WRITES_SHARDS))
    (codecs, chunks), dtype = draw(pipelines(rank, depth)), draw(st.sampled_from(list(FILLS)))
    shape = [draw(st.integers(1, min(3 * length, 14))) for length in chunks]
    keys = codec(draw(st.sampled_from(["default", "v2"])), separator=draw(st.sampled_from("./")))
    metadata = {"shape": shape, "data_type": dtype, "codecs": codecs, "chunk_key_encoding": keys}
    metadata.update(chunk_grid=codec("regular", chunk_shape=chunks), fill_value=draw(st.sampled_from(FILLS[dtype])))
    with folder:
        path = Path(folder.name, "x.zarr")
        spec = {"driver": "zarr3", "kvstore": f"file://{path}", "metadata": metadata}
        oracle = tensorstore.open(spec, create=True, context=tensorstore.Context({"file_io_sync": False})).result()
        starts = [draw(st.sampled_from([0, n // 2, n - 1])) for n in shape]
        written = tuple(slice(start, draw(st.sampled_from([n, start + 1]))) for start, n in zip(starts, shape))
        oracle[written] = np.ones(shape, dtype)[written] if dtype == "bool" else sample(shape, dtype)[written] + 1
        expected = oracle.read().result()
        after = draw(ON_BYTES) if depth else []
        append_codecs(path, after)
        if draw(st.booleans()):
            path = shutil.make_archive(str(path), "zip", path)

        array = gpuslab.open(path)
        assert_same(array, expected)
        assert np.asarray(array).tobytes() == expected.tobytes()  # a NaN's payload, and the sign of zero
        assert_same(
            array[::-2, ..., -1:] if rank > 1 else array[[-1, 0]],
            expected[::-2, ..., -1:] if rank > 1 else expected[[-1, 0]],
        )
        if dtype != "bool":  # whose values may be the fill value
            smallest = oracle.chunk_layout.read_chunk.shape if depth < 2 else None
            [entry] = gpuslab.info(str(path), stats=False).arrays
            assert after or smallest in (None, entry.chunks)
            declared = np.prod([-(-n // size) for n, size in zip(shape, entry.chunks)])
            stored = np.prod([(s.stop - 1) // size - s.start // size + 1 for s, size in zip(written, entry.chunks)])
            assert entry.absent_chunks == declared - stored


@needs_zarr_3
@pytest.mark.filterwarnings("ignore")
@settings(max_examples=examples(160))
@given(st.data())
def test_drawn_filters_read_as_zarr_reads_them(data):
    from zarr.codecs import BytesCodec, Crc32cCodec, ShardingCodec, TransposeCodec
    from zarr.codecs import numcodecs as wrapped

    draw, dtype = data.draw, data.draw(st.sampled_from(["float32", "bool"]))
    filters = [
        wrapped.Delta(dtype="f4"),
        wrapped.BitRound(keepbits=4),
        wrapped.Quantize(digits=1, dtype="f4"),
        wrapped.AsType(encode_dtype="f8", decode_dtype="f4"),
        wrapped.FixedScaleOffset(offset=1, scale=2, dtype="f4", astype="i2"),
    ]
    others = [wrapped.LZ4(), wrapped.BZ2(), wrapped.LZMA(preset=0), wrapped.Zlib(), wrapped.Adler32(), Crc32cCodec()]
    others += [wrapped.CRC32C(location="start"), wrapped.Fletcher32(), wrapped.Zstd()]
    before = [TransposeCodec(order=(1, 0))] * draw(st.integers(0, 1))
    before += draw(st.lists(st.sampled_from(filters if dtype != "bool" else [wrapped.PackBits()]), max_size=1))
    codecs = [BytesCodec(endian=draw(st.sampled_from(["little", "big"])))]
    if importlib.util.find_spec("pcodec") and dtype != "bool" and draw(st.booleans()):
        codecs = [wrapped.PCodec()]
    for chunks in [(2, 1), (4, 2)][: draw(st.integers(0, 2 * (dtype != "bool")))]:
        inner = [*codecs, *draw(st.lists(st.sampled_from(others), max_size=1))]
        codecs = [ShardingCodec(chunk_shape=chunks, codecs=inner)]
    before = draw(st.permutations(before)) if dtype != "bool" else before
    codecs = [*before, *codecs, *draw(st.lists(st.sampled_from(others), max_size=2))]
    with tempfile.TemporaryDirectory() as path:
        oracle = zarr.create((11, 6), chunks=(8, 4), dtype=dtype, fill_value=dtype != "bool", codecs=codecs, store=path)
        oracle[3:, :3] = sample((8, 3), dtype)
        assert_same(gpuslab.open(path), zarr.open_array(path)[...])


@needs_shards
def test_strict_looks_into_a_shard_that_is_read_whole(tmp_path):
    data = X[:30] + 1  # the shard's last chunks lie beyond the edge
    codecs = [codec("transpose", order=[1, 0]), sharded([3, 10])]
    append_codecs(path := write_zarr3(tmp_path, data, (40, 6), codecs), [GZIP])
    assert_same(gpuslab.open(path, strict=True), data)
    data[20:, 3:] = 0
    append_codecs(path := write_zarr3(tmp_path / "other", data, (40, 6), codecs), [GZIP])
    with pytest.raises(GpuslabError, match="absent"):
        np.asarray(gpuslab.open(path, strict=True))


def one_chunk(folder, format, names, stored):
    """X, as a store whose only chunk is `stored`."""
    if format == 2:
        path = write_zarr2(folder, X, chunks=X.shape)
        edit(path / ".zarray", filters=[{"id": name} for name in names[:-1]], compressor={"id": names[-1]})
    else:
        path = write_zarr3(folder, X, X.shape, [LITTLE])
        first = [] if names[0] in ("pcodec", "zfpy") else ["bytes"]
        edit(path / "zarr.json", codecs=[*first, *(n if n in ENCODERS else f"numcodecs.{n}" for n in names)])
    (path / ("0.0" if format == 2 else "c/0/0")).write_bytes(stored)
    return path


def unsized_frame(data, zero_blocks=0):
    """A zstd frame that doesn't say its size, as a streaming writer makes it: runs of 128 KiB zeros, then `data`."""
    runs = ((2**17 << 3 | 2).to_bytes(3, "little") + b"\0") * zero_blocks
    return b"\x28\xb5\x2f\xfd\x00\x58" + runs + (len(data) << 3 | 1).to_bytes(3, "little") + data


SKIPPABLE = b"\x53\x2a\x4d\x18\x03\0\0\0abc"
RAW = X.tobytes()
FRAMES = {
    "no size": (["zstd"], unsized_frame(RAW)),
    "two frames": (["zstd"], ENCODERS["zstd"](RAW[:99]) + ENCODERS["zstd"](RAW[99:])),
    "all kinds": (["zstd"], SKIPPABLE + unsized_frame(RAW[:7]) + SKIPPABLE + ENCODERS["zstd"](RAW[7:]) + SKIPPABLE),
    "skippable last": (["zstd"], ENCODERS["zstd"](RAW) + SKIPPABLE),
    "in a chain": (["gzip", "zstd"], unsized_frame(gzip.compress(RAW))),
    "gzip members": (["gzip"], gzip.compress(RAW[:99]) + bytes(5) + gzip.compress(RAW[99:]) + bytes(3)),
    "bz2 streams": (["bz2"], bz2.compress(RAW[:99]) + bz2.compress(RAW[99:])),
    "lzma streams": (["lzma"], lzma.compress(RAW[:99], preset=0) + lzma.compress(RAW[99:], preset=0)),
    "zlib": (["zlib"], zlib.compress(RAW)),
    "lz4": (["lz4"], numcodecs.LZ4().encode(RAW)),
}


@pytest.mark.parametrize("format", [2, 3])
@pytest.mark.parametrize("case", FRAMES)
def test_frames_and_streams(tmp_path, format, case):
    names, stored = FRAMES[case]
    array = gpuslab.open(one_chunk(tmp_path, format, names, stored))
    assert_same(array, X)
    assert_same(array[3:5, 1:], X[3:5, 1:])
    for damaged in (stored[:-4], stored + stored)[: 1 if case == "zlib" else 2]:
        with pytest.raises(GpuslabError, match="rows 0 to 39"):
            np.asarray(gpuslab.open(one_chunk(tmp_path / str(len(damaged)), format, names, damaged)))


def test_a_frame_without_a_size_that_is_short(tmp_path):
    with pytest.raises(GpuslabError, match="956 bytes where 960"):
        np.asarray(gpuslab.open(one_chunk(tmp_path, 3, ["zstd"], unsized_frame(RAW[:-4]))))


@pytest.mark.parametrize("format", [2, 3])
@pytest.mark.parametrize("name", ["pcodec", "zfpy"])
def test_codecs_that_need_a_package(tmp_path, format, name):
    if not importlib.util.find_spec(name):
        with pytest.raises(ImportError, match=f"pip install {name}"):
            gpuslab.open(one_chunk(tmp_path, format, [name], b""))
        return
    encode = numcodecs.get_codec({"id": name}).encode
    assert_same(gpuslab.open(one_chunk(tmp_path, format, [name], encode(X))), X)
    for k, damaged in enumerate(
        [encode(X)[:-16], encode(X[1:]), encode(sample((41, 6))), encode(np.zeros(10**7, "f4"))]
    ):
        assert (
            peak_while_refused(one_chunk(tmp_path / str(k), format, [name], damaged), "rows 0 to 39") < BOMB_BYTES / 2
        )


BOMB_BYTES = 2**25


def peak_while_refused(path, message):
    tracemalloc.start()
    try:
        with pytest.raises(GpuslabError, match=message):
            np.asarray(gpuslab.open(path))
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def bomb(name):
    if name == "unsized":
        return unsized_frame(b"", BOMB_BYTES // 2**17)
    if name in ("bz2", "lzma"):  # which are slow to write
        return numcodecs.get_codec({"id": name}).encode(bytes(BOMB_BYTES // 64)) * 64
    return numcodecs.get_codec({"id": name}).encode(bytes(BOMB_BYTES))


@pytest.mark.parametrize("name", ["gzip", "zlib", "zstd", "unsized", "blosc", "lz4", "bz2", "lzma"])
def test_a_chunk_that_inflates_too_far(tmp_path, name):
    stored, name = bomb(name), name.replace("unsized", "zstd")
    for k, (format, names) in enumerate([(2, [name]), (3, [name]), (2, ["shuffle", name]), (3, ["gzip", name])]):
        path = one_chunk(tmp_path / str(k), format, names, stored)
        assert peak_while_refused(path, "more than the .* bytes that belong") < BOMB_BYTES * 0.6


def test_filters_dont_lift_the_bound(tmp_path):
    path = write_zarr2(tmp_path, X)
    widen = {"id": "astype", "encode_dtype": "f8", "decode_dtype": "u1"}
    for filters in ([widen] * 9, [{**widen, "decode_dtype": "S9999999"}], [{**widen, "encode_dtype": "S9999999"}]):
        edit(path / ".zarray", filters=filters)
        with pytest.raises(GpuslabError, match="can't be read"):
            gpuslab.open(path)


@pytest.mark.parametrize("member, nbytes", [("0.0", BOMB_BYTES * 2), (".zarray", BOMB_BYTES * 5)])
def test_a_zip_member_that_inflates_too_far(tmp_path, member, nbytes):
    gpuslab.configure(host_memory="64MiB")
    path = write_zarr2(tmp_path, X, chunks=X.shape)
    with zipfile.ZipFile(tmp_path / "x.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name in {"0.0", ".zarray"} - {member}:
            archive.write(path / name, name)
        with archive.open(member, "w") as file:
            file.writelines([bytes(2**20)] * (nbytes >> 20))
    assert peak_while_refused(tmp_path / "x.zip", "more than") < nbytes * 0.6


@needs_shards
@pytest.mark.parametrize("entry", [(0, 2**40), (2**64 - 1, 240), (2**64 - 8, 240), (0, 0), (400, 240)])
def test_a_nested_index_that_points_astray(tmp_path, entry):
    inner = sharded([10, 6], index_codecs=[LITTLE])
    path = write_zarr3(tmp_path, X + 1, X.shape, [sharded([20, 6], [inner])])
    with open(path / "c/0/0", "r+b") as file:
        file.seek(480)
        file.write(np.array(entry, "<u8").tobytes())
    with pytest.raises(GpuslabError, match="index is damaged"):
        np.asarray(gpuslab.open(path)[:10])
