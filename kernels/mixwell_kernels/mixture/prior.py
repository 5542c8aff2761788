"""The prior of a variational Bayesian mixture, with scikit-learn's defaults, and what follows from it."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from mixwell_kernels.errors import InputError
from mixwell_kernels.gaussians.parameters import Mixture
from mixwell_kernels.mixture.columns import Table
from mixwell_kernels.mixture.layout import Shape
from mixwell_kernels.mixture.rows import Rows

WEIGHT_PRIORS = ("dirichlet_process", "dirichlet_distribution")
_SCAN_CELLS = 1 << 22


@dataclass(frozen=True)
class Prior:
    """A value that is left out takes its default, which may depend on the data set."""

    weights: str = "dirichlet_process"
    concentration: float | None = None
    mean_precision: float | None = None
    degrees_of_freedom: float | None = None
    mean: tuple[float, ...] = ()
    covariance: tuple[float, ...] = ()  # flattened

    def __post_init__(self) -> None:
        if self.weights not in WEIGHT_PRIORS:
            raise InputError(f"the prior's weights are {self.weights!r}; use one of {WEIGHT_PRIORS}")
        for name in "concentration", "mean_precision", "degrees_of_freedom":
            if (value := getattr(self, name)) is not None and not 1e-30 <= value <= 1e30:
                raise InputError(f"the prior's {name} is {value}; it must be from 1e-30 to 1e30")

    def check(self, shape: Shape, rows: Rows) -> None:
        dim, kind = shape.dim, shape.covariance_type
        if rows.most_missing:
            raise InputError("a Bayesian mixture takes no missing cells; drop or fill those rows")
        if not self.covariance and len(rows) < 2:
            raise InputError("X has 1 row, too few to set the prior's covariance; give one, or more rows")
        if (degrees := self.degrees_of_freedom) is not None and degrees <= dim - 1:
            raise InputError(f"the prior's degrees_of_freedom is {degrees}; it must exceed {dim - 1}")
        if self.mean and (len(self.mean) != dim or not np.isfinite(self.mean).all()):
            raise InputError(f"the prior's mean must be {dim} finite numbers, one for each column")
        if self.covariance:
            size = () if kind == "spherical" else (dim,) if shape.diagonal else (dim, dim)
            if len(self.covariance) != math.prod(size):
                raise InputError(f"the prior's covariance must have shape {size} for {kind} covariances")
            values = torch.tensor(self.covariance, dtype=torch.float64).view(size or 1)
            try:
                Mixture.gaussian(torch.zeros(len(values)), values)
            except InputError as error:
                raise InputError(f"in the prior, {error}") from None

    def row(self, shape: Shape, rows: Rows) -> Table:
        """As `Prior` in variational.cuh reads it."""
        mean, covariance = np.array(self.mean), np.array(self.covariance)
        if not (self.mean and self.covariance):
            own_mean, own_covariance = _moments(rows, shape.diagonal)
            mean = mean if self.mean else own_mean
            covariance = covariance if self.covariance else own_covariance
        if shape.covariance_type == "spherical":
            covariance = np.full(shape.dim, covariance.mean())
        scalars = [
            rows.total_weight,
            self.weights == "dirichlet_process",
            self.concentration or 1 / shape.components,
            self.mean_precision or 1.0,
            self.degrees_of_freedom or shape.dim,
        ]
        return np.concatenate([scalars, mean, covariance.ravel()])

    def expected_weights(self, counts: Table) -> Table:
        """From the rows that each component holds, shaped (fits, components)."""
        concentration = self.concentration or 1 / counts.shape[1]
        weights = counts + concentration
        if self.weights == "dirichlet_process":
            later = concentration + counts[:, ::-1].cumsum(1)[:, ::-1] - counts
            weights = (1 + counts) / (1 + counts + later)
            weights[:, 1:] *= (later / (1 + counts + later)).cumprod(1)[:, :-1]
        return weights / weights.sum(1, keepdims=True)


def _moments(rows: Rows, diagonal: bool) -> tuple[Table, Table]:
    """The mean and the unbiased covariance. A weight of 2 counts a row twice."""
    step, device = max(1, _SCAN_CELLS // rows.dim), rows.values.device
    all_weights = rows.weights_or_ones(device)
    parts = list(zip(rows.values.split(step), all_weights.split(step), strict=True))
    mean = torch.stack([weights @ x.double() for x, weights in parts]).sum(0) / len(rows)
    scatter = mean.new_zeros(())
    for x, weights in parts:
        offsets = (x - mean) * weights.sqrt()[:, None]
        scatter = scatter + (offsets.square().sum(0) if diagonal else offsets.T @ offsets)
    count = rows.total_weight if rows.total_weight >= 2 else len(rows)
    return mean.cpu().numpy(), scatter.cpu().numpy() / len(rows) * count / max(count - 1, 1)
