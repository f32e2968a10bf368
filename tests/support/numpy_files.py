"""Whole and damaged npy and npz files."""

import io
import re

import numpy as np
import pytest

import gpuslab
from gpuslab import GpuslabError
from tests.support import sample

X = sample((600, 10))


def saved(*arrays):
    stream = io.BytesIO()
    for array in arrays:
        np.save(stream, array)
    return stream.getvalue()


def written(path, data):
    path.write_bytes(data)
    return path


def refusal_of(path):
    with pytest.raises(GpuslabError, match="bytes after its array") as raised:
        gpuslab.open(path)
    return str(raised.value)


def names_in(message):
    return re.findall(r"name '([^']+)'", message)


def damaged(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    return written(path, data)


def epoch(array, **options):
    with gpuslab.batches(array, batch_size=100, **options) as loader:
        return list(loader)
