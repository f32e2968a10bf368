import importlib.util
import signal
import subprocess
from pathlib import Path

import hypothesis
import pytest

from gpuslab import runtime
from gpuslab.io import workers
from tests.compiler import compile_quickly
from tests.support import RUNS_ALL, examples, threads_left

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


collect_ignore = [] if importlib.util.find_spec("pytensor") else ["test_other_frameworks.py"]

ON_A_DEVICE = {"graph", "device"}
OF_THE_BACKEND = {
    "test_device_failures.py",
    "test_feed.py",
    "test_sequence_feed.py",
    "test_slab.py",
    "test_state_machine.py",
    "test_cut_windows.py",
}
WITH_SERVERS = {"test_remote.py", "test_remote_cache.py", "test_remote_faults.py", "test_remote_parts.py"}
# Only environment.yml has their packages.
NEED_MANY_PACKAGES = {"examples", "test_formats.py", "test_netcdf.py", *WITH_SERVERS}
# Each tells from the parts of a file's path whether it runs.
SELECTIONS = {
    "graph": lambda parts: parts & ON_A_DEVICE,
    "graph-and-examples": lambda parts: parts & {"examples", *ON_A_DEVICE},
    "backend-and-servers": lambda parts: parts & {*OF_THE_BACKEND, *WITH_SERVERS},  # so that both lanes take as long
    "host": lambda parts: parts & OF_THE_BACKEND or not parts & {*ON_A_DEVICE, *WITH_SERVERS},
    "portable": lambda parts: not parts & NEED_MANY_PACKAGES,
}


def pytest_addoption(parser):
    parser.addoption("--only", choices=SELECTIONS, help="the tests that depend on the device, or on Python")


def pytest_ignore_collect(collection_path, config):
    only, parts = config.getoption("--only"), set(collection_path.relative_to(config.rootpath).parts)
    return (only and collection_path.is_file() and not SELECTIONS[only](parts)) or None


def pytest_collection_modifyitems(config, items):
    if not RUNS_ALL:
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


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


@pytest.fixture(scope="session")
def nvml_folder(tmp_path_factory):
    folder, source = tmp_path_factory.mktemp("nvml"), Path(__file__).with_name("fake_nvml.c")
    subprocess.run(["g++", "-x", "c", "-shared", "-fPIC", source, "-o", folder / "libnvidia-ml.so.1"], check=True)
    return folder


@pytest.fixture
def cards(nvml_folder, tmp_path, monkeypatch):
    """Call it with lines as fake_nvml.c describes them. Child processes then see those cards."""
    monkeypatch.setenv("LD_LIBRARY_PATH", str(nvml_folder), prepend=":")
    monkeypatch.setenv("FAKE_NVML", str(tmp_path / "cards"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return lambda *lines: (tmp_path / "cards").write_text("\n".join(lines))
