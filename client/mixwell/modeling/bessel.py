"""The modified Bessel function of the first kind, of any fixed order, from operations that the graph has."""

import math

import numpy as np
from numpy.polynomial import Polynomial

from mixwell.modeling.graph import Value
from mixwell.modeling.refusals import Unsupported
from mixwell.modeling.tensors import Tensor, known, literal

# On either side of the crossover, these many terms give 12 digits.
_CROSSOVER, _SERIES_TERMS, _DEBYE_TERMS = 60.0, 66, 8
_TINY = 1e-30  # has a logarithm in float32 too


def scaled_bessel(order: Tensor, x: Value) -> Value:
    """exp(-|x|) I(order, x)."""
    if literal(order) in (0, 1, -1):
        return x.apply("i1e" if literal(order) else "i0e")
    if not known(order) or np.any(np.less(order, 0)):
        raise Unsupported("a Bessel function's order must be data, and not negative; give it a fixed order")
    order, size = np.asarray(order, float), x.apply("abs")
    near = _log_series(order, size.apply("maximum", _TINY).apply("minimum", _CROSSOVER + 1))
    far = _log_debye(order, size.apply("maximum", _CROSSOVER - 1))
    mirrored = np.where(order % 1 == 0, 1 - 2 * (order % 2), np.nan)
    return (size < _CROSSOVER).where(near, far).exp() * (x < 0).where(mirrored, 1)


def _log_series(order: np.ndarray, x: Value) -> Value:
    """DLMF 10.25.2. Its terms are all positive."""
    k, log_gamma = np.arange(_SERIES_TERMS), np.vectorize(math.lgamma)
    halves = (x * 0.5).log().reshape((*x.shape, 1))
    terms = halves * (2 * k + order[..., None]) - (log_gamma(k + 1) + log_gamma(k + order[..., None] + 1))
    return terms.reduce("logsumexp", terms.ndim - 1) - x


def _log_debye(order: np.ndarray, x: Value) -> Value:
    """DLMF 10.41.3, in powers of 1 / hypot(order, x), so that it holds down to order 0."""
    radius = (x * x + order**2).sqrt()
    inverse = radius.apply("reciprocal")
    share = inverse * inverse * order**2
    p, polynomials = Polynomial([0, 1]), [Polynomial([1])]
    for _ in range(_DEBYE_TERMS - 1):
        last = polynomials[-1]
        polynomials.append(p**2 * (1 - p**2) * last.deriv() / 2 + ((1 - 5 * p**2) * last).integ() / 8)
    total: Tensor = 0.0
    for k in reversed(range(_DEBYE_TERMS)):
        term: Tensor = 0.0
        for coefficient in polynomials[k].coef[k::2][::-1]:
            term = share * term + float(coefficient)
        total = inverse * total + term
    excess = (radius + x).apply("reciprocal") * order**2  # radius - x, with no cancellation
    decay = ((excess + order) / x).apply("log1p") * order
    return excess - decay + total.log() - (radius * (2 * math.pi)).log() * 0.5
