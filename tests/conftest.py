# ruff: noqa: E402  (the helpers are imported once pytest knows to rewrite their assertions)
import collections
import gc
import os
import signal
import subprocess
from pathlib import Path

import hypothesis
import pytest

pytest.register_assert_rewrite("tests.support")

from gpuslab import runtime
from gpuslab.io import workers
from tests.support import RUNS_ALL, examples, threads_left
from tests.support.compiler import compile_quickly, is_installed

compile_quickly()
# A shell's background job ignores Ctrl-C, and so would the children that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
hypothesis.settings.register_profile(
    "seeded",
    max_examples=examples(100),
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


# Some files can't even be imported without a package that only one of the environments has.
NEEDED_BY = {
    "pytensor": ["array/test_other_frameworks.py"],
    "theano": [
        "device/test_device_failures.py",
        "graph/test_estimate.py",
        "graph/test_released.py",
    ],
    "keras": ["graph/test_keras.py"],
    "lasagne": ["examples", "sources/formats/test_formats.py", "sources/formats/test_netcdf.py", "*/test_remote*"],
}
collect_ignore_glob = [each for name, files in NEEDED_BY.items() if not is_installed(name) for each in files]
MARKERS = {
    "graph": "compiles functions, so it runs on each device",
    "backend": "depends most on the device, so even the quick run has it on each",
    "any_device": "depends little on the device and the linker, so OpenCL and PyTensor's C linker leave it out",
    "versions": "depends on the version of Python or of the framework, so each environment runs it even if it is slow",
    "with_c": "needs the C compiler, without which the other tests run on Theano's forks",
    "servers": "starts an S3, GCS or HTTP server",
    "examples": "runs the docs, the examples and the notebooks",
}


def pytest_configure(config):
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")


def pytest_addoption(parser):
    meaning = "run each value of a test's parameters, but not each combination of them"
    parser.addoption("--each-value", action="store_true", help=meaning)


def covering_each_value(items):
    """A few cases of each test, in which every entry of its `parametrize` lists and of its fixtures' occurs."""
    tests = collections.defaultdict(dict)
    for item in items:
        entries = item.callspec._idlist if hasattr(item, "callspec") else [None]  # one for each list
        tests[item.parent, item.originalname][item] = set(enumerate(entries))
    for cases in tests.values():
        missing = set().union(*cases.values())
        while missing:
            best = max(cases, key=lambda item: len(cases[item] & missing))
            missing -= cases[best]
            yield best


def is_due(item):
    if RUNS_ALL or not item.get_closest_marker("slow"):
        return True
    return bool(item.get_closest_marker("versions") and os.environ.get("GPUSLAB_ENV_FILE"))


def pytest_collection_modifyitems(config, items):
    kept = list(filter(is_due, items))
    kept = set(covering_each_value(kept) if config.getoption("each_value") else kept)
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # or each later collection would go through all that the tests have imported


@pytest.fixture(autouse=True)
def fresh_runtime(monkeypatch):
    for name in ("GPUSLAB_MEMORY", "GPUSLAB_HOST_MEMORY", "GPUSLAB_THREADS", "GPUSLAB_CACHE", "GPUSLAB_CACHE_SIZE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")  # or a client without credentials would ask there
    monkeypatch.setattr(workers, "_SECONDS_IDLE", 3600)  # or a leaked thread would end before anyone looks
    runtime.renew()
    yield
    runtime.renew()
    assert threads_left() == []


@pytest.fixture(autouse=True)
def strict_framework(request):
    """Theano only logs a device that doesn't start and a rewrite that fails, and tests would then pass without them."""
    if not request.node.get_closest_marker("graph"):
        yield
        return
    from tests.support.framework import DEVICE, change_flags, theano

    assert DEVICE == "cpu" or theano.gpuarray.pygpu_activated, f"device={DEVICE} did not start"
    with change_flags(on_opt_error="raise", on_shape_error="raise"):
        yield


@pytest.fixture(scope="session")
def nvml_folder(tmp_path_factory):
    folder, source = tmp_path_factory.mktemp("nvml"), Path(__file__).parent / "support/fake_nvml.c"
    subprocess.run(["g++", "-x", "c", "-shared", "-fPIC", source, "-o", folder / "libnvidia-ml.so.1"], check=True)
    return folder


@pytest.fixture
def cards(nvml_folder, tmp_path, monkeypatch):
    """Call it with lines as fake_nvml.c describes them. Child processes then see those cards."""
    monkeypatch.setenv("LD_LIBRARY_PATH", str(nvml_folder), prepend=":")
    monkeypatch.setenv("FAKE_NVML", str(tmp_path / "cards"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return lambda *lines: (tmp_path / "cards").write_text("\n".join(lines))
