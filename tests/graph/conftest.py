import pytest

from tests.graph.framework import DEVICE, IS_THEANO, change_flags, theano

ONLY_FOR_THEANO = ["test_checkpoint.py", "test_device_failures.py", "test_estimate.py", "test_released.py"]
collect_ignore = [] if IS_THEANO else ONLY_FOR_THEANO


@pytest.fixture(scope="session", autouse=True)
def the_device_started():
    """Theano only logs a failed start, and these tests would then pass on the CPU."""
    if DEVICE != "cpu":
        assert theano.gpuarray.pygpu_activated, f"device={DEVICE} did not start"


@pytest.fixture(autouse=True)
def rewrites_may_not_fail():
    with change_flags(on_opt_error="raise", on_shape_error="raise"):
        yield
