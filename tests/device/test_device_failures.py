import json
import os

import pytest
import theano

from tests.support import command_line, run_python

pytestmark = pytest.mark.graph

on_opencl = pytest.mark.skipif(not theano.config.device.startswith("opencl"), reason="needs PoCL's small device")

# The device is made to seem larger than it is, so that it really refuses.
OVERSTATED = """
    import warnings, numpy as np, theano, theano.tensor as T, gpuslab
    from gpuslab.device.backends.choice import backend_for
    type(backend_for()).largest_allocation = type(backend_for()).free_bytes = lambda self: 2**32 - 1
    gpuslab.configure(memory="1800MiB")
    data = np.broadcast_to(np.arange(2**20, dtype="float32")[:, None], (2**20, 512))
    x, start, stop = gpuslab.load(data), T.lscalar(), T.lscalar()
    rows = theano.function([start, stop], x[start:stop])
    with warnings.catch_warnings(record=True) as caught:
        print(rows(2**19, 2**19 + 2)[:, 0].tolist(), caught[0].message)
    try:
        rows(0, 2**19 + 2**17)
    except MemoryError as error:
        print(isinstance(error, gpuslab.GpuslabError), type(error.__context__.__cause__).__name__, error)
"""


@on_opencl
def test_a_refused_slab_shrinks_and_a_refused_batch_is_diagnosed():
    output = run_python(OVERSTATED, POCL_MEMORY_LIMIT="1")
    assert "[524288.0, 524289.0] The device refused a slab" in output
    assert "True GpuArrayException" in output
    assert "workspace-too-large" in output


@on_opencl
def test_real_failures_are_told_apart():
    program = """
        import traceback, numpy as np, theano, theano.tensor as T, gpuslab
        grow = theano.function([], T.dot(*(theano.shared(np.ones(s, "float32")) for s in [(10**6, 2), (2, 1000)])))
        for attempt in (lambda: theano.shared(np.zeros(2**29, "float32")), grow):
            try:
                attempt()
            except Exception:
                diagnosis = gpuslab.diagnose(traceback.format_exc())
                print(diagnosis.kind, diagnosis.requested_bytes)
    """
    output = run_python(program, POCL_MEMORY_LIMIT="1")
    assert output.split() == ["dataset-too-large", "None", "workspace-too-large", "4000000000"]


def test_doctor_checks_the_installation(cards):
    cards(f"8000 1000 3 88 {os.getpid()}")
    done = command_line("doctor", "--json", input="")
    report = json.loads(done.stdout)
    text = " ".join(finding["text"] for finding in report["findings"])
    assert (done.returncode, report["ok"]) == (0, True)
    for expected in ("1000 MiB of 7.81 GiB free", f"Process {os.getpid()}", "is hot", "exclusive", "came back right"):
        assert expected in text


@on_opencl
def test_doctor_sees_a_fall_back_to_the_cpu():
    done = command_line("doctor", input="", THEANO_FLAGS=os.environ["THEANO_FLAGS"] + ",device=opencl9:9")
    assert done.returncode == 1
    assert "runs on the CPU" in done.stdout
    assert "setup: " in done.stdout
