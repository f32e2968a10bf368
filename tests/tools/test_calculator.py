import errno
import importlib.util
import json
import math
import os
import re

import h5py
import humanfriendly
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpuslab
from gpuslab.tools.throughput import evict
from tests.support import FORMATS, Spent, command_line, examples, run_python, sample

MiB = 2**20
needs_pygpu = pytest.mark.skipif(not importlib.util.find_spec("pygpu"), reason="pip has no pygpu")


@settings(max_examples=examples(400))
@given(
    shape=st.lists(st.integers(1, 10**5), min_size=1, max_size=3),
    memory=st.integers(2, 2**36),
    batch_size=st.integers(1, 1000),
    reserve=st.sampled_from([None, 0, "0GB", "50%"]),
)
def test_a_plan_never_exceeds_its_budget(shape, memory, batch_size, reserve):
    plan = gpuslab.plan(shape=shape, memory=memory, batch_size=batch_size, reserve=reserve)
    row_bytes = 4 * math.prod(shape[1:])
    assert plan.rows_per_slab * row_bytes <= plan.slab_bytes <= plan.budget_bytes
    assert plan.slab_bytes + plan.model_bytes + plan.other_bytes + plan.free_bytes == memory
    assert plan.max_batch_size * row_bytes <= plan.budget_bytes
    if plan.batch_fits:
        assert (plan.n_slabs - 1) * plan.rows_per_slab < shape[0] <= plan.n_slabs * plan.rows_per_slab
        assert plan.fits or plan.rows_per_slab % min(batch_size, shape[0]) == 0
        assert plan.fits or plan.slab_bytes > 0.9 * plan.budget_bytes - 2 * row_bytes
    assert_printed_figures_agree(plan, shape[0], row_bytes)


def assert_printed_figures_agree(plan, n_rows, row_bytes):
    text = repr(plan)
    assert not re.search(r"\.\d+ (rows?|chunks?|batch)|\b0 (rows|chunks|batches)|\b1 (rows|chunks|batches)", text)
    assert ("fits whole" in text) == (plan.fits and plan.batch_fits and n_rows * row_bytes < 2**32)
    if found := re.search(r"Chunk +([\d,]+) rows? \(([\d,]+) batch\w* of ([\d,]+)\), (.*)\nSlab +(.*?):", text):
        rows, batches, size = (int(each.replace(",", "")) for each in found.groups()[:3])
        rest = re.search("and (.*) of further rows", text)
        chunk, slab, rest = map(humanfriendly.parse_size, [*found.groups()[3:], rest[1] if rest else "0"])
        assert rows == batches * size
        assert (chunk, slab) == pytest.approx((rows * row_bytes, chunk + rest), rel=0.011)
        assert f"in {-(-n_rows // rows):,} chunk" in text


def test_a_size_and_a_row():
    report = json.loads(command_line(*"plan --size 28GB --row 250x250x3 --memory 4GB --json".split()).stdout)  # noqa: SIM905
    assert report["arrays"] == [{"name": "data", "shape": [37_333, 250, 250, 3], "dtype": "float32"}]
    assert not any(key.startswith("_") for key in report)
    plan = gpuslab.plan(size="28GB", row=(250, 250, 3), memory="4GB", batch_size=3000)
    assert_printed_figures_agree(plan, 37_333, 750_000)
    assert "lies in 2" in repr(gpuslab.plan(size="6GB", row=1000, memory="24GB"))
    assert "Narrower" not in repr(gpuslab.plan(shape=(9, 9), dtype="int16", memory="1GB"))


@pytest.mark.parametrize("dtype", ["float32", "bool"])
def test_the_code_for_data_that_does_not_exist_runs(dtype):
    plan = gpuslab.plan(size="28GB", row="250x250x3", dtype=dtype, memory="4GB", batch_size=128)
    assert run_python(f"{plan.code}\nprint(x.dtype, len(feed))") == f"{dtype} {-(-plan.arrays[0].shape[0] // 128)}\n"


def test_the_options_of_open_are_flags(tmp_path):
    (tmp_path / "x.dat").write_bytes(b"head" + sample((30, 5), ">i2").tobytes())
    flags = ["--stored-dtype", ">i2", "--shape", "-1x5", "--offset", "4", "--axis", "1", "--dtype", "float32", "--json"]
    code = json.loads(command_line("plan", tmp_path / "x.dat", "--memory", "1GB", *flags).stdout)["code"]
    assert run_python(f"{code}\nprint(x.dtype, x.get_value().shape)") == "float32 (5, 30)\n"
    assert json.loads(command_line("bench", tmp_path / "x.dat", *flags).stdout)["rows_per_second"] > 0


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("plan --shape 9x9 --memory 4", "--memory 4 has no unit, and so counts bytes. Did you mean 4GB?"),
        ("plan --shape 9x9 --memory 11178", "Did you mean 11178MiB?"),
        ("plan --size 1GB --memory 1GB", "Give --size with --row, such as --size '28GB' --row"),
        ("plan --size 1kB --row 999 --memory 1GB", "--size '1kB' is less than one row"),
        ("plan --shape 9x9 --device abacus", "pass its size: --memory '4GB'"),
        ("bench split=a/x.npz", "split=a/x.npz holds 2 arrays. Choose one with --key:"),
        ("info split=b/x.npz", "split=b/x.npz does not exist"),
        ("bench split=a/x.npz:/x --unpack --axis 5", "--axis 5 is not an axis"),
        ("convert split=a/x.npz:/x split=a/x.npy", "all of it with --force."),
    ],
)
def test_errors_name_flags(tmp_path, monkeypatch, arguments, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "split=a").mkdir()
    np.savez("split=a/x.npz", x=[1], y=[2]), np.save("split=a/x.npy", [1])
    assert words in command_line(*arguments.split()).stderr


def test_no_message_names_a_private_class():
    for attempt in (
        lambda: gpuslab.diagnose(gpuslab.open([1])),
        lambda: gpuslab.open(gpuslab.sequences([np.ones(2)])),
        lambda: gpuslab.plan(shape=(9, 9), colour=1),
        lambda: gpuslab.info("x.npy", colour=1),
    ):
        with pytest.raises(TypeError) as caught:
            attempt()
        assert not re.search("LazyArray|Sequences|Options", str(caught.value))


@pytest.mark.parametrize("shape", ["34126x187500", "34126,250,250,3", "(34126, 187500)", "34126 X 187500"])
def test_shapes_as_people_type_them(shape):
    assert gpuslab.plan(shape=shape, memory="4g").dataset_bytes == 34126 * 750_000


def test_files_are_not_read_and_the_code_runs(tmp_path):
    path, spent = FORMATS["hdf5, gzip"](tmp_path, sample((1000, 50), "float64")), Spent()
    np.save(tmp_path / "it's labels.npy", np.arange(1000))
    plan = gpuslab.plan(path, tmp_path / "it's labels.npy", dtype="float32", memory="100kB", batch_size=10)
    assert (spent.bytes_read, plan.dataset_bytes, plan.narrower_bytes, plan.fits) == (0, 208_000, 104_000, False)
    assert run_python(f"{plan.code}\nprint(x.dtype, y.dtype, len(feed))") == "float32 int64 100\n"


@pytest.mark.parametrize("group", ["", "train/"])
def test_a_files_arrays_with_equal_rows_are_planned_together(tmp_path, group):
    with h5py.File(path := tmp_path / "train.h5", "w") as file:
        arrays = {"answers": np.arange(40), "images": sample((40, 50)), "mean": sample((50,)), "scale": 2.0}
        for key, array in {**arrays, "names": [b"a.jpg"] * 40}.items():
            file[group + key] = array
    plan = gpuslab.plan(path, memory="1GB", batch_size=10)
    apart = gpuslab.plan(f"{path}:/{group}images", f"{path}:/{group}answers", memory="1GB", batch_size=10)
    assert (plan.arrays, plan.slab_bytes) == (apart.arrays, apart.slab_bytes)
    assert plan.left_out == tuple(group + key for key in ["mean", "names", "scale"])
    if group:
        assert run_python(f"{plan.code}\nprint(x.ndim, y.ndim, len(feed))") == "2 1 4\n"
    else:
        assert "Left out  mean, names, scale" in command_line("plan", path, "--memory", "1GB").stdout


def test_text_beside_a_single_array_is_listed_once(tmp_path):
    paths = [tmp_path / "train.h5", tmp_path / "test.zarr"]
    for path in paths:
        gpuslab.save(path, {"images": sample((3, 5)), "names": ["a", "b", "c"]})
    assert gpuslab.plan(*paths, memory="1GB").left_out == ("names",)


def test_a_group_of_shards_is_planned_without_the_other_groups(tmp_path):
    for number in (1, 2):
        gpuslab.save(tmp_path / f"part{number}.h5", dict.fromkeys(["train/x", "train/y", "test/x"], np.arange(4)))
    plan = gpuslab.plan(tmp_path / "part*.h5:/train", memory="1GB")
    assert (len(plan.arrays), plan.left_out) == (2, ())


def test_an_unreadable_array_is_not_passed_over(tmp_path):
    np.savez(tmp_path / "x.npz", x=sample((3, 5)), settings={"rate": 1})
    with pytest.raises(gpuslab.GpuslabError, match=r"settings .* name each as PATH:/KEY"):
        gpuslab.plan(tmp_path / "x.npz", memory="1GB")


def test_the_users_units_and_the_models_share():
    def shown(size="28GB", memory="4GB", **options):
        return repr(gpuslab.plan(size=size, row=1000, memory=memory, **options))

    assert shown().startswith("28 GB ") and "the card, 4 GB" in shown() and "GiB" not in shown()
    assert shown(memory="4GiB").startswith("28 GB ") and "the card, 4 GiB" in shown(memory="4GiB")
    assert shown("28Gi").startswith("28 GiB ")
    assert "1 GB by default: a quarter" in shown()
    assert "by default: half" in shown(memory="900MB") and "512 MiB by default: the least" in shown(memory="1.5GiB")
    assert "2 GB, as you reserved: 50% of the free" in shown(reserve="50%")


def test_the_command():
    arguments = ["plan", "--shape", "34126x187500", "--memory", "3775729664", "--batch-size", "128"]
    report = json.loads(command_line(*arguments, "--json").stdout)
    # Three quarters of the memory, less a thirty-second of that, hold 3,657 rows: 28 whole batches.
    assert (report["rows_per_slab"], report["n_slabs"], report["dataset_bytes"]) == (3584, 10, 25_594_500_000)
    assert "3,584 rows (28 batches of 128)" in command_line(*arguments).stdout
    too_large = command_line(*arguments[:-1], 4000)
    assert too_large.returncode == 1
    assert "The largest that does has 3,775" in too_large.stdout


def test_the_live_card(cards):
    cards("8192 8000 0 40 0", "4096 3000 0 40 77")

    def planned(*arguments, **variables):
        done = command_line("plan", "--shape", "9x9", "--json", *arguments, THEANO_FLAGS="", **variables)
        report = json.loads(done.stdout)
        return report["total_bytes"] / MiB, report["other_bytes"] / MiB

    assert planned() == (8192, 192)
    assert planned("--device", "cuda1") == planned(CUDA_VISIBLE_DEVICES="1,0") == (4096, 1096)
    assert planned("--memory", "80%", CUDA_VISIBLE_DEVICES="GPU-00000001") == (4096, 1696)


@needs_pygpu
def test_a_device_through_pygpu():
    done = command_line("plan", "--shape", "9x9", "--json", "--device", "opencl0:0", POCL_MEMORY_LIMIT="1")
    assert json.loads(done.stdout)["total_bytes"] == 2**30


@pytest.mark.parametrize(
    "arguments",
    [
        "plan --shape 9x9 --memory lots",
        "plan --shape 9x9 --memory -4GB",
        "plan --shape 9x9 --memory 180%",
        "plan --shape 9x9 --memory 1GB --reserve 2GB",
        "plan --shape 9x9 --memory 1GB --dtype text",
        "plan --shape 9x9 --memory 1GB --batch-size 0",
        "plan --shape 9x9 --device abacus",
        "plan --shape 9xx9 --memory 1GB",
        "plan --shape 34,126x187,500 --memory 1GB",
        "plan --memory 1GB",
        "plan missing.npy --memory 1GB",
        "plan --colour",
        "bench missing.npy",
        "dance",
    ],
)
def test_nonsense_gets_one_line(arguments):
    done = command_line(*arguments.split())
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)


def test_planning_imports_little():
    program = """
        import sys, gpuslab.cli.main
        print("numpy" in sys.modules)
        gpuslab.plan(shape=(9, 9), memory="1GB")
        print([name for name in ("theano", "pygpu", "h5py", "pynvml") if name in sys.modules])
    """
    assert run_python(program) == "False\n[]\n"
    assert gpuslab.__version__ in command_line("--version").stdout
    assert "Examples" in (help := command_line().stdout) and "..." not in help.partition("Commands:")[2]


def test_bench_on_a_file_system_that_cannot_sync(tmp_path, monkeypatch):
    def refuse(file):
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fdatasync", refuse)
    evict(FORMATS["npy"](tmp_path, sample((3, 3))))


@needs_pygpu
def test_bench(tmp_path):
    path = FORMATS["npy"](tmp_path, sample((3000, 100)))
    report = json.loads(command_line("bench", path, "--json", "--device", "opencl0:0").stdout)
    slowest = min(report["cold_bytes_per_second"], report["upload_bytes_per_second"])
    assert report["rows_per_second"] == pytest.approx(slowest / 400)
    assert report["limit"] == ("disk" if slowest == report["cold_bytes_per_second"] else "upload")
    assert "no device" in command_line("bench", path, THEANO_FLAGS="device=cpu").stdout
