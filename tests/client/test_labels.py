import pickle

import numpy as np
import pandas as pd
import pytest

import mixwell as mx
from mixwell import export
from mixwell.export import Labels
from mixwell.wire.arguments import as_seed
from tests.results import REGRESSION, sampled


@pytest.fixture
def post(mw):
    result = sampled(mw)
    result._labels = Labels({"beta": ["site"]}, {"site": ["south", "north"]})
    return result


def test_the_summary_chooses_variables(post):
    assert list(post.summary(["sigma", "beta"]).index) == ["sigma", "beta[0]", "beta[1]"]
    assert post.summary("sigma")["mean"].tolist() == pytest.approx([post["sigma"].mean()])
    assert post.summary([]).shape == (0, 10)
    with pytest.raises(mx.NotFoundError, match=r"variables has 'tau'.*choose from \['beta', 'sigma'\]"):
        post.summary("tau")


def test_rows_print_with_labels_and_are_found_by_label_or_position(post):
    summary, north = post.summary(), post["beta"][..., 1].mean()
    for table in summary, summary.sort_values("mean"), summary[["mean"]].head(2), summary.round(12):
        assert "beta[north]" in repr(table) and "beta[north]" in table.to_html()
        for row in "beta[1]", "beta[north]":
            assert row in table.index
            found = table.loc[row, "mean"], table["mean"][row], table.loc[[row], "mean"].item()
            assert found == pytest.approx([north] * 3)
    assert len(summary.drop("beta[north]")) == 2
    for absent in "beta[east]", ["beta[0]", "beta[east]"]:
        with pytest.raises(KeyError):
            summary.loc[absent]
    assert list(post.summary(labels=True).index) == ["beta[south]", "beta[north]", "sigma"]


def test_programs_that_know_only_positions_see_no_change(post):
    summary, plain = post.summary(), post.summary(labels=False)
    assert "north" not in repr(plain) and summary.equals(plain)
    for use in (
        lambda x: pickle.loads(pickle.dumps(x)),
        lambda x: x.reset_index(),
        lambda x: x.filter(like="beta[0", axis=0),
        lambda x: x.loc["beta[1]":],
        lambda x: x.reindex(["sigma", "beta[1]", "other"]),
        lambda x: x.join(plain[::-1].add_suffix("_again"), how="outer"),
        lambda x: pd.concat([x, x]).loc[["beta[0]"]],
        lambda x: x.iloc[[0, 0, 1]].loc[["beta[0]"]],
        lambda x: x - plain[1:],
        lambda x: x.T.describe(),
        lambda x: x.groupby(x.index.str[:4]).mean(),
        lambda x: x.stack().to_frame(),
    ):
        assert use(summary).to_csv() == use(plain).to_csv()
    pd.testing.assert_frame_equal(summary, plain, check_index_type=False)


@pytest.mark.parametrize("labels", [[1, 2], ["same", "same"], ["too", "many", "labels"]])
def test_labels_that_would_mislead_are_not_printed(post, labels):
    post._labels = Labels({"beta": ["site"]}, {"site": labels})
    assert repr(post.summary()) == repr(post.summary(labels=False))


def test_names_of_elements():
    coords = {"day": pd.date_range("2024-02-28", periods=1), "cell": [("north", 2023)]}
    labels = Labels({"z": ["day", None, "cell"]}, coords)
    assert labels.element_names("z", (1, 2, 1, 1)) == [
        f"z[2024-02-28, {i}, (north, 2023), 0]" for i in (0, 1)
    ]


@pytest.mark.parametrize(
    "labels", [[("north", 2023), ("south", 2024)], [("a",), ("b", 1)], [1, "b"], ("a", "b"), range(7, 9)]
)
def test_coords_come_back_unchanged(labels):
    pytest.importorskip("arviz")
    given = Labels({"y": ["other"]}).updated({"x": "cell", "y": None}, {"cell": labels})
    data = export.to_arviz({"posterior": dict.fromkeys("xy", np.zeros((1, 4, 2)))}, {}, given).posterior
    assert data["cell"].values.tolist() == list(labels) and data["y"].dims[2] == "y_dim_0"


def test_dims_that_do_not_fit_are_refused():
    labels = Labels({"z": ["site", None], "w": ["free"], "y": ["free"]}, {"site": "ab"}, {"y": np.zeros(4)})
    labels.check({"z": (2, 5, 6), "w": (4,), "other": (3,)})
    for shapes, message in [
        ({"z": (3, 5)}, "'z' has 3 entries along the dim 'site', but its coords have 2"),
        ({"w": (5,)}, "'w' has 5 entries along the dim 'free', but 'y' has 4"),
        ({"z": (2,)}, "name at most 1"),
    ]:
        with pytest.raises(mx.ModelError, match=message):
            labels.check(shapes)
    with pytest.raises(mx.InvalidArgumentError, match=r"dims\['x'\] is 3"):
        labels.updated({"x": 3}, None)


@pytest.mark.parametrize(
    ("keyword", "hint"),
    [
        ("tune", "use warmup="),
        ("num_warmup", "use warmup="),
        ("target_accept", r"use sampler=mx.AdaptiveNUTS\(target_accept="),
        ("random_seed", "use seed="),
        ("cores", "leave it out"),
        ("chain", "did you mean chains="),
        ("zzz", "it takes target, chains, draws"),
    ],
)
def test_another_librarys_keyword_gets_a_hint(mw, keyword, hint):
    with pytest.raises(mx.MixwellError, match=rf"sample\(\) has no argument '{keyword}'; {hint}") as caught:
        mw.sample(REGRESSION, **{keyword: 1})
    assert isinstance(caught.value, TypeError)


@pytest.mark.parametrize("kind", [np.random.default_rng, np.random.RandomState, np.random.SeedSequence])
def test_numpys_generators_serve_as_seeds(mw, kind):
    source = kind(3)
    first, second = as_seed(source), as_seed(source)
    assert (first == second) == (kind is np.random.SeedSequence) and first != as_seed(kind(4))
    assert mw.sample(REGRESSION, 4, 5, 5, mx.NUTS(), seed=kind(3), precision="float64").seed == first
