"""The solutions of differential equations, and their slopes.

The inputs are the times since the start (..., times), and the free and fixed inputs (..., at least 1) of the
`System` that is the attribute. Gradients come from forward sensitivities: one solve gives the states and
their slopes in every free input, with the error of both controlled. An adjoint would need a second solve that
waits for the first, and backwards in time a decaying system is unstable. Slopes in different inputs need no
such wait.
"""

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mixwell_kernels.compiler.graph.nodes import Attributes, Node, Parts, Shape
from mixwell_kernels.compiler.graph.op import Op
from mixwell_kernels.compiler.graph.system import System
from mixwell_kernels.compiler.lowering.elements import Element, Lowering, Requests, TensorOperation
from mixwell_kernels.compiler.lowering.operands import Located
from mixwell_kernels.compiler.lowering.scalars import SOLVER_RECORD, Expr, Kind, Operand, Region, Routine
from mixwell_kernels.compiler.ops import ode_code
from mixwell_kernels.errors import ToolchainError
from mixwell_kernels.runtime import Backend, Program, backend_for, ceil_div, devices
from mixwell_kernels.runtime.loaded import LoadedWriter

HEADER = "compiler/ops/ode.cuh"
_BLOCK = 64
_LAUNCH_INSTRUCTIONS = {True: 1 << 35, False: 1 << 29}  # on a GPU, and on the CPU
_LAUNCH_ELEMENTS = 1 << 27


class _Flows(list[System]):
    """The solves so far, whose places name their code."""


class _Solving(TensorOperation):
    arity = 3
    internal = True

    def step_attributes(self, attributes: Attributes, steps: int) -> Attributes:
        return attributes

    def step_work(self, node: Node) -> float:
        return math.inf

    def is_stored(self, lowering: Lowering, node: Node) -> bool:
        return True


class Solve(_Solving, op=Op.ODE):
    """(..., times, states). Where a solve fails, the states at the last time are NaN."""

    def shape(self, shapes: list[Shape], attributes: Any) -> Shape:
        return (*shapes[0], len(attributes[0].states))

    def torch_form(self, times: Tensor, free: Tensor, fixed: Tensor, system: System) -> Tensor:
        return _solved(system, [times, free, fixed], with_slopes=False)[..., 0]

    def gradient(self, g: Node, out: Node, *inputs: Node) -> Parts:
        system: System = out.attributes[0]
        last, free = len(out.shape), len(system.free)
        products = g.reshape(*g.shape, 1) * out.graph.apply(Op.ODE_SLOPES, inputs, out.attributes)
        in_free = products.slice(last, 0, free).sum(last - 2, last - 1) if free else None
        in_times = products.slice(last, free, free + 1).sum(last - 1, last) if system.moving_times else None
        return [in_times, in_free, None]

    def element(self, lowering: Lowering, node: Node, at: Element) -> Requests[Expr]:
        return _loaded(lowering, node, at, 0)


class Slopes(_Solving, op=Op.ODE_SLOPES):
    """(..., times, states, columns): in each free input, and then, if parameters move the times, in those."""

    def shape(self, shapes: list[Shape], attributes: Any) -> Shape:
        return (*shapes[0], len(attributes[0].states), attributes[0].columns)

    def torch_form(self, times: Tensor, free: Tensor, fixed: Tensor, system: System) -> Tensor:
        return _solved(system, [times, free, fixed], with_slopes=True)[..., 1:]

    def element(self, lowering: Lowering, node: Node, at: Element) -> Requests[Expr]:
        solve = node.graph.apply(Op.ODE, node.inputs, node.attributes)
        return _loaded(lowering, solve, at[:-1], lowering.scalars.affine([(at[-1], 1)], 1))


def _loaded(lowering: Lowering, solve: Node, at: Element, column: Any) -> Requests[Expr]:
    """In memory the order is column, state, time and system, so that neighbouring members read neighbours."""
    if solve not in lowering.results:
        lowering.results[solve] = yield from _call(lowering, solve)
    (*batch, length, states), (*system, time, state) = solve.shape, at
    shape = 1 + solve.attributes[0].columns, states, length, *batch
    return lowering.load(
        lowering.results[solve], lowering.scalars.flatten((column, state, time, *system), shape)
    )


def _call(lowering: Lowering, solve: Node) -> Requests[Expr]:
    system: System = solve.attributes[0]
    count, length = math.prod(solve.shape[:-2]), solve.shape[-2]
    inputs = []
    for source in solve.inputs:
        inputs.append((yield from _rows(lowering, source)))
    flows, out = lowering.state(_Flows), Region(solve.size * (1 + system.columns))
    name = f"Flow{len(flows)}"
    flows.append(system)

    def definitions(team: int, gpu: bool, loaded: LoadedWriter) -> str:
        return ode_code.flow_code(system, name, ode_code.columns_per_member(system, count, team, gpu), loaded)

    arguments: tuple[Any, ...] = (out, *(x.operand for x in inputs), count, length, SOLVER_RECORD)
    cost = functools.partial(ode_code.instructions, system, count, length)
    routine = Routine(f"ode::solve_in_team<{name}, Team>", (), arguments, cost, HEADER, definitions)
    return lowering.scalars.make(
        Kind.ROUTINE, [x for each in inputs for x in each.after], routine, region=out
    )


def _rows(lowering: Lowering, node: Node) -> Requests[Located]:
    """A row for each system. Data are read from their table, and a row that all share is kept once."""
    shared = node.core.size == node.shape[-1] and node.core.shape[-1:] in ((), node.shape[-1:])
    source, stride = (node.core, 0) if shared else (node, node.shape[-1])
    if not source.varies:
        return Located(Operand(source, 0, 0, stride, 1), [])
    copy = yield from lowering.buffer(source)
    return Located(Operand(copy.region, 0, 0, stride, 1), [copy])


@functools.lru_cache(64)
def program(system: System, with_slopes: bool, gpu: bool) -> Program:
    """A kernel that only solves, for draws' variables and likelihoods."""
    columns = ode_code.columns_per_member(system, 1, 1, gpu) * with_slopes
    code = ode_code.flow_code(system, "Flow", columns, loaded := LoadedWriter())
    constants: dict[str, Any] = {"real": torch.float64, "BLOCK": _BLOCK, "SLOPES": with_slopes}
    return Program.of("compiler/ops/ode.cu", f'#include "{HEADER}"\n{code}', **constants).with_values(
        loaded.finish()
    )


def prepare_solver(system: System, backend: Backend) -> None:
    """Start compiling the kernel with which the interpreter solves it."""
    backend.kernel_in_background(program(system, False, backend.gpu), "solve")


def _solved(system: System, inputs: list[Tensor], with_slopes: bool) -> Tensor:
    """(points, ..., times, states, columns), with the values in column 0."""
    # Not torch's broadcast_shapes, whose first call takes seconds to import SymPy.
    batch = torch.Size(np.broadcast_shapes(*(x.shape[:-1] for x in inputs)))
    home, length = inputs[0].device, inputs[0].shape[-1]
    shape = 1 + system.columns * with_slopes, len(system.states), length
    result = inputs[0].new_empty(batch.numel(), length, shape[1], shape[0])
    if result.numel():
        backend = _backend(home)
        kernel = backend.kernel(program(system, with_slopes, backend.gpu), "solve")
        rows = [x.expand(*batch, -1).reshape(batch.numel(), -1) for x in inputs]
        affordable = _LAUNCH_INSTRUCTIONS[backend.gpu] / ode_code.instructions(system, 1, length, 1)
        most = max(1, min(int(affordable), _LAUNCH_ELEMENTS // math.prod(shape)))
        for first in range(0, len(result), most):
            times, free, fixed = (x[first : first + most].to(backend.device).contiguous() for x in rows)
            out = times.new_empty(*shape, count := len(times))
            threads = _BLOCK if backend.gpu else 1
            blocks = min(ceil_div(count, threads), backend.processors * 32)
            kernel(blocks, threads, out=out, times=times, free=free, fixed=fixed, count=count, length=length)
            result[first : first + most] = out.permute(3, 2, 1, 0)
    return result.view(*batch, *result.shape[1:])


def _backend(device: torch.device) -> Backend:
    """A server with a GPU interprets some nodes on the CPU, and need not have a C++ compiler."""
    try:
        return backend_for(device)
    except ToolchainError:
        if not devices.backends:
            raise
        return next(iter(devices.backends.values()))
