import numpy as np
import pytest
import torch
from scipy import signal

from mixwell_kernels.mcmc import advice
from mixwell_kernels.mcmc.diagnostics import COLUMNS, energy_fraction, summarize


def autoregressive(chains, draws, values, correlation, seed=0):
    noise = np.random.default_rng(seed).standard_normal((chains, draws + 200, values))
    return signal.lfilter([1], [1, -correlation], noise, axis=1)[:, 200:].copy()


def awkward_draws(chains, draws):
    """Sticky, antithetic, skewed with a large offset, tied, and with one chain apart."""
    columns = [
        autoregressive(chains, draws, 1, c, seed)[..., 0] for seed, c in enumerate((0.95, -0.6, 0.5, 0.3, 0))
    ]
    columns[2], columns[3] = np.exp(columns[2]) + 1e4, np.round(columns[3])
    columns[4][0] += 2
    return np.stack(columns, 2)


@pytest.mark.parametrize(("chains", "draws"), [(4, 1000), (3, 101), (64, 30), (2, 9)])
def test_the_summary_matches_arviz(chains, draws, monkeypatch):
    arviz = pytest.importorskip("arviz")
    if hasattr(arviz, "Numba"):  # ArviZ 0.23's compiled MCSE fails with NumPy 2.4
        monkeypatch.setattr(arviz.Numba, "numba_flag", False)
    values = awkward_draws(chains, draws)
    for column, row in zip(values.transpose(2, 0, 1), summarize(torch.tensor(values)), strict=True):
        wanted = [column.mean(), column.std(ddof=1), *np.quantile(column, [0.05, 0.5, 0.95])]
        wanted += [arviz.mcse(column, method="mean"), arviz.mcse(column, method="sd")]
        wanted += [arviz.ess(column, method="bulk"), arviz.ess(column, method="tail"), arviz.rhat(column)]
        np.testing.assert_allclose(row, np.hstack(wanted), rtol=1e-7)
    np.testing.assert_allclose(energy_fraction(torch.tensor(values[..., 0])), arviz.bfmi(values[..., 0]))


@pytest.mark.gpu
def test_the_gpu_summary_matches_the_cpu_one(dtype):
    values = torch.tensor(awkward_draws(33, 501), dtype=dtype)
    torch.testing.assert_close(summarize(values.cuda()), summarize(values), rtol=1e-7, atol=1e-12)


def warnings_for(values):
    table = summarize(torch.tensor(values))
    return table, advice.summary_warnings(
        table, torch.ones(len(table), dtype=bool), "v{}".format, values.shape[1]
    )


def test_constant_and_infinite_draws_get_nan_and_a_warning():
    values = autoregressive(4, 500, 3, 0.0)
    values[..., 0], values[2, 7, 1] = 0.1, np.inf
    table, warnings = warnings_for(values)
    judged = table[:, COLUMNS.index("mcse_mean") :]
    assert judged[:2].isnan().all() and judged[2].isfinite().all()
    assert len(warnings) == 2 and "v1 are NaN or infinite" in warnings[0] and "v0 are constant" in warnings[1]


def test_short_stationary_chains_raise_no_alarm_but_separated_ones_do():
    values = autoregressive(256, 100, 20, 0.7)
    table, warnings = warnings_for(values)
    assert table[:, -1].min() > 1.03 and not warnings
    values[:100, :, 3] += 3
    assert "R-hat" in (warning := warnings_for(values)[1][0]) and "for v3:" in warning
