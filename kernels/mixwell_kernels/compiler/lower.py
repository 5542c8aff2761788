"""A model's value and gradient as scalar expressions. This file adds what runs in order: sums and scans."""

import itertools
import math
from dataclasses import dataclass

from mixwell_kernels.compiler import routines
from mixwell_kernels.compiler.elements import TINY, Element, Steps, is_fixed, replaced, unviewed
from mixwell_kernels.compiler.gradient import gradients
from mixwell_kernels.compiler.graph import VIEWS, Node
from mixwell_kernels.compiler.lower_matrices import MatrixElements
from mixwell_kernels.compiler.model import Model
from mixwell_kernels.compiler.recurrence import Recurrence
from mixwell_kernels.compiler.scalars import Expr, Index, Region

# One member runs a scan alone, from its registers, if a step is within these sizes.
_PRIVATE_ELEMENTS = 64
_PRIVATE_WORK = 600


@dataclass(frozen=True)
class Lowered:
    value: Expr
    violations: Expr
    stored_gradient: Expr
    position: Region
    gradient: Region


@dataclass(frozen=True)
class _History:
    """Where a carry's states lie in scratch memory."""

    region: Region
    step_stride: int
    strides: list[int]


@dataclass(frozen=True)
class _Carry:
    history: _History
    row: Index  # of the state that this step starts from
    started: Expr  # the buffer with the first state
    registers: dict[Element, Expr]


def lower(model: Model) -> Lowered:
    lowering = _Lowering(model.graph.dim)
    return lowering.run(lowering.outputs(model))


def lower_in_place(size: int, value: Node, violations: Node, outputs: list[tuple[Node, int]]) -> Lowered:
    """Parameters are read from `size` reals of scratch memory, and each output goes to its offset there."""
    lowering = _Lowering(size)
    return lowering.run(lowering.in_place(value, violations, outputs))


def _step_work(node: Node) -> float:
    if node.op == "recurrence" or (node.size > _PRIVATE_ELEMENTS and node.op not in VIEWS):
        return math.inf
    if node.op in ("matmul", "cholesky", "triangular_solve"):
        return node.size * node.inputs[0].shape[-1]
    if node.op in ("gather", "scatter"):
        return node.size * node.inputs[0].shape[node.attributes[0]]
    return 0 if node.op in (*VIEWS, "concat") else max(node.size, node.inputs[0].size)


class _Lowering(MatrixElements):
    def __init__(self, dim: int) -> None:
        super().__init__(dim)
        self._carries: dict[Node, _Carry] = {}
        self._entries: dict[Node, tuple[Node, Index]] = {}
        self._histories: dict[Node, list[_History]] = {}

    def outputs(self, model: Model) -> Steps[Lowered]:
        density, parameters = model.log_density(), list(model.parameters.values())
        value = yield density, ()
        violations = yield model.violations(), ()
        region, stores = Region(model.graph.dim), []
        for parameter, gradient in zip(parameters, gradients(density, parameters, model.host), strict=True):
            stores += yield from self._stores(gradient, region, parameter.attributes[0])
        stored = self._scalars.make("buffer", stores, region)
        return Lowered(value, violations, stored, self._position, region)

    def in_place(self, value: Node, violations: Node, outputs: list[tuple[Node, int]]) -> Steps[Lowered]:
        total, failures, stores = (yield value, ()), (yield violations, ()), []
        for node, offset in outputs:
            stores += yield from self._stores(node, self._position, offset)
        stored = self._scalars.make("buffer", stores, self._position)
        return Lowered(total, failures, stored, self._position, self._position)

    def _is_stored(self, node: Node) -> bool:
        if node.op in ("cumsum", "linear_recurrence"):
            return node.shape[node.attributes[0]] > 2 * TINY
        return node.op == "history" or super()._is_stored(node)

    def _cumsum(self, node: Node, at: Element) -> Steps[Expr]:
        """Also a linear recurrence, which has factors before its terms."""
        scalars, (*factors, source), (axis, reverse) = self._scalars, node.inputs, node.attributes
        length, position = node.shape[axis], at[axis]
        if isinstance(position, int) and (length <= 2 * TINY or self._is_private(node)):
            term = yield source, at
            if not 0 <= (earlier := position + (1 if reverse else -1)) < length:
                return term
            state = yield node, replaced(at, axis, earlier)
            if factors:
                state = scalars.mul(state, (yield factors[0], replaced(at, axis, min(position, earlier))))
            return scalars.add(state, term)
        if node not in self._results:
            region = Region(node.size)
            filled = [(yield from self._filled(source, region, *_along(source, axis, reverse)))]
            routine = routines.running_sums(region, length)
            for factor in factors:
                padded = (1,) * (len(factor.shape) - len(factor.core.shape)) + factor.core.shape
                if padded[axis] == 1:
                    factor = factor.core.reshape(*padded).broadcast(*replaced(factor.shape, axis, 1))
                kept = Region(factor.size)
                filled.append((yield from self._filled(factor, kept, *_along(factor, axis, reverse))))
                routine = routines.linear_recurrence(region, kept, length)
            self._results[node] = self._call(routine, *filled)
        offset, strides = _along(node, axis, reverse)
        return self._load(self._results[node], scalars.affine(list(zip(at, strides, strict=True)), offset))

    _linear_recurrence = _cumsum

    def _history(self, node: Node, at: Element) -> Steps[Expr]:
        done = yield node.inputs[0], ()
        history = self._histories[node.inputs[0]][node.attributes[0]]
        return self._state(done, history, at[0], at[1:])

    def _state(self, stored: Expr, history: _History, row: Index, at: Element) -> Expr:
        address = self._scalars.affine([(row, history.step_stride), *zip(at, history.strides, strict=True)])
        return self._scalars.addressed("load", [stored], history.region, address)

    def _argument(self, node: Node, at: Element) -> Steps[Expr]:
        if carry := self._carries.get(node):
            if carry.registers and is_fixed(at):
                return carry.registers[at]
            return self._state(carry.started, carry.history, carry.row, at)
        sequence, turn = self._entries[node]
        base = unviewed(sequence)
        if not base.varies or base.op in ("parameter", "argument") or self._is_stored(base):
            return (yield sequence, (turn, *at))
        return (yield from self._from_memory(sequence, (turn, *at)))

    def _recurrence(self, node: Node, _: Element) -> Steps[Expr]:
        """A loop that every step's stores belong to. Carries that fit stay in registers as well."""
        loop: Recurrence = node.attributes[0]
        scalars, steps, reverse = self._scalars, loop.time.steps, loop.time.reverse
        private = sum(map(_step_work, loop.body)) + sum(x.size for x in loop.carries) <= _PRIVATE_WORK
        private &= all(x.size <= _PRIVATE_ELEMENTS for x in (*loop.carries, *loop.entries))
        self._private |= dict.fromkeys((*loop.carries, *loop.entries), private)
        variable = scalars.serial_variable(steps)
        turn = scalars.affine([(variable, -1)], steps - 1) if reverse else variable
        before, after = (scalars.affine([(turn, 1)], int(later)) for later in (reverse, not reverse))
        self._entries |= {entry: (x, turn) for entry, x in loop.sequences(node.inputs).items()}

        histories = self._histories[node] = [_history_of(carry, steps, private) for carry in loop.carries]
        needed, updates = [], []
        for carry, start, history in zip(loop.carries, loop.starts(node.inputs), histories, strict=True):
            first = history.step_stride * steps * reverse
            needed.append(started := (yield from self._filled(start, history.region, first, history.strides)))
            registers: dict[Element, Expr] = {}
            at: Element
            for at in itertools.product(*map(range, carry.shape)) if private or carry.size <= TINY else ():
                value = self._state(started, history, steps * reverse, at)
                registers[at] = scalars.make("carry", [value, variable])
            self._carries[carry] = _Carry(history, before, started, registers)
        for carry, following, history in zip(loop.carries, loop.following, histories, strict=True):
            row = scalars.affine([(after, history.step_stride)])
            if not (registers := self._carries[carry].registers):
                needed += yield from self._stores(following, history.region, row, history.strides)
            for at, register in registers.items():
                updates.append((register, value := (yield following, at)))
                address = scalars.affine([(row, 1), *zip(at, history.strides, strict=True)])
                needed += [register, scalars.addressed("store", [value], history.region, address)]
        return scalars.make("recurrence", needed, tuple(updates), variable)


def _along(node: Node, axis: int, reverse: int) -> tuple[int, list[int]]:
    """An offset and strides that put `axis` last in memory, and backwards if the sum runs so."""
    length, others = node.shape[axis], replaced(node.shape, axis, 1)
    strides = [length * math.prod(others[each + 1 :]) for each in range(len(others))]
    strides[axis] = -1 if reverse else 1
    return (length - 1) * reverse, strides


def _history_of(carry: Node, steps: int, private: bool) -> _History:
    """Neighbouring members read neighbouring steps of a small state, and elements of a large one."""
    strides = [math.prod(carry.shape[axis + 1 :]) for axis in range(len(carry.shape))]
    region = Region(carry.size * (steps + 1))
    if private:
        return _History(region, 1, [stride * (steps + 1) for stride in strides])
    return _History(region, carry.size, strides)
