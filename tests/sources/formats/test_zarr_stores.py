"""What a Zarr store's metadata declares: extensions, more chunks than exist, and shards that change."""

import json
import os
import shutil

import numpy as np
import pytest

import gpuslab
from gpuslab import GpuslabError, GpuslabWarning
from gpuslab.array import contents as info
from tests.support import (
    LITTLE,
    assert_same,
    codec,
    command_line,
    sample,
    wait_for_a_later_file_time,
    write_zarr2,
    write_zarr3,
)
from tests.support.zarr_files import GZIP, edit, needs_shards, sharded

X = sample((40, 6)) + 1
OPTIONAL = {"name": "novel", "must_understand": False}
GRID = codec("regular", chunk_shape=[10, 6])


@pytest.mark.parametrize(
    "fields",
    [
        {"novel": {"name": "novel", "must_understand": True}},
        {"novel": {"name": "novel"}},
        {"novel": {"must_understand": 0}},
        {"novel": 3},
        {"storage_transformers": ["novel"]},
        {"storage_transformers": [OPTIONAL, {"name": "novel"}]},
        {"codecs": [LITTLE, "novel"]},
        {"codecs": [{**LITTLE, "novel": 1}]},
        {"codecs": [codec("bytes", endian="little", novel=1)]},
        {"codecs": [codec("bytes", endian="novel")]},
        {"codecs": [sharded([5, 6], [LITTLE, "novel"])]},
        {"codecs": [sharded([5, 6], index_codecs=[LITTLE, "novel"])]},
        {"codecs": [sharded([5, 6], index_location="novel")]},
        {"data_type": OPTIONAL},
        {"chunk_grid": {**GRID, **OPTIONAL}},
        {"chunk_grid": codec("regular", chunk_shape=[10, 6], novel=[5, 0])},
        {"chunk_key_encoding": OPTIONAL},
        {"chunk_key_encoding": codec("default", novel=".bin")},
    ],
    ids=json.dumps,
)
def test_what_must_be_understood_is_refused_by_name(tmp_path, fields):
    edit((path := write_zarr3(tmp_path, X, (10, 6), [LITTLE])) / "zarr.json", **fields)
    with pytest.raises(GpuslabError, match="'novel'"):
        gpuslab.open(path)


@pytest.mark.parametrize(
    "fields",
    [
        {"zarr_format": 4},
        {"codecs": [codec("transpose", order=[1, 0])]},
        {"codecs": [LITTLE, LITTLE]},
        {"codecs": [sharded([5, 6], index_codecs=[LITTLE, GZIP])]},
        {"fill_value": [1, 2, 3, 4, 5, 6]},
        {"data_type": "int32", "fill_value": 1.5},
        {"data_type": "uint32", "fill_value": -1},
        {"data_type": ">f4"},
    ],
    ids=json.dumps,
)
def test_metadata_against_the_spec(tmp_path, fields):
    edit((path := write_zarr3(tmp_path, X, (10, 6), [LITTLE])) / "zarr.json", **fields)
    with pytest.raises(GpuslabError, match="can't be read"):
        gpuslab.open(path)


def test_what_may_be_ignored_is_ignored(tmp_path):
    path = write_zarr3(tmp_path, X, (10, 6), [LITTLE, GZIP, codec("crc32c")])
    edit(
        path / "zarr.json",
        novel=OPTIONAL,
        storage_transformers=[OPTIONAL],
        codecs=[OPTIONAL, {**LITTLE, "must_understand": True}, {**GZIP, "must_understand": False}, OPTIONAL, "crc32c"],
        chunk_key_encoding="default",
        data_type={"name": "float32"},
    )
    assert_same(gpuslab.open(path), X)


@pytest.mark.parametrize("group", ["", "a"])
def test_the_groups_around_an_array_count_too(tmp_path, group):
    write_zarr3(tmp_path / "a", X, (10, 6), [LITTLE])
    node = {"zarr_format": 3, "node_type": "group", "consolidated_metadata": None, "novel": OPTIONAL}
    for folder in (tmp_path, tmp_path / "a"):
        (folder / "zarr.json").write_text(json.dumps(node))
    assert_same(gpuslab.open(tmp_path), X)
    edit(tmp_path / group / "zarr.json", novel={"name": "novel"})
    for key in (None, "a/v3.zarr"):
        with pytest.raises(GpuslabError, match=f"group /{group} .*'novel'"):
            gpuslab.open(tmp_path, key)


def vast(folder, layout):
    """10^12 rows, of which the first 40 are stored."""
    if layout in "./":
        path = write_zarr2(folder, X, chunks=(1, 6), dimension_separator=layout)
    else:
        path = write_zarr3(folder, X, (16, 6), [sharded([4, 6], [sharded([1, 6])])])
    edit(path / (".zarray" if layout in "./" else "zarr.json"), shape=[10**12, 6])
    return path


@pytest.mark.timeout(120)
@pytest.mark.parametrize("layout", [".", "/", pytest.param("shards", marks=needs_shards)])
def test_info_counts_what_is_stored(tmp_path, layout):
    path = vast(tmp_path, layout)
    for stray in ("50.1", "050.0", "50.0.partial", f"{10**12}.0", "c.0.0"):
        (path / stray).write_bytes(b"?")
    for source in (path, shutil.make_archive(str(tmp_path / "x"), "zip", tmp_path, path.name)):
        [entry] = gpuslab.info(str(source), stats=True).arrays
        assert (entry.absent_chunks, entry.stats, entry.error) == (10**12 - 40, None, None)
        assert "--stats is left out" in entry.warnings[-1]


@pytest.mark.timeout(120)
def test_a_vast_store_can_be_looked_at(tmp_path):
    array = gpuslab.open(path := vast(tmp_path, "."))
    assert "1,000,000,000,000" in array._repr_html_() and str(10**12) in repr(array)
    assert_same(array.head(), X[:5])
    assert array.sample().shape == (5, 6)
    assert f"{10**12 - 40} chunks are absent" in command_line("info", path, "--stats").stdout


def test_stats_say_when_they_will_take_long(tmp_path, monkeypatch):
    monkeypatch.setattr(info, "_LONG_READ", (39, 2**30))
    with pytest.warns(GpuslabWarning, match="40 chunks"):
        [entry] = gpuslab.info(str(write_zarr2(tmp_path, X, chunks=(1, 6))), stats=True).arrays
    assert entry.stats["max"] == X.max()


@needs_shards
@pytest.mark.parametrize("codecs", [[sharded([5, 6])], [sharded([10, 6], [sharded([5, 6])])]], ids=["flat", "nested"])
@pytest.mark.parametrize("change", ["deleted", "rewritten"])
@pytest.mark.parametrize("row", [5, 10, 15, 25], ids=["stored", "absent", "absent too", "in an absent shard"])
def test_a_shard_that_changes_after_its_index_was_read(tmp_path, codecs, change, row):
    data = X * (np.arange(40) < 10)[:, None]
    array = gpuslab.open(path := write_zarr3(tmp_path, data, (20, 6), codecs))
    assert_same(array[[0, 20]], data[[0, 20]])
    wait_for_a_later_file_time()
    shutil.rmtree(path / "c")
    if change == "rewritten":
        shutil.copytree(write_zarr3(tmp_path / "new", -X, (20, 6), codecs) / "c", path / "c")
    elif row >= 20:
        return
    with pytest.raises(GpuslabError, match="open it again"):
        array[row]


def test_a_chunk_that_one_system_call_doesnt_give_whole(tmp_path, monkeypatch):
    path, pread = write_zarr2(tmp_path, X, chunks=X.shape, compressor=None), os.pread
    monkeypatch.setattr(os, "pread", lambda descriptor, count, offset: pread(descriptor, min(count, 400), offset))
    assert_same(gpuslab.open(path), X)


PACKING = {"scale_factor": 0.5}


def test_damaged_attributes_dont_leave_values_packed(tmp_path):
    (path := write_zarr2(tmp_path, X)).joinpath(".zattrs").write_text(json.dumps(PACKING)[:-1])
    with pytest.raises(GpuslabError, match=r"\.zattrs is not valid"):
        gpuslab.open(path)
    assert_same(gpuslab.open(path, unpack=False), X)


def test_a_server_that_fails_on_attributes_doesnt_leave_values_packed(tmp_path, monkeypatch):
    pytest.importorskip("s3fs")
    from tests.servers import WebServer, hurry_retries

    write_zarr2(tmp_path, X).joinpath(".zattrs").write_text(json.dumps(PACKING))
    edit(write_zarr3(tmp_path, X, (10, 6), [LITTLE]) / "zarr.json", attributes=PACKING)
    hurry_retries(monkeypatch, 0.01)
    with WebServer(tmp_path) as server:
        server.fault = lambda name: 503 if name.endswith(".zattrs") else None
        with pytest.raises(GpuslabError, match=r"\.zattrs.*503"):
            gpuslab.open(f"{server.url}/v2.zarr")
        assert_same(gpuslab.open(f"{server.url}/v3.zarr", dtype="float32"), X / 2)
