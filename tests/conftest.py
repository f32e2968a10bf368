import importlib.util
import subprocess
import threading
from pathlib import Path

import hypothesis
import pytest

import tests.support  # noqa: F401
from gpuslab import runtime
from tests.compiler import compile_quickly

compile_quickly()
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")


# These need the many packages of environment.yml, or take minutes on any one device.
NOT_PORTABLE = {"examples", "test_formats.py", "test_remote.py"}
collect_ignore = [] if importlib.util.find_spec("pytensor") else ["test_other_frameworks.py"]


def pytest_addoption(parser):
    parser.addoption("--only", choices=["graph", "portable"], help="the tests that depend on the device, or on Python")


def pytest_ignore_collect(collection_path, config):
    only, parts = config.getoption("--only"), set(collection_path.relative_to(config.rootpath).parts)
    if collection_path.is_file() and only:
        return ("graph" not in parts if only == "graph" else bool(NOT_PORTABLE & parts)) or None
    return None


@pytest.fixture(autouse=True)
def fresh_runtime(monkeypatch):
    for name in ("GPUSLAB_MEMORY", "GPUSLAB_HOST_MEMORY", "GPUSLAB_THREADS"):
        monkeypatch.delenv(name, raising=False)
    runtime.renew()
    yield
    runtime.renew()
    assert [thread for thread in threading.enumerate() if thread.name.startswith("gpuslab")] == []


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
