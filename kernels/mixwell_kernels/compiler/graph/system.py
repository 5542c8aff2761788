"""One system of differential equations as a graph of scalars, and how it is to be solved.

breaks.py says what a break and a piece are.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

from mixwell_kernels.compiler import limits
from mixwell_kernels.compiler.graph.breaks import Breaks
from mixwell_kernels.compiler.graph.nodes import OPERATIONS, Graph, Node, ancestors
from mixwell_kernels.compiler.graph.op import Op
from mixwell_kernels.errors import LimitError

# Float32 rounds each step to about 1e-7 of the state, and an implicit step solves ill-conditioned equations.
_FLOAT32_RTOL, _FLOAT32_ATOL = 1e-6, 1e-9
_STEEP_AT_ZERO = (Op.SQRT, Op.POW, Op.LOG)


class Method(IntEnum):
    """As in ode.cuh."""

    EXPLICIT = 0
    IMPLICIT = 1
    SWITCHING = 2  # explicit, unless that would pass the step limit


@dataclass(frozen=True)
class Solver:
    method: Method
    rtol: float
    atol: float
    max_step: float
    max_steps: int

    @property
    def needs_float64(self) -> bool:
        return self.method is not Method.EXPLICIT or self.rtol < _FLOAT32_RTOL or self.atol < _FLOAT32_ATOL


class Program(NamedTuple):
    """Scalars are numbered: the states, the time since the start, and then the steps."""

    steps: tuple[tuple[Any, ...], ...]  # an Op and its arguments, or nothing for the next input
    starts: tuple[int, ...]
    rates: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class System:
    """The attribute of an ODE node. The nodes here are scalars, in a graph of their own."""

    solver: Solver
    states: list[Node]
    elapsed: Node
    piece: Node  # a time in the middle of it
    free: list[Node]
    fixed: list[Node]
    starts: list[Node]
    rates: list[Node]
    next_break: Node  # after `elapsed`
    seeds: dict[Node, Node]  # for each state and free input, a leaf that stands for its slope
    moving_times: bool  # parameters reach the times, whose gradient needs the rates there

    @property
    def columns(self) -> int:
        """Of slopes."""
        return len(self.free) + self.moving_times

    @property
    def has_breaks(self) -> bool:
        return self.next_break.literal is None

    @property
    def has_moving_breaks(self) -> bool:
        return self.slopes([self.next_break])[0].literal != 0

    @property
    def reads_time(self) -> bool:
        return not {self.elapsed, self.piece}.isdisjoint(ancestors(self.rates))

    def slopes(self, roots: Sequence[Node]) -> list[Node]:
        """Forward mode. An elementwise gradient multiplies by a slope, so its rule serves both modes."""
        slopes, zero = dict(self.seeds), self.elapsed.graph.constant(0.0)
        for node in ancestors(roots):
            for place, source in enumerate(node.inputs):
                if source in slopes:
                    part = OPERATIONS[node.op].gradient(slopes[source], node, *node.inputs)[place]
                    if part and node.op in _STEEP_AT_ZERO:  # a state that stays at zero has no slope
                        part = slopes[source].where(part, 0.0)
                    if part:
                        slopes[node] = slopes.get(node, zero) + part
        return [slopes.get(root, zero) for root in roots]


def systems_in(roots: Iterable[Node]) -> list[System]:
    """Those that are solved anew at each position, in the steps of scans too."""
    found = []
    for node in ancestors(roots):
        for each in node.attributes[0].body if node.op is Op.RECURRENCE else [node]:
            if each.op is Op.ODE and each.varies:
                found.append(each.attributes[0])
    return list(dict.fromkeys(found))


def build_system(
    program: Program, inputs: Sequence[float | bool], solver: Solver, moving_times: bool
) -> System:
    """Each of `inputs` is a literal, or else whether that input is free."""
    count, graph, kinds = len(program.rates), Graph(), iter(inputs)
    solver = _within_limits(solver, count, sum(x is True for x in inputs), len(program.steps))
    states, elapsed, piece = [graph.parameter() for _ in range(count)], graph.parameter(), graph.parameter()
    nodes, breaks = [*states, elapsed], Breaks(states, elapsed, piece)
    free: list[Node] = []
    fixed: list[Node] = []
    for step in program.steps:
        if step:
            nodes.append(breaks.apply(step[0], [nodes[x] for x in step[1:]]))
        elif isinstance(kind := next(kinds), bool):
            nodes.append(graph.parameter())
            (free if kind else fixed).append(nodes[-1])
        else:
            nodes.append(graph.constant(kind))
    starts, rates = ([nodes[x] for x in part] for part in (program.starts, program.rates))
    seeds = {leaf: graph.parameter() for leaf in (*states, *free)}
    return System(
        solver, states, elapsed, piece, free, fixed, starts, rates, breaks.next, seeds, moving_times
    )


def _within_limits(solver: Solver, states: int, free: int, operations: int) -> Solver:
    if solver.method is Method.SWITCHING and states > limits.MAX_STIFF_STATES:
        solver = Solver(Method.EXPLICIT, solver.rtol, solver.atol, solver.max_step, solver.max_steps)
    stiff = solver.method is Method.IMPLICIT
    for found, limit, what in (
        (
            states,
            limits.MAX_STIFF_STATES if stiff else limits.MAX_ODE_STATES,
            "states" + " that are stiff" * stiff,
        ),
        (free, limits.MAX_ODE_PARAMETERS, "inputs that depend on parameters"),
        (operations, limits.MAX_ODE_OPERATIONS, "scalar operations and inputs in its flow"),
    ):
        if found > limit:
            raise LimitError(
                f"one system has {found:,} {what}, past the limit of {limit:,}; use a smaller one. Subjects "
                "count as separate systems if their equations have one form and do not read each other's "
                "states"
            )
    return solver
