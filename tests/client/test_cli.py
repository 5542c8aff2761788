import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import mixwell as mx
from tests.serving import SERVE

EXAMPLE = Path(__file__).parents[2] / "examples" / "eight_schools.py"


def mixwell(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "mixwell", *map(str, arguments)], capture_output=True, text=True
    )


def test_the_version_is_printed() -> None:
    assert mixwell("--version").stdout == f"mixwell {mx.__version__}\n"


def test_the_demo_fits_and_samples_real_data(mw, server):
    before = {each.id for each in mw.resources("gmm")}
    done = mixwell("demo", "--address", server.address)
    assert done.returncode == 0, done.stderr
    assert {each.id for each in mw.resources("gmm")} <= before
    for expected in mw.info().device, "log-likelihood -5150.69", "123 Gentoo", "r_hat", "0 divergences":
        assert expected in done.stdout
    assert "Sampling" in done.stderr and "warning" not in done.stdout


def test_sample_prints_json_and_saves_draws(server, tmp_path):
    saved = tmp_path / "draws.npz"
    flags = (
        "--chains",
        16,
        "--draws",
        200,
        "--seed",
        5,
        "--json",
        "--output",
        saved,
        "--address",
        server.address,
    )
    report = json.loads(mixwell("sample", EXAMPLE, *flags).stdout)
    assert (report["chains"], report["draws"], report["seed"]) == (16, 200, 5)
    assert report["summary"]["tau"]["mean"] == pytest.approx(np.load(saved)["tau"].mean(), 1e-5)


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("x = 1", (), "defines no target"),
        ("\n1 / 0", (), "model.py:2 did not run: ZeroDivisionError"),
        ("", ("--output", "draws.txt"), ".npz or .nc"),
    ],
)
def test_sample_explains_a_bad_file(tmp_path, text, flags, message):
    (tmp_path / "model.py").write_text(text)
    done = mixwell("sample", tmp_path / "model.py", *flags)
    assert done.returncode == 1 and message in done.stderr and "Traceback" not in done.stderr


def test_a_second_server_on_one_port_is_refused(server):
    flags = "--device", "cpu", "--metrics-listen", "off", "--listen", server.address
    done = subprocess.run([*SERVE, *flags], capture_output=True, text=True, timeout=100)
    assert done.returncode == 1 and "it is in use" in done.stderr


@pytest.mark.long
def test_a_second_server_on_one_unix_socket_is_refused():
    with mx.connect(device="cpu") as mw:
        done = mixwell("serve", "--device", "cpu", "--metrics-listen", "off", "--listen", mw.address)
        assert done.returncode == 1 and "it is in use" in done.stderr and mw.info().version
