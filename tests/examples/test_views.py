"""What `show` and `browse` draw, and what the cards say, for the kinds of data that people have."""

import h5py
import numpy as np
import pytest

import gpuslab
from gpuslab import GpuslabError
from gpuslab.display.gallery import Gallery
from tests.support import assert_same, sample, write_hdf5, write_zarr2
from tests.support.pages import HOSTILE, Page

pytestmark = pytest.mark.examples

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


def page(array, first, n, **options):
    return Gallery(array._view, n, None, options.get("labels"), None).figure(np.arange(first, first + n))


@pytest.mark.parametrize("n", [1, 4])
@pytest.mark.parametrize("fill", [-9999, 1e20])
def test_a_fill_value_in_a_few_rows_is_missing(fill, n):
    images = (20 + RANDOM.randn(3000, 8, 8)).astype("f4")
    images[1500], images[1501, 2, 2], images[1502, 3, 3] = fill, fill, -999
    shown = pictures(page(gpuslab.open(images), 1500, n))
    assert [np.ma.count_masked(each) for each in shown] == [64, 1, 1, 0][:n]
    assert all(each.std() > 0.1 for each in shown[1:])


@pytest.mark.parametrize("dtype", ["bool", "u1", "i8", "f4"])
def test_every_class_of_a_mask_is_visible(dtype):
    masks = np.zeros((5000, 32, 32), dtype)
    masks[4000, :4, :4], masks[4001, 0, :3] = 1, [1, 2, 200]
    first, second = pictures(page(gpuslab.open(masks), 4000, 2))
    shades = np.unique([first, second])
    assert (len(shades), np.diff(shades).min() > 0.3) == (len(np.unique(masks)), True)


def test_a_mask_that_was_converted_to_rgb():
    masks = np.zeros((12, 300, 300, 3), "u1")
    masks[:, :90], masks[:, 200] = 1, 2
    assert np.unique(pictures(gpuslab.open(masks).show())).tolist() == [0, 0.5, 1]


@pytest.mark.parametrize("noise", [0, 0.1])
def test_thin_lines_and_lone_nans_survive_pooling(noise):
    images = RANDOM.rand(12, 512, 512) * noise
    images[:, 101], images[:, :, 333], images[:, 7, 7] = 1, 1, np.nan
    for picture in pictures(gpuslab.open(images).show()):
        assert (picture.shape, picture.mask[1, 1], np.ma.count_masked(picture)) == ((128, 128), True, 1)
        assert min(picture[25].min(), picture[:, 83].min()) > 0.25 > 2 * picture[50, 50]


@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_saturated_pixels_are_values(dtype):
    images = RANDOM.randint(0, 16, (4, 32, 32)).astype(dtype)
    images[:, 5, 5] = np.iinfo(dtype).max
    figure = gpuslab.open(images).show()
    assert all(picture[5, 5] == 1 and not np.ma.is_masked(picture) for picture in pictures(figure))
    assert ("missing" in figure.get_suptitle(), "clipped" in figure.get_suptitle()) == (False, dtype == "u2")


@pytest.mark.parametrize("shape", [(3, 500), (3, 4, 500)], ids=str)
def test_points_between_nans_are_drawn(shape):
    values = RANDOM.randn(*shape)
    values[..., ::2] = np.nan
    line = gpuslab.open(values).show().axes[0].lines[0]
    assert (line.get_marker(), line.get_markevery()) == (".", [False, True] * 250)


def test_a_clipped_artefact_is_named():
    eeg = RANDOM.randn(2, 16, 1000)
    assert "clipped" not in gpuslab.open(eeg).show().get_suptitle()
    eeg[1, 9, 500] = 300
    assert "clipped in channel 9" in gpuslab.open(eeg)[:, 8:].show().get_suptitle()


def test_a_slice_shows_the_stored_numbers():
    images, table = gpuslab.open(sample((53, 9, 9))), gpuslab.open(RANDOM.randn(500, 36))
    assert [axes.get_title() for axes in images[50:].show(labels=list("abc")).axes][::2] == ["row 50: a", "row 52: c"]
    assert [axes.get_title() for axes in table[:, 32::2].show().axes] == ["column 32", "column 34"]
    [axes] = table[100::2, 7:8].show(kind="signals").axes
    assert (axes.get_ylabel(), list(axes.lines[0].get_xdata()[:2])) == ("column 7", [100, 102])
    assert table[:, 2:].show().axes[0].lines[0].get_xdata()[0] == 2


@pytest.mark.parametrize("kind", ["signals", "table"])
def test_labels_of_a_series_or_a_table_get_a_panel(kind):
    figure = gpuslab.open(RANDOM.randn(600, 2).cumsum(0)).show(kind=kind, labels=["sit"] * 200 + ["walk"] * 400)
    figure._repr_png_()
    assert (len(figure.axes), [each.get_text() for each in figure.axes[2].get_yticklabels()]) == (3, ["sit", "walk"])


@pytest.mark.parametrize("fill", [np.nan, np.inf, -9999, 9.96921e36, 281.5])
def test_an_offset_and_missing_values(tmp_path, fill):
    fields = (280 + 3 * RANDOM.randn(20, 16, 16)).astype("f4")
    fields[:, :6] = fill
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["x"] = fields
        file["x"].attrs.update({"_FillValue": fill} if fill == 281.5 else {})
    figure = gpuslab.open(tmp_path / "x.h5").show()
    for picture in pictures(figure):
        assert (picture.mask[:6].all(), picture.mask[6:].any(), picture[6:].std() > 0.1) == (True, False, True)
    assert "missing values are orange" in figure.get_suptitle()


@pytest.mark.parametrize(("count", "axis"), [(2, 1), (2, 3), (4, 1), (4, 3), (6, 1)])
def test_a_panel_for_each_channel(count, axis):
    channels = RANDOM.rand(1, count, 20, 30)
    shown = pictures(gpuslab.open(np.moveaxis(channels, 1, axis)).show())
    np.testing.assert_allclose(shown, channels[0])


def test_outliers_are_not_missing():
    assert (
        sum(bar.get_height() for bar in gpuslab.open(RANDOM.choice([200, 201, 404], 900)).show().axes[0].patches) == 900
    )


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


@pytest.mark.parametrize("row_shape", [(9, 9), (9, 9, 4), (50,), (3,)], ids=str)
def test_in_browse_only_a_damaged_page_fails(tmp_path, row_shape):
    path = write_zarr2(tmp_path, sample((30, *row_shape)), chunks=(2, *row_shape))
    for number in (0, 10):
        next(path.glob(f"{number}.0*")).write_bytes(b"damaged")
    pager = gpuslab.open(path).browse(2)
    for pager.children[0].value in (0, 2, 20, 22):
        row, shown = (child.value for child in pager.children)
        assert f"read rows {row} to" in shown if row in (0, 20) else shown[1:4] == b"PNG"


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
