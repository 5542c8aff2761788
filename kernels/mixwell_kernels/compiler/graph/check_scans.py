"""Checks the scans of a client's graph as their nodes arrive, and counts the work that they repeat."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum, auto

from mixwell_kernels.compiler import limits
from mixwell_kernels.compiler.graph.nodes import Attributes, Graph, Node
from mixwell_kernels.compiler.graph.recurrence import Time, scan
from mixwell_kernels.errors import InputError, LimitError


class ScanOp(StrEnum):
    """The nodes in which a client states a scan. None of them reaches the server's own graph."""

    CARRY = auto()
    STEP = auto()
    SCAN = auto()
    RESULT = auto()


_ATTRIBUTE_COUNTS = {ScanOp.CARRY: 2, ScanOp.STEP: 1, ScanOp.SCAN: 4, ScanOp.RESULT: 1}


@dataclass(frozen=True)
class Check:
    """An index or a requirement. Inside a scan it must hold at every step, so it waits for the scan's end."""

    node: Node
    number: int  # of the client's node that it belongs to
    limit: int | None = None  # that an index must be below
    name: str = ""  # of a requirement


@dataclass(eq=False)
class Scope:
    """The graph as a whole, or one step of a scan that has not ended."""

    number: int | None = None
    ended: bool = False
    carries: list[Node] = field(default_factory=list)
    starts: list[Node] = field(default_factory=list)
    sequences: dict[Node, Node] = field(default_factory=dict)
    checks: list[Check] = field(default_factory=list)
    outer: set["Scope"] = field(default_factory=set)  # those that its nodes read from
    work: int = 0  # elements computed from parameters
    folded: int = 0  # and from data alone
    serial: int = 0  # operations that run in turn
    largest: int = 0  # elements of one value

    def charge(self, work: int, folded: int, serial: int, largest: int) -> None:
        self.work, self.folded, self.serial = self.work + work, self.folded + folded, self.serial + serial
        self.largest = max(self.largest, largest)
        if self.work > limits.MAX_WORK or self.folded > limits.MAX_FOLDED_ELEMENTS:
            raise LimitError(
                f"the model computes more than the limit of {limits.MAX_WORK:,} elements from parameters, "
                f"or {limits.MAX_FOLDED_ELEMENTS:,} from data alone; use less data or a smaller model"
            )
        if self.serial > limits.MAX_SERIAL_NODES:
            raise LimitError(
                f"the model's scans run more than the limit of {limits.MAX_SERIAL_NODES:,} operations in "
                "turn; use fewer steps, or compute more for all steps at once, outside the scan"
            )
        if self.largest > limits.MAX_NODE_ELEMENTS:
            raise LimitError(
                f"over all its steps, a value in this scan passes the limit of {limits.MAX_NODE_ELEMENTS:,} "
                "elements; use fewer steps or a smaller state"
            )


class Scans:
    """Scans end in the reverse of the order in which they begin. The client's nodes are known by number."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.whole = Scope()
        self._open = [self.whole]
        self._ended: set[int] = set()
        self._scopes: list[Scope] = []  # of each node: the innermost that it depends on
        self._results: dict[int, list[Node]] = {}

    def scope_of(self, inputs: Sequence[int]) -> Scope:
        """The scope of a node with these inputs."""
        if any(number in self._results for number in inputs):
            raise InputError("it reads a `scan` node, which only `result` can")
        scopes = {self._scopes[number] for number in inputs} | {self.whole}
        if any(scope.ended for scope in scopes):
            raise InputError("it reads a value from inside a scan that has ended; return it from the step")
        innermost = max(scopes, key=self._open.index)
        innermost.outer |= scopes - {innermost}
        return innermost

    def record(self, scope: Scope) -> None:
        """Record the next node's scope."""
        self._scopes.append(scope)

    def is_outside(self, number: int) -> bool:
        return self._scopes[number] is self.whole and number not in self._results

    def finish(self) -> None:
        if len(self._open) > 1:
            raise InputError(f"scan {self._open[-1].number} has no `scan` node to end it")

    def add(
        self, op: ScanOp, numbers: Sequence[int], inputs: list[Node], attributes: Attributes
    ) -> tuple[Node, Scope]:
        count, one_input = _ATTRIBUTE_COUNTS[op], op is not ScanOp.SCAN
        if len(attributes) != count or min(attributes) < 0 or (one_input and len(inputs) != 1):
            raise InputError(f"it takes {count} attributes, none negative{' and one input' * one_input}")
        if op is ScanOp.RESULT:
            results = self._results.get(numbers[0], [])
            if attributes[0] >= len(results) or self._scopes[numbers[0]].ended:
                raise InputError(f"its input is not a scan with a result {attributes[0]} that it can read")
            return results[attributes[0]], self._scopes[numbers[0]]
        source, scope = self.scope_of(numbers), self._enter(attributes[0])
        scope.outer |= {source} - {scope}
        if op is ScanOp.SCAN:
            return self._end(scope, inputs, *attributes[1:])
        if source is scope:
            raise InputError("its input is from inside its own scan")
        (x,) = inputs
        if op is ScanOp.STEP:
            if not x.shape:
                raise InputError("a sequence needs a first axis, of steps")
            scope.sequences[argument := self._graph.argument(*x.shape[1:])] = x
            return argument, scope
        if attributes[1] != len(scope.carries):
            raise InputError(f"it is carry {len(scope.carries)} of its scan, not {attributes[1]}")
        if len(scope.carries) == limits.MAX_CARRIES:
            raise LimitError(
                f"a scan may have {limits.MAX_CARRIES} carries; stack some of them into one tensor"
            )
        scope.starts.append(x)
        scope.carries.append(self._graph.argument(*x.shape))
        return scope.carries[-1], scope

    def _enter(self, number: int) -> Scope:
        if number != self._open[-1].number:
            if number in self._ended or any(scope.number == number for scope in self._open):
                raise InputError(f"scan {number} has ended, or a scan inside it has not")
            if len(self._open) > limits.MAX_NESTING:
                raise LimitError(f"scans may be nested {limits.MAX_NESTING} deep; join two of them into one")
            self._open.append(Scope(number))
        return self._open[-1]

    def _end(
        self, scope: Scope, inputs: list[Node], steps: int, count: int, reverse: int
    ) -> tuple[Node, Scope]:
        following, outputs = inputs[count : 2 * count], inputs[2 * count :]
        if count != len(scope.carries) or inputs[:count] != scope.carries or reverse > 1:
            raise InputError("its first inputs must be its carries, in order, and `reverse` 0 or 1")
        if (shapes := [x.shape for x in following]) != (wanted := [x.shape for x in scope.carries]):
            raise InputError(f"its carries have shapes {wanted[:4]}, but their next values {shapes[:4]}")
        if any(x.shape[0] != steps for x in scope.sequences.values()):
            raise InputError(f"it has {steps} steps, and a sequence of another length")
        self._open.pop()
        self._ended.add(scope.number or 0)
        scope.ended = True
        outer = max(scope.outer | {self.whole}, key=self._open.index)
        outer.outer |= scope.outer - {outer}
        largest = max(scope.largest, *(x.size for x in inputs), 1)
        outer.charge(steps * scope.work, steps * scope.folded, steps * (scope.serial or 1), steps * largest)
        scanned = scan(scope.carries, scope.starts, following, scope.sequences, Time(steps, bool(reverse)))
        results = scanned.lasts + [scanned.steps.all(x) for x in outputs]
        outer.checks += [replace(check, node=scanned.steps.all(check.node)) for check in scope.checks]
        self._results[len(self._scopes)] = results
        return self._graph.constant(0.0), outer
