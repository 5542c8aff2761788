"""Holds compiled code to what a model's own library computes."""

from dataclasses import dataclass

import torch

from mixwell_kernels.checks import check_range, check_shape
from mixwell_kernels.errors import InputError
from mixwell_kernels.mcmc.launch import CompiledDensity

MAX_POINTS = 16
_REMEDY = (
    "The function may depend on something besides its arguments, or use a parameter's value outside "
    "tensor operations; write it with tensor operations alone"
)


@dataclass(frozen=True)
class Probe:
    positions: torch.Tensor
    values: torch.Tensor
    gradients: torch.Tensor  # entries that are not finite are not compared
    tolerance: float

    def verify(self, compiled: CompiledDensity) -> None:
        density = compiled.density
        check_shape("the probe's positions", self.positions, "points", density.dim)
        check_range("the probe's number of points", len(self.positions), 1, MAX_POINTS)
        check_shape("the probe's values", self.values, len(self.positions))
        check_shape("the probe's gradients", self.gradients, *self.positions.shape)
        values, gradients = (result.cpu() for result in compiled.evaluate(self.positions))
        for value, gradient, wanted, slope in zip(
            values, gradients, self.values.double(), self.gradients.double(), strict=True
        ):
            if not (value.isfinite() or wanted.isfinite()):
                continue
            if not (wanted.isfinite() and (value - wanted).abs() <= self.tolerance * (1 + wanted.abs())):
                raise InputError(
                    f"at a test point the model's function gives {wanted:.12g}, but its graph gives "
                    f"{value:.12g}. {_REMEDY}"
                )
            # Terms that cancel leave an error in proportion to the largest of them.
            allowed = 10 * self.tolerance * (1 + slope.abs() + 1e-3 * slope.nan_to_num(0, 0, 0).abs().max())
            wrong = slope.isfinite() & ~((gradient - slope).abs() <= allowed)
            if wrong.any():
                at = int(wrong.nonzero()[0])
                raise InputError(
                    f"at a test point the model's function has the slope {slope[at]:.9g} in "
                    f"{density.model.coordinate_name(at)}, but its graph has {gradient[at]:.9g}. {_REMEDY}"
                )
