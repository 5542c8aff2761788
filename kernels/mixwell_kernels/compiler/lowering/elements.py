"""From tensors to loops: says what each element of a node is, as a scalar expression.

Every shared loop runs over one axis, the longest; short axes are unrolled. An element is computed
where it is used, so a likelihood and its gradient become one pass that stores nothing per row. A
tensor goes to scratch memory only where using it in place would compute it many times over.
"""

import itertools
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple, TypeVar, cast

from mixwell_kernels.compiler.graph import nodes
from mixwell_kernels.compiler.graph.nodes import Attributes, Node, Shape, ancestors, row_major_strides
from mixwell_kernels.compiler.graph.op import LEAVES, VIEWS, Op
from mixwell_kernels.compiler.lowering.scalars import (
    TUNED_VALUES,
    Expr,
    Index,
    Kind,
    Region,
    Routine,
    Scalars,
    free,
)

TINY = 4  # every member computes a tensor this small for itself
BLOCKED_SPEED = 8  # multiplications that a blocked routine makes in the time of one element
FEW_TERMS = 8  # no more of a scan's states are unrolled, so that its code does not grow with their order
MAX_UNROLLED = 32  # copies of a loop's body

T = TypeVar("T")
Element = tuple[Index, ...]
# Graphs are deeper than Python's stack, so a rule is a generator: `yield node, at` gives it that element.
Requests = Generator[tuple[Node, Element], Expr, T]


class Iteration(NamedTuple):
    variable: Expr | None  # of a shared loop
    elements: list[Element]  # that one turn of it covers


class TensorOperation(nodes.Operation):
    """All the rules of one operation: those of `Operation`, and these."""

    def element(self, lowering: "Lowering", node: Node, at: Element) -> Requests[Expr]:
        """The lowering rule."""
        raise NotImplementedError

    def is_stored(self, lowering: "Lowering", node: Node) -> bool:
        """Whether `element` leaves the whole result in memory, so that reading it again is cheap."""
        return False

    def is_total(self, lowering: "Lowering", node: Node) -> bool:
        """Whether the team shares out the terms of each element, and every member ends up with all."""
        return False

    def iteration(self, lowering: "Lowering", node: Node) -> Iteration | None:
        """How a team shares out the elements to store them, if not along the longest axis."""
        return None

    def step_work(self, node: Node) -> float:
        """Scalar operations, if one member runs it alone in a scan's step."""
        return max(node.size, node.inputs[0].size)


RULES = cast(dict[Op, TensorOperation], nodes.OPERATIONS)
for _leaf in LEAVES:  # every pass reads these itself
    TensorOperation().register(_leaf)
RULES[Op.TUNED].internal = True


def is_fixed(element: Element) -> bool:
    return all(isinstance(position, int) for position in element)


def in_shared_loop(element: Element) -> bool:
    return any(variable.shared for variable in free(*element))


def long_axes(shape: Shape) -> list[int]:
    """The lengths other than 1."""
    return [n for n in shape if n > 1]


def unviewed(node: Node) -> Node:
    while node.op in VIEWS:
        node = node.inputs[0]
    return node


class Lowering:
    """Runs the operations' rules, and gives them scratch memory."""

    def __init__(self, dim: int, fold: nodes.Fold) -> None:
        self.fold = fold
        self._of_states: dict[Node, bool] = {}
        self.scalars, self.position = Scalars(), Region(dim)
        self.results: dict[Node, Expr] = {}  # of operations that work in memory, each in an order of its own
        self.private: dict[Node, bool] = {}  # see `is_private`; a scan enters its arguments
        self._elements: dict[tuple[Node, Element], Expr] = {}
        self._buffers: dict[Node, Expr] = {}  # copies, in row-major order
        self._states: dict[type, Any] = {}

    def state(self, kind: type[T]) -> T:
        """This lowering's one object of a class, in which a family of operations keeps what it needs."""
        if kind not in self._states:
            self._states[kind] = kind()
        return self._states[kind]

    def run(self, outputs: Requests[T]) -> T:
        stack: list[tuple[Any, Requests[Any]]] = [(None, outputs)]
        answer: Any = None
        while stack:
            key, requests = stack[-1]
            try:
                node, at = wanted = requests.send(answer)
            except StopIteration as finished:
                answer = self._elements[key] = finished.value
                stack.pop()
                continue
            if answer := self._elements.get(wanted):
                continue
            if answer := self._leaf(node, at):
                self._elements[wanted] = answer
            else:
                stack.append((wanted, RULES[node.op].element(self, node, at)))
        return answer

    def _leaf(self, node: Node, at: Element) -> Expr | None:
        """An element of a constant, of folded data or of a parameter."""
        scalars = self.scalars
        if node.literal is not None:
            return scalars.literal(node.literal)
        if node.op in (Op.PARAMETER, Op.TUNED):
            address = scalars.affine([(scalars.flatten(at, node.shape), 1)], node.offset)
            return scalars.load(self.position if node.op is Op.PARAMETER else TUNED_VALUES, address)
        if node.varies or node.op in VIEWS:
            return None
        if node.op is Op.DATA and is_fixed(at) and node in node.graph.patterns.values():
            return scalars.literal(node.tensor[cast(tuple[int, ...], at)].item())
        return scalars.table_entry(Kind.DATUM, node, scalars.flatten(at, node.shape))

    def is_private(self, node: Node) -> bool:
        """Whether it is in the step of a scan that one member runs alone."""
        if self.private and node not in self.private:
            for each in ancestors([node], self.private):
                self.private.setdefault(each, any(self.private.get(x) for x in each.inputs))
        return self.private.get(node, False)

    def is_of_states(self, node: Node) -> bool:
        """Whether it follows from the states of a scan whose steps the team shares."""
        for each in ancestors([node], self._of_states):
            if each not in self._of_states:
                own = each.op in (Op.HISTORY, Op.ARGUMENT) and not self.is_private(each)
                self._of_states[each] = own or any(self._of_states[x] for x in each.inputs)
        return self._of_states[node]

    def is_small(self, node: Node) -> bool:
        """Whether every member computes all of it for itself."""
        return node.size <= TINY or self.is_private(node)

    def is_in_memory(self, node: Node) -> bool:
        base = unviewed(node)
        given = not base.varies or base.op in (Op.PARAMETER, Op.TUNED, Op.ARGUMENT)
        return given or RULES[base.op].is_stored(self, base)

    def is_worth_storing(self, node: Node, at: Element) -> bool:
        """Whether it follows from a scan's states, and a loop inside a member's turn asks for it.

        Those states fill memory anyway. Computed in place, each level of a filter would repeat those below.
        """
        return any(variable.depth > 0 for variable in free(*at)) and self.is_of_states(node)

    def repeated(self, node: Node, at: Element) -> Requests[Expr]:
        """An element that a broadcast or a gather may ask for many times."""
        base = unviewed(node)
        atoms = [atom for position in at for atom in Scalars.parts(position)[0]]
        few = not atoms and (self.is_small(node) or RULES[base.op].is_total(self, base))
        once_per_row = any(atom.shared for atom in atoms) and not self.is_worth_storing(node, at)
        if self.is_in_memory(base) or once_per_row or few:
            return (yield node, at)
        return (yield from self.from_memory(node, at))

    def from_memory(self, node: Node, at: Element) -> Requests[Expr]:
        return self.load((yield from self.buffer(node)), self.scalars.flatten(at, node.shape))

    def buffer(self, node: Node) -> Requests[Expr]:
        if node.op is Op.RESHAPE and long_axes(node.shape) == long_axes(node.inputs[0].shape):
            node = node.inputs[0]  # a vector has one copy, as a row and as a column
        if node not in self._buffers:
            self._buffers[node] = yield from self.filled(node, Region(node.size))
        return self._buffers[node]

    def filled(
        self, node: Node, region: Region, offset: int = 0, strides: Sequence[int] = ()
    ) -> Requests[Expr]:
        stores = yield from self.stores(node, region, offset, strides)
        return self.scalars.make(Kind.BUFFER, stores, region=region)

    def refill(self, overwritten: Expr, variables: frozenset[Expr]) -> None:
        """In a scan, a buffer that is overwritten must be filled at every step, even with the same values."""
        variables |= overwritten.free
        for expr in (overwritten, *overwritten.args):
            expr.free |= variables

    def call(self, routine: Routine, overwritten: Expr, *read: Expr) -> Expr:
        self.refill(overwritten, free(*read))
        return self.scalars.make(Kind.ROUTINE, [overwritten, *read], routine, region=overwritten.region)

    def load(self, stored: Expr, address: Index) -> Expr:
        return self.scalars.load(stored.region, address, stored)

    def stores(
        self, node: Node, region: Region, offset: Index, strides: Sequence[int] = ()
    ) -> Requests[list[Expr]]:
        """Write every element of `node`, in row-major order unless `strides` says otherwise."""
        scalars, stores = self.scalars, []
        strides = strides or row_major_strides(node.shape)
        if node.op is Op.CONCAT and node.varies:
            for piece in node.inputs:
                stores += yield from self.stores(piece, region, offset, strides)
                offset = scalars.affine([(offset, 1)], piece.shape[node.axis] * strides[node.axis])
            return stores
        variable, elements = RULES[node.op].iteration(self, node) or self._iteration(node)
        for at in elements:
            value = yield node, at
            address = scalars.affine([*zip(at, strides, strict=True), (offset, 1)])
            stores.append(scalars.store(region, address, value, variable))
        return stores

    def _iteration(self, node: Node) -> Iteration:
        ranges: list[Sequence[Index]] = [range(length) for length in node.shape]
        if self.is_small(node) or RULES[node.op].is_total(self, node):
            return Iteration(None, list(itertools.product(*ranges)))
        longest = max(node.shape)
        most = FEW_TERMS if self.is_of_states(node) else MAX_UNROLLED
        if node.size // longest > min(most, longest // 4 + 1):
            variable = self.scalars.variable(node.size, 0)
            return Iteration(variable, [self.scalars.unflatten(variable, node.shape)])
        ranges[node.shape.index(longest)] = [variable := self.scalars.variable(longest, 0)]
        return Iteration(variable, list(itertools.product(*ranges)))


def require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


class AlongAxis(TensorOperation):
    """An operation whose first attribute is an axis of its first input."""

    def checked(self, attributes: Attributes, count: int, shape: Shape) -> Attributes:
        require(len(attributes) == count, f"it takes {count} attributes")
        require(0 <= attributes[0] < len(shape), f"axis {attributes[0]} is not one of shape {shape}")
        return attributes

    def step_attributes(self, attributes: Attributes, steps: int) -> Attributes:
        axis, *others = attributes
        return (axis + 1, *others)
