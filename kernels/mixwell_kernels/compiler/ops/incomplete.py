"""Torch forms of the incomplete gamma and beta functions, as in distribution_functions.cuh.

Torch has no incomplete beta function, and no slope of either in a shape parameter. Here a parameter
carries a tiny imaginary part, so that the result's imaginary part is its slope.
"""

from collections.abc import Callable

import torch
from torch import Tensor

_STEP = 2.0**-100
_MAX_TERMS = 20_000
Terms = Callable[[int], tuple[Tensor, Tensor]]


def gamma(a: Tensor, x: Tensor, upper: bool) -> tuple[Tensor, Tensor]:
    """P(a, x) or Q(a, x), and its slope in a."""
    valid, beyond = (a > 0) & (x >= 0), x > a + 0.5
    inside = valid & (x > 0) & x.isfinite()
    shape, x = torch.where(inside, a, 1.0) + _STEP * 1j, torch.where(inside, x, 1.0)

    def terms(n: int) -> tuple[Tensor, Tensor]:
        top = (shape + n // 2) * -x if n % 2 else n // 2 * x
        bottom = torch.where(beyond & inside, x + (2 * n + 1) - shape, shape + n)
        return torch.where(beyond & inside, n * (shape - n), top), bottom

    tail = _scaled(shape * x.log() - x - _lgamma(shape), _fraction(terms)) * inside
    return _parts(tail, beyond != upper, valid)


def beta(a: Tensor, b: Tensor, x: Tensor, slope_in_b: bool = False) -> tuple[Tensor, Tensor]:
    """I_x(a, b), and its slope in a or b."""
    valid, beyond = (a > 0) & (b > 0) & (x >= 0) & (x <= 1), x > (a + 1) / (a + b + 2)
    inside = valid & (x > 0) & (x < 1)
    a, b, x = (torch.where(inside, each, 0.5) for each in (a, b, x))
    a, b = a + _STEP * 1j * (not slope_in_b), b + _STEP * 1j * slope_in_b
    peak = a * x.log() + b * (-x).log1p() + _lgamma(a + b) - _lgamma(a) - _lgamma(b)
    a, b, x = torch.where(beyond, b, a), torch.where(beyond, a, b), torch.where(beyond, 1 - x, x)

    def terms(n: int) -> tuple[Tensor, Tensor]:
        m = n // 2
        top = (a + m) * (a + b + m) * -x if n % 2 else m * (b - m) * x
        return top / ((a + (n - 1)) * (a + n)), torch.ones_like(a)

    return _parts(_scaled(peak, a * _fraction(terms)) * inside, beyond, valid)


def _lgamma(z: Tensor) -> Tensor:
    return torch.complex(z.real.lgamma(), z.imag * z.real.digamma())


def _scaled(logarithm: Tensor, divisor: Tensor) -> Tensor:
    """exp(logarithm) / divisor, with the slope itself as the imaginary part, which may be far smaller."""
    value = logarithm.real.exp() / divisor.real
    return torch.complex(value, value * ((logarithm.imag - divisor.imag / divisor.real) / _STEP))


def _fraction(terms: Terms) -> Tensor:
    result = c = terms(0)[1]
    d, settled = torch.zeros_like(c), torch.zeros_like(c, dtype=torch.bool)
    for n in range(1, _MAX_TERMS):
        top, bottom = terms(n)
        c, d = bottom + top / c, 1 / (bottom + top * d)
        change = torch.where(settled, 1, c * d)
        result = result * change
        slope_scale = _STEP + (result.imag / result.real).abs()
        settled = ~(((change.real - 1).abs() > 1e-15) | (change.imag.abs() > 1e-14 * slope_scale))
        if settled.all():
            break
    return torch.where(settled, result, torch.nan)


def _parts(tail: Tensor, complement: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    result = torch.where(complement, 1 - tail, tail)
    return torch.where(valid, result.real, torch.nan), torch.where(valid, result.imag, torch.nan)
