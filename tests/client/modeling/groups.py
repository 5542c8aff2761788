"""Compares each entry of a batch's groups with a fresh target on that entry's data."""

import numpy as np
import torch

from mixwell.modeling.batches import group_targets
from mixwell.wire import codec
from tests.densities import assert_matches, interpreted, message_of, random_points, spec_of

PADDED, SAME_SHAPE, ALONE = "padded", "same shape", "alone"


def table(rows, seed=0):
    random = np.random.default_rng([rows, seed])
    return {
        "x": random.normal(1, 1, rows),
        "X": random.normal(size=(rows, 3)),
        "y": random.normal(size=rows),
        "hit": random.integers(0, 2, rows),
        "count": random.poisson(3, rows),
        "g": random.integers(0, 4, rows),
        "h": random.integers(0, 3, rows),
        "z": random.normal(size=4),
        "n": rows,
        "scale": float(random.uniform(1, 2)),
    }


def kind_of(group):
    return PADDED if group.capacity else SAME_SHAPE if group.data else ALONE


def entry_message(group, at):
    """The group's graph with the data of one of its entries."""
    message, _ = group.target._message_without_probe(_send)
    for entry in message.graph.data:
        if entry.name in group.data:
            assert group.data[entry.name].shape == (len(group.entries), *entry.tensor.shape)
            entry.tensor.CopyFrom(codec.encode(np.asarray(group.data[entry.name][at])))
    return message


def _send(_, array):
    return codec.encode(np.asarray(array))


def reported(density, points):
    model = density.model
    nodes = {("variable", name): node for name, node in model.variables.items()}
    nodes |= {("likelihood", term.name): term.node for term in model.terms if term.role == "likelihood"}
    return dict(zip(nodes, model.host.evaluate(list(nodes.values()), points), strict=True))


def assert_entry_matches(group, at, fresh):
    message = entry_message(group, at) if group.data else message_of(group.target)
    wanted_message = fresh._message_without_probe(_send)[0]
    ours, theirs = spec_of(message).build(), spec_of(wanted_message).build()
    points = 0.5 * random_points(3, theirs.dim)
    wanted = interpreted(theirs, points)
    assert torch.isfinite(wanted[0]).all()
    assert_matches(interpreted(ours, points), wanted)
    got, wanted = reported(ours, points), reported(theirs, points)
    assert got.keys() == wanted.keys()
    for key, value in got.items():
        if (axis := group.row_axes.get(key[1])) is not None:
            value = value.narrow(axis + 1, 0, value.shape[axis + 1] - (group.capacity - group.rows[at]))
        assert_matches([value], [wanted[key]])
    if group.starts is not None:
        np.testing.assert_allclose(group.starts[at], wanted_message.graph.start)


def check_batch(build, names, kind, counts=(5, 48, 70, 70, 101)):
    """`build` makes a target from data by name. `kind` is that of all groups, or of each row count's."""
    sets = [{name: table(rows, seed)[name] for name in names} for seed, rows in enumerate(counts)]
    first = build(**{name: table(20)[name] for name in names})
    groups, errors = group_targets([first.with_data(**data) for data in sets])
    assert not errors
    assert sorted(place for group in groups for place in group.entries) == list(range(len(sets)))
    for group in groups:
        for at, place in enumerate(group.entries):
            assert kind_of(group) == (kind(counts[place]) if callable(kind) else kind)
            assert_entry_matches(group, at, build(**sets[place]))
    return groups
