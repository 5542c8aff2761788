"""Mixture fits on a cluster: many of them side by side, or one with its rows in parts."""

import dataclasses
from collections.abc import Callable, Sequence

import torch

from mixwell_kernels import InputError
from mixwell_kernels.mixture import fitting
from mixwell_kernels.mixture.engine import Watch
from mixwell_kernels.mixture.fitting import Fit
from mixwell_kernels.mixture.options import FitOptions
from mixwell_kernels.mixture.rows import Rows
from mixwell_kernels.mixture.split import Part, Position, cut
from mixwell_server.cluster.pool import Pool, Shared, describe_devices
from mixwell_server.cluster.site import Site

_STALE_SECONDS = 2.0


def fit_spread(
    pool: Pool, sets: Sequence[Rows], options: FitOptions, check: Callable[[], None]
) -> tuple[list[Fit | InputError], float]:
    """`fit_batch`, with the data sets dealt out to the workers by size, and the cluster's delay."""
    order = sorted(range(len(sets)), key=lambda index: sets[index].values.numel())
    width = min(pool.width(), len(sets))
    hands = [order[first::width] for first in range(width)]
    answers = pool.wait(check, fit_batch, [([sets[index] for index in hand], options) for hand in hands])
    results = {
        index: dataclasses.replace(fit, path=fit.path + pool.suffix, device=device)
        if isinstance(fit, Fit)
        else fit
        for hand, fits, device in zip(hands, answers.values, answers.devices, strict=True)
        for index, fit in zip(hand, fits, strict=True)
    }
    return [results[index] for index in range(len(sets))], answers.delay


def fit_split(pool: Pool, rows: Rows, options: FitOptions, device: torch.device, watch: Watch) -> Fit:
    """The starts and the M-steps run on `device`, and the passes over all rows on the workers."""
    parts: list[Shared] = []
    devices: list[str] = []

    def sweep_parts(position: Position) -> list[torch.Tensor]:
        for part in () if parts else cut(rows, pool.width()):
            parts.append(pool.share(part))
            watch(0)
        answers = pool.wait(lambda: watch(0), sweep_rows, [(position,)] * len(parts), parts)
        devices[:] = answers.devices
        return answers.values

    fit = fitting.fit(rows, options, device, watch, sweep_parts)
    if not fit.path.endswith("+split"):  # the starts saw all rows, and finished the fit
        return fit
    return dataclasses.replace(fit, path=fit.path + pool.suffix, device=describe_devices(devices))


def fit_batch(site: Site, sets: Sequence[Rows], options: FitOptions) -> list[Fit | InputError]:
    def watch(rows: int) -> None:
        site.em_rows += rows

    return fitting.fit_batch(sets, options, site.backend.device, watch)


def sweep_rows(site: Site, position: Position) -> torch.Tensor:
    def load(rows: Rows) -> Part:
        site.cache.forget(_STALE_SECONDS)  # the rows of a fit that has ended could crowd these out
        return Part(rows, site.backend.device)

    with site.kept(load) as part:
        return part.sweep(position)
