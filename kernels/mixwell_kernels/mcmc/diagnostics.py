"""Convergence diagnostics (Vehtari, Gelman, Simpson, Carpenter and Bürkner 2021), on the draws' device."""

import math

import numpy as np
import torch
from torch.nn.functional import pad

from mixwell_kernels.errors import CheckCancelled

COLUMNS = ("mean", "sd", "q5", "median", "q95", "mcse_mean", "mcse_sd", "ess_bulk", "ess_tail", "r_hat")
MIN_DRAWS = 4
_PASS_ELEMENTS = {"cuda": 1 << 25, "cpu": 1 << 18}
_WORKING_BYTES = 120  # for each element of a pass


def working_bytes(chains: int, draws: int, device: torch.device) -> int:
    return _WORKING_BYTES * max(chains * draws, _PASS_ELEMENTS[device.type])


def summarize(
    draws: torch.Tensor, particles: bool = False, check_cancelled: CheckCancelled = lambda: None
) -> torch.Tensor:
    """From draws (chains, n, values), a float64 table (values, COLUMNS) on the CPU.

    The last five columns are NaN for values that are constant or not finite, and for very short chains.
    For `particles`, a chain is a group with no order, and errors come from the differences between groups.
    """
    chains, length, values = draws.shape
    if not length or not values:
        return torch.full((values, len(COLUMNS)), math.nan, dtype=torch.float64)
    width = max(1, _PASS_ELEMENTS[draws.device.type] // (chains * length))
    tables: list[torch.Tensor] = []
    for part in draws.split(width, 2):
        if tables:
            check_cancelled()
        tables.append(_summarize(part.permute(2, 0, 1).contiguous(), particles and chains > 1).cpu())
    return torch.cat(tables)


def _summarize(draws: torch.Tensor, particles: bool) -> torch.Tensor:
    """Here and below, draws are (values, chains, n)."""
    flat = draws.flatten(1)
    ordered = _sorted(flat)
    low, median, high = (_quantile(ordered, share) for share in (0.05, 0.5, 0.95))
    mean = flat.mean(1, dtype=torch.float64)
    centred = draws - mean[:, None, None]
    squares = centred.square()
    variance = squares.mean((1, 2))
    sd = (variance * flat.shape[1] / (flat.shape[1] - 1)).sqrt()
    moments = torch.stack([mean, sd, low, median, high], 1)
    if draws.shape[2] < MIN_DRAWS:
        return torch.cat([moments, torch.full_like(moments, math.nan)], 1)

    split, size = (torch.asarray, _size_between_groups) if particles else (_split, _effective_size)
    halves = split(draws)
    scores = _normal_scores(halves)
    middle = median if halves.numel() == draws.numel() else _quantile(_sorted(halves.flatten(1)), 0.5)
    folded = _normal_scores((halves - middle[:, None, None]).abs())
    tails = [size((halves <= edge[:, None, None]).double()) for edge in (low, high)]
    spread = squares.square().mean((1, 2)) - variance.square()
    mean_error = sd / size(split(centred)).sqrt()
    sd_error = (spread / size(split(squares)) / variance / 4).sqrt()
    r_hat = torch.fmax(_r_hat(scores), _r_hat(folded))
    judged = torch.stack([mean_error, sd_error, size(scores), torch.fmin(*tails), r_hat], 1)
    meaningful = mean.isfinite() & (ordered[:, 0] < ordered[:, -1])
    return torch.cat([moments, torch.where(meaningful[:, None], judged, math.nan)], 1)


def _sorted(rows: torch.Tensor) -> torch.Tensor:
    """On the CPU, NumPy's sorts are vectorised, and several times quicker."""
    return rows.sort(1).values if rows.is_cuda else torch.from_numpy(np.sort(rows.numpy(), 1))


def _quantile(ordered: torch.Tensor, share: float) -> torch.Tensor:
    place = share * (ordered.shape[1] - 1)
    below, above = ordered[:, math.floor(place)], ordered[:, math.ceil(place)]
    return torch.lerp(below.double(), above.double(), place % 1)


def _split(draws: torch.Tensor) -> torch.Tensor:
    half = draws.shape[2] // 2
    return torch.cat([draws[..., :half], draws[..., -half:]], 1)


def _normal_scores(draws: torch.Tensor) -> torch.Tensor:
    """Ranks over all chains, with ties averaged, as normal quantiles."""
    flat = draws.flatten(1)
    order = flat.argsort(1) if flat.is_cuda else torch.from_numpy(np.argsort(flat.numpy(), 1))
    ordered, count = flat.gather(1, order), flat.shape[1]
    places = torch.arange(count, dtype=torch.int32, device=flat.device)
    if flat.is_cuda:
        twice = torch.searchsorted(ordered, ordered) + torch.searchsorted(ordered, ordered, right=True) - 1
    else:  # the first and the last place of each run of equal values
        changes = pad(ordered[:, 1:] != ordered[:, :-1], (1, 1), value=True)
        first = (places * changes[:, :-1]).cummax(1).values
        twice = first + places.where(changes[:, 1:], count).flip(1).cummin(1).values.flip(1)
    ranks = torch.arange(2 * count + 1, dtype=torch.float64, device=flat.device) / 2 + 1
    scores = torch.special.ndtri((ranks - 0.375) / (count + 0.25))[twice]
    return torch.empty_like(scores).scatter_(1, order, scores).view(draws.shape)


def _r_hat(draws: torch.Tensor) -> torch.Tensor:
    length = draws.shape[2]
    return (draws.mean(2).var(1) / draws.var(2).mean(1) + (length - 1) / length).sqrt()


def _effective_size(draws: torch.Tensor) -> torch.Tensor:
    """With Geyer's initial monotone sequence, over pairs of lags."""
    _, chains, length = draws.shape
    means = draws.mean(2, keepdim=True)
    padded = 1 << (2 * length - 1).bit_length()  # few distinct sizes, so that transform plans are reused
    power = torch.view_as_real(torch.fft.rfft(draws - means, padded)).square_().mean(1).sum(-1)
    covariances = torch.fft.irfft(power, padded)[:, :length] / length
    within = covariances[:, :1] * length / (length - 1)
    correlations = 1 - (within - covariances) / (covariances[:, :1] + means.var(1))
    correlations[:, 0] = 1

    last = max(0, (length - 3) // 2)
    pairs = correlations[:, : 2 * last + 2].unflatten(1, (-1, 2)).sum(2)
    counted = (pairs > 0).cummin(1).values
    counted[:, last] = False
    stop = counted.sum(1, keepdim=True)
    even = correlations.gather(1, 2 * stop)
    leftover = torch.where((even > 0) | (pairs.gather(1, stop) >= 0), even, 0.0)[:, 0]
    time = 2 * (pairs.cummin(1).values * counted).sum(1) - 1 + leftover
    time = time.clamp(min=1 / math.log10(chains * length))
    # A tail indicator of tied draws can be constant, and then it is known without error.
    return chains * length / torch.where(correlations[:, 1].isnan(), 1.0, time)


def _size_between_groups(draws: torch.Tensor) -> torch.Tensor:
    """The number of independent draws whose mean would be as certain. Particles do no better than those."""
    _, groups, length = draws.shape
    return (groups * draws.var((1, 2)) / draws.mean(2).var(1)).nan_to_num(math.inf).clamp(max=groups * length)


def energy_fraction(energies: torch.Tensor) -> torch.Tensor:
    """E-BFMI of each chain (Betancourt 2016), from energies (chains, n)."""
    return energies.diff(dim=1).square().mean(1) / energies.var(1)


class RunningMoments:
    """Each chain's means and variances over blocks that are not kept."""

    def __init__(self) -> None:
        self.count = 0

    def add(self, block: torch.Tensor) -> None:
        """`block` is (chains, n, values)."""
        if not self.count:
            self._origin = block[:, 0].double()
            self._sums, self._squares = torch.zeros_like(self._origin), torch.zeros_like(self._origin)
        offsets = block - self._origin[:, None]
        self._sums += offsets.sum(1)
        self._squares += offsets.square().sum(1)
        self.count += block.shape[1]

    def largest_r_hat(self) -> float:
        """The classic form, without ranks or splitting. 1 for a single chain."""
        if len(self._origin) < 2:
            return 1.0
        shifts = self._sums / self.count
        within = (self._squares - self._sums * shifts).mean(0) / (self.count - 1)
        squared = (self._origin + shifts).var(0) / within + (self.count - 1) / self.count
        return float(squared.nan_to_num(1.0, math.inf).max().sqrt())
