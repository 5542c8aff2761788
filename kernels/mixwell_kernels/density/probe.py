"""Checks compiled code against values that the model's own library computed."""

import math
from dataclasses import dataclass

import torch

from mixwell_kernels.checks import check_range, check_shape
from mixwell_kernels.density.base import Density
from mixwell_kernels.errors import InputError

MAX_POINTS = 16
_LOOSE_TOLERANCE = 0.02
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

    def verify(self, density: Density) -> None:
        target = density.target
        check_shape("the probe's positions", self.positions, "points", target.dim)
        check_range("the probe's number of points", len(self.positions), 1, MAX_POINTS)
        check_shape("the probe's values", self.values, len(self.positions))
        check_shape("the probe's gradients", self.gradients, *self.positions.shape)
        values, gradients = (result.cpu() for result in density.evaluate(self.positions))
        wanted, slopes = self.values.double(), self.gradients.double()
        compared = values.isfinite() | wanted.isfinite()
        value_errors = ((values - wanted).abs() / (1 + wanted.abs())).nan_to_num(math.inf)
        # Terms that cancel leave an error in proportion to the largest of them.
        sizes = slopes.nan_to_num(0, 0, 0).abs()
        slope_errors = (gradients - slopes).abs() / (1 + sizes + 1e-3 * sizes.amax(1, keepdim=True))
        slope_errors = torch.where(slopes.isfinite(), slope_errors.nan_to_num(math.inf) / 10, 0.0)
        # Where a model saturates, as a probit does, two libraries round differently. So one point must
        # agree closely, and the others roughly.
        exact = compared & (torch.maximum(value_errors, slope_errors.amax(1)) <= self.tolerance)
        wrong = compared & (value_errors > _LOOSE_TOLERANCE if exact.any() else ~exact)
        if not wrong.any():
            return
        point = int(wrong.nonzero()[0])
        difference = f"gives {wanted[point]:.12g}, but its graph gives {values[point]:.12g}"
        if value_errors[point] <= self.tolerance:
            at = int(slope_errors[point].argmax())
            name = target.model.coordinate_name(at)
            theirs, ours = slopes[point, at], gradients[point, at]
            difference = f"has the slope {theirs:.9g} in {name}, but its graph has {ours:.9g}"
        raise InputError(f"at a test point the model's function {difference}. {_REMEDY}")
