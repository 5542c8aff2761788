"""One compiled density over many data sets."""

import numpy as np
import pytest
import torch

import mixwell as mx
from mixwell_kernels.compiler.graph.interpret import DependsOnSetError, Interpreter
from mixwell_kernels.density.fused.sets import SetDensity
from mixwell_kernels.mcmc.samplers.nuts import Nuts
from mixwell_kernels.mcmc.sets.template import Template
from mixwell_kernels.runtime import backend_for
from tests.densities import assert_matches, interpreted, message_of, random_points, spec_of

ROWS = 71


def data_of(seed):
    random = np.random.default_rng(seed)
    exposure = random.random(ROWS) * (random.random(ROWS) > 0.2 * seed)  # the first set has no zero
    return {
        "x": random.normal(size=(ROWS, 3)) * (seed != 1),
        "person": random.integers(5, size=ROWS),
        "item": random.integers(seed + 1, size=ROWS),
        "team_of": random.integers(2, size=5),
        "exposure": exposure,
        "y": random.poisson(3 * exposure),
    }


def spec_with(data):
    graph = mx.Graph()
    x, person, item, team_of, exposure, y = (graph.data(name, values) for name, values in data.items())
    beta, people, items = (
        graph.parameter(name, mx.real(size)) for name, size in [("b", 3), ("p", 5), ("i", 4)]
    )
    teams = graph.parameter("t", mx.real(2))
    levels = (x - x.sum() / ROWS) @ beta + (people + teams.take(team_of)).take(person) + items.take(item)
    rate = levels.exp() * exposure
    graph.term("y", y.apply("xlogy", rate) - rate - (y + 1).apply("lgamma"), likelihood=True)
    graph.derived("totals", rate.group_sums(person, 5))
    return spec_of(message_of(graph))


def stacked(template, sets):
    return {
        node: torch.tensor(np.array([x[name] for x in sets], float)) for name, node in template.nodes.items()
    }


def test_each_set_has_the_density_that_it_would_have_alone(device):
    sets, backend = [data_of(seed) for seed in range(4)], backend_for(device)
    template = Template.of(spec_with(sets[0]), list(sets[0]), Nuts(), backend)
    points = random_points(12, template.target.dim) / 3
    density = SetDensity(
        template.inner, backend, 8 if backend.gpu else 1, torch.float64, stacked(template, sets)
    )
    found = [x.cpu().unflatten(0, (4, 3)) for x in density.evaluate(points)]
    interpreter = Interpreter(device, {x: y.to(device) for x, y in density.data.items()})
    (totals,) = interpreter.evaluate_sets(
        [template.target.model.variables["totals"]], points.view(4, 3, -1).to(device)
    )
    for at, data in enumerate(sets):
        alone, own = spec_with(data).build(), points.view(4, 3, -1)[at]
        assert found[0][at].isfinite().all()
        assert_matches([x[at] for x in found], interpreted(alone, own))
        assert_matches([totals[at].cpu()], alone.outputs(["totals"], own))


def test_no_pass_can_read_one_sets_values_and_every_sets_indices_are_checked():
    sets = [data_of(seed) for seed in range(4)]
    sets[1]["team_of"][2], sets[3]["person"][70] = 2, -1
    template = Template.of(spec_with(sets[1]), list(sets[0]), Nuts(), backend_for(torch.device("cpu")))
    assert template.has_right_indices(stacked(template, sets)).tolist() == [True, False, True, False]
    with pytest.raises(DependsOnSetError):
        template.target.model.host.fold(template.nodes["y"] + 1.0)
