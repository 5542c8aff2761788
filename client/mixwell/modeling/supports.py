"""Where a parameter lives, and the map to it from unconstrained coordinates.

`constrain` is written once, for graph values and torch tensors alike: `ops` supplies the few
operations that the two spell differently.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from mixwell.errors import InvalidArgumentError
from mixwell.modeling.positions import Array, Shape, from_init
from mixwell.wire.arguments import as_array, as_count


class Ops(Protocol):
    def value(self, operand: Any) -> Any: ...
    def apply(self, op: str, *operands: Any) -> Any: ...
    def concat(self, pieces: list[Any], axis: int) -> Any: ...


@dataclass(frozen=True, eq=False)
class Support(ABC):
    shape: Shape

    @property
    def free_shape(self) -> Shape:
        return self.shape

    @abstractmethod
    def constrain(self, free: Any, ops: Ops) -> tuple[Any, Any]:
        """The value, and elements that sum to the log Jacobian (None for the identity)."""

    @abstractmethod
    def unconstrain(self, value: Array) -> Array:
        """Takes leading axes too. Not finite for a value outside the support."""


class Real(Support):
    def constrain(self, free: Any, ops: Ops) -> tuple[Any, Any]:
        return free, None

    def unconstrain(self, value: Array) -> Array:
        return value


class Positive(Support):
    def constrain(self, free: Any, ops: Ops) -> tuple[Any, Any]:
        return free.exp(), free

    def unconstrain(self, value: Array) -> Array:
        return np.log(value)


@dataclass(frozen=True, eq=False)
class HalfLine(Support):
    bound: Any
    sign: float

    def constrain(self, free: Any, ops: Ops) -> tuple[Any, Any]:
        return free.exp() * self.sign + ops.value(self.bound), free

    def unconstrain(self, value: Array) -> Array:
        return np.log((value - self.bound) * self.sign)


@dataclass(frozen=True, eq=False)
class Interval(Support):
    low: Any
    high: Any

    def constrain(self, free: Any, ops: Ops) -> tuple[Any, Any]:
        width = ops.value(self.high - self.low)
        log_jacobian = width.log() - ops.apply("softplus", free) - ops.apply("softplus", -free)
        return free.sigmoid() * width + ops.value(self.low), log_jacobian

    def unconstrain(self, value: Array) -> Array:
        return np.log(value - self.low) - np.log(self.high - value)


class Simplex(Support):
    """Stick-breaking along the last axis, in logarithms, with zero at the uniform point."""

    @property
    def free_shape(self) -> Shape:
        return (*self.shape[:-1], self.shape[-1] - 1)

    @property
    def _offsets(self) -> Array:
        return np.log(np.arange(self.shape[-1] - 1, 0, -1.0))

    def constrain(self, free: Any, ops: Ops) -> tuple[Any, Any]:
        logits, zero = free - ops.value(self._offsets), ops.value(np.zeros((*self.shape[:-1], 1)))
        log_remaining = ops.concat([zero, -ops.apply("softplus", logits).cumsum(-1)], -1)
        log_value = ops.concat([-ops.apply("softplus", -logits), zero], -1) + log_remaining
        return log_value.exp(), log_value

    def unconstrain(self, value: Array) -> Array:
        later = np.cumsum(value[..., ::-1], -1)[..., ::-1]
        free = np.log(value[..., :-1]) - np.log(later[..., 1:]) + self._offsets
        return np.where(np.abs(later[..., :1] - 1) < 1e-5, free, np.nan)


class Ordered(Support):
    def constrain(self, free: Any, ops: Ops) -> tuple[Any, Any]:
        return ops.concat([free[:1], free[1:].exp()], 0).cumsum(0), free[1:]

    def unconstrain(self, value: Array) -> Array:
        return np.concatenate([value[..., :1], np.log(np.diff(value))], -1)


class PositiveOrdered(Support):
    def constrain(self, free: Any, ops: Ops) -> tuple[Any, Any]:
        return free.exp().cumsum(0), free

    def unconstrain(self, value: Array) -> Array:
        return np.log(np.diff(value, prepend=0))


class CorrelationCholesky(Support):
    """Entry j of a row is the partial correlation tanh(free) times the norm of entries j onwards."""

    @property
    def free_shape(self) -> Shape:
        return (self.shape[0] * (self.shape[0] - 1) // 2,)

    def constrain(self, free: Any, ops: Ops) -> tuple[Any, Any]:
        size = self.shape[0]
        places = np.full(self.shape, self.free_shape[0])
        places[np.tril_indices(size, -1)] = np.arange(self.free_shape[0])
        lower = ops.concat([free, ops.value(np.zeros(1))], 0)[ops.value(places)]
        log_rest = (math.log(2) - lower - ops.apply("softplus", lower * -2)) * 2  # log(1 - tanh^2)
        log_length = (log_rest.cumsum(1) - log_rest) * 0.5
        value = (lower.tanh() + ops.value(np.eye(size))) * log_length.exp()
        return value, (log_rest + log_length) * ops.value(np.tri(size, k=-1))

    def unconstrain(self, value: Array) -> Array:
        squares = np.cumsum(value**2, -1)
        rows, columns = np.tril_indices(self.shape[0], -1)
        free = np.arctanh((value / np.sqrt(1 - squares + value**2))[..., rows, columns])
        valid = np.allclose(squares[..., -1], 1) and not np.triu(value, 1).any()
        return free if valid and (np.diagonal(value, 0, -2, -1) > 0).all() else free * np.nan


def _shape(lengths: tuple[Any, ...]) -> Shape:
    if len(lengths) == 1 and isinstance(lengths[0], tuple | list):
        lengths = tuple(lengths[0])
    return tuple(as_count("a parameter's length", length) for length in lengths)


def real(*shape: int) -> Support:
    """Any real numbers."""
    return Real(_shape(shape))


def positive(*shape: int) -> Support:
    """Numbers above 0."""
    return Positive(_shape(shape))


def interval(low: Any, high: Any, *shape: int) -> Support:
    """Numbers between two bounds, which may be arrays. Either may be infinite throughout."""
    lows, highs = as_array("low", low).astype(float), as_array("high", high).astype(float)
    lengths = _shape(shape)
    try:
        lengths = lengths or np.broadcast_shapes(lows.shape, highs.shape)
        ordered = (np.broadcast_to(lows, lengths) < np.broadcast_to(highs, lengths)).all()
    except ValueError:
        raise InvalidArgumentError(
            f"low and high have shapes that do not fit {lengths}; change them"
        ) from None
    if not ordered or any(np.isinf(bound).any() != np.isinf(bound).all() for bound in (lows, highs)):
        raise InvalidArgumentError("low must be below high, and each must be finite or infinite throughout")
    low, high = (bound if bound.ndim else float(bound) for bound in (lows, highs))
    if np.isinf(highs).all():
        return Real(lengths) if np.isinf(lows).all() else HalfLine(lengths, low, 1.0)
    return HalfLine(lengths, high, -1.0) if np.isinf(lows).all() else Interval(lengths, low, high)


def simplex(*shape: int) -> Support:
    """Positive numbers that sum to 1 along the last axis."""
    if not (lengths := _shape(shape)):
        raise InvalidArgumentError("simplex needs a length, as in simplex(3)")
    return Simplex(lengths)


def ordered(n: int) -> Support:
    """An increasing vector."""
    return Ordered((as_count("n", n),))


def positive_ordered(n: int) -> Support:
    """An increasing vector above 0."""
    return PositiveOrdered((as_count("n", n),))


def corr_cholesky(n: int) -> Support:
    """The lower Cholesky factor of an n by n correlation matrix."""
    return CorrelationCholesky((as_count("n", n),) * 2)


def unconstrain_all(supports: Mapping[str, Support], init: Mapping[str, Any]) -> Array:
    """Positions from `init`, for parameters that have Mixwell's own supports."""

    def unconstrain(values: dict[str, Array]) -> dict[str, Array]:
        chains = len(next(iter(values.values())))
        centres = {name: np.zeros((chains, *support.free_shape)) for name, support in supports.items()}
        return centres | {name: supports[name].unconstrain(x) for name, x in values.items()}

    return from_init(init, {name: support.shape for name, support in supports.items()}, unconstrain, supports)
