"""Rows that lie far apart in a file are read in one system call."""

import os

import numpy as np
import pytest

import gpuslab
from gpuslab.sources.storage import batched_reads
from tests.support import assert_same, sample, write_npy

X = sample((6000, 300))
ROWS = np.random.RandomState(0).randint(len(X), size=2500)


@pytest.fixture
def needs_the_call(tmp_path):
    with open(write_npy(tmp_path, X[:1]), "rb") as file:
        if not batched_reads.read_stretches(file.fileno(), np.array([0]), np.array([1]), np.empty(1, "uint8")):
            pytest.skip("this system has no io_submit")


@pytest.mark.parametrize("columns", [300, 60])
def test_chosen_rows_take_no_read_each(tmp_path, monkeypatch, needs_the_call, columns):
    data = X.reshape(-1, columns)
    array, reads, plain = gpuslab.open(write_npy(tmp_path, data)), [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *arguments: reads.append(1) or plain(*arguments))
    for rows in (ROWS, np.sort(ROWS), ROWS[:100] * (len(data) // len(X))):
        assert_same(array[rows], data[rows])
    assert len(reads) < 30


def test_without_the_call(tmp_path, monkeypatch):
    monkeypatch.setattr(batched_reads, "_CALLS", (-1, -1, -1))
    path = write_npy(tmp_path, X)
    assert_same(gpuslab.open(path)[ROWS], X[ROWS])
    for rows, batch in gpuslab.batches(np.arange(len(X)), path, batch_size=100, block_rows=5, window_rows=1000):
        assert_same(batch, X[rows])


def test_a_file_that_is_cut_short(tmp_path):
    array = gpuslab.open(path := write_npy(tmp_path, X))
    os.truncate(path, X.nbytes - 5000)
    with pytest.raises(gpuslab.GpuslabError, match="truncated"):
        array[np.append(ROWS[:100], len(X) - 4)]


def test_in_a_forked_child(tmp_path, needs_the_call):
    array = gpuslab.open(write_npy(tmp_path, X))
    array[ROWS]
    if (child := os.fork()) == 0:
        os._exit(not np.array_equal(array[ROWS], X[ROWS]))
    assert os.waitpid(child, 0)[1] == 0
