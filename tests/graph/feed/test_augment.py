"""A feed's crops are made on the device, and a transform's results cross the bus as narrow as they can."""

import gc

import numpy as np
import pytest

import gpuslab
from gpuslab import RandomCrop
from tests.support import Spent, assert_same, read_only, sample, slow, write_npy
from tests.support.crops import crops_of
from tests.support.feeds import reader
from tests.support.framework import DEVICE, IS_THEANO, theano

pytestmark = pytest.mark.graph

IMAGES, IDS = read_only(sample((203, 11, 13, 3), "uint8") * np.uint8(2)), read_only(np.arange(203))
CROP = RandomCrop((8, 10), flip=True, pad=2)
OPTIONS = {"batch_size": 8, "block_rows": 7, "window_rows": 60}


def assert_crops(feed, images, crop=CROP, n_epochs=2, rank=0):
    read = reader(feed)
    for epoch in range(n_epochs):
        for k, i in enumerate(feed):
            assert_same(read(i)[0], crops_of(images[feed.rows(i)], crop, epoch, 8 * k, rank=rank))


@pytest.mark.parametrize("memory", [7000, 70_000, 500_000], ids=["one batch", "streams", "fits"])
@pytest.mark.parametrize("kind", ["npy", "read-only", "writable", "writable labels"])
def test_the_crops_of_batches_at_any_budget(tmp_path, memory, kind):
    gpuslab.configure(memory=memory)
    images = {"npy": write_npy(tmp_path, IMAGES), "writable": IMAGES.copy()}.get(kind, IMAGES)
    arrays = images, IDS.copy() if kind == "writable labels" else IDS
    feed, expected = (make(*arrays, augment=CROP, **OPTIONS) for make in (gpuslab.Feed, gpuslab.batches))
    read = reader(feed)
    for i, batch in zip(feed.steps(60), expected.steps()):
        for actual, wanted in zip(read(i), batch):
            assert_same(actual, wanted)


@pytest.mark.parametrize(
    ("images", "crop"),
    [
        (IMAGES.transpose(0, 3, 1, 2), RandomCrop(9, flip=True, pad=1, channels="first")),
        (IMAGES[..., 0], RandomCrop(2, flip=True, pad=15)),
        (sample((203, 5, 40, 6)), RandomCrop((5, 37), flip=True)),
        slow(sample((203, 5, 6, 3), "int16"), RandomCrop(4)),
    ],
    ids=["channels first", "mostly padding", "float32", "int16"],
)
def test_each_layout(images, crop):
    assert_crops(gpuslab.Feed(read_only(images), augment=crop, shard=(1, 2), **OPTIONS), images, crop, rank=1)


def test_resident_rows_stay_whole_and_cross_once_as_bytes(tmp_path):
    x, spent = gpuslab.load(write_npy(tmp_path, IMAGES), dtype="float32"), Spent()
    assert_crops(gpuslab.Feed(x, augment=CROP, **OPTIONS), IMAGES.astype("float32"), n_epochs=3)
    assert_same(x[3:9].eval(), IMAGES[3:9].astype("float32"))
    assert spent.bytes_uploaded == IMAGES.nbytes


@pytest.mark.parametrize("images", [IMAGES, IMAGES.copy()], ids=["read-only", "writable"])
def test_slabs_after_a_resume(images):
    gpuslab.configure(memory=300_000)
    feed, earlier = gpuslab.Feed(images, augment=CROP, **OPTIONS), gpuslab.batches(images, augment=CROP, **OPTIONS)
    list(earlier.steps(29))
    feed.load_state_dict(earlier.state_dict())
    read = theano.function([], feed.slab[0])
    assert_same(np.concatenate([np.array(read()) for _ in feed.slabs()]), np.concatenate([x for (x,) in earlier]))


def test_a_changed_array_is_cropped_as_it_is_now():
    images = IMAGES.copy()
    feed = gpuslab.Feed(images, augment=CROP, **OPTIONS)
    read = reader(feed)
    for k, i in enumerate(feed):
        assert_same(read(i)[0], crops_of(images[feed.rows(i)], CROP, 0, 8 * k))
        images += 1


def test_windows():
    windows = gpuslab.windows(read_only(sample((60, 13, 3), "uint8")), 11)
    assert_crops(gpuslab.Feed(windows, augment=CROP, batch_size=8), np.asarray(windows))


@pytest.mark.parametrize("memory", [60_000, 2_000_000], ids=["streams", "fits"])
def test_a_lazy_arrays_arithmetic_comes_first_and_bytes_cross(tmp_path, memory):
    def prepared(images):
        return images.transpose(0, 3, 1, 2).astype("float32") / 255 - sample((3, 11, 13))

    gpuslab.configure(memory=memory)
    lazy, spent = prepared(gpuslab.open(write_npy(tmp_path, IMAGES))), Spent()
    crop = RandomCrop(9, flip=True, pad=2, channels="first")
    feed, expected = (make(lazy, augment=crop, **OPTIONS) for make in (gpuslab.Feed, gpuslab.batches))
    read = reader(feed)
    for k, (i, (wanted,)) in enumerate(zip(feed, expected)):
        assert_same(wanted, crops_of(prepared(IMAGES[feed.rows(i)]), crop, 0, 8 * k))
        assert_same(read(i)[0], wanted)
    assert spent.bytes_uploaded == IMAGES.nbytes


def test_a_checkpoint_resumes_the_crops(tmp_path):
    def run():
        feed, total = (
            gpuslab.Feed(IMAGES, augment=CROP, **OPTIONS),
            theano.shared(np.zeros((8, 10, 3), "int64"), "total"),
        )
        step = theano.function([feed.index], updates={total: total + feed.batch[0].sum(0, "int64")})
        return feed, total, step, gpuslab.Checkpoint(tmp_path, [step], feed)

    totals = []
    for is_first in (True, False):
        feed, total, step, checkpoint = run()
        checkpoint.restore()
        for i in feed.steps(30 * is_first):
            step(i)
        if is_first:
            checkpoint.save()
        for i in feed.steps(30):
            step(i)
        totals.append(total.get_value())
        del checkpoint
        gc.collect()
    assert_same(*totals)


def test_it_follows_the_transform():
    feed = gpuslab.Feed(IDS, IMAGES, transform=lambda i, x, rng: x[:, ::-1].astype("float32"), augment=CROP, **OPTIONS)
    assert_crops(feed, IMAGES[:, ::-1].astype("float32"))
    with pytest.raises(ValueError, match="larger than the images"):
        gpuslab.Feed(IMAGES, transform=lambda x, rng: x[:, :3], augment=CROP, **OPTIONS)


@pytest.mark.skipif(not IS_THEANO, reason="estimates need Theano")
def test_check_sees_the_crops():
    feeds = gpuslab.Feed(IMAGES, augment=CROP, **OPTIONS), gpuslab.Feed(IMAGES[:, :8, :10], **OPTIONS)
    cropped, cut = (f.check(theano.function([f.index], f.batch[0] * np.float32(2)), 0, memory="1GiB") for f in feeds)
    assert cropped.largest_bytes == cut.largest_bytes


class TestNarrowUploads:
    def uploaded(self, transform, memory=400_000):
        """The bytes of an epoch, in which the feed serves what `batches` does, bit for bit."""
        gpuslab.configure(memory=memory)
        arrays = gpuslab.open(IMAGES, dtype="float32"), IDS
        feed, expected = (make(*arrays, transform=transform, **OPTIONS) for make in (gpuslab.Feed, gpuslab.batches))
        read, spent = reader(feed), Spent()
        for i, (wanted,) in zip(feed, expected):
            (actual,) = read(i)
            assert (actual.dtype, actual.tobytes()) == (np.float32, wanted.tobytes())
        return spent.bytes_uploaded

    def test_bytes_stay_bytes(self):
        assert self.uploaded(lambda x, ids, rng: x[:, :, ::-1]) == IMAGES.nbytes * (4 if DEVICE == "cpu" else 1)

    def test_arithmetic_is_in_the_dtype_that_was_asked_for(self):
        assert self.uploaded(lambda x, ids, rng: x + x) == 4 * IMAGES.nbytes

    @pytest.mark.parametrize("memory", [20_000, 400_000], ids=["alone", "in a piece"])
    @pytest.mark.parametrize("value", [256, -1, 0.5, -0.0, np.nan])
    def test_one_late_value_that_is_no_byte(self, memory, value):
        def transform(x, ids, rng):
            x[ids == 150, -1, -1, -1] = value
            return x

        assert IMAGES.nbytes < self.uploaded(transform, memory) < (5 if DEVICE == "cpu" else 2) * IMAGES.nbytes
