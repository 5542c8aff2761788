"""Each program's density, variables and random quantities are those that Stan recorded."""

import functools
import re

import numpy as np
import pytest
import torch

import mixwell as mx
from mixwell.modeling.simulation import Fitted
from tests.client.frontends.stan import cases
from tests.densities import compiled, density_of, interpreted

RECORDED = cases.recorded()
PROGRAMS = [pytest.param(x, marks=[pytest.mark.long] * (x == "ode_dosing")) for x in cases.PROGRAMS]
# Stan's own slopes of these CDFs, and its solvers, have fewer digits.
LOOSE = {
    "continuous_real": 1e-4,
    "continuous_positive": 1e-6,
    "truncation": 1e-4,
    "discrete": 1e-6,
    "categories": 1e-5,
    "scalar_functions": 1e-6,
}
LOOSE |= {"ode_stiff": 1e-6, "ode_subjects": 1e-6, "ode_dosing": 1e-6}


@functools.cache
def built(name):
    target = mx.from_stan(cases.path_of(name), cases.DATA)
    return target, density_of(target)


def assert_density_is_stans(name, evaluate):
    _, density = built(name)
    assert density.dim == RECORDED[name]["dim"]
    values, slopes = (x.numpy() for x in evaluate(density, torch.from_numpy(cases.points_for(density.dim))))
    finite = [x is not None for x in RECORDED[name]["densities"]]
    assert np.isfinite(values).tolist() == finite
    wanted = np.array([x for x in RECORDED[name]["densities"] if x])
    found = np.column_stack([values, cases.projected(slopes), np.linalg.norm(slopes, axis=1)])[finite]
    tolerance = LOOSE.get(name, 1e-9)
    np.testing.assert_allclose(found, wanted, rtol=tolerance, atol=tolerance * wanted[:, 2].max())


def test_there_are_forty_and_all_are_recorded():
    assert len(cases.PROGRAMS) >= 40 and list(RECORDED) == cases.PROGRAMS


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_density_is_stans(name):
    assert_density_is_stans(name, interpreted)


@pytest.mark.long
@pytest.mark.parametrize(
    "name", [x for x in cases.PROGRAMS if re.match("series|ragged|loop|brms|ode|hidden|rej|while", x)]
)
def test_the_compiled_density_is_stans(name, real_device):
    assert_density_is_stans(name, functools.partial(compiled, device=real_device))


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_variables_are_stans_from_the_graph_and_from_the_client(name):
    (target, density), record = built(name), RECORDED[name]
    point, names = cases.points_for(density.dim)[:1], list(density.model.variables)
    from_graph = {
        x: value.numpy()
        for x, value in zip(names, density.outputs(names, torch.from_numpy(point)), strict=True)
    }
    count, afterwards = cases.DRAWS if record["random"] else 2, target._afterwards()
    draws = {x: np.repeat(value, count, 0)[None] for x, value in from_graph.items()}
    added = {x: value[0] for x, value in afterwards.values(draws, (1, count), [point]).items()}
    on_client = (
        target._simulator().predict(Fitted({x: value[:, :2] for x, value in draws.items()}, 2, ()), 0).derived
    )
    assert set(from_graph) | set(added) == set(record["values"]) | set(record["random"])
    for values in from_graph | added, on_client:
        for variable in values.keys() & record["values"].keys():
            wanted = pytest.approx(
                record["values"][variable], rel=LOOSE.get(name, 1e-9), abs=LOOSE.get(name, 1e-9)
            )
            assert cases.projected(values[variable][0].ravel()) == wanted, variable
    for variable, known in record["random"].items():
        cuts, shares = (np.reshape(known[key], (len(cases.LEVELS), -1)) for key in ("cuts", "shares"))
        found = (cases.statistics(added[variable])[:, None] <= cuts).mean(0)
        middle = (found + shares) / 2
        assert not (
            wrong := np.abs(found - shares) > 4.5 * np.sqrt(2 * middle * (1 - middle) / count)
        ).any(), (
            variable,
            np.argwhere(wrong.any(0)),
        )
    if "unit_vector" not in cases.path_of(name).read_text():  # whose length is lost
        parameters = {x: from_graph[x] for x in target._parameter_shapes() if x in from_graph}
        np.testing.assert_allclose(target._unconstrain(parameters), point, atol=1e-9)
