"""The lowest versions that pyproject.toml declares, and the newest, each in an environment of its own.

Torch is the exception, because each release on PyPI comes with gigabytes of CUDA libraries. On this Python
it is the build that runs the tests, and on the newest Python it is conda-forge's CPU build.
"""

import os
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
ENVIRONMENT = {
    name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "MIXWELL_ADDRESS")
}
if links := os.environ.get("PIP_FIND_LINKS"):
    ENVIRONMENT.setdefault("UV_FIND_LINKS", ",".join(links.split()))

SMOKE_TESTS = (
    "client/test_cli.py::test_the_demo_fits_and_samples_real_data",
    "client/test_connection.py::test_an_upload_comes_back_whole",
    "client/test_posterior.py::test_eight_schools_matches_quadrature",
    "client/test_process_ends.py",
    "client/cli/test_status.py",
    "client/tables/test_reader.py",
    "server/test_format.py::test_a_saved_folder_opens_and_its_work_goes_on",
)
IDIOM = "client/frontends/test_idioms.py::test_the_idiom_matches_its_library[{}]"
SMOKE_TESTS_OF_EXTRAS = {
    "arviz": (
        "client/test_posterior.py::test_arviz_gets_draws_statistics_and_the_pointwise_likelihood",
        "client/test_posterior.py::test_names_that_arviz_cannot_hold_are_changed_and_none_is_lost",
    ),
    "numpyro": (
        "client/frontends/test_numpyro.py::test_draws_keep_their_labels_and_serve_arviz_and_numpyro",
        "client/frontends/test_patches.py::TestNumPyro",
        *(IDIOM.format(f"numpyro-{name}") for name in ("interpolation", "searched", "eigenvectors")),
    ),
    "plot": ("client/test_posterior.py::test_the_plot_has_a_row_for_each_element",),
    "pymc": (
        "client/frontends/test_pymc.py::test_draws_keep_their_labels_and_serve_arviz_and_pymc",
        "client/frontends/test_patches.py::TestPyMC",
        "client/frontends/test_tails.py::test_pymc[truncated log-normal]",
        *(IDIOM.format(f"pymc-{name}") for name in ("halted", "eigenvectors", "lyapunov")),
    ),
    "sklearn": ("client/test_estimator.py::test_it_agrees_with_scikit_learn_from_the_same_start",),
}


def run(*command):
    done = subprocess.run(list(map(str, command)), cwd=ROOT, env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-4000:]
    return done.stdout


@pytest.fixture(scope="module")
def uv(tmp_path_factory):
    folder = tmp_path_factory.mktemp("uv")
    run(sys.executable, "-m", "pip", "install", "-q", "--target", folder, "uv")
    return folder / "bin/uv"


def conda_environment(folder, *packages):
    if not shutil.which("micromamba"):
        pytest.skip("micromamba is not installed")
    run("micromamba", "create", "-qy", "-p", folder, "--override-channels", "-c", "conda-forge", *packages)
    return folder / "bin"


def install_and_test(uv, python, extras, *options):
    """`options` are uv's, and say which versions it takes."""
    needs = [need for need in PROJECT["dependencies"] if not need.startswith("torch")]
    needs += [need for extra in extras for need in PROJECT["optional-dependencies"][extra]]
    install = uv, "pip", "install", "--python", python
    run(*install, "--only-binary", ":all:", *options, *needs)
    run(*install, "pytest", "pytest-timeout", "hypothesis")
    run(*install, "--no-deps", ROOT)
    print(run(python, "--version"), *run(uv, "pip", "freeze", "--python", python).split())
    tests = [*SMOKE_TESTS, *(test for extra in extras for test in SMOKE_TESTS_OF_EXTRAS[extra])]
    report = run(
        python,
        "-m",
        "pytest",
        "-qrs",
        "--long",
        "--tb=short",
        "-m",
        "not gpu",
        *(f"tests/{x}" for x in tests),
    )
    assert "SKIPPED" not in report, report  # a test skips if its library does not import


# What is not named stays at its newest, as it would for a user: in the second case, ArviZ's matplotlib.
# The front ends need NumPy 2, so only the first case has the lowest NumPy.
@pytest.mark.long
@pytest.mark.parametrize("extras", [("plot", "sklearn"), ("arviz", "numpyro", "pymc")], ids="-".join)
def test_the_lowest_versions_work(uv, tmp_path, extras):
    run(uv, "venv", "--python", sys.executable, tmp_path / "env")
    torch = f"torch=={version('torch')}"
    install_and_test(uv, tmp_path / "env/bin/python", extras, "--resolution", "lowest-direct", torch)


@pytest.mark.long
def test_the_newest_versions_work_on_the_newest_python(uv, tmp_path):
    python = conda_environment(tmp_path / "env", "python", "pytorch=*=cpu_generic*") / "python"
    install_and_test(uv, python, SMOKE_TESTS_OF_EXTRAS)


@pytest.mark.long
def test_a_compiler_for_an_old_glibc_builds_kernels_that_load(tmp_path, monkeypatch):
    """conda's compilers target glibc 2.17, which has no vector forms of exp and log."""
    commands = conda_environment(tmp_path / "env", "gxx_linux-64", "sysroot_linux-64=2.17")
    monkeypatch.setitem(ENVIRONMENT, "CXX", str(commands / "x86_64-conda-linux-gnu-c++"))
    monkeypatch.setitem(ENVIRONMENT, "MIXWELL_DEVICE", "cpu")
    monkeypatch.setitem(ENVIRONMENT, "PYTHONPATH", os.environ.get("PYTHONPATH", ""))
    assert "log-likelihood -5150.69" in run(sys.executable, "-m", "mixwell", "demo")


def test_the_client_alone_declares_the_same_versions():
    client = tomllib.loads((ROOT / "client/pyproject.toml").read_text())["project"]
    assert set(client["dependencies"]) <= set(PROJECT["dependencies"])
    assert client["optional-dependencies"].items() <= PROJECT["optional-dependencies"].items()
    assert client["requires-python"] == PROJECT["requires-python"]
