"""PyTensor's tensor operations, by the name of their class. A rule takes the node, then its inputs."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from pytensor.tensor.subtensor import get_idx_list

from mixwell.frontends.pymc.scalars import scalar_operation
from mixwell.modeling import functions
from mixwell.modeling.functions import ELEMENTWISE
from mixwell.modeling.graph import Value
from mixwell.modeling.indexing import numpy_coordinates, read, rearranged, write
from mixwell.modeling.tensors import (
    Tensor,
    Unsupported,
    broadcast,
    concat,
    graph_of,
    known,
    lift,
    reshape,
    stack,
    transpose,
    where,
)

Rule = Callable[..., Any]
_REDUCTIONS = {"Add": "sum", "Mul": "prod", "Maximum": "max", "Minimum": "min", "AND": "all", "OR": "any"}


def perform(node: Any, inputs: list[Any]) -> list[Any]:
    """Let PyTensor run a node, in Python."""
    storage: list[list[Any]] = [[None] for _ in node.outputs]
    with np.errstate(all="ignore"):
        node.op.perform(node, inputs, storage)
    return [cell[0] for cell in storage]


def core_op(node: Any) -> Any:
    """The operation inside a Blockwise."""
    return getattr(node.op, "core_op", node.op)


def _settled(x: Tensor, what: str) -> Any:
    if not known(x):
        raise Unsupported(f"{what} depends on a parameter or on a scan's step; choose with pt.switch instead")
    return x


def _axes(node: Any, x: Value) -> list[int]:
    axis = node.op.axis
    return list(range(x.ndim)) if axis is None else [a % x.ndim for a in np.atleast_1d(axis).tolist()]


def _reduce(node: Any, x: Value) -> Value:
    name = type(node.op.scalar_op).__name__.removeprefix("Scalar")
    if name not in _REDUCTIONS:
        raise Unsupported(f"a reduction by {name} is not supported; use a sum, a product or a maximum")
    return functions.reduce(_REDUCTIONS[name], x, _axes(node, x))


def _dim_shuffle(node: Any, x: Value) -> Value:
    order = [axis for axis in node.op.new_order if axis != "x"]
    moved = (
        transpose(x, order + [a for a in range(x.ndim) if a not in order]) if order != sorted(order) else x
    )
    return moved.reshape(1 if axis == "x" else x.shape[axis] for axis in node.op.new_order)


def _reshape(_: Any, x: Value, shape: Tensor) -> Value:
    return x.reshape(np.broadcast_to(False, x.size).reshape(_settled(shape, "a shape")).shape)


def _join(node: Any, *inputs: Tensor) -> Tensor:
    axis, *pieces = (node.op.axis, *inputs) if hasattr(node.op, "axis") else inputs
    return concat(pieces, int(axis))


def _key(node: Any, indices: tuple[Any, ...]) -> list[Any]:
    variables = node.inputs[len(node.inputs) - len(indices) :]
    if any(not known(x) and v.dtype == "bool" for x, v in zip(indices, variables, strict=True)):
        raise Unsupported(
            "a mask that depends on a parameter changes the shape; choose with pt.switch instead"
        )
    key = list(get_idx_list([None, *indices], node.op.idx_list) if hasattr(node.op, "idx_list") else indices)
    for entry in key:
        for end in (entry.start, entry.stop, entry.step) if isinstance(entry, slice) else ():
            _settled(end, "the end of a slice")
    return key


def _subtensor(node: Any, x: Tensor, *indices: Any) -> Tensor:
    return read(x, *numpy_coordinates(x.shape, _key(node, indices)))


def _inc_subtensor(node: Any, x: Tensor, updates: Tensor, *indices: Any) -> Tensor:
    coordinates, shape = numpy_coordinates(x.shape, _key(node, indices))
    updates = broadcast(reshape(updates, np.shape(updates)[max(np.ndim(updates) - len(shape), 0) :]), shape)
    if node.op.set_instead_of_inc:
        return write(x, coordinates, updates, add=False)
    if getattr(node.op, "ignore_duplicates", False):
        return write(x, coordinates, read(x, coordinates, shape) + updates, add=False)
    return write(x, coordinates, updates, add=True)


def _moves(count: int | None) -> Rule:
    """For an operation that only moves the elements of its first `count` inputs: run it on their places."""

    def rule(node: Any, *inputs: Tensor) -> list[Tensor]:
        moved, others = inputs[:count], inputs[len(inputs[:count]) :]
        starts = np.cumsum([1, *map(np.size, moved)])
        places = [
            np.arange(np.size(x), dtype=float).reshape(np.shape(x)) + at
            for x, at in zip(moved, starts, strict=False)
        ]
        results = perform(node, [*places, *(_settled(x, "a size or an index") for x in others)])
        if len(moved) == 1 and all(result.all() for result in results):
            return [rearranged(moved[0], result.astype(int) - 1) for result in results]
        pool = concat([np.zeros(1), *(reshape(x, [np.size(x)]) for x in moved)], 0)
        return [rearranged(pool, result.astype(int)) for result in results]

    return rule


def _accumulate(node: Any, x: Value) -> Value:
    x, axis = (x.reshape([x.size]), 0) if node.op.axis is None else (x, node.op.axis % x.ndim)
    return functions.accumulate(node.op.mode, x, axis)


def _argmax(node: Any, x: Value) -> Value:
    axes = _axes(node, x)
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    rows = transpose(x, kept + axes).reshape(
        [*(x.shape[a] for a in kept), math.prod(x.shape[a] for a in axes)]
    )
    return functions.argmax(rows, len(kept))


def _sort(node: Any, x: Value, axis: Any = None) -> Value:
    axis = int(node.op.axis if axis is None else axis) % x.ndim
    places = np.broadcast_to(np.indices(x.shape, sparse=True)[axis], x.shape)
    return functions.sorted_by(x, [places if type(node.op).__name__ == "ArgSortOp" else x], axis)[0]


def _searchsorted(node: Any, ordered: Tensor, x: Tensor, *sorter: Tensor) -> Value:
    below = ELEMENTWISE["lt" if node.op.side == "left" else "le"]
    return below(ordered, reshape(x, (*np.shape(x), 1))).sum(-1)


def _log_softmax(node: Any, x: Value) -> Value:
    return x - x.reduce("logsumexp", _axes(node, x), keepdims=True)


def _dot(_: Any, a: Tensor, b: Tensor) -> Value:
    graph = graph_of(a, b)
    if hasattr(b, "tocoo"):
        return transpose(
            product := _dot(None, b.T, transpose(a, range(a.ndim)[::-1])), range(product.ndim)[::-1]
        )
    if not hasattr(a, "tocoo"):
        return lift(graph, a) @ lift(graph, b)
    entries = a.tocoo()
    weights = entries.data.reshape(-1, *[1] * (b.ndim - 1))
    return (b.take(entries.col) * weights).group_sums(entries.row, a.shape[0])


def _check(node: Any, x: Tensor, *conditions: Tensor) -> Tensor:
    """A check that would raise is a density of zero."""
    if known(*conditions):
        perform(node, [np.zeros(()), *conditions])
        return x
    holds = functools.reduce(ELEMENTWISE["and"], sorted(conditions, key=known))
    if getattr(node.op, "can_be_replaced_by_ninf", False):
        return where(holds, x, -math.inf)
    graph_of(*conditions).require(f"the check {node.op.msg!r}", lift(graph_of(*conditions), holds))
    return x


def _solver(solve: Callable[[Any, Value, Value], Value]) -> Rule:
    def rule(node: Any, a: Tensor, b: Tensor) -> Value:
        op, (a, b) = core_op(node), (lift(graph_of(a, b), x) for x in (a, b))
        x = solve(op, a, b.reshape((*b.shape, 1)) if op.b_ndim == 1 else b)
        return x.reshape(x.shape[:-1]) if op.b_ndim == 1 else x

    return rule


def _solve(op: Any, a: Value, b: Value) -> Value:
    if op.assume_a[:3] in ("pos", "sym", "her"):  # these read one triangle
        a = where(np.tri(a.shape[-1], dtype=bool) == op.lower, a, a.transposed())
    return functions.solve(a, b, op.assume_a.startswith("pos"))


def _cholesky(node: Any, a: Value) -> Value:
    return a.cholesky() if core_op(node).lower else a.transposed().cholesky().transposed()


def _convolve(_: Any, x: Tensor, kernel: Tensor, full: Tensor) -> Value:
    x, kernel = sorted([x, kernel], key=lambda operand: -operand.shape[-1])
    width = kernel.shape[-1]
    if np.all(_settled(full, "a convolution's mode")):
        x = concat([margin := np.zeros((*x.shape[:-1], width - 1)), x, margin], -1)
    shape = (*x.shape[:-1], x.shape[-1] - width + 1, width)
    *batch, place, tap = np.indices(shape, sparse=True)
    windows = read(x, [*batch, place + width - 1 - tap], shape)
    return ELEMENTWISE["mul"](windows, reshape(kernel, (*kernel.shape[:-1], 1, width))).sum(-1)


def _interpolate(node: Any, x: Value) -> Value:
    """PyMC's Interpolated density: straight between knots, and zero outside them."""
    spline = node.op.spline
    knots, heights = spline.get_knots(), spline.get_coeffs()
    if len(knots) != len(heights) or spline.ext != 1:
        raise Unsupported("a spline must have degree 1 and be zero outside its knots, as Interpolated's is")
    column, ends = x.reshape((*x.shape, 1)), np.append(knots[1:-1], np.nextafter(knots[-1], math.inf))
    inside = (column >= knots[:-1]).apply("logical_and", column < ends)
    return inside.where((column - knots[:-1]) * (np.diff(heights) / np.diff(knots)) + heights[:-1], 0).sum(-1)


def _if_else(node: Any, condition: Tensor, *branches: Tensor) -> list[Tensor]:
    first, second = branches[: len(node.outputs)], branches[len(node.outputs) :]
    if known(condition):
        return list(first if condition else second)
    return [where(condition, x, y) for x, y in zip(first, second, strict=True)]


# These hold for a batch too, so they serve inside a Blockwise.
BATCHED: dict[str, Rule] = {
    **dict.fromkeys(["Dot", "BatchedDot", "StructuredDot"], _dot),
    **dict.fromkeys(
        ["ExtractDiag", "Repeat", "Split", "PermuteRowElements", "JoinDims", "SplitDims"], _moves(1)
    ),
    **dict.fromkeys(["FillDiagonal", "FillDiagonalOffset"], _moves(2)),
    "BlockDiagonal": _moves(None),
    "Cholesky": _cholesky,
    "SolveTriangular": _solver(lambda op, a, b: a.triangular_solve(b, op.lower, op.unit_diagonal)),
    "CholeskySolve": _solver(lambda op, a, b: functions.cholesky_solve(a if op.lower else a.transposed(), b)),
    "Solve": _solver(_solve),
    "MatrixInverse": lambda _, a: a.inverse(),
    "Det": lambda _, a: functions.determinant(a),
    "SLogDet": lambda _, a: list(a.slogdet()),
    "PosDefMatrix": lambda _, a: functions.reduce("all", a.cholesky().diagonal() > 0, [a.ndim - 2]),
    "Convolve1d": _convolve,
}
RULES: dict[str, Rule] = {
    **BATCHED,
    **dict.fromkeys(["Subtensor", "AdvancedSubtensor", "AdvancedSubtensor1"], _subtensor),
    **dict.fromkeys(["IncSubtensor", "AdvancedIncSubtensor", "AdvancedIncSubtensor1"], _inc_subtensor),
    **dict.fromkeys(["ZeroGrad", "DisconnectedGrad"], lambda _, x: x.apply("stop_gradient")),
    **dict.fromkeys(
        ["TypeCastingOp", "ViewOp", "DeepCopyOp", "SpecifyShape", "CpuContiguous"], lambda _, x, *shape: x
    ),
    **dict.fromkeys(["TensorFromScalar", "ScalarFromTensor"], lambda _, x: x),
    **dict.fromkeys(["SortOp", "ArgSortOp"], _sort),
    "Elemwise": lambda node, *operands: scalar_operation(node.op.scalar_op, node, list(operands)),
    "ScalarOp": lambda node, *operands: scalar_operation(node.op, node, list(operands)),
    "CAReduce": _reduce,
    "DimShuffle": _dim_shuffle,
    "Reshape": _reshape,
    "Shape": lambda _, x: np.array(x.shape, np.int64),
    "Shape_i": lambda node, x: np.array(x.shape[node.op.i], np.int64),
    "Alloc": lambda _, x, *shape: broadcast(x, [int(_settled(n, "a shape")) for n in shape]),
    "MakeVector": lambda _, *entries: stack(entries),
    "Join": _join,
    "CumOp": _accumulate,
    "Argmax": _argmax,
    "SearchsortedOp": _searchsorted,
    "LogSoftmax": _log_softmax,
    "Softmax": lambda node, x: _log_softmax(node, x).exp(),
    "LogSumExp": lambda node, x: x.reduce("logsumexp", _axes(node, x)),
    "LogAddExp": lambda _, *operands: functools.reduce(ELEMENTWISE["logaddexp"], sorted(operands, key=known)),
    "XLogY": lambda _, x, y: ELEMENTWISE["xlogy"](x, y),
    "XLog1PY": lambda _, x, y: ELEMENTWISE["xlog1py"](x, y),
    "CheckAndRaise": _check,
    "SplineWrapper": _interpolate,
    "IfElse": _if_else,
}
