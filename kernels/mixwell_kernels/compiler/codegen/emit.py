"""Writes scheduled loops as a C++ `Density`. Only numbers and the compiler's own names reach the text."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from mixwell_kernels.compiler.codegen import pieces as long_code
from mixwell_kernels.compiler.codegen.doubles import Doubles
from mixwell_kernels.compiler.codegen.layout import Memory, Sizes
from mixwell_kernels.compiler.codegen.pieces import Piece, cut, is_declared, is_long
from mixwell_kernels.compiler.codegen.schedule import Loop, Statement, instructions, stores_last
from mixwell_kernels.compiler.codegen.tables import CPU_TILE, Tables
from mixwell_kernels.compiler.graph.deadline import CHECK_PERIOD, check_deadline, with_deadline
from mixwell_kernels.compiler.graph.op import Op
from mixwell_kernels.compiler.lowering.lower import Lowered
from mixwell_kernels.compiler.lowering.scalars import (
    INTEGERS,
    TUNED_VALUES,
    Expr,
    Grouping,
    Kind,
    Operand,
    Region,
    SolverRecord,
    Spare,
)
from mixwell_kernels.compiler.ops.elementwise import ELEMENTWISE
from mixwell_kernels.runtime import ceil_div
from mixwell_kernels.runtime.loaded import LoadedWriter

_MAX_FIXED_IN_SCAN = 4096  # in a scan's step, a size up to this is of its state and not of the data
_GPU_TILE_INSTRUCTIONS = 200
# Among many loops, one in which each member has few turns gets no tiles: they cost more to compile than they
# save. A short program always gets them, so that its code does not depend on the number of rows.
_MANY_LOOPS, _FEW_TURNS = 8, 8
_SHORTEST_ROW = 8
_MAX_COPIES = 8  # of one function
_COSTLY = 60  # instructions
_HEADERS = ("collective", "distribution_functions", "special")
_DENSITY = """\
struct Density {
  const real* __restrict__ constants;
  const int* __restrict__ indices;
  real *scratch, *workspace;

  MW_INLINE Density(const real* constants, const int* indices, real* scratch, real* workspace)
      : constants(constants), indices(indices), scratch(scratch), workspace(workspace) {}

  MW_INLINE double evaluate(const Vector& position, Vector& gradient, bool) const {"""
# Any store might change a member, so a C++ compiler would read it again in every turn of a loop.
_CPU_POINTERS = """\
    const real* const constants = this->constants;
    const int* const indices = this->indices;
    real *const scratch = this->scratch, *const workspace = this->workspace;"""


@dataclass(frozen=True)
class Source:
    text: str
    memory: Memory
    tables: Tables


class _Passed(NamedTuple):
    """A value that one piece of the code leaves for another."""

    type: str
    name: str
    cell: str  # of an array


@with_deadline
def emit(
    lowered: Lowered,
    statements: list[Statement],
    loaded: LoadedWriter,
    team: int,
    gpu: bool,
    scratch_limit: int | None = None,
) -> Source:
    """`scratch_limit` is in reals. What does not fit goes to the workspace."""
    model = lowered.model
    shapes = [(*x.shape, x.size, x.offset) for x in (*model.parameters.values(), *model.tuned)]
    sizes = Sizes(loaded, {model.graph.dim, *(n for shape in shapes for n in shape)})
    writer = _Writer(Tables(model, sizes, team, gpu), sizes, Doubles.of(lowered.value), team, gpu)
    return writer.write(lowered, statements, scratch_limit)


def _type_of(expr: Expr) -> str:
    return "int" if expr.op in INTEGERS else "real"


def _function(op: Op) -> str:
    names = [f"x{place}" for place in range(ELEMENTWISE[op].arity)]
    body = ELEMENTWISE[op].cpp.format(*names)
    return f"MW_NOINLINE real call_{op}({', '.join(f'real {x}' for x in names)}) {{ return {body}; }}"


def _row_length(loop: Loop) -> int:
    """If it runs over the elements of matrices, the length of their rows. The CPU vectorises along those."""
    parts = (x for x in loop.body if isinstance(x, Expr) and x.op in (Kind.QUOTIENT, Kind.REMAINDER))
    length = min((x.detail for x in parts if x.args[0] is loop.variable), default=0)
    return length if length >= _SHORTEST_ROW and loop.variable.extent % length == 0 else 0


class _Writer:
    def __init__(self, tables: Tables, sizes: Sizes, doubles: Doubles, team: int, gpu: bool) -> None:
        self._tables, self._sizes, self._doubles, self._team, self._gpu = tables, sizes, doubles, team, gpu
        self._lines, self._depth = [_DENSITY] if gpu else [_DENSITY, _CPU_POINTERS], 2
        self._memory = Memory(sizes)
        self._headers = {f"compiler/ops/{name}.cuh" for name in _HEADERS}
        self._definitions: list[str] = []  # that routines need
        self._in_scan = False
        self._row_length = 0  # of the matrices that the loop being written takes a row at a time
        self._called: set[Op] = set()  # operations that have a function, where an unrolled loop has many
        self._calling = False
        self._unsynced: set[Region] = set()  # written since the last sync
        self._alone = False  # only the first member runs the statements being written
        self._grouping: Grouping | None = None  # orders the rows of the shared loop being written

    def write(self, lowered: Lowered, statements: list[Statement], scratch_limit: int | None) -> Source:
        last, self._function_counts = set(self._doubles.last), long_code.function_counts(statements)
        loops = sum(isinstance(x, Loop) and not self._is_fixed(x.variable.extent) for x in statements)
        self._fewest_tiled_turns = _FEW_TURNS if loops >= _MANY_LOOPS else 0
        self._memory.add(lowered.position, fixed=True)
        self._line(f"position.store({self._memory.pointer(lowered.position)});")
        self._line("Team::sync();")
        terms = [arg for x in self._doubles.last for arg in x.args if arg not in last]
        self._statements(statements, [lowered.violations, *(terms or [lowered.value])])
        self._sync()  # also keeps the next evaluation's position from overtaking a slow reader
        self._line(f"gradient.load({self._memory.pointer(lowered.gradient)});")

        def double(expr: Expr) -> str:
            return f"w{expr.number}" if expr in last else self._double(expr)

        for expr in self._doubles.last:
            self._line(
                f"const double w{expr.number} = {ELEMENTWISE[expr.op].cpp.format(*map(double, expr.args))};"
            )
        if lowered.violations.op is not Kind.LITERAL or lowered.violations.detail:
            self._line(f"if ({self._name(lowered.violations)} > 0) return -mw::infinity<double>();")
        self._line(f"return {double(lowered.value)};")
        self._tables.finish()
        self._memory.place(scratch_limit)
        includes = [f'#include "{header}"' for header in sorted(self._headers)]
        functions = map(_function, sorted(self._called))
        text = "\n".join([*includes, "", *functions, *self._definitions, *self._lines, "  }", "};"])
        return Source(self._sizes.filled_in(text), self._memory, self._tables)

    def _line(self, text: str) -> None:
        self._lines.append("  " * self._depth + text)
        if not len(self._lines) % CHECK_PERIOD:
            check_deadline()

    @contextlib.contextmanager
    def _block(self, opening: str, closing: str = "}") -> Iterator[None]:
        self._line(f"{opening} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self._line(closing)

    def _is_fixed(self, size: int) -> bool:
        return self._sizes.is_fixed(size) or (self._in_scan and abs(size) <= _MAX_FIXED_IN_SCAN)

    def _pointer(self, region: Region) -> str:
        self._memory.add(region, self._is_fixed(region.size))
        return self._memory.pointer(region)

    def _cell(self, expr: Expr) -> str:
        fixed = self._memory.add(expr.region, self._is_fixed(expr.region.size))
        if expr.detail is None:
            return self._memory.cell(expr.region, self._name(expr.args[-1]))
        return self._memory.cell(expr.region, str(expr.detail) if fixed else self._sizes(expr.detail))

    def _name(self, expr: Expr) -> str:
        if expr.op is Kind.LITERAL:
            return self._sizes.loaded.number(expr.detail, "real")
        return f"{'i' if expr.op in INTEGERS else 'v'}{expr.number}"

    def _double(self, expr: Expr) -> str:
        if expr.op is Kind.LITERAL:
            return self._sizes.loaded.number(expr.detail, "double")
        return f"w{expr.number}" if self._doubles.in_place(expr) else f"double({self._name(expr)})"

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
            names += [("double", self._double(expr))] * self._doubles.in_place(expr)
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
        for statement in stores_last(statements) if self._alone else statements:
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
        if expr in self._doubles.precise:
            form = ELEMENTWISE[expr.op].cpp.format(*map(self._double, expr.args))
            self._line(f"const double w{expr.number} = {form};")
            self._line(f"const real v{expr.number} = real(w{expr.number});")
        elif is_declared(expr):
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
            self._headers.add(routine.header)
            if routine.definitions:
                self._definitions.append(routine.definitions(self._team, self._gpu, self._sizes.loaded))
            template = f"<{', '.join(str(int(n)) for n in routine.template)}>" * bool(routine.template)
            self._line(f"{routine.name}{template}({', '.join(map(self._argument, routine.arguments))});")
            self._sync()

    def _argument(self, argument: Region | Spare | Operand | SolverRecord | int) -> str:
        if isinstance(argument, SolverRecord):
            return self._tables.solver_record()
        if isinstance(argument, int):
            return self._sizes(argument)
        if isinstance(argument, Spare):
            argument = Region(argument.reals + argument.per_member * self._team)
            self._memory.add(argument, fixed=True)
        if isinstance(argument, Region):
            return self._pointer(argument)
        source, offset, *_ = argument
        start = self._pointer(source) if isinstance(source, Region) else self._tables.whole(source)
        start += f" + {self._name(offset) if isinstance(offset, Expr) else self._sizes(offset)}"
        strides = map(self._sizes, (argument.matrix, argument.row, argument.column))
        return f"{{{start}, {', '.join(strides)}}}"

    def _form(self, expr: Expr) -> str:
        args = [self._name(arg) for arg in expr.args]
        if operation := ELEMENTWISE.get(expr.op):
            if self._calling and operation.cost > 1:
                self._called.add(operation.op)
                return f"call_{operation.op}({', '.join(args)})"
            form = (operation.loop_form if expr.free else operation.cpp).format(*args)
            if self._gpu and self._function_counts[operation.op] > _MAX_COPIES:
                # In double, or for the costliest, the copies would take most of the time to compile.
                self._called.add(operation.op)
                call = f"call_{operation.op}({', '.join(args)})"
                return call if operation.cost >= _COSTLY else f"sizeof(real) == 8 ? {call} : {form}"
            return form
        match expr.op:
            case Kind.VARIABLE if self._grouping:
                return self._tables.ordering(self._grouping, "rows")
            case Kind.VARIABLE:
                return "at"
            case Kind.AFFINE:
                factors, offset = expr.detail
                terms = [
                    x if n == 1 else f"{self._sizes(n)} * {x}" for n, x in zip(factors, args, strict=True)
                ]
                return " + ".join([*terms, self._sizes(offset)] if offset else terms)
            case Kind.QUOTIENT | Kind.REMAINDER if expr.args[0].shared and expr.detail == self._row_length:
                return "t" if expr.op is Kind.REMAINDER else self._sizes.quotient("first", expr.detail)
            case Kind.QUOTIENT:
                return self._sizes.quotient(args[0], expr.detail)
            case Kind.REMAINDER:
                return (
                    f"{args[0]} - {self._sizes(expr.detail)} * {self._sizes.quotient(args[0], expr.detail)}"
                )
            case Kind.LOAD if expr.region is TUNED_VALUES:
                return f"constants[{args[-1] if expr.detail is None else expr.detail}]"
            case Kind.LOAD:
                return self._cell(expr)
            case Kind.DATUM | Kind.LOOKUP:
                return self._tables.entry(expr, self._grouping, self._name, in_tiles=not self._row_length)
        raise AssertionError(f"{expr.op!r} has no value")

    def _start(self, result: Expr, name: str) -> None:
        self._line(f"real {name} = {'0' if result.detail is Op.ADD else '-mw::infinity<real>()'};")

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
            self._line(f"MW_UNROLL_BY({self._gpu_tile(loop, most=16)})")
        with self._block(f"for (int {turn} = 0; {turn} < {self._sizes(loop.variable.extent)}; ++{turn})"):
            self._body(loop)
            for result in loop.results:
                self._accumulate(result, self._name(result))

    def _serial_loop(self, loop: Loop) -> None:
        turn, updates, was_alone = self._name(loop.variable), loop.results[0].detail, self._alone
        self._sync()
        self._line("// a scan's steps")
        steps, was_in_scan, self._in_scan = self._sizes(loop.variable.extent), self._in_scan, True
        self._alone = not loop.collective
        with self._block("if (Team::lane() == 0)" if self._alone else ""):
            for carry, _ in updates:
                self._line(f"real {self._name(carry)} = {self._name(carry.args[0])};")
            self._line(f"MW_UNROLL_BY({self._gpu_tile(loop) if self._alone else 1})")
            with self._block(f"for (int {turn} = 0; {turn} < {steps}; ++{turn})"):
                self._body(loop)
                for carry, value in updates:
                    self._line(f"const real next{carry.number} = {self._name(value)};")
                for carry, _ in updates:
                    self._line(f"{self._name(carry)} = next{carry.number};")
                self._sync()
        self._alone, self._in_scan = was_alone, was_in_scan
        self._sync()

    def _gpu_tile(self, loop: Loop, most: int = 4) -> int:
        """Rows in flight at once: enough to hide latency, few enough to spare the registers."""
        cost = instructions(loop.body, 1)
        return next((tile for tile in (most, most // 2, 4, 2) if tile * cost <= _GPU_TILE_INSTRUCTIONS), 1)

    def _shared_loop(self, loop: Loop) -> None:
        extent, team = loop.variable.extent, self._team
        totals = [result for result in loop.results if result.op is Kind.TOTAL]
        grouped = [result for result in loop.results if result.op is Kind.GROUP_SUMS]
        self._grouping = grouped[0].detail if grouped else None
        self._line("// rows")
        for total in totals:
            if total in self._doubles.totals:
                self._line(f"double w{total.number} = 0;")
            else:
                self._start(total, self._name(total))
        for result in grouped:
            region, groups = result.region, result.detail.groups
            for column in range(len(result.args)):
                sums = f"{self._pointer(region)} + {self._sizes(column * groups)}"
                self._memory.add(partials := Region(groups + team), self._is_fixed(groups))
                memory = f"{sums}, {self._pointer(partials)}, {self._sizes(groups)}"
                self._line(f"GroupSums g{result.number}_{column}({memory});")
        fixed = self._is_fixed(extent)
        end, tile = str(extent) if fixed else self._sizes(extent), self._gpu_tile(loop)
        if not self._gpu and not grouped and (length := _row_length(loop)):
            self._row_length, count = length, self._sizes(length)
            self._tiles(loop, f"int first = 0; first < {end}; first += {count}", length, count)
            self._row_length = 0
        elif not self._gpu:
            count = end if fixed and extent <= CPU_TILE else f"mw::min({CPU_TILE}, {end} - first)"
            self._tiles(loop, f"int first = 0; first < {end}; first += {CPU_TILE}", CPU_TILE, count)
        else:
            tiled = tile > 1 and extent >= (tile if fixed else self._fewest_tiled_turns) * team
            rolled = (
                not fixed
                or extent > 2 * tile * team
                or instructions(loop.body, 1) > _GPU_TILE_INSTRUCTIONS / 8
            )
            whole = f"{end} - {end} % {tile * team}" if tiled else "0"
            if tiled:
                self._line("MW_UNROLL_BY(1)" if not fixed or extent > 3 * tile * team else "MW_UNROLL")
                self._tiles(loop, f"int first = 0; first < {whole}; first += {tile * team}", tile, str(tile))
            if not (tiled and fixed and extent % (tile * team) == 0):
                self._line("MW_UNROLL_BY(1)" if rolled else "MW_UNROLL")
                turns = f"int first = {whole}; first < {end}; first += {team}"
                self._tiles(loop, turns, 1, "1", f" if (first + Team::lane() < {end})")
        self._unsynced.update(result.region for result in loop.results if result.op is Kind.STORE)
        self._finish_totals(totals, busy=min(extent, team) if fixed else team)
        if self._grouping:
            self._sync()
            bounds = self._tables.bounds(self._grouping)
            for result in grouped:
                for column in range(len(result.args)):
                    self._line(f"g{result.number}_{column}.finish({bounds});")
            self._sync()
        self._grouping = None

    def _tiles(self, loop: Loop, turns: str, tile: int, count: str, guard: str = "") -> None:
        """A tile's rows are independent. Group sums and double sums, which are not, follow the tile."""
        team = self._team
        summed = [result for result in loop.results if result.op is Kind.TOTAL]
        precise = [x for x in summed if x in self._doubles.totals and x.args[0] in self._doubles.precise]
        totals = {
            x: f"{'p' if x in self._doubles.totals else 'v'}{x.number}" for x in summed if x not in precise
        }
        grouped = {
            f"g{result.number}_{column}": value
            for result in loop.results
            if result.op is Kind.GROUP_SUMS
            for column, value in enumerate(result.args)
        }
        rows = "for (int t = 0; t < count; ++t)"
        with self._block(f"for ({turns}){guard}"):
            self._line(f"const int count = {count};")
            for total in filter(self._doubles.totals.__contains__, totals):
                self._start(total, totals[total])
            for name in grouped:
                self._line(f"real {name}_tile[{tile}];")
            self._vectorise(loop, [*totals.values(), *(f"w{x.number}" for x in precise)])
            self._line("MW_UNROLL")
            with self._block(rows):
                self._line(f"const int at = first + Team::lane() + t * {team};")
                self._body(loop)
                for result in loop.results:
                    if result.op is Kind.STORE:
                        self._line(f"{self._cell(result)} = {self._name(result.args[0])};")
                for total, name in totals.items():
                    self._accumulate(total, name)
                for total in precise:
                    self._line(f"w{total.number} += {self._double(total.args[0])};")
                for name, value in grouped.items():
                    self._line(f"{name}_tile[t] = {self._name(value)};")
            for total in totals:
                if total in self._doubles.totals:
                    self._line(f"w{total.number} += p{total.number};")
            if self._grouping:
                self._line("MW_UNROLL")
                with self._block(rows):
                    self._line(f"const int at = first + Team::lane() + t * {team};")
                    self._line(f"const int slot = {self._tables.ordering(self._grouping, 'slots')};")
                    for name in grouped:
                        self._line(f"{name}.add(slot, {name}_tile[t]);")

    def _finish_totals(self, totals: list[Expr], busy: int) -> None:
        """Only the first `busy` members have terms."""
        warps = f"<{ceil_div(busy, 32)}>" if 0 < busy <= self._team - 32 else ""
        sums = [t for t in totals if t not in self._doubles.totals and t.detail is Op.ADD]
        for kind, combine, names in (
            ("double", "Add", [f"w{t.number}" for t in totals if t in self._doubles.totals]),
            ("real", "Add", [f"v{t.number}" for t in sums]),
            ("real", "Larger", [f"v{t.number}" for t in totals if t.detail is Op.MAXIMUM]),
        ):
            if names and self._team > 1:
                with self._block(""):
                    self._line(f"{kind} all[] = {{{', '.join(names)}}};")
                    self._line(f"Team::reduce{warps}(all, Team::{combine}{{}});")
                    self._line(" ".join(f"{name} = all[{i}];" for i, name in enumerate(names)))
        for total in totals:
            if total in self._doubles.totals:
                self._line(f"const real v{total.number} = real(w{total.number});")
