"""Pareto smoothing of the largest weights (Vehtari, Simpson, Gelman, Yao and Gabry 2024)."""

import math
import sys

import torch

MAX_TAIL = 1 << 17  # reached at 1.9e9 samples; from there on, memory does not grow at all
_SHORTEST_TAIL = 5
_LOG_SMALLEST = math.log(sys.float_info.min)
_ROUNDING = 1e-7
_NEARLY_EQUAL = 0.1  # a tail of M weights with shape k spans about k log M; this is a span per log M
_PRIOR_SHAPE, _PRIOR_COUNT = 0.5, 10
_PASS_ELEMENTS = 1 << 20


def tail_length(n: int, efficiency: float = 1.0) -> int:
    """`efficiency` is the effective sample size over n. Correlated draws need a longer tail."""
    return min(math.ceil(min(n / 5, 3 * math.sqrt(n / efficiency))), MAX_TAIL, n - 1)


def trusted_k(n: int) -> float:
    """The largest k-hat at which n smoothed weights can be trusted."""
    return min(1 - 1 / math.log10(max(n, 10)), 0.7)


def smooth_tail(tail: torch.Tensor, cutoff: float) -> tuple[torch.Tensor, float]:
    """Ascending log weights above `cutoff`, replaced by the quantiles of a fitted tail, and its shape k-hat.

    The shape ignores scale, so specks on equal weights can look like a heavy tail. Such weights come from
    a proposal that is perfect, or nearly: they are left alone, and k-hat is 0. So is a tail that is one
    plateau, which smoothing would only bias.
    """
    if not len(tail) or (span := float(tail[-1]) - cutoff) <= _ROUNDING:
        return tail, 0.0
    if len(tail) >= _SHORTEST_TAIL and tail[-1] - tail[0] <= _ROUNDING:
        return tail, 0.0
    smoothed, shape = _smoothed(tail, cutoff)
    specks = shape > 0.5 and span <= _NEARLY_EQUAL * math.log(max(len(tail), 2))
    return (tail, 0.0) if specks else (smoothed, shape)


def _smoothed(tail: torch.Tensor, cutoff: float) -> tuple[torch.Tensor, float]:
    peak = float(tail[-1])
    floor = max(cutoff - peak, _LOG_SMALLEST)
    fitted = tail[tail - peak > floor]
    if len(fitted) < _SHORTEST_TAIL:
        return tail, math.inf
    threshold = math.exp(floor)
    shape, scale = _fit_generalised_pareto((fitted - peak).exp() - threshold)
    if not math.isfinite(shape + scale):
        return tail, math.inf
    above = torch.arange(len(fitted) - 0.5, 0, -1, dtype=torch.float64, device=tail.device) / len(fitted)
    quantiles = scale * (torch.expm1(-shape * above.log()) / shape if shape else -above.log())
    smoothed = (quantiles + threshold).log().clamp(max=0) + peak
    return torch.cat([tail[: len(tail) - len(fitted)], smoothed]), shape


def _fit_generalised_pareto(excesses: torch.Tensor) -> tuple[float, float]:
    """Shape and scale, from ascending values: the posterior mean on a grid (Zhang and Stephens 2009)."""
    count = len(excesses)
    points = 30 + math.isqrt(count)
    steps = torch.arange(0.5, points, dtype=torch.float64, device=excesses.device)
    quartile = excesses[int(count / 4 + 0.5) - 1]
    rates = 1 / excesses[-1] + (1 - (points / steps).sqrt()) / (3 * quartile)
    parts = rates.split(max(1, _PASS_ELEMENTS // count))
    shapes = torch.cat([torch.outer(-part, excesses).log1p_().mean(1) for part in parts])
    rate = (count * ((-rates / shapes).log() - shapes - 1)).softmax(0) @ rates
    shape = (-rate * excesses).log1p_().mean()
    shrunk = (count * shape + _PRIOR_COUNT * _PRIOR_SHAPE) / (count + _PRIOR_COUNT)
    return float(shrunk), float(-shape / rate)


def smooth_tails(largest: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Many tails at once, and their shapes. Each row has descending log weights, from 0 to its cutoff.

    Weights that tie with the cutoff are no part of the tail. One that is too short to fit is left alone,
    with an infinite shape.
    """
    floor = largest[:, -1:].clamp(min=_LOG_SMALLEST)
    in_tail, threshold = largest > floor, floor.exp()
    counts = in_tail.sum(1, keepdim=True, dtype=torch.float64)
    excesses = (largest.exp() - threshold).where(in_tail, 0.0)
    shape, scale = _fit_each_row(excesses, counts)
    fitted = (counts >= _SHORTEST_TAIL) & (shape + scale).isfinite()
    log_above = (
        torch.arange(0.5, largest.shape[1], dtype=torch.float64, device=largest.device) / counts
    ).log_()
    quantiles = scale * torch.where(shape != 0, torch.expm1(-shape * log_above) / shape, -log_above)
    smoothed = quantiles.add_(threshold).log_().clamp_(max=0)
    return smoothed.where(in_tail & fitted, largest), shape.where(fitted, math.inf)[:, 0]


def _fit_each_row(excesses: torch.Tensor, counts: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """`_fit_generalised_pareto` for rows of `counts` descending values and then zeros, which add nothing."""
    length = excesses.shape[1]
    points = 30 + counts.sqrt().floor()
    steps = torch.arange(0.5, 30 + math.isqrt(length), dtype=torch.float64, device=excesses.device)
    quartile = excesses.gather(1, (counts - (counts / 4 + 0.5).floor()).long().clamp(max=length - 1))
    rates = 1 / excesses[:, :1] + (1 - (points / steps).sqrt()) / (3 * quartile)
    parts = (-rates).split(max(1, _PASS_ELEMENTS // excesses.numel()), 1)
    shapes = torch.cat([(part[..., None] * excesses[:, None]).log1p_().sum(2) for part in parts], 1) / counts
    on_grid = steps < points
    fits = (counts * ((-rates / shapes).log() - shapes - 1)).where(on_grid, -math.inf)
    rate = (fits.softmax(1) * rates.where(on_grid, 0.0)).sum(1, keepdim=True)
    shape = (-rate * excesses).log1p_().sum(1, keepdim=True) / counts
    shrunk = (counts * shape + _PRIOR_COUNT * _PRIOR_SHAPE) / (counts + _PRIOR_COUNT)
    return shrunk, -shape / rate
