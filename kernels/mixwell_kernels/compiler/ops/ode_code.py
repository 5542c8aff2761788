"""Writes a system of differential equations as the `Flow` of ode.cuh. Only numbers reach the text."""

from collections.abc import Sequence

from mixwell_kernels.compiler.graph.nodes import Node, ancestors
from mixwell_kernels.compiler.graph.system import Method, System
from mixwell_kernels.compiler.ops.elementwise import COSTS, ELEMENTWISE
from mixwell_kernels.runtime import ceil_div, next_power_of_two
from mixwell_kernels.runtime.loaded import LoadedWriter

# A step keeps nine copies of the states and their slopes. This many float32 values in each fit the registers.
_REGISTER_VALUES = 16
_LARGE_TEAM = 512  # whose members have half as many registers
_CPU_VALUES = 8
_MAX_INLINED = 400  # instructions of a flow, of which a step has six copies
_USUAL_STEPS = 80
_IMPLICIT_COST = 5  # explicit steps
_BUSY_THREADS = 256  # keep a multiprocessor's schedulers busy, since a step has many independent operations
_SHARED_WARP_COST = 1.3  # chains in one warp wait for each other's solves


def columns_per_member(system: System, count: int, team: int, gpu: bool) -> int:
    """How many columns of slopes a member carries. It also solves for the states, so members never meet."""
    if not (free := len(system.free)):
        return 0
    if not gpu:  # with the values, the columns fill whole vectors
        return min(next_power_of_two(free + 1), _CPU_VALUES) - 1
    words = len(system.states) * (1 + system.solver.needs_float64) * (1 + (team >= _LARGE_TEAM))
    most = min(max(1, _REGISTER_VALUES // words - 1), ceil_div(free, max(1, team // count)))
    return ceil_div(free, ceil_div(free, most))


def instructions(system: System, count: int, length: int, team: int) -> float:
    """Of one member, for `count` systems with `length` times, if they take a usual number of steps."""
    columns = columns_per_member(system, count, team, team > 1)
    tasks = count * (ceil_div(len(system.free), columns) if columns else 1)
    values, method = len(system.states) * (1 + columns), system.solver.method
    step = 6 * _cost(system.rates) * (1 + 1.5 * columns) + 38 * values + 50
    steps = _USUAL_STEPS + length * (system.reads_time or method is Method.IMPLICIT)
    solve = steps * step * (_IMPLICIT_COST if method is Method.IMPLICIT else 1) + length * (8 * values + 20)
    crowding = max(1, min(tasks, team) / _BUSY_THREADS) * (_SHARED_WARP_COST if 1 < team < 32 else 1)
    return ceil_div(tasks, team) * solve * crowding


def _cost(roots: Sequence[Node]) -> int:
    return sum(COSTS[node.op] for node in ancestors(roots) if node.inputs)


def flow_code(system: System, name: str, columns: int, loaded: LoadedWriter) -> str:
    solver = system.solver
    numbers = (solver.rtol, solver.atol, solver.max_step)
    settings = [*(loaded.number(x, "double") for x in numbers), loaded.size(solver.max_steps)]
    sizes = {"STATES": system.states, "FREE": system.free, "FIXED": system.fixed}
    flags = {
        "READS_TIME": system.reads_time,
        "BREAKS": system.has_breaks,
        "MOVING_BREAKS": system.has_moving_breaks,
        "MOVING_TIMES": system.moving_times,
    }
    lines = [
        f"using Number = {'double' if solver.needs_float64 else 'real'};",
        f"static constexpr ode::Method METHOD = ode::Method::{solver.method.name};",
        f"static constexpr int {', '.join(f'{k} = {len(x)}' for k, x in sizes.items())};",
        f"static constexpr int COLUMNS = {columns};",
        f"static constexpr bool {', '.join(f'{k} = {str(x).lower()}' for k, x in flags.items())};",
        f"static MW_INLINE ode::Settings settings() {{ return {{{', '.join(settings)}}}; }}",
        *_function(system, "start", system.starts, loaded),
        *_function(system, "rates", system.rates, loaded),
        *_function(system, "next_break", [system.next_break], loaded),
    ]
    return "\n".join([f"struct {name} {{", *(f"  {line}" for line in lines), "};"])


def _function(system: System, name: str, roots: list[Node], loaded: LoadedWriter) -> list[str]:
    """Column 0 of `y` and `out` has values. Column c has slopes in the free input `first + c - 1`."""
    names = {system.elapsed: "elapsed", system.piece: "piece"}
    names |= {x: f"real(in.fixed[{k}])" for k, x in enumerate(system.fixed)}
    for k, x in enumerate(system.free):
        names |= {x: f"real(in.free[{k}])", system.seeds[x]: f"mw::indicator<real>(first + c == {k + 1})"}
    for k, x in enumerate(system.states):
        names |= {x: f"y[{k}][0]", system.seeds[x]: f"y[{k}][c]"}
    slopes, of_column = system.slopes(roots), set(system.seeds.values())
    once: list[str] = []
    each: list[str] = []
    for node in ancestors([*roots, *slopes]):
        if node.literal is not None:
            names[node] = loaded.number(node.literal, "real")
        elif node.inputs:
            names[node] = f"v{len(once) + len(each)}"
            form = ELEMENTWISE[node.op].loop_form.format(*(names[x] for x in node.inputs))
            if not of_column.isdisjoint(node.inputs):
                of_column.add(node)
            (each if node in of_column else once).append(f"const real {names[node]} = {form};")
    each += [f"out[{k}][c] = c ? {names[slopes[k]]} : {names[x]};" for k, x in enumerate(roots)]
    inlining = "MW_INLINE" if _cost(roots) <= _MAX_INLINED else "MW_NOINLINE"
    return [
        "template <class real, int W, class Inputs>",
        f"static {inlining} void {name}(const Inputs& in, int first, real elapsed, real piece, "
        f"const real (&y)[STATES][W], real (&out)[{len(roots)}][W]) {{",
        *(f"  {line}" for line in once),
        "  ODE_COLUMNS(c) {",
        *(f"    {line}" for line in each),
        "  }",
        "}",
    ]
