"""Reading ahead: its memory, its errors, and its threads."""

import signal
import subprocess
import textwrap

import numpy as np
import pytest

import gpuslab
from tests.support import PEAK_RSS, Spent, python_command, run_python, sample, write_hdf5, write_zarr2

MiB = 2**20


@pytest.fixture(scope="module")
def wide():
    return sample((64, 2**15))  # 8 MiB


@pytest.mark.parametrize("write", [write_zarr2, lambda *given, **options: write_hdf5(*given, compression=1, **options)])
class TestChunksAcrossRows:
    def test_a_band_that_fits_is_decoded_once(self, tmp_path, wide, write):
        gpuslab.configure(host_memory="8MiB")
        array, spent = gpuslab.open(write(tmp_path, wide, chunks=(32, 1024)))[5:], Spent()
        np.testing.assert_array_equal(array.max(0), wide[5:].max(0))
        assert spent.bytes_read == wide.nbytes

    def test_a_band_that_does_not_fit_warns_once(self, tmp_path, wide, write):
        gpuslab.configure(host_memory="2MiB")
        array = gpuslab.open(write(tmp_path, wide, chunks=(32, 1024)))
        with pytest.warns(gpuslab.GpuslabWarning, match="decoded 4 times a pass") as caught:
            np.testing.assert_array_equal(array.max(0), wide.max(0))
            np.testing.assert_array_equal(array.min(0), wide.min(0))
        assert len(caught) == 1
        assert gpuslab.stats().bytes_read == 2 * 4 * wide.nbytes


def test_memory_stays_within_host_memory_under_a_larger_band(tmp_path):
    path = write_zarr2(tmp_path, np.broadcast_to(np.float32(1), (512, 2**17)), chunks=(512, 1024))  # one 256 MiB band
    program = """
        import sys, warnings, gpuslab
        warnings.simplefilter("ignore")
        array = gpuslab.open(sys.argv[1])
        before = peak_rss()
        assert array.min() == 1
        print(peak_rss() - before)
    """
    assert int(run_python(PEAK_RSS + textwrap.dedent(program), path, GPUSLAB_HOST_MEMORY="64MiB")) < 64 * MiB


def test_a_chunk_larger_than_host_memory_is_refused(tmp_path, wide):
    gpuslab.configure(host_memory="1MiB")
    with pytest.raises(MemoryError, match="smaller chunks"):
        gpuslab.open(write_zarr2(tmp_path, wide, chunks=wide.shape))[0]


def test_a_readers_error_reaches_the_caller_and_the_array_stays_usable(tmp_path, wide):
    array = gpuslab.open(path := write_zarr2(tmp_path, wide, chunks=(4, 2**15)))
    intact = (path / "9.0").rename(tmp_path / "intact")
    (path / "9.0").write_bytes(intact.read_bytes()[:500])
    with pytest.raises(gpuslab.GpuslabError, match="rows 36 to 39"):
        array.max()
    intact.rename(path / "9.0")
    assert array.max() == wide.max()


def test_a_late_exit_handler_gets_the_rows_that_were_still_queued():
    program = """
        import atexit
        atexit.register(lambda: (is_late.set(), print([int(batch[0, 0]) for batch, _ in loop])))
        import threading, numpy, gpuslab
        from gpuslab.common import cancellation
        is_late = threading.Event()

        class Slow:
            shape, dtype = (8, 2**20), numpy.dtype("f4")

            def __getitem__(self, index):
                values = numpy.broadcast_to(numpy.arange(8, dtype="f4")[:, None], self.shape)[index]
                if values.any() and threading.current_thread() is not threading.main_thread():
                    while not (cancellation.job.is_cancelled() or is_late.wait(0.01)):  # so the others stay queued
                        pass
                return values

        gpuslab.configure(threads=1)
        loop = iter(gpuslab.batches(Slow(), Slow(), batch_size=1, shuffle=False))
        next(loop)
    """
    assert run_python(program) == "[1, 2, 3, 4, 5, 6, 7]\n"


STUCK_STORAGE = """
    import os, threading, numpy, gpuslab

    class Stuck:
        shape, dtype = (64, 2**16), numpy.dtype("f8")

        def __getitem__(self, index):
            if threading.current_thread() is threading.main_thread():
                return numpy.broadcast_to(0.0, self.shape)[index]
            os.write(1, b"stuck\\n")
            threading.Event().wait()

    gpuslab.open(Stuck()).sum()
"""


def test_ctrl_c_ends_a_program_whose_storage_hangs():
    def with_default_sigint():
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a background job inherits "ignore"

    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "preexec_fn": with_default_sigint}
    with subprocess.Popen(python_command(STUCK_STORAGE), **options) as child:
        try:
            assert child.stdout.readline() == b"stuck\n"
            child.send_signal(signal.SIGINT)
            assert b"KeyboardInterrupt" in child.communicate(timeout=60)[1]
        finally:
            child.kill()


def test_a_forked_child_reads_on(tmp_path, wide):
    program = """
        import faulthandler, os, signal, sys, gpuslab
        faulthandler.register(signal.SIGALRM, chain=True)  # a hang shows where it is
        signal.alarm(60)
        gpuslab.configure(host_memory="4MiB")
        rows = iter(gpuslab.open(sys.argv[1]))
        total = int(next(rows).sum())
        child = os.fork()
        signal.alarm(60 if child else 30)
        total += sum(int(row.sum()) for row in rows)
        if child:
            assert os.waitpid(child, 0)[1] == 0
        print(total)
    """
    path = write_hdf5(tmp_path, wide, chunks=(1, 2**15), compression=1)
    assert run_python(program, path).split() == [str(int(wide.sum(dtype="f8")))] * 2


def test_a_fork_waits_for_a_thread_that_is_inside_hdf5(tmp_path, wide):
    program = """
        import os, signal, sys, threading, gpuslab, h5py
        array, is_inside, is_forking = gpuslab.open(sys.argv[1]), threading.Event(), threading.Event()
        os.register_at_fork(before=is_forking.set)  # the latest runs first

        def stay_inside():
            with h5py._objects.phil:
                is_inside.set()
                is_forking.wait()

        threading.Thread(target=stay_inside).start()
        is_inside.wait()
        if child := os.fork():
            os.waitpid(child, 0)
        signal.alarm(30)
        print(int(array[[3, 40]].sum(dtype="f8")))
    """
    path = write_hdf5(tmp_path, wide, chunks=(1, 2**15), compression=1)
    assert run_python(program, path).split() == [str(int(wide[[3, 40]].sum(dtype="f8")))] * 2


def test_many_threads_on_small_hdf5_chunks(tmp_path):
    data = sample((40_000, 64))
    gpuslab.configure(threads=8)
    array = gpuslab.open(write_hdf5(tmp_path, data, chunks=(8, 64), compression=1))
    for _ in range(5):
        np.testing.assert_array_equal(array[:], data)
