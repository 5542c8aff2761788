"""Runs a `for` loop in the first of three ways that is right for it.

1. All iterations at once, as lanes. `versions.py` proves afterwards that no iteration needed a graph value
   from an earlier one.
2. As a scan, whose carries `windows.py` finds.
3. One iteration after another. For known values that is only slower; a graph grows with each.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from mixwell.errors import LimitError, ModelError
from mixwell.frontends.stan import syntax as s
from mixwell.frontends.stan.counters import CounterTables, tabulated
from mixwell.frontends.stan.lanes import Frame, Ints, NotVectorizable, Scan
from mixwell.frontends.stan.machine import Machine, Mark
from mixwell.frontends.stan.memory import Variable
from mixwell.frontends.stan.usage import Usage
from mixwell.frontends.stan.versions import Accumulator, Found, NeedsCarry, Versioned, View, Write
from mixwell.frontends.stan.windows import Layout, Window
from mixwell.modeling.graph import Value
from mixwell.modeling.tensors import Tensor, known, lift, reshape

_MOST_RUNS = 6  # of a body, until its counters or its carries are settled
_SHORTEST_SCAN = 9  # steps
_FEW_ITERATIONS = 4  # of known values; they are quicker one after another
_MANY_DRAWS = 512  # with these many lanes, so are more


class _RunAgain(Exception):
    pass


class Loop:
    """A run of a `for` statement. `iterate` runs a loop's body in the machine's frame, given the counter."""

    def __init__(
        self,
        machine: Machine,
        node: s.For,
        usage: Usage,
        first: Ints,
        counts: Ints,
        iterate: Callable[[s.For, Ints], None],
    ) -> None:
        self._machine, self._node, self._usage, self._run_body = machine, node, usage, iterate
        self._base, self._first, self._counts = machine.frame, first, counts
        self.length = int(machine.frame.flat(counts).max()) if counts.size > 1 else int(counts.item())
        self.obstacle = ""  # to running it at once or as a scan
        self.doubtful_error: ModelError | None = None  # met in a run whose reads may have been wrong
        self._unsettled: list[str] = []  # integers that may have kept it from running at once
        self._tables: CounterTables | None = None
        reads = (machine.variables[name] for name in usage.read)
        self.is_known = not machine.graph or (
            not usage.adds_terms and not machine.guard and all(x.is_known() for x in reads)
        )

    def run_together(self, may_scan: bool) -> bool:
        """False if it has to run one iteration after another."""
        machine, usage = self._machine, self._usage
        if self._node.exits:
            self.obstacle = "it has a return"
            return False
        if self.length < 2 or (self.is_known and self.length <= _FEW_ITERATIONS):
            return False
        if machine.root.rank and self._base.size >= _MANY_DRAWS:
            return False
        if usage.is_random and usage.read.intersection(usage.assigned):
            return False  # keeping a run only if its draws let it succeed would bias them
        if self._run_at_once():
            return True
        if self._unsettled and not self.is_known:
            self._tables = tabulated(
                machine, self._node, self._unsettled, self._first, self._counts, self._run_body
            )
            if self._tables and self._run_at_once():
                return True
        if self.is_known or self.length < _SHORTEST_SCAN or not may_scan:
            return False
        if self._base.scan and self.length > max(self._base.scan.steps, 4 * _SHORTEST_SCAN):
            raise NotVectorizable("a longer loop in it recurs too")  # which is then the scan
        return not self._base.scan and self._run_as_scan()

    def _iterate(self, counter: Ints) -> None:
        if self._tables:
            self._tables.assign(self._machine, counter)
        self._run_body(self._node, counter)

    @contextlib.contextmanager
    def _viewing(self, frame: Frame, views: Mapping[str, Variable]) -> Iterator[None]:
        variables = self._machine.variables
        before = {name: variables[name] for name in views}
        variables.update(views)
        try:
            with self._machine.entering(frame):
                yield
        finally:
            variables.update(before)

    def _accumulators(self) -> dict[str, Accumulator]:
        return {name: Accumulator(self._machine.variables[name]) for name in self._usage.summed}

    def _run_at_once(self) -> bool:
        machine, mark = self._machine, self._machine.mark()
        expected: dict[str, list[Write]] = {}
        views: dict[str, Versioned] = {}
        before = math.inf
        try:
            frame, turns = self._base.repeat(self._counts)
            for _ in range(_MOST_RUNS):
                machine.roll_back(mark)
                views = {
                    name: Versioned(
                        machine.variables[name], frame, self._base, machine.reads, expected.get(name, [])
                    )
                    for name in self._usage.assigned
                }
                sums = self._accumulators()
                with self._viewing(frame, views | sums):
                    self._iterate(frame.inherit(self._first, self._base) + turns)
                wrong = [view.wrong_reads() for view in views.values()]
                numbers, values = (sum(counts[kind] for counts in wrong) for kind in range(2))
                if not numbers and not values:
                    results = [(view, *view.last_writes()) for view in views.values()]
                    break
                # A known recurrence gains one iteration in each run, and a counter gains all.
                if not numbers or (before / 2 < numbers < before):
                    raise NotVectorizable("its iterations depend on each other")
                expected, before = {name: view.expectations() for name, view in views.items()}, numbers
            else:
                raise NotVectorizable("its iterations depend on each other")
        except (NotVectorizable, MemoryError) as error:
            self.obstacle = str(error) or "its iterations together have too many elements"
            self._unsettled = [x for x, view in views.items() if view.is_int and view.wrong_reads()[0]]
        except ModelError as error:
            if isinstance(error, LimitError) or not any(view.own_reads() for view in views.values()):
                raise
            self.doubtful_error = error
            self._unsettled = [x for x, view in views.items() if view.is_int and view.own_reads()]
        else:
            self._commit(mark, results, sums)
            return True
        machine.roll_back(mark)
        return False

    def _commit(
        self, mark: Mark, results: Sequence[tuple[View, Ints, Found]], sums: dict[str, Accumulator]
    ) -> None:
        machine, views = self._machine, [view for view, _, _ in results]
        machine.reads[mark.reads :] = [x for x in machine.reads[mark.reads :] if x.view not in views]
        for view, codes, found in results:
            view.commit(codes, found)
        for accumulator in sums.values():
            for addition in accumulator.additions:
                machine.add_up(accumulator.parent, addition)

    def _run_as_scan(self) -> bool:
        machine, mark = self._machine, self._machine.mark()
        # Integers stay known where they can, since they serve as indices.
        layouts: dict[str, Layout | None] = {
            name: None for name in self._usage.assigned if not machine.variables[name].is_int
        }
        expected: dict[str, list[Write]] = {}
        for run in range(2 * _MOST_RUNS):
            try:
                results, sums = self._scan_once(mark, layouts, expected, is_late=run >= _MOST_RUNS - 2)
            except _RunAgain:
                machine.roll_back(mark)
                continue
            except (NotVectorizable, MemoryError) as error:
                self.obstacle = str(error) or "its steps together have too many elements"
            except ModelError as error:
                if isinstance(error, LimitError):
                    raise
                self.doubtful_error = error
            else:
                self._commit(mark, results, sums)
                return True
            break
        machine.roll_back(mark)
        return False

    def _scan_once(
        self, mark: Mark, layouts: dict[str, Layout | None], expected: dict[str, list[Write]], is_late: bool
    ) -> tuple[list[tuple[View, Ints, Found]], dict[str, Accumulator]]:
        """Raises _RunAgain if the run showed that `layouts` or `expected` were wrong, and corrects them."""
        machine, base, graph = self._machine, self._base, self._machine.graph
        assert graph
        scan, variables = Scan(graph, self.length), machine.variables
        frame, turns = base.over_steps(scan, self._counts)
        windows = {
            x: Window(variables[x], frame, base, machine.reads, machine.pool, layouts[x]) for x in layouts
        }
        counters = {
            name: Versioned(variables[name], frame, base, machine.reads, expected.get(name, []))
            for name in self._usage.assigned
            if name not in layouts
        }
        sums = self._accumulators()
        results: list[tuple[View, Ints, Found]] = []
        outputs: dict[int, Value] = {}  # by node

        def step(carries: list[Value], _: list[Value]) -> tuple[list[Tensor], list[Value]]:
            scan.number = graph.definition(carries[0]).attributes[0]
            for window, carry in zip(windows.values(), carries[1:], strict=True):
                window.enter(carry)
            try:
                with self._viewing(frame, windows | counters | sums):
                    self._iterate(frame.inherit(self._first, base) + turns)
            except NeedsCarry as error:
                layouts.update({name: None for name, view in counters.items() if view is error.args[0]})
                raise _RunAgain from None
            self._require_settled(windows, counters, layouts, expected, is_late)
            results.extend((view, *view.last_writes()) for view in (*windows.values(), *counters.values()))
            made = [x for _, _, found in results for x in machine.pool.made_in(scan, found.ids)]
            made += [x.value for x in machine.addends[mark.addends :]]
            made += [x.amount for each in sums.values() for x in each.additions]
            outputs.update({x.node: x for x in made if not known(x)})
            following = [carries[0], *(window.following() for window in windows.values())]
            return following, [x.reshape(n for n in x.shape if n != 1) for x in outputs.values()]

        # The first carry only opens the scan, in case the body has no other.
        starts = [lift(graph, x) for x in (0.0, *(window.start() for window in windows.values()))]
        _, all_steps = graph.scan(step, starts, length=self.length)
        scan.is_open = False
        stacked = dict(zip(outputs, all_steps, strict=True))

        def over_steps(x: Tensor) -> Tensor:
            shape = (self.length, *x.shape[1:])
            return np.broadcast_to(x, shape) if known(x) else reshape(stacked[x.node], shape)

        for addend in machine.addends[mark.addends :]:
            addend.value = over_steps(addend.value)
        for addition in (x for each in sums.values() for x in each.additions):
            addition.amount = over_steps(addition.amount)
        for _, _, found in results:
            own = {x.node: stacked[x.node] for x in machine.pool.made_in(scan, found.ids)}
            found.ids[:] = machine.pool.restacked(found.ids, found.codes % self.length, own)
        return results, sums

    @staticmethod
    def _require_settled(
        windows: dict[str, Window],
        counters: dict[str, Versioned],
        layouts: dict[str, Layout | None],
        expected: dict[str, list[Write]],
        is_late: bool,
    ) -> None:
        unsettled = [name for name, view in counters.items() if any(view.wrong_reads())]
        expected.update({name: view.expectations() for name, view in counters.items()})
        needed = {name: window.needed_layout() for name, window in windows.items()}
        if unsettled or not all(layout.matches(layouts[name]) for name, layout in needed.items()):
            layouts.update(needed | dict.fromkeys(unsettled if is_late else []))
            raise _RunAgain
