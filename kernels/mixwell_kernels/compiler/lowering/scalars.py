"""Scalar expressions over loop variables. Equal expressions are one object, which is what fuses work."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import Any, NamedTuple

from mixwell_kernels.compiler import limits
from mixwell_kernels.compiler.graph.deadline import CHECK_PERIOD, check_deadline
from mixwell_kernels.compiler.graph.nodes import Node
from mixwell_kernels.compiler.graph.op import CHOICES, Op
from mixwell_kernels.errors import LimitError
from mixwell_kernels.runtime.loaded import LoadedWriter


class Kind(IntEnum):
    """What an expression is, if it is not an elementwise `Op`. After a semicolon: its `detail`."""

    LITERAL = auto()  # a number in the code; its value
    DATUM = auto()  # an element of folded data; a TableEntry
    LOAD = auto()  # from scratch memory; the address, or None if that is the last argument
    REDUCE = auto()  # over a loop in one member; Op.ADD or Op.MAXIMUM
    TOTAL = auto()  # over a loop that the team shares; likewise
    CARRY = auto()  # a register that holds an element of a scan's state
    VARIABLE = auto()  # of a loop
    AFFINE = auto()  # of integers; an Affine
    QUOTIENT = auto()  # of an integer; the divisor
    REMAINDER = auto()  # likewise
    LOOKUP = auto()  # an element of an index tensor; a TableEntry
    STORE = auto()  # to scratch memory; as for LOAD
    BUFFER = auto()  # a region whose stores are all done
    GROUP_SUMS = auto()  # into a region; a Grouping
    ROUTINE = auto()  # a call; the Routine
    SCAN = auto()  # a scan's loop; pairs of a CARRY and its next value


INTEGERS = frozenset([Kind.VARIABLE, Kind.AFFINE, Kind.QUOTIENT, Kind.REMAINDER, Kind.LOOKUP])
EFFECTS = frozenset([Kind.STORE, Kind.BUFFER, Kind.GROUP_SUMS, Kind.ROUTINE, Kind.SCAN])


@dataclass(eq=False)
class Region:
    """A piece of a team's scratch memory."""

    size: int


_NO_REGION = Region(0)
TUNED_VALUES = Region(0)  # not in scratch memory: they open the table of constants


class SolverRecord:
    """Stands for the address of the `ode::Record` in the table of indices."""


SOLVER_RECORD = SolverRecord()


class Spare(NamedTuple):
    """Memory that a routine needs only while it runs."""

    reals: int = 0
    per_member: int = 0


class Operand(NamedTuple):
    """A stack of matrices in memory, with its strides. `Matrices` in products.cuh."""

    source: Region | Node  # a node is data
    offset: "Index"
    matrix: int
    row: int
    column: int


@dataclass(frozen=True, eq=False)
class Routine:
    """A C++ function that the whole team calls. Its result is in its first region."""

    name: str
    template: Sequence[int]  # its template arguments
    arguments: tuple[Region | Spare | Operand | SolverRecord | int, ...]
    instructions: Callable[[int], float]  # of one member, in a team of this size
    header: str
    definitions: Callable[[int, bool, LoadedWriter], str] | None = (
        None  # C++, for a team and whether on a GPU
    )


class Affine(NamedTuple):
    factors: tuple[int, ...]  # of the arguments
    offset: int


class TableEntry(NamedTuple):
    node: Node
    flat: "Index"


class Grouping(NamedTuple):
    labels: Node  # each row's group
    groups: int


@dataclass(eq=False, repr=False, slots=True)
class Expr:
    number: int  # arguments have smaller numbers
    op: Op | Kind
    args: tuple["Expr", ...]
    detail: Any
    free: frozenset["Expr"]  # the loop variables that it depends on
    loop: "Expr | None"  # the variable that it binds
    region: Region  # that it reads or writes
    bounds: tuple[int, int] = (0, 0)  # of an integer, inclusive
    depth: int = 0  # of a variable's loop: 0 if the team shares it, more inside that, negative for a scan
    shared: bool = False  # it is a variable of depth 0

    def __lt__(self, other: "Expr") -> bool:
        return self.number < other.number

    @property
    def extent(self) -> int:
        """Of a variable."""
        return self.bounds[1] + 1


Index = int | Expr


def bounds(index: Index) -> tuple[int, int]:
    return (index, index) if isinstance(index, int) else index.bounds


def free(*indices: Index) -> frozenset[Expr]:
    return frozenset().union(*(index.free for index in indices if isinstance(index, Expr)))


class Scalars:
    """Makes expressions. Factors that no loop changes move outwards, to be applied once after a sum."""

    def __init__(self) -> None:
        self._made: dict[tuple[Any, ...], Expr] = {}
        self.zero, self.one = self.literal(0.0), self.literal(1.0)

    def make(
        self,
        op: Op | Kind,
        args: Sequence[Expr] = (),
        detail: Any = None,
        loop: Expr | None = None,
        region: Region = _NO_REGION,
    ) -> Expr:
        args = tuple(args)
        key = op, args, repr(detail) if isinstance(detail, float) else detail, loop, region
        if expr := self._made.get(key):
            return expr
        if len(self._made) >= limits.MAX_EXPRESSIONS:
            raise LimitError(
                f"the model unrolls to more than the limit of {limits.MAX_EXPRESSIONS:,} scalar operations; "
                "replace Python loops with tensor operations, or with mixwell.scan"
            )
        if not len(self._made) % CHECK_PERIOD:
            check_deadline()
        expr = self._made[key] = Expr(len(self._made), op, args, detail, free(*args) - {loop}, loop, region)
        return expr

    @staticmethod
    def parts(index: Index) -> tuple[dict[Expr, int], int]:
        """The factor of each atom of an affine index, and its offset."""
        if isinstance(index, int):
            return {}, index
        if index.op is Kind.AFFINE:
            return dict(zip(index.args, index.detail.factors, strict=True)), index.detail.offset
        return {index: 1}, 0

    def variable(self, extent: int, depth: int) -> Expr:
        """Loops of one extent and depth have one variable, and fuse."""
        variable = self.make(Kind.VARIABLE, detail=(extent, depth))
        variable.free, variable.bounds = frozenset([variable]), (0, extent - 1)
        variable.depth, variable.shared = depth, depth == 0
        return variable

    def serial_variable(self, extent: int) -> Expr:
        """Of a scan. Its depth is negative, and its own: scans never fuse."""
        return self.variable(extent, -len(self._made))

    def affine(self, terms: Sequence[tuple[Index, int]], offset: int = 0) -> Index:
        factors: dict[Expr, int] = {}
        for index, factor in terms:
            parts, constant = self.parts(index)
            offset += factor * constant
            for atom, inner in parts.items():
                factors[atom] = factors.get(atom, 0) + factor * inner
        atoms = sorted(atom for atom in factors if factors[atom])
        for rest in (atom for atom in atoms if atom.op is Kind.REMAINDER):
            quotient = self.make(Kind.QUOTIENT, rest.args, rest.detail)
            if factors.get(quotient) == rest.detail * factors[rest]:  # together they are the dividend again
                others = [(atom, factors[atom]) for atom in atoms if atom not in (rest, quotient)]
                return self.affine([*others, (rest.args[0], factors[rest])], offset)
        if not atoms:
            return offset
        if len(atoms) == 1 and factors[atoms[0]] == 1 and not offset:
            return atoms[0]
        result = self.make(Kind.AFFINE, atoms, Affine(tuple(factors[atom] for atom in atoms), offset))
        ends = [sorted(factors[atom] * end for end in atom.bounds) for atom in atoms]
        result.bounds = offset + sum(low for low, _ in ends), offset + sum(high for _, high in ends)
        return result

    def divide(self, index: Index, divisor: int) -> tuple[Index, Index]:
        """Quotient and remainder of an index that is never negative."""
        parts, offset = self.parts(index)
        multiples = [(a, f // divisor) for a, f in parts.items() if f % divisor == 0]
        whole = self.affine(multiples, offset // divisor)
        rest = self.affine([(a, f) for a, f in parts.items() if f % divisor], offset % divisor)
        if bounds(rest)[0] < 0:
            whole, rest = 0, index
        elif bounds(rest)[1] < divisor:
            return whole, rest
        assert isinstance(rest, Expr)
        quotient, remainder = (self.make(kind, [rest], divisor) for kind in (Kind.QUOTIENT, Kind.REMAINDER))
        quotient.bounds, remainder.bounds = (0, rest.bounds[1] // divisor), (0, divisor - 1)
        return self.affine([(whole, 1), (quotient, 1)]), remainder

    def flatten(self, index: Sequence[Index], shape: Sequence[int]) -> Index:
        terms, stride = [], 1
        for position, length in zip(reversed(index), reversed(shape), strict=True):
            terms.append((position, stride))
            stride *= length
        return self.affine(terms)

    def unflatten(self, flat: Index, shape: Sequence[int]) -> tuple[Index, ...]:
        index: list[Index] = [0] * len(shape)
        axes = [axis for axis, length in enumerate(shape) if length > 1]
        for axis in reversed(axes[1:]):
            flat, index[axis] = self.divide(flat, shape[axis])
        if axes:
            index[axes[0]] = flat
        return tuple(index)

    def literal(self, value: float) -> Expr:
        return self.make(Kind.LITERAL, detail=float(value))

    def table_entry(self, op: Kind, node: Node, flat: Index, limit: int = 1) -> Expr:
        """A datum or a lookup. The host works out its index, so it has no arguments on the device."""
        entry = self.make(op, detail=TableEntry(node, flat))
        entry.free, entry.bounds = free(flat), (0, limit - 1)
        return entry

    def load(self, region: Region, at: Index, *after: Expr) -> Expr:
        """`after` is what must have written the region first."""
        args, address = (after, at) if isinstance(at, int) else ((*after, at), None)
        return self.make(Kind.LOAD, args, address, region=region)

    def store(self, region: Region, at: Index, value: Expr, loop: Expr | None = None) -> Expr:
        args, address = ([value], at) if isinstance(at, int) else ([value, at], None)
        return self.make(Kind.STORE, args, address, loop, region)

    def apply(self, op: Op, *args: Expr) -> Expr:
        if op is Op.ADD:
            return self.add(*args)
        if op is Op.MUL:
            return self.mul(*args)
        if op in CHOICES and args[0].op is Kind.LITERAL:
            return args[1] if args[0].detail else args[2]
        return args[0] if op is Op.STOP_GRADIENT else self.make(op, args)

    def add(self, x: Expr, y: Expr) -> Expr:
        if x.op is y.op is Kind.LITERAL:
            return self.literal(x.detail + y.detail)
        if self.zero in (x, y):
            return y if x is self.zero else x
        if x.free and y.free:
            (x_factor, x_core), (y_factor, y_core) = self._factored(x), self._factored(y)
            if x_core is y_core:
                return self.mul(self.add(x_factor, y_factor), x_core)
            if x_factor is y_factor is not self.one:
                return self.mul(x_factor, self._commuting(Op.ADD, x_core, y_core))
        return self._commuting(Op.ADD, x, y)

    def mul(self, x: Expr, y: Expr) -> Expr:
        if not x.free and not y.free:
            return self._product(x, y)
        (x_factor, x_core), (y_factor, y_core) = self._factored(x), self._factored(y)
        return self._product(self._product(x_factor, y_factor), self._product(x_core, y_core))

    def total(self, variable: Expr, body: Expr) -> Expr:
        """A sum over a shared loop. A body of the form a * f + b sums f alone."""
        factor, offset, core = self.one, self.zero, body
        while core.free:
            inner, core = self._factored(core)
            factor = self.mul(factor, inner)
            if core.op is not Op.ADD or core.args[0].free:
                break
            offset, core = self.add(offset, self.mul(factor, core.args[0])), core.args[1]
        count = self.literal(variable.extent)
        summed = self.make(Kind.TOTAL, [core], Op.ADD, variable) if core.free else self.mul(count, core)
        return self.add(self.mul(factor, summed), offset if offset is self.zero else self.mul(count, offset))

    def _factored(self, x: Expr) -> tuple[Expr, Expr]:
        """The part of a product that no loop changes, and the rest."""
        if not x.free:
            return x, self.one
        return (x.args[0], x.args[1]) if x.op is Op.MUL and not x.args[0].free else (self.one, x)

    def _product(self, x: Expr, y: Expr) -> Expr:
        if x.op is y.op is Kind.LITERAL:
            return self.literal(x.detail * y.detail)
        return y if x is self.one else x if y is self.one else self._commuting(Op.MUL, x, y)

    def _commuting(self, op: Op, x: Expr, y: Expr) -> Expr:
        return self.make(op, sorted([x, y], key=lambda arg: (bool(arg.free), arg.number)))
