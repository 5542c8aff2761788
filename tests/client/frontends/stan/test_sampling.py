"""A Stan target through the client: draws, generated quantities, loo, VI, SMC, batches and the command."""

import json
import pickle
import subprocess
import sys

import numpy as np
import pandas
import pytest
from scipy import stats

import mixwell as mx

PROGRAM = """
data { int<lower=0> N; vector[N] y; }
parameters { real mu; }
transformed parameters { matrix[2, 3] grid = mu + [[1, 2, 3], [4, 5, 6]]; }
model {
  mu ~ normal(1, 2);
  for (n in 1:N) y[n] ~ normal(mu, 1.5);
}
generated quantities {
  vector[N] log_lik;
  array[N] real y_new;
  vector[0] nothing;
  int<lower=0, upper=1> above = mu > 2;
  for (n in 1:N) {
    log_lik[n] = normal_lpdf(y[n] | mu, 1.5);
    y_new[n] = normal_rng(mu, 1.5);
  }
}
"""
Y = np.array([2.3, 0.4, 3.9, 2.8, 1.1])
DATA = {"N": 5, "y": Y}


def exact(y):
    precision = 1 / 4 + len(y) / 2.25
    return stats.norm((1 / 4 + y.sum() / 2.25) / precision, precision**-0.5)


def assert_posterior(post, y):
    row = post.summary().loc["mu"]
    assert abs(row["mean"] - exact(y).mean()) < 4.5 * row["mcse_mean"]
    assert row["sd"] == pytest.approx(exact(y).std(), rel=0.1)


def test_slow_imports_wait_for_their_use_or_for_the_compiler(server):
    code = f"""
import sys
import mixwell as mx
target = mx.from_stan({PROGRAM!r}, {{"N": 5, "y": {Y.tolist()}}})
assert "scipy.special" not in sys.modules and "pandas" not in sys.modules
with mx.connect({server.address!r}) as mw:
    mw.create_chains(target)
assert "pandas" in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_result_has_every_block_and_log_lik_feeds_loo(mw):
    target = mx.from_stan(PROGRAM, DATA)
    post = mw.sample(target, seed=1)
    assert_posterior(post, Y)
    assert set(post) == {"mu", "grid", "log_lik", "y_new", "above"} and not post.warnings
    np.testing.assert_allclose(post["grid"][..., 1, 0], post["mu"] + 4, rtol=1e-6)
    assert post["above"].dtype.kind == "i" and (post["above"] == (post["mu"] > 2)).all()
    noise = (post["y_new"] - post["mu"][..., None]) / 1.5
    assert stats.kstest(noise.ravel(), "norm").pvalue > 1e-4
    assert post.summary().loc["y_new[0]", "mean"] == pytest.approx(post["y_new"][..., 0].mean(), rel=1e-4)
    left_out = [exact(np.delete(Y, n)) for n in range(5)]
    wanted = [
        stats.norm.logpdf(y, x.mean(), np.hypot(x.std(), 1.5)) for y, x in zip(Y, left_out, strict=True)
    ]
    np.testing.assert_allclose(post.loo().pointwise, wanted, atol=0.05)
    again = mw.sample(pickle.loads(pickle.dumps(target)), seed=1)
    np.testing.assert_array_equal(again["y_new"], post["y_new"])
    forecast = post.predict(target.with_data(N=2, y=[0, 9]), seed=1)
    np.testing.assert_allclose(forecast["log_lik"][..., 1], stats.norm.logpdf(9, post["mu"], 1.5), rtol=1e-5)


@pytest.mark.parametrize(("extra", "terms"), [("", ["y"]), ("target += -N * normal_lccdf(0 | mu, 1.5);", [])])
def test_without_log_lik_only_a_model_of_plain_distributions_has_a_likelihood(extra, terms):
    from tests.densities import density_of

    program = PROGRAM.partition("generated")[0].replace("mu ~", f"{extra} mu ~")
    assert list(density_of(mx.from_stan(program, DATA)).model.likelihoods()) == terms


def test_a_check_that_fails_in_generated_quantities_spoils_only_its_draws(mw):
    post = mw.sample(
        mx.from_stan(PROGRAM.replace("normal_rng(mu, 1.5)", "normal_rng(0, mu - 1.5)"), DATA), seed=1
    )
    assert (np.isnan(post["y_new"][..., 0]) == (post["mu"] <= 1.5)).all()
    assert "program:16:16: in normal_rng, the scale must be positive" in post.warnings[0]


def test_a_quantity_that_the_server_computes_is_nan_where_its_index_is_out_of_range():
    import torch

    from tests.densities import density_of

    program = "parameters { real a; } generated quantities { real picked = {4.0, 5.0}[to_int(a)]; }"
    (picked,) = density_of(mx.from_stan(program)).outputs(["picked"], torch.tensor([[2.5], [3.5]]).double())
    np.testing.assert_array_equal(picked, [5, np.nan])


def test_random_transformed_data_follow_the_seed():
    program = (
        "transformed data { vector[99] z; for (n in 1:99) z[n] = normal_rng(0, 1); } parameters { real a; }"
    )
    first, same, other = (mx.from_stan(program, seed=seed)._prepared["z"] for seed in (1, 1, 2))
    assert (first == same).all() and len({*first, *other}) == 198


@pytest.mark.long
def test_the_evidence_has_the_constants_of_distribution_statements(mw):
    post = mw.sample(mx.from_stan(PROGRAM, DATA), sampler=mx.SMC(), seed=1)
    wanted = stats.multivariate_normal.logpdf(Y, np.ones(5), 4 + 2.25 * np.eye(5))
    assert post.log_evidence == pytest.approx(wanted, abs=max(0.02, 4.5 * post.log_evidence_error))
    assert "y_new" in post


@pytest.mark.long
def test_a_variational_fit_has_the_generated_quantities(mw):
    draws = mw.fit_vi(mx.from_stan(PROGRAM, DATA), seed=1).sample(4000, seed=1)
    assert draws["mu"].mean() == pytest.approx(exact(Y).mean(), abs=0.06)
    assert draws["y_new"].std() == pytest.approx(np.hypot(exact(Y).std(), 1.5), rel=0.05)


@pytest.mark.long
def test_a_batch_shares_a_graph_where_it_can_and_a_bad_set_fails_alone(mw):
    from mixwell.modeling.batches import group_targets

    program, sets = mx.from_stan(PROGRAM), [Y, Y + 3, Y[:3], Y - 7]
    targets = [*(program.with_data(N=len(y), y=y) for y in sets), program.with_data(N=2, y=Y)]
    assert sorted(group.entries for group in group_targets(targets)[0]) == [[0, 1, 3], [2]]
    *posts, error = mw.submit_sample_batch(targets, seed=1).result()
    assert isinstance(error, mx.MixwellError) and "y is declared with the sizes [2]" in str(error)
    for post, y in zip(posts, sets, strict=True):
        assert_posterior(post, y)
        assert post["y_new"].shape[2:] == post.loo().pointwise.shape == y.shape


def test_the_command_writes_cmdstans_csv_without_torch(servers, tmp_path):
    (tmp_path / "mean.stan").write_text(PROGRAM)
    (tmp_path / "data.json").write_text(json.dumps({"N": 5, "y": Y.tolist(), "unused": "text"}))
    code = "import sys; sys.modules['torch'] = None; from mixwell.cli import main; main()"
    flags = ["--data", "data.json", "--output", "out.csv", "--seed", "1", "--address", servers("cpu").address]
    done = subprocess.run(
        [sys.executable, "-c", code, "sample", "mean.stan", *flags],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and "y_new[4]" in done.stdout, done.stderr
    files = sorted(tmp_path.glob("out_*.csv"))
    table = pandas.read_csv(files[3], comment="#")
    assert list(table.columns[[0, 6, 7, 8, 9, 10]]) == [
        "lp__",
        "energy__",
        "mu",
        "grid.1.1",
        "grid.2.1",
        "grid.1.2",
    ]
    np.testing.assert_allclose(table["grid.2.1"], table["mu"] + 4, rtol=1e-6)
    arviz = pytest.importorskip("arviz")
    if hasattr(arviz, "from_cmdstan"):
        read = arviz.from_cmdstan([str(x) for x in files], log_likelihood="log_lik")
        assert read.posterior["grid"].shape == (4, len(table), 2, 3) and "diverging" in read.sample_stats
        np.testing.assert_allclose(read.posterior["grid"][3, :, 1, 0], table["grid.2.1"])
