"""JAX's common primitives in NumPy. A rule takes the equation, then its inputs, which are all arrays.

A rule raises Unsupported for a case that it leaves to JAX, such as an index that is out of range.
"""

# ruff: noqa: SIM905 (lists of names read better as words)

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy.special

from mixwell.frontends.numpyro.primitives import LAYOUT, Rule, window_coordinates
from mixwell.modeling.refusals import Unsupported

_SAME = """add sqrt cbrt square exp exp2 expm1 log log1p abs sign floor ceil sin cos tan sinh cosh tanh
    nextafter""".split()
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _SAME},
    **{f"a{name}": getattr(np, f"arc{name}") for name in "sin cos tan sinh cosh tanh tan2".split()},
    **{name: getattr(np, f"bitwise_{name}") for name in ("and", "or", "xor", "not")},
    "add_any": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "pow": np.power,
    "max": np.maximum,
    "min": np.minimum,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "is_finite": np.isfinite,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "one_minus_square": lambda x: (1 - x) * (1 + x),
    "clamp": lambda low, x, high: np.minimum(np.maximum(low, x), high),
    "logistic": scipy.special.expit,
    "erf": scipy.special.erf,
    "erfc": scipy.special.erfc,
    "erf_inv": scipy.special.erfinv,
    "lgamma": lambda x: np.where(np.isinf(x), np.inf, scipy.special.gammaln(x)),
    "bessel_i0e": scipy.special.i0e,
    "bessel_i1e": scipy.special.i1e,
}
_REDUCTIONS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}
_LOGICAL_REDUCTIONS = {"and": np.bitwise_and, "or": np.bitwise_or}
_SCATTERS = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def _result(equation: Any) -> Any:
    """The shape and dtype."""
    return equation.outvars[0].aval


def _elementwise(function: Callable[..., Any]) -> Rule:
    return lambda _, *operands: function(*operands)


def _remainder(_: Any, x: Any, y: Any) -> Any:
    if x.dtype.kind != "f" and not y.all():
        raise Unsupported("an integer is divided by zero")
    return np.fmod(x, y)


def _divide(equation: Any, x: Any, y: Any) -> Any:
    """Integers round towards zero."""
    return x / y if x.dtype.kind == "f" else (x - _remainder(equation, x, y)) // y


def _digamma(_: Any, x: Any) -> Any:
    if not x.all():
        raise Unsupported("JAX's releases differ on digamma(0)")
    return scipy.special.digamma(x)


def _round(equation: Any, x: Any) -> Any:
    if equation.params["rounding_method"]:
        return np.rint(x)
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def _convert(equation: Any, x: Any) -> Any:
    dtype = _result(equation).dtype
    if x.dtype.kind == "f" and dtype.kind in "iu":
        limits = np.iinfo(dtype)
        if not ((x >= limits.min) & (x < limits.max)).all():
            raise Unsupported("a number is outside the range of the integers")
    return x


def _iota(equation: Any) -> Any:
    shape = _result(equation).shape
    return np.broadcast_to(np.indices(shape, sparse=True)[equation.params["dimension"]], shape)


def _reduce(function: np.ufunc, equation: Any, x: Any) -> Any:
    if not x.size and function.identity is None:
        raise Unsupported("an empty array has no extreme")
    return function.reduce(x, tuple(equation.params["axes"]), x.dtype)


def _accumulate(function: np.ufunc, equation: Any, x: Any) -> Any:
    axis = equation.params["axis"]
    if equation.params["reverse"]:
        return np.flip(function.accumulate(np.flip(x, axis), axis, x.dtype), axis)
    return function.accumulate(x, axis, x.dtype)


def _sort(equation: Any, *operands: Any) -> list[Any]:
    axis = equation.params["dimension"]
    order = np.lexsort(operands[: equation.params["num_keys"]][::-1], axis)
    return [np.take_along_axis(x, order, axis) for x in operands]


def _slice(equation: Any, x: Any) -> Any:
    params = equation.params
    strides = params["strides"] or [1] * x.ndim
    return x[tuple(map(slice, params["start_indices"], params["limit_indices"], strides))]


def _window(shape: Sequence[int], starts: Sequence[Any], sizes: Sequence[int]) -> tuple[slice, ...]:
    """JAX moves a window that would reach past an edge."""
    moved = (min(max(int(start), 0), n - size) for start, n, size in zip(starts, shape, sizes, strict=True))
    return tuple(slice(start, start + size) for start, size in zip(moved, sizes, strict=True))


def _update_slice(_: Any, x: Any, updates: Any, *starts: Any) -> Any:
    result = x.copy()
    result[_window(x.shape, starts, updates.shape)] = updates
    return result


def _index(equation: Any, x: Any, indices: Any, shape: Sequence[int]) -> tuple[Any, ...]:
    if not x.ndim or not x.size:
        raise Unsupported("there is nothing to index")
    coordinates = window_coordinates(equation, x.shape, indices, tuple(shape))
    return tuple(np.broadcast_to(coordinate, shape) for coordinate in coordinates)


def _scatter(function: np.ufunc | None, equation: Any, x: Any, indices: Any, updates: Any) -> Any:
    """Unless it is to be clipped, a window that would reach past an edge is dropped."""
    window_axes, _, indexed, *_ = equation.params["dimension_numbers"]
    offsets = _index(equation, x, np.zeros_like(indices), updates.shape)
    lasts = np.array([x.shape[axis] - 1 - offsets[axis].max(initial=0) for axis in indexed], int)
    clipped = np.clip(indices, 0, lasts)
    fits = (clipped == indices).all(-1) | (getattr(equation.params["mode"], "name", "") == "CLIP")
    kept = np.broadcast_to(np.expand_dims(fits, tuple(window_axes)), updates.shape)
    index = tuple(coordinate[kept] for coordinate in _index(equation, x, clipped, updates.shape))
    result = x.copy()
    if function is None:
        result[index] = updates[kept]
    else:
        function.at(result, index, updates[kept])
    return result


def _dot(equation: Any, a: Any, b: Any) -> Any:
    result = _result(equation)

    def as_matrices(x: Any, summed: Sequence[int], batch: Sequence[int]) -> Any:
        groups = batch, [axis for axis in range(x.ndim) if axis not in summed and axis not in batch], summed
        lengths = [math.prod([x.shape[axis] for axis in group]) for group in groups]
        return np.asarray(x, result.dtype).transpose([*batch, *groups[1], *summed]).reshape(lengths)

    summed, batch = equation.params["dimension_numbers"]
    product = as_matrices(a, summed[0], batch[0]) @ as_matrices(b, summed[1], batch[1]).swapaxes(1, 2)
    return product.reshape(result.shape)


def _linear_algebra(function: Callable[..., Any], *matrices: Any) -> Any:
    """What a failed factorisation returns is JAX's to say."""
    if not all(x.size and np.isfinite(x).all() for x in matrices):
        raise Unsupported("a matrix is empty or not finite")
    try:
        return function(*matrices)
    except np.linalg.LinAlgError as error:
        raise Unsupported(str(error)) from None


def eigenvalues(equation: Any, x: Any) -> list[Any]:
    """`eigh` without its vectors, whose signs might not be JAX's."""
    triangle = "L" if equation.params["lower"] else "U"
    if equation.params.get("subset_by_index") not in (None, (0, x.shape[-1])):
        raise Unsupported("only some eigenvalues are wanted")
    return [None, _linear_algebra(functools.partial(np.linalg.eigvalsh, UPLO=triangle), x)]


def _triangular_solve(equation: Any, a: Any, b: Any) -> Any:
    from scipy.linalg import solve_triangular  # slow to import, and seldom needed

    params = equation.params
    left = params["left_side"]
    solve = functools.partial(
        solve_triangular,
        trans=int(params["transpose_a"] == left),
        lower=params["lower"],
        unit_diagonal=params["unit_diagonal"],
    )
    x = _linear_algebra(np.vectorize(solve, signature="(n,n),(n,k)->(n,k)"), a, b if left else b.mT)
    return x if left else x.mT


def _lu(_: Any, x: Any) -> Any:
    from scipy.linalg import get_lapack_funcs

    def factor(matrix: Any) -> tuple[Any, Any, Any]:
        factors, pivots, _ = get_lapack_funcs("getrf", [matrix])(matrix)
        order = np.arange(len(matrix))
        for row, pivot in enumerate(pivots):
            order[row], order[pivot] = order[pivot], order[row]
        return factors, pivots, order

    return _linear_algebra(np.vectorize(factor, signature="(m,n)->(m,n),(k),(m)"), x)


def _platform_index(equation: Any) -> int:
    """None stands for any platform."""
    platforms = equation.params["platforms"]
    return next(at for at, names in enumerate(platforms) if names is None or "cpu" in names)


NUMPY_RULES: dict[str, Rule] = {
    **LAYOUT,
    **{name: _elementwise(function) for name, function in _ELEMENTWISE.items()},
    **{f"reduce_{name}": functools.partial(_reduce, f) for name, f in _REDUCTIONS.items()},
    **{f"reduce_{name}": functools.partial(_reduce, f) for name, f in _LOGICAL_REDUCTIONS.items()},
    **{f"cum{name}": functools.partial(_accumulate, f) for name, f in _REDUCTIONS.items()},
    **{f"scatter-{name}": functools.partial(_scatter, f) for name, f in _SCATTERS.items()},
    **dict.fromkeys(["copy", "stop_gradient"], lambda _, x: x),
    "scatter": functools.partial(_scatter, None),
    "device_put": lambda _, *operands: operands,
    "argmax": lambda equation, x: x.argmax(*equation.params["axes"]),
    "argmin": lambda equation, x: x.argmin(*equation.params["axes"]),
    "digamma": _digamma,
    "div": _divide,
    "rem": _remainder,
    "integer_pow": lambda equation, x: x ** equation.params["y"],
    "round": _round,
    "convert_element_type": _convert,
    "iota": _iota,
    "sort": _sort,
    "slice": _slice,
    "dynamic_slice": lambda equation, x, *starts: x[_window(x.shape, starts, _result(equation).shape)],
    "dynamic_update_slice": _update_slice,
    "gather": lambda equation, x, indices: x[_index(equation, x, indices, _result(equation).shape)],
    "dot_general": _dot,
    "cholesky": lambda _, x: _linear_algebra(np.linalg.cholesky, x),
    "triangular_solve": _triangular_solve,
    "lu": _lu,
    "platform_index": _platform_index,
}
