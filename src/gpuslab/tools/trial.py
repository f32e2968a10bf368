"""A round trip through a slab. It runs as a process of its own, since a broken driver can crash one."""

import json

import numpy as np

import gpuslab
from gpuslab.planning.slab_size import PIECE_BYTES


def main() -> None:
    import theano

    from gpuslab.device.backends.choice import backend_for

    data = np.arange(2**18, dtype=np.float32).reshape(-1, 256)
    variable, start = gpuslab.load(data, memory=data.nbytes // 4), theano.tensor.lscalar()
    doubled = theano.function([start], variable[start : start + 16] * 2)
    is_right = all(np.array_equal(doubled(row), data[row : row + 16] * 2) for row in range(0, len(data), 16))
    name = theano.gpuarray.get_context(None).devname.strip() if backend_for().is_gpu else None
    staged = backend_for().staged(np.zeros(PIECE_BYTES, np.uint8))
    pins = bool(staged.page_lock and staged.page_lock.request(PIECE_BYTES)) if backend_for().overlaps else None
    print(json.dumps({"asked": theano.config.device, "name": name, "is_right": is_right, "pins": pins}))


if __name__ == "__main__":
    main()
