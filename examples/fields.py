"""Made-up data of any size that looks, and compresses, like weather and like scans."""

import numpy as np
from scipy import ndimage


def temperatures(n_hours, shape, seed=0):
    """Kelvin, (hours, latitudes, longitudes): a daily cycle, and smooth weather that drifts east and slowly changes."""
    random = np.random.RandomState(seed)
    latitudes, longitudes = np.linspace(-1.5, 1.5, shape[0])[:, None], np.linspace(0, 2 * np.pi, shape[1], False)
    field, weather = np.empty((n_hours, *shape), "float32"), np.zeros(shape)
    for hour in range(n_hours):
        weather = 0.99 * np.roll(weather, 1, axis=1) + ndimage.gaussian_filter(random.randn(*shape), 2, mode="wrap")
        field[hour] = 250 + np.cos(latitudes) * (45 + 6 * np.cos(longitudes + hour * np.pi / 12)) + weather
    return np.round(field * 64) / 64  # as precise as a packed field


def scan(shape, seed=0):
    """A noisy float32 volume, and the mask of the blobs in it."""
    random = np.random.default_rng(seed)
    mask = ndimage.uniform_filter(ndimage.uniform_filter(random.random(shape, "float32"), 11), 11) > 0.5
    return np.round(64 * (mask + random.standard_normal(shape, "float32"))) / 64, mask
