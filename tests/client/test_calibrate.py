"""Simulation-based calibration passes right models, and fails wrong priors and broken samplers."""

import os
import shutil
from pathlib import Path

import matplotlib
import numpy as np
import numpyro
import numpyro.distributions as dist
import pymc as pm
import pytest

import mixwell as mx
import mixwell_kernels
from tests.serving import running_server

X = np.random.default_rng(0).normal(size=(10, 2))
SHORT = {"chains": 2, "draws": 200, "warmup": 100}
ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])


@pytest.fixture(scope="module")
def mw(servers):
    with mx.connect(servers("cpu").address) as connection:
        yield connection


def logistic(prior_scale=1.0, x=X):
    return mx.Regression(x, np.zeros(10), prior_scale=prior_scale)


def test_a_right_model_passes(mw):
    before = {job.id for job in mw.jobs()}
    result = mw.calibrate(logistic(), 100, seed=1, **SHORT)
    assert result.passed and not result.failures and result.threshold == 0.01 / 3
    assert {name: x.shape for name, x in result.ranks.items()} == {"beta": (100, 2), "misfit(y)": (100,)}
    assert 0 <= result.ranks["beta"].min() < result.ranks["beta"].max() <= result.max_rank
    assert {job.id for job in mw.jobs()} <= before


def test_a_wrong_prior_fails_and_leaves_the_band(mw):
    matplotlib.use("agg")
    with pytest.warns(mx.MixwellWarning, match=r"beta\[.*not uniform"):
        result = mw.calibrate(logistic(0.4), 100, seed=1, simulate_from=logistic(), **SHORT)
    assert not result.passed
    (axes,) = result.plot("beta", panels=1).axes
    assert (
        np.abs(axes.lines[0].get_ydata()).max()
        > np.abs(axes.collections[0].get_paths()[0].vertices[:, 1]).max()
    )


@pytest.mark.long
def test_fits_that_ignore_the_data_fail_by_their_misfit(mw, monkeypatch):
    submit = mx.Connection.submit_sample_batch

    def without_data(self, targets, *arguments, **options):
        return submit(self, [each.with_data(X=X * 1e-9) for each in targets], *arguments, **options)

    monkeypatch.setattr(mx.Connection, "submit_sample_batch", without_data)
    result = mw.calibrate(logistic(2), 100, seed=1, **SHORT)
    assert result.p_values["misfit(y)"] < result.threshold < result.p_values["beta"].min()


@pytest.mark.long
def test_a_failed_fit_is_reported_and_does_not_pass(mw, monkeypatch):
    submit = mx.Connection.submit_sample_batch

    def with_a_gap(self, targets, *arguments, **options):
        targets[3] = targets[3].with_data(X=X * np.nan)
        return submit(self, targets, *arguments, **options)

    monkeypatch.setattr(mx.Connection, "submit_sample_batch", with_a_gap)
    result = mw.calibrate(logistic(), 40, seed=1, **SHORT)
    assert list(result.failures) == [3] and len(result.ranks["beta"]) == 39 and not result.passed
    assert "1 of 40 simulated data sets could not be fitted" in result.warnings[0]


def test_refusals(mw):
    with pytest.raises(mx.InvalidArgumentError, match="no observed variable"):
        mw.calibrate(mx.Gaussian([0.0]))
    with pytest.raises(mx.InvalidArgumentError, match="same names and shapes"):
        mw.calibrate(logistic(), simulate_from=logistic(x=X[:, :1]))
    with pytest.raises(mx.InvalidArgumentError, match="at least 20"):
        mw.calibrate(logistic(), 5)


@pytest.mark.long
def test_a_kernel_that_counts_the_log_density_twice_fails(tmp_path):
    source = Path(mixwell_kernels.__file__).parent
    header = shutil.copytree(source, tmp_path / source.name) / "mcmc/samplers/transition.cuh"
    text = header.read_text()
    for right, wrong in [
        ("momentum.add(step, point.gradient)", "momentum.add(2 * step, point.gradient)"),
        (" - point.log_density;", " - 2 * point.log_density;"),
    ]:
        assert right in text
        text = text.replace(right, wrong)
    header.write_text(text)
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    with (
        running_server("--device", "cpu", env=os.environ | {"PYTHONPATH": path}) as broken,
        mx.connect(broken.address) as mw,
    ):
        result = mw.calibrate(logistic(), 300, seed=1, **SHORT)
    assert not result.passed and not result.failures and result.p_values["beta"].max() < result.threshold


def pymc_schools():
    """Centred, with its observations in a plain array."""
    with pm.Model() as model:
        theta = pm.Normal("theta", pm.Normal("mu", 0, 5), pm.HalfNormal("tau", 5), shape=8)
        pm.Normal("effect", theta, ERRORS, observed=np.zeros(8))
    return mx.from_pymc(model)


def numpyro_counts():
    """Centred, with data that pin some groups down and leave others to the prior."""

    def model(trials, data):
        spread = numpyro.sample("spread", dist.HalfNormal(1))
        with numpyro.plate("group", 6):
            logit = numpyro.sample("logit", dist.Normal(0, spread))
            numpyro.sample("hits", dist.Binomial(trials, logits=logit), obs=data["hits"])

    return mx.from_numpyro(model, np.array([1, 2, 5, 10, 50, 200]), {"hits": np.zeros(6, int)})


@pytest.mark.long
@pytest.mark.parametrize("build", [pymc_schools, numpyro_counts])
def test_the_default_sampler_passes_on_funnels(mw, build):
    target = build()
    result = mw.calibrate(target, seed=1)
    assert result.passed, result.warnings
    assert not any(x.any() for x in target._labels().observed.values())
    if build is pymc_schools:
        assert not target._model.data_vars and list(target._model.named_vars) == [
            "mu",
            "tau",
            "theta",
            "effect",
        ]


@pytest.mark.long
@pytest.mark.parametrize("as_one_event", [False, True])
def test_masked_observations_do_not_fail_a_right_model(mw, as_one_event):
    def model(x, y, seen):
        likelihood = dist.Normal(numpyro.sample("slope", dist.Normal(0, 10)) * x, 1).mask(seen)
        numpyro.sample("y", likelihood.to_event(int(as_one_event)), obs=y)

    target = mx.from_numpyro(model, np.linspace(2, 0.5, 40), np.zeros(40), np.arange(40) > 36)
    assert mw.calibrate(target, 200, seed=1, **SHORT).passed
    assert not mw.calibrate(
        target, 200, seed=1, simulate_from=target.with_data(x=np.zeros(40)), **SHORT
    ).passed
