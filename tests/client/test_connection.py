import os
import socket
import subprocess
import sys

import numpy as np
import pandas
import pytest
import torch

import mixwell as mx
from mixwell.wire.arguments import as_array


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout


def test_imports_run_one_way():
    loaded = "import sys; print(*{name.partition('.')[0] for name in sys.modules})"
    assert not {"torch", "mixwell_server", "mixwell_kernels", "pandas"} & {
        *run_python(f"import mixwell.cli; {loaded}").split()
    }
    assert not {"grpc", "mixwell", "mixwell_server"} & {
        *run_python(f"import mixwell_kernels; {loaded}").split()
    }


def test_the_address_can_come_from_the_environment(server, monkeypatch):
    monkeypatch.setenv("MIXWELL_ADDRESS", server.address)
    with mx.connect() as mw:
        info = mw.info()
    assert mw.address == server.address and info.version == mx.__version__ and info.limits["chains"] == 2**24
    with pytest.raises(mx.UnavailableError, match="closed"):
        mw.info()


def test_an_address_where_nobody_listens_is_named():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(mx.UnavailableError, match=address):
            mx.connect(address)


def test_a_private_server_ends_with_a_client_that_dies():
    code = (
        "import os, mixwell; mw = mixwell.connect(device='cpu'); print(mw.address, flush=True); os._exit(0)"
    )
    address = run_python(code).strip()  # returns once the server has closed its standard error
    assert not os.path.exists(os.path.dirname(address.removeprefix("unix:")))


def test_a_private_server_that_cannot_start_says_why(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(mx.PreconditionError, match=r"apt install g\+\+"):
        mx.connect(device="cpu")


@pytest.mark.parametrize(
    "array",
    [
        np.random.default_rng(0).random((1301, 1013)),
        np.arange(3_000_001, dtype=np.int32)[::-2],
        np.arange(6).reshape(2, 3).T > 2,
        np.zeros((0, 4), np.float32),
        np.array(2.5, ">f8"),
    ],
    ids=["large", "strided", "bool", "empty", "big-endian scalar"],
)
def test_an_upload_comes_back_whole(mw, array):
    data = mw.data(mw.upload(array).id)
    assert data.shape == array.shape
    np.testing.assert_array_equal(data.download(), array)
    data.delete()


def test_tensors_past_the_message_limit_need_no_care(mw):
    points = np.random.default_rng(0).normal(size=(140_000, 64))
    assert points.nbytes > mw.info().limits["message_bytes"]
    np.testing.assert_array_equal(mw.log_density(mx.Gaussian(np.zeros(64)), points)[1], -points)


def test_arrays_come_in_many_forms():
    frame = pandas.DataFrame({"a": pandas.array([1, None], "Int64"), "b": [True, False]})
    np.testing.assert_array_equal(as_array("X", frame), [[1, 1], [np.nan, 0]])
    np.testing.assert_array_equal(as_array("X", np.ma.array([1, 2], mask=[0, 1])), [1, np.nan])
    assert as_array("X", torch.ones(2, dtype=torch.bfloat16, requires_grad=True)).dtype == np.float32
    for wrong in [[1], [1, 2]], [1j], frame.assign(c=["x", "y"]), None, {"a": 1}:
        with pytest.raises(mx.InvalidArgumentError, match=r"^X "):
            as_array("X", wrong)
