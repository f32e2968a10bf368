import contextlib
import itertools
import sys
import threading
import time
from pathlib import Path

import h5py
import nbclient
import nbformat
import numpy as np
import pytest
import theano
import theano.tensor as T
from jupyter_client.manager import start_new_kernel

import gpuslab
from gpuslab.common import counters
from gpuslab.io import workers
from tests.support import Spent, assert_same, ragged, sample, write_zarr2
from tests.support.pages import HOSTILE, Page

pytestmark = pytest.mark.examples

NOTEBOOKS = sorted(Path(__file__).parents[2].glob("notebooks/*.ipynb"))


@pytest.fixture(autouse=True)
def a_kernel_may_have_the_device(monkeypatch, tmp_path):
    monkeypatch.setenv("THEANO_GPU_IS_ALREADY_ACTIVE", "")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))


def test_views_keep_names_as_text_and_read_nothing(tmp_path):
    path = tmp_path / f"{HOSTILE}.h5"
    with h5py.File(path, "w") as file:
        file.create_dataset("x", (37_334, 187_500), "f4", chunks=True).attrs[HOSTILE] = HOSTILE
    gpuslab.configure(memory="4GiB")
    x, spent = T.fmatrix(), Spent()
    function = theano.function([x], T.dot(x, theano.shared(np.ones((2, 2), "f4"), HOSTILE)))
    views = [
        (gpuslab.open(path), [HOSTILE, "37334 x 187500", "26.08 GiB", "doesn't fit", "cut across rows"]),
        (gpuslab.load(path)[:10], [HOSTILE, "10 x 187500", "fits the budget"]),
        (gpuslab.plan(path, memory="4GiB"), [HOSTILE, "in 9 chunks", "model 1 GiB"]),
        (gpuslab.Feed(sample((50, 2)), batch_size=8), ["7 an epoch", "a true shuffle"]),
        (gpuslab.sequences(ragged([1, 2, 9], ())), ["median 2, to 9"]),
        (gpuslab.estimate(function, (9, 2)), [HOSTILE, "Peak"]),
        (gpuslab.diagnose(f"{HOSTILE} unspecified launch failure"), [HOSTILE, "context-lost"]),
    ]
    for value, expected in views:
        page = Page(value)
        assert page.tags <= {"div", "span", "table", "tr", "td", "style"}
        assert [text for text in expected if text not in page.text] == []
        assert " at 0x" not in repr(value)
    assert spent.bytes_read == 0


def test_head_and_sample_are_bounded(tmp_path):
    huge, spent = gpuslab.open(np.broadcast_to(np.arange(10**7)[:, None], (10**7, 350))), Spent()
    assert huge.head(3)[:, 0].tolist() == [0, 1, 2]
    assert len(set(huge.sample(100)[:, 0] // 10**6)) == 10
    assert spent.bytes_read == 103 * 2800
    data = np.broadcast_to(np.arange(2000, dtype="f4")[:, None], (2000, 50_000))
    chunked, spent = gpuslab.open(write_zarr2(tmp_path, data, chunks=(100, 50_000)))[7:], Spent()
    assert len(set(chunked.sample(50)[:, 0])) == 50
    assert spent.bytes_read < 64 * 2**20
    assert_same(gpuslab.load(np.arange(3)).sample(9), np.arange(3))


@pytest.mark.parametrize("layout", [lambda a: a, lambda a: a.transpose(0, 3, 1, 2)], ids=["channels last", "first"])
def test_images_come_with_their_own_labels(layout):
    images = np.random.RandomState(0).rand(40, 6, 5, 3).astype("f4")
    flat = gpuslab.open(layout(images).reshape(40, -1))
    figure = flat.show(shape=layout(images).shape[1:], labels=[f"$no. {row}" for row in range(40)])
    assert (len(figure.axes), figure._repr_png_()[1:4]) == (12, b"PNG")
    for axes in figure.axes:
        np.testing.assert_allclose(axes.images[0].get_array(), images[int(axes.get_title().split()[-1])])


def test_signals_tables_and_paging():
    signals = sample((20, 100))
    assert_same(gpuslab.open(signals[:1]).show().axes[0].lines[0].get_ydata(), signals[0])
    assert [sum(bar.get_height() for bar in axes.patches) for axes in gpuslab.open(signals[:, :3]).show().axes] == [
        20
    ] * 3
    slider, page = gpuslab.open(signals).browse().children
    first, slider.value = page.value, 18
    assert (slider.max, page.value != first) == (18, True)
    with pytest.raises(ValueError, match="can't have shape"):
        gpuslab.open(signals).show(shape=(7, 7))


@pytest.mark.parametrize(
    ("activity", "verdict"), [("waiting", "Reading"), ("uploading", "Uploading"), ("reading", "Computing")]
)
def test_the_timeline_names_the_limit(monkeypatch, activity, verdict):
    with monkeypatch.context() as patch:
        patch.setattr(time, "perf_counter", iter([0, 0, 9, 10]).__next__)
        with gpuslab.plots.timeline() as run:
            counters.spent(activity, started=1)
    assert run.seconds[activity] == pytest.approx(8)
    assert run.figure().axes[0].get_title("left").startswith(verdict)


def test_the_timeline_records_a_wait_for_a_batch(monkeypatch):
    def transform(rows, rng):
        assert loop_waits.wait(600)
        return rows

    def clock():
        """The loop looks at it when it starts to wait."""
        if sys._getframe(1).f_globals is vars(workers) and threading.current_thread() is threading.main_thread():
            loop_waits.set()
        return next(ticks)

    loop_waits, ticks = threading.Event(), itertools.count()
    monkeypatch.setattr(time, "perf_counter", clock)
    with gpuslab.plots.timeline() as run:
        list(gpuslab.batches(range(10), batch_size=1, transform=transform))
    assert run.seconds["waiting"] > 0


@pytest.mark.parametrize(("shuffle", "share"), [(True, "100%"), (False, " 0%")])
def test_shuffle_quality(shuffle, share):
    figure = gpuslab.plots.shuffle_quality(gpuslab.batches(np.arange(50_000), batch_size=100, shuffle=shuffle))
    assert share in figure.axes[0].get_title("left")


@contextlib.contextmanager
def kernel():
    manager, client = start_new_kernel()

    def run(code, interrupt=False):
        printed = []

        def hear(message):
            printed.append(message["content"].get("text") or message["content"].get("ename", ""))
            if interrupt and message["msg_type"] == "stream":
                manager.interrupt_kernel()

        client.execute_interactive(code, output_hook=hear, stop_on_error=False, timeout=600)
        return "".join(printed).split()[-1]

    try:
        yield run
    finally:
        manager.shutdown_kernel(now=True)


def test_running_a_cell_again_and_interrupting_it():
    cell = """
import numpy as np, theano, theano.tensor as T, gpuslab
gpuslab.configure(memory="64MiB")
data, i = np.arange(2**20, dtype="f4").reshape(-1, 256), T.lscalar()
x, feed = gpuslab.load(data.copy()), gpuslab.Feed(data.copy(), batch_size=64, progress=False)
row, batch = theano.function([i], x[i]), theano.function([feed.index], feed.batch[0])
row(0), batch(next(iter(feed)))
print(gpuslab.stats().slab_bytes_peak)
x, row, feed, batch
"""
    epoch = "all((batch(k) == data[feed.rows(k)]).all() for k in feed)"
    with kernel() as run:
        assert len({run(cell) for _ in range(4)}) == 1
        assert run("print((Out[1][1](9) == data[9]).all())") == "True"
        for delay in (1, 5, 20):
            loop = f"start = feed.epoch\nwhile {epoch}: feed.epoch == start + {delay} and print('go', flush=True)"
            assert run(loop, interrupt=True).endswith("KeyboardInterrupt")
            assert run(f"print({epoch} and {epoch})") == "True"


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebooks(path, tmp_path, monkeypatch):
    monkeypatch.setenv("POCL_MEMORY_LIMIT", "1")
    notebook = nbformat.read(path, 4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    nbclient.execute(notebook, cwd=tmp_path, timeout=1500)
    shown = {kind for cell in notebook.cells for output in cell.get("outputs", ()) for kind in output.get("data", ())}
    assert {"text/html", "image/png"} <= shown
