import gc
import itertools
import pickle
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import stats

import mixwell as mx
from mixwell.v1 import chains_pb2
from tests.moments import assert_moments, covariance

MEAN, COV = np.array([1.0, -20.0, 3.0]), covariance(3, 4)
GAUSSIAN = mx.Gaussian(MEAN, COV)


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_chains_step_and_are_found_listed_and_deleted(mw, server):
    start = np.random.default_rng(0).normal(size=(2048, 64))
    before = {name: server.metric(f"mixwell_{name}_total") for name in ("draws", "gradient_evaluations")}
    chains = mw.create_chains(
        mx.Gaussian(np.zeros(64)), 2048, mx.HMC(step_size=0.4, num_steps=10), init=start
    )
    step = chains.step()
    assert (
        step.positions.shape == (2048, 64) and step.accepted.dtype == bool and step.positions.flags.writeable
    )
    np.testing.assert_array_equal((step.positions != start.astype(step.precision)).any(1), step.accepted)
    assert 0.7 < step.accepted.mean() < 0.99 and (step.device, step.path) == (mw.info().device, "fused")
    with mx.connect(server.address) as other:
        assert other.chains(chains.id).step(4).iteration == chains.iteration == 5
        assert chains.id in [resource.id for resource in other.resources("chains")]
    assert server.metric("mixwell_draws_total") - before["draws"] == 5 * 2048
    assert server.metric("mixwell_gradient_evaluations_total") - before["gradient_evaluations"] == 50 * 2048
    chains.delete()
    with pytest.raises(mx.NotFoundError, match=chains.id):
        chains.step()


def test_hmc_recovers_a_correlated_gaussian(mw):
    post = mw.sample(GAUSSIAN, chains=16, sampler=mx.HMC(), seed=1)
    assert post["x"].shape == (16, 1000, 3) and not post.warnings and post.seed == 1
    assert_moments(post["x"], MEAN, np.sqrt(np.diag(COV)))


def test_a_mixture_is_sampled_in_its_proportions(mw):
    target = mx.Mixture([0.3, 0.7], [[0.0], [2.5]], [0.5, 1.5], "spherical")
    mean, square = 0.7 * 2.5, 0.3 * 0.5 + 0.7 * (1.5 + 2.5**2)
    assert_moments(mw.sample(target, chains=16, seed=2)["x"], mean, np.sqrt(square - mean**2))


def test_a_normal_regression_matches_quadrature(mw):
    random = np.random.default_rng(3)
    X = np.column_stack([np.ones(31), random.normal(50, 3, 31)])
    y = X @ [2, 0.3] + random.normal(0, 1.5, 31)
    sigmas = np.linspace(0.5, 5, 600)
    evidence = [stats.multivariate_normal(cov=16 * X @ X.T + s**2 * np.eye(31)).pdf(y) for s in sigmas]
    weights = evidence * stats.halfnorm(scale=2).pdf(sigmas)
    covariances = np.linalg.inv(X.T @ X / sigmas[:, None, None] ** 2 + np.eye(2) / 16)
    means = np.column_stack([covariances @ X.T @ y / sigmas[:, None] ** 2, sigmas])
    squares = means**2 + np.column_stack([covariances.diagonal(0, 1, 2), 0 * sigmas])
    mean, square = (np.average(x, 0, weights) for x in (means, squares))
    post = mw.sample(mx.Regression(mw.upload(X), y, "normal", prior_scale=4, sigma_scale=2), chains=8, seed=3)
    assert_moments(np.dstack([post["beta"], post["sigma"]]), mean, np.sqrt(square - mean**2))


def test_draws_are_the_same_however_they_are_asked_for_and_whoever_else_is_served(mw, server):
    def fresh(connection):
        return connection.create_chains(GAUSSIAN, 16, seed=9).warmup(100)

    whole = fresh(mw).sample(1000)["x"]
    with mx.connect(server.address) as other:
        neighbour = threading.Thread(target=fresh(other).step, args=(20_000,))
        neighbour.start()
        chains = fresh(mw)
        parts = [chains.sample(137)["x"], *(block["x"] for block in chains.stream(863, block=300))]
        neighbour.join()
    np.testing.assert_array_equal(np.concatenate(parts, 1), whole)
    np.testing.assert_array_equal(fresh(mw).step(1000).positions, whole[:, -1])
    np.testing.assert_array_equal(fresh(mw).sample(50, thin=4).extend(200)["x"], whole[:, 3::4])


def test_a_stream_of_large_blocks_waits_for_its_reader(mw, server):
    held = server.metric("mixwell_resources", kind="data")
    chains = mw.create_chains(mx.Gaussian(np.zeros(64)), 2048, mx.HMC(), np.zeros(64), seed=0)
    blocks = chains.stream(1_000_000, block=4)
    assert [block["x"].shape for block in itertools.islice(blocks, 3)] == [(2048, 4, 64)] * 3
    time.sleep(0.3)
    assert chains.iteration <= 16
    blocks.close()
    eventually(lambda: server.metric("mixwell_resources", kind="data") <= held)


def test_ctrl_c_stops_the_server_and_keeps_the_draws_so_far(mw, server, interruptible):
    chains, before = mw.create_chains(GAUSSIAN, 16, seed=4), server.metric("mixwell_draws_total")

    def interrupt():
        eventually(lambda: server.metric("mixwell_draws_total") > before + 16 * 400)
        time.sleep(0.2)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.warns(mx.MixwellWarning, match="interrupted"):
        post = chains.sample(100_000, thin=200)
    stopped = chains.iteration
    assert 0 < post.num_draws == stopped // 200 < 100_000
    twin = mw.create_chains(GAUSSIAN, 16, seed=4)
    np.testing.assert_array_equal(twin.sample(post.num_draws, thin=200)["x"], post["x"])
    assert chains.iteration == stopped


def test_deleting_chains_stops_the_call_that_runs_them(mw, server):
    chains, before = mw.create_chains(GAUSSIAN, 16), server.metric("mixwell_draws_total")

    def delete():
        eventually(lambda: server.metric("mixwell_draws_total") > before)
        mw.delete(chains.id)

    threading.Thread(target=delete).start()
    with pytest.raises(mx.NotFoundError, match="deleted while"):
        chains.step(10**9)


def test_a_one_shot_result_is_freed_with_its_handle_unless_it_is_kept(mw):
    before = {resource.id for resource in mw.resources()}
    dropped, kept = (mw.sample(GAUSSIAN, 16, 20, 20) for _ in range(2))
    kept.keep()
    kept_id, values = kept.id, kept["x"]
    del dropped, kept
    gc.collect()
    eventually(lambda: {resource.id for resource in mw.resources()} - before == {kept_id})
    np.testing.assert_array_equal(mw.draws(kept_id)["x"], values)


def test_the_density_and_its_source_can_be_read(mw):
    points = np.random.default_rng(0).normal(size=(5, 3))
    values, gradients = mw.log_density(GAUSSIAN, points)
    np.testing.assert_allclose(values, stats.multivariate_normal(MEAN, COV).logpdf(points))
    np.testing.assert_allclose(gradients, np.linalg.solve(COV, (MEAN - points).T).T)
    assert mw.log_density(GAUSSIAN, points[0])[0].shape == () and "struct Density" in mw.source(GAUSSIAN)


X, Y = np.ones((3, 2)), [0, 1, 1]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"target": "normal"}, mx.InvalidArgumentError, "target is a str"),
        ({"target": mx.Gaussian([0, np.nan])}, mx.InvalidArgumentError, r"mean\[1\] is NaN"),
        ({"target": mx.Gaussian([0, 0], [[1, 2], [2, 1]])}, mx.InvalidArgumentError, "not positive definite"),
        ({"target": mx.Gaussian([0, 0], [1, 1, 1])}, mx.InvalidArgumentError, "cov has shape"),
        ({"target": mx.Gaussian(["a"])}, mx.InvalidArgumentError, "mean must be an array of real numbers"),
        ({"target": mx.Gaussian(np.zeros(100_001))}, mx.LimitError, "100,000"),
        (
            {"target": mx.Mixture([0.5, 0.6], [[0], [1]], [1, 1], "spherical")},
            mx.InvalidArgumentError,
            "sum to 1",
        ),
        ({"target": mx.Regression(X, [0, 1, 2])}, mx.InvalidArgumentError, r"y\[2\] is 2"),
        ({"target": mx.Regression(X, [0, 1])}, mx.InvalidArgumentError, "y has shape"),
        ({"target": mx.Regression(X * np.inf, Y)}, mx.InvalidArgumentError, r"X\[0, 0\] is inf"),
        ({"target": mx.Regression(X, Y, "gamma")}, mx.InvalidArgumentError, "family"),
        ({"target": mx.Regression(X, Y, prior_scale=0)}, mx.InvalidArgumentError, "prior_scale"),
        ({"init": np.zeros((5, 3)), "chains": 4}, mx.InvalidArgumentError, r"init has shape \(5, 3\)"),
        ({"chains": 0}, mx.InvalidArgumentError, "chains is 0"),
        ({"chains": 2**24 + 1}, mx.LimitError, "chains is"),
        ({"sampler": mx.HMC(step_size=-1)}, mx.InvalidArgumentError, "step_size"),
        ({"sampler": mx.NUTS(max_depth=16)}, mx.LimitError, "max_depth"),
        ({"sampler": mx.NUTS(target_accept=1)}, mx.InvalidArgumentError, "target_accept"),
        ({"seed": -1}, mx.InvalidArgumentError, "seed"),
        ({"precision": "half"}, mx.InvalidArgumentError, "precision"),
        ({"variables": ["y"]}, mx.InvalidArgumentError, r"choose from \['x'\]"),
        (
            {"target": mx.Gaussian(np.zeros(1000)), "chains": 1024, "draws": 100_000},
            mx.LimitError,
            "GiB.*stream",
        ),
    ],
)
def test_bad_input_is_refused_before_any_work(mw, server, arguments, error, message):
    before = server.metric("mixwell_draws_total"), {resource.id for resource in mw.resources()}
    with pytest.raises(error, match=message):
        mw.sample(**{"target": GAUSSIAN} | arguments)
    assert server.metric("mixwell_draws_total") == before[0]
    assert {resource.id for resource in mw.resources()} <= before[1]


def test_a_mode_that_every_chain_misses_is_flagged(mw):
    target = mx.Mixture(
        [0.22, 0.22, 0.22, 0.22, 0.12], [[0.0], [1], [2], [3], [100]], np.ones(5), "spherical"
    )
    assert any("miss a mode" in warning for warning in mw.sample(target, chains=4, seed=0).warnings)


def test_a_stream_warns_only_when_its_chains_disagree(mw, recwarn):
    def stream(gap):
        target = mx.Mixture([0.99, 0.01], [[0.0], [gap]], [1.0, 1.0], "spherical")
        return list(mw.create_chains(target, 16, seed=0).warmup().stream(1000, block=300))

    stream(1.0)
    assert not recwarn.list
    with pytest.warns(mx.MixwellWarning, match="R-hat reaches .* in this stream"):
        stream(100.0)


def test_stepping_warns_of_divergence_and_of_too_little_precision(mw):
    step = mw.create_chains(mx.Gaussian([0.0], [1e-6]), 4, mx.HMC(), seed=0).step(10)
    assert step.divergences == 40 and "40 of 40 transitions" in step.warnings[0]
    with pytest.warns(mx.MixwellWarning, match="float32 misjudges"):
        mw.create_chains(mx.Gaussian([1e7], [0.01]), 4, mx.HMC(), [1e7], precision="float32")


def test_calls_that_wait_for_busy_chains_cannot_take_every_worker(mw):
    chains, limit = mw.create_chains(GAUSSIAN, 16), mw.info().limits["waiting_calls"]
    running = mw._transport.stream(chains_pb2.SampleChainsRequest(id=chains.id, draws=10, thin=10**8))
    next(running)
    with ThreadPoolExecutor(2 * limit) as threads:
        reads = [threads.submit(lambda: chains.iteration) for _ in range(2 * limit)]
        eventually(lambda: sum(read.done() for read in reads) == limit)
        assert mw.info().version and next(running).done > 0
        running.close()
    assert sum(isinstance(read.exception(), mx.LimitError) for read in reads) == limit


def test_a_result_can_be_pickled(mw):
    post = mw.sample(GAUSSIAN, 16, 20, 20)
    copy = pickle.loads(pickle.dumps(post))
    assert np.array_equal(copy["x"], post["x"]) and copy.summary().equals(post.summary())


def test_built_in_targets_take_init_by_name(mw: mx.Connection) -> None:
    regression = mx.Regression([[1.0, 0], [1, 1], [1, 2]], [0.0, 1, 3], "normal")
    for target, init, expected in (
        (GAUSSIAN, {"x": MEAN}, [MEAN] * 2),
        (regression, {"beta": [[1, 2], [3, 4]], "sigma": np.e}, [[1, 2, 1], [3, 4, 1]]),
    ):
        chains = mw.create_chains(target, 2, mx.HMC(step_size=1e-9, num_steps=1), init)
        np.testing.assert_allclose(chains.step().positions, expected, atol=1e-5)
        chains.delete()
    for init, message in (
        ({"beta": [1, 2], "tau": 1}, "needs some or all"),
        ({"beta": [1, 2], "sigma": 0}, "inside its support"),
        ({"beta": [1, 2, 3], "sigma": 1}, "init has shape"),
    ):
        with pytest.raises(mx.InvalidArgumentError, match=message):
            mw.create_chains(regression, init=init)
