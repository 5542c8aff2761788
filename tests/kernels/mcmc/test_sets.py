"""Cohorts that run side by side, and take turns on the host."""

import hashlib
import itertools

import pytest
import torch

from mixwell_kernels.density.spec import TargetSpec
from mixwell_kernels.mcmc.samplers.nuts import Nuts
from mixwell_kernels.mcmc.sets.batch import sample_batch
from mixwell_kernels.mcmc.sets.entries import DataSet, Group, seeds_of
from mixwell_kernels.mcmc.sets.plan import Plan
from mixwell_kernels.runtime import backend_for

PLAN = Plan(Nuts(), seed=1, chains=2, draws=5, warmup=0, precision="float64")


def normals(means):
    """Each is in a group, and so in a cohort, of its own."""
    nodes = [
        ["parameter", [], [], [], 0.0, "x", ""],
        ["data", [], [], [], 0.0, "mean", ""],
        ["sub", [0, 1], [], [], 0.0, "", ""],
        ["sub", [1, 0], [], [], 0.0, "", ""],
        ["mul", [2, 3], [], [], 0.0, "", ""],
    ]
    fields = {"nodes": nodes, "terms": [["x", 4, "prior"]], "variables": [["x", 0]]}
    data = [{"mean": torch.tensor(mean, dtype=torch.float64)} for mean in means]
    groups = [Group(TargetSpec("graph", fields, own), ("mean",)) for own in data]
    return [DataSet(group, group, own) for group, own in zip(groups, data, strict=True)]


def test_seeds_are_the_same_alone_and_together():
    data = {
        "x": torch.rand(3, 4, 2),
        "none": torch.zeros(3, 0),
        "n": torch.arange(3),
        "on": torch.rand(3) > 0.5,
    }
    together = seeds_of([x.double() for x in data.values()], 7)
    for at, seed in enumerate(together):
        own = {name: x[at] for name, x in data.items()}
        content = b"7" + b"".join(x.double().numpy().tobytes() for x in own.values())
        wanted = int.from_bytes(hashlib.blake2b(content, digest_size=16).digest()[:8], "little") >> 1
        assert seed == DataSet(None, None, own).seed(7) == wanted


@pytest.mark.long
def test_cohorts_side_by_side_keep_their_bits_and_stop_together(device):
    sets, backend, checks = normals([0.0, 1.0, 2.0, 3.0]), backend_for(device), itertools.count()

    def cancel_while_chains_move():
        if next(checks) > 2 * len(sets):
            raise TimeoutError

    with pytest.raises(TimeoutError):
        sample_batch(sets, PLAN, backend, cancel_while_chains_move)
    for each, fit in zip(sets, sample_batch(sets, PLAN, backend, lambda: None), strict=True):
        (alone,) = sample_batch([each], PLAN, backend, lambda: None)
        assert torch.equal(fit.values["x"], alone.values["x"]) and fit.seed == each.seed(1)
