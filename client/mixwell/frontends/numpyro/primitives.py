"""JAX's first-order primitives as graph nodes. A rule takes the equation, then its inputs."""

# ruff: noqa: SIM905 (lists of names read better as words)

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mixwell.modeling import matrices, reductions, tensors
from mixwell.modeling.elementwise import cast, elementwise, whole_quotient
from mixwell.modeling.graph import Value
from mixwell.modeling.indexing import flip, narrow, pad, read, select, write
from mixwell.modeling.positions import Shape
from mixwell.modeling.refusals import FROM_ZERO, Unsupported
from mixwell.modeling.tensors import Tensor, broadcast, concat, known, lift, reshape, transpose, where

Rule = Callable[..., Any]
_SAME = """sub mul neg pow sqrt rsqrt cbrt square exp exp2 expm1 log log2 log1p abs sign floor ceil sin cos
    tan sinh cosh tanh asin acos atan asinh acosh atanh atan2 erf erfc lgamma digamma lt le gt ge eq ne
    is_finite stop_gradient""".split()
# JAX's elementwise primitives, and their names in modeling/elementwise.py.
ELEMENTWISE = {
    **{name: name for name in _SAME},
    "add_any": "add",
    "max": "maximum",
    "min": "minimum",
    "logistic": "sigmoid",
    "erf_inv": "erfinv",
    "bessel_i0e": "i0e",
    "bessel_i1e": "i1e",
    "igamma": "gammainc",
    "igammac": "gammaincc",
    "regularized_incomplete_beta": "betainc",
    "lt_to": "lt",
    "le_to": "le",
    "eq_to": "eq",
}
_REDUCTIONS = {"sum": "sum", "max": "max", "min": "min", "and": "all", "or": "any"}
_RUNNING = {"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum", "logsumexp": "logaddexp"}


def _shape(equation: Any) -> Shape:
    return tuple(equation.outvars[0].aval.shape)


def _kind(atom: Any) -> str:
    return np.dtype(atom.aval.dtype).kind


def _elementwise(name: str) -> Rule:
    return lambda _, *operands: elementwise(name, *operands)


def _logic(equation: Any, *operands: Tensor) -> Tensor:
    if _kind(equation.invars[0]) != "b":
        raise Unsupported(
            f"the bitwise {equation.primitive.name!r} of integers is not supported; compare them first, "
            "as in (a > 0) | (b > 0)"
        )
    return elementwise(equation.primitive.name, *operands)


def _add(_: Any, x: Tensor, y: Tensor) -> Tensor:
    """NumPyro's Bernoulli and Binomial spell out softplus, which has a quicker form and a true slope at 0."""
    inner = y
    for op in "log1p", "exp", "neg", "abs":
        if known(inner) or inner.graph.definition(inner).op != op:
            return elementwise("add", x, y)
        (inner,) = tensors.inputs_of(inner)
    if not known(x) and x.shape == inner.shape and x.graph.definition(x).op == "maximum":
        others = [operand for operand in tensors.inputs_of(x) if operand.node != inner.node]
        if len(others) == 1 and tensors.literal(others[0]) == 0:
            return inner.softplus()
    return elementwise("add", x, y)


def _divide(equation: Any, x: Tensor, y: Tensor) -> Value:
    if _kind(equation.outvars[0]) == "f":
        return elementwise(equation.primitive.name.replace("rem", "fmod"), x, y)
    quotient = whole_quotient(x, y, floored=False)
    return quotient if equation.primitive.name == "div" else x - quotient * y


def _polynomial(_: Any, x: Tensor, *coefficients: Tensor) -> Tensor:
    """By Horner's rule. The constant term comes first."""
    x, *terms = tensors.lift_all(x, *coefficients)
    return functools.reduce(lambda total, term: total * x + term, reversed(terms))


def _select(_: Any, which: Tensor, *cases: Tensor) -> Tensor:
    if len(cases) == 2:
        return where(which, cases[1], cases[0])
    chosen = cases[0]
    for number, case in enumerate(cases[1:], 1):
        chosen = where(which >= number, case, chosen)
    return chosen


def _broadcast_in_dim(equation: Any, x: Tensor) -> Tensor:
    lengths = dict(zip(equation.params["broadcast_dimensions"], x.shape, strict=True))
    return broadcast(reshape(x, [lengths.get(a, 1) for a in range(len(_shape(equation)))]), _shape(equation))


def _reshape(equation: Any, x: Tensor) -> Tensor:
    order = equation.params.get("dimensions") if equation.primitive.name == "reshape" else None
    return reshape(transpose(x, order or ()), _shape(equation))


def _slice(equation: Any, x: Value) -> Tensor:
    starts, strides = equation.params["start_indices"], equation.params["strides"] or [1] * x.ndim
    axes = zip(starts, strides, np.indices(_shape(equation), sparse=True), strict=True)
    return read(x, [start + stride * grid for start, stride, grid in axes], _shape(equation))


def _split(equation: Any, x: Value) -> list[Tensor]:
    ends = np.cumsum([0, *equation.params["sizes"]]).tolist()
    return [narrow(x, equation.params["axis"], *ends[at : at + 2]) for at in range(len(ends) - 1)]


def _unstack(equation: Any, x: Value) -> list[Tensor]:
    axis = equation.params["axis"]
    return [select(x, axis, at) for at in range(x.shape[axis])]


def _tile(equation: Any, x: Value) -> Tensor:
    grids = np.indices(_shape(equation), sparse=True)
    return read(x, [grid % n for grid, n in zip(grids, x.shape, strict=True)], _shape(equation))


def _padded(x: Tensor, filler: Tensor, config: Sequence[tuple[int, int, int]]) -> Tensor:
    for axis, (low, high, gap) in enumerate(config):
        n, before, after = x.shape[axis], x.shape[:axis], x.shape[axis + 1 :]
        if gap and n > 1:
            gaps = broadcast(filler, (*before, n, gap, *after))
            x = concat([reshape(x, (*before, n, 1, *after)), gaps], axis + 1)
            x = narrow(reshape(x, (*before, n * (gap + 1), *after)), axis, 0, n * (gap + 1) - gap)
        x = pad(x, axis, low, high, filler)
        x = narrow(x, axis, max(-low, 0), x.shape[axis] + min(high, 0))
    return x


def _checked(start: Tensor, last: int, length: int, clip: bool = False) -> Tensor:
    """JAX silently moves or drops an index that is out of range. Known ones are refused instead."""
    if not known(start):
        return start.apply("maximum", 0).apply("minimum", last) if clip or tensors.varies(start) else start
    start = np.asarray(start, np.int64)
    if not clip and (wrong := start[(start < 0) | (start > last)]).size:
        raise Unsupported(
            f"index {wrong[0]} is out of range for size {length}, which JAX would let pass. {FROM_ZERO}"
        )
    return start.clip(0, last)


def _window(shape: Shape, starts: Sequence[Tensor], sizes: Shape) -> list[Tensor]:
    grids = np.indices(sizes, sparse=True)
    axes = zip(starts, shape, sizes, grids, strict=True)
    return [_checked(start, n - size, n) + grid for start, n, size, grid in axes]


def window_coordinates(equation: Any, shape: Shape, indices: Tensor, result: Shape) -> list[Tensor]:
    """The coordinates of a gather, or of the scatter that is its transpose."""
    window_axes, collapsed, indexed, batched, index_batched = equation.params["dimension_numbers"]
    batch_axes = [axis for axis in range(len(result)) if axis not in window_axes]
    spread = [n if axis in batch_axes else 1 for axis, n in enumerate(result)]
    kept = [axis for axis in range(len(shape)) if axis not in (*collapsed, *batched)]
    follows = dict(zip(kept, window_axes, strict=True))
    follows |= {axis: batch_axes[place] for axis, place in zip(batched, index_batched, strict=True)}
    grids = np.indices(result, sparse=True)
    zero = np.zeros((), int)
    coordinates = [grids[follows[axis]] if axis in follows else zero for axis in range(len(shape))]
    clip = getattr(equation.params["mode"], "name", "") == "CLIP"
    for column, axis in enumerate(indexed):
        start = reshape(narrow(indices, indices.ndim - 1, column, column + 1), spread)
        start = _checked(start, shape[axis] - coordinates[axis].size, shape[axis], clip)
        coordinates[axis] = start + coordinates[axis] if coordinates[axis].size > 1 else start
    return coordinates


def _gather(equation: Any, x: Tensor, indices: Tensor) -> Tensor:
    coordinates = window_coordinates(equation, x.shape, indices, _shape(equation))
    return read(x, coordinates, _shape(equation))


def _scatter(equation: Any, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    coordinates = window_coordinates(equation, x.shape, indices, updates.shape)
    kind = equation.primitive.name[len("scatter-") :]
    return write(x, coordinates, -updates if kind == "sub" else updates, add=bool(kind))


def _dot(equation: Any, a: Tensor, b: Tensor) -> Value:
    def as_matrices(x: Tensor, summed: Sequence[int], batch: Sequence[int], left: bool) -> Value:
        free = [axis for axis in range(x.ndim) if axis not in (*summed, *batch)]
        groups = [[axis] for axis in batch] + ([free, list(summed)] if left else [list(summed), free])
        lengths = [math.prod(x.shape[axis] for axis in group) for group in groups]
        order = [axis for group in groups for axis in group]
        return lift(tensors.graph_of(a, b), reshape(transpose(x, order), lengths))

    summed, batch = equation.params["dimension_numbers"]
    product = as_matrices(a, summed[0], batch[0], True) @ as_matrices(b, summed[1], batch[1], False)
    return product.reshape(_shape(equation))


def _convolve(equation: Any, x: Tensor, kernel: Tensor) -> Tensor:
    params = equation.params
    if x.ndim != 3 or params["batch_group_count"] != 1:
        raise Unsupported("a convolution over several axes is not supported; write it as a sum of slices")
    *orders, result_order = params["dimension_numbers"]
    x, kernel = transpose(x, orders[0]), transpose(kernel, orders[1])
    x = _padded(x, 0.0, [(0, 0, 0), (0, 0, 0), (*params["padding"][0], params["lhs_dilation"][0] - 1)])
    shape = (*(_shape(equation)[axis] for axis in result_order), *kernel.shape[1:])
    row, feature, place, channel, tap = np.indices(shape, sparse=True)
    group = feature // (shape[1] // params["feature_group_count"])
    at = place * params["window_strides"][0] + tap * params["rhs_dilation"][0]
    windows = read(x, [row, group * shape[3] + channel, at], shape)
    sums = elementwise("mul", windows, reshape(kernel, (shape[1], 1, *shape[3:]))).sum([3, 4])
    return transpose(sums, np.argsort(result_order).tolist())


def _triangular_solve(equation: Any, a: Tensor, b: Tensor) -> Value:
    settings = (equation.params[name] for name in ("lower", "unit_diagonal", "transpose_a", "left_side"))
    return matrices.triangular_solve(a, b, *settings)


def _eigh(equation: Any, a: Value) -> list[Tensor]:
    values, vectors = matrices.eigh(a, equation.params["lower"])
    start, stop = equation.params.get("subset_by_index") or (0, a.shape[-1])
    return [narrow(x, x.ndim - 1, start, stop) for x in (vectors, values)]


def _qr(equation: Any, a: Value) -> list[Value]:
    if equation.params.get("pivoting"):
        raise Unsupported("qr with pivoting is not supported; leave the pivoting out")
    return list(matrices.qr(a, equation.params["full_matrices"]))


def _sort(equation: Any, *operands: Tensor) -> list[Value]:
    if equation.params["num_keys"] != 1:
        raise Unsupported("sorting by several keys is not supported; use an ordered constraint")
    key = lift(tensors.graph_of(*operands), operands[0])
    return reductions.sorted_by(key, operands, equation.params["dimension"])


def _reduction(kind: str) -> Rule:
    return lambda equation, x: reductions.reduce(kind, x, equation.params["axes"])


def _running(op: str, equation: Any, x: Value) -> Value:
    return reductions.accumulate(op, x, equation.params["axis"], equation.params["reverse"])


def _round(equation: Any, x: Value) -> Value:
    return elementwise("round_half_even" if equation.params["rounding_method"] else "round_half_away", x)


# These take known arrays too.
LAYOUT: dict[str, Rule] = {
    "broadcast_in_dim": _broadcast_in_dim,
    "reshape": _reshape,
    "squeeze": _reshape,
    "transpose": lambda equation, x: transpose(x, equation.params["permutation"]),
    "concatenate": lambda equation, *pieces: concat(pieces, equation.params["dimension"]),
    "stack": lambda equation, *pieces: tensors.stack(pieces, equation.params["axis"]),
    "select_n": _select,
    "slice": _slice,
    "rev": lambda equation, x: flip(x, equation.params["dimensions"]),
    "split": _split,
    "unstack": _unstack,
    "tile": _tile,
    "pad": lambda equation, x, filler: _padded(x, filler, equation.params["padding_config"]),
}
RULES: dict[str, Rule] = {
    **LAYOUT,
    **{name: _elementwise(ours) for name, ours in ELEMENTWISE.items()},
    **{f"reduce_{name}": _reduction(kind) for name, kind in _REDUCTIONS.items()},
    **{f"cum{name}": functools.partial(_running, op) for name, op in _RUNNING.items()},
    **dict.fromkeys(["and", "or", "xor", "not"], _logic),
    **dict.fromkeys(["scatter", "scatter-add", "scatter_add", "scatter-sub", "scatter_sub"], _scatter),
    **dict.fromkeys(["copy", "copy_p", "real", "conj", "name", "reduce_precision"], lambda _, x: x),
    **dict.fromkeys(["device_put", "optimization_barrier"], lambda _, *operands: list(operands)),
    "reduce_prod": lambda equation, x: reductions.product_over(x, equation.params["axes"]),
    "argmax": lambda equation, x: reductions.argmax(x, *equation.params["axes"]),
    "argmin": lambda equation, x: reductions.argmax(-x, *equation.params["axes"]),
    **dict.fromkeys(["fma", "fmuladd"], lambda equation, x, y, z: _polynomial(equation, x, z, y)),
    "polynomial": _polynomial,
    "add": _add,
    "div": _divide,
    "rem": _divide,
    "integer_pow": lambda equation, x: x ** equation.params["y"],
    "one_minus_square": lambda _, x: (1 - x) * (1 + x),
    "clamp": lambda _, low, x, high: elementwise("clamp", x, low, high),
    "round": _round,
    "convert_element_type": lambda equation, x: cast(x, _kind(*equation.invars), _kind(*equation.outvars)),
    "dynamic_slice": lambda equation, x, *starts: read(
        x, _window(x.shape, starts, _shape(equation)), _shape(equation)
    ),
    "dynamic_update_slice": lambda _, x, updates, *starts: write(
        x, _window(x.shape, starts, updates.shape), updates, add=False
    ),
    "gather": _gather,
    "dot_general": _dot,
    "conv_general_dilated": _convolve,
    "cholesky": lambda _, x: x.cholesky(),
    "triangular_solve": _triangular_solve,
    "eigh": _eigh,
    "qr": _qr,
    "sort": _sort,
}
