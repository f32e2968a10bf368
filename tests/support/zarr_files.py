"""Zarr codecs, and editing the metadata of a store."""

import json

import pytest

from tests.support import LITTLE, WRITES_SHARDS, codec

GZIP, ZSTD, CRC = codec("gzip", level=1), codec("zstd", level=1), codec("crc32c")
needs_shards = pytest.mark.skipif(not WRITES_SHARDS, reason="no library here writes them")


def sharded(chunks, codecs=(LITTLE,), **more):
    return codec("sharding_indexed", **{"chunk_shape": chunks, "codecs": codecs, "index_codecs": [LITTLE, CRC], **more})


def edit(file, **fields):
    file.write_text(json.dumps({**json.loads(file.read_text()), **fields}))
