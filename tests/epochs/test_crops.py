"""`batches` with `augment=`."""

import collections
import json
import pickle

import numpy as np
import pytest

import gpuslab
from gpuslab import RandomCrop
from tests.support import assert_same, sample, write_hdf5
from tests.support.crops import crops_of

IMAGES, IDS = sample((50, 7, 9, 3), "uint8"), np.arange(50)
CROP = RandomCrop(5, flip=True, pad=1)


@pytest.mark.parametrize(
    ("images", "crop"),
    [
        (IMAGES, RandomCrop(5)),
        (IMAGES, RandomCrop((7, 9), flip=True)),
        (IMAGES.astype("float32"), RandomCrop((9, 4), flip=True, pad=(2, 0))),
        (IMAGES.transpose(0, 3, 1, 2), RandomCrop(6, flip=True, pad=2, channels="first")),
        (IMAGES[..., 0], RandomCrop(2, flip=True, pad=12, channels=None)),
        (IMAGES[..., 0], RandomCrop(4, channels="first")),
    ],
    ids=["plain", "whole", "padded above", "channels first", "mostly padding", "no channels"],
)
def test_the_pixels_are_numpys(images, crop):
    loop = gpuslab.batches(images, IDS, batch_size=16, seed=3, shard=(1, 2), augment=crop)
    for epoch in range(2):
        for k, (x, ids) in enumerate(loop):
            assert_same(x, crops_of(images[ids], crop, epoch, 16 * k, seed=3, rank=1))


def test_every_offset_and_side_is_about_equally_likely():
    images = np.broadcast_to(np.arange(20, dtype="uint8").reshape(4, 5), (2400, 4, 5))
    ((x,),) = gpuslab.batches(images, batch_size=2400, augment=RandomCrop(2, flip=True))
    counts = collections.Counter(map(bytes, x))
    assert len(counts) == 3 * 4 * 2
    assert 65 < min(counts.values()) <= max(counts.values()) < 135


def test_seeds_epochs_and_ranks_differ_and_the_crops_stay_from_release_to_release():
    images = np.broadcast_to(np.arange(100).reshape(10, 10), (12, 10, 10))

    def corners(**options):
        loop = gpuslab.batches(images, batch_size=6, augment=RandomCrop(1), **options)
        return [tuple(x.ravel()) for (x,) in loop.steps(2)]

    found = [*corners(shard=(0, 2)), *corners(shard=(1, 2)), *corners(shard=(0, 2), seed=1)]
    assert len(set(found)) == 6
    assert found[0] == (10, 48, 65, 73, 9, 22)


def test_it_follows_the_transform():
    loop = gpuslab.batches(IDS, IMAGES, batch_size=16, augment=CROP, transform=lambda i, x, rng: (x[:, ::-1] + 0.5, i))
    for k, (x, ids) in enumerate(loop):
        assert_same(x, crops_of(IMAGES[ids, ::-1] + 0.5, CROP, 0, 16 * k))


def test_it_resumes_from_a_state_and_from_a_pickle(tmp_path):
    path = write_hdf5(tmp_path, IMAGES)
    loop, resumed = (gpuslab.batches(path, batch_size=16, augment=CROP) for _ in range(2))
    list(loop.steps(6))
    resumed.load_state_dict(json.loads(json.dumps(loop.state_dict())))
    copy = pickle.loads(pickle.dumps(loop))
    for (x,), (y,), (z,) in zip(loop.steps(5), resumed.steps(), copy.steps()):
        assert_same(y, x)
        assert_same(z, x)


@pytest.mark.parametrize(("then", "now"), [(CROP, None), (None, CROP), (CROP, RandomCrop(5, pad=1))])
def test_a_state_of_another_crop_is_refused(then, now):
    state = gpuslab.batches(IMAGES, batch_size=16, augment=then).state_dict()
    with pytest.raises(ValueError, match="augment was"):
        gpuslab.batches(IMAGES, batch_size=16, augment=now).load_state_dict(state)


@pytest.mark.parametrize(
    ("array", "augment", "message"),
    [
        (IMAGES, lambda: RandomCrop(8), "7 high and 9 wide"),
        (IMAGES, lambda: RandomCrop((5, 12), pad=1), "larger than the images"),
        (IMAGES, lambda: RandomCrop(5, channels="first"), "9 high and 3 wide"),
        (IMAGES, lambda: RandomCrop(5, channels=None), r"rows of \(height, width\)"),
        (IMAGES[:, 0, 0], lambda: CROP, r"the shape \(3,\)"),
        (IMAGES[:, None], lambda: CROP, "Pass the images first"),
        (IMAGES, lambda: len, "as transform="),
        (IMAGES, lambda: RandomCrop(0), "size=0"),
        (IMAGES, lambda: RandomCrop(2.5), "size=2.5"),
        (IMAGES, lambda: RandomCrop((1, 2, 3)), "a pair"),
        (IMAGES, lambda: RandomCrop(5, pad=-1), "pad=-1"),
        (IMAGES, lambda: RandomCrop(5, flip=0.5), "flip=0.5"),
        (IMAGES, lambda: RandomCrop(5, channels=1), "channels=1"),
    ],
)
def test_what_cant_be_cropped_is_refused_at_once(array, augment, message):
    with pytest.raises(gpuslab.GpuslabError, match=message):
        gpuslab.batches(array, batch_size=16, augment=augment())


def test_sizes_may_be_an_ndarray():
    assert RandomCrop(np.array([5, 6]), pad=np.array(1)) == RandomCrop((5, 6), pad=1)


def test_sequences_are_refused():
    with pytest.raises(ValueError, match="sequences"):
        gpuslab.batches(gpuslab.sequences([IMAGES[0], IMAGES[1, :6]]), batch_size=2, augment=CROP)
