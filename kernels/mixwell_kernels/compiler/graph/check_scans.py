"""Checks the scans of a client's graph as their nodes arrive, and counts the work that they repeat.

The flow of a differential equation is stated as a step is, with the state and the time as its carries.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum, auto

from mixwell_kernels.compiler import limits
from mixwell_kernels.compiler.graph.flow import Equation, solve
from mixwell_kernels.compiler.graph.nodes import Attributes, Fold, Graph, Node, ancestors
from mixwell_kernels.compiler.graph.recurrence import Time, scan
from mixwell_kernels.compiler.graph.system import Method, Solver
from mixwell_kernels.errors import InputError, LimitError


class ScanOp(StrEnum):
    """The nodes in which a client states a scan. None of them reaches the server's own graph."""

    CARRY = auto()
    STEP = auto()
    SCAN = auto()
    RESULT = auto()
    ODE = auto()


_ATTRIBUTE_COUNTS = {ScanOp.CARRY: 2, ScanOp.STEP: 1, ScanOp.SCAN: 4, ScanOp.RESULT: 1, ScanOp.ODE: 3}
_LEAST_RTOL, _LEAST_ATOL = 1e-14, 1e-30  # that float64 steps, and their errors' float32 norms, can meet
_WORK_OF_A_STATE = 1000  # elements, in a usual solve for one state or one of its slopes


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

    def __init__(self, graph: Graph, fold: Fold) -> None:
        self._graph, self._fold = graph, fold
        self._of_data: dict[Node, bool] = {}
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
        count, one_input = _ATTRIBUTE_COUNTS[op], op not in (ScanOp.SCAN, ScanOp.ODE)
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
        if op is ScanOp.ODE:
            return self._solve(scope, inputs, *attributes[1:])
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
        outer = self._close(scope)
        largest = max(scope.largest, *(x.size for x in inputs), 1)
        outer.charge(steps * scope.work, steps * scope.folded, steps * (scope.serial or 1), steps * largest)
        scanned = scan(scope.carries, scope.starts, following, scope.sequences, Time(steps, bool(reverse)))
        results = scanned.lasts + [scanned.steps.all(x) for x in outputs]
        outer.checks += [replace(check, node=scanned.steps.all(check.node)) for check in scope.checks]
        self._results[len(self._scopes)] = results
        return self._graph.constant(0.0), outer

    def _close(self, scope: Scope) -> Scope:
        """Returns the scope that its results belong to."""
        self._open.pop()
        self._ended.add(scope.number or 0)
        scope.ended = True
        outer = max(scope.outer | {self.whole}, key=self._open.index)
        outer.outer |= scope.outer - {outer}
        return outer

    def _solve(self, scope: Scope, inputs: list[Node], method: int, max_steps: int) -> tuple[Node, Scope]:
        if len(inputs) != 7 or inputs[:2] != scope.carries or scope.sequences:
            raise InputError(
                "its inputs must be its two carries, the rates, the times, rtol, atol and max_step"
            )
        (state, time, rates, times), number = inputs[:4], len(self._scopes)
        fits = rates.shape == state.shape and time.shape == times.shape[:-1] == state.shape[: len(time.shape)]
        if not (fits and times.shape and state.size and times.size):
            raise InputError(f"its state, time, rates and times do not fit: {[x.shape for x in inputs[:4]]}")
        if not set(scope.carries).isdisjoint(ancestors([times], since=state.number)):
            raise InputError("its times are from inside its own flow")
        if any(check.limit is not None for check in scope.checks):
            raise InputError("an index in its flow depends on the time or the state; select with `where`")
        equation = Equation(state, time, rates, scope.starts[0], scope.starts[1], times)
        solution = solve(equation, self._solver(inputs[4:], method, max_steps), self._fold, self._is_of_data)
        outer = self._close(scope)
        outer.charge(_WORK_OF_A_STATE * solution.size // times.shape[-1] + solution.size, 0, 0, solution.size)
        advice = f"which may take {max_steps:,} steps and needs finite rates,"
        outer.checks += [
            Check(solution.ordered, number, name="the check that an ODE's times are in order, from t0 on,"),
            Check(solution.solved, number, name=f"the solve of an ODE, {advice}"),
        ]
        return solution.values, outer

    def _solver(self, settings: list[Node], method: int, max_steps: int) -> Solver:
        if any(x.varies or x.shape for x in settings) or method >= len(Method):
            raise InputError("its rtol, atol and max_step must be constant scalars, and its method 0, 1 or 2")
        rtol, atol, max_step = (self._fold(x).item() for x in settings)
        if not (0 <= rtol < 1 and 0 <= atol < math.inf and max_step > 0):
            raise InputError("it needs an rtol from 0 to 1, a finite atol from 0 up, and a max_step above 0")
        if not 0 < max_steps <= limits.MAX_ODE_STEPS:
            raise LimitError(f"its max_steps must be from 1 to the limit of {limits.MAX_ODE_STEPS:,}")
        return Solver(Method(method), max(rtol, _LEAST_RTOL), max(atol, _LEAST_ATOL), max_step, max_steps)

    def _is_of_data(self, node: Node) -> bool:
        """Whether no parameter reaches it. In a scan, the entries of a sequence of data vary all the same."""
        if node.varies and node not in self._of_data:
            sequences = {entry: x for scope in self._open for entry, x in scope.sequences.items()}
            for each in ancestors([node], self._of_data):
                if each.varies and each not in self._of_data:
                    sources = [sequences[each]] if each in sequences else each.inputs
                    self._of_data[each] = bool(sources) and all(map(self._is_of_data, sources))
        return not node.varies or self._of_data[node]
