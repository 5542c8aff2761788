"""One mixture fit, with its rows in parts on a cluster's workers."""

import dataclasses

import torch

from mixwell_kernels.mixture import fitting
from mixwell_kernels.mixture.engine import Watch
from mixwell_kernels.mixture.fitting import Fit
from mixwell_kernels.mixture.options import FitOptions
from mixwell_kernels.mixture.rows import Rows
from mixwell_kernels.mixture.split import Part, Position, cut
from mixwell_server.cluster.context import UnitContext
from mixwell_server.cluster.pool import Pool, Shared, Unit, describe_devices

_STALE_SECONDS = 2.0


def fit_split(pool: Pool, rows: Rows, options: FitOptions, device: torch.device, watch: Watch) -> Fit:
    """The starts and the M-steps run on `device`, and the passes over all rows on the workers."""
    parts: list[Shared] = []
    devices: list[str] = []

    def sweep_parts(position: Position) -> list[torch.Tensor]:
        for part in () if parts else cut(rows, pool.width()):
            parts.append(pool.share(part))
            watch(0)
        answers = pool.wait(lambda: watch(0), _SWEEP_ROWS, [(position,)] * len(parts), parts)
        devices[:] = answers.devices
        return answers.values

    fit = fitting.fit(rows, options, device, watch, sweep_parts)
    if not fit.path.endswith("+split"):  # the starts saw all rows, and finished the fit
        return fit
    return dataclasses.replace(fit, path=fit.path + pool.suffix, device=describe_devices(devices))


def _sweep_rows(context: UnitContext, position: Position) -> torch.Tensor:
    def load(rows: Rows) -> Part:
        context.cache.forget(_STALE_SECONDS)  # the rows of a fit that has ended could crowd these out
        return Part(rows, context.backend.device)

    with context.cached(load) as part:
        return part.sweep(position)


_SWEEP_ROWS = Unit("sweep_rows", _sweep_rows)
