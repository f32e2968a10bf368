"""`gpuslab convert` on folders of images. Each has four coloured quarters, which show any turn or crop."""

import json
import os

import h5py
import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, PngImagePlugin

import gpuslab
from tests.support import PEAK_RSS, assert_same, command_line, run_python

COLOURS = np.array([[[200, 30, 30], [30, 200, 30]], [[30, 30, 200], [220, 220, 40]]], np.uint8)


def quarters(height=64, width=96):
    return COLOURS.repeat(height // 2, 0).repeat(width // 2, 1)


def save(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, **options)


def convert(folder, *flags, name="out.h5"):
    done = command_line("convert", folder, folder.parent / name, *flags)
    assert done.returncode == 0, done.stderr
    return np.asarray(gpuslab.open(folder.parent / name, None if name.endswith("npy") else "images")), done.stdout


def corners(images):
    return images[:, 3::24, 3::24].astype(int)  # of 32 x 32


def test_every_orientation_comes_out_upright(tmp_path):
    upright = quarters(256, 384)
    turned = upright.swapaxes(0, 1)
    stored = [upright, upright[:, ::-1], upright[::-1, ::-1], upright[::-1]]
    stored += [turned, turned[::-1], turned[::-1, ::-1], turned[:, ::-1]]
    for ending in ("jpg", "png", "tif", "webp"):
        for orientation, values in enumerate(stored, 1):
            (exif := Image.Exif())[0x0112] = orientation
            save(tmp_path / f"photos/{orientation}.{ending}", values, exif=exif)
    images, _ = convert(tmp_path / "photos", "--resize", "32x48")
    assert images.shape == (32, 32, 48, 3)
    np.testing.assert_allclose(images[:, 8::16, 12::24].astype(int), [COLOURS] * 32, atol=8)
    assert convert(tmp_path / "photos", name="whole.npy")[0].shape == (32, 256, 384, 3)


def test_every_mode(tmp_path):
    rgb, grey = Image.fromarray(quarters()), quarters()[..., 0]
    as_grey = COLOURS[..., :1].repeat(3, 2)
    half_clear, on_white = np.dstack([quarters(), np.where(grey == 30, 0, 255).astype("u1")]), COLOURS.copy()
    on_white[COLOURS[..., 0] == 30] = 255
    cases = {
        "UPPER.JPG": (rgb, COLOURS),
        "cmyk.jpeg": (rgb.convert("CMYK"), COLOURS),
        "palette.gif": (rgb.quantize(4), COLOURS),
        "plain.bmp": (rgb, COLOURS),
        "grey.png": (grey, as_grey),
        "sixteen.png": (grey.astype("u2") * 257, as_grey),
        "sixteen.tif": (grey.astype(">u2") * np.array(257, ">u2"), as_grey),
        "float.tiff": (grey / np.float32(255), as_grey),
        "alpha.png": (half_clear, on_white),
        "palette with alpha.png": (Image.fromarray(half_clear).quantize(4), on_white),
        "bits.png": (grey > 100, (as_grey > 100) * 255),
    }
    for name, (image, _) in cases.items():
        save(tmp_path / "photos" / name, image)
    images, _ = convert(tmp_path / "photos", "--resize", "32", "--dtype", "uint8")
    for name, found in zip(sorted(cases), corners(images)):
        np.testing.assert_allclose(found, cases[name][1], atol=8, err_msg=name)


def test_the_centre_is_cropped_and_nothing_is_squeezed(tmp_path):
    wide = np.zeros((100, 400, 3), np.uint8)
    wide[:, 140:260] = 255
    save(tmp_path / "photos/wide.png", wide), save(tmp_path / "photos/tall.png", wide.swapaxes(0, 1))
    assert (convert(tmp_path / "photos", "--resize", "20x20")[0] == 255).all()


@pytest.fixture
def photos(tmp_path):
    """Each image's value tells its class and its number."""
    for label, name in enumerate(["cat", "dög", "n2", "n10"]):
        for number in range(12):
            save(tmp_path / f"photos/{name}/{number}.png", np.full((6, 8), 20 * label + number, np.uint8))
    for stray in ("README.txt", "cat/Thumbs.db", "cat/._1.png", ".git/x.png", "__MACOSX/cat/x.png", "notes/a.md"):
        (tmp_path / "photos" / stray).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "photos" / stray).write_text("no image")
    os.symlink("..", tmp_path / "photos/cat/loop")
    return tmp_path / "photos"


def test_classes_order_and_strays(photos):
    images, report = convert(photos)
    assert_same(images[:, 0, 0, 0], (20 * np.arange(4)[:, None] + np.arange(12)).astype("u1").ravel())
    with h5py.File(photos.parent / "out.h5") as file:
        assert_same(file["labels"][:], np.arange(4, dtype="i4").repeat(12))
        assert list(file["labels"].attrs["classes"]) == ["cat", "dög", "n2", "n10", "notes"]
    assert "README.txt" in report and "._1.png" not in report
    assert "3: n10 (12)" in report and "4: notes (0)" in report and "ImageFolder" in report
    assert "Write to .h5" in command_line("convert", photos, photos.parent / "x.npy").stderr


def test_a_broken_image_stops_the_run_or_is_skipped_with_its_label(photos):
    (photos / "cat/0.png").write_bytes(b"")
    (photos / "n2/5.png").write_bytes((photos / "n2/5.png").read_bytes()[:45])
    done = command_line("convert", photos, photos.parent / "out.zarr")
    assert (done.returncode, "cat/0.png" in done.stderr, "--skip-unreadable" in done.stderr) == (2, True, True)
    assert os.listdir(photos.parent) == ["photos"]

    flags = ["--skip-unreadable", "--shuffle", "0", "--dtype", "float32", "--json"]
    images, report = convert(photos, *flags, name="out.zarr")
    labels = gpuslab.open(photos.parent / "out.zarr", "labels")[:].copy()
    assert_same((images[:, 0, 0, 0] // 20).astype("i4"), labels)
    assert (images.dtype, len(set(images[:, 0, 0, 0])), sorted(labels) == list(labels)) == ("float32", 46, False)
    assert sum("can't be read" in line for line in json.loads(report)["not_carried"]) == 2


@pytest.mark.parametrize(
    ("added", "flags", "message"),
    [
        ("n2/large.png", [], "--resize"),
        ("n2/large.png", ["--skip-unreadable"], "--resize"),
        ("cover.png", ["--resize", "4x4"], "cover.png lies beside"),
        ("n2/large.png", ["--resize", "4x4x3"], "a height and a width"),
        ("n2/large.png", ["--resize", "0x4"], "--resize '0x4'"),
        ("n2/large.png", ["--resize", "99999x99999"], "quarter of host_memory"),
        ("n2/large.png", ["--key", "x"], "Leave --key out"),
    ],
)
def test_refusals(photos, added, flags, message):
    save(photos / added, quarters())
    done = command_line("convert", photos, photos.parent / "out.h5", *flags)
    assert (done.returncode, os.listdir(photos.parent)) == (2, ["photos"])
    assert message in done.stderr


def labels_of(path):
    labels = gpuslab.open(path, "labels")
    return list(labels[:].copy()), list(labels.attrs["classes"])


def folder_of(folder, *names):
    for name in names:
        save(folder / name / "1.png", quarters())
    return folder


@pytest.mark.parametrize(
    "names",
    [
        ["train/cat", "valid/cat"],
        ["images"],
        ["trainset", "testset"],
        ["Train", "Test", "extra"],
        ["seg_train", "seg_test", "seg_pred"],
    ],
)
def test_the_parts_of_a_dataset_are_no_classes(tmp_path, names):
    done = command_line("convert", folder_of(tmp_path / "photos", *names), tmp_path / "out.h5")
    assert (done.returncode, "one level too high" in done.stderr, os.listdir(tmp_path)) == (2, True, ["photos"])


@pytest.mark.parametrize("names", [["car", "train"], ["freight_train", "night_train"]])
def test_trains_are_classes(tmp_path, names):
    assert "ImageFolder" not in convert(folder_of(tmp_path / "photos", *names))[1]
    assert labels_of(tmp_path / "out.h5") == ([0, 1], names)


@pytest.mark.parametrize("name", ["first.h5", "first.zarr"])
def test_classes_keep_their_numbers_in_a_second_set(tmp_path, name):
    (folder_of(tmp_path / "first", "ant", "caf\u00e9", "dog") / "bee").mkdir()
    convert(tmp_path / "first", name=name)
    assert labels_of(tmp_path / name) == ([0, 2, 3], ["ant", "bee", "caf\u00e9", "dog"])
    convert(folder_of(tmp_path / "second", "cafe\u0301", "bee"), "--classes-from", tmp_path / name)
    assert labels_of(tmp_path / "out.h5") == ([1, 2], ["ant", "bee", "caf\u00e9", "dog"])
    third = folder_of(tmp_path / "third", "ant", "eel")
    assert (
        "eel is none of" in command_line("convert", third, tmp_path / "x.h5", "--classes-from", tmp_path / name).stderr
    )


DEEP = np.random.RandomState(0).randint(0, 2**16, (8, 12, 3)).astype("u2")
GREY = DEEP[..., :1].repeat(3, 2)


def tiff(values, **options):
    return lambda path: tifffile.imwrite(path, values, **options)


def content(data):
    return lambda path: path.write_bytes(data)


def with_thumbnail(path):
    tifffile.imwrite(path, DEEP)
    tifffile.imwrite(path, DEEP[::4, ::4], subfiletype=1, append=True)


HALF_CLEAR = np.dstack([DEEP, np.where(DEEP[..., 0] % 2, 0, 2**16 - 1).astype("u2")])
DEPTHS = {
    "16 bits": {
        "colour.png": (content(imagecodecs.png_encode(DEEP)), DEEP),
        "grey.png": (content(imagecodecs.png_encode(DEEP[..., 0].copy())), GREY),
        "alpha.png": (content(imagecodecs.png_encode(HALF_CLEAR)), np.where(GREY % 2, 2**16 - 1, DEEP)),
        "colour.jp2": (content(imagecodecs.jpeg2k_encode(DEEP, reversible=True)), DEEP),
        "binary.ppm": (content(b"P6\n# a remark\n12 8\n65535\n" + DEEP.astype(">u2").tobytes()), DEEP),
        "plain.pgm": (content(b"P2 12 8 65535\n" + " ".join(map(str, DEEP[..., 0].flat)).encode()), GREY),
        "lzw.tif": (tiff(DEEP, compression="lzw", byteorder=">"), DEEP),
        "planes.tif": (tiff(np.moveaxis(DEEP, 2, 0), photometric="rgb", planarconfig="separate"), DEEP),
        "negative.tif": (tiff(DEEP[..., 0], photometric="miniswhite"), 2**16 - 1 - GREY),
        "turned.tif": (tiff(np.rot90(DEEP), extratags=[(274, "H", 1, 6)]), DEEP),
        "thumbnail.tif": (with_thumbnail, DEEP),
        "wide.png": (content(imagecodecs.png_encode((DEEP >> 8).astype("u1"))), (DEEP >> 8) * 257),
        "a narrow first.bmp": (lambda path: save(path, (DEEP >> 8).astype("u1")), (DEEP >> 8) * 257),
    },
    "12 bits": {"1.pgm": (content(b"P5 12 8 4095\n" + (DEEP[..., 0] >> 4).astype(">u2").tobytes()), GREY >> 4)},
    "signed bytes": {"1.tif": (tiff(DEEP[..., 0].astype("i1")), GREY.astype("i1").astype("f4"))},
    "floats": {"1.tif": (tiff(DEEP / -3.0, photometric="rgb"), (DEEP / -3.0).astype("f4"))},
    "bytes": {
        "planes.tif": (
            tiff(np.moveaxis(DEEP, 2, 0).astype("u1"), photometric="rgb", planarconfig=2),
            DEEP.astype("u1"),
        ),
        "turned.tif": (tiff(np.rot90(DEEP[..., 0]).astype("u1"), extratags=[(274, "H", 1, 6)]), GREY.astype("u1")),
        "turned bits.tif": (
            lambda path: save(path, np.rot90(DEEP[..., 0]) % 2 == 1, tiffinfo={274: 6}),
            (GREY % 2 * 255).astype("u1"),
        ),
    },
}


@pytest.mark.parametrize("depth", DEPTHS)
def test_images_keep_their_values(tmp_path, depth):
    (tmp_path / "photos").mkdir()
    for name, (write, _) in DEPTHS[depth].items():
        write(tmp_path / "photos" / name)
    images, report = convert(tmp_path / "photos")
    assert_same(images, np.stack([DEPTHS[depth][name][1] for name in sorted(DEPTHS[depth])]))
    assert ("white is 65,535" in report) == (depth == "16 bits")


def test_twelve_packed_bits(tmp_path):
    path, values = tmp_path / "photos/1.tif", DEEP[..., 0] >> 4
    path.parent.mkdir()
    packed = np.packbits(np.unpackbits(values.astype(">u2").view("u1")).reshape(-1, 16)[:, 4:]).reshape(8, 18)
    tifffile.imwrite(path, packed)
    with tifffile.TiffFile(path, mode="r+b") as file:
        file.pages[0].tags["BitsPerSample"].overwrite(12)
        file.pages[0].tags["ImageWidth"].overwrite(12)
    assert_same(convert(path.parent)[0][0], GREY >> 4)
    as_bytes = convert(path.parent, "--dtype", "uint8", name="bytes.npy")[0][0]
    assert_same(as_bytes, ((GREY >> 4) / 4095 * 255).round().astype("u1"))


def test_white_is_a_netpbm_files_own(tmp_path):
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos/1.pgm").write_bytes(b"P2 2 1 1000 200 1000")
    assert convert(tmp_path / "photos", "--dtype", "uint8")[0][0, 0, :, 0].tolist() == [51, 255]


def test_resizing_keeps_the_depth(tmp_path):
    save(tmp_path / "photos/1.png", quarters()[..., 0].astype("u2") + 7000)
    assert_same(
        corners(convert(tmp_path / "photos", "--resize", "32")[0])[0, ..., 0], COLOURS[..., 0].astype(int) + 7000
    )


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (tiff(np.zeros((5, 8, 12), "u1")), "odd.tif can't be read: it has 5 pages"),
        (tiff(np.zeros((5, 8, 12), "u2"), imagej=True, truncate=True), "it has 5 pages"),
        (tiff(np.zeros((8, 12, 6), "u2"), photometric="minisblack", planarconfig="contig"), "it has 6 channels"),
        (tiff(np.zeros((5, 8, 12), "u2"), truncate=True), "it has 5 pages"),
        (tiff(np.full((8, 12), 2**24 + 1, "u4")), "float32 would round"),
        (tiff(np.zeros((8, 12), "f4")), "values don't compare"),
    ],
)
def test_what_a_row_would_lose_is_refused(tmp_path, write, message):
    save(tmp_path / "photos/1.png", np.zeros((8, 12), "u1"))
    write(tmp_path / "photos/odd.tif")
    assert message in command_line("convert", tmp_path / "photos", tmp_path / "out.h5").stderr
    assert os.listdir(tmp_path) == ["photos"]


def test_odd_metadata_hides_no_pixels(tmp_path):
    (text := PngImagePlugin.PngInfo()).add_itxt("XML:com.adobe.xmp", "history " * 10**6, zip=True)
    save(tmp_path / "photos/text.png", quarters(), pnginfo=text)
    save(tmp_path / "photos/profile.png", quarters(), icc_profile=bytes(3 * 10**6))
    for ending in ("jpg", "png", "webp"):
        for number, exif in enumerate([b"Exif\0\0no directory", b"Exif\0\0II*\0\xff\xff", b"Exif\0\0MM"]):
            save(tmp_path / f"photos/{number}.{ending}", quarters(), exif=exif, dpi=(72, 72))
    np.testing.assert_allclose(corners(convert(tmp_path / "photos", "--resize", "32")[0]), [COLOURS] * 11, atol=8)


def test_shards_with_a_picture_beside_them_stay_shards(tmp_path):
    save(tmp_path / "parts/preview.png", quarters())
    np.save(tmp_path / "parts/1.npy", np.arange(3))
    assert "images are left out" in command_line("convert", tmp_path / "parts", tmp_path / "out.npy").stderr
    assert_same(np.load(tmp_path / "out.npy"), np.arange(3))


def test_content_and_not_a_name_tells_an_image_from_an_array(photos):
    assert "Give its folder" in command_line("convert", photos / "*/*.png", photos.parent / "x.h5").stderr
    with h5py.File(photos.parent / "by_name.h5", "w") as file:
        file["cat.png"] = np.arange(3)
    assert command_line("convert", f"{photos.parent}/by_name.h5:/cat.png", photos.parent / "x.npy").returncode == 0
    assert_same(np.load(photos.parent / "x.npy"), np.arange(3))


def test_images_in_the_destination_are_never_replaced(photos):
    convert(photos, name="out.zarr")
    inside = photos.rename(photos.parent / "out.zarr/photos")
    assert command_line("convert", inside, inside.parent, "--force").returncode == 2
    assert (inside / "cat/0.png").exists()


@pytest.mark.slow
def test_memory_does_not_grow_with_the_folder(tmp_path):
    save(tmp_path / "photos/0.jpg", quarters(500, 500))
    for number in range(1, 800):  # 600 MB
        os.link(tmp_path / "photos/0.jpg", tmp_path / f"photos/{number}.jpg")
    program = f"""
import sys, gpuslab.cli.main
{PEAK_RSS}
gpuslab.cli.main.commands(["convert", *sys.argv[1:]], standalone_mode=False)
print(peak_rss())
"""
    assert int(run_python(program, tmp_path / "photos", tmp_path / "out.zarr").split()[-1]) < 2e8
