"""Checks what Stan checks at every point and the sampler does not: that probabilities sum to 1, that a
covariance is symmetric, and so on.

A program that breaks such a rule does so almost everywhere. So the client runs the density at a few points,
which costs the sampler nothing, and needs no tolerance for rounding in float32.
"""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from mixwell.errors import ModelError
from mixwell.frontends.stan import syntax as s
from mixwell.frontends.stan.blocks import Runner
from mixwell.frontends.stan.constraints import Constraint
from mixwell.frontends.stan.machine import Failure
from mixwell.frontends.stan.source import Source
from mixwell.modeling.tensors import Tensor

_POINTS = 4
# A long program is checked only this far.
_MOST_STATEMENTS = 2000
_MOST_WORK = 1 << 24  # elements, at each point


def check_forms(source: Source, program: s.Program, data: Mapping[str, Any]) -> list[str]:
    """Raises if a rule is broken at some point and no point is valid. If one is, it returns a warning."""
    runner = Runner(source, data, draws=_POINTS)
    machine = runner.machine
    machine.tolerates_failures = True
    machine.most_statements, machine.most_work = _MOST_STATEMENTS, _MOST_WORK

    def random_value(_: s.Declaration, constraint: Constraint) -> Tensor:
        free = machine.random.uniform(-1, 1, (_POINTS, *constraint.free_shape))
        return constraint.constrain(machine, free)[0]

    with contextlib.suppress(ModelError):  # past the limits above, or at what only a graph has: target()
        runner.declare(program["parameters"], random_value)
        runner.run(program["transformed parameters"])
        runner.run(program["model"], checked=False)
    # Stan would have stopped at each point's first failure.
    first: dict[int, Failure] = {}
    for failure in reversed(machine.failures):
        first.update(dict.fromkeys(np.unique(failure.draws).tolist(), failure))
    broken = [first[point].message for point in sorted(first) if first[point].is_form]
    if broken and len(first) == _POINTS:
        raise ModelError(broken[0])
    return [
        f"Stan would reject some values of the parameters that these draws may include: {message}"
        for message in broken[:1]
    ]
