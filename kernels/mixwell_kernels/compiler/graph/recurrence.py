"""Turns a scan into the least serial work that gives its states, and everything else into tensor operations.

A step is a graph over ARGUMENT leaves. A carry's *history* has its value before each step and after the
last, in the order of the sequences. Given the histories, every other value of a step is computed for all
steps at once, so only the cycles through the carries stay in a loop. Carries are grouped by the cycles
among them, and each group takes the cheapest form that fits:

- A carry that no parameter reaches is folded as data, so it can be an index.
- One that ignores its last value, or adds to it, is a shift, or a running sum.
- One that is `a * carry + b` element by element, as GARCH's variance and any scalar's adjoint are, is a
  linear recurrence, which the members of a team run in chunks.
- Any other group is a loop; see ops/scans.py.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mixwell_kernels.compiler.graph.nodes import OPERATIONS, Node, ancestors
from mixwell_kernels.compiler.graph.op import Op

_HOISTED_PER_CARRY = 2  # a value this many times the carries' size is worth keeping for every step
_ALWAYS_HOISTED = 4  # elements


@dataclass(frozen=True)
class Time:
    """A scan's length and direction, which say where a step's states lie in a history."""

    steps: int
    reverse: bool

    def before(self, history: Node) -> Node:
        """The state that each step starts from."""
        return _rows(history, int(self.reverse), self.steps)

    def after(self, history: Node) -> Node:
        return _rows(history, int(not self.reverse), self.steps)

    def first(self, history: Node) -> Node:
        return _rows(history, self.steps * self.reverse, 1).reshape(*history.shape[1:])

    def last(self, history: Node) -> Node:
        return self.backwards().first(history)

    def backwards(self) -> "Time":
        return Time(self.steps, not self.reverse)

    def joined(self, start: Node, after: Node) -> Node:
        pieces = [start.reshape(1, *start.shape), after]
        return start.graph.apply(Op.CONCAT, pieces[::-1] if self.reverse else pieces, [0])


@dataclass(frozen=True, eq=False)
class Recurrence:
    """The attribute of a RECURRENCE node, whose inputs are the starts, the sequences and `captured`."""

    time: Time
    carries: list[Node]
    entries: list[Node]  # of the sequences, at one step
    captured: list[Node]  # what the body reads from outside
    body: list[Node]  # what depends on the arguments, inputs first
    following: list[Node]  # the carries' next values

    def starts(self, inputs: Sequence[Node]) -> Sequence[Node]:
        return inputs[: len(self.carries)]

    def sequences(self, inputs: Sequence[Node]) -> dict[Node, Node]:
        return dict(zip(self.entries, inputs[len(self.carries) :], strict=False))


def histories_of(node: Node) -> list[Node]:
    loop: Recurrence = node.attributes[0]
    return [
        node.graph.node(Op.HISTORY, (node,), (place,), (loop.time.steps + 1, *carry.shape))
        for place, carry in enumerate(loop.carries)
    ]


def _rows(history: Node, start: int, count: int) -> Node:
    offset = 0
    for piece in history.inputs if history.op is Op.CONCAT and history.attributes == (0,) else ():
        if offset <= start <= offset + piece.shape[0] - count:
            return piece.slice(0, start - offset, start - offset + count)
        offset += piece.shape[0]
    return history.slice(0, start, start + count)


def dependents(roots: Iterable[Node], sources: Iterable[Node]) -> list[Node]:
    """What lies between the sources and the roots, inputs first. Includes roots, and not sources."""
    found = set(sources)
    between = []
    for node in ancestors(roots, since=min((source.number for source in found), default=0)):
        if node not in found and not found.isdisjoint(node.inputs):
            found.add(node)
            between.append(node)
    return between


class AllSteps:
    """A step's values for all steps at once, with a leading axis of steps."""

    def __init__(self, count: int, arguments: Mapping[Node, Node | None], since: int | None = None) -> None:
        """No node before number `since` depends on an argument."""
        self.count = count
        self._since = min((x.number for x in arguments), default=0) if since is None else since
        self._stacked: dict[Node, Node | None] = dict(arguments)

    def learn(self, node: Node, stacked: Node) -> None:
        self._stacked.setdefault(node, stacked)

    def changing(self, node: Node) -> Node | None:
        """None if the node is the same at every step."""
        for each in ancestors([node], self._stacked, self._since):
            if each not in self._stacked:
                inputs, rule = [self._stacked.get(x) for x in each.inputs], OPERATIONS[each.op].over_steps
                self._stacked[each] = rule(each, inputs, self.count) if any(inputs) else None
        return self._stacked.get(node)

    def all(self, node: Node) -> Node:
        return self.changing(node) or node.broadcast(self.count, *node.shape)


@dataclass(frozen=True)
class Scanned:
    histories: list[Node]
    lasts: list[Node]
    steps: AllSteps


def scan(
    carries: Sequence[Node],
    starts: Sequence[Node],
    following: Sequence[Node],
    sequences: Mapping[Node, Node],
    time: Time,
) -> Scanned:
    """`carries` and the keys of `sequences` are arguments, and `following` the carries' next values."""
    since = min((x.number for x in (*carries, *sequences)), default=1 << 62)
    steps, along = AllSteps(time.steps, sequences, since), (0, int(time.reverse))
    histories: dict[int, Node] = {}
    lasts: dict[int, Node] = {}
    for cycle in _cycles(carries, following):
        place = cycle[0]
        carry, start = carries[place], starts[place]
        form = affine_form(following[place], carry) if len(cycle) == 1 else None
        if not time.steps or not carry.size:
            found = [starts[k].broadcast(time.steps + 1, *starts[k].shape) for k in cycle]
        elif form is None:
            own, first, later = ([part[k] for k in cycle] for part in (carries, starts, following))
            found = _serial(own, first, later, steps, time)
        elif form.factor is None:
            found = [time.joined(start, steps.all(form.term))]
        elif form.factor.literal == 1:
            found = [time.joined(start, steps.all(form.term)).apply(Op.CUMSUM, attributes=along)]
            lasts[place] = start + steps.all(form.term).sum(0)
        else:
            factors, terms = steps.all(form.factor), time.joined(start, steps.all(form.term))
            found = [factors.apply(Op.LINEAR_RECURRENCE, terms, attributes=along)]
        for k, history in zip(cycle, found, strict=True):
            histories[k] = history
            steps.learn(carries[k], time.before(history))
        for k, history in zip(cycle, found, strict=True):
            if dependents([following[k]], [carries[each] for each in cycle]):
                steps.learn(following[k], time.after(history))
    ordered = [histories[k] for k in range(len(carries))]
    return Scanned(ordered, [lasts.get(k) or time.last(x) for k, x in enumerate(ordered)], steps)


def _cycles(carries: Sequence[Node], following: Sequence[Node]) -> list[list[int]]:
    """Groups of carries that depend on each other, each after the groups that it reads."""
    masks = {carry: 1 << place for place, carry in enumerate(carries)}
    for node in dependents(following, carries):
        masks[node] = 0
        for source in node.inputs:
            masks[node] |= masks.get(source, 0)
    reach = [masks.get(x, 0) | 1 << place for place, x in enumerate(following)]
    for through in range(len(reach)):
        reach = [mask | reach[through] if mask >> through & 1 else mask for mask in reach]
    groups = sorted(dict.fromkeys(reach), key=int.bit_count)
    return [[place for place, mask in enumerate(reach) if mask == group] for group in groups]


class Affine(NamedTuple):
    factor: Node | None  # None where the carry is ignored
    term: Node


def affine_form(value: Node, carry: Node) -> Affine | None:
    """`value` as factor * carry + term, element by element, if it has that form."""
    graph = carry.graph
    forms = {carry: (graph.constant(1.0, carry.shape), graph.constant(0.0, carry.shape))}
    for node in dependents([value], [carry]):
        inside = [forms[x] for x in node.inputs if x in forms]
        outside = [x for x in node.inputs if x not in forms]
        (a, b), (other_a, other_b) = inside[0], inside[-1]
        if node.op is Op.ADD:
            forms[node] = (a, b + outside[0]) if outside else (a + other_a, b + other_b)
        elif node.op is Op.MUL and outside:
            forms[node] = a * outside[0], b if b.literal == 0 else b * outside[0]
        elif node.op is Op.WHERE and outside == [node.inputs[0]]:
            forms[node] = outside[0].where(a, other_a), outside[0].where(b, other_b)
        else:
            return None
    return Affine(*forms.get(value, (None, value)))


def _serial(
    carries: list[Node], starts: list[Node], following: list[Node], steps: AllSteps, time: Time
) -> list[Node]:
    """The histories of one cycle. What needs none of its carries is computed beforehand, for all steps."""
    graph = carries[0].graph
    cyclic = {*carries, *dependents(following, carries)}
    largest = max(_ALWAYS_HOISTED, _HOISTED_PER_CARRY * sum(carry.size for carry in carries))
    hoisted: dict[Node, Node] = {}
    pending = [source for node in sorted(cyclic, key=lambda x: x.number) for source in node.inputs]
    seen = set(cyclic)
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        if not (stacked := steps.changing(node)):
            continue
        small = node.size <= largest or not stacked.varies or node.op in (Op.ARGUMENT, Op.HISTORY)
        if small and node.op is not Op.BROADCAST:
            hoisted[node] = stacked
        else:
            pending += node.inputs
    # Arguments of its own let each loop's body be lowered apart from all others.
    fresh = {x: graph.argument(*x.shape) for x in (*carries, *hoisted)}
    arguments = list(fresh.values())
    following = substituted(following, fresh)
    body = dependents(following, arguments)
    inside = {*arguments, *body}
    read = [*following, *(source for node in body for source in node.inputs)]
    captured = list(dict.fromkeys(x for x in read if x not in inside))
    loop = Recurrence(time, arguments[: len(carries)], arguments[len(carries) :], captured, body, following)
    return histories_of(graph.node(Op.RECURRENCE, (*starts, *hoisted.values(), *captured), (loop,), ()))


def substituted(roots: Sequence[Node], replaced: Mapping[Node, Node]) -> list[Node]:
    """The roots, with some of their ancestors replaced."""
    made, histories = dict(replaced), {}
    for node in dependents(roots, replaced):
        inputs = [made.get(x, x) for x in node.inputs]
        if node.op is Op.RECURRENCE:
            loop: Recurrence = node.attributes[0]
            following = substituted(loop.following, {x: made[x] for x in loop.captured if x in made})
            again = scan(loop.carries, loop.starts(inputs), following, loop.sequences(inputs), loop.time)
            histories[node] = again.histories
        elif node.op is Op.HISTORY:
            made[node] = histories[node.inputs[0]][node.attributes[0]]
        else:
            made[node] = node.graph.apply(node.op, inputs, node.attributes)
    return [made.get(root, root) for root in roots]
