"""Runs a PyTensor graph: PyTensor computes what depends on data alone, and the rest becomes nodes."""

import functools
import sys
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pytensor
from pymc.ode import DifferentialEquation
from pymc.pytensorf import rewrite_pregrad
from pytensor.compile.builders import OpFromGraph
from pytensor.gradient import DisconnectedGrad, ZeroGrad, disconnected_grad
from pytensor.graph.basic import Constant
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.db import RewriteDatabaseQuery
from pytensor.graph.traversal import toposort
from pytensor.scan.op import Scan
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.random.type import RandomType

from mixwell.frontends.pymc import ode
from mixwell.frontends.pymc.loops import run_scan
from mixwell.frontends.pymc.operations import BLOCKWISE, RULES, Rule, core_op, inner_graph, perform
from mixwell.frontends.pymc.scalars import LOGIC, chained, unsupported
from mixwell.modeling.conditions import checked_by_element
from mixwell.modeling.elementwise import holds_bits
from mixwell.modeling.graph import Graph, Value
from mixwell.modeling.indexing import read
from mixwell.modeling.refusals import Unsupported
from mixwell.modeling.tensors import Tensor, known, reshape, stack

# With fewer rewrites, densities are -inf in the tails. Later ones only serve PyTensor's own back ends.
_REWRITES = "ShapeOpt", "canonicalize", "stabilize", "specialize"
_LEFT_OUT = "cxx_only", "BlasOpt", "inplace", "reuse_decomposition_multiple_solves"
_REMEDIES = {
    **dict.fromkeys(["Eig", "Schur"], "For a symmetric matrix use eigh; otherwise apply it to data alone"),
    "SVD": "It also serves the spectral and nuclear norms. Use eigh of x.T @ x, or apply it to data alone",
    "FromFunctionOp": "The server runs no Python; write the function with PyTensor operations",
}


class Translator:
    def __init__(self, graph: Graph, check_bounds: bool, bodies: dict[Any, FunctionGraph]) -> None:
        """`bodies` keeps the rewritten graphs inside operations, for later translations of the same model."""
        self.graph, self.has_latents = graph, False
        self.binary: Collection[str] = ()  # the discrete latents that are 0 or 1
        checks = "local_check_parameter_to_ninf_switch" if check_bounds else "local_remove_check_parameter"
        # Asking for a rewrite before its module is loaded would make that module's import fail.
        named_axes = ["lower_xtensor"] if "pytensor.xtensor" in sys.modules else []
        self._query = RewriteDatabaseQuery([*_REWRITES, *named_axes, checks], exclude=_LEFT_OUT)
        self._bodies = bodies

    def rewritten(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> FunctionGraph:
        """A copy, with the same rewrites for stability that PyMC's own compiled density gets."""
        copy = FunctionGraph(list(inputs), list(outputs), clone=True)
        halted = any(isinstance(node.op, DisconnectedGrad | ZeroGrad) for node in copy.apply_nodes)
        query = self._query.excluding("local_view_op") if halted and _pymc_halts_gradients() else self._query
        pytensor.compile.optdb.query(query).rewrite(copy)
        return copy

    def call(self, op: Any, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The graph inside an operation."""
        if op not in self._bodies:
            inner = inner_graph(op)
            self._bodies[op] = self.rewritten(inner.inputs, inner.outputs)
        values = dict(zip(self._bodies[op].inputs, inputs, strict=True))
        return [self.compute(output, values) for output in self._bodies[op].outputs]

    def compute(self, output: Any, values: dict[Any, Tensor]) -> Tensor:
        for node in toposort([output], blockers=values):
            inputs = [x.data if isinstance(x, Constant) else values[x] for x in node.inputs]
            results = self.apply(node, inputs)
            values.update((x, _conformed(y, x)) for x, y in zip(node.outputs, results, strict=True))
        return output.data if isinstance(output, Constant) else values[output]

    def apply(self, node: Any, inputs: list[Tensor]) -> list[Tensor]:
        op, name = node.op, type(core_op(node)).__name__
        if isinstance(op, Scan):
            return run_scan(self.graph, op, inputs, lambda given: self.call(op, given))
        if any(isinstance(x.type, RandomType) for x in node.outputs):
            raise Unsupported(
                f"it draws random numbers ({getattr(op, 'name', None) or name}), so it is no function of "
                "the parameters; declare that draw as a variable of the model, or pass it as data"
            )
        if name == "AllocEmpty" and known(*inputs):
            return [np.zeros(tuple(map(int, inputs)))]
        if known(*inputs) and not isinstance(core_op(node), OpFromGraph | Scan):
            return perform(node, inputs)
        logic = LOGIC.get(type(getattr(op, "scalar_op", op)).__name__)
        of_integers = logic not in (None, "not") and node.outputs[0].dtype not in ("bool", "int8")
        if logic and of_integers and all(holds_bits(x, self.binary) for x in inputs):
            return [chained(logic, *inputs)]
        if not known(*inputs) and (rule := _rule(node)):
            results = rule(node, *inputs)
            if self.has_latents and isinstance(results, Value):
                results = checked_by_element(results)
            return results if isinstance(results, list) else [results]
        # The user wrote none of the operations inside it.
        if name == "SolveDiscreteARE" and not known(*inputs):
            raise unsupported("solve_discrete_are", "Iterate the Riccati equation in a scan")
        if isinstance(op, DifferentialEquation):
            return [ode.solve(self, op, *inputs), None]
        if isinstance(op, OpFromGraph):
            return self.call(op, inputs)
        if isinstance(op, Blockwise):
            return self._one_by_one(node, inputs)
        raise unsupported(name, _REMEDIES.get(name, ""))

    def _one_by_one(self, node: Any, inputs: list[Tensor]) -> list[Tensor]:
        """A Blockwise whose operation has no rule for leading axes, unrolled over them."""
        axes = node.op.batch_ndim(node)
        core = node.op._create_dummy_core_node(node.inputs)
        batch, results = np.broadcast_shapes(*(x.shape[:axes] for x in inputs)), []
        for index in np.ndindex(*batch):
            entries = []
            for x in inputs:
                places = [np.array(at % n) for at, n in zip(index, x.shape, strict=False)]
                entries.append(read(x, [*places, *np.indices(x.shape[axes:], sparse=True)], x.shape[axes:]))
            results.append(self.apply(core, entries))
        return [reshape(stack(parts), batch + np.shape(parts[0])) for parts in zip(*results, strict=True)]


@functools.cache
def _pymc_halts_gradients() -> bool:
    """Older releases rewrite `disconnected_grad` and `zero_grad` away before they differentiate."""
    return rewrite_pregrad(disconnected_grad(pytensor.tensor.scalar())).owner is not None


def _rule(node: Any) -> Rule | None:
    table = BLOCKWISE if isinstance(node.op, Blockwise) else RULES
    classes = type(core_op(node)).__mro__
    names = (kind.__name__ for kind in classes if kind.__module__.startswith(("pytensor", "pymc")))
    return next((table[name] for name in names if name in table), None)


def _conformed(x: Tensor, variable: Any) -> Tensor:
    """A rule may settle a result without a node, in any dtype."""
    if isinstance(x, np.ndarray | np.generic | int | float) and hasattr(variable.type, "dtype"):
        array = np.asarray(x, variable.type.dtype)
        return array if hasattr(variable.type, "broadcastable") else array[()]
    return x
