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
# A normal mean in Stan and in PyMC, and a mixture of two clusters.
EXAMPLES = """
import mixwell as mx, pymc as pm
program = "data { real y; } parameters { real mu; } model { mu ~ normal(0, 1); y ~ normal(mu, 1); }"
with pm.Model() as model:
    pm.Normal("y", pm.Normal("mu", 0, 1), 1, observed=-4)
with mx.connect(%r) as mw:
    for target in mx.from_stan(program, {"y": 6}), mx.from_pymc(model):
        print(mw.sample(target, seed=1)["mu"].mean())
    print(*mw.fit_gmm([[0.9], [1.0], [1.1], [7.9], [8.0], [8.1]], n_components=2).means.ravel())
"""


def run(folder, *command):
    done = subprocess.run(list(map(str, command)), cwd=folder, env=CLEAN, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def installed(folder, *requirements):
    run(folder, sys.executable, "-m", "venv", "env")
    run(folder, folder / "env/bin/pip", "install", "-q", "--no-compile", *requirements)
    return folder / "env/bin"


def assert_the_examples_run(folder, commands, address):
    means = run(folder, commands / "python", "-c", EXAMPLES % address).split()
    assert list(map(float, means)) == pytest.approx([3, -2, 1, 8], abs=0.1)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_whole_project_installs_and_runs_its_demo_and_examples(tmp_path, source):
    if source == "wheel":
        run(tmp_path, sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT)
    project = next(tmp_path.glob("*.whl")).as_uri() if source == "wheel" else f"git+file://localhost{ROOT}"
    commands = installed(
        tmp_path, f"torch=={version('torch').partition('+')[0]}", f"mixwell[pymc] @ {project}"
    )
    output = run(tmp_path, commands / "mixwell", "demo")
    assert "log-likelihood -5150.69" in output and "r_hat" in output
    assert_the_examples_run(tmp_path, commands, None)


def test_the_client_alone_drives_a_server_without_torch(tmp_path, servers):
    commands = installed(tmp_path, f"{ROOT / 'client'}[pymc]")
    listed = run(tmp_path, commands / "pip", "list", "--format", "freeze").splitlines()
    assert not {"torch", "mixwell"} & {line.partition("==")[0] for line in listed}
    assert_the_examples_run(tmp_path, commands, servers("cpu").address)
