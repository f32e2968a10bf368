"""`gpuslab.auto` changes a whole process, so each test runs a program."""

import os
import subprocess
import sys
import textwrap

import pytest

from tests.simulated_card import WITH_CARD
from tests.support import slow
from tests.support.framework import DEVICE, theano, theano_only

pytestmark = [pytest.mark.graph, pytest.mark.any_device]

AUTO = ["-m", "gpuslab.auto"]
FLAGS = f"{theano.__name__.upper()}_FLAGS"
START = f"""
import numpy as np, {theano.__name__} as theano, {theano.__name__}.tensor as T
from {theano.__name__} import shared
X = np.arange(6000, dtype="float32").reshape(1000, 6)
is_paged = lambda x: "gpuslab" in repr(x)
"""


@pytest.fixture
def run(tmp_path):
    def run(program, *command, start=START, before=(), status=0, **variables):
        (tmp_path / "code").mkdir(exist_ok=True)
        (tmp_path / "code/train.py").write_text(start + textwrap.dedent(program))
        variables = {**os.environ, "THEANO_GPU_IS_ALREADY_ACTIVE": "", "GPUSLAB_AUTO_MIN": "10kB", **variables}
        command = [*before, sys.executable, *(command or [*AUTO, "code/train.py"])]
        done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert status in (None, done.returncode), done.stderr
        return done

    return run


def said(done):
    return [line for line in done.stderr.splitlines() if line.startswith("gpuslab.auto")]


@pytest.mark.parametrize("ending", ["pass", "sys.exit(3)", "sys.exit('why')", "1 / 0", "raise KeyboardInterrupt", ")"])
def test_a_script_runs_as_under_python(run, ending):
    program = f"""
        import atexit, os, pickle, sys
        class Model: pass
        atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Model())))))
        print(sys.argv, sys.path, __name__, os.path.abspath(__file__), __spec__, __package__)
        print([name for name in ("numpy", "theano", "pytensor") if name in sys.modules])
        def end():
            {ending}
        end()
    """
    plain, ours = (run(program, *way, "code/train.py", "-m", "--help", start="", status=None) for way in ([], AUTO))
    assert (ours.returncode, ours.stdout) == (plain.returncode, plain.stdout)
    if sys.version_info >= (3, 9):  # from which on Python names a script by its absolute path
        assert ours.stderr == plain.stderr


def test_a_module_and_wrong_usage(run):
    program = "import sys; print(__name__, sys.argv[1:])"
    assert run(program, *AUTO, "-m", "train", "a", start="", PYTHONPATH=f"code:{':'.join(sys.path)}").stdout == (
        "__main__ ['a']\n"
    )
    assert "usage:" in run("", *AUTO, status=2).stderr
    assert "can't open file" in run("", *AUTO, "typo.py", status=2).stderr


def test_what_is_taken_and_how_it_behaves(run):
    program = """
        import h5py, pickle, pytest, scipy.sparse, zarr
        import gpuslab, gpuslab.auto
        np.save("x.npy", X)
        with h5py.File("x.h5", "w") as file:
            file["x"] = X
        file = h5py.File("x.h5", "r+")
        file["small"] = X[:5]
        for data in (X.copy(), np.load("x.npy", mmap_mode="r+"), file["x"], zarr.array(X)):
            x = shared(data, "train_x")
            data[3] = 0
            assert is_paged(x) and x.name == "train_x" and (x.get_value() == X).all()
            x.set_value(data)
            data[3] = X[3]
            assert not x.get_value()[3].any()

        data, i = X.copy(), T.lscalar()
        x = theano.shared(value=data, borrow=True, strict=True)
        rows = theano.function([i], x[i : i + 2])
        data[4] = 0
        assert (rows(3) == data[3:5]).all()
        with pytest.raises(TypeError, match="strict"):
            x.set_value(X.astype("int8"))
        for x in (x, shared(X), shared(gpuslab.open(X))):
            expected, v = np.array(x.get_value()), x.get_value(borrow=True)
            np.random.RandomState(0).shuffle(v), np.random.RandomState(0).shuffle(expected)
            x.set_value(v, borrow=True)
            assert is_paged(x) and (x.get_value() == expected).all()
        assert shared(X.reshape(-1, 1), broadcastable=(False, True)).broadcastable == (False, True)

        others = [X[:5], file["small"], 3.0, np.random.default_rng(0), scipy.sparse.csr_matrix(X)]
        for value in others:
            assert isinstance(shared(value), theano.compile.SharedVariable)
        assert shared(file["small"]).ndim == 2
        with pytest.raises(TypeError):
            shared(X, unknown=1)
        if theano.__name__ == "theano":
            from theano.sandbox import rng_mrg
            stream = rng_mrg.MRG_RandomStreams if hasattr(theano, "gof") else rng_mrg.MRG_RandomStream
            assert stream(1).uniform((9,), nstreams=1000).eval().shape == (9,)
            assert not is_paged(shared(np.random.RandomState(0)))
            assert is_paged(shared(X, target="cpu"))
            if theano.config.device != "cpu":
                assert not is_paged(shared(theano.gpuarray.pygpu.array(X, context=theano.gpuarray.get_context(None))))
        else:
            assert shared(X.reshape(-1, 1), shape=(6000, 1)).broadcastable == (False, True)
    """
    lines = said(run(program))
    assert len(lines) == 9
    assert lines[0] == (
        "gpuslab.auto: paging 'train_x', an ndarray (shape (1000, 6), float32, 23.44 KiB), from train.py:15"
    )


@pytest.mark.slow
@pytest.mark.versions
def test_the_warning_of_an_update_says_how_to_exempt(run):
    program = """
        import gpuslab.graph.stages
        gpuslab.graph.stages.may_all_become_resident = lambda containers: False
        x, w = shared(X[:900]), shared(X, "w")
        theano.function([], updates=[(w, w + 1)])()
        print(is_paged(x), is_paged(w), w.get_value()[0, 0])
    """
    done = run(program, GPUSLAB_AUTO_SKIP="other")
    assert done.stdout == "True True 1.0\n"
    (setting,) = (word for word in done.stderr.split() if word.startswith("GPUSLAB_AUTO_SKIP="))
    for variables in ([setting.split("=")], [("GPUSLAB_AUTO_SKIP", "w")]):
        assert run(program, **dict(variables)).stdout == "True False 1.0\n"


def same_as_plain(run, program, **options):
    """Gives the run under gpuslab.auto, which printed what the plain one did."""
    plain, ours = run(program, "code/train.py", **options), run(program, GPUSLAB_MEMORY="8kB", **options)
    assert ours.stdout == plain.stdout != ""
    return ours


@pytest.mark.slow
@pytest.mark.versions
def test_what_is_needed_whole_becomes_an_ordinary_variable(run):
    program = """
        import pickle
        show = lambda *values: print([np.round(np.asarray(each, "f8").sum(), 1) for each in values])
        i, v = T.lscalar(), T.lvector()
        E, data = shared(X / 6000, "E"), shared(X)
        head, before = E[:10], E.get_value()
        look = theano.function([i], E[i : i + 2].sum() + data[i].sum())
        copied = look.copy()
        show(look(0), copied(0))
        cost = (E[v] ** 2).sum()
        params = [each for each in (E,) if isinstance(each, theano.compile.SharedVariable)]
        train = theano.function([v], cost, updates=[(p, p - theano.grad(cost, p) * 4) for p in params])
        show(train([0, 1, 999]), train([1, 1]), look(0), copied(0), E.get_value(), head.eval(), before)
        assert is_paged(E) == is_paged(data)
        theano.function([], updates=[(E, E / 2)])()
        show(train([1]), E.get_value())
        E.set_value(X / 3000)
        show(look(0), train([5]), isinstance(E.get_value(), np.ndarray), b"gpuslab.pickles" in pickle.dumps(E))

        ordered, volume, zeroed = shared(-X), shared(X.reshape(2, 500, 6)), shared(X)
        show(T.extra_ops.cpu_contiguous(ordered).eval(), volume[v, v, v].eval({v: [1] * 5000}))
        zeroed.zero() if getattr(theano.config, "device", "cpu") == "cpu" else zeroed.set_value(X * 0)
        show(zeroed[i].eval({i: 3}), data[i : i * 300].eval({i: 3}))
        show(T.sort(data.sum(1).astype("float64")).eval())
        assert not any(map(is_paged, [E, ordered])) and is_paged(data) == is_paged(zeroed) == is_paged(volume)
    """
    assert len(said(same_as_plain(run, program))) == 5


@pytest.mark.slow
@pytest.mark.versions
def test_a_function_that_is_compiled_anew_keeps_its_ways(run):
    program = """
        import pickle
        x, i = shared(X), T.lscalar()
        x, one = pickle.loads(pickle.dumps((x, theano.function([i], x[i]))))
        theano.function([], updates=[(x, x * 2)])()
        print(one(1), pickle.loads(pickle.dumps(one))(1), type(shared(X).get_value()))
        if theano.__name__ == "theano":
            y, rate, count, default = shared(X[:2]), T.dscalar("rate"), T.lscalar(), shared(X)
            inputs = [theano.In(rate, value=2.0), theano.In(count, value=0, update=count + 1)]
            named = theano.function(inputs, {"row": y[1] * rate, "count": count})
            named()
            named["rate"] = 5
            y.set_value(X)
            print(named(), named.copy()(), named())
            given = default.type()
            print(theano.function([theano.In(given, value=default.container)], given[3].sum())())
    """
    same_as_plain(run, program)


@pytest.mark.slow
@pytest.mark.versions
def test_a_large_value_is_there_for_tests_and_for_writing(run):
    program = """
        x = shared(np.ones((3000, 3000), "float32"))
        best, own = x.get_value(), x.get_value(borrow=True)
        own *= 2
        print(best[5, 5], own[5, 5])
        if theano.__name__ == "theano":
            with theano.configparser.change_flags(compute_test_value="raise"):
                print(T.dot(x[0], x).tag.test_value.shape)
    """
    same_as_plain(run, program)


def test_a_mapped_file_can_be_saved_over(run):
    program = """
        import gpuslab.common.ram
        np.save("x.npy", X)
        gpuslab.common.ram.available_ram = lambda: 1000
        data = np.load("x.npy")
        data[0] = 5
        np.save("x", data)
        print(type(data).__name__, np.load("x.npy")[[0, 999], 0])
        np.save("x.npy", X + 1)
        print(data[[0, 999], 0])
    """
    assert run(program).stdout.split() == ["memmap", "[5.000e+00", "5.994e+03]", "[5.000e+00", "5.994e+03]"]


@pytest.mark.slow
@pytest.mark.versions
def test_a_variable_that_gets_its_data_later_is_paged(run):
    program = """
        import sys
        i, x, w = T.lscalar(), shared(X[:1], "x"), shared(X[:1])
        count = shared(0)
        in_scan = theano.scan(lambda k: x[k].sum(), T.arange(i, i + 2))[0]
        rows = theano.function([i], [x[i : i + 2], in_scan, count], updates=[(count, count + 1)])
        total, grow = theano.function([], x[1:].max(0)), theano.function([], updates=[(w, w + 1)])
        x.set_value(X[:3]), rows(0)
        copied, clone = total.copy(), x.clone()
        for data in (X, X[:5] + 1, X[::-1]):
            x.set_value(data), w.set_value(data), grow()
            print(rows(1), total(), copied(), clone.get_value().shape, w.get_value()[0])
        assert is_paged(x) == ("gpuslab.auto" in sys.modules) and not is_paged(w)
    """
    assert said(same_as_plain(run, program)) == [
        "gpuslab.auto: paging 'x', an ndarray (shape (1000, 6), float32, 23.44 KiB), from train.py:16"
    ]


def test_a_file_that_is_too_large_for_the_ram_is_mapped(run):
    program = """
        import psutil, pytest
        n_rows = 2 * (psutil.virtual_memory().total + psutil.swap_memory().total) // 4096
        np.lib.format.open_memmap("large.npy", "w+", "float32", (n_rows, 1024))[-1] = 2  # a sparse file
        np.save("small.npy", X)
        data = np.load("large.npy")
        data[0] = 1
        x, i = shared(data), T.lscalar()
        with pytest.raises(ValueError, match="read-only"):
            data[0] = 3
        print(x[i].eval({i: 0})[0], x[i].eval({i: -1})[0], np.load("large.npy", "r")[0, 0], type(np.load("small.npy")))
        x.set_value(X)
        data[0] = 3
    """
    done = run(program)
    assert done.stdout == "1.0 2.0 0.0 <class 'numpy.ndarray'>\n"
    assert "large.npy" in said(done)[0]
    assert "copy-on-write" in said(done)[0]


@theano_only
@pytest.mark.skipif(DEVICE != "cuda", reason="it needs a small card")
def test_arrays_of_more_than_half_the_card(run):
    program = """
        make = lambda: np.arange(39 * 2**18, dtype="float32").reshape(39, 512, 512) % 7
        i, v, data = T.lscalar(), T.lvector(), shared(np.zeros((1, 1, 1), "float32"))
        rows = theano.function([i], data[i : i + 2].sum())
        data.set_value(np.concatenate([make()] * 2))
        print(rows(70))
        volume = shared(make())
        print(volume[v, v, v].sum().eval({v: [1] * 1000}), rows(3))
        assert volume.reshape((-1, volume.shape[-1]))[v].eval({v: [1]})[0, 0] == 512 % 7 and is_paged(volume)
        theano.function([], updates=[(volume, volume + 1)])()
        print(is_paged(data), is_paged(volume), volume.get_value()[0, 0, 0])
    """
    done = run(program, CARD_MEMORY=str(2**26), GPUSLAB_AUTO_MIN="")
    assert done.stdout.splitlines()[-1] == "True False 1.0"


@pytest.mark.versions
@pytest.mark.parametrize(
    "first", [slow(""), slow(f"import {theano.__name__}"), "import gpuslab; later = lambda: gpuslab.Feed"]
)
def test_the_import(run, first):
    start = f"""
import os
later = int
{first}
import gpuslab.auto
os.environ["{FLAGS}"] = os.environ.get("{FLAGS}", "") + ",warn_float64=warn"
later()
"""
    done = run("print(is_paged(shared(X)), theano.config.warn_float64)", "code/train.py", start=start + START)
    assert done.stdout == ("True ignore\n" if first.endswith(theano.__name__) else "True warn\n")


@theano_only
@pytest.mark.skipif(DEVICE != "cpu", reason="it starts a card of its own")
@pytest.mark.skipif("GPUSLAB_ENV_FILE" in os.environ, reason="the simulated card is built in the main environment")
def test_a_card_that_starts_later_decides_what_is_large(run):
    program = """
        import theano.gpuarray
        print(is_paged(shared(np.zeros((20, 2**20), "u1"))))
        theano.gpuarray.use("cuda")
        x, small = shared(np.ones((20, 2**20), "u1")), shared(np.ones((8, 2**20), "u1"))
        print(is_paged(x), type(small).__name__, x[T.constant(3)].eval().sum())
    """
    start = f"import os; os.environ['THEANO_FLAGS'] += ',device=cpu'{START}"
    done = run(program, start=start, before=[WITH_CARD], CARD_MEMORY=str(2**26), GPUSLAB_AUTO_MIN="")
    assert done.stdout == f"False\nTrue GpuArraySharedVariable {2**20}\n"
