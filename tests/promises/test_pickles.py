"""What a release pickled opens whole, and its module names can still be imported."""

import importlib
import json
import math
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import mixwell as mx
import mixwell_kernels as mk
from mixwell.moved import MOVED
from tests.promises import RELEASES, pickles

FOLDERS = sorted(RELEASES.iterdir())
each_release = pytest.mark.parametrize("release", FOLDERS, ids=lambda folder: folder.name)


def opened(release, name):
    if name.endswith("estimator"):
        pytest.importorskip("sklearn")
    return pickle.loads((release / f"pickles/{name}.pickle").read_bytes())


def lost(old, new, path=""):
    """Where `new` lacks something of `old`, or differs by more than a recomputed property's rounding."""
    if isinstance(old, dict) and isinstance(new, dict):
        return [x for key in old for x in lost(old[key], new.get(key, "gone"), f"{path}.{key}")]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [x for place, item in enumerate(old) for x in lost(item, new[place], f"{path}[{place}]")]
    if isinstance(old, float) and isinstance(new, float):
        same = math.isclose(old, new, rel_tol=1e-14) or (math.isnan(old) and math.isnan(new))
    else:
        same = old == new
    return [] if same else [f"{path}: was {old!r}, is {new!r}"]


@pytest.mark.parametrize(
    ("release", "name"),
    [
        pytest.param(folder, path.stem, id=f"{folder.name}-{path.stem}")
        for folder in FOLDERS
        for path in sorted(folder.glob("pickles/*"))
    ],
)
def test_a_pickle_opens_whole_and_can_be_stored_again(release, name):
    expected, value = json.loads((release / "pickles.json").read_text())[name], opened(release, name)
    assert repr(value)
    for copy in value, pickle.loads(pickle.dumps(value)):
        assert lost(expected, pickles.contents(copy)) == []


@pytest.mark.parametrize(
    "path", sorted(RELEASES.glob("*/files/*")), ids=lambda path: f"{path.parents[1].name}-{path.stem}"
)
def test_a_saved_file_opens_whole(path):
    expected = json.loads((path.parents[1] / "pickles.json").read_text())[path.stem]
    assert lost(expected, pickles.contents(mx.load(path))) == []


def test_a_lost_or_changed_attribute_is_noticed():
    expected, posterior = pickles.contents(opened(FOLDERS[0], "posterior")), opened(FOLDERS[0], "posterior")
    posterior.more = 1
    assert lost(expected, pickles.contents(posterior)) == []
    del posterior.seed
    posterior["mu"][0, 3, 1] += 1e-9
    found = lost(expected, pickles.contents(posterior))
    assert [line.partition(":")[0] for line in found] == [".[mu].values[0][3][1]", ".seed"]


@each_release
def test_a_posterior_keeps_its_labels(release):
    pytest.importorskip("arviz")
    exported = opened(release, "posterior_with_labels").to_arviz()
    assert exported.posterior["mu"].dims == ("chain", "draw", "school")
    assert list(exported.log_likelihood["y"].coords["school"].values) == ["north", "south"]
    assert exported.observed_data["y"].values.tolist() == pickles.ROWS[0].tolist()
    assert exported.constant_data["centre"].values.tolist() == [0.5, 1.5]


@each_release
def test_an_estimator_predicts(release, servers):
    estimator = opened(release, "estimator").set_params(server=servers("cpu").address)
    labels = estimator.predict(pickles.TABLE)
    assert len(set(labels[:4])) == len(set(labels[4:])) == 1 and labels[0] != labels[4]
    assert estimator.score(pickles.TABLE) == pytest.approx(estimator.lower_bound_, rel=1e-4)


@each_release
def test_a_graph_can_be_extended_and_sent(release, servers):
    graph, fresh = opened(release, "graph"), pickles.normal_graph()
    point = np.array([[0.3, -0.2, 0.5]])
    with mx.connect(servers("cpu").address) as mw:
        for each in graph, fresh:
            each.derived("twice", 2 * each.value([1.5, 2.5]))
        np.testing.assert_equal(mw.log_density(graph, point), mw.log_density(fresh, point))


@pytest.mark.parametrize("release", FOLDERS[1:], ids=lambda folder: folder.name)
def test_a_stan_target_keeps_its_density(release, servers):
    with mx.connect(servers("cpu").address) as mw:
        _, slope = mw.log_density(opened(release, "stan"), [0.4])
    assert slope == pytest.approx(pickles.ROWS[0].sum() - 3 * 0.4)


@each_release
def test_supports_still_transform(release):
    graph = mx.Graph()
    for place, support in enumerate(opened(release, "supports")):
        assert graph.parameter(f"x{place}", support).shape == support.shape


@each_release
def test_pickles_open_before_any_import_and_the_clients_need_no_torch(release):
    code = """
import pickle, sys
for name in "nuts", "posterior_with_labels", "vae_sample", "kernels_elbo":
    assert "torch" not in sys.modules
    pickle.load(open(f"{sys.argv[1]}/{name}.pickle", "rb"))
"""
    subprocess.run([sys.executable, "-c", code, release / "pickles"], check=True)


def test_old_module_names_still_import():
    from mixwell.chains import NUTS
    from mixwell.supports import Support

    assert NUTS is mx.NUTS and isinstance(mx.real(), Support)
    assert mx.graph.Graph is mx.Graph and mx.model.from_pymc is mx.from_pymc
    with pytest.raises(ImportError, match="Absent"):
        from mixwell.chains import Absent  # noqa: F401


def test_each_old_name_leads_to_a_module_and_hides_none():
    for new in MOVED.values():
        importlib.import_module(new)
    for package, names in (mx, MOVED), (mk, mk._MOVED):
        for name in names:
            path = Path(package.__file__).parent / name.replace(".", "/")
            assert not path.with_suffix(".py").exists() and not (path / "__init__.py").exists()
