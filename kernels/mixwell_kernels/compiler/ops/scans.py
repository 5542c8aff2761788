"""The loops that graph/recurrence.py leaves of a scan, their results, and the leaves of their steps.

A loop keeps its carries' states for every step. A small step, as of a hidden Markov model with a few states,
runs in one member's registers. A large one is shared by the team, with a sync after each step.
"""

import itertools
import math
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from mixwell_kernels.compiler.graph.gradient import Propagating, Sweep
from mixwell_kernels.compiler.graph.nodes import Node, row_major_strides
from mixwell_kernels.compiler.graph.op import VIEWS, Op
from mixwell_kernels.compiler.graph.recurrence import AllSteps, Recurrence, histories_of, scan
from mixwell_kernels.compiler.lowering import elements
from mixwell_kernels.compiler.lowering.elements import RULES, Element, Lowering, Requests, TensorOperation
from mixwell_kernels.compiler.lowering.scalars import Expr, Index, Kind, Region, Scalars

# One member runs a scan alone, from its registers, if a step is within these sizes.
_PRIVATE_ELEMENTS = 64
_PRIVATE_WORK = 600
_OUTER_NODES = 16  # of a sequence that a shared step computes in place


class _States:
    """Where a carry's states lie in scratch memory.

    Neighbouring members read neighbouring steps of a small state, and neighbouring elements of a large one.
    """

    def __init__(self, carry: Node, steps: int, private: bool) -> None:
        self.region = Region(carry.size * (steps + 1))
        self.step_stride = 1 if private else carry.size
        self.strides = [stride * (steps + 1 if private else 1) for stride in row_major_strides(carry.shape)]

    def load(self, scalars: Scalars, row: Index, at: Element, after: Expr) -> Expr:
        address = scalars.affine([(row, self.step_stride), *zip(at, self.strides, strict=True)])
        return scalars.load(self.region, address, after)


@dataclass(frozen=True)
class _Carry:
    """A history may be too long for quick memory, so a shared step reads a copy of the last two states."""

    states: _States
    row: Index  # of the state that this step starts from
    started: Expr  # the buffer with the first state
    registers: dict[Element, Expr]


@dataclass
class _Arguments:
    """What the arguments of the loops lowered so far stand for."""

    histories: dict[Node, _States] = field(default_factory=dict)
    carries: dict[Node, _Carry] = field(default_factory=dict)
    entries: dict[Node, tuple[Node, Index]] = field(default_factory=dict)  # a sequence, and this step's row


class Loop(TensorOperation, Propagating, op=Op.RECURRENCE):
    """Its attribute is a `Recurrence`. Its value is a list, of its carries' histories."""

    internal = True

    def torch_form(self, *arguments: Any) -> list[Tensor]:
        *inputs, loop = arguments
        steps, reverse = loop.time.steps, loop.time.reverse
        states, sequences = loop.starts(inputs), loop.sequences(inputs)
        values = dict(zip(loop.captured, inputs[len(states) + len(sequences) :], strict=True))
        histories = [x.new_empty(max(map(len, inputs)), steps + 1, *x.shape[1:]) for x in states]
        for turn in range(steps + 1):
            row = steps - turn if reverse else turn
            for history, state in zip(histories, states, strict=True):
                history[:, row] = state
            if turn < steps:
                values.update(zip(loop.carries, states, strict=True))
                values.update((entry, x[:, row - reverse]) for entry, x in sequences.items())
                for node in loop.body:
                    operands = [values[x] for x in node.inputs]
                    values[node] = RULES[node.op].torch_form(*operands, *node.attributes)
                states = [values[node] for node in loop.following]
        return histories

    def propagate(self, sweep: Sweep, node: Node, branched: bool) -> None:
        """The states' adjoints are a scan the other way. With them, all steps are differentiated at once."""
        loop: Recurrence = node.attributes[0]
        time, histories = loop.time, histories_of(node)
        branched = branched or any(each.op is Op.WHERE for each in loop.body)
        direct = [sweep.adjoint(history) for history in histories]
        for history in histories:
            sweep.adjoints.pop(history, None)
        arguments = loop.sequences(node.inputs)
        arguments |= zip(loop.carries, map(time.before, histories), strict=True)

        later, own = ([node.graph.argument(*x.shape) for x in loop.carries] for _ in range(2))
        step = Sweep(sweep.interpreter)
        for following, adjoint in zip(loop.following, later, strict=True):
            step.add(following, adjoint, branched)
        step.run(loop.carries[0].number)
        earlier = [step.adjoint(carry) + part for carry, part in zip(loop.carries, own, strict=True)]
        sequences = arguments | dict(zip(own, map(time.before, direct), strict=True))
        adjoints = scan(later, [time.last(x) for x in direct], earlier, sequences, time.backwards()).histories

        steps = AllSteps(time.steps, arguments)
        for start, following, adjoint in zip(loop.starts(node.inputs), loop.following, adjoints, strict=True):
            sweep.add(start, time.first(adjoint), branched)
            sweep.add(steps.all(following), time.after(adjoint), branched)
        sweep.run(node.number + 1, frozen=node)

    def over_steps(self, node: Node, changing: list[Any], steps: int) -> Any:
        """An inner loop runs once, with the states of all the outer steps side by side."""
        loop: Recurrence = node.attributes[0]
        outer = AllSteps(steps, dict(zip(node.inputs, changing, strict=True)))
        arguments = {x: node.graph.argument(steps, *x.shape) for x in loop.carries}
        sequences = {}
        for entry, sequence in loop.sequences(node.inputs).items():
            arguments[entry] = node.graph.argument(steps, *entry.shape)
            sequences[arguments[entry]] = _swapped(outer.all(sequence))
        captured = {x: outer.changing(x) for x in loop.captured}
        inner = AllSteps(steps, arguments | captured, since=loop.carries[0].number)
        starts = [outer.all(x) for x in loop.starts(node.inputs)]
        following = [inner.all(x) for x in loop.following]
        return scan([arguments[x] for x in loop.carries], starts, following, sequences, loop.time).histories

    def step_work(self, node: Node) -> float:
        return math.inf

    def element(self, lowering: Lowering, node: Node, at: Element) -> Requests[Expr]:
        """A loop that every step's stores belong to. Carries that fit stay in registers as well."""
        loop: Recurrence = node.attributes[0]
        scalars, steps, reverse = lowering.scalars, loop.time.steps, loop.time.reverse
        arguments, private = lowering.state(_Arguments), _fits_one_member(loop)
        lowering.private |= dict.fromkeys((*loop.carries, *loop.entries), private)
        variable = scalars.serial_variable(steps)
        turn = scalars.affine([(variable, -1)], steps - 1) if reverse else variable
        before, after = (scalars.affine([(turn, 1)], int(later)) for later in (reverse, not reverse))
        arguments.entries |= {entry: (x, turn) for entry, x in loop.sequences(node.inputs).items()}

        needed, updates = [], []
        for carry, start in zip(loop.carries, loop.starts(node.inputs), strict=True):
            states, first = _States(carry, steps, private), steps * reverse
            offset = first * states.step_stride
            started = yield from lowering.filled(start, states.region, offset, states.strides)
            needed.append(started)
            registers: dict[Element, Expr] = {}
            for at in (
                itertools.product(*map(range, carry.shape)) if private or carry.size <= elements.TINY else ()
            ):
                registers[at] = scalars.make(Kind.CARRY, [states.load(scalars, first, at, started), variable])
            arguments.histories[carry] = states
            arguments.carries[carry] = _Carry(states, before, started, registers)
            if not registers:
                latest = _States(carry, 1, private)
                needed.append(started := (yield from lowering.filled(start, latest.region)))
                arguments.carries[carry] = _Carry(latest, scalars.divide(variable, 2)[1], started, registers)
        for carry, following in zip(loop.carries, loop.following, strict=True):
            states, current = arguments.histories[carry], arguments.carries[carry]
            registers = current.registers
            row = scalars.affine([(after, states.step_stride)])
            if not registers:
                other = scalars.affine([(current.row, -carry.size)], carry.size)
                needed += yield from lowering.stores(following, states.region, row, states.strides)
                needed += yield from lowering.stores(following, current.states.region, other)
            for at, register in registers.items():
                updates.append((register, value := (yield following, at)))
                address = scalars.affine([(row, 1), *zip(at, states.strides, strict=True)])
                needed += [register, scalars.store(states.region, address, value)]
        done = scalars.make(Kind.SCAN, needed, tuple(updates), variable)
        for carry in loop.carries:
            if not arguments.carries[carry].registers:
                lowering.refill(arguments.carries[carry].started, done.free)
        return done


def _fits_one_member(loop: Recurrence) -> bool:
    values = (*loop.carries, *loop.entries, *(x for x in loop.body if x.op not in VIEWS))
    work = sum(RULES[x.op].step_work(x) for x in loop.body) + sum(x.size for x in loop.carries)
    return work <= _PRIVATE_WORK and all(x.size <= _PRIVATE_ELEMENTS for x in values)


def _swapped(node: Node) -> Node:
    return node.transpose(1, 0, *range(2, len(node.shape)))


class History(TensorOperation, Propagating, op=Op.HISTORY):
    """One result of a loop. Its attribute is the carry's place."""

    internal = True

    def torch_form(self, histories: list[Tensor], place: int) -> Tensor:
        return histories[place]

    def propagate(self, sweep: Sweep, node: Node, branched: bool) -> None:
        """The loop takes the adjoints of all its histories together."""
        sweep.enqueue(node.inputs[0], branched)

    def over_steps(self, node: Node, changing: list[Any], steps: int) -> Node:
        (histories,), (place,) = changing, node.attributes
        return _swapped(histories[place])

    def is_stored(self, lowering: Lowering, node: Node) -> bool:
        return True

    def element(self, lowering: Lowering, node: Node, at: Element) -> Requests[Expr]:
        (source,), (place,) = node.inputs, node.attributes
        loop: Recurrence = source.attributes[0]
        done = yield source, ()
        states = lowering.state(_Arguments).histories[loop.carries[place]]
        return states.load(lowering.scalars, at[0], at[1:], done)


class Argument(TensorOperation, op=Op.ARGUMENT):
    """A carry, or an entry of a sequence, at one step. It is a leaf: its loop gives it a value."""

    internal = True

    def element(self, lowering: Lowering, node: Node, at: Element) -> Requests[Expr]:
        arguments = lowering.state(_Arguments)
        if carry := arguments.carries.get(node):
            if carry.registers and elements.is_fixed(at):
                return carry.registers[at]
            return carry.states.load(lowering.scalars, carry.row, at, carry.started)
        sequence, turn = arguments.entries[node]
        in_place = node.size > _PRIVATE_ELEMENTS and not lowering.is_worth_storing(node, at)
        if lowering.is_in_memory(sequence) or (in_place and _is_of_outer_products(sequence)):
            return (yield sequence, (turn, *at))
        return (yield from lowering.from_memory(sequence, (turn, *at)))


def _is_of_outer_products(sequence: Node) -> bool:
    """Whether an element takes only a few sums and products of much smaller tensors.

    Those fit in quick memory, where the whole sequence would be written to slow memory and waited for.
    """
    pending, size = [sequence], sequence.size
    for _ in range(_OUTER_NODES):
        node = pending.pop()
        if node.op in (Op.ADD, Op.MUL, Op.RESHAPE, Op.TRANSPOSE):
            pending += node.inputs
        else:
            is_outer = node.op is Op.MATMUL and node.inputs[0].shape[-1] == 1
            if any(x.core.size * elements.TINY > size for x in (node.inputs if is_outer else [node])):
                return False
        if not pending:
            return True
    return False
