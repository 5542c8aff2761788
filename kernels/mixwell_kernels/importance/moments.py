"""Weighted means and variances with their standard errors, from running sums (see moments.cu)."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from mixwell_kernels.runtime import Backend, Program

_SUMS, _LINEAR = 8, 3  # the first three are linear in the weights, and the rest quadratic
_GPU_THREADS = 256
_CPU_LANES = 16  # not the core count, so that a result does not depend on it
_LANE_VALUES = {True: 16, False: 1 << 15}  # the least that is worth a thread, on a GPU and on the CPU


def program(stored: torch.dtype) -> Program:
    return Program.of("importance/moments.cu", stored=stored)


@dataclass(frozen=True)
class Estimates:
    """Self-normalised estimates. Tensors are float64, (width,), on the CPU; errors are standard errors."""

    mean: Tensor
    mean_error: Tensor
    variance: Tensor
    variance_error: Tensor
    ess: float  # (sum of weights)^2 / sum of squared weights
    log_evidence: float  # the log of the mean weight
    log_evidence_error: float


@dataclass(frozen=True)
class Moments:
    """Power sums about `centre`, with the weights in units of exp(log_unit)."""

    sums: Tensor
    centre: Tensor
    log_unit: float

    @classmethod
    def of(cls, backend: Backend, values: Tensor, weights: Tensor, centre: Tensor, log_unit: float) -> Self:
        rows, width = values.shape
        if backend.gpu:
            lanes = max(1, min(4 * backend.processors * _GPU_THREADS // width, rows // _LANE_VALUES[True]))
            grid = -(-lanes * width // _GPU_THREADS), _GPU_THREADS, 0
        else:
            lanes = max(1, min(_CPU_LANES, rows * width // _LANE_VALUES[False]))
            grid = lanes, 1, 8 * _SUMS * width
        sums = centre.new_empty(lanes, _SUMS, width)
        kernel = backend.kernel(program(values.dtype), "moments")
        tensors = {"values": values, "weights": weights, "centre": centre, "sums": sums}
        kernel(*grid, **tensors, rows=rows, width=width, lanes=lanes)
        return cls(sums.sum(0), centre, log_unit)

    def plus(self, other: "Moments | None") -> "Moments":
        """Both must have the same centre."""
        if other is None:
            return self
        low, high = sorted((self, other), key=lambda moments: moments.log_unit)
        sums = low.sums
        if low.log_unit < high.log_unit:
            ratio = math.exp(low.log_unit - high.log_unit)
            sums = sums * ratio
            sums[_LINEAR:] *= ratio
        return Moments(sums + high.sums, self.centre, high.log_unit)

    def estimates(self, n: int) -> Estimates:
        """The errors are the delta method's (Owen 2013, section 9.2)."""
        sums = self.sums.cpu()
        total = sums[0, 0]
        (_, shift, square), (s0, s1, s2, s3, s4) = sums[:_LINEAR] / total, sums[_LINEAR:] / total**2
        variance = (square - shift**2).clamp(min=0)
        second = s2 - shift * (2 * s1 - shift * s0)
        fourth = s4 - shift * (4 * s3 - shift * (6 * s2 - shift * (4 * s1 - shift * s0)))
        return Estimates(
            mean=self.centre.cpu() + shift,
            mean_error=second.clamp(min=0).sqrt(),
            variance=variance,
            variance_error=(fourth - variance * (2 * second - variance * s0)).clamp(min=0).sqrt(),
            ess=float(1 / s0[0]),
            log_evidence=self.log_unit + float(total.log()) - math.log(n),
            log_evidence_error=float((s0[0] - 1 / n).clamp(min=0).sqrt()),
        )
