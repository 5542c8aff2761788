"""The parameters of a Gaussian mixture, checked once."""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from mixwell_kernels.checks import check_finite, check_shape
from mixwell_kernels.errors import InputError

COVARIANCE_TYPES = ("full", "tied", "diag", "spherical")
DIAGONAL_TYPES = ("diag", "spherical")


def check_covariance_type(covariance_type: str) -> None:
    if covariance_type not in COVARIANCE_TYPES:
        raise InputError(f"covariance_type is {covariance_type!r}; use one of {COVARIANCE_TYPES}")


@dataclass(frozen=True, eq=False)
class Mixture:
    """Float64 tensors on the CPU, shaped as in scikit-learn. Build one with `of` or `gaussian`."""

    weights: Tensor
    means: Tensor
    covariances: Tensor
    covariance_type: str = "full"

    @classmethod
    def of(
        cls, weights: Tensor, means: Tensor, covariances: Tensor, covariance_type: str = "full"
    ) -> "Mixture":
        """Check and copy the parameters. Weights must sum to 1, up to rounding."""
        weights, means, covariances = map(_host_copy, (weights, means, covariances))
        check_covariance_type(covariance_type)
        check_shape("means", means, "components", "dim")
        count, dim = means.shape
        shapes = {"full": (count, dim, dim), "tied": (dim, dim), "diag": (count, dim), "spherical": (count,)}
        check_shape("weights", weights, count)
        check_shape(f"covariances ({covariance_type})", covariances, *shapes[covariance_type])
        for name, tensor in ("weights", weights), ("means", means), ("covariances", covariances):
            check_finite(name, tensor)
        if weights.min() < 0 or abs(weights.sum() - 1) > 1e-4:
            raise InputError(
                f"weights sum to {weights.sum():.6g} and the least is {weights.min():.6g}; "
                "they must be non-negative and sum to 1"
            )
        _check_covariances("covariances", covariances, covariance_type not in DIAGONAL_TYPES)
        return cls(weights / weights.sum(), means, covariances, covariance_type)

    @classmethod
    def gaussian(cls, mean: Tensor, cov: Tensor | None = None) -> "Mixture":
        """One component. `cov` is None (identity), a vector of variances, or a matrix."""
        mean = _host_copy(mean)
        check_shape("mean", mean, "dim")
        cov = torch.ones_like(mean) if cov is None else _host_copy(cov)
        dense = cov.ndim > 1
        check_shape("cov", cov, *[len(mean)] * (1 + dense))
        check_finite("mean", mean)
        check_finite("cov", cov)
        _check_covariances("cov", cov, dense)
        return cls(mean.new_ones(1), mean[None], cov[None], "full" if dense else "diag")

    @classmethod
    def of_scales(cls, weights: Tensor, means: Tensor, scales: Tensor) -> "Mixture":
        """Unchecked, from `scales`, which keep digits that a nearly singular covariance loses."""
        dense = scales.ndim == 3
        mixture = cls(weights, means, scales @ scales.mT if dense else scales**2, "full" if dense else "diag")
        vars(mixture)["scales"] = scales
        return mixture

    @property
    def components(self) -> int:
        return self.means.shape[0]

    @property
    def dim(self) -> int:
        return self.means.shape[1]

    @property
    def diagonal(self) -> bool:
        return self.covariance_type in DIAGONAL_TYPES

    @functools.cached_property
    def scales(self) -> Tensor:
        """Standard deviations (K, D) if `diagonal`, else lower Cholesky factors (K, D, D)."""
        if self.diagonal:
            return self.covariances.sqrt().reshape(self.components, -1).expand(-1, self.dim).contiguous()
        return torch.linalg.cholesky(self.covariances).expand(self.components, -1, -1).contiguous()

    @functools.cached_property
    def whiteners(self) -> Tensor:
        """The inverses of `scales`: they map x - mean to a standard normal."""
        if self.diagonal:
            return 1 / self.scales
        identity = torch.eye(self.dim, dtype=torch.float64)
        return torch.linalg.solve_triangular(self.scales, identity, upper=False).contiguous()

    @functools.cached_property
    def moments(self) -> tuple[Tensor, Tensor]:
        """The whole mixture's mean and standard deviations, each (D,)."""
        mean = self.weights @ self.means
        within = self.scales.square() if self.diagonal else self.scales.square().sum(2)
        return mean, (self.weights @ (within + (self.means - mean).square())).sqrt()

    @functools.cached_property
    def log_peaks(self) -> Tensor:
        """Each component's log weight plus its log density at its own mean, (K,)."""
        deviations = self.scales if self.diagonal else self.scales.diagonal(dim1=1, dim2=2)
        return self.weights.log() - deviations.log().sum(1) - 0.5 * self.dim * math.log(2 * math.pi)


def _host_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", torch.float64, copy=True, memory_format=torch.contiguous_format)


def _check_covariances(name: str, covariances: Tensor, dense: bool) -> None:
    if not dense:
        if covariances.min() <= 0:
            index = (covariances <= 0).nonzero()[0].tolist()
            raise InputError(f"{name}{index} is {covariances[tuple(index)]:g}; variances must be positive")
        return
    matrices = covariances.reshape(-1, *covariances.shape[-2:])
    deviations = matrices.diagonal(dim1=1, dim2=2).abs().sqrt()
    skewed = (matrices - matrices.mT).abs() > 1e-5 * deviations[:, :, None] * deviations[:, None, :]
    for failed, cause in (
        (skewed.flatten(1).any(1), "is not symmetric; pass a covariance matrix, not a factor of one"),
        (
            torch.linalg.cholesky_ex(matrices).info != 0,
            "is not positive definite; add a small number to its diagonal, or drop dependent columns",
        ),
    ):
        if failed.any():
            index = failed.nonzero()[0].tolist() if covariances.ndim == 3 else []
            raise InputError(f"{name}{index or ''} {cause}")
