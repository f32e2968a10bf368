"""`gpuslab.save` of a network's results, beside its reading, its computing and its writing, each alone.

Without a card it runs on the simulated one in real time, where computing takes no core but the one that waits.
The source is in the page cache, since one disk can't read and write at full speed at once.
"""

import os
import shutil
import time

import numpy as np

import gpuslab
from benchmarks.measure import ratio, report
from tests.simulated_card import Card, has_real_card

N_ROWS, COLUMNS, ROUNDS = 2**17, 1024, 7  # 537 MB
# The widths of the layers, and the destination.
JOBS = {
    "computing": ((4096, 2048, 256), "out.npy"),
    "balanced": ((2048, 1024), "out.npy"),
    "balanced, HDF5": ((2048, 1024), "out.h5"),
    "balanced, Zarr": ((2048, 1024), "out.zarr"),
    "writing": ((1024,), "out.npy"),
}


def against_its_parts(folder):
    import theano
    import theano.tensor as T

    from gpuslab.graph.reduce.handover import RowFunction

    data = np.random.default_rng(0).random((N_ROWS, COLUMNS), "float32")
    np.save(source := folder / "x.npy", data)
    with open(source, "rb") as file:
        os.fsync(file.fileno())
    data.flags.writeable = False
    gpuslab.configure(memory="256MiB")
    if not has_real_card():
        Card()["memory"], Card()["real_time"] = 4e9, 1
    run, seconds = RowFunction.run, {}

    def run_from_now(function, receive):
        """Compiling doesn't grow with the rows, and is left out."""
        seconds["start"] = time.perf_counter()
        run(function, receive)

    def timed(call):
        for path in folder.glob("out*"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        seconds["start"] = time.perf_counter()
        call()
        return time.perf_counter() - seconds["start"]

    def measure(widths, name):
        def network(rows):
            for shape in zip((COLUMNS, *widths), widths):
                rows = T.tanh(rows.dot(theano.shared(np.zeros(shape, "float32"))))
            return rows

        from_file = network(gpuslab.load(source))
        in_ram = RowFunction({"p": network(gpuslab.load(data))}, {})
        results = np.ones((N_ROWS, widths[-1]), "float32")
        calls = [
            lambda: [None for _ in gpuslab.batches(source, batch_size=4096, shuffle=False)],
            lambda: in_ram.run(lambda *piece: None),
            lambda: gpuslab.save(folder / name, results, compression="none"),
            lambda: gpuslab.save(folder / name, from_file, compression="none"),
        ]
        return np.array([list(map(timed, calls)) for _ in range(ROUNDS + 1)])[1:].T

    RowFunction.run, table = run_from_now, []
    for job, arguments in JOBS.items():
        *parts, whole = times = measure(*arguments)
        table.append((job, *(f"{np.median(each):.2f}" for each in times), ratio(whole, np.max(parts, 0))))
    title = f"{'' if has_real_card() else 'MODELLED: '}seconds, and save over the slowest part (target: 1.2)"
    report(title, ["job", "reading", "computing", "writing", "save", "ratio"], table)
