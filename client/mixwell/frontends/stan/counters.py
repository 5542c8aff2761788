"""Integers that follow from their own earlier values and from data, as in `start = end + 1`.

Only the statements that they need run one iteration after another. The whole body then starts each iteration
by looking them up, so that they no longer tie the iterations together.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from mixwell.frontends.stan import subscripts
from mixwell.frontends.stan import syntax as s
from mixwell.frontends.stan.lanes import Ints
from mixwell.frontends.stan.machine import Machine
from mixwell.frontends.stan.memory import Store
from mixwell.frontends.stan.slicing import Slicer
from mixwell.frontends.stan.usage import usage_of


@dataclass(frozen=True)
class CounterTables:
    """Each integer's value at the start of every iteration."""

    tables: dict[str, Store]
    first: Store  # the value of the loop's variable in its first iteration

    def assign(self, machine: Machine, counter: Ints) -> None:
        first = subscripts.read(machine, self.first, "", ())
        assert isinstance(first, np.ndarray)
        turn = subscripts.Single(counter - first + 1)
        for name, table in self.tables.items():
            value = subscripts.read(machine, table, "", [turn])
            subscripts.assign(machine, machine.variables[name], "", (), value, add=False)


def tabulated(
    machine: Machine,
    loop: s.For,
    names: Sequence[str],
    first: Ints,
    counts: Ints,
    run_body: Callable[[s.For, Ints], None],
) -> CounterTables | None:
    """None if these integers need more than data and other single integers."""
    frame, variables = machine.frame, machine.variables
    statements = Slicer(s.Block(loop.at, [loop])).block_for(names).statements
    if not statements or machine.guard or frame.scan or s.jump_flag("break", loop) in loop.body.exits:
        return None
    sliced = statements[0]
    assert isinstance(sliced, s.For)
    usage = usage_of(sliced)
    before = {name: variables[name] for name in (*usage.assigned, *usage.summed)}
    is_known = all(variables[name].is_known() for name in (*usage.read, *before))
    if not is_known or usage.is_random or usage.adds_terms:
        return None
    if any(x.shape or not x.is_int or x.guard for x in before.values()):
        return None
    copies = {x: machine.store_of(subscripts.read(machine, before[x], "", ()), is_int=True) for x in before}
    # Any other is one that only the loop's range reads, and that the body adds to.
    rows: dict[str, list[Ints]] = {name: [] for name in copies if name in (*names, *usage.assigned)}
    variables.update(copies)
    try:
        for turn in range(int(frame.flat(counts).max())):
            for name, own in rows.items():
                own.append(np.array(np.broadcast_to(copies[name].whole(), frame.shape)))
            inner = frame.where(counts > turn)
            assert inner
            with machine.entering(inner):
                run_body(sliced, inner.inherit(first, frame) + turn)
    finally:
        variables.update(before)
    tables = {name: machine.store_of(np.stack(each, -1), is_int=True) for name, each in rows.items()}
    return CounterTables(tables, machine.store_of(first, is_int=True))
