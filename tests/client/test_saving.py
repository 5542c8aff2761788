import copy
import datetime
import json
import pickle
import zipfile

import numpy as np
import pandas as pd
import pytest

import mixwell as mx
from mixwell import archive, posterior
from mixwell.export import Labels
from tests.promises import RELEASES
from tests.promises.pickles import TABLE, contents
from tests.results import REGRESSION, Y, arrived_whole, sampled


@pytest.fixture(params=["pickle", "file"])
def stored(request, tmp_path):
    def through_a_file(result):
        result.save(tmp_path / "result.mixwell")
        return mx.load(tmp_path / "result.mixwell")

    return through_a_file if request.param == "file" else lambda result: pickle.loads(pickle.dumps(result))


def test_a_stored_posterior_is_whole_with_no_server(mw, stored):
    post = sampled(mw)
    post._labels = Labels({"beta": ["cell"]}, {"cell": [("north", 2023), ("south", 2024)]}, {"y": Y})
    again = stored(post)
    expected, loo = contents(post), contents(post.loo())
    mw.close()
    for each in again, stored(again):
        assert contents(each).items() >= expected.items() and each.log_likelihood()["y"].shape == (4, 200, 30)
        assert contents(each.loo()) == contents(each.loo("y")) == loo and each._target is None
        assert "beta[(south, 2024)]" in each.summary().index
        np.testing.assert_array_equal(each._labels.observed["y"], Y)
    with pytest.raises(mx.UnavailableError, match="no server"):
        again.delete()


def test_a_large_log_likelihood_is_left_out_with_a_warning_and_loo_stays(mw, stored, monkeypatch):
    monkeypatch.setattr(posterior, "_STORED_LIKELIHOOD_BYTES", 1000)
    post = sampled(mw)
    with pytest.warns(mx.MixwellWarning, match=r"stored without its log-likelihood.*call log_likelihood\(\)"):
        again = stored(post)
    assert again.loo().elpd == post.loo().elpd
    with pytest.raises(mx.UnavailableError, match="before pickling or saving"):
        again.log_likelihood()
    post.log_likelihood()
    assert "y" in stored(post).log_likelihood()


def test_a_result_that_arrived_whole_is_stored_with_what_it_has(mw, stored):
    post = sampled(mw)
    assert stored(arrived_whole(post, post, REGRESSION)).loo().elpd == pytest.approx(post.loo().elpd)
    empty = stored(arrived_whole(post, [], REGRESSION))
    assert empty.summary().equals(post.summary())
    with pytest.raises(mx.NotFoundError, match="not kept"):
        empty["beta"]


def test_a_pickle_of_the_first_release_can_be_saved(tmp_path):
    old = pickle.loads((RELEASES / "0.1.0/pickles/posterior_with_labels.pickle").read_bytes())
    old.save(tmp_path / "old")
    again = mx.load(tmp_path / "old")
    np.testing.assert_equal(contents(again)["[mu]"], contents(old)["[mu]"])
    assert "mu[north]" in repr(again.summary()) and again.log_likelihood().keys() == {"y"}


def test_a_stored_mixture_has_its_parameters_and_its_report(mw, stored):
    gmm = mw.fit_gmm(TABLE, [1, 2], "diag", seed=1)
    again = stored(gmm)
    assert contents(again) == contents(gmm) and again.columns == ["a", "b"] and len(again.selection) == 2
    with pytest.raises(mx.UnavailableError, match=r"mw\.create_gmm"):
        again.predict(TABLE)
    assert mw.fit_gmm(TABLE, init=again).log_likelihood == pytest.approx(gmm.log_likelihood, rel=1e-3)
    assert len(copy.copy(gmm).predict(TABLE)) == len(TABLE)


def test_a_stored_variational_fit_has_its_parameters_and_its_report(mw, stored):
    fit = mw.fit_vi(mx.Gaussian([1.0, 2.0]), seed=1)
    again = stored(fit)
    assert contents(again) == contents(fit)
    with pytest.raises(mx.UnavailableError, match=r"mw\.vi_fit\(fit\.id\)"):
        again.sample()
    assert mw.vi_fit(again.id).elbo == fit.elbo


def test_coordinates_of_every_kind_survive_a_file(tmp_path):
    coords = {
        "text": np.array(["a", "é"]),
        "mixed": [1, "b", None, 2.5, (1, ("x", True))],
        "days": pd.date_range("2024-01-01", periods=2),
        "dates": [datetime.date(2024, 2, 29), pd.Timestamp("2024-01-01 12:30", tz="UTC")],
        "cells": pd.MultiIndex.from_product([["north"], [2023, 2024]]),
        "classes": pd.Categorical(["low", "high"]),
    }
    with pytest.warns(mx.MixwellWarning, match="type Period are saved as text"):
        archive.write(
            tmp_path / "f", "labels", Labels({}, coords | {"months": [pd.Period("2024-03")]}).saved()
        )
    with archive.reading(tmp_path / "f") as (_, state):
        again = Labels.from_saved(state).coords
    assert {dim: list(x) for dim, x in again.items()} == {dim: list(x) for dim, x in coords.items()} | {
        "months": ["2024-03"]
    }


def test_no_damage_goes_unnoticed(mw, tmp_path):
    gmm, path = mw.create_gmm([1.0], [[2.0]], [[[3.0]]]), tmp_path / "gmm"
    gmm.save(path)
    good, expected, refused = path.read_bytes(), contents(gmm), 0
    for place in range(0, len(good), 5):
        for bad in good[:place], good[:place] + bytes([good[place] ^ 0x55]) + good[place + 1 :]:
            path.write_bytes(bad)
            try:
                assert contents(mx.load(path)) == expected  # a zip has bytes that nothing reads
            except (mx.DataLossError, mx.InvalidArgumentError):
                refused += 1
    assert refused > 1.5 * len(good) / 5


def test_foreign_files_and_bad_paths_are_refused(mw, tmp_path):
    path = tmp_path / "other.npz"
    with pytest.raises(mx.NotFoundError, match="does not exist"):
        mx.load(path)
    for write in lambda: np.savez(path, x=Y), lambda: path.write_bytes(pickle.dumps(Y)):
        write()
        with pytest.raises(mx.InvalidArgumentError, match="not a file of Mixwell's"):
            mx.load(path)
    header = {"format": 1, "written_by": "9.0", "kind": "posterior", "state": {"dict": []}}
    for change, error, message in [
        ({"format": 2}, mx.PreconditionError, "format 2, from Mixwell 9.0.*upgrade"),
        ({"kind": "forest"}, mx.PreconditionError, "holds a 'forest'"),
        ({}, mx.DataLossError, "damaged"),
    ]:
        with zipfile.ZipFile(path, "w") as file:
            file.writestr("mixwell.json", json.dumps(header | change))
        with pytest.raises(error, match=message):
            mx.load(path)
    gmm = mw.create_gmm([1.0], [[2.0]], [[[3.0]]])
    (folder := tmp_path / "folder").mkdir()
    for wrong in tmp_path / "absent/file", folder, 3:
        with pytest.raises(mx.InvalidArgumentError, match="path"):
            gmm.save(wrong)
    assert set(tmp_path.iterdir()) == {path, folder}


@pytest.mark.long
def test_loo_outlives_a_private_server():
    with mx.connect(device="cpu") as mw:
        post, expected = sampled(mw), sampled(mw).loo()
    assert pickle.loads(pickle.dumps(post)).loo().elpd == expected.elpd
