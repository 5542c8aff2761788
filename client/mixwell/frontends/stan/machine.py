"""The state of a running block: its lanes, variables and terms, and the ways in which they change."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mixwell.errors import ModelError
from mixwell.frontends.stan import limits
from mixwell.frontends.stan.lanes import Frame, Ints, Mask, NotVectorizable, Ragged
from mixwell.frontends.stan.library import special
from mixwell.frontends.stan.library.algebra import group_sums
from mixwell.frontends.stan.library.arrays import expanded, merged, same_sizes, total
from mixwell.frontends.stan.library.containers import checked_shape
from mixwell.frontends.stan.memory import Cells, Guard, Pool, Store, Variable
from mixwell.frontends.stan.source import Source
from mixwell.frontends.stan.syntax import shown
from mixwell.frontends.stan.versions import Accumulator, Addition, Read, Versioned
from mixwell.modeling.graph import Graph
from mixwell.modeling.positions import Shape
from mixwell.modeling.refusals import Unsupported
from mixwell.modeling.tensors import Tensor, broadcast, flatten, known, reshape, where
from mixwell.v1 import graph_pb2

Action = Callable[[], bool]  # returns whether all of its lanes have left by a jump
_MOST_CHOICES = 256  # in a scan, a sum by index compares with every element


@dataclass
class Addend:
    """A term of the density, or a requirement."""

    name: str  # of the variable whose distribution it is, if there is one
    value: Tensor
    role: graph_pb2.TermRole
    source: str


def nan_where_failed(x: Tensor, checks: Iterable[Addend]) -> Tensor:
    """NaN throughout, unless all these requirements hold."""
    for check in checks:
        x = where(total(where(check.value, 0.0, 1.0), check.value.ndim) > 0, math.nan, x)
    return x


class Failure(NamedTuple):
    """Draws for which Stan would have thrown."""

    draws: Ints
    message: str
    is_form: bool = False  # from `Call.require_form`


class Mark(NamedTuple):
    addends: int
    reads: int
    failures: int


class Machine:
    """With `draws`, that is the number of lanes, and a check that fails spoils only its own."""

    def __init__(
        self, source: Source, graph: Graph | None, random: np.random.Generator, draws: int = 0
    ) -> None:
        self.source, self.graph, self.random = source, graph, random
        self.root = self.frame = Frame((draws,) if draws else ())
        self.guard: Guard | None = None
        self.pool = Pool(has_draws=draws > 0)
        self.variables: dict[str, Variable] = {}  # of the current function
        self.counters: list[tuple[str, Frame, Ints]] = []  # of the loops that are running, for messages
        self.addends: list[Addend] = []
        self.reads: list[Read] = []
        self.failures: list[Failure] = []
        self.tolerates_failures = False
        self.has_unchecked_forms = False  # whether `Call.require_form` was given a graph value
        self.most_statements = limits.MAX_STATEMENTS * (10 if draws else 1)
        self.most_work = limits.MAX_WORK  # elements, in each draw
        self.at = 0  # in the source
        self._statements = self._work = 0

    def error(self, problem: str) -> ModelError:
        return self.source.error(self.at, problem)

    def count_statement(self) -> None:
        self._statements += 1
        if self._statements > self.most_statements:
            raise self.too_many_statements()

    def too_many_statements(self) -> ModelError:
        return self.source.limit(
            self.at,
            f"the block runs more than the limit of {self.most_statements:,} statements one after another; "
            "check that each loop ends, or compute this beforehand and pass it as data",
        )

    def count_work(self, elements: int) -> None:
        self._work += elements
        if self._work > self.most_work * self.root.size:
            raise self.source.limit(
                self.at,
                f"the block computes more than the limit of {self.most_work:,} elements; compute this "
                "beforehand and pass it as data",
            )

    def mark(self) -> Mark:
        return Mark(len(self.addends), len(self.reads), len(self.failures))

    def roll_back(self, mark: Mark) -> None:
        del self.addends[mark.addends :], self.reads[mark.reads :], self.failures[mark.failures :]

    @contextlib.contextmanager
    def entering(self, frame: Frame, guard: Guard | None = None) -> Iterator[None]:
        before = self.frame, self.guard
        self.frame, self.guard = frame, guard or self.guard
        try:
            yield
        finally:
            self.frame, self.guard = before

    def branch(self, condition: Tensor, chosen: Action, otherwise: Action | None = None) -> bool:
        """A known condition divides the lanes. Under any other both actions run, each with a guard."""
        frame = self.frame
        if known(condition) and condition.size == 1:
            return chosen() if condition.item() else bool(otherwise and otherwise())
        all_left = True
        for action, taken in (
            (chosen, special.named("ne")(condition, 0)),
            (otherwise, special.negation(condition)),
        ):
            inner = frame.where(taken) if known(taken) else frame
            if inner and action:
                guard = None if known(taken) else Guard(frame, special.all_of(self.guarded(), taken))
                with self.entering(inner, guard):
                    all_left &= action()
            elif inner:
                all_left = False
        return all_left

    def guarded(self) -> Tensor:
        return self.frame.inherit(self.guard.condition, self.guard.frame) if self.guard else special.TRUE

    def where_active(self, x: Tensor, harmless: Tensor) -> Tensor:
        """`harmless` takes the place of `x` in lanes that do not run."""
        harmless = np.reshape(harmless, (1,) * (x.ndim - np.ndim(harmless)) + np.shape(harmless))
        for condition in self.frame.valid, self.guard and self.guarded():
            x = x if condition is None else self.frame.select(condition, x, harmless)
        return x

    def require(self, condition: Tensor, rule: str, value: Tensor = None, name: str = "") -> None:
        """`name` is that of `value`, if it has one."""
        if known(condition):
            if (condition := np.asarray(condition, bool)).all():
                return
            frame = self.frame
            wrong = ~(condition if condition.ndim >= frame.rank else frame.constant(condition))
            wrong = wrong if frame.valid is None else wrong & expanded(frame.valid, wrong.ndim - frame.rank)
            if not wrong.any():
                return
            if not self.guard:
                return self._fail(wrong, rule, value, name)
            condition = ~wrong
        held, role = self.where_active(condition, True), graph_pb2.TERM_ROLE_REQUIREMENT
        self.addends.append(Addend(f"the check that {rule}", held, role, self.source.line(self.at)))
        return None

    def _fail(self, wrong: Mask, rule: str, value: Tensor, name: str) -> None:
        frame, first = self.frame, np.unravel_index(wrong.argmax(), wrong.shape)

        def at_first(x: Any) -> Any:
            return x[tuple(min(at, n - 1) for at, n in zip(first, x.shape, strict=False))]

        if value is not None and known(value) and np.ndim(value) == wrong.ndim:
            index = (
                [int(at) + 1 for at in first[frame.rank :]]
                if np.size(value) > math.prod(value.shape[: frame.rank]) or name
                else []
            )
            subject = f"{name}{index or ''}" if name else f"its element {index}" if index else "it"
            rule += f", but {subject} is {at_first(value):.12g}".replace("is nan", "is NaN")
            rule += ", which is the value of an integer that was never assigned" * bool(
                at_first(value) == -(2**31)
            )
        counters = [
            f"{shown(n)} = {at_first(frame.inherit(x, own))}" for n, own, x in self.counters if shown(n)
        ]
        message = rule + f" (where {', '.join(counters)})" * bool(counters)
        if not self.tolerates_failures:
            raise Unsupported(message)
        lanes = frame.flat(merged(wrong, wrong.ndim - frame.rank).any(-1))
        self.failures.append(
            Failure(frame.flat(frame.ids(self.root))[lanes], self.source.describe(self.at, message))
        )

    def add_term(self, name: str, value: Tensor, role: graph_pb2.TermRole) -> None:
        if value.size:
            active = self.where_active(value, 0.0)
            name = name if active is value else ""  # the zeros are not observations
            self.addends.append(Addend(name, self.frame.filled(active), role, self.source.line(self.at)))

    def new_store(
        self, shape: Shape, is_int: bool, whole: Tensor = None, lengths: Ints | None = None
    ) -> Store:
        if whole is None:
            checked_shape(self.frame.size, *shape)
        return Store(self.pool, self.frame, shape, is_int, self.guard, whole, lengths)

    def store_of(self, value: Tensor | Ragged, is_int: bool, padding: float | None = None) -> Store:
        """With `padding`, a ragged container becomes one of the greatest length."""
        if not isinstance(value, Ragged):
            return self.new_store(value.shape[self.frame.rank :], is_int, value)
        shape = (int(self.frame.flat(value.lengths).max()), *value.elements.shape[value.frame.rank :])
        store = self.new_store(shape, is_int, lengths=value.lengths if padding is None else None)
        if padding is not None:
            store.assign(self.frame.constant(np.full(shape, padding)))
        self.write_leading(store, value)
        return store

    def write_leading(self, variable: Variable, value: Tensor | Ragged) -> None:
        """To as many of the variable's first elements or rows as the value has."""
        if isinstance(value, Ragged):
            row = np.arange(math.prod(variable.shape[1:])).reshape(variable.shape[1:])
            with self.entering(value.frame):
                self.write(variable, expanded(value.turns, row.ndim) * row.size + row, value.elements)
        else:
            own = value.shape[self.frame.rank :]
            self.write(variable, self.frame.constant(np.arange(math.prod(own)).reshape(own)), value)

    def read(self, variable: Variable, places: Ints) -> Tensor:
        frame, own = self.frame, places.ndim - self.frame.rank
        if not places.size:
            return np.zeros(places.shape, variable.dtype)
        wanted = None if frame.valid is None else expanded(frame.valid, own)
        lanes = expanded(frame.ids(variable.frame), own)
        checked_shape(*np.broadcast_shapes(lanes.shape, places.shape))
        return self.pool.tensor(variable.read(lanes, places, wanted), frame.rank, frame.scan, wanted)

    def write(self, variable: Variable, places: Ints, value: Tensor) -> None:
        frame = self.frame
        same_sizes(places.shape[frame.rank :], value.shape[frame.rank :])
        if not places.size:
            return
        if self.guard is not variable.guard:
            value = frame.select(self.guarded(), value, self.read(variable, places))
        values, ids = self.pool.cells(value if known(value) else frame.zeroed(value), frame.scan)
        lanes, places, values, *rest = self._flat(variable, places, values, *([] if ids is None else [ids]))
        variable.write(lanes, places, Cells(values, *rest))

    def _flat(self, variable: Variable, places: Ints, *tables: Any) -> list[Any]:
        """The variable's lanes, the places and the tables, with an entry for each element of valid lanes."""
        frame, own = self.frame, places.shape[self.frame.rank :]
        shape = checked_shape(*frame.shape, *own)
        full = [
            np.broadcast_to(x, shape)
            for x in (expanded(frame.ids(variable.frame), len(own)), places, *tables)
        ]
        return [
            (x if frame.valid is None else x[np.broadcast_to(frame.valid, frame.shape)]).ravel() for x in full
        ]

    def increase(self, variable: Variable, places: Ints, amount: Tensor) -> None:
        """No two lanes have the same place in one lane of the variable, unless it takes sums in any order."""
        frame = self.frame
        if amount.ndim == frame.rank:
            amount = broadcast(
                expanded(amount, places.ndim - frame.rank), amount.shape + places.shape[frame.rank :]
            )
        same_sizes(places.shape[frame.rank :], amount.shape[frame.rank :])
        if not places.size:
            return
        if isinstance(variable, Accumulator):
            variable.additions.append(Addition(frame, places, self.where_active(amount, 0)))
        elif self._takes_sums(variable, amount):
            variable.add(*self._flat(variable, places, amount))
        else:
            old, amount = frame.mixed(self.read(variable, places), amount)
            self.write(variable, places, old + amount)

    def _takes_sums(self, variable: Variable, amount: Tensor) -> bool:
        is_counter = isinstance(variable, Versioned) and variable.is_int and variable.is_known()
        return is_counter and known(amount) and self.guard is variable.guard

    def add_up(self, variable: Variable, addition: Addition) -> None:
        """What a loop in the current frame has added to a variable."""
        base, (frame, places, amount) = self.frame, vars(addition).values()
        if isinstance(variable, Accumulator):
            variable.additions.append(addition)
            return
        own = places.shape[frame.rank :]
        lanes, rows = frame.flat(frame.ids(base)), np.broadcast_to(places, frame.shape + own)
        rows = (
            rows.reshape(frame.size, *own)
            if frame.valid is None
            else rows[np.broadcast_to(frame.valid, frame.shape)]
        )
        keys = expanded(lanes, len(own)) * variable.size + rows
        distinct, groups = np.unique(keys.ravel(), return_inverse=True)
        common = np.zeros((base.size, *own), np.int64)  # the places of one iteration in each lane
        common[lanes] = rows
        if (common[lanes] == rows).all() and (reached := base.where(frame.reached(base))):
            sums = reached.inherit(frame.total(amount, base), base)
            with self.entering(reached):
                self.increase(variable, reached.inherit(common.reshape(base.shape + own), base), sums)
        elif len(distinct) == keys.size or self._takes_sums(variable, amount):
            with self.entering(frame):
                self.increase(variable, places, amount)
        elif base.scan:
            self._add_up_by_comparison(variable, addition)
        else:
            amounts = reshape(frame.filled(amount), (frame.size, *own))
            if frame.valid is not None:
                amounts = amounts.take(np.flatnonzero(np.broadcast_to(frame.valid, frame.shape)), 0)
            with self.entering(base.choose(distinct // variable.size)):
                self.increase(
                    variable, distinct % variable.size, group_sums(flatten(amounts), groups, len(distinct), 0)
                )

    def _add_up_by_comparison(self, variable: Variable, addition: Addition) -> None:
        frame, own = addition.frame, addition.places.ndim - addition.frame.rank
        if len(targets := np.unique(addition.places)) > _MOST_CHOICES:
            raise NotVectorizable("a loop in it sums into too many elements")
        hits = expanded(merged(addition.places, own)) == targets
        hits, amounts = frame.mixed(hits, expanded(merged(addition.amount, own)))
        sums = where(hits, amounts, 0).sum(-2)
        self.increase(variable, self.frame.constant(targets), frame.total(sums, self.frame))
