"""PyTensor's tensor operations, by the name of their class. A rule takes the node, then its inputs."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from pytensor.tensor.subtensor import get_idx_list

from mixwell.frontends.pymc.scalars import chained, scalar_operation
from mixwell.modeling import matrices, reductions, tensors
from mixwell.modeling.elementwise import elementwise
from mixwell.modeling.graph import Value
from mixwell.modeling.indexing import numpy_coordinates, pad, pool, pool_places, read, write
from mixwell.modeling.refusals import Unsupported
from mixwell.modeling.tensors import Tensor, broadcast, known, lift, lift_all, reshape, transpose, where

Rule = Callable[..., Any]
_REDUCTIONS = {"Add": "sum", "Maximum": "max", "Minimum": "min", "AND": "all", "OR": "any"}


def perform(node: Any, inputs: list[Any]) -> list[Any]:
    """Let PyTensor run a node, in Python."""
    is_cast = type(getattr(node.op, "scalar_op", None)).__name__ == "Cast"
    if is_cast and np.dtype(node.outputs[0].dtype).kind in "iu" and np.isnan(inputs[0]).any():
        raise ValueError("cannot convert float NaN to integer")  # newer releases would make up a number
    storage: list[list[Any]] = [[None] for _ in node.outputs]
    with np.errstate(all="ignore"):
        node.op.perform(node, inputs, storage)
    return [cell[0] for cell in storage]


def core_op(node: Any) -> Any:
    """The operation inside a Blockwise."""
    return getattr(node.op, "core_op", node.op)


def inner_graph(op: Any) -> Any:
    """Of a scan or an OpFromGraph. Newer releases freeze it, and a frozen graph cannot be cloned."""
    return op.fgraph.unfreeze() if hasattr(op.fgraph, "unfreeze") else op.fgraph


def _require_known(x: Tensor, what: str) -> Any:
    if not known(x):
        raise Unsupported(f"{what} depends on a parameter or on a scan's step; choose with pt.switch instead")
    return x


def _axes(node: Any, x: Value) -> list[int]:
    axis = node.op.axis
    return list(range(x.ndim)) if axis is None else [a % x.ndim for a in np.atleast_1d(axis).tolist()]


def _reduce(node: Any, x: Value) -> Value:
    name = type(node.op.scalar_op).__name__.removeprefix("Scalar")
    if name == "Mul":
        return reductions.product_over(x, _axes(node, x))
    if name not in _REDUCTIONS:
        raise Unsupported(f"a reduction by {name} is not supported; use a sum, a product or a maximum")
    return reductions.reduce(_REDUCTIONS[name], x, _axes(node, x))


def _dim_shuffle(node: Any, x: Value) -> Value:
    order = [axis for axis in node.op.new_order if axis != "x"]
    dropped = [axis for axis in range(x.ndim) if axis not in order]
    moved = x if order == sorted(order) else transpose(x, order + dropped)
    return moved.reshape(1 if axis == "x" else x.shape[axis] for axis in node.op.new_order)


def _reshape(_: Any, x: Value, shape: Tensor) -> Value:
    return x.reshape(np.broadcast_to(False, x.size).reshape(_require_known(shape, "a shape")).shape)


def _join(node: Any, *inputs: Tensor) -> Tensor:
    axis, *pieces = (node.op.axis, *inputs) if hasattr(node.op, "axis") else inputs
    return tensors.concat(pieces, int(axis))


def _key(node: Any, indices: tuple[Any, ...]) -> list[Any]:
    variables = node.inputs[len(node.inputs) - len(indices) :]
    if any(not known(x) and v.dtype == "bool" for x, v in zip(indices, variables, strict=True)):
        raise Unsupported(
            "a mask that depends on a parameter changes the shape; choose with pt.switch instead"
        )
    key = list(get_idx_list([None, *indices], node.op.idx_list) if hasattr(node.op, "idx_list") else indices)
    for entry in key:
        for end in (entry.start, entry.stop, entry.step) if isinstance(entry, slice) else ():
            _require_known(end, "the end of a slice")
    return key


def _subtensor(node: Any, x: Tensor, *indices: Any) -> Tensor:
    return read(x, *numpy_coordinates(x.shape, _key(node, indices)))


def _filled_by_mask(node: Any, x: Tensor, updates: Tensor, indices: tuple[Any, ...]) -> Tensor | None:
    """`x[mask].set(number)` keeps its shape whatever the mask. A Kalman filter drops missing values so."""
    if len(indices) != 1 or known(*indices) or node.inputs[-1].dtype != "bool" or np.size(updates) != 1:
        return None
    if len(getattr(node.op, "idx_list", indices)) != 1:  # there are slices too
        return None
    (mask,), number = indices, reshape(updates, ())
    mask = mask.reshape((*mask.shape, *[1] * (x.ndim - mask.ndim)))
    return where(mask, number if node.op.set_instead_of_inc else x + number, x)


def _inc_subtensor(node: Any, x: Tensor, updates: Tensor, *indices: Any) -> Tensor:
    if (filled := _filled_by_mask(node, x, updates, indices)) is not None:
        return filled
    coordinates, shape = numpy_coordinates(x.shape, _key(node, indices))
    updates = broadcast(reshape(updates, np.shape(updates)[max(np.ndim(updates) - len(shape), 0) :]), shape)
    add = not node.op.set_instead_of_inc
    if add and getattr(node.op, "ignore_duplicates", False):
        return write(x, coordinates, read(x, coordinates, shape) + updates, add=False)
    return write(x, coordinates, updates, add)


def _copies(count: int | None) -> Rule:
    """For an operation that only copies elements of its first `count` inputs, or fills in zeros."""

    def rule(node: Any, *inputs: Tensor) -> list[Tensor]:
        sources = inputs[:count]
        given = [places.astype(float) for places in pool_places([np.shape(x) for x in sources])]
        given += [_require_known(x, "a size or an index") for x in inputs[len(sources) :]]
        results = [places.astype(int) for places in perform(node, given)]
        if len(sources) > 1 or not all(places.all() for places in results):
            return [read(pool(sources), [places], places.shape) for places in results]
        (x,) = sources
        return [read(x, np.unravel_index(at - 1, x.shape) if x.ndim else [], at.shape) for at in results]

    return rule


def _accumulate(node: Any, x: Value) -> Value:
    x, axis = (tensors.flatten(x), 0) if node.op.axis is None else (x, node.op.axis % x.ndim)
    return reductions.accumulate(node.op.mode, x, axis)


def _argmax(node: Any, x: Value) -> Value:
    rows = reductions.merge_axes(x, _axes(node, x))
    return reductions.argmax(rows, rows.ndim - 1)


def _sort(node: Any, x: Value, axis: Any = None) -> Value:
    axis = int(node.op.axis if axis is None else axis) % x.ndim
    places = np.broadcast_to(np.indices(x.shape, sparse=True)[axis], x.shape)
    return reductions.sorted_by(x, [places if type(node.op).__name__ == "ArgSortOp" else x], axis)[0]


def _searchsorted(node: Any, ordered: Tensor, x: Tensor, *sorter: Tensor) -> Value:
    below = "lt" if node.op.side == "left" else "le"
    return elementwise(below, ordered, reshape(x, (*np.shape(x), 1))).sum(-1)


def _dot(_: Any, a: Tensor, b: Tensor) -> Value:
    """Either side may be a sparse matrix of data."""
    if hasattr(b, "tocoo"):
        product = _dot(None, b.T, transpose(a, range(a.ndim)[::-1]))
        return transpose(product, range(product.ndim)[::-1])
    if not hasattr(a, "tocoo"):
        a, b = lift_all(a, b)
        return a @ b
    entries = a.tocoo()
    weights = entries.data.reshape(-1, *[1] * (b.ndim - 1))
    return (b.take(entries.col) * weights).group_sums(entries.row, a.shape[0])


def _check(node: Any, x: Tensor, *conditions: Tensor) -> Tensor:
    """A check that would raise is a density of zero."""
    if known(*conditions):
        perform(node, [np.zeros(()), *conditions])
        return x
    holds = chained("and", *conditions)
    if getattr(node.op, "can_be_replaced_by_ninf", False):
        return where(holds, x, -math.inf)
    graph = tensors.graph_of(*conditions)
    graph.require(f"the check {node.op.msg!r}", lift(graph, holds))
    return x


def _solver(solve: Callable[[Any, Value, Value], Value]) -> Rule:
    def rule(node: Any, a: Tensor, b: Tensor) -> Value:
        op, (a, b) = core_op(node), lift_all(a, b)
        x = solve(op, a, b.reshape((*b.shape, 1)) if op.b_ndim == 1 else b)
        return x.reshape(x.shape[:-1]) if op.b_ndim == 1 else x

    return rule


def _solve(op: Any, a: Value, b: Value) -> Value:
    if op.assume_a[:3] in ("pos", "sym", "her"):  # these read one triangle
        a = where(np.tri(a.shape[-1], dtype=bool) == op.lower, a, a.transposed())
    return matrices.cholesky_solve(a.cholesky(), b) if op.assume_a.startswith("pos") else a.inverse() @ b


def _eigh(node: Any, a: Tensor, b: Tensor | None = None) -> list[Value]:
    """Serves Eigvalsh too, which has only the first output."""
    op = core_op(node)
    lower = op.lower if hasattr(op, "lower") else op.UPLO == "L"
    return list(matrices.eigh(a, lower, b))[: len(node.outputs)]


def _qr(node: Any, a: Value) -> list[Tensor]:
    op = core_op(node)
    if op.pivoting or op.mode == "raw":
        raise Unsupported("qr with pivoting, or in raw mode, is not supported; use mode='economic'")
    q, r = matrices.qr(a, complete=op.mode == "full")
    return [pad(r, r.ndim - 2, 0, a.shape[-2] - r.shape[-2], 0.0)] if op.mode == "r" else [q, r]


def _convolve(_: Any, x: Tensor, kernel: Tensor, full: Tensor) -> Value:
    x, kernel = sorted([x, kernel], key=lambda operand: -operand.shape[-1])
    width = kernel.shape[-1]
    if np.all(_require_known(full, "a convolution's mode")):
        x = pad(x, x.ndim - 1, width - 1, width - 1, 0.0)
    shape = (*x.shape[:-1], x.shape[-1] - width + 1, width)
    *batch, place, tap = np.indices(shape, sparse=True)
    windows = read(x, [*batch, place + width - 1 - tap], shape)
    return elementwise("mul", windows, reshape(kernel, (*kernel.shape[:-1], 1, width))).sum(-1)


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


# These allow leading axes, so they serve inside a Blockwise.
BLOCKWISE: dict[str, Rule] = {
    **dict.fromkeys(["Dot", "BatchedDot", "StructuredDot"], _dot),
    **dict.fromkeys(["ExtractDiag", "Repeat", "PermuteRowElements"], _copies(1)),
    **dict.fromkeys(["Split", "JoinDims", "SplitDims"], _copies(1)),
    **dict.fromkeys(["FillDiagonal", "FillDiagonalOffset"], _copies(2)),
    "BlockDiagonal": _copies(None),
    "Cholesky": lambda node, a: matrices.cholesky(a, core_op(node).lower),
    "SolveTriangular": _solver(lambda op, a, b: a.triangular_solve(b, op.lower, op.unit_diagonal)),
    "CholeskySolve": _solver(lambda op, a, b: matrices.cholesky_solve(a, b, op.lower)),
    "Solve": _solver(_solve),
    "MatrixInverse": lambda _, a: a.inverse(),
    "Det": lambda _, a: matrices.determinant(a),
    "SLogDet": lambda _, a: list(a.slogdet()),
    **dict.fromkeys(["Eigh", "Eigvalsh"], _eigh),
    "QR": _qr,
    "Expm": lambda _, a: matrices.expm(a),
    "SolveBilinearDiscreteLyapunov": lambda _, a, q: matrices.discrete_lyapunov(a, q),
    "SolveSylvester": lambda _, a, b, c: matrices.sylvester(a, b, c),
    "PosDefMatrix": lambda _, a: reductions.reduce("all", a.cholesky().diagonal() > 0, [a.ndim - 2]),
    "Convolve1d": _convolve,
}
RULES: dict[str, Rule] = {
    **BLOCKWISE,
    **dict.fromkeys(["Subtensor", "AdvancedSubtensor", "AdvancedSubtensor1"], _subtensor),
    **dict.fromkeys(["IncSubtensor", "AdvancedIncSubtensor", "AdvancedIncSubtensor1"], _inc_subtensor),
    **dict.fromkeys(["ZeroGrad", "DisconnectedGrad"], lambda _, x: x.apply("stop_gradient")),
    **dict.fromkeys(["TypeCastingOp", "ViewOp", "DeepCopyOp", "SpecifyShape"], lambda _, x, *shape: x),
    **dict.fromkeys(["CpuContiguous", "TensorFromScalar", "ScalarFromTensor"], lambda _, x: x),
    **dict.fromkeys(["SortOp", "ArgSortOp"], _sort),
    "Elemwise": lambda node, *operands: scalar_operation(node.op.scalar_op, node, list(operands)),
    "ScalarOp": lambda node, *operands: scalar_operation(node.op, node, list(operands)),
    "CAReduce": _reduce,
    "DimShuffle": _dim_shuffle,
    "Reshape": _reshape,
    "Shape": lambda _, x: np.array(x.shape, np.int64),
    "Shape_i": lambda node, x: np.array(x.shape[node.op.i], np.int64),
    "Alloc": lambda _, x, *shape: broadcast(x, [int(_require_known(n, "a shape")) for n in shape]),
    "MakeVector": lambda _, *entries: tensors.stack(entries),
    "Join": _join,
    "CumOp": _accumulate,
    "Argmax": _argmax,
    "SearchsortedOp": _searchsorted,
    "LogSoftmax": lambda node, x: reductions.log_softmax(x, _axes(node, x)),
    "Softmax": lambda node, x: reductions.log_softmax(x, _axes(node, x)).exp(),
    "LogSumExp": lambda node, x: x.reduce("logsumexp", _axes(node, x)),
    "LogAddExp": lambda _, *operands: chained("logaddexp", *operands),
    "XLogY": lambda _, x, y: elementwise("xlogy", x, y),
    "XLog1PY": lambda _, x, y: elementwise("xlog1py", x, y),
    "CheckAndRaise": _check,
    "SplineWrapper": _interpolate,
    "IfElse": _if_else,
}
