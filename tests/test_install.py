"""The three ways to install, each into a new environment outside the checkout."""

import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
CLEAN = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "MIXWELL_ADDRESS")}
pytestmark = pytest.mark.long


def run(folder, *command):
    done = subprocess.run(list(map(str, command)), cwd=folder, env=CLEAN, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def installed(folder, *requirements):
    run(folder, sys.executable, "-m", "venv", "env")
    run(folder, folder / "env/bin/pip", "install", "-q", "--no-compile", *requirements)
    return folder / "env/bin"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_whole_project_installs_and_runs_its_demo(tmp_path, source):
    if source == "wheel":
        run(tmp_path, sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT)
    project = next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+file://{ROOT}"
    commands = installed(tmp_path, f"torch=={version('torch').partition('+')[0]}", project)
    output = run(tmp_path, commands / "mixwell", "demo")
    assert "log-likelihood -5150.69" in output and "r_hat" in output


def test_the_client_alone_drives_a_server_without_torch(tmp_path, servers):
    code = f"""
import importlib.util, mixwell as mx
assert not importlib.util.find_spec("torch") and not importlib.util.find_spec("mixwell_server")
with mx.connect("{servers("cpu").address}") as mw:
    post = mw.sample(mx.Gaussian([5.0]), seed=1)
    print(post.summary()["mean"].iloc[0], mw.fit_gmm(post["x"].reshape(-1, 1), n_components=1).means.item())
"""
    means = run(tmp_path, installed(tmp_path, ROOT / "client") / "python", "-c", code).split()
    assert list(map(float, means)) == pytest.approx([5, 5], abs=0.15)
