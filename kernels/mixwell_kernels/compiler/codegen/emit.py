"""Writes scheduled loops as a C++ `Density`. Only numbers and the compiler's own names reach the text."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from mixwell_kernels.compiler.codegen import pieces as long_code
from mixwell_kernels.compiler.codegen.pieces import Piece, check_length, cut, is_declared, is_long
from mixwell_kernels.compiler.codegen.schedule import Loop, Statement, instructions
from mixwell_kernels.compiler.codegen.tables import Tables
from mixwell_kernels.compiler.graph.interpret import Interpreter
from mixwell_kernels.compiler.graph.op import Op
from mixwell_kernels.compiler.lowering.lower import Lowered
from mixwell_kernels.compiler.lowering.scalars import INTEGERS, Expr, Grouping, Kind, Region
from mixwell_kernels.compiler.ops.elementwise import ELEMENTWISE

_CPU_TILE = 256
_MAX_DOUBLES = 500  # operations that are repeated in double
_GPU_TILE_INSTRUCTIONS = 200
_HEADER = """\
#include "compiler/ops/collective.cuh"
#include "compiler/ops/distribution_functions.cuh"
#include "compiler/ops/matrices.cuh"
#include "compiler/ops/special.cuh"
"""
_DENSITY = """\
struct Density {
  const real* __restrict__ constants;
  const int* __restrict__ indices;
  real* scratch;

  MW_INLINE Density(const real* constants, const int* indices, real* scratch)
      : constants(constants), indices(indices), scratch(scratch) {}

  MW_INLINE double evaluate(const Vector& position, Vector& gradient, bool) const {"""


@dataclass(frozen=True)
class Source:
    text: str
    scratch: int  # reals for each team
    tables: Tables


class _Passed(NamedTuple):
    """A value that one piece of the code leaves for another."""

    type: str
    name: str
    cell: str  # of an array


def emit(
    lowered: Lowered, statements: list[Statement], interpreter: Interpreter, team: int, gpu: bool
) -> Source:
    return _Writer(Tables(interpreter, team, gpu), team, gpu).write(lowered, statements)


def literal(value: float, kind: str) -> str:
    if math.isfinite(value):
        return f"{kind}({value!r})"
    if math.isnan(value):
        return f"mw::not_a_number<{kind}>()"
    return f"({'-' * (value < 0)}mw::infinity<{kind}>())"


def _type_of(expr: Expr) -> str:
    return "int" if expr.op in INTEGERS else "real"


def _function(op: Op) -> str:
    names = [f"x{place}" for place in range(ELEMENTWISE[op].arity)]
    body = ELEMENTWISE[op].cpp.format(*names)
    return f"MW_NOINLINE real call_{op}({', '.join(f'real {x}' for x in names)}) {{ return {body}; }}"


def _value_arithmetic(value: Expr, ops: tuple[Op, ...]) -> list[Expr]:
    """The last sums and products of the log density, and the totals in them. These run in double."""
    found, pending = {value}, [value]
    while pending:
        expr = pending.pop()
        fresh = set(expr.args) - found if expr.op in ops else set()
        found |= fresh
        pending += fresh
    return sorted(expr for expr in found if expr.op in ops or (expr.op, expr.detail) == (Kind.TOTAL, Op.ADD))


class _Writer:
    def __init__(self, tables: Tables, team: int, gpu: bool) -> None:
        self._tables, self._team, self._gpu = tables, team, gpu
        self._lines, self._depth = [_DENSITY], 2
        self._regions: dict[Region, int] = {}
        self._scratch = 0
        self._doubles: set[Expr] = set()  # computed in double, whatever `real` is
        self._called: set[Op] = set()  # operations that have a function, where an unrolled loop has many
        self._calling = False
        self._unsynced: set[Region] = set()  # written since the last sync
        self._alone = False  # only the first member runs the statements being written
        self._grouping: Grouping | None = None  # orders the rows of the shared loop being written

    def write(self, lowered: Lowered, statements: list[Statement]) -> Source:
        check_length(statements)
        doubles = _value_arithmetic(lowered.value, (Op.ADD, Op.MUL))
        if len(doubles) > _MAX_DOUBLES:
            doubles = _value_arithmetic(lowered.value, (Op.ADD,))
        self._doubles = set(doubles)
        self._line(f"position.store({self._memory(lowered.position)});")
        self._line("Team::sync();")
        terms = [x for x in doubles if x.op is Kind.TOTAL]
        operands = (arg for x in doubles if x.op is not Kind.TOTAL for arg in x.args)
        terms += [arg for arg in operands if arg not in self._doubles]
        self._statements(statements, [lowered.violations, *(terms or [lowered.value])])
        self._sync()  # also keeps the next evaluation's position from overtaking a slow reader
        self._line(f"gradient.load({self._memory(lowered.gradient)});")
        for expr in doubles:
            if expr.op is not Kind.TOTAL:
                form = ELEMENTWISE[expr.op].cpp.format(*map(self._double, expr.args))
                self._line(f"const double w{expr.number} = {form};")
        if lowered.violations.op is not Kind.LITERAL or lowered.violations.detail:
            self._line(f"if ({self._name(lowered.violations)} > 0) return -mw::infinity<double>();")
        self._line(f"return {self._double(lowered.value)};")
        text = "\n".join([_HEADER, *map(_function, sorted(self._called)), *self._lines, "  }", "};"])
        return Source(text, self._scratch, self._tables)

    def _line(self, text: str) -> None:
        self._lines.append("  " * self._depth + text)

    @contextlib.contextmanager
    def _block(self, opening: str, closing: str = "}") -> Iterator[None]:
        self._line(f"{opening} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self._line(closing)

    def _offset(self, region: Region) -> int:
        if region not in self._regions:
            self._regions[region] = self._scratch
            self._scratch += region.size
        return self._regions[region]

    def _memory(self, region: Region, offset: int = 0) -> str:
        return f"scratch + {self._offset(region) + offset}"

    def _cell(self, expr: Expr) -> str:
        if expr.detail is None:
            return f"scratch[{self._offset(expr.region)} + {self._name(expr.args[-1])}]"
        return f"scratch[{self._offset(expr.region) + expr.detail}]"

    def _name(self, expr: Expr) -> str:
        if expr.op is Kind.LITERAL:
            return literal(expr.detail, "real")
        return f"{'i' if expr.op in INTEGERS else 'v'}{expr.number}"

    def _double(self, expr: Expr) -> str:
        if expr.op is Kind.LITERAL:
            return literal(expr.detail, "double")
        return f"w{expr.number}" if expr in self._doubles else f"double({self._name(expr)})"

    def _sync(self) -> None:
        if not self._alone and not self._lines[-1].endswith("Team::sync();"):
            self._line("Team::sync();")
        self._unsynced.clear()

    def _body(self, loop: Loop) -> None:
        values = [arg for result in loop.results for arg in result.args]
        following = [value for _, value in loop.results[0].detail] if loop.serial else []
        self._statements(loop.body, values + following)

    def _statements(self, statements: list[Statement], read_afterwards: list[Expr]) -> None:
        if is_long(statements):
            self._in_pieces(*cut(statements, read_afterwards))
        else:
            self._in_order(statements, calling=self._gpu and long_code.has_many_functions(statements))

    def _in_pieces(self, pieces: list[Piece], read_afterwards: list[Expr]) -> None:
        """Each piece is a function. Values pass from one to another through arrays."""
        cells: dict[Expr, list[_Passed]] = {}
        counts, suffix = Counter[str](), len(self._lines)
        for expr in (expr for piece in pieces for expr in piece.exports):
            names = [(_type_of(expr), self._name(expr))]
            names += [("double", self._double(expr))] * (expr.op is Kind.TOTAL and expr in self._doubles)
            cells[expr] = [_Passed(kind, x, f"{kind}s{suffix}[{counts[kind]}]") for kind, x in names]
            counts.update(kind for kind, _ in names)
        arrays = {kind: f"{kind}s{suffix}" for kind in counts}
        self._line(" ".join(f"{kind} {arrays[kind]}[{count}];" for kind, count in counts.items()))
        parameters = ", ".join(f"{kind}* __restrict__ {name}" for kind, name in arrays.items())

        def fetch(wanted: Iterable[Expr]) -> None:
            for passed in (each for expr in wanted for each in cells[expr]):
                self._line(f"const {passed.type} {passed.name} = {passed.cell};")

        for piece in pieces:
            call = f"}}({', '.join(arrays.values())});"
            with self._block(f"[=]({parameters}) __attribute__((noinline))", call):
                fetch(piece.imports)
                self._in_order(piece.statements, calling=self._gpu)
                for passed in (each for expr in piece.exports for each in cells[expr]):
                    self._line(f"{passed.cell} = {passed.name};")
        fetch(read_afterwards)

    def _in_order(self, statements: list[Statement], calling: bool) -> None:
        for statement in statements:
            self._calling = calling
            if isinstance(statement, Expr):
                self._statement(statement)
            elif statement.shared:
                self._shared_loop(statement)
            elif statement.serial:
                self._serial_loop(statement)
            else:
                self._member_loop(statement)

    def _statement(self, expr: Expr) -> None:
        if is_declared(expr):
            self._line(f"const {_type_of(expr)} {self._name(expr)} = {self._form(expr)};")
        elif expr.op is Kind.STORE:
            guard = "" if self._alone else "if (Team::lane() == 0) "
            self._line(f"{guard}{self._cell(expr)} = {self._name(expr.args[0])};")
            self._unsynced.add(expr.region)
        elif expr.op is Kind.BUFFER:
            if expr.region in self._unsynced:
                self._sync()
        elif expr.op is Kind.ROUTINE:
            routine = expr.detail
            regions = [*routine.regions, *[Region(routine.spare * self._team)] * bool(routine.spare)]
            sizes, memory = ", ".join(str(int(n)) for n in routine.sizes), map(self._memory, regions)
            self._line(f"{routine.name}<{sizes}>({', '.join(memory)});")
            self._sync()

    def _form(self, expr: Expr) -> str:
        args = [self._name(arg) for arg in expr.args]
        if operation := ELEMENTWISE.get(expr.op):
            if self._calling and operation.cost > 1:
                self._called.add(operation.op)
                return f"call_{operation.op}({', '.join(args)})"
            return (operation.loop_form if expr.free else operation.cpp).format(*args)
        match expr.op:
            case Kind.VARIABLE if self._grouping:
                return f"indices[{self._tables.ordering(self._grouping, 'rows')} + at]"
            case Kind.VARIABLE:
                return "at"
            case Kind.AFFINE:
                factors, offset = expr.detail
                terms = [x if n == 1 else f"{n} * {x}" for n, x in zip(factors, args, strict=True)]
                return " + ".join(terms + [str(offset)] * bool(offset))
            case Kind.QUOTIENT | Kind.REMAINDER:
                return f"int(u32({args[0]}) {'/' if expr.op is Kind.QUOTIENT else '%'} {expr.detail}u)"
            case Kind.LOAD:
                return self._cell(expr)
            case Kind.DATUM | Kind.LOOKUP:
                offset, axes = self._tables.entry(expr, self._grouping)
                address = str(offset)
                for place, variable in enumerate(axes):
                    stride = math.prod(later.extent for later in axes[place + 1 :])
                    turn = "at" if variable.shared else self._name(variable)
                    address += f" + {turn}" if stride == 1 else f" + {stride} * {turn}"
                return f"{'indices' if expr.op is Kind.LOOKUP else 'constants'}[{address}]"
        raise AssertionError(f"{expr.op!r} has no value")

    def _start(self, result: Expr, name: str) -> None:
        self._line(f"real {name} = {literal(0.0 if result.detail is Op.ADD else -math.inf, 'real')};")

    def _accumulate(self, result: Expr, name: str) -> None:
        term = self._name(result.args[0])
        adds = result.detail is Op.ADD
        self._line(f"{name} += {term};" if adds else f"{name} = mw::larger({name}, {term});")

    def _vectorise(self, loop: Loop, sums: list[str]) -> None:
        """On the CPU, for an innermost loop. OpenMP's maximum would drop NaN."""
        innermost = not any(isinstance(statement, Loop) for statement in loop.body) and not is_long(loop.body)
        if not self._gpu and innermost and all(result.detail is not Op.MAXIMUM for result in loop.results):
            self._line(f"MW_SIMD(reduction(+ : {', '.join(sums)}))" if sums else "MW_SIMD()")

    def _member_loop(self, loop: Loop) -> None:
        turn = self._name(loop.variable)
        for result in loop.results:
            self._start(result, self._name(result))
        self._vectorise(loop, [self._name(result) for result in loop.results])
        if self._gpu:
            self._line(f"MW_UNROLL_BY({self._gpu_tile(loop)})")
        with self._block(f"for (int {turn} = 0; {turn} < {loop.variable.extent}; ++{turn})"):
            self._body(loop)
            for result in loop.results:
                self._accumulate(result, self._name(result))

    def _serial_loop(self, loop: Loop) -> None:
        turn, updates, was_alone = self._name(loop.variable), loop.results[0].detail, self._alone
        self._sync()
        self._line(f"// {loop.variable.extent} steps")
        self._alone = not loop.collective
        with self._block("if (Team::lane() == 0)" if self._alone else ""):
            for carry, _ in updates:
                self._line(f"real {self._name(carry)} = {self._name(carry.args[0])};")
            self._line(f"MW_UNROLL_BY({self._gpu_tile(loop) if self._alone else 1})")
            with self._block(f"for (int {turn} = 0; {turn} < {loop.variable.extent}; ++{turn})"):
                self._body(loop)
                for carry, value in updates:
                    self._line(f"const real next{carry.number} = {self._name(value)};")
                for carry, _ in updates:
                    self._line(f"{self._name(carry)} = next{carry.number};")
                self._sync()
        self._alone = was_alone
        self._sync()

    def _gpu_tile(self, loop: Loop) -> int:
        """Rows in flight at once: enough to hide latency, few enough to spare the registers."""
        cost = instructions(loop.body, 1)
        return next((tile for tile in (4, 2) if tile * cost <= _GPU_TILE_INSTRUCTIONS), 1)

    def _shared_loop(self, loop: Loop) -> None:
        extent, team = loop.variable.extent, self._team
        totals = [result for result in loop.results if result.op is Kind.TOTAL]
        grouped = [result for result in loop.results if result.op is Kind.GROUP_SUMS]
        self._grouping = grouped[0].detail if grouped else None
        self._line(f"// {extent} rows")
        for total in totals:
            if total in self._doubles:
                self._line(f"double w{total.number} = 0;")
            else:
                self._start(total, self._name(total))
        for result in grouped:
            region, groups = result.region, result.detail.groups
            for column in range(len(result.args)):
                memory = f"{self._memory(region, column * groups)}, {self._memory(Region(groups + team))}"
                self._line(f"GroupSums<{groups}> g{result.number}_{column}({memory});")
        tile = self._gpu_tile(loop) if self._gpu else min(_CPU_TILE, extent)
        tiled = extent - extent % (tile * team) if tile > 1 else 0
        if tiled:
            self._tiles(loop, 0, tiled, tile)
        if tiled < extent:
            self._tiles(loop, tiled, extent, 1 if self._gpu else extent - tiled)
        self._unsynced.update(result.region for result in loop.results if result.op is Kind.STORE)
        self._finish_totals(totals)
        if self._grouping:
            self._sync()
            bounds = self._tables.ordering(self._grouping, "bounds")
            for result in grouped:
                for column in range(len(result.args)):
                    self._line(f"g{result.number}_{column}.finish(indices + {bounds});")
            self._sync()
        self._grouping = None

    def _tiles(self, loop: Loop, begin: int, end: int, tile: int) -> None:
        """A tile's rows are independent. Group sums and double sums, which are not, follow the tile."""
        team = self._team
        summed = (result for result in loop.results if result.op is Kind.TOTAL)
        totals = {x: f"{'p' if x in self._doubles else 'v'}{x.number}" for x in summed}
        grouped = {
            f"g{result.number}_{column}": value
            for result in loop.results
            if result.op is Kind.GROUP_SUMS
            for column, value in enumerate(result.args)
        }
        rows = f"for (int t = 0; t < {tile}; ++t)"
        costly = tile == 1 and instructions(loop.body, 1) > _GPU_TILE_INSTRUCTIONS / 8
        if end - begin > 2 * tile * team or costly:
            self._line("MW_UNROLL_BY(1)")
        with self._block(f"for (int first = {begin} + Team::lane(); first < {end}; first += {tile * team})"):
            for total in filter(self._doubles.__contains__, totals):
                self._start(total, totals[total])
            for name in grouped:
                self._line(f"real {name}_tile[{tile}];")
            self._vectorise(loop, list(totals.values()))
            self._line("MW_UNROLL")
            with self._block(rows):
                self._line(f"const int at = first + t * {team};")
                self._body(loop)
                for result in loop.results:
                    if result.op is Kind.STORE:
                        self._line(f"{self._cell(result)} = {self._name(result.args[0])};")
                for total, name in totals.items():
                    self._accumulate(total, name)
                for name, value in grouped.items():
                    self._line(f"{name}_tile[t] = {self._name(value)};")
            for total in totals:
                if total in self._doubles:
                    self._line(f"w{total.number} += p{total.number};")
            if self._grouping:
                self._line("MW_UNROLL")
                with self._block(rows):
                    slots = self._tables.ordering(self._grouping, "slots")
                    self._line(f"const int slot = indices[{slots} + first + t * {team}];")
                    for name in grouped:
                        self._line(f"{name}.add(slot, {name}_tile[t]);")

    def _finish_totals(self, totals: list[Expr]) -> None:
        sums = [t for t in totals if t not in self._doubles and t.detail is Op.ADD]
        for kind, combine, names in (
            ("double", "Add", [f"w{t.number}" for t in totals if t in self._doubles]),
            ("real", "Add", [f"v{t.number}" for t in sums]),
            ("real", "Larger", [f"v{t.number}" for t in totals if t.detail is Op.MAXIMUM]),
        ):
            if names and self._team > 1:
                with self._block(""):
                    self._line(f"{kind} all[] = {{{', '.join(names)}}};")
                    self._line(f"Team::reduce(all, Team::{combine}{{}});")
                    self._line(" ".join(f"{name} = all[{i}];" for i, name in enumerate(names)))
        for total in totals:
            if total in self._doubles:
                self._line(f"const real v{total.number} = real(w{total.number});")
