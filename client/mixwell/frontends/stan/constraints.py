"""Constrained types: Stan's own maps from unconstrained coordinates, their inverses, and their checks."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from mixwell.frontends.stan import syntax as s
from mixwell.frontends.stan.builtin_calls import dense
from mixwell.frontends.stan.interpreter import Interpreter
from mixwell.frontends.stan.library import arrays, special
from mixwell.frontends.stan.library.algebra import outer_square
from mixwell.frontends.stan.library.arrays import diagonal, expanded, merged, part, total, transposed
from mixwell.frontends.stan.library.categorical import ROUNDING
from mixwell.frontends.stan.library.containers import checked_shape
from mixwell.frontends.stan.library.special import LOG_TWO, exp, log, softplus
from mixwell.frontends.stan.machine import Machine
from mixwell.modeling.positions import Shape
from mixwell.modeling.refusals import Unsupported
from mixwell.modeling.tensors import Tensor, broadcast, known, literal, reshape, where

# Each takes any leading axes. A log Jacobian is None, or elements whose sum it is.
Constrain = Callable[[Tensor, Shape], tuple[Tensor, Tensor]]
Check = tuple[Tensor, str]  # a condition, and what the variable must be


@dataclass(frozen=True)
class Transform:
    free_shape: Callable[..., Shape]  # from the sizes; its row-major order is Stan's order of coordinates
    constrain: Constrain  # from the coordinates and the sizes
    unconstrain: Callable[[Any], Any]
    checks: Callable[[Tensor], list[Check]]


def _near(x: Tensor, y: Tensor) -> Tensor:
    return special.absolute(x - y) <= ROUNDING


def _with_zero(x: Tensor, first: bool) -> Tensor:
    zero = np.zeros((*x.shape[:-1], 1))
    return arrays.join([zero, x] if first else [x, zero], 1)


def _zero_sum(free: Tensor) -> Tensor:
    """The inverse isometric log ratio."""
    counts = np.arange(1.0, free.shape[-1] + 1)
    weights = free / np.sqrt(counts * (counts + 1)) if free.size else np.zeros(free.shape)
    later = expanded(total(weights)) - _with_zero(weights.cumsum(-1), first=True)
    return later - _with_zero(weights * counts, first=True)


def _zero_sum_coordinates(x: Any) -> Any:
    counts = np.arange(1.0, x.shape[-1])
    return (x.cumsum(-1)[..., :-1] - counts * x[..., 1:]) / np.sqrt(counts * (counts + 1))


def _zero_sum_rows(free: Tensor) -> Tensor:
    """For a matrix, Stan's basis has the vector's first element last."""
    size = free.shape[-1] + 1
    return arrays.take(_zero_sum(free), (np.arange(size) + 1) % size)


def _zero_sum_row_coordinates(x: Any) -> Any:
    return _zero_sum_coordinates(np.roll(x, 1, -1))


def _simplex(free: Tensor, sizes: Shape = ()) -> tuple[Tensor, Tensor]:
    logs = arrays.log_softmax(_zero_sum(free))
    return exp(logs), logs + 0.5 * math.log(logs.shape[-1]) / logs.shape[-1]


def _simplex_checks(x: Tensor) -> list[Check]:
    return [(special.is_nonnegative(x), "at least 0"), (_near(total(x), 1.0), "probabilities that sum to 1")]


def _ordered(free: Tensor, sizes: Shape) -> tuple[Tensor, Tensor]:
    logs = part(free, 1, sizes[0])
    return arrays.join([part(free, 0, 1), exp(logs)], 1).cumsum(-1), logs


def _increases(x: Tensor) -> Check:
    return part(x, 1, x.shape[-1]) > part(x, 0, x.shape[-1] - 1), "strictly increasing"


def _unit_vector(free: Tensor, sizes: Shape) -> tuple[Tensor, Tensor]:
    return free / expanded(special.sqrt(total(free * free))), -0.5 * free * free


def _placed(free: Tensor, shape: Shape, rows: Any, columns: Any) -> Tensor:
    """A matrix with the coordinates at these places, and zeros elsewhere."""
    places = np.full(shape, len(rows))
    places[rows, columns] = np.arange(len(rows))
    return arrays.take(_with_zero(free, first=False), places)


def _below_diagonal(size: int, by_columns: bool) -> tuple[Any, ...]:
    return np.triu_indices(size, 1)[::-1] if by_columns else np.tril_indices(size, -1)


def _correlation_factor(free: Tensor, sizes: Shape, by_columns: bool = False) -> tuple[Tensor, Tensor]:
    """From the inverse hyperbolic tangents of partial correlations."""
    size = sizes[0]
    lower = _placed(free, sizes, *_below_diagonal(size, by_columns))
    log_rest = 2 * (LOG_TWO - lower - softplus(-2 * lower))  # of 1 - tanh^2
    log_length = 0.5 * (log_rest.cumsum(-1) - log_rest)
    factor = (special.named("tanh")(lower) + np.eye(size)) * exp(log_length)
    log_jacobian = log_rest * (size - np.arange(size)) / 2 if by_columns else log_rest + log_length
    return factor, log_jacobian * np.tri(size, k=-1)


def _correlation(free: Tensor, sizes: Shape) -> tuple[Tensor, Tensor]:
    factor, log_jacobian = _correlation_factor(free, sizes, by_columns=True)
    return outer_square(factor), log_jacobian


def _partial_correlations(factor: Any, by_columns: bool = False) -> Any:
    lengths = np.sqrt(np.cumsum(factor[..., ::-1] ** 2, -1)[..., ::-1])
    return np.arctanh((factor / lengths)[(..., *_below_diagonal(factor.shape[-1], by_columns))])


def _factor(free: Tensor, sizes: Shape) -> tuple[Tensor, Tensor]:
    lower = _placed(free, sizes, *np.tril_indices(sizes[0], 0, sizes[1]))
    return where(np.eye(*sizes, dtype=bool), exp(lower), lower), diagonal(lower)


def _covariance(free: Tensor, sizes: Shape) -> tuple[Tensor, Tensor]:
    factor, logs = _factor(free, sizes)
    return outer_square(factor), logs * np.arange(sizes[0] + 1.0, 1, -1) + LOG_TWO


def _factor_coordinates(factor: Any) -> Any:
    logged = np.where(np.eye(factor.shape[-2], factor.shape[-1], dtype=bool), np.log(factor), factor)
    return logged[(..., *np.tril_indices(factor.shape[-2], 0, factor.shape[-1]))]


def _factor_checks(x: Tensor) -> list[Check]:
    above = where(np.tri(*x.shape[-2:], dtype=bool), 0.0, x)
    return [(special.equal(above, 0), "lower triangular"), (diagonal(x) > 0, "positive on its diagonal")]


def _known_factor(x: Any) -> Any:
    return arrays.each_matrix(np.linalg.cholesky, x)


def _covariance_checks(x: Tensor) -> list[Check]:
    scale = expanded(diagonal(x)) + arrays.as_row(diagonal(x))
    symmetric = special.absolute(x - transposed(x)) <= special.absolute(scale) * ROUNDING
    definite = diagonal(_known_factor(x) if known(x) else x.cholesky()) > 0
    return [(symmetric, "symmetric"), (definite, "positive definite")]


def _factor_free_shape(rows: int, columns: int) -> Shape:
    if rows < columns:
        raise Unsupported(f"a Cholesky factor has {rows} rows and {columns} columns; give it no fewer rows")
    return (rows * columns - columns * (columns - 1) // 2,)


def _less_one(size: int) -> int:
    if not size:
        raise Unsupported("this type cannot have the size 0; give it at least one element")
    return size - 1


def _column_simplexes(free: Tensor, sizes: Shape) -> tuple[Tensor, Tensor]:
    columns, log_jacobian = _simplex(free)
    return transposed(columns), log_jacobian


def _sums_to_zero(x: Tensor) -> Check:
    return special.absolute(total(x)) <= ROUNDING * (1 + total(special.absolute(x))), "numbers that sum to 0"


TRANSFORMS = {
    "ordered": Transform(
        lambda n: (n,),
        _ordered,
        lambda x: np.concatenate([x[..., :1], np.log(np.diff(x))], -1),
        lambda x: [_increases(x)],
    ),
    "positive_ordered": Transform(
        lambda n: (n,),
        lambda free, _: (exp(free).cumsum(-1), free),
        lambda x: np.log(np.diff(x, prepend=0)),
        lambda x: [(special.is_nonnegative(x), "at least 0"), _increases(x)],
    ),
    "simplex": Transform(
        lambda n: (_less_one(n),), _simplex, lambda x: _zero_sum_coordinates(np.log(x)), _simplex_checks
    ),
    "unit_vector": Transform(
        lambda n: (_less_one(n) + 1,),
        _unit_vector,
        lambda x: x,
        lambda x: [(_near(total(x * x), 1.0), "of length 1")],
    ),
    "sum_to_zero_vector": Transform(
        lambda n: (_less_one(n),),
        lambda free, _: (_zero_sum(free), None),
        _zero_sum_coordinates,
        lambda x: [_sums_to_zero(x)],
    ),
    "sum_to_zero_matrix": Transform(
        lambda m, n: (_less_one(n), _less_one(m)),
        lambda free, _: (_zero_sum_rows(transposed(_zero_sum_rows(free))), None),
        lambda x: _zero_sum_row_coordinates(transposed(_zero_sum_row_coordinates(x))),
        lambda x: [_sums_to_zero(x), _sums_to_zero(transposed(x))],
    ),
    "column_stochastic_matrix": Transform(
        lambda m, n: (n, _less_one(m)),
        _column_simplexes,
        lambda x: _zero_sum_coordinates(np.log(transposed(x))),
        lambda x: _simplex_checks(transposed(x)),
    ),
    "row_stochastic_matrix": Transform(
        lambda m, n: (_less_one(n), m),
        lambda free, _: _simplex(transposed(free)),
        lambda x: transposed(_zero_sum_coordinates(np.log(x))),
        _simplex_checks,
    ),
    "cholesky_factor_corr": Transform(
        lambda n, _: (n * (n - 1) // 2,),
        _correlation_factor,
        _partial_correlations,
        lambda x: [*_factor_checks(x), (_near(total(x * x), 1.0), "a matrix whose rows have length 1")],
    ),
    "corr_matrix": Transform(
        lambda n, _: (n * (n - 1) // 2,),
        _correlation,
        lambda x: _partial_correlations(_known_factor(x), by_columns=True),
        lambda x: [(_near(diagonal(x), 1.0), "1 on its diagonal"), *_covariance_checks(x)],
    ),
    "cholesky_factor_cov": Transform(_factor_free_shape, _factor, _factor_coordinates, _factor_checks),
    "cov_matrix": Transform(
        _factor_free_shape, _covariance, lambda x: _factor_coordinates(_known_factor(x)), _covariance_checks
    ),
}


class Constraint:
    """A declaration with its sizes and bounds evaluated, in the machine's frame."""

    def __init__(self, interpreter: Interpreter, node: s.Declaration) -> None:
        machine = interpreter.machine
        self.name, self._rank, self._is_matrix = node.name, machine.frame.rank, node.type.base == "matrix"
        self.shape = checked_shape(*map(machine.frame.size_from, interpreter.sizes(node.declared)))
        self._dims, self._sizes = self.shape[: node.type.dims], self.shape[node.type.dims :]
        self._transform = TRANSFORMS.get(node.declared.kind)
        self._bounds: dict[str, Tensor] = {}
        for name, expression in node.declared.bounds.items():
            lanes, own = arrays.split_shape(
                x := dense(interpreter.evaluate(expression)), expression.type.rank
            )
            arrays.same_sizes(self.shape[len(self.shape) - len(own) :], own)
            self._bounds[name] = reshape(x, (*lanes, *[1] * (len(self.shape) - len(own)), *own))

    @property
    def free_shape(self) -> Shape:
        return self._dims + (
            self._transform.free_shape(*self._sizes) if self._transform else self._sizes[::-1]
        )

    def _ends(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The bounds, with harmless numbers for infinite ones, and where each is finite."""
        low, high = self._bounds.get("lower", -math.inf), self._bounds.get("upper", math.inf)
        has_low, has_high = special.is_finite(low), special.is_finite(high)
        return where(has_low, low, 0.0), where(has_high, high, 1.0), has_low, has_high

    def constrain(self, machine: Machine, free: Tensor) -> tuple[Tensor, Tensor]:
        """The value, and elements whose sum is the log Jacobian, or None."""
        if not math.prod(self.shape):
            return machine.frame.constant(np.zeros(self.shape)), None
        if self._transform:
            return self._transform.constrain(free, self._sizes)
        x, bounds = transposed(free) if self._is_matrix else free, self._bounds
        if "multiplier" in bounds:
            scale = bounds["multiplier"]
            machine.require(
                special.is_positive(scale), f"the multiplier of {self.name} must be positive", scale
            )
            return bounds.get("offset", 0.0) + scale * x, broadcast(log(scale), x.shape)
        if "offset" in bounds or not bounds:
            return bounds["offset"] + x if bounds else x, None
        if known(lower := bounds.get("lower", -math.inf), upper := bounds.get("upper", math.inf)):
            machine.require(lower < upper, f"the lower bound of {self.name} must be below the upper")
        low, high, has_low, has_high = self._ends()
        width = high if literal(low) == 0 else high - low
        between = special.sigmoid(x) if literal(width) == 1 else special.sigmoid(x) * width
        above, between = (each if literal(low) == 0 else each + low for each in (exp(x), between))
        value = where(has_low, where(has_high, between, above), where(has_high, high - exp(x), x))
        one_sided = where(special.either(has_low, has_high), x, 0.0)
        two_sided = log(width) - softplus(x) - softplus(-x)
        return value, where(special.all_of(has_low, has_high), two_sided, one_sided)

    def unconstrain(self, x: Any) -> Any:
        """Not finite for a value outside the constraint."""
        if self._transform:
            valid = [merged(c, c.ndim - self._rank).all(-1) for c, _ in self._transform.checks(x)]
            free = self._transform.unconstrain(x)
            return np.where(expanded(np.all(valid, 0), free.ndim - self._rank), free, np.nan)
        low, high, has_low, has_high = self._ends()
        logs = np.where(has_low, np.log(x - low), 0) - np.where(has_high, np.log(high - x), 0)
        free = np.where(has_low, logs, np.where(has_high, -logs, x))
        free = (free - self._bounds.get("offset", 0.0)) / self._bounds.get("multiplier", 1.0)
        return transposed(free) if self._is_matrix else free

    def check(self, machine: Machine, x: Tensor) -> None:
        if not math.prod(self.shape):
            return
        name = self.name
        for condition, rule in self._transform.checks(x) if self._transform else ():
            machine.require(
                condition, f"{name} must be {rule}", x if np.shape(condition) == x.shape else None, name
            )
        for key, words in ("lower", "at least"), ("upper", "at most"):
            if (bound := self._bounds.get(key)) is not None:
                value, is_lower = literal(bound), key == "lower"
                if value == (0 if is_lower else 1) and not special.has_doubtful_root(x):
                    condition = special.is_nonnegative(x) if is_lower else special.is_at_most_one(x)
                else:
                    condition = x >= bound if is_lower else x <= bound
                end = f"its {key} bound" if value is None else f"{value:.12g}"
                machine.require(condition, f"{name} must be {words} {end}", x, name)
