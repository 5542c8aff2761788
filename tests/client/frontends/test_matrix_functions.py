"""Models with eigenvalues and exponentials, through the server's comparison with their libraries."""

import numpy as np
import pandas
import pytest
import torch
from scipy import linalg, signal, special, stats

import mixwell as mx
from mixwell.modeling.probe import with_checked_slopes

TIMES, SITES = np.linspace(0, 4, 24)[:, None], np.array([[0.0], [0.7], [2.0]])
Y = (np.sin(2 * TIMES + SITES.T) + 0.2 * np.random.default_rng(0).normal(size=(24, 3))).ravel()


def assert_mean(summary, exact):
    assert summary["ess_bulk"] > 300
    assert abs(summary["mean"] - exact) < 4 * summary["sd"] / summary["ess_bulk"] ** 0.5


def grid_density(length):
    """Of the logarithm of a length scale with a log-normal prior."""
    smooth, rough = np.exp(-0.5 * ((TIMES - TIMES.T) / length) ** 2), np.exp(-np.abs(SITES - SITES.T) / 2)
    covariance = np.kron(smooth, rough) + 0.04 * np.eye(len(Y))
    return stats.multivariate_normal(cov=covariance).logpdf(Y) + stats.norm.logpdf(np.log(length))


def grid_in_pymc():
    pm = pytest.importorskip("pymc")
    with pm.Model() as model:
        parts = [pm.gp.cov.ExpQuad(1, pm.LogNormal("length")), pm.gp.cov.Exponential(1, 1.0)]
        pm.gp.MarginalKron(cov_funcs=parts).marginal_likelihood("y", Xs=[TIMES, SITES], y=Y, sigma=0.2)
    return mx.from_pymc(model)


def grid_likelihood(x, length):
    """`x` is torch or jax.numpy."""
    times, sites = x.asarray(TIMES), x.asarray(SITES)
    over_times, u = x.linalg.eigh(x.exp(-0.5 * ((times - times.T) / length) ** 2))
    over_sites, v = x.linalg.eigh(x.exp(-x.abs(sites - sites.T) / 2))
    variances = over_times[:, None] * over_sites + 0.04
    return (
        -0.5 * ((u.T @ x.asarray(Y).reshape(24, 3) @ v) ** 2 / variances + x.log(2 * np.pi * variances)).sum()
    )


def grid_in_numpyro():
    numpyro, jnp = pytest.importorskip("numpyro"), pytest.importorskip("jax.numpy")

    def model():
        numpyro.factor("y", grid_likelihood(jnp, numpyro.sample("length", numpyro.distributions.LogNormal())))

    return mx.from_numpyro(model)


def grid_in_torch():
    prior = torch.distributions.LogNormal(0.0, 1.0)
    return mx.Model(
        lambda length: prior.log_prob(length) + grid_likelihood(torch, length), {"length": mx.positive()}
    )


@pytest.mark.long
@pytest.mark.parametrize("make", [grid_in_pymc, grid_in_numpyro, grid_in_torch])
def test_a_process_on_a_grid_has_its_exact_posterior(mw, make):
    """Many eigenvalues of the smooth kernel are rounding errors, which spoil some libraries' gradients."""
    lengths = np.geomspace(0.3, 2, 200)
    weights = special.softmax(list(map(grid_density, lengths)))
    summary = mw.sample(make(), chains=4, draws=500, seed=1).summary().loc["length"]
    assert_mean(summary, weights @ lengths)


@pytest.mark.long
def test_an_exponential_with_equal_rates_has_a_gradient_where_pytensor_s_is_wrong(mw):
    pm, pt = pytest.importorskip("pymc"), pytest.importorskip("pytensor.tensor")
    chain, waits = np.eye(3, k=1) - np.eye(3), np.array([0.5, 1.0, 4.0])
    with pm.Model() as model:
        rate = pm.Flat("rate", initval=2.0)
        pm.Potential("stages", pt.log(pt.linalg.expm(rate * waits[:, None, None] * chain)[:, 0, 2]))
    value, slope = mw.log_density(mx.from_pymc(model), [1.3])
    assert value == pytest.approx(sum(np.log(linalg.expm(1.3 * wait * chain)[0, 2]) for wait in waits))
    assert slope == pytest.approx(6 / 1.3 - waits.sum())


def with_a_root(root):
    def log_prob(x):
        values, vectors = torch.linalg.eigh(x[:2].outer(x[:2]) + torch.tensor([[2.0, 1], [1, 3]]))
        return -(x @ x) - ((root(values, vectors) @ x[2:] - 1) ** 2).sum()

    return mx.Model(log_prob, {"x": mx.real(4)})


def test_a_density_that_depends_on_signs_is_refused_and_the_remedies_work(mw):
    with pytest.raises(
        mx.MixwellError, match=r"signs of eigh's eigenvectors \(test_matrix_functions.py:\d+\)"
    ):
        mw.log_density(with_a_root(lambda w, v: v * w.sqrt()), np.ones(4))
    remedies = with_a_root(lambda w, v: v * v[0].sign() + (v * w.sqrt()) @ v.T)
    assert np.isfinite(mw.log_density(remedies, np.ones(4))[0])


def test_only_slopes_that_contradict_the_library_s_own_values_are_dropped():
    graph, position = mx.Graph(), np.array([0.3, -2.0, 40.0])
    graph.parameter("a", mx.real(2, 2)).eigh()
    for errors in np.eye(4, 3) * 0.01:
        checked = with_checked_slopes(lambda x, errors=errors: (x @ x, 2 * x * (1 + errors)), graph._message)
        np.testing.assert_array_equal(checked(position)[1], np.nan if errors.any() else 2 * position)


@pytest.mark.long
@pytest.mark.parametrize("count", [2, 3])
def test_jax_s_exponential_is_one_operation(count):
    """Also where there are as many matrices as each has rows."""
    numpyro, jax = pytest.importorskip("numpyro"), pytest.importorskip("jax")

    def model():
        rates = numpyro.sample("rates", numpyro.distributions.Normal().expand([3, 3]))
        numpyro.factor("y", jax.vmap(lambda t: jax.scipy.linalg.expm(t * rates))(np.arange(count)).sum())

    assert "matrix_exp" in {node.op for node in mx.from_numpyro(model)._trace.graph._message.nodes}


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:Provided data contains missing values")
def test_a_stationary_state_space_model_of_pymc_extras_has_its_exact_posterior(mw):
    """An autoregression with a missing value. Its first state's covariance solves a Lyapunov equation."""
    pm, statespace = pytest.importorskip("pymc"), pytest.importorskip("pymc_extras.statespace")
    series = signal.lfilter([1], [1, -0.5, -0.2], np.random.default_rng(1).normal(size=40))
    seen = np.arange(40) != 7
    frame = pandas.DataFrame({"y": np.where(seen, series, np.nan)}, pandas.date_range("2000", periods=40))
    autoregression = statespace.BayesianSARIMAX(order=(2, 0, 0), stationary_initialization=True, verbose=False)
    with pm.Model(coords=autoregression.coords) as model:
        pm.Deterministic("sigma_state", pm.math.ones(()))
        pm.Deterministic("ar_params", pm.math.stack([pm.Uniform("first", -0.75, 0.75), 0.2]))
        autoregression.build_statespace_graph(frame)

    def likelihood(first):
        response = signal.lfilter([1], [1, -first, -0.2], np.arange(1000) == 0)
        covariance = linalg.toeplitz(np.correlate(response, response, "full")[999:][:40])
        return stats.multivariate_normal(cov=covariance[np.ix_(seen, seen)]).logpdf(series[seen])

    grid = np.linspace(-0.745, 0.745, 150)
    summary = mw.sample(mx.from_pymc(model), chains=4, draws=500, seed=1).summary().loc["first"]
    assert_mean(summary, special.softmax(list(map(likelihood, grid))) @ grid)
