"""`with_data`, partial `init` and pickling, for every kind of target."""

import collections
import copy
import dataclasses
import pickle
import threading
import types

import numpy as np
import pytest

import mixwell as mx
from mixwell.modeling.batches import group_targets
from mixwell.modeling.new_data import checked_copies
from tests.densities import message_of

X, Y = np.array([1.0, 2.0, 4.0]), np.array([0.5, 1.5, 2.0])
OTHER = {"x": np.array([3.0, -1.0, 2.0, 7.0]), "y": np.array([1.0, 0.0, 5.0, 2.5])}


def in_torch(x, y):
    params = {"a": mx.real(), "s": mx.positive()}
    return mx.Model(lambda a, s, x, y: {"y": -s * (y - a * (x - x.mean())) ** 2}, params, {"x": x, "y": y})


def pymc_model(x, y):
    pm = pytest.importorskip("pymc")
    with pm.Model(coords={"row": np.arange(len(x)), "place": [("north", 1), ("south", 2)]}) as model:
        x, y = pm.Data("x", x, dims="row"), pm.Data("y", y, dims="row")
        a = pm.Normal("a", y.mean())
        pm.Normal("obs", a * (x - x.mean()), pm.HalfNormal("s", 3), observed=y, dims="row")
    return model


def in_pymc(x, y):
    return mx.from_pymc(pymc_model(x, y))


def in_numpyro(x, y):
    numpyro = pytest.importorskip("numpyro")

    def model(x, y=None):
        dist = numpyro.distributions
        mean = numpyro.sample("a", dist.Normal(0, 1)) * (x - np.median(x))
        numpyro.sample("obs", dist.Normal(mean, numpyro.sample("s", dist.HalfNormal(1))), obs=y)

    return mx.from_numpyro(model, x, y=y)


def graph_of(target):
    """Without the places in the source, which a library may take from an earlier trace."""
    graph = message_of(target).graph
    for node in graph.nodes:
        node.source = ""
    return graph


@pytest.fixture(scope="module", params=[in_torch, in_pymc, in_numpyro])
def built(request):
    return request.param, request.param(X, Y)


def test_it_is_a_fresh_target_and_the_first_is_unchanged(built):
    build, first = built
    before, buffers = graph_of(first), copy.deepcopy(OTHER)
    other = first.with_data(x=buffers["x"]).with_data(y=buffers["y"])
    buffers["x"][:] = buffers["y"][:] = 0
    assert graph_of(other) == graph_of(build(**OTHER)) != before
    assert graph_of(first) == before


def test_names_are_checked_at_once_and_values_at_use(built):
    _, first = built
    with pytest.raises(mx.InvalidArgumentError, match=r"'z'.*use one of \['x', 'y'\]"):
        first.with_data(z=X)
    for bad in np.array(["a", "b", "c"]), np.ones(5):
        other = first.with_data(x=bad)
        repr(other)
        with pytest.raises(mx.MixwellError):
            message_of(other)


def test_init_may_name_some_variables(built):
    build, first = built
    centre = Y.mean() if build is in_pymc else 0
    np.testing.assert_allclose(first._unconstrain({"s": [1, np.e]}), [[centre, 0], [centre, 1]], atol=1e-12)
    np.testing.assert_allclose(first._unconstrain({"a": 2}), [2, np.log(3) if build is in_pymc else 0])
    with pytest.raises(mx.InvalidArgumentError, match="some or all"):
        first._unconstrain({"b": 1})


def test_targets_pickle(built):
    _, first = built
    targets = [first, first.with_data(**OTHER)]
    restored = pickle.loads(pickle.dumps(targets))
    assert graph_of(restored[1]) == graph_of(targets[1])
    assert graph_of(copy.copy(targets[1])) == graph_of(copy.deepcopy(targets[1])) == graph_of(targets[1])


def test_what_cannot_be_pickled_is_refused():
    lock = threading.Lock()
    with pytest.raises(mx.PreconditionError, match=r"log_prob cannot be pickled.*lock"):
        pickle.dumps(mx.Model(lambda a: lock and -(a**2), {"a": mx.real()}))


def test_built_in_targets():
    assert message_of(mx.Gaussian([0.0]).with_data(mean=X, cov=Y)) == message_of(mx.Gaussian(X, Y))
    mixture = mx.Mixture([1.0], [[0.0]], [[[1.0]]])
    assert message_of(mixture.with_data(means=[[2.0]])) == message_of(mx.Mixture([1.0], [[2.0]], [[[1.0]]]))
    regression = mx.Regression([[1.0, 2.0]], [0.5], "normal").with_data(y=[3.0])
    assert message_of(regression) == message_of(mx.Regression([[1.0, 2.0]], [3.0], "normal"))
    np.testing.assert_allclose(regression._unconstrain({"sigma": np.e}), [0, 0, 1])


def test_a_graph_keeps_its_shapes_and_may_grow_afterwards():
    def build(y):
        graph = mx.Graph()
        graph.term("y", -((graph.data("y", y) - graph.parameter("a", mx.real())) ** 2))
        return graph

    first = build(Y)
    other = first.with_data(y=X)
    first.term("more", 1)
    assert message_of(other) == message_of(build(X))
    assert len(message_of(first.with_data(y=X)).graph.terms) == 2
    with pytest.raises(mx.InvalidArgumentError, match="built for"):
        message_of(first.with_data(y=OTHER["y"]))


def test_pymc_labels_follow_the_data_and_the_model_is_untouched():
    pm, model = pytest.importorskip("pymc"), pymc_model(X, Y)
    first = mx.from_pymc(model)
    longer, same = first.with_data(**OTHER), first.with_data(y=2 * Y)
    message_of(longer)
    np.testing.assert_array_equal(model["x"].get_value(), X)
    assert model.dim_lengths["row"].eval() == 3
    pm.set_data({"x": np.ones(2), "y": np.zeros(2)}, model, coords={"row": [7, 8]})
    group_targets([first])
    for target, x, y, rows in (
        (longer, *OTHER.values(), []),
        (same, X, 2 * Y, [0, 1, 2]),
        (first, 1, 0, [7, 8]),
    ):
        labels = target._labels()
        np.testing.assert_array_equal(labels.constant["x"], x)
        np.testing.assert_array_equal(labels.observed["obs"], y)
        assert list(labels.coords.get("row", [])) == rows
        assert list(labels.coords["place"]) == [("north", 1), ("south", 2)]
    assert graph_of(same) == graph_of(in_pymc(X, 2 * Y))


def test_pymc_reuses_its_density_unless_a_custom_one_reads_the_data():
    pm, calls = pytest.importorskip("pymc"), []

    def build(reads):
        with pm.Model() as model:
            weight, count = pm.Data("weight", 2.5), pm.Data("count", np.array([1, 2]))

            def logp(value, a, given):
                calls.append(reads)
                return -((value - a) ** 2) * (float(weight.get_value()) if reads else given)

            pm.CustomDist("obs", pm.Normal("a"), weight, logp=logp, observed=count)
        return model, mx.from_pymc(model)

    _, first = build(reads=False)
    calls.clear()
    assert graph_of(first.with_data(weight=7.5)) != graph_of(first) and not calls
    with pytest.raises(mx.InvalidArgumentError, match=r"count\[1\] is 0.5"):
        message_of(first.with_data(count=[1, 0.5]))
    model, first = build(reads=True)
    with pytest.raises(mx.ModelError, match="reads the pm.Data 'weight'"):  # noqa: RUF043
        message_of(first.with_data(weight=7.5))
    assert not any(group.data for group in group_targets([first, first.with_data(weight=7.5)])[0])
    before = graph_of(first)
    pm.set_data({"weight": 7.5}, model)
    assert graph_of(first) != before


def test_pymc_init_follows_bounds_that_are_left_out():
    pm = pytest.importorskip("pymc")
    with pm.Model():
        pm.Uniform("x", 0, pm.HalfNormal("top", pm.Data("scale", 1.0)))
        target = mx.from_pymc().with_data(scale=4.0)
    np.testing.assert_allclose(target._unconstrain({"x": 2}), [np.log(4), 0], atol=1e-12)


SETTINGS = types.SimpleNamespace(scale=1.5)


def scale_of_prior():
    return SETTINGS.scale


def test_numpyro_sees_a_changed_global_or_closure_and_says_so(monkeypatch):
    numpyro, centre, log = pytest.importorskip("numpyro"), np.array([0.25, 0.75]), []

    def model():
        log.append(None)
        numpyro.sample("a", numpyro.distributions.Normal(centre, scale_of_prior()))

    def current(target):
        return target._message_without_probe(lambda _, x: None)[0].graph, target._trace.graph._data

    target = mx.from_numpyro(model)
    runs = len(log)
    assert not current(target)[0].warnings and len(log) == runs
    centre[0] = 9.5
    graph, data = current(target)
    assert "'centre'" in graph.warnings[0] and any(np.array_equal(x, centre) for x in data.values())
    monkeypatch.setattr(SETTINGS, "scale", 7.5)
    graph, data = current(target)
    assert "'SETTINGS'" in graph.warnings[0] and any(np.array_equal(x, 7.5) for x in data.values())


@pytest.mark.parametrize(
    "record",
    [
        dataclasses.make_dataclass("Record", ["y"], frozen=True),
        collections.namedtuple("Record", "y"),
        types.SimpleNamespace,
    ],
)
def test_the_arrays_within_a_record_are_copied(record):
    given = record(y=np.ones(2))
    (copied,) = checked_copies({"data": given}, ["data"], "the arguments").values()
    given.y[:] = 2
    assert type(copied) is record and copied.y.tolist() == [1, 1]
