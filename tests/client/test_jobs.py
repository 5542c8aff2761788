import time

import numpy as np
import pandas as pd
import pytest

import mixwell as mx
from mixwell.v1 import jobs_pb2
from tests.serving import running_server


def tables(*lengths, dim=3):
    random = np.random.default_rng(0)
    return [
        (random.normal(size=(n, dim)) + 6 * random.integers(2, size=(n, 1))).astype("f4") for n in lengths
    ]


def submit_long(mw):
    """A great deal of work, in fits that each take a moment."""
    data = mw.upload(tables(3000)[0])
    return mw.submit_gmm_batch([data] * 100_000, 3, n_init=32, tol=0, max_iter=50)


def test_an_upload_that_many_entries_share_is_stored_once_for_the_job(tmp_path):
    with running_server("--device", "cpu", "--state-dir", str(tmp_path)) as server:
        with mx.connect(server.address) as mw:
            data = mw.upload(tables(100_000)[0])
            job = mw.submit_gmm_batch([data] * 200, 3, n_init=32, tol=0)
            assert job.status().state in ("queued", "running")
        stored = sum(path.stat().st_size for path in tmp_path.rglob("*.safetensors"))
    assert 2 * data.nbytes <= stored < 3 * data.nbytes


def test_each_entry_gets_the_fit_that_it_would_get_alone_or_its_own_error(mw, server):
    good = [*tables(200, 31, 5000), tables(80, dim=2)[0].astype("f8"), mw.upload(tables(60)[0])]
    holed = tables(50)[0]
    holed[7, 1] = np.nan
    bad = {
        "row 7, column 1": holed,
        "real numbers": [["a"]],
        "1 rows": tables(1)[0],
        "has shape": np.ones((0, 3)),
    }
    weights = [np.arange(200) % 3] + [None] * 8
    job = mw.submit_gmm_batch([*good[:2], *bad.values(), *good[2:]], 2, sample_weight=weights, seed=9)
    with mx.connect(server.address) as other:
        results = other.job(job.id).result()
        labels = results[0].predict(good[0])
    assert job.status() == mx.JobStatus("done", 9, 9, 4, "") and job.seed == 9
    for message, error in zip(bad, results[2:6], strict=True):
        assert isinstance(error, mx.InvalidArgumentError) and message in str(error)
    for X, weight, found in zip(good, weights, results[:2] + results[6:], strict=False):
        alone = mw.fit_gmm(X, 2, sample_weight=weight, seed=9)
        np.testing.assert_array_equal(found.covariances, alone.covariances)
        assert found.log_likelihood == alone.log_likelihood
    np.testing.assert_array_equal(labels, good[0].sum(1) > 9)


def test_an_upload_that_is_gone_fails_alone(mw):
    data = mw.upload(tables(50)[0])
    data.delete()
    error, fit = mw.submit_gmm_batch([data, *tables(50)], 1).result()
    assert data.id in str(error) and fit.converged


def test_a_server_ends_promptly_with_a_job_running():
    with running_server("--device", "cpu") as server, mx.connect(server.address) as mw:
        mw.submit_gmm_batch(tables(20_000) * 50, 20, tol=0)
        while not server.metric("mixwell_em_rows_total"):
            pass
        server.process.terminate()
        assert server.process.wait(20) == 0


def test_a_fit_from_a_batch_can_go_on_like_any_other(mw):
    first, second = tables(300, 100)
    (entry,), alone = mw.submit_gmm_batch([first], 2, seed=0).result(), mw.fit_gmm(first, 2, seed=0)
    np.testing.assert_allclose(entry.partial_fit(second).means, alone.partial_fit(second).means, rtol=1e-12)
    np.testing.assert_array_equal(mw.gmm(entry.id).means, entry.means)


def test_data_sets_that_share_an_upload_keep_their_own_rows(mw):
    """They end anywhere in its chunks, and some are not contiguous."""
    random = np.random.default_rng(0)
    sets = [random.normal(at, 1, (rows, 3)) for at, rows in enumerate((50_001, 7, 90_000, 1000, 30_011))]
    sets[2], sets[3] = np.asfortranarray(sets[2]), sets[3][::2]
    for fit, x in zip(mw.submit_gmm_batch(sets, 1).result(), sets, strict=True):
        np.testing.assert_allclose(fit.means[0], x.mean(0), atol=1e-10)


def test_results_span_pages_in_order(mw):
    sets = np.random.default_rng(0).normal(size=(3000, 12, 8)) + np.arange(3000)[:, None, None]
    results = mw.submit_gmm_batch(sets, 1).result()
    np.testing.assert_allclose([fit.means[0] for fit in results], sets.mean(1), atol=1e-9)


def test_a_running_job_reports_progress_shares_the_server_and_cancels(mw):
    job = submit_long(mw)
    try:
        status = next(status for status in job.watch() if status.done)
        assert status.state == "running" and job.id in [listed.id for listed in mw.jobs()]
        with pytest.raises(mx.MixwellError, match="at the timeout"):
            job.result(timeout=0)
        assert mw.fit_gmm(tables(100)[0], 2).converged
        assert mw.submit_gmm_batch(tables(100), 2).result()[0].converged
        stopped = job.cancel()
        results = job.result()
        assert stopped.state == "cancelled" and job.status() == stopped
        assert all(isinstance(fit, mx.GMM) for fit in results[: stopped.done])
        assert all(isinstance(error, mx.CancelledError) for error in results[stopped.done :])
        assert 0 < stopped.done < len(results) == 100_000
    finally:
        job.delete()


def test_deleting_a_job_stops_its_work(mw, server):
    job = submit_long(mw)
    next(status for status in job.watch() if status.done)
    job.delete()
    time.sleep(1)  # for the launch that was under way
    rows = server.metric("mixwell_em_rows_total")
    time.sleep(0.3)
    with pytest.raises(mx.NotFoundError):
        job.status()
    assert server.metric("mixwell_em_rows_total") == rows


@pytest.mark.parametrize(
    ("datasets", "arguments", "message"),
    [
        ([], {}, "number of data sets is 0"),
        (np.ones((5, 2)), {}, "datasets is a single ndarray"),
        (tables(5), {"sample_weight": []}, "sample_weight has 0 entries"),
        (tables(5), {"covariance_type": "round"}, "covariance_type is 'round'"),
    ],
)
def test_a_bad_batch_is_refused_at_once(mw, datasets, arguments, message):
    with pytest.raises(mx.InvalidArgumentError, match=message):
        mw.submit_gmm_batch(datasets, 2, **arguments)


def test_frames_whose_columns_differ_keep_their_own_names(mw):
    frame = pd.DataFrame(tables(200)[0], columns=["a", "b", "c"])
    frames = [frame, frame[["c", "b", "a"]]]
    first, second = mw.submit_gmm_batch(frames, 2).result()
    assert (first.columns, mw.gmm(second.id).columns) == (["a", "b", "c"], ["c", "b", "a"])
    with pytest.raises(mx.InvalidArgumentError, match="X has the columns"):
        second.predict(frame)
    fit, error = mw.submit_gmm_batch(frames, init=first).result()
    assert fit.converged and "init was fitted to" in str(error)


@pytest.mark.filterwarnings("ignore")
def test_fits_that_travel_as_columns_are_the_messages_that_they_replace(mw):
    constant = tables(40)[0] * [1, 1, 0]  # it has a warning, and so a message of its own
    datasets = [*tables(50, 60), constant, tables(1)[0], *tables(70, 80, dim=2), tables(90)[0].astype("f8")]
    job = mw.submit_gmm_batch([*datasets, *tables(55)], 2, reg_covar=1e-3, seed=5)
    fits = job.result()
    asked = jobs_pb2.ListJobResultsRequest(id=job.id, columns=True)
    assert [x.entries for x in mw._transport.call(asked).gmm_columns] == [[0, 1, 7], [4, 5], [6]]
    page = mw._transport.call(jobs_pb2.ListJobResultsRequest(id=job.id))
    assert not page.gmm_columns and isinstance(fits[3], mx.InvalidArgumentError)
    for fit, result in zip(fits, page.results, strict=True):
        if result.HasField("gmm"):
            expected = mx.GMM(mw._transport, result.gmm)
            np.testing.assert_equal(fit.__getstate__(), expected.__getstate__())
            np.testing.assert_equal({name: getattr(fit, name) for name in vars(expected)}, vars(expected))


def test_a_bad_data_set_fails_alone_among_those_that_are_checked_with_it(mw):
    for spoil, message in (np.inf, "inf at row 3, column 2"), (None, "no empty axis"):
        datasets = tables(30, 0 if spoil is None else 40, 50)
        datasets[1][3:4, 2] = spoil
        before, error, after = mw.submit_gmm_batch(datasets, 1).result()
        assert message in str(error)
        for fit, X in (before, datasets[0]), (after, datasets[2]):
            np.testing.assert_allclose(fit.means[0], X.mean(0), rtol=1e-5)
