"""Scalar expressions over loop variables. Equal expressions are one object, which is what fuses work.

Values: literal, constant (an element of folded data), load (from scratch memory), any elementwise
operation, reduce (a loop in one thread), total (a loop that the team shares) and carry (a scan's register).
Integers: variable, affine, quotient, remainder, lookup (an element of an index tensor).
Effects: store, buffer (its stores are done), group_sums, routine and recurrence (a scan's loop).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mixwell_kernels.errors import LimitError

MAX_EXPRESSIONS = 200_000
INTEGERS = ("variable", "affine", "quotient", "remainder", "lookup")
EFFECTS = ("store", "buffer", "group_sums", "routine", "recurrence")


@dataclass(eq=False)
class Region:
    """A piece of a team's scratch memory."""

    size: int


@dataclass(eq=False, repr=False)
class Expr:
    number: int  # arguments have smaller numbers
    op: str
    args: tuple["Expr", ...]
    detail: Any
    free: frozenset["Expr"]  # the loop variables that it depends on
    loop: "Expr | None" = None  # the variable that it binds
    bounds: tuple[int, int] = (0, 0)  # of an integer, inclusive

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


def affine_parts(index: Index) -> tuple[dict[Expr, int], int]:
    if isinstance(index, int):
        return {}, index
    if index.op == "affine":
        return dict(zip(index.args, index.detail[0], strict=True)), index.detail[1]
    return {index: 1}, 0


class Scalars:
    """Makes expressions. Factors that no loop changes move outwards, to be applied once after a sum."""

    def __init__(self) -> None:
        self._made: dict[tuple[Any, ...], Expr] = {}
        self.zero, self.one = self.literal(0.0), self.literal(1.0)

    def make(self, op: str, args: Sequence[Expr] = (), detail: Any = None, loop: Expr | None = None) -> Expr:
        key = op, tuple(args), repr(detail) if op == "literal" else detail, loop
        if key not in self._made:
            if len(self._made) >= MAX_EXPRESSIONS:
                raise LimitError(
                    f"the model unrolls to more than the limit of {MAX_EXPRESSIONS:,} scalar operations; "
                    "replace Python loops with tensor operations, or with mixwell.scan"
                )
            self._made[key] = Expr(len(self._made), op, tuple(args), detail, free(*args) - {loop}, loop)
        return self._made[key]

    def variable(self, extent: int, depth: int) -> Expr:
        """Depth 0 is shared out over the team. Loops of one extent and depth have one variable, and fuse."""
        variable = self.make("variable", detail=(extent, depth))
        variable.free, variable.bounds = frozenset([variable]), (0, extent - 1)
        return variable

    def serial_variable(self, extent: int) -> Expr:
        """Of a scan. Its depth is negative, and its own: scans never fuse."""
        return self.variable(extent, -len(self._made))

    def affine(self, terms: Sequence[tuple[Index, int]], offset: int = 0) -> Index:
        factors: dict[Expr, int] = {}
        for index, factor in terms:
            parts, constant = affine_parts(index)
            offset += factor * constant
            for atom, inner in parts.items():
                factors[atom] = factors.get(atom, 0) + factor * inner
        atoms = sorted(atom for atom in factors if factors[atom])
        if not atoms:
            return offset
        if len(atoms) == 1 and factors[atoms[0]] == 1 and not offset:
            return atoms[0]
        result = self.make("affine", atoms, (tuple(factors[atom] for atom in atoms), offset))
        ends = [sorted(factors[atom] * end for end in atom.bounds) for atom in atoms]
        result.bounds = offset + sum(low for low, _ in ends), offset + sum(high for _, high in ends)
        return result

    def divide(self, index: Index, divisor: int) -> tuple[Index, Index]:
        """Quotient and remainder of an index that is never negative."""
        parts, offset = affine_parts(index)
        whole = self.affine(
            [(a, f // divisor) for a, f in parts.items() if f % divisor == 0], offset // divisor
        )
        rest = self.affine([(a, f) for a, f in parts.items() if f % divisor], offset % divisor)
        if bounds(rest)[0] < 0:
            whole, rest = 0, index
        elif bounds(rest)[1] < divisor:
            return whole, rest
        assert isinstance(rest, Expr)
        quotient, remainder = self.make("quotient", [rest], divisor), self.make("remainder", [rest], divisor)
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
        return self.make("literal", detail=float(value))

    def table_entry(self, op: str, node: Any, flat: Index, limit: int = 1) -> Expr:
        """A constant or a lookup. The host works out its index, so it has no arguments on the device."""
        entry = self.make(op, detail=(node, flat))
        entry.free, entry.bounds = free(flat), (0, limit - 1)
        return entry

    def addressed(
        self, op: str, args: Sequence[Expr], region: Region, at: Index, loop: Expr | None = None
    ) -> Expr:
        """A load or a store. An address that is not a plain number is the last argument."""
        if isinstance(at, int):
            return self.make(op, args, (region, at), loop)
        return self.make(op, [*args, at], (region, None), loop)

    def apply(self, op: str, *args: Expr) -> Expr:
        if op == "add":
            return self.add(*args)
        if op == "mul":
            return self.mul(*args)
        if op in ("where", "select") and args[0].op == "literal":
            return args[1] if args[0].detail else args[2]
        return args[0] if op == "stop_gradient" else self.make(op, args)

    def add(self, x: Expr, y: Expr) -> Expr:
        if x.op == y.op == "literal":
            return self.literal(x.detail + y.detail)
        if self.zero in (x, y):
            return y if x is self.zero else x
        if x.free and y.free:
            (x_factor, x_core), (y_factor, y_core) = self._factored(x), self._factored(y)
            if x_core is y_core:
                return self.mul(self.add(x_factor, y_factor), x_core)
            if x_factor is y_factor is not self.one:
                return self.mul(x_factor, self._commuting("add", x_core, y_core))
        return self._commuting("add", x, y)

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
            if core.op != "add" or core.args[0].free:
                break
            offset, core = self.add(offset, self.mul(factor, core.args[0])), core.args[1]
        count = self.literal(variable.extent)
        summed = self.make("total", [core], "add", variable) if core.free else self.mul(count, core)
        return self.add(self.mul(factor, summed), offset if offset is self.zero else self.mul(count, offset))

    def _factored(self, x: Expr) -> tuple[Expr, Expr]:
        """The part of a product that no loop changes, and the rest."""
        if not x.free:
            return x, self.one
        return (x.args[0], x.args[1]) if x.op == "mul" and not x.args[0].free else (self.one, x)

    def _product(self, x: Expr, y: Expr) -> Expr:
        if x.op == y.op == "literal":
            return self.literal(x.detail * y.detail)
        return y if x is self.one else x if y is self.one else self._commuting("mul", x, y)

    def _commuting(self, op: str, x: Expr, y: Expr) -> Expr:
        return self.make(op, sorted([x, y], key=lambda arg: (bool(arg.free), arg.number)))
