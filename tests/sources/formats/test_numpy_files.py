"""What an npy or npz file holds beyond one plain array: further arrays, checksums, and floats that NumPy lacks."""

import pickle
import re
import zipfile

import numpy as np
import pytest

import gpuslab
from gpuslab import GpuslabError
from gpuslab.sources.storage.files import OpenFile
from tests.support import assert_same, sample, write_npz
from tests.support.numpy_files import X, damaged, epoch, names_in, refusal_of, saved, written


class TestSavedSeveralTimes:
    def test_parts_that_agree(self, tmp_path):
        path = written(tmp_path / "x.npy", saved(X[:200], X[:0], np.asfortranarray(X[200:500]), X[500:].astype(">f4")))
        whole, first = names_in(refusal_of(path))
        assert_same(gpuslab.open(first), X[:200])
        assert_same(pickle.loads(pickle.dumps(gpuslab.open(whole)))[::-7], X[::-7])
        assert_same(gpuslab.open(path, key="2-3"), X[200:])
        with pytest.raises(KeyError, match="up to 3"):
            gpuslab.open(path, key="4")

    def test_parts_that_differ(self, tmp_path):
        path = written(tmp_path / "x.npy", saved(X, np.arange(600)))
        assert_same(gpuslab.open(names_in(refusal_of(path))[0]), np.arange(600))
        with pytest.raises(GpuslabError, match="must agree"):
            gpuslab.open(path, key="all")

    def test_thousands_of_parts_along_a_later_axis(self, tmp_path):
        values = sample((3, 2500))
        path = written(tmp_path / "x.npy", saved(*np.split(values, range(1, 2000), axis=1)))
        assert_same(gpuslab.open(path, key="all", axis=1), values.T)

    @pytest.mark.parametrize("kept", [3, 50, 1000])
    def test_last_part_cut_off(self, tmp_path, kept):
        path = written(tmp_path / "x.npy", saved(X[:100], X[100:]) + saved(X)[:kept])
        with pytest.raises(GpuslabError, match="truncated") as raised:
            gpuslab.open(path, key="all")
        assert_same(gpuslab.open(*names_in(str(raised.value))), X)

    def test_rows_appended_without_the_header(self, tmp_path):
        path = written(tmp_path / "x.npy", saved(X[:100]) + X[100:].tobytes())
        arguments = re.search(r"open it with (.*?offset=\d+)", refusal_of(path))[1]
        assert_same(eval(f"gpuslab.open(path, {arguments})"), X)

    def test_padding_is_no_data(self, tmp_path):
        assert_same(gpuslab.open(written(tmp_path / "x.npy", saved(X) + b"\r\n")), X)

    def test_among_shards(self, tmp_path):
        for number, parts in enumerate([[X[:100]], [X[100:200], X[200:300]], [X[300:400], X[400:]]]):
            written(tmp_path / f"{number}.npy", saved(*parts))
        assert "1.npy holds" in refusal_of(tmp_path)
        assert_same(gpuslab.open(f"{tmp_path}/*.npy:/all"), X)

    def test_shards_of_several_arrays_along_a_later_axis(self, tmp_path):
        for number in range(2):
            written(tmp_path / f"{number}.npy", saved(X[:100].T, X[100:].T))
        assert_same(gpuslab.open(f"{tmp_path}/*.npy:/all", axis=1), np.concatenate([X, X]))

    def test_a_number_is_no_key(self, tmp_path):
        with pytest.raises(GpuslabError, match="key=1 is no str"):
            gpuslab.open(written(tmp_path / "x.npy", saved(X, X)), key=1)

    @pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
    def test_inside_npz(self, tmp_path, compression):
        with zipfile.ZipFile(tmp_path / "x.npz", "w", compression) as archive:
            archive.writestr("x.npy", saved(X, X))
        assert "Unpack x.npy" in refusal_of(tmp_path / "x.npz")


def test_the_root_of_an_npz_file_is_its_only_array(tmp_path):
    assert_same(gpuslab.open(f"{write_npz(tmp_path, X)}:/"), X)


def with_label(array):
    table = np.zeros(len(array), [("label", "i2"), ("x", array.dtype, array.shape[1:])])
    table["x"] = array
    return table


WHOLE_READS = {
    "asarray": np.asarray,
    "reduction": lambda a: a.max(0),
    "epoch": epoch,
    "epoch in order": lambda a: epoch(a, shuffle=False),
    "backwards": lambda a: [np.asarray(a[start : start + 500]) for start in range(0, len(a), 500)[::-1]],
    "permutation": lambda a: [a[rows] for rows in np.array_split(np.random.RandomState(0).permutation(len(a)), 9)],
}


class TestChecksum:
    @pytest.mark.parametrize("read", WHOLE_READS)
    @pytest.mark.parametrize(
        ("arrange", "field"), [(np.asarray, None), (np.asfortranarray, None), (with_label, "x"), (with_label, "label")]
    )
    def test_whatever_reads_a_whole_member_checks_it(self, tmp_path, arrange, field, read):
        path = write_npz(tmp_path, arrange(np.resize(X, (2000, 300))))
        WHOLE_READS[read](gpuslab.open(path, field=field))
        array = gpuslab.open(damaged(path), field=field)
        for action in (WHOLE_READS[read], lambda a: a[0]):
            with pytest.raises(GpuslabError, match=r"data\.npz.*checksum"):
                action(array)

    def test_shards_that_are_opened_again_and_again(self, tmp_path):
        for number in range(70):
            np.savez(tmp_path / f"{number}.npz", x=X[:40])
        damaged(tmp_path / "33.npz")
        array = gpuslab.open(tmp_path)
        np.asarray(array[::2])
        with pytest.raises(GpuslabError, match=r"33\.npz.*checksum"):
            np.asarray(array[1::2])

    def test_a_small_read_pays_nothing_and_a_scan_reads_once(self, tmp_path, monkeypatch):
        expected = np.resize(X, (3000, 1000))
        array, counts = gpuslab.open(write_npz(tmp_path, expected)), []
        read = OpenFile.read
        monkeypatch.setattr(OpenFile, "read", lambda *given: counts.append(given[2]) or read(*given))
        assert_same(array[7], expected[7])
        assert counts == []
        assert_same(gpuslab.open(tmp_path / "data.npz"), expected)
        assert sum(counts) < 10_000


def as_descr(array, descr):
    header = repr({"descr": descr, "fortran_order": np.isfortran(array), "shape": array.shape}).encode() + b"\n"
    return b"\x93NUMPY\x01\x00" + len(header).to_bytes(2, "little") + header + array.tobytes("A")


def advice_for(path, words):
    with pytest.raises(GpuslabError, match=words) as raised:
        gpuslab.open(path)
    return re.search("`(.*)`", str(raised.value))[1]


@pytest.mark.parametrize("descr", ["<V2", "|V2", "bfloat16"])
@pytest.mark.parametrize("order", "CF")
def test_advice_for_bfloat16(tmp_path, descr, order):
    data = as_descr((X.view("u4") >> 16).astype("u2", order), descr)
    with zipfile.ZipFile(tmp_path / "x.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", data)
    for path in (written(tmp_path / "x.npy", data), tmp_path / "x.npz"):
        assert_same(eval(advice_for(path, "bfloat16"), {"numpy": np, "gpuslab": gpuslab}), X)


@pytest.mark.parametrize(("descr", "kind"), [("<V1", "e4m3fn"), ("<f1", "e5m2"), ("float8_e4m3fnuz", "e4m3fnuz")])
def test_advice_for_float8(tmp_path, descr, kind):
    bits = X.astype("u1")
    advice = advice_for(written(tmp_path / "x.npy", as_descr(bits, descr)), f"float8_{kind}")
    stand_in = type("ml_dtypes", (), {f"float8_{kind}": "u1"})
    assert_same(eval(advice, {"numpy": np, "gpuslab": gpuslab, "ml_dtypes": stand_in}), X)
