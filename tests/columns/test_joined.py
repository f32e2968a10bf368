"""Views that stand end to end, and the reads that stretches share."""

import numpy as np
import pytest

import gpuslab
from gpuslab.columns import nested
from gpuslab.sources.regions import plan_reads
from tests.support import Spent, write_zarr2

X = np.arange(60 * 6, dtype="int32").reshape(60, 6)


@pytest.fixture(autouse=True)
def small_jobs(monkeypatch):
    monkeypatch.setattr(nested, "ROW_JOB_BYTES", 8 * X[0].nbytes)


@pytest.mark.parametrize("rows", [slice(None), slice(70, 3, -3), [90, 2, 2, 57, 56, 30, 100, 3], slice(50, 62)])
@pytest.mark.parametrize("columns", [slice(None), slice(None, None, -2), 4])
def test_rows_of_sliced_parts_in_another_dtype(tmp_path, rows, columns):
    stored = gpuslab.open(write_zarr2(tmp_path, X, chunks=(4, 4)))
    joined = gpuslab.open([stored[3:], gpuslab.open(X)[::-2], stored[50:5:-3]])
    expected = np.concatenate([X[3:], X[::-2], X[50:5:-3]])[:, columns].astype("float32")[rows]
    np.testing.assert_array_equal(joined[:, columns].astype("float32")[rows], expected)


def test_no_band_of_a_part_is_decoded_twice(tmp_path):
    joined = gpuslab.open([gpuslab.open(write_zarr2(tmp_path, X, chunks=(4, 6)))[3:], gpuslab.open(X)[:1]])
    spent = Spent()
    np.testing.assert_array_equal(joined[:57], X[3:])
    assert spent.bytes_read == X.nbytes


def test_stretches_that_overlap_or_lie_close_share_a_read():
    reads = plan_reads(starts=np.array([40, 0, 2, 12]), stops=np.array([45, 10, 3, 13]), largest_gap=2)
    assert [each.tolist() for each in reads] == [[0, 40], [13, 5], [13, 0, 2, 12]]
