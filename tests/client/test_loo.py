import dataclasses
import warnings

import numpy as np
import pytest
from scipy import optimize, stats

import mixwell as mx
from mixwell.comparison import stacking_weights
from mixwell.export import Labels
from mixwell.v1 import draws_pb2
from tests.results import REGRESSION, X, Y, arrived_whole, sampled, two_terms


@pytest.fixture
def arviz():
    module = pytest.importorskip("arviz")
    if not module.__version__.startswith("0."):
        pytest.skip("these are the calls of ArviZ 0.x")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="arviz")
        yield module


def assert_as_arviz(ours, theirs):
    assert (ours.elpd, ours.se, ours.p_eff) == pytest.approx((theirs.elpd_loo, theirs.se, theirs.p_loo))
    np.testing.assert_allclose(ours.pointwise, theirs.loo_i, rtol=1e-8)
    np.testing.assert_allclose(ours.pareto_k, theirs.pareto_k, atol=1e-6)


def test_loo_matches_arviz_with_its_relative_efficiency(mw, arviz):
    slow = mx.HMC(step_size=0.05, num_steps=2)
    post = mw.sample(REGRESSION, 4, 1000, 0, slow, init=[1, -0.5, -0.3], seed=1, precision="float64")
    data = post.to_arviz()
    assert_as_arviz(post.loo(), arviz.loo(data, pointwise=True))
    assert not np.allclose(post.loo().pareto_k, arviz.loo(data, True, reff=1.0).pareto_k, atol=1e-3)
    before = post.loo().elpd
    assert post.extend(50).loo().elpd != before


def test_terms_are_joined_or_chosen(mw, arviz):
    post = sampled(mw, two_terms())
    both, data = post.loo(), post.to_arviz()
    for name in "y", "waits":
        assert_as_arviz(post.loo(name), arviz.loo(data, pointwise=True, var_name=name))
    assert both.terms == {"y": (30,), "waits": (2, 3)} and post.loo("waits").pointwise.shape == (2, 3)
    np.testing.assert_array_equal(
        both.pointwise, [*post.loo("y").pointwise, *post.loo("waits").pointwise.flat]
    )
    reordered = mx.compare({"a": both, "b": post.loo(["waits", "y"])})
    assert (reordered["diff_se"] == 0).all() and reordered["weight"].tolist() == pytest.approx([0.5, 0.5])
    with pytest.raises(mx.NotFoundError, match=r"terms has 'prior'.*choose from \['y', 'waits'\]"):
        post.loo("prior")


@pytest.mark.long
@pytest.mark.parametrize("source", ["chains", "smc", "vi"])
def test_loo_matches_the_closed_form_of_a_normal_mean(mw, source):
    graph = mx.Graph()
    mean = graph.parameter("mean", mx.real())
    graph.term("prior", -0.5 * mean**2)
    graph.term("y", -0.5 * (graph.data("y", Y) - mean) ** 2 - 0.5 * np.log(2 * np.pi), likelihood=True)
    if source == "vi":
        post = mw.fit_vi(graph, seed=1).sample(8000, seed=1)
    else:
        post = mw.sample(graph, 8, sampler=mx.SMC() if source == "smc" else None, seed=1)
    exact = stats.norm.logpdf(Y, (Y.sum() - Y) / len(Y), np.sqrt(1 + 1 / len(Y)))
    error = (np.abs(Y - Y.mean()) + 0.3) * post.summary().loc["mean", "mcse_mean"]
    assert (np.abs(post.loo().pointwise - exact) < 6 * error).all() and not post.loo().warnings


def test_an_outlier_is_named_in_a_warning(mw):
    post = sampled(mw, dataclasses.replace(REGRESSION, y=np.where(np.arange(30) == 11, 40, Y)))
    with pytest.warns(mx.MixwellWarning, match=r"Pareto k .*worst y\[11\]") as caught:
        loo = post.loo()
    assert loo.warnings == [str(caught[0].message)] and caught[0].filename == __file__
    with pytest.warns(mx.MixwellWarning, match="Model 'wild': Pareto k"):
        assert mx.compare({"wild": post})["warning"].tolist() == [True]


def test_loo_says_why_it_cannot(mw):
    with pytest.raises(mx.PreconditionError, match=r"models\['a'\]: loo needs a likelihood term"):
        mx.compare({"a": sampled(mw, mx.Gaussian([0.0]))})
    with pytest.raises(mx.PreconditionError, match="sample again without variables="):
        sampled(mw, variables="beta").loo()
    with pytest.raises(mx.PreconditionError, match="at least 2 draws"):
        mw.sample(REGRESSION, 1, 1, 20, mx.NUTS(), precision="float64").loo()
    post = sampled(mw)
    mw.close()
    with pytest.raises(mx.UnavailableError, match="call it before closing"):
        post.loo()


def test_compare_matches_arviz(mw, arviz):
    designs = {
        "second": X * [0, 1],
        "first": X * [1, 0],
        "skewed": np.c_[X[:, 0] + X[:, 1] / 3, X[:, 1] ** 2],
    }
    posts = {name: sampled(mw, dataclasses.replace(REGRESSION, X=x)) for name, x in designs.items()}
    ours = mx.compare(posts | {"first": posts["first"].loo()})
    theirs = arviz.compare({name: post.to_arviz() for name, post in posts.items()})
    assert list(ours.index) == list(theirs.index) != list(posts)
    names = {"elpd": "elpd_loo", "se": "se", "p_eff": "p_loo", "elpd_diff": "elpd_diff", "diff_se": "dse"}
    np.testing.assert_allclose(ours[list(names)], theirs[list(names.values())], atol=1e-8)
    np.testing.assert_allclose(ours["weight"], theirs["weight"], atol=2e-3)
    assert ours["warning"].tolist() == theirs["warning"].tolist()


@pytest.mark.parametrize("models", [1, 2, 7, 40])
@pytest.mark.parametrize("spread", [1e-3, 1.0, 500.0])
def test_no_mixture_beats_the_stacking_weights(models, spread):
    random = np.random.default_rng(models)
    pointwise = spread * (random.normal(size=(models, 25)) + random.normal(size=(models, 1))) - 2000
    weights, densities = stacking_weights(pointwise), np.exp(pointwise - pointwise.max(0))
    # The objective is concave, so its slope towards each model bounds what any mixture could gain.
    assert (densities / (weights @ densities)).mean(1).max() < 1 + 1e-7
    assert weights.min() >= 0 and weights.sum() == pytest.approx(1)
    if models == 2:
        best = optimize.minimize_scalar(lambda w: -np.log([w, 1 - w] @ densities).sum(), bounds=(0, 1))
        assert weights[0] == pytest.approx(best.x, abs=1e-4)


def test_compare_refuses_other_rows(mw):
    def loo(**terms):
        zeros = np.zeros(sum(np.prod(shape) for shape in terms.values()))
        return mx.Loo(0.0, 0.0, 0.0, zeros, zeros, [], terms)

    for one, other in [
        (loo(y=(12,)), loo(y=(11,))),
        (loo(y=(3, 4)), loo(z=(4, 3))),
        (loo(y=(2,), z=(3,)), loo(y=(3,), z=(2,))),
    ]:
        with pytest.raises(mx.InvalidArgumentError, match="fit both to the same rows"):
            mx.compare({"a": one, "b": other})
    assert len(mx.compare({"a": loo(y=(3, 4)), "b": loo(obs=(12, 1)), "c": loo(y=(5,), z=(7,))})) == 3
    first, second = sampled(mw), sampled(mw)
    first._labels, second._labels = Labels(observed={"y": Y}), Labels(observed={"y": Y[::-1]})
    with pytest.raises(mx.InvalidArgumentError, match="observed different values of 'y'"):
        mx.compare({"a": first, "b": second})
    for wrong in [first, second], {}, first, {"a": 3.0}:
        with pytest.raises(mx.InvalidArgumentError, match="models"):
            mx.compare(wrong)


def test_a_result_that_arrived_whole_asks_the_server_on_demand(mw):
    post = sampled(mw, target := two_terms())
    whole = arrived_whole(post, ["slope", "mean", "rate"], target)
    np.testing.assert_allclose(whole.loo().pointwise, post.loo().pointwise, rtol=1e-9)
    np.testing.assert_allclose(whole.log_likelihood()["waits"], post.log_likelihood()["waits"], atol=1e-12)
    assert whole.summary().equals(post.summary()) and post._target is target
    pytest.importorskip("arviz")
    assert set(whole.to_arviz().log_likelihood.data_vars) == {"y", "waits"}


def test_a_result_that_arrived_whole_says_what_was_not_kept(mw):
    post = sampled(mw)
    assert repr(arrived_whole(post, [], object()))  # a target is not touched until it is needed
    partial, empty = arrived_whole(post, ["beta"], REGRESSION), arrived_whole(post, [], REGRESSION)
    assert list(partial) == list(partial.pooled()) == ["beta"] and len(empty.summary()) == 3
    with pytest.raises(mx.NotFoundError, match="'sigma' were not kept"):
        partial["sigma"]
    with pytest.raises(mx.PreconditionError, match="statistics were not kept"):
        partial.stats  # noqa: B018
    with pytest.raises(mx.PreconditionError, match=r"has none of \['sigma'\]"):
        partial.loo()
    with pytest.raises(mx.PreconditionError, match="needs the target"):
        arrived_whole(post, ["beta", "sigma"], None).log_likelihood()
    with pytest.raises(mx.PreconditionError, match="a summary and no draws"):
        empty.to_arviz()
    pytest.importorskip("arviz")
    with pytest.warns(mx.MixwellWarning, match="log-likelihood is left out"):
        assert list(partial.to_arviz().posterior.data_vars) == ["beta"]


def test_another_targets_values_at_the_draws(mw):
    post, x = sampled(mw, two_terms()), np.array([3.0, -1.0])
    values = post._values_under(two_terms(x))
    assert list(values) == ["mean"]
    np.testing.assert_allclose(values["mean"], (post["slope"] * post["rate"])[..., None] * x)
    with pytest.raises(mx.PreconditionError, match=r"has none of \['shift'\]"):
        post._values_under(two_terms(x, "shift"))
    bounded = mx.Graph()
    bounded.term("prior", -bounded.parameter("slope", mx.interval(5, 6)))
    with pytest.raises(mx.InvalidArgumentError, match=r"draws\['slope'\] is not strictly inside"):
        post._values_under(bounded)


def test_draws_are_made_from_positions_of_the_right_shape(mw):
    def create(positions):
        with mw._transport.sending() as send:
            request = draws_pb2.CreateDrawsRequest(
                target=REGRESSION._target_message(send), positions=send("positions", positions)
            )
            return mw._transport.call(request).resource.id

    positions = np.random.default_rng(0).normal(size=(2, 5, 3)).astype(np.float32)
    post = mw.draws(create(positions))
    np.testing.assert_allclose(post["sigma"], np.exp(positions[..., 2]), rtol=1e-6)
    assert post.stats == {} and post.warnings == [] and post.precision == "float32"
    post.delete()
    for wrong in positions[0], positions[..., :2], positions[:, :0], positions * np.nan:
        with pytest.raises(mx.InvalidArgumentError, match="positions"):
            create(wrong)


def test_compare_warns_of_rows_that_only_some_models_mask():
    def loo(*pointwise):
        return mx.Loo(sum(pointwise), 0.0, 0.0, np.array(pointwise), np.zeros(3), [], {"y": (3,)})

    with pytest.warns(mx.MixwellWarning, match="'fewer' masks 1 observations"):
        mx.compare({"all": loo(-1.0, -2.0, 0.0), "fewer": loo(-1.5, 0.0, 0.0)})
    with warnings.catch_warnings(action="error"):
        mx.compare({"one": loo(-1.0, -1e-20, 0.0), "other": loo(-1.5, 0.0, 0.0)})


def test_compare_knows_the_observations_of_a_regression(mw):
    first, scaled = sampled(mw), sampled(mw, REGRESSION.with_data(y=Y / 10))
    with pytest.raises(mx.InvalidArgumentError, match="observed different values of 'y'"):
        mx.compare({"first": first, "scaled": scaled})
    scaled._labels = Labels(observed={"tenths": Y / 10})
    with pytest.warns(mx.MixwellWarning, match="'first' and 'scaled' observed different values"):
        mx.compare({"first": first, "scaled": scaled})


@pytest.mark.long
def test_loo_warns_of_a_prior_that_reads_data(mw):
    def log_prob(beta, X, y, scale):
        return {"shrinkage": -0.5 * (beta / scale) ** 2, "y": -0.5 * (y - X @ beta) ** 2}

    post = sampled(mw, mx.Model(log_prob, {"beta": mx.real(2)}, {"X": X, "y": Y, "scale": 2.0}))
    with pytest.warns(mx.MixwellWarning, match=r"counted 'shrinkage' among.*loo\(\['y'\]\)"):
        assert post.loo().pointwise.shape == (32,)
    for terms in "y", ["shrinkage", "y"]:
        assert not any("counted" in warning for warning in post.loo(terms).warnings)
