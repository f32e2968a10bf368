"""The rules of the slab, seen through gpuslab.stats()."""

import gc
import tempfile
import threading
import warnings
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpuslab
from gpuslab.device.backends.choice import backend_for
from gpuslab.device.ledger import ledger
from gpuslab.device.resident import ResidentRows
from tests.support import (
    FORMATS,
    Spent,
    assert_same,
    examples,
    read_only,
    run_python,
    sample,
    wait_for_workers,
    write_hdf5,
    write_npy,
)
from tests.support.framework import DEVICE, ON_NUMBA, T, at_once, not_on_pytensor, on_device, scan, theano
from tests.support.slicing import one_pass, slicer

pytestmark = [pytest.mark.graph, pytest.mark.backend]

X = read_only(sample((4000, 64)))
B = 20


def taker(x):
    v = T.lvector()
    return theano.function([v], x[v])


def checked_pass(x, order):
    """A function that visits every row once, and gives what that cost."""
    rows, take, random = slicer(x), taker(x), np.random.RandomState(0)

    def run():
        spent, starts, perm = Spent(), np.arange(0, len(X), B), random.permutation(len(X))
        for a in starts if order == "in order" else random.permutation(starts):
            if order == "random rows":
                assert_same(take(perm[a : a + B]), X[perm[a : a + B]])
            else:
                assert_same(rows(a, a + B), X[a : a + B])
        return spent.bytes_uploaded, spent.device_allocations

    return run


@pytest.mark.parametrize("order", ["in order", "random batches", "random rows"])
@pytest.mark.parametrize("name", ["read-only ndarray", "npy", "hdf5, gzip"])
@pytest.mark.parametrize("budget", [X.nbytes, X.nbytes // 2, X.nbytes // 8])
def test_what_fits_stays(tmp_path, order, name, budget):
    if DEVICE == "cpu" and name == "read-only ndarray" and order != "random rows":
        pytest.skip("its slices are computed on where they lie")
    gpuslab.configure(memory=budget)
    run = checked_pass(gpuslab.load(FORMATS[name](tmp_path, X)), order)
    assert gpuslab.stats().device_allocations == 0
    (first, _), (second, allocations) = run(), run()
    assert X.nbytes <= first <= 1.1 * X.nbytes
    assert second <= (0 if budget == X.nbytes else X.nbytes - 0.75 * budget)
    assert allocations == 0
    assert gpuslab.stats().slab_bytes_peak <= budget


@pytest.mark.parametrize("order", ["in order", "random batches", "random rows"])
def test_nothing_is_kept_of_a_writable_array(order):
    gpuslab.configure(memory=2 * X.nbytes)
    run = checked_pass(gpuslab.load(X.copy()), order)
    uploaded = 0 if DEVICE == "cpu" and order != "random rows" else X.nbytes
    assert [run(), run()] == [(uploaded, 0)] * 2
    assert gpuslab.stats().slab_bytes_peak == 0


@not_on_pytensor
@pytest.mark.with_c
@pytest.mark.parametrize("name", ["ndarray", "read-only ndarray", "npy"])
@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_the_fetch_in_c_and_its_twin_in_python_agree(tmp_path, name, dtype):
    values, random = X[:300].astype(dtype), np.random.RandomState(0)
    a, b, c = T.lscalar(), T.iscalar(), T.scalar(dtype="uint64")
    calls = [(start, start + 9, 3) for start in range(0, 310, 9)] * 2
    calls += [(*random.randint(-320, 320, 2), random.choice([0, 7, 2**63])) for _ in range(100)]
    spent = []
    machine = type(theano.compile.mode.predefined_linkers["cvm"])
    for linker in (machine(use_cloop=True), machine(c_thunks=False)):
        x, before = gpuslab.load(FORMATS[name](tmp_path, values), dtype="float32", memory=values.size * 4), Spent()
        outputs = [on_device(rows) for rows in (x[a:b], x[a:][:b][c:], x[:b] * 1)]
        function = theano.function([a, b, c], outputs, mode=theano.Mode(linker, "fast_run"))
        steps = function.vm if theano.__name__ == "aesara" else function.fn
        fetches = [k for k, node in enumerate(steps.nodes) if "Fetch" in str(node.op)]
        assert {hasattr(steps.thunks[k], "cthunk") for k in fetches} == {bool(linker.c_thunks)}
        for start, stop, skipped in calls:
            expected = values[start:stop], values[start:][:stop][int(skipped) :], values[:stop]
            for actual, wanted in zip(function(start, np.int32(stop), np.uint64(skipped)), expected):
                assert_same(actual, wanted.astype("float32"))
        spent.append(before.bytes_uploaded)
    assert spent[0] == spent[1]


@pytest.mark.parametrize("order", ["slices", "a permutation"])
def test_a_bad_row_that_is_read_ahead_but_never_asked_for(tmp_path, order):
    values = np.append(np.arange(3001.0), np.full(999, np.nan))
    x, perm = gpuslab.load(write_npy(tmp_path, values), dtype="int32", memory=8000), np.arange(4000)
    perm[:3000] = np.random.RandomState(0).permutation(3000) if order == "a permutation" else perm[:3000]
    rows, take = slicer(x), taker(x)
    for a in range(0, 3000, B):
        assert_same(rows(a, a + B) if order == "slices" else take(perm[a : a + B]), perm[a : a + B].astype("int32"))
    with pytest.raises(gpuslab.GpuslabError, match="can't hold"):
        rows(3000, 3000 + B)


@pytest.mark.parametrize("name", ["ndarray", "read-only ndarray", "npy"])
@pytest.mark.parametrize("budget", [X.nbytes, X.nbytes // 4])
def test_no_use_of_a_batch_writes_to_the_rows_that_it_is_a_view_of(tmp_path, name, budget):
    data = X.copy()
    x = gpuslab.load(FORMATS[name](tmp_path, data), memory=budget)
    a, kept, zeros = T.lscalar(), theano.shared(X[:B]), np.zeros_like(X[:B])
    doubled = scan(lambda i, x: (x[i * B : (i + 1) * B] * 2).sum(0), T.arange(3), non_sequences=[x], strict=True)
    carried = scan(lambda i, before: x[i * B : (i + 1) * B], T.arange(3), zeros)
    functions = [
        theano.function([a], x[a : a + B] + 1),
        theano.function([a], T.inc_subtensor(x[a : a + B][0], 1)),
        theano.function([a], [], updates=[(kept, x[a : a + B])]),
        theano.function([a], [], updates=[(kept, kept + 1)], on_unused_input="ignore"),
        theano.function([a], [doubled, carried[-1] * 3], on_unused_input="ignore"),
    ]
    rows = slicer(x)
    for _ in range(2):
        for start in range(0, len(X), B):
            for function in functions if start < 5 * B or start % 500 == 0 else ():
                function(start)
            rows(start, start + B)[...] = -1
    assert_same(one_pass(rows, len(X), B), X)
    assert_same(data, X)


@pytest.mark.skipif(DEVICE != "cpu", reason="a card needs a copy")
def test_the_cpu_computes_on_the_slices_of_an_array_where_they_lie():
    data = X.copy()
    rows = slicer(gpuslab.load(data, memory=X.nbytes // 8, borrow=True))
    assert_same(one_pass(rows, len(X), B), X)
    data[7] = -1
    assert_same(rows(0, B), data[:B])
    assert (gpuslab.stats().bytes_uploaded, gpuslab.stats().slab_bytes_peak) == (0, 0)
    with pytest.raises(MemoryError, match="budget"):
        rows(0, len(X) // 4)


@pytest.mark.parametrize("name", ["npy", "hdf5, default chunks", "zarr 2"])
def test_a_scan_reads_each_byte_about_once(tmp_path, name):
    rows = slicer(gpuslab.load(FORMATS[name](tmp_path, X), memory=X.nbytes // 4))
    assert_same(one_pass(rows, len(X), B), X)
    assert gpuslab.stats().bytes_read <= 1.2 * X.nbytes


@pytest.mark.parametrize("start", [0, 100, 3000])
def test_a_miss_fetches_its_rows_only(tmp_path, start):
    x = gpuslab.load(write_npy(tmp_path, X), memory=X.nbytes // 4)
    slicer(x)(start, start + 5), taker(x)([start + 700, start + 50])
    assert gpuslab.stats().bytes_read == gpuslab.stats().bytes_uploaded == X[:7].nbytes


@pytest.mark.parametrize("budget", [X.nbytes, X.nbytes // 4])
@pytest.mark.parametrize("kept_in", ["an ndarray"] if ON_NUMBA else ["a shared variable", "an ndarray"])
def test_slices_of_a_permutation_are_read_ahead_and_may_change(tmp_path, kept_in, budget):
    x, perm, i = (
        gpuslab.load(write_npy(tmp_path, X), memory=budget),
        np.random.RandomState(0).permutation(4000),
        T.lscalar(),
    )
    shared, take = theano.shared(perm), taker(x)
    by_index = theano.function([i], x[shared[i * 30 : (i + 1) * 30]])
    for number in range(134):
        rows = perm[number * 30 : (number + 1) * 30]
        assert_same(take(rows) if kept_in == "an ndarray" else by_index(number), X[rows])
        if number in (5, 100):
            wait_for_workers()
            assert gpuslab.stats().bytes_read >= gpuslab.stats().bytes_uploaded + X[:30].nbytes
        if number == 50:
            np.random.RandomState(1).shuffle(perm[51 * 30 :])
            shared.set_value(perm)


def test_permutations_whose_last_batches_are_all_resident(tmp_path):
    take = taker(gpuslab.load(write_npy(tmp_path, X[:201]), memory=X[:180].nbytes))
    for epoch in range(8):
        perm = np.random.RandomState(epoch).permutation(201)
        for a in range(0, 201, 4):
            assert_same(take(perm[a : a + 4]), X[perm[a : a + 4]])


@pytest.mark.parametrize("step", [1, 3, -3, 7, 150])
def test_many_misses_on_a_stepped_slice_of_chunks(tmp_path, step):
    part = np.s_[5::step] if step > 0 else np.s_[::step]
    path, expected = write_hdf5(tmp_path, X, chunks=(100, 64), compression="gzip"), X[part]
    rows, take = slicer(gpuslab.load(path)[part]), taker(gpuslab.load(path)[part])
    last_of_each_band_first = np.argsort(-(np.arange(len(X))[part] % 100) * np.sign(step), kind="stable")
    for a in last_of_each_band_first[:200]:
        assert_same(rows(a, a + 1), expected[a : a + 1])
        assert_same(take([a, 0]), expected[[a, 0]])


def test_a_second_scan_gets_its_share_of_host_memory(tmp_path):
    gpuslab.configure(memory=100_000, host_memory=500_000)
    x = slicer(gpuslab.load(write_npy(tmp_path, X)))
    y = slicer(gpuslab.load(write_hdf5(tmp_path, X[:, :16], chunks=(1000, 4), compression="gzip")))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", gpuslab.GpuslabWarning)
        for a in range(0, len(X), B):
            assert_same(x(a, a + B), X[a : a + B])
            assert_same(y(a, a + B), X[a : a + B, :16])
    assert gpuslab.stats().bytes_read < 2 * X.nbytes


@pytest.mark.parametrize("stride", [1, 15])
def test_overlapping_windows(tmp_path, stride):
    rows = slicer(gpuslab.load(write_npy(tmp_path, X[:1500]), memory=X.nbytes // 8))
    for a in range(0, 1500, stride):
        assert_same(rows(a, a + B), X[:1500][a : a + B])
    assert gpuslab.stats().bytes_uploaded < 2 * X[:1500].nbytes


@pytest.mark.parametrize("compiled", ["together", "one by one"])
def test_four_datasets_share_one_budget(compiled):
    gpuslab.configure(memory=X.nbytes)
    functions = (slicer(gpuslab.load(read_only(X + k))) for k in range(4))
    kept = []
    for k, rows in enumerate(list(functions) if compiled == "together" else functions):
        assert_same(one_pass(rows, len(X), B), X + k)
        kept.append(rows)
    for _ in range(2):
        spent = Spent()
        for k, rows in enumerate(kept):
            assert_same(one_pass(rows, len(X), B), X + k)
    assert spent.device_allocations == 0
    assert spent.bytes_uploaded <= (4 - 0.75) * X.nbytes
    assert gpuslab.stats().slab_bytes_peak <= X.nbytes


def test_a_small_latecomer_evicts_nothing():
    gpuslab.configure(memory=X.nbytes // 2)
    rows = slicer(gpuslab.load(X))
    one_pass(rows, len(X), B)
    late = slicer(gpuslab.load(X[:30]))
    late(0, 5)
    spent = Spent()
    rows(0, B)
    assert (spent.device_allocations, spent.bytes_uploaded) == (0, 0)


def test_slices_share_their_datasets_limit():
    x = gpuslab.load(X, memory=X.nbytes // 4)
    halves = [slicer(x[:2000]), slicer(x[2000:])]
    assert_same(np.concatenate([one_pass(rows, 2000, B) for rows in halves]), X)
    assert gpuslab.stats().slab_bytes_peak <= X.nbytes // 4


def test_a_lower_budget_takes_effect():
    gpuslab.configure(memory=X.nbytes)
    rows = slicer(gpuslab.load(X))
    one_pass(rows, len(X), B)
    gpuslab.configure(memory=X.nbytes // 4)
    assert_same(one_pass(rows, len(X), B), X)
    assert ledger().held_bytes() <= X.nbytes // 4


def test_a_dropped_dataset_is_freed_by_theanos_thread_and_not_the_collectors(monkeypatch, tmp_path):
    gpuslab.configure(memory=X.nbytes)
    path = write_npy(tmp_path, X)
    slicer(gpuslab.load(path))(0, 5)
    freed_on = []
    monkeypatch.setattr(
        ResidentRows, "__del__", lambda self: freed_on.append(threading.current_thread()), raising=False
    )
    collector = threading.Thread(target=gc.collect)
    collector.start(), collector.join()
    assert freed_on == []
    run = checked_pass(gpuslab.load(path), "in order")
    run()
    assert run() == (0, 0)
    assert set(freed_on) == {threading.main_thread()}


@pytest.mark.parametrize("order", ["in order", "random batches", "random rows"])
def test_several_allocations(monkeypatch, tmp_path, order):
    monkeypatch.setattr(backend_for(), "largest_allocation", lambda: X.nbytes // 7)
    run = checked_pass(gpuslab.load(write_npy(tmp_path, X), memory=X.nbytes), order)
    assert run() == (X.nbytes, 8)
    assert run() == (0, 0)


@pytest.mark.parametrize(("memory", "words"), [(100, "One row of"), (1000, "batches of at most 3 rows")])
def test_requests_over_the_budget(memory, words):
    with pytest.raises(gpuslab.GpuslabError, match=words):
        slicer(gpuslab.load(X, memory=memory))(0, 10)


def test_a_readers_error_surfaces_in_the_call(tmp_path):
    rows = slicer(gpuslab.load(path := FORMATS["zarr 2"](tmp_path, X), memory=X.nbytes // 8))
    (path / "400.0").write_bytes(b"damaged")
    with pytest.raises(gpuslab.GpuslabError, match=r"rows 2800 to 2806 of .*v2\.zarr"):
        one_pass(rows, len(X), B)
    assert_same(one_pass(rows, 1000, B), X[:1000])


def test_exit_in_mid_scan(tmp_path):
    program = """
        import atexit
        atexit.register(lambda: print(len(rows(150))))
        import sys, gpuslab
        from tests.support.framework import theano
        i = theano.tensor.lscalar()
        rows = theano.function([i], gpuslab.load(sys.argv[1], memory=50000)[i * 20 : (i + 1) * 20])
        print(sum(len(rows(i)) for i in range(50)))
    """
    assert run_python(program, FORMATS["hdf5, gzip"](tmp_path, X)) == "1000\n20\n"


def test_with_no_budget_an_ndarray_is_uploaded_once_or_on_the_cpu_not_at_all():
    run = checked_pass(gpuslab.load(X), "in order")
    assert [run()[0], run()[0]] == [0 if DEVICE == "cpu" else X.nbytes, 0]


@st.composite
def accesses(draw, n_rows):
    bound = st.integers(-n_rows - 3, n_rows + 3)
    kind = draw(st.sampled_from(["scan", "scan", "slice", "vector", "whole", "at once", "budget", "swap"]))
    if kind == "scan":
        start, size = draw(st.integers(0, n_rows)), draw(st.integers(1, 9))
        stride = draw(st.sampled_from([size, size, 1]))
        return [slice(a, a + size, 1) for a in range(start, n_rows + size, stride)[: draw(st.integers(1, 120))]]
    if kind == "slice":
        return [slice(draw(bound), draw(bound), draw(st.sampled_from([1, 1, 2, -1, -7])))]
    if kind == "vector":
        return draw(st.lists(st.lists(st.integers(-n_rows, n_rows - 1), max_size=12), min_size=1, max_size=12))
    return [kind]


@given(st.data())
@settings(max_examples=examples(120))
def test_any_dataset_format_budget_and_accesses(data):
    draw = data.draw
    shape = (draw(st.integers(2, 500)), *draw(st.sampled_from([(), (1,), (5,), (3, 11)])))
    stored, wanted = draw(st.sampled_from([("float32", None), ("uint8", "float32"), ("float64", "float32")]))
    part = draw(st.sampled_from(np.s_[:, 1:, :-1, ::-1, 1::3, ::-4]))
    budgets = st.sampled_from([0.02, 0.1, 0.3, 0.9, 1.0, 4.0]).map(lambda share: 1 + int(share * 4 * np.prod(shape)))
    gpuslab.configure(memory=(budget := draw(budgets)), threads=draw(st.integers(1, 3)))

    with tempfile.TemporaryDirectory() as folder:
        values = sample(shape, stored)
        root = gpuslab.load(FORMATS[draw(st.sampled_from(sorted(FORMATS)))](Path(folder), values), dtype=wanted)
        x, expected, bounds = root[part], values[part].astype("float32"), T.lscalars(3)
        mode = theano.compile.Mode(optimizer="fast_compile")
        by_slice = theano.function(bounds, x[slice(*bounds)], mode=mode)
        by_vector = theano.function([v := T.lvector()], x[v], mode=mode)
        whole = theano.function([], x, mode=mode)

        for access in (
            each for group in draw(st.lists(accesses(len(expected)), min_size=1, max_size=8)) for each in group
        ):
            if access == "budget":
                gpuslab.configure(memory=(budget := draw(budgets)))
                continue
            if access == "swap":
                root.set_value(values := values[::-1].copy())
                expected = values[part].astype("float32")
                continue
            if access == "whole":
                call, wanted_rows = whole, expected
            elif access == "at once":
                call, wanted_rows = (lambda: theano.function([], at_once(x), mode=mode)()), expected
            elif isinstance(access, slice):
                call, wanted_rows = (lambda s=access: by_slice(s.start, s.stop, s.step)), expected[access]
            else:
                call, wanted_rows = (lambda rows=access: by_vector(np.array(rows, "int64"))), expected[access]
            if access == "whole" and 0 < budget < expected[:1].nbytes:
                continue  # whether it is passed over along another axis depends on the budget when it was compiled
            if access != "whole" and wanted_rows.nbytes > budget:
                with pytest.raises(gpuslab.GpuslabError, match="budget"):
                    call()
            else:
                assert_same(call(), wanted_rows)
                assert wanted_rows.size == 0 or ledger().held_bytes() <= budget
