import contextlib
import functools
import platform
import signal

import pytest
import torch

import mixwell
from mixwell_kernels.runtime import devices
from tests.emulator import EmulatedGpu
from tests.serving import running_server

CPU = torch.device("cpu")
CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
emulated_gpu = functools.cache(EmulatedGpu)


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="also run the tests marked long")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="no CUDA device"))
        if item.get_closest_marker("long") and not config.getoption("--long"):
            item.add_marker(pytest.mark.skip(reason="runs in make test-long"))


@pytest.fixture(params=["cpu", "emulated", CUDA])
def device(request, monkeypatch):
    """Every back end. "emulated" runs the GPU's code on CPU tensors, slowly: keep its cases small."""
    if request.param == "emulated":
        if platform.machine() != "x86_64":
            pytest.skip("the emulator switches fibres in x86-64 assembly")
        monkeypatch.setitem(devices.backends, CPU, emulated_gpu())
    return torch.device("cuda", 0) if request.param == "cuda" else CPU


@pytest.fixture(params=["cpu", CUDA])
def real_device(request):
    """The CPU and CUDA, for cases that are too large to emulate."""
    return torch.device("cuda", 0) if request.param == "cuda" else CPU


@pytest.fixture(params=[torch.float32, torch.float64], ids=["float32", "float64"])
def dtype(request):
    return request.param


@pytest.fixture(scope="session")
def servers():
    """Starts each device's server at its first use, and ends them all after the last test."""
    with contextlib.ExitStack() as stack:
        yield functools.cache(lambda device: stack.enter_context(running_server("--device", device)))


@pytest.fixture(params=["cpu", CUDA])
def server(request, servers):
    """A real `mixwell serve` on loopback, shared between tests."""
    return servers(request.param)


@pytest.fixture
def mw(server):
    with mixwell.connect(server.address) as connection:
        yield connection


@pytest.fixture
def interruptible():
    """A shell starts background jobs with SIGINT ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)
