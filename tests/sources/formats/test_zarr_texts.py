"""Zarr's vectors of text go through the same codecs, shards and checks as its numbers."""

import json
import os

import google_crc32c
import numcodecs
import numpy as np
import pytest

import gpuslab
from gpuslab import GpuslabError
from tests.support import LITTLE, codec
from tests.support.zarr_files import ZSTD, sharded

WORDS = [f"{'é猫' * (n % 3)}{n:03}" for n in range(200)]
VLEN = codec("vlen-utf8")


def of_any_length(words):
    return bytes(numcodecs.VLenUTF8().encode(np.array(words, object)))


def write_format_2(folder, compressor):
    """Two chunks, and a third that is absent."""
    metadata = {"zarr_format": 2, "shape": [203], "chunks": [100], "dtype": "|O", "order": "C"}
    metadata.update(fill_value=0, filters=[{"id": "vlen-utf8"}], compressor=compressor.get_config())
    (folder / ".zarray").write_text(json.dumps(metadata))
    for number in range(2):
        (folder / str(number)).write_bytes(compressor.encode(of_any_length(WORDS[100 * number :][:100])))
    return folder


def write_format_3(folder, data_type, codecs, chunk, fill_value=""):
    """One chunk or shard of 200 entries, and a second that is absent."""
    metadata = {"zarr_format": 3, "node_type": "array", "shape": [203], "data_type": data_type, "codecs": codecs}
    metadata.update(chunk_grid=codec("regular", chunk_shape=[200]), chunk_key_encoding={"name": "default"})
    (folder / "zarr.json").write_text(json.dumps({**metadata, "fill_value": fill_value}))
    (folder / "c").mkdir()
    (folder / "c/0").write_bytes(chunk)
    return folder


def shard_of(chunks):
    lengths = np.array(list(map(len, chunks)))
    index = np.column_stack([lengths.cumsum() - lengths, lengths]).astype("<u8").tobytes()
    return b"".join(chunks) + index + google_crc32c.value(index).to_bytes(4, "little")


SHARD = shard_of([of_any_length(WORDS[at : at + 50]) for at in range(0, 200, 50)])
UTF32 = codec("fixed_length_utf32", length_bytes=40)
FORMAT_3 = {
    "string": ("string", [VLEN, ZSTD], numcodecs.Zstd().encode(of_any_length(WORDS))),
    "sharded": ("string", [sharded([50], [VLEN])], SHARD),
    "utf32": (UTF32, [LITTLE], np.array(WORDS, "<U10").tobytes()),
    "utf32, big-endian": (UTF32, [codec("bytes", endian="big")], np.array(WORDS, ">U10").tobytes()),
}
COMPRESSORS = [numcodecs.Blosc(), numcodecs.Zlib(), numcodecs.Zstd(), numcodecs.LZMA(format=2, preset=0)]


@pytest.mark.parametrize("kind", FORMAT_3)
def test_format_3(tmp_path, kind):
    words = gpuslab.open(write_format_3(tmp_path, *FORMAT_3[kind], fill_value="none"))
    assert list(words) == [*WORDS, "none", "none", "none"]
    assert list(words[[151, 3, 202]]) == [WORDS[151], WORDS[3], "none"]


def test_format_3_has_the_fill_value_of_bytes_in_base64(tmp_path):
    stored = np.char.encode(WORDS).astype("S20").tobytes()
    path = write_format_3(tmp_path, codec("null_terminated_bytes", length_bytes=20), ["bytes"], stored, "bm9uZQ==")
    assert list(gpuslab.open(path)) == [*WORDS, "none", "none", "none"]


@pytest.mark.parametrize("compressor", COMPRESSORS, ids=lambda each: each.codec_id)
def test_a_truncated_chunk(tmp_path, compressor):
    path = write_format_2(tmp_path, compressor)
    assert list(gpuslab.open(path)) == [*WORDS, "", "", ""]
    os.truncate(path / "1", (path / "1").stat().st_size - 5)
    with pytest.raises(GpuslabError, match=f"chunk .* of {path}"):
        gpuslab.open(path)[199]


def test_a_shards_index_is_checked(tmp_path):
    swapped = SHARD[:-68] + SHARD[-52:-36] + SHARD[-68:-52] + SHARD[-36:]
    with pytest.raises(GpuslabError, match="checksum"):
        gpuslab.open(write_format_3(tmp_path, *FORMAT_3["sharded"][:2], swapped))[0]
