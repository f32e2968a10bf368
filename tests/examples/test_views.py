"""What `show` and `browse` draw, and what the cards say, for the kinds of data that people have."""

import h5py
import numpy as np
import pytest

import gpuslab
from gpuslab import GpuslabError
from tests.examples.test_jupyter import HOSTILE, Page
from tests.support import assert_same, sample, write_hdf5, write_zarr2

RANDOM = np.random.RandomState(0)


def pictures(figure):
    figure._repr_png_()
    return [axes.images[0].get_array() for axes in figure.axes]


@pytest.mark.parametrize("kind", [None, "signals"])
@pytest.mark.parametrize("shape", [(50_000,), (50_000, 1, 1), (50_000, 3)], ids=str)
def test_a_series_is_lines_over_time(shape, kind):
    series = RANDOM.randn(*shape).cumsum(0)
    for seed in (0, 3):
        lines = [axes.lines[0] for axes in gpuslab.open(series).show(kind=kind, seed=seed).axes]
        assert_same(
            np.transpose([line.get_ydata() for line in lines]), series.reshape(50_000, -1)[lines[0].get_xdata()]
        )
        assert lines[0].get_xdata()[0] == 2000 * seed


@pytest.mark.parametrize("values", [RANDOM.randn(5000, 3), np.arange(5000) // 500], ids=["a table", "sorted labels"])
def test_what_is_no_series_gets_histograms(values):
    assert all(axes.patches and not axes.lines for axes in gpuslab.open(values).show().axes)


def test_a_long_row_keeps_its_spikes():
    signal = np.sin(np.arange(10**6) / 1000.0)[None]
    signal[0, 123_457] = 50
    [line] = gpuslab.open(signal).show().axes[0].lines
    assert (line.get_ydata().max(), len(line.get_ydata()) < 10**4) == (50, True)


@pytest.mark.parametrize("dtype", ["u1", "u2", "f4"])
def test_an_image_looks_the_same_beside_any_others(dtype):
    images = (RANDOM.rand(200, 8, 8) * np.linspace(20, 250 if dtype == "u1" else 4000, 200)[:, None, None]).astype(
        dtype
    )
    array, seen, scales = gpuslab.open(images), {}, set()
    for seed in range(6):
        figure = array.show(30, seed=seed)
        scales.add(figure.get_suptitle())
        for axes, picture in zip(figure.axes, pictures(figure)):
            assert_same(seen.setdefault(axes.get_title(), picture.data), picture.data)
    assert (len(seen) < 180, len(scales), "black to white is" in scales.pop()) == (True, 1, True)


@pytest.mark.parametrize("fill", [np.nan, np.inf, -9999, 9.96921e36, 281.5])
def test_an_offset_and_missing_values(tmp_path, fill):
    fields = (280 + 3 * RANDOM.randn(20, 16, 16)).astype("f4")
    fields[:, :6] = fill
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["x"] = fields
        file["x"].attrs.update({"_FillValue": fill} if fill == 281.5 else {})
    with pytest.warns(gpuslab.GpuslabWarning) if fill == 281.5 else np.errstate():
        figure = gpuslab.open(tmp_path / "x.h5").show()
    for picture in pictures(figure):
        assert (picture.mask[:6].all(), picture.mask[6:].any(), picture[6:].std() > 0.1) == (True, False, True)
    assert "missing values are orange" in figure.get_suptitle()


@pytest.mark.parametrize(("count", "axis"), [(2, 1), (2, 3), (4, 1), (4, 3), (6, 1)])
def test_a_panel_for_each_channel(count, axis):
    channels = RANDOM.rand(1, count, 20, 30)
    shown = pictures(gpuslab.open(np.moveaxis(channels, 1, axis)).show())
    np.testing.assert_allclose(shown, channels[0])


def test_outliers_are_not_missing_but_a_masks_void_is():
    assert (
        sum(bar.get_height() for bar in gpuslab.open(RANDOM.choice([200, 201, 404], 900)).show().axes[0].patches) == 900
    )
    [mask] = pictures(gpuslab.open(np.tile(np.array([0, 1, 2, 255], "u1"), (1, 12, 3))).show())
    assert mask[0, :4].tolist() == [0, 0.5, 1, None]


def test_alpha_and_volumes():
    rgba = np.concatenate([sample((1, 9, 9, 3), "u1"), np.full((1, 9, 9, 1), 255, "u1")], 3)
    np.testing.assert_allclose(pictures(gpuslab.open(rgba).show()), rgba / 255)
    volumes = RANDOM.rand(1, 2, 11, 20, 20)
    np.testing.assert_allclose(pictures(figure := gpuslab.open(volumes).show()), volumes[0, :, 5])
    assert "slice 5 of 11" in figure.get_suptitle()


@pytest.mark.parametrize("shape", [(64, 1000), (1000, 64), (2, 500)], ids=str)
def test_channels_of_a_signal_are_stacked(shape):
    lines = gpuslab.open(RANDOM.randn(5, *shape) * 1e-5).show().axes[0].lines
    assert [round(line.get_ydata().mean()) for line in lines] == list(range(min(shape)))
    assert all(line.get_ydata().std() > 0.1 for line in lines)


def test_wide_tables_and_large_constants():
    table = RANDOM.randn(300, 40)
    table[:, 0], table[:, 1], table[:, 2], table[::3, 3] = 1e17, 1e17 + 16 * (table[:, 1] > 0), np.nan, -9999
    figure = gpuslab.open(table).show(kind="table")
    figure._repr_png_()
    assert [sum(bar.get_height() for bar in axes.patches) for axes in figure.axes[:4]] == [300, 300, 0, 200]
    assert "the first 32 of 40 columns" in figure.get_suptitle()


@pytest.mark.parametrize(
    "name",
    ["u.npy", "s.npy", "t.npz:/t", "t.h5:/any", "t.h5:/fixed", "t.h5:/numbers", "t.txt", "windows.txt"],
)
def test_text_labels_by_path(tmp_path, name):
    labels = ["cat", "dög", "a very long name of a class that goes on and on"]
    encoded = np.char.encode(labels)
    np.save(tmp_path / "u", labels), np.save(tmp_path / "s", encoded), np.savez(tmp_path / "t", t=labels, other=[1])
    (tmp_path / "t.txt").write_text("\n".join(labels) + "\n")
    (tmp_path / "windows.txt").write_bytes("\r\n".join(labels).encode("utf-16"))
    with h5py.File(tmp_path / "t.h5", "w") as file:
        file["any"], file["fixed"], file["numbers"] = labels, encoded, [2, 1, 0]
        file["numbers"].attrs["classes"] = labels[::-1]
    titles = [axes.get_title() for axes in gpuslab.open(sample((3, 9, 9))).show(labels=f"{tmp_path}/{name}").axes]
    assert titles == ["row 0: cat", "row 1: dög", "row 2:\na very lo\N{HORIZONTAL ELLIPSIS}n and on"]


def test_pickled_labels_are_refused(tmp_path):
    np.save(tmp_path / "t.npy", np.array(["a", "b"], object))
    with pytest.raises(GpuslabError, match="Save it as"):
        gpuslab.open(sample((2, 9, 9))).show(labels=tmp_path / "t.npy")


def test_browse_shows_a_failed_read_and_recovers(tmp_path):
    path = write_zarr2(tmp_path, sample((300, 9, 9)), chunks=(1, 9, 9))
    pager = gpuslab.open(path).browse(1)
    slider, page = pager.children
    for chunk in path.glob("2??.0.0"):
        chunk.write_bytes(b"damaged")
    for slider.value in range(200, 210):
        if page not in pager.children:
            break
    assert f"read rows {slider.value} to" in pager.children[1].value
    slider.value = 1
    assert pager.children[1].value[1:4] == b"PNG"


def test_describe_and_info_are_tables(tmp_path):
    described = gpuslab.open(np.arange(200.0).reshape(2, 100)).describe()
    assert repr(described).splitlines()[3].split() == ["1", "1", "101", "51", "50", "0"]
    assert "first 40 of 100" in Page(described).text
    assert "all" in repr(gpuslab.open(np.ones((2, 2))).describe(None))
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["x"], file[HOSTILE], file["names"] = np.ones((5, 3), "f4"), np.arange(5), ["a"]
    with pytest.raises(KeyError, match=r"gpuslab\.info"):
        gpuslab.open(tmp_path / "x.h5")
    page = Page(found := gpuslab.info(tmp_path / "x.h5"))
    assert ("script" in page.tags, HOSTILE in page.text, "5 x 3" in repr(found)) == (False, True, True)


def test_cards_of_shards_and_slices(tmp_path):
    for number in range(3):
        (tmp_path / str(number)).mkdir()
        np.save(tmp_path / f"{number}.npy", sample((25, 8)))
        write_hdf5(tmp_path / str(number), sample((25, 8)), chunks=(10, 4))
    flat, chunked = gpuslab.open(tmp_path / "*.npy"), gpuslab.open(tmp_path / "*/*.h5")
    for array, words in [
        (flat, "in 3 files"),
        (flat[30:40], "in 1 file;"),
        (flat[30:40], "[30:40, :] of 75 x 8"),
        (chunked, "in 18 chunks, in 3 files"),
        (chunked[24:26, :4], "in 2 chunks, in 2 files"),
        (chunked[::-25, 3:5], "in 6 chunks, in 3 files"),
        (chunked[:0], "in 0 chunks"),
    ]:
        assert words in Page(array).text
