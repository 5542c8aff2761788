"""Writes scheduled loops as a C++ `Density`. Only numbers and the compiler's own names reach the text."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from mixwell_kernels.compiler.interpret import Interpreter
from mixwell_kernels.compiler.lower import Lowered
from mixwell_kernels.compiler.operations import OPERATIONS
from mixwell_kernels.compiler.pieces import Piece, check_length, cut, has_many_functions, is_long
from mixwell_kernels.compiler.scalars import INTEGERS, Expr, Region
from mixwell_kernels.compiler.schedule import Loop, Statement, instructions
from mixwell_kernels.compiler.tables import Grouping, Tables

_CPU_TILE = 256
_MAX_WIDE = 500  # operations that are repeated in double
_GPU_TILE_INSTRUCTIONS = 200
_HEADER = """\
#include "compiler/collective.cuh"
#include "compiler/distribution_functions.cuh"
#include "compiler/matrices.cuh"
#include "compiler/special.cuh"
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


def emit(lowered: Lowered, statements: list[Statement], folder: Interpreter, team: int, gpu: bool) -> Source:
    return _Writer(Tables(folder, team, gpu), team, gpu).write(lowered, statements)


def literal(value: float, kind: str) -> str:
    if math.isfinite(value):
        return f"{kind}({value!r})"
    return (
        f"mw::not_a_number<{kind}>()" if math.isnan(value) else f"({'-' * (value < 0)}mw::infinity<{kind}>())"
    )


def _function(op: str) -> str:
    names = [f"x{place}" for place in range(OPERATIONS[op].arity or 0)]
    body = OPERATIONS[op].cpp.format(*names)
    return f"MW_NOINLINE real call_{op}({', '.join(f'real {x}' for x in names)}) {{ return {body}; }}"


def _value_arithmetic(value: Expr, ops: tuple[str, ...]) -> list[Expr]:
    """The last sums and products of the log density, and the totals in them. These run in double."""
    found, pending = {value}, [value]
    while pending:
        expr = pending.pop()
        fresh = set(expr.args) - found if expr.op in ops else set()
        found |= fresh
        pending += fresh
    return sorted(expr for expr in found if expr.op in ops or (expr.op, expr.detail) == ("total", "add"))


class _Writer:
    def __init__(self, tables: Tables, team: int, gpu: bool) -> None:
        self._tables, self._team, self._gpu = tables, team, gpu
        self._lines, self._depth = [_DENSITY], 2
        self._regions: dict[Region, int] = {}
        self._scratch = 0
        self._wide: set[Expr] = set()
        self._called: set[str] = set()  # operations that have a function, where an unrolled loop has many
        self._calling = False
        self._unsynced: set[Region] = set()
        self._alone = False  # only the first member runs the statements being written
        self._grouping: Grouping | None = None  # orders the rows of the shared loop being written

    def write(self, lowered: Lowered, statements: list[Statement]) -> Source:
        check_length(statements)
        wide = _value_arithmetic(lowered.value, ("add", "mul"))
        if len(wide) > _MAX_WIDE:
            wide = _value_arithmetic(lowered.value, ("add",))
        self._wide = set(wide)
        self._line(f"position.store({self._memory(lowered.position)});")
        self._line("Team::sync();")
        terms = [x for x in wide if x.op == "total"]
        terms += [arg for x in wide if x.op != "total" for arg in x.args if arg not in self._wide]
        self._statements(statements, [lowered.violations, *(terms or [lowered.value])])
        self._sync()  # also keeps the next evaluation's position from overtaking a slow reader
        self._line(f"gradient.load({self._memory(lowered.gradient)});")
        for expr in wide:
            if expr.op != "total":
                form = OPERATIONS[expr.op].cpp.format(*map(self._double, expr.args))
                self._line(f"const double w{expr.number} = {form};")
        if lowered.violations.op != "literal" or lowered.violations.detail:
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
        region, address = expr.detail
        if address is None:
            return f"scratch[{self._offset(region)} + {self._name(expr.args[-1])}]"
        return f"scratch[{self._offset(region) + address}]"

    def _name(self, expr: Expr) -> str:
        if expr.op == "literal":
            return literal(expr.detail, "real")
        return f"{'i' if expr.op in INTEGERS else 'v'}{expr.number}"

    def _double(self, expr: Expr) -> str:
        if expr.op == "literal":
            return literal(expr.detail, "double")
        return f"w{expr.number}" if expr in self._wide else f"double({self._name(expr)})"

    def _sync(self) -> None:
        if not self._alone and not self._lines[-1].endswith("Team::sync();"):
            self._line("Team::sync();")
        self._unsynced.clear()

    def _body(self, loop: Loop) -> None:
        values = [arg for result in loop.results for arg in result.args]
        self._statements(
            loop.body, values + [value for _, value in loop.results[0].detail] if loop.serial else values
        )

    def _statements(self, statements: list[Statement], read_afterwards: list[Expr]) -> None:
        if is_long(statements):
            self._in_pieces(*cut(statements, read_afterwards))
        else:
            self._in_turn(statements, calling=self._gpu and has_many_functions(statements))

    def _in_pieces(self, pieces: list[Piece], read_afterwards: list[Expr]) -> None:
        """Each piece is a function. Values pass from one to another through arrays."""
        cells: dict[Expr, list[tuple[str, str, str]]] = {}  # a type, a name and where it is held
        counts = Counter[str]()
        for expr in (expr for piece in pieces for expr in piece.exports):
            names = [("int" if expr.op in INTEGERS else "real", self._name(expr))]
            names += [("double", self._double(expr))] * (expr.op == "total" and expr in self._wide)
            cells[expr] = [(kind, name, f"{kind}s{len(self._lines)}[{counts[kind]}]") for kind, name in names]
            counts.update(kind for kind, _ in names)
        arrays = {kind: f"{kind}s{len(self._lines)}" for kind in counts}
        self._line(" ".join(f"{kind} {arrays[kind]}[{count}];" for kind, count in counts.items()))
        parameters = ", ".join(f"{kind}* __restrict__ {name}" for kind, name in arrays.items())

        def fetch(wanted: Iterable[Expr]) -> None:
            for kind, name, cell in (entry for expr in wanted for entry in cells[expr]):
                self._line(f"const {kind} {name} = {cell};")

        for piece in pieces:
            with self._block(
                f"[=]({parameters}) __attribute__((noinline))", f"}}({', '.join(arrays.values())});"
            ):
                fetch(piece.imports)
                self._in_turn(piece.statements, calling=self._gpu)
                for _, name, cell in (entry for expr in piece.exports for entry in cells[expr]):
                    self._line(f"{cell} = {name};")
        fetch(read_afterwards)

    def _in_turn(self, statements: list[Statement], calling: bool) -> None:
        for statement in statements:
            self._calling = calling
            if isinstance(statement, Expr):
                self._statement(statement)
            elif statement.shared:
                self._shared_loop(statement)
            elif statement.serial:
                self._serial_loop(statement)
            else:
                self._own_loop(statement)

    def _statement(self, expr: Expr) -> None:
        if expr.op == "store":
            guard = "" if self._alone else "if (Team::lane() == 0) "
            self._line(f"{guard}{self._cell(expr)} = {self._name(expr.args[0])};")
            self._unsynced.add(expr.detail[0])
        elif expr.op == "buffer":
            if expr.detail in self._unsynced:
                self._sync()
        elif expr.op == "routine":
            routine = expr.detail
            regions = [*routine.regions, *[Region(routine.spare * self._team)] * bool(routine.spare)]
            sizes, memory = ", ".join(str(int(n)) for n in routine.sizes), map(self._memory, regions)
            self._line(f"{routine.name}<{sizes}>({', '.join(memory)});")
            self._sync()
        elif expr.op not in ("literal", "carry") and (expr.op != "variable" or expr.detail[1] == 0):
            self._line(
                f"const {'int' if expr.op in INTEGERS else 'real'} {self._name(expr)} = {self._form(expr)};"
            )

    def _form(self, expr: Expr) -> str:
        args = [self._name(arg) for arg in expr.args]
        match expr.op:
            case "variable":
                return (
                    f"indices[{self._tables.ordering(self._grouping, 'rows')} + at]"
                    if self._grouping
                    else "at"
                )
            case "affine":
                factors, offset = expr.detail
                terms = [
                    arg if factor == 1 else f"{factor} * {arg}"
                    for factor, arg in zip(factors, args, strict=True)
                ]
                return " + ".join(terms + [str(offset)] * bool(offset))
            case "quotient" | "remainder":
                return f"int(u32({args[0]}) {'/' if expr.op == 'quotient' else '%'} {expr.detail}u)"
            case "load":
                return self._cell(expr)
            case "constant" | "lookup":
                offset, axes = self._tables.entry(expr, self._grouping)
                address = str(offset)
                for place, variable in enumerate(axes):
                    stride = math.prod(later.extent for later in axes[place + 1 :])
                    turn = "at" if variable.detail[1] == 0 else self._name(variable)
                    address += f" + {turn}" if stride == 1 else f" + {stride} * {turn}"
                return f"{'indices' if expr.op == 'lookup' else 'constants'}[{address}]"
        operation = OPERATIONS[expr.op]
        if self._calling and operation.cost > 1:
            self._called.add(expr.op)
            return f"call_{expr.op}({', '.join(args)})"
        return (operation.cpp_in_loop if expr.free and operation.cpp_in_loop else operation.cpp).format(*args)

    def _start(self, result: Expr, name: str) -> None:
        self._line(f"real {name} = {literal(0.0 if result.detail == 'add' else -math.inf, 'real')};")

    def _accumulate(self, result: Expr, name: str) -> None:
        term = self._name(result.args[0])
        self._line(
            f"{name} += {term};" if result.detail == "add" else f"{name} = mw::larger({name}, {term});"
        )

    def _vectorise(self, loop: Loop, sums: list[str]) -> None:
        """On the CPU, for an innermost loop. OpenMP's maximum would drop NaN."""
        innermost = not any(isinstance(statement, Loop) for statement in loop.body) and not is_long(loop.body)
        if not self._gpu and innermost and all(result.detail != "maximum" for result in loop.results):
            self._line(f"MW_SIMD(reduction(+ : {', '.join(sums)}))" if sums else "MW_SIMD()")

    def _own_loop(self, loop: Loop) -> None:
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
        totals = [result for result in loop.results if result.op == "total"]
        grouped = [result for result in loop.results if result.op == "group_sums"]
        self._grouping = grouped[0].detail[1:] if grouped else None
        self._line(f"// {extent} rows")
        for total in totals:
            if total in self._wide:
                self._line(f"double w{total.number} = 0;")
            else:
                self._start(total, self._name(total))
        for result in grouped:
            region, _, groups = result.detail
            for column in range(len(result.args)):
                memory = f"{self._memory(region, column * groups)}, {self._memory(Region(groups + team))}"
                self._line(f"GroupSums<{groups}> g{result.number}_{column}({memory});")
        tile = self._gpu_tile(loop) if self._gpu else min(_CPU_TILE, extent)
        tiled = extent - extent % (tile * team) if tile > 1 else 0
        if tiled:
            self._tiles(loop, 0, tiled, tile)
        if tiled < extent:
            self._tiles(loop, tiled, extent, 1 if self._gpu else extent - tiled)
        self._unsynced.update(result.detail[0] for result in loop.results if result.op == "store")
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
        totals = {r: f"{'p' if r in self._wide else 'v'}{r.number}" for r in loop.results if r.op == "total"}
        grouped = {
            f"g{result.number}_{column}": value
            for result in loop.results
            if result.op == "group_sums"
            for column, value in enumerate(result.args)
        }
        rows = f"for (int t = 0; t < {tile}; ++t)"
        if end - begin > 2 * tile * team or (
            tile == 1 and instructions(loop.body, 1) > _GPU_TILE_INSTRUCTIONS / 8
        ):
            self._line("MW_UNROLL_BY(1)")
        with self._block(f"for (int first = {begin} + Team::lane(); first < {end}; first += {tile * team})"):
            for total in filter(self._wide.__contains__, totals):
                self._start(total, totals[total])
            for name in grouped:
                self._line(f"real {name}_tile[{tile}];")
            self._vectorise(loop, list(totals.values()))
            self._line("MW_UNROLL")
            with self._block(rows):
                self._line(f"const int at = first + t * {team};")
                self._body(loop)
                for result in loop.results:
                    if result.op == "store":
                        self._line(f"{self._cell(result)} = {self._name(result.args[0])};")
                for total, name in totals.items():
                    self._accumulate(total, name)
                for name, value in grouped.items():
                    self._line(f"{name}_tile[t] = {self._name(value)};")
            for total in totals:
                if total in self._wide:
                    self._line(f"w{total.number} += p{total.number};")
            if self._grouping:
                self._line("MW_UNROLL")
                with self._block(rows):
                    slots = self._tables.ordering(self._grouping, "slots")
                    self._line(f"const int slot = indices[{slots} + first + t * {team}];")
                    for name in grouped:
                        self._line(f"{name}.add(slot, {name}_tile[t]);")

    def _finish_totals(self, totals: list[Expr]) -> None:
        for kind, combine, names in (
            ("double", "Add", [f"w{t.number}" for t in totals if t in self._wide]),
            ("real", "Add", [f"v{t.number}" for t in totals if t not in self._wide and t.detail == "add"]),
            ("real", "Larger", [f"v{t.number}" for t in totals if t.detail == "maximum"]),
        ):
            if names and self._team > 1:
                with self._block(""):
                    self._line(f"{kind} all[] = {{{', '.join(names)}}};")
                    self._line(f"Team::reduce(all, Team::{combine}{{}});")
                    self._line(" ".join(f"{name} = all[{i}];" for i, name in enumerate(names)))
        for total in totals:
            if total in self._wide:
                self._line(f"const real v{total.number} = real(w{total.number});")
