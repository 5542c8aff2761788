"""Turns a scan into the least serial work that gives its states, and everything else into tensor operations.

A step is a graph over "argument" leaves. A carry's *history* has its value before each step and after the
last, in the order of the sequences. Given the histories, every other value of a step is computed for all
steps at once, so only the cycles through the carries stay in a loop.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from mixwell_kernels.compiler.graph import Node, ancestors

_HOISTED_PER_CARRY = 2  # a value this many times the carries' size is worth keeping for every step
_ALWAYS_HOISTED = 4


@dataclass(frozen=True)
class Time:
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
        return start.graph.apply("concat", pieces[::-1] if self.reverse else pieces, [0])


@dataclass(frozen=True, eq=False)
class Recurrence:
    """The attribute of a "recurrence" node, whose inputs are the starts, the sequences and `captured`."""

    time: Time
    carries: list[Node]
    entries: list[Node]
    captured: list[Node]  # what the body reads from outside
    body: list[Node]  # what depends on the arguments, inputs first
    following: list[Node]

    def starts(self, inputs: Sequence[Node]) -> Sequence[Node]:
        return inputs[: len(self.carries)]

    def sequences(self, inputs: Sequence[Node]) -> dict[Node, Node]:
        return dict(zip(self.entries, inputs[len(self.carries) :], strict=False))


def histories_of(node: Node) -> list[Node]:
    loop: Recurrence = node.attributes[0]
    return [
        node.graph.node("history", (node,), (place,), (loop.time.steps + 1, *carry.shape))
        for place, carry in enumerate(loop.carries)
    ]


def _rows(history: Node, start: int, count: int) -> Node:
    offset = 0
    for piece in history.inputs if history.op == "concat" and history.attributes == (0,) else ():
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


class Steps:
    """A step's values for all steps at once, with a leading axis of steps."""

    def __init__(self, count: int, arguments: Mapping[Node, Node], since: int | None = None) -> None:
        """No node before number `since` depends on an argument."""
        self.count = count
        self._since = min((x.number for x in arguments), default=0) if since is None else since
        self._lifted: dict[Node, Node | None] = dict(arguments)
        self._histories: dict[Node, list[Node]] = {}

    def learn(self, node: Node, lifted: Node) -> None:
        self._lifted.setdefault(node, lifted)

    def changing(self, node: Node) -> Node | None:
        """None if the node is the same at every step."""
        for each in ancestors([node], self._lifted, self._since):
            if each not in self._lifted:
                self._lifted[each] = self._lift(each) if any(map(self._lifted.get, each.inputs)) else None
        return self._lifted.get(node)

    def all(self, node: Node) -> Node:
        return self.changing(node) or node.broadcast(self.count, *node.shape)

    def _lift(self, node: Node) -> Node:
        op, attributes, count = node.op, node.attributes, self.count
        if op == "recurrence":
            self._histories[node] = self._side_by_side(node)
            return node
        if op == "history":
            return _swapped(self._histories[node.inputs[0]][attributes[0]])
        if op in ("gather", "scatter") and self._lifted.get(node.inputs[1]):
            return self._indexed(node)
        inputs = [self._lifted.get(x) or x.broadcast(count, *x.shape) for x in node.inputs]
        match op:
            case "broadcast":
                (x,) = inputs
                padding = [1] * (len(node.shape) + 1 - len(x.shape))
                return x.reshape(count, *padding, *x.shape[1:]).broadcast(count, *node.shape)
            case "reshape":
                attributes = (count, *attributes)
            case "transpose":
                attributes = (0, *(axis + 1 for axis in attributes))
            case "sum" | "reduce_max":
                attributes = tuple(axis + 1 for axis in attributes)
            case "gather" | "scatter":
                inputs[1], attributes = node.inputs[1], (attributes[0] + 1, *attributes[1:])
            case "slice" | "concat" | "cumsum" | "linear_recurrence":
                attributes = (attributes[0] + 1, *attributes[1:])
        return node.graph.apply(op, inputs, attributes)

    def _indexed(self, node: Node) -> Node:
        """A gather or a scatter with an index for each step, as one along a joint axis."""
        (source, index), axis, count = node.inputs, node.attributes[0], self.count
        places = self.all(index)
        outer, inner = node.shape[:axis], node.shape[axis + 1 :]
        if node.op == "scatter" or self.changing(source):
            size = (node if node.op == "scatter" else source).shape[axis]
            places = places + node.graph.counting(count).reshape(count, 1) * float(size)
            moved = self.all(source).transpose(*range(1, axis + 1), 0, *range(axis + 1, len(node.shape) + 1))
            source = moved.reshape(*outer, count * source.shape[axis], *inner)
        attributes = (axis, count * node.shape[axis]) if node.op == "scatter" else (axis,)
        joint = source.apply(node.op, places.reshape(places.size), attributes=attributes)
        apart = joint.reshape(*outer, count, node.shape[axis], *inner)
        return apart.transpose(axis, *range(axis), *range(axis + 1, len(apart.shape)))

    def _side_by_side(self, node: Node) -> list[Node]:
        """An inner loop runs once, with the states of all the outer steps."""
        loop: Recurrence = node.attributes[0]
        arguments = {x: node.graph.argument(self.count, *x.shape) for x in loop.carries}
        sequences = {}
        for entry, sequence in loop.sequences(node.inputs).items():
            arguments[entry] = node.graph.argument(self.count, *entry.shape)
            sequences[arguments[entry]] = _swapped(self.all(sequence))
        since = loop.carries[0].number
        captured = {x: lifted for x in loop.captured if (lifted := self.changing(x))}
        inner = Steps(self.count, arguments, since)
        inner._lifted |= dict.fromkeys(loop.captured) | captured
        return scan(
            [arguments[x] for x in loop.carries],
            [self.all(x) for x in loop.starts(node.inputs)],
            [inner.all(x) for x in loop.following],
            sequences,
            loop.time,
        ).histories


def _swapped(node: Node) -> Node:
    return node.transpose(1, 0, *range(2, len(node.shape)))


@dataclass(frozen=True)
class Scanned:
    histories: list[Node]
    lasts: list[Node]
    steps: Steps


def scan(
    carries: Sequence[Node],
    starts: Sequence[Node],
    following: Sequence[Node],
    sequences: Mapping[Node, Node],
    time: Time,
) -> Scanned:
    """`carries` and the keys of `sequences` are arguments, and `following` the carries' next values."""
    since = min((x.number for x in (*carries, *sequences)), default=1 << 62)
    steps = Steps(time.steps, sequences, since)
    histories: dict[int, Node] = {}
    lasts: dict[int, Node] = {}
    for cycle in _cycles(carries, following):
        place = cycle[0]
        carry, start = carries[place], starts[place]
        form = _affine_form(following[place], carry) if len(cycle) == 1 else None
        if not time.steps or not carry.size:
            found = [starts[k].broadcast(time.steps + 1, *starts[k].shape) for k in cycle]
        elif form is None:
            own, first, later = ([part[k] for k in cycle] for part in (carries, starts, following))
            found = _serial(own, first, later, steps, time)
        elif form[0] is None:
            found = [time.joined(start, steps.all(form[1]))]
        elif form[0].literal == 1:
            found = [
                time.joined(start, steps.all(form[1])).apply("cumsum", attributes=(0, int(time.reverse)))
            ]
            lasts[place] = start + steps.all(form[1]).sum(0)
        else:
            factors, terms = steps.all(form[0]), time.joined(start, steps.all(form[1]))
            found = [factors.apply("linear_recurrence", terms, attributes=(0, int(time.reverse)))]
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


def _affine_form(value: Node, carry: Node) -> tuple[Node | None, Node] | None:
    """(a, b) if `value` is a * carry + b element by element, with a None where it ignores the carry."""
    graph = carry.graph
    forms = {carry: (graph.constant(1.0, carry.shape), graph.constant(0.0, carry.shape))}
    for node in dependents([value], [carry]):
        inside = [forms[x] for x in node.inputs if x in forms]
        outside = [x for x in node.inputs if x not in forms]
        a, b = inside[0]
        if node.op == "add":
            forms[node] = (a, b + outside[0]) if outside else (a + inside[1][0], b + inside[1][1])
        elif node.op == "mul" and outside:
            forms[node] = a * outside[0], b if b.literal == 0 else b * outside[0]
        elif node.op == "where" and outside == [node.inputs[0]]:
            forms[node] = outside[0].where(a, inside[1][0]), outside[0].where(b, inside[1][1])
        else:
            return None
    return forms.get(value) or (None, value)


def _serial(
    carries: list[Node], starts: list[Node], following: list[Node], steps: Steps, time: Time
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
        if not (lifted := steps.changing(node)):
            continue
        small = node.size <= largest or not lifted.varies or node.op in ("argument", "history")
        if small and node.op != "broadcast":
            hoisted[node] = lifted
        else:
            pending += node.inputs
    # Arguments of its own let each loop's body be lowered apart from all others.
    fresh = {x: graph.argument(*x.shape) for x in (*carries, *hoisted)}
    arguments = list(fresh.values())
    following = _substituted(following, fresh)
    body = dependents(following, arguments)
    inside = {*arguments, *body}
    read = [*following, *(source for node in body for source in node.inputs)]
    captured = list(dict.fromkeys(x for x in read if x not in inside))
    loop = Recurrence(time, arguments[: len(carries)], arguments[len(carries) :], captured, body, following)
    return histories_of(graph.node("recurrence", (*starts, *hoisted.values(), *captured), (loop,), ()))


def _substituted(roots: Sequence[Node], replaced: Mapping[Node, Node]) -> list[Node]:
    made, histories = dict(replaced), {}
    for node in dependents(roots, replaced):
        inputs = [made.get(x, x) for x in node.inputs]
        if node.op == "recurrence":
            loop: Recurrence = node.attributes[0]
            following = _substituted(loop.following, {x: made[x] for x in loop.captured if x in made})
            histories[node] = scan(
                loop.carries, loop.starts(inputs), following, loop.sequences(inputs), loop.time
            ).histories
        elif node.op == "history":
            made[node] = histories[node.inputs[0]][node.attributes[0]]
        else:
            made[node] = node.graph.apply(node.op, inputs, node.attributes)
    return [made.get(root, root) for root in roots]
