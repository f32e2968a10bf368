"""`gpuslab convert` on folders of images. Each has four coloured quarters, which show any turn or crop."""

import json
import os

import h5py
import numpy as np
import pytest
from PIL import Image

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
    images, _ = convert(tmp_path / "photos", "--resize", "32")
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
        assert list(file["labels"].attrs["classes"]) == ["cat", "dög", "n2", "n10"]
    assert "README.txt" in report and "._1.png" not in report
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


def test_splits_that_pass_for_classes_get_a_warning(tmp_path):
    for name in ("train/cat", "train/dog", "valid/cat", "valid/dog"):
        save(tmp_path / f"photos/{name}/1.png", quarters())
    assert "convert each part alone" in command_line("convert", tmp_path / "photos", tmp_path / "out.h5").stderr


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


def test_twelve_bits_in_sixteen_get_a_warning(tmp_path):
    save(tmp_path / "photos/1.png", np.full((4, 4), 4095, "u2"))
    assert "nearly black" in command_line("convert", tmp_path / "photos", tmp_path / "out.h5").stderr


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
