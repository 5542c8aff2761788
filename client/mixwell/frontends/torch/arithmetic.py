"""ATen's arithmetic, reductions and linear algebra as graph nodes.

A rule is named after its operator and takes ATen's arguments, with graph values for tensors.
"""

# ruff: noqa: SIM905 (lists of names read better as words)

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from mixwell.modeling import reductions
from mixwell.modeling.elementwise import clamp, elementwise
from mixwell.modeling.graph import Value
from mixwell.modeling.matrices import cholesky, cholesky_solve, determinant, eigh, expm, qr, triangular_solve
from mixwell.modeling.refusals import Unsupported
from mixwell.modeling.tensors import flatten, graph_of

Rule = Callable[..., Any]
_SAME = """neg reciprocal sqrt rsqrt exp exp2 expm1 log log2 log10 log1p abs sign sigmoid sin cos tan sinh
    cosh tanh asin acos atan atan2 asinh acosh atanh erf erfc erfinv lgamma digamma i0 floor ceil trunc mul
    pow floor_divide remainder fmod hypot xlogy logaddexp maximum minimum where lt le gt ge isnan isinf
    logical_and logical_or logical_not""".split()
# ATen's elementwise operators, and their names in modeling/elementwise.py.
ELEMENTWISE = {
    **{name: name for name in _SAME},
    **{f"special_{name}": name for name in "erfcx ndtri log_ndtr i0e i1e i1 xlog1py".split()},
    "sgn": "sign",
    "eq": "equal",
    "logical_xor": "xor",
    "igamma": "gammainc",
    "igammac": "gammaincc",
}


def _elementwise(name: str, *operands: Any) -> Value:
    return elementwise(name, *map(graph_of(*operands).value, operands))


def _scaled(x: Any, factor: float) -> Any:
    return x if factor == 1 else x * factor


def _divide(x: Any, y: Any, rounding_mode: str | None = None) -> Value:
    """The modes are "floor" and "trunc"."""
    return elementwise(rounding_mode, x / y) if rounding_mode else x / y


def _softplus(x: Value, beta: float = 1, threshold: float = 20) -> Value:
    smooth = _scaled(_scaled(x, beta).softplus(), 1 / beta)
    return smooth if threshold >= 20 else (x * beta > threshold).where(x, smooth)


def _nan_to_num(x: Value, nan: float | None = None, posinf: Any = None, neginf: Any = None) -> Value:
    largest = float(np.finfo(np.float64).max)
    x = x.apply("equal", x).where(x, nan or 0.0)
    x = x.apply("equal", math.inf).where(largest if posinf is None else posinf, x)
    return x.apply("equal", -math.inf).where(-largest if neginf is None else neginf, x)


def _gelu(x: Value, approximate: str = "none") -> Value:
    if approximate == "tanh":
        return x * 0.5 * (((x + x**3 * 0.044715) * math.sqrt(2 / math.pi)).tanh() + 1)
    return x * 0.5 * (x * -math.sqrt(0.5)).apply("erfc")


def _elu(x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    return _scaled((x > 0).where(x, _scaled(x, input_scale).apply("expm1") * alpha), scale)


def _round(x: Value, decimals: int = 0) -> Value:
    return _scaled(elementwise("round_half_even", _scaled(x, 10.0**decimals)), 10.0**-decimals)


def _loss(pointwise: Value, weight: Value | None, reduction: int) -> Value:
    """ATen's reductions are 0 for none, 1 for the mean and 2 for the sum."""
    pointwise = pointwise if weight is None else pointwise * weight
    return _scaled(pointwise.sum(), 1 / pointwise.size if reduction == 1 else 1) if reduction else pointwise


def _logistic_loss(
    x: Value, y: Value, weight: Any = None, pos_weight: Any = None, reduction: int = 1
) -> Value:
    if pos_weight is None:
        return _loss(x.softplus() - y * x, weight, reduction)
    return _loss((1 - y) * x.softplus() + pos_weight * y * (-x).softplus(), weight, reduction)


def _cross_entropy(p: Value, y: Value, weight: Any = None, reduction: int = 1) -> Value:
    return _loss((y - 1) * clamp((-p).apply("log1p"), -100) - y * clamp(p.log(), -100), weight, reduction)


def _reduce(kind: str, x: Value, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Value:
    return reductions.reduce(kind, x, None if dim == [] else dim, keepdim)


_sum = functools.partial(_reduce, "sum")


def _mean(x: Value, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Value:
    total = _sum(x, dim, keepdim)
    return total * (total.size / x.size)


def _variance(x: Value, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Value:
    total = _sum((x - _mean(x, dim, True)) ** 2, dim, keepdim)
    return total / (x.size / total.size - (1 if correction is None else correction))


def _extreme(kind: str, x: Value, dim: Any = None, keepdim: bool = False) -> Any:
    """With a `dim`, ATen also returns indices, which the graph does not have."""
    if isinstance(dim, Value):
        return x.apply("maximum" if kind == "max" else "minimum", dim)
    value = _reduce(kind, x, dim, keepdim)
    return (value, None) if isinstance(dim, int) else value


def _norm(x: Value, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Value:
    if ord == math.inf:
        return _reduce("max", x.apply("abs"), dim, keepdim)
    if not 0 < ord < math.inf:
        raise Unsupported("use an order above 0")
    return _sum(x**2 if ord == 2 else x.apply("abs") ** ord, dim, keepdim) ** (1 / ord)


def _distances(x: Value, y: Value, p: float = 2, compute_mode: Any = None) -> Value:
    """Between all pairs of rows. As in torch, a distance of zero has no slope."""
    gaps = x.reshape((*x.shape[:-1], 1, x.shape[-1])) - y.reshape((*y.shape[:-2], 1, *y.shape[-2:]))
    distances = _norm(gaps, p, -1)
    return distances.apply("equal", 0).where(0, distances)


def _product(x: Value, dim: int | None = None, keepdim: bool = False, dtype: Any = None) -> Value:
    return reductions.product(flatten(x), 0) if dim is None or not x.ndim else reductions.product(x, dim)


def _add_product(bias: Value, a: Value, b: Value, beta: float = 1, alpha: float = 1) -> Value:
    product = _scaled(a @ b, alpha)
    return product + _scaled(bias, beta) if beta else product


def _cholesky(a: Value, upper: bool = False, check_errors: bool = False) -> tuple[Value, Value]:
    """The second result, `info`, is 0 for a factor that exists and 1 otherwise."""
    factor = cholesky(a, not upper)
    last = factor.narrow(-1, a.shape[-1] - 1, 1).narrow(-2, a.shape[-1] - 1, 1)
    return factor, (last > 0).apply("logical_not")


def _solve(a: Value, b: Value, left: bool = True, check_errors: bool = False) -> tuple[Any, ...]:
    if b.ndim == 1 or b.shape == a.shape[:-1]:
        b = b.reshape((*b.shape, 1) if left else (*b.shape[:-1], 1, b.shape[-1]))
    return a.inverse() @ b if left else b @ a.inverse(), None, None, None


def _eigh(a: Value, UPLO: str = "L", compute_v: bool = True) -> tuple[Value, Value | None]:
    values, vectors = eigh(a, UPLO.upper() == "L")
    return values, vectors if compute_v else None


def _qr(a: Value, mode: str = "reduced") -> tuple[Value | None, Value]:
    q, r = qr(a, complete=mode == "complete")
    return None if mode == "r" else q, r


# ATen's `_ex` forms return more than the result. Its LU factors and pivots are not in the graph.
LINEAR_ALGEBRA: dict[str, Rule] = {
    "linalg_cholesky_ex": _cholesky,
    "cholesky": lambda a, upper=False: cholesky(a, not upper),
    "linalg_solve_triangular": lambda a, b, upper, left=True, unitriangular=False: triangular_solve(
        a, b, not upper, unitriangular, left=left
    ),
    "triangular_solve": lambda b, a, upper=True, transpose=False, unitriangular=False: (
        triangular_solve(a, b, not upper, unitriangular, transpose),
        a,
    ),
    "cholesky_solve": lambda b, factor, upper=False: cholesky_solve(factor, b, not upper),
    "cholesky_inverse": lambda a, upper=False: cholesky_solve(a, np.eye(a.shape[-1]), not upper),
    "linalg_inv_ex": lambda a, check_errors=False: (a.inverse(), None),
    "_linalg_solve_ex": _solve,
    "_linalg_slogdet": lambda a: (*a.slogdet(), None, None),
    "_linalg_det": lambda a: (determinant(a), None, None),
    "_linalg_eigh": _eigh,
    "linalg_qr": _qr,
    "linalg_matrix_exp": expm,
}
RULES: dict[str, Rule] = {
    **LINEAR_ALGEBRA,
    **{name: functools.partial(_elementwise, ours) for name, ours in ELEMENTWISE.items()},
    **{kind: functools.partial(_reduce, kind) for kind in ("sum", "logsumexp", "all", "any")},
    **{f"a{kind}": functools.partial(_reduce, kind) for kind in ("max", "min")},
    **{kind: functools.partial(_extreme, kind) for kind in ("max", "min")},
    **dict.fromkeys(["mm", "mv", "dot", "vdot", "bmm"], operator.matmul),
    **dict.fromkeys(["addmm", "addmv", "baddbmm"], _add_product),
    "add": lambda x, y, alpha=1: x + _scaled(y, alpha),
    "sub": lambda x, y, alpha=1: x - _scaled(y, alpha),
    "rsub": lambda x, y, alpha=1: y - _scaled(x, alpha),
    "div": _divide,
    "addcmul": lambda x, a, b, value=1: x + _scaled(a * b, value),
    "addcdiv": lambda x, a, b, value=1: x + _scaled(a / b, value),
    "lerp": lambda start, end, weight: start + (end - start) * weight,
    "round": _round,
    "frac": lambda x: x - elementwise("trunc", x),
    "mvlgamma": lambda x, p: (
        sum((x - k / 2).apply("lgamma") for k in range(p)) + p * (p - 1) / 4 * math.log(math.pi)
    ),
    "logit": lambda x, eps=None: elementwise("logit", x if eps is None else clamp(x, eps, 1 - eps)),
    "softplus": _softplus,
    "log_sigmoid_forward": lambda x: (-(-x).softplus(), None),
    "clamp": lambda x, min=None, max=None: clamp(x, min, max),
    "clamp_min": lambda x, min: clamp(x, min),
    "clamp_max": lambda x, max: clamp(x, None, max),
    "hardtanh": lambda x, min_val=-1, max_val=1: clamp(x, min_val, max_val),
    "relu": lambda x: clamp(x, 0),
    "leaky_relu": lambda x, negative_slope=0.01: x * (x > 0).where(1, negative_slope),
    "elu": _elu,
    "gelu": _gelu,
    "silu": lambda x: x * x.sigmoid(),
    "masked_fill": lambda x, mask, value: mask.where(value, x),
    "nan_to_num": _nan_to_num,
    "ne": lambda x, y: x.apply("equal", y).apply("logical_not"),
    "binary_cross_entropy_with_logits": _logistic_loss,
    "binary_cross_entropy": _cross_entropy,
    "mse_loss": lambda x, y, reduction=1: _loss((x - y) ** 2, None, reduction),
    "nansum": lambda x, *args, **kwargs: _sum(x.apply("equal", x).where(x, 0), *args, **kwargs),
    "mean": _mean,
    "var": _variance,
    "std": lambda *args, **kwargs: _variance(*args, **kwargs).sqrt(),
    "linalg_vector_norm": _norm,
    "_cdist_forward": _distances,
    "_euclidean_dist": _distances,
    "_log_softmax": lambda x, dim, half_to_float=False: reductions.log_softmax(x, dim),
    "_softmax": lambda x, dim, half_to_float=False: reductions.log_softmax(x, dim).exp(),
    "cumsum": lambda x, dim, dtype=None: x.cumsum(dim),
    "cumprod": lambda x, dim, dtype=None: x.accumulate("mul", dim, unroll=8),
    "logcumsumexp": lambda x, dim: x.logcumsumexp(dim),
    "prod": _product,
}
# On truth values these are logic; on integers they are not in the graph.
BITWISE = {f"bitwise_{name}": RULES[f"logical_{name}"] for name in ("and", "or", "xor", "not")}
