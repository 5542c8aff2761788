"""One model over many data sets, as a job."""

import pickle
import time

import numpy as np
import pytest
from scipy import special, stats
from torch import distributions as d

import mixwell as mx
from tests import geometries
from tests.moments import assert_moments

LONG = pytest.mark.long


def line(beta, x, y):
    return {"beta": d.Normal(0.5, 30).log_prob(beta), "y": d.Normal(beta[0] + beta[1] * x, 0.7).log_prob(y)}


def rows_of(count, seed=0):
    random = np.random.default_rng([seed, count])
    x = random.normal(8, 1, count)  # so that the intercept and the slope are strongly correlated
    return {"x": x, "y": random.normal() + random.normal() * x + 0.7 * random.normal(size=count)}


def exact(x, y):
    design = np.column_stack([np.ones_like(x), x])
    covariance = np.linalg.inv(design.T @ design / 0.49 + np.eye(2) / 900)
    return covariance @ (design.T @ y / 0.49 + 0.5 / 900), np.sqrt(covariance.diagonal())


LINE = mx.Model(
    line, {"beta": mx.real(2)}, rows_of(40), derived=lambda beta, x, y: {"fitted": beta[0] + beta[1] * x}
)
SETS = [rows_of(count) for count in (5, 61, 40, 47, 58, 33, 48, 49, 12, 64)]


def lines(sets):
    return [LINE.with_data(**data) for data in sets]


def test_each_set_has_its_own_exact_posterior_and_rows(mw):
    job = mw.submit_sample_batch(lines(SETS), seed=1)
    results, summary = job.result(), job.summary()
    for at, (post, data) in enumerate(zip(results, SETS, strict=True)):
        assert_moments(post["beta"], *exact(**data))
        assert post["beta"].shape == (4, 1000, 2) and not post.warnings and post.stats["n_steps"].mean() < 8
        fitted = post["beta"][..., :1] + post["beta"][..., 1:] * data["x"]
        np.testing.assert_allclose(post["fitted"], fitted, rtol=1e-4, atol=1e-4)
        np.testing.assert_array_equal(summary.loc[at], post.summary())
        assert summary.loc[at].index[-1] == f"fitted[{len(data['x']) - 1}]"
        np.testing.assert_allclose(
            summary.loc[at, "mean"], [*post["beta"].mean((0, 1)), *fitted.mean((0, 1))], 1e-4, 1e-4
        )
    post, data = results[1], SETS[1]
    pointwise = stats.norm(post["fitted"], 0.7).logpdf(data["y"])
    np.testing.assert_allclose(pickle.loads(pickle.dumps(post)).log_likelihood()["y"], pointwise, 1e-3, 1e-3)
    lp = pointwise.sum(2) + stats.norm(0.5, 30).logpdf(post["beta"]).sum(2)
    np.testing.assert_allclose(post.stats["lp"], lp, rtol=1e-3)
    assert len({post.seed for post in results}) == len(SETS)
    assert {post.path for post in results} == {"fused"}  # together, although `fitted` depends on the data


def assert_same_bits(found, wanted):
    for one, other in zip(found, wanted, strict=True):
        for name in other:
            np.testing.assert_array_equal(one[name], other[name])
        np.testing.assert_array_equal(one.summary(), other.summary())


def run_small(mw, targets, **options):
    return mw.submit_sample_batch(targets, draws=100, warmup=200, seed=2, **options).result()


def test_draws_do_not_depend_on_neighbours_and_a_bad_set_fails_alone(mw):
    wanted = run_small(mw, lines(SETS))
    missing = rows_of(50) | {"y": np.where(np.arange(50) == 7, np.nan, 1.0)}
    short = rows_of(50) | {"y": np.zeros(49)}
    found = run_small(mw, [*lines([missing, *SETS[:1:-1], short]), "text"])
    assert_same_bits(found[1:-2], wanted[:1:-1])
    assert all(isinstance(found[at], mx.InvalidArgumentError) for at in (0, -2, -1))
    assert "y[7]" in str(found[0])
    assert_same_bits(run_small(mw, lines(SETS[1:2])), wanted[1:2])


def intercepts(mu, tau, effects, group, y):
    return {
        "mu": d.Normal(0, 2).log_prob(mu),
        "tau": d.HalfNormal(1).log_prob(tau),
        "effects": d.Normal(mu, tau).log_prob(effects),
        "y": d.Normal(effects[group], 1).log_prob(y),
    }


def grouped_rows(count, spread):
    random = np.random.default_rng(count)
    group = np.concatenate([np.arange(6), random.integers(6, size=count - 6)])
    return {"group": group, "y": spread * random.normal(size=6)[group] + random.normal(size=count)}


def log_tau_moments(group, y):
    sizes, logs = np.bincount(group), np.linspace(-12, 3, 600)
    means = np.bincount(group, y) / sizes
    heights = [
        stats.multivariate_normal(cov=np.diag(1 / sizes + np.exp(2 * x)) + 4).logpdf(means) for x in logs
    ]
    weights = special.softmax(heights + stats.halfnorm.logpdf(np.exp(logs)) + logs)
    return weights @ logs, np.sqrt(weights @ (logs - weights @ logs) ** 2)


INTERCEPTS = mx.Model(
    intercepts, {"mu": mx.real(), "tau": mx.positive(), "effects": mx.real(6)}, grouped_rows(40, 1)
)


def test_funnels_are_tuned_for_each_set_and_an_index_out_of_range_fails_alone(mw):
    sets = [
        grouped_rows(count, spread) for count, spread in [(12, 0), (45, 0.1), (44, 2), (30, 0.4), (47, 0)]
    ]
    wrong = sets[1] | {"group": sets[1]["group"] + 1}
    *results, error = mw.submit_sample_batch(
        [INTERCEPTS.with_data(**x) for x in [*sets, wrong]], draws=2000, seed=3
    ).result()
    for post, data in zip(results, sets, strict=True):
        assert_moments(np.log(post["tau"]), *log_tau_moments(**data))
        assert post.divergences <= 8
    assert results[0].reparameterized == ["effects"] and "out of range" in str(error)


@LONG
def test_bits_do_not_depend_on_the_place_in_a_cohort(mw):
    targets = [INTERCEPTS.with_data(**grouped_rows(count, 0.3)) for count in range(20, 120)]
    order = np.random.default_rng(0).permutation(100)[:57]
    wanted = run_small(mw, targets)
    assert_same_bits(run_small(mw, [targets[at] for at in order]), [wanted[at] for at in order])


def test_bits_do_not_depend_on_where_launches_end(mw):
    """In this model a compiler can give the first gradient of a launch code of its own."""
    target = INTERCEPTS.with_data(**grouped_rows(32, 0.3))
    whole, parts = (mw.create_chains(target, 4, seed=1).warmup(100) for _ in range(2))
    for _ in range(99):
        parts.step()
    np.testing.assert_array_equal(parts.step().positions, whole.step(100).positions)


def test_a_set_whose_chains_miss_a_mode_is_told_so(mw):
    def log_prob(m, y):
        return {"m": d.Normal(0, 20).log_prob(m), "y": d.Normal((m - 10) ** 2 / 10, 0.2).log_prob(y)}

    model = mx.Model(log_prob, {"m": mx.real()}, {"y": np.zeros(9)})
    sets = [model.with_data(y=np.full(9, level)) for level in (-1.0, 10.0, 11.0)]
    one, *two = mw.submit_sample_batch(sets, seed=1).result()
    assert not one.warnings
    for post in two:
        assert post["m"].max() < 10 and "another mode" in post.warnings[0] and "mx.SMC()" in post.warnings[0]


def test_a_result_knows_when_its_target_has_changed(mw):
    noise, data = [0.7], rows_of(40)

    def log_prob(beta, x, y):
        return {
            "beta": d.Normal(0, 30).log_prob(beta),
            "y": d.Normal(beta[0] + beta[1] * x, noise[0]).log_prob(y),
        }

    (post,) = run_small(mw, [mx.Model(log_prob, {"beta": mx.real(2)}, data)])
    data["y"] += 1
    for call in post.loo, post.predict:
        with pytest.raises(mx.PreconditionError, match="'y' changed"):
            call()
    data["y"][:], noise[0] = rows_of(40)["y"], 3.0
    with pytest.warns(mx.MixwellWarning, match="'noise', which changed after the fit"):
        post.log_likelihood()


@LONG
def test_a_loop_of_set_data_is_refused(mw):
    import pymc as pm

    with pm.Model() as model:
        pm.Normal("seen", pm.Normal("m", 0, 10), 1, observed=pm.Data("y", np.zeros(5)))
        targets = []
        for level in 1.0, 5.0:
            pm.set_data({"y": np.full(5, level)})
            targets.append(mx.from_pymc(model))
    with pytest.raises(mx.InvalidArgumentError, match="with_data"):
        mw.submit_sample_batch(targets)


@LONG
def test_a_row_count_that_is_rounded_down_is_not_padded_wrongly(mw):
    def log_prob(m, y):
        return {
            "m": d.Normal(0, 30).log_prob(m),
            "y": d.Normal(m, 1).log_prob(y[: len(y) // 100 * 100 or None]),
        }

    model = mx.Model(log_prob, {"m": mx.real()}, {"y": np.zeros(9)})
    results = run_small(mw, [model.with_data(y=np.arange(rows) / 10) for rows in (20, 150, 200)])
    np.testing.assert_allclose([post["m"].mean() for post in results], [0.95, 4.95, 9.95], atol=0.1)


@LONG
def test_a_long_fit_shows_in_the_metrics_before_it_ends(mw, server):
    job = mw.submit_sample_batch([geometries.funnel()], draws=300_000, variables=[])
    deadline, first = time.monotonic() + 100, server.metric("mixwell_batch_launches_total")
    while server.metric("mixwell_batch_launches_total") < first + 10:
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert job.status().state == "running"
    job.delete()


def test_variables_and_summaries_alone(mw):
    whole = run_small(mw, lines(SETS[:3]))
    for post, full in zip(run_small(mw, lines(SETS[:3]), variables="beta"), whole, strict=True):
        assert list(post) == ["beta"] and list(post.summary().index) == ["beta[0]", "beta[1]"]
        np.testing.assert_array_equal(post["beta"], full["beta"])
    job = mw.submit_sample_batch(lines(SETS[:3]), draws=100, warmup=200, seed=2, variables=[])
    again = mw.job(job.id)
    np.testing.assert_array_equal(again.summary().loc[2], whole[2].summary())
    with pytest.raises(mx.MixwellError, match="beta"):
        again.result()[0]["beta"]


def test_each_set_has_its_own_warnings_and_the_job_counts_them(mw):
    job = mw.submit_sample_batch(lines(SETS[:2]), draws=20, warmup=0, sampler=mx.NUTS(step_size=0.05), seed=1)
    with pytest.warns(mx.MixwellWarning, match="2 of 2 fits list warnings"):
        few, many = job.result()
    assert many.divergences > few.divergences and "diverged" in many.warnings[0]
    assert any("beta" in text for text in few.warnings)


@LONG
def test_a_set_that_float32_misjudges_runs_in_float64_alone(mw):
    far = rows_of(40) | {"y": rows_of(40)["y"] + 3e3 * rows_of(40)["x"]}
    usual, large = mw.submit_sample_batch(lines([SETS[2], far]), seed=4).result()
    assert usual.precision == ("float32" if usual.device.startswith("cuda") else "float64")
    assert large.precision == "float64"
    assert_moments(large["beta"], *exact(**far))
    (forced,) = mw.submit_sample_batch(
        lines([far | {"y": 10 * far["y"]}]), seed=4, precision="float32"
    ).result()
    assert forced.precision == "float32" and any("float32 misjudges" in text for text in forced.warnings)


@LONG
def test_unrelated_targets_and_other_samplers(mw):
    x = np.random.default_rng(0).normal(size=(70, 2))
    targets = [mx.Gaussian([1.0, -2], [4.0, 0.25]), mx.Regression(x, x[:, 0] > 0.3), *lines(SETS[:1])]
    gaussian, regression, _ = mw.submit_sample_batch(targets, seed=5).result()
    assert_moments(gaussian["x"], [1, -2], [2, 0.5])
    assert (gaussian.path, regression.path) == ("fused+alone", "fused")
    alone = mw.sample(targets[1], draws=20_000, chains=4, seed=5)["beta"]
    assert_moments(regression["beta"], alone.mean((0, 1)), alone.std((0, 1)))
    (post,) = mw.submit_sample_batch(lines(SETS[:1]), sampler=mx.SMC(250), seed=5).result()
    design = np.column_stack([np.ones(5), SETS[0]["x"]])
    evidence = stats.multivariate_normal(
        design.sum(1) / 2, 900 * design @ design.T + 0.49 * np.eye(5)
    ).logpdf(SETS[0]["y"])
    assert abs(post.log_evidence - evidence) < 4 * post.log_evidence_error
    (post,) = mw.submit_sample_batch(lines(SETS[:1]), sampler=mx.HMC(num_steps=4), seed=5).result()
    assert_moments(post["beta"], *exact(**SETS[0]))


@LONG
def test_a_deterministic_of_the_data_does_not_part_the_sets(mw):
    import pymc as pm

    with pm.Model() as model:
        x, y, beta = (
            pm.Data("x", SETS[1]["x"]),
            pm.Data("y", SETS[1]["y"]),
            pm.Normal("beta", 0.5, 30, shape=2),
        )
        pm.Normal("seen", pm.Deterministic("fitted", beta[0] + beta[1] * x), 0.7, observed=y)
    target = mx.from_pymc(model)
    results = mw.submit_sample_batch([target.with_data(**data) for data in SETS], seed=1).result()
    for post, data in zip(results, SETS, strict=True):
        assert post.path == "fused" and post["fitted"].shape[2] == len(data["x"])
        assert_moments(post["beta"], *exact(**data))


@LONG
def test_a_constant_column_in_the_first_set_does_not_fail_the_others(mw):
    import pymc as pm

    with pm.Model() as model:
        x, y = pm.Data("x", SETS[1]["x"]), pm.Data("y", SETS[1]["y"])
        beta = pm.Normal("beta", 0.5, 30, shape=2)
        pm.Normal("seen", beta[0] + beta[1] * (x - x.mean()) / x.std(), 0.7, observed=y)
    target, data = mx.from_pymc(model), SETS[3]
    for price in 9.95, 0.1, 4.35, 19.99:
        sets = {"x": np.full(14, price), "y": rows_of(14)["y"]}, data
        _, post = mw.submit_sample_batch([target.with_data(**each) for each in sets], seed=1).result()
        assert_moments(post["beta"], *exact((data["x"] - data["x"].mean()) / data["x"].std(), data["y"]))


@LONG
def test_fits_that_run_alone_are_reported_a_few_at_a_time(mw):
    job = mw.submit_sample_batch(lines(SETS * 50), chains=65, draws=50, variables=[], seed=1)
    assert next(status for status in job.watch() if status.done).done < 32
    job.delete()


def test_cancelling_keeps_the_fits_that_are_done(mw):
    job = mw.submit_sample_batch(lines(SETS * 2000), draws=200, variables=[], seed=1)
    next(status for status in job.watch() if status.done)
    done = job.cancel().done
    with pytest.warns(mx.MixwellWarning, match="left out"):
        assert job.summary().index.get_level_values("entry").nunique() == done < 20_000
    job.delete()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"targets": LINE}, "single Model"),
        ({"targets": []}, "number of targets"),
        ({"variables": ["slope"]}, "'slope', which a model lacks"),
        ({"draws": 10**9}, "choose variables"),
        ({"precision": "half"}, "precision is 'half'"),
        ({"tune": 100}, "use warmup="),
    ],
)
def test_bad_arguments_are_refused_at_once(mw, arguments, message):
    with pytest.raises(mx.MixwellError, match=message):
        mw.submit_sample_batch(**{"targets": lines(SETS)} | arguments)


@LONG
def test_a_column_that_meets_a_vector_is_pointed_out(mw):
    data = rows_of(12)
    flat, column = run_small(mw, lines([data, data | {"y": data["y"][:, None]}]))
    assert [any("'y' have shape (12, 1)" in x for x in post.warnings) for post in (flat, column)] == [
        False,
        True,
    ]


@LONG
def test_the_jobs_summary_says_what_it_lacks(mw):
    program = "parameters { real a; } model { a ~ normal(0, 1); } generated quantities { int high = a > 0; }"
    job = mw.submit_sample_batch([mx.from_stan(program)], seed=1)
    with pytest.warns(mx.MixwellWarning, match="summary lacks 'high'"):
        job.summary()
    assert job.result()[0].summary().loc["high", "mean"] == pytest.approx(0.5, abs=0.05)
