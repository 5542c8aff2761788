"""Self-normalised importance sampling between two Gaussian mixtures, in one pass."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from mixwell_kernels.checks import FLOAT_TYPES, check_finite, check_range, check_tensor, resolve_seed
from mixwell_kernels.errors import InputError
from mixwell_kernels.gaussians.parameters import Mixture
from mixwell_kernels.importance.layout import plan_of, suits_float32, table_of
from mixwell_kernels.runtime import Kernel, aligned, backend_for, mailbox_for, precision_name, select_device

MAX_SAMPLES = 10**12
MAX_DIM = 1024
MAX_COMPONENTS = 4096
MAX_MATRIX_ENTRIES = 2**26  # components x dim x dim, for full and tied covariances

# Multiply-adds in one launch: some tens of milliseconds, so that a long call can be stopped.
GPU_LAUNCH_WORK = 1 << 35
CPU_LAUNCH_WORK = 1 << 29
_CPU_BLOCK_WORK = 1 << 19
_SCALAR_WORK = 16  # a component's exponential and bookkeeping, in multiply-adds

_LEAST_ESS = 100
_ROUNDING = 1e-3


@dataclass(frozen=True)
class ImportanceEstimate:
    mean: Tensor  # (dim,), float64, on the device that ran
    ess: float  # (sum of weights)^2 / sum of squared weights
    log_evidence: float  # the log of the mean weight
    n: int
    precision: str  # of the log densities; sums are float64
    seed: int | None  # None for samples that were given
    target: Mixture = field(repr=False)

    @property
    def warnings(self) -> list[str]:
        """Reasons not to trust the estimates."""
        if few := ess_warnings(self.ess, self.n):
            return few
        # Both densities are normalised, so the weights' mean should be 1, up to its standard error.
        error = math.sqrt(max(0, 1 / self.ess - 1 / self.n))
        if abs(self.log_evidence) > 5 * error + _ROUNDING:
            return [
                f"log_evidence is {self.log_evidence:.3g} +/- {error:.2g}, but must be 0 for a "
                "normalised target: the proposal misses part of the target, or the samples are not from "
                "the proposal. Widen the proposal, or check the samples"
            ]
        exact, deviations = self.target.moments
        miss = float(((self.mean.cpu() - exact).abs() / deviations).max())
        if miss > 7 / math.sqrt(self.ess) + _ROUNDING:
            return [
                f"the mean is {miss:.2g} standard deviations from the target's own, more than the effective "
                "sample size explains: the proposal misses part of the target. Widen the proposal"
            ]
        return []


def ess_warnings(ess: float, n: int) -> list[str]:
    if ess >= _LEAST_ESS:
        return []
    return [
        f"the effective sample size is {ess:.3g} of {n:,}, too small to trust the estimates; use more "
        "samples, or a proposal closer to the target"
    ]


def importance(
    target: Mixture,
    proposal: Mixture,
    samples: Tensor | None = None,
    n: int | None = None,
    *,
    seed: int | None = None,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    between_launches: Callable[[], None] | None = None,
) -> ImportanceEstimate:
    """Estimate the target's mean from draws of the proposal.

    Give either `samples` (n, dim), which are read where they lie, or `n`: that many draws are made
    on `device` (by default a GPU, if there is one) and never stored. `dtype` sets the precision of
    the log densities. By default it is float32, unless the samples are float64 or a mixture needs
    more. `between_launches` may raise to stop a long call.
    """
    problem = FusedProblem(target, proposal, samples, n, seed, device, dtype)
    backend, plan, n, dim = problem.backend, problem.plan, problem.n, target.dim
    blocks, launch_rows = problem.divide(n)
    records = torch.empty((blocks, 3 + dim), dtype=torch.float64, device=backend.device)
    for begin in range(0, n, launch_rows):
        if begin and between_launches:
            backend.synchronize()
            between_launches()
        problem.launch(plan.accumulate, blocks, begin, min(n, begin + launch_rows), records=records)
    mean, mailbox = records.new_empty(dim), mailbox_for(backend)
    sums = {"records": records, "count": blocks, "centre": problem.target.centre}
    plan.finish(dim, plan.layout.threads, **sums, mean=mean, mailbox=mailbox.address)

    ess, log_total, *_ = mailbox.collect()
    if not math.isfinite(ess + log_total):
        raise problem.overflow()
    log_evidence = log_total + problem.log_constant - math.log(n)
    return ImportanceEstimate(mean, ess, log_evidence, n, problem.precision, problem.seed, target)


def resolve_source(
    dim: int, samples: Tensor | None, n: int | None, seed: int | None, device: torch.device | str | None
) -> tuple[int, int | None, torch.device]:
    """The number of samples, the seed of those that are to be drawn, and where the work runs."""
    if samples is not None and n is None:
        check_tensor("samples", samples, "n", dim)
        if device is not None and select_device(str(device)) != samples.device:
            raise InputError(f"device is {device}, but samples is on {samples.device}; leave device out")
        n, device, seed = samples.shape[0], samples.device, None
    elif samples is None and n is not None:
        device, seed = select_device(str(device or "auto")), resolve_seed(seed)
    else:
        raise InputError("give exactly one of samples (draws from the proposal) and n (how many to draw)")
    check_range("n", n, 1, MAX_SAMPLES)
    return n, seed, device


class FusedProblem:
    """Two mixtures and a source of samples, checked and laid out for importance.cu."""

    def __init__(
        self,
        target: Mixture,
        proposal: Mixture,
        samples: Tensor | None,
        n: int | None,
        seed: int | None,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        _check_mixtures(target, proposal)
        self.n, self.seed, device = resolve_source(target.dim, samples, n, seed, device)
        self.samples = None if samples is None else aligned(samples)
        stored = None if samples is None else samples.dtype
        self.dtype, self.backend = _choose_dtype(target, proposal, stored, dtype), backend_for(device)
        self.precision = precision_name(self.dtype)
        dense = not target.diagonal, not proposal.diagonal
        self.plan = plan_of(self.backend, target.dim, dense, self.dtype, stored)
        padded = self.plan.layout.padded
        p, q = (table_of(mixture, self.backend.device, self.dtype, padded) for mixture in (target, proposal))
        self.target, self.proposal = p, q
        self.log_constant = p.log_peak - q.log_peak  # which the kernels leave out of the log weights
        self._work = p.count * _work(target) + (q.count + (samples is None)) * _work(proposal)

    def divide(self, rows: int) -> tuple[int, int]:
        """The number of blocks, and the rows of one launch: the same whole number of tiles for each block."""
        tile, work = self.plan.layout.tile, self._work
        blocks = min(self.plan.most_blocks, -(-rows // tile))
        if not self.backend.gpu:
            blocks = min(blocks, -(-rows * work // _CPU_BLOCK_WORK))
        budget = GPU_LAUNCH_WORK if self.backend.gpu else CPU_LAUNCH_WORK
        return blocks, blocks * tile * max(1, budget // (work * blocks * tile))

    def launch(self, kernel: Kernel, blocks: int, begin: int, end: int, **outputs: Tensor | None) -> None:
        layout, p, q = self.plan.layout, self.target, self.proposal
        outputs = dict.fromkeys(("records", "log_weights", "offsets")) | outputs
        kernel(
            blocks, layout.threads, layout.shared, samples=self.samples, target=p.values, proposal=q.values,
            cumulative_weights=q.cumulative_weights, centre=p.centre, **outputs,
            target_count=p.count, proposal_count=q.count, begin=begin, end=end, seed=self.seed or 0,
        )  # fmt: skip

    def overflow(self) -> InputError:
        """Why the sums are not finite."""
        check_finite("samples", self.samples)
        return InputError(
            f"the importance weights overflow {self.precision}: the samples are too many standard deviations "
            "from the target or the proposal. Check their scales and locations"
        )


def _work(mixture: Mixture) -> int:
    """Multiply-adds for one component at one sample."""
    return _SCALAR_WORK + mixture.dim * (3 if mixture.diagonal else 2 + mixture.dim // 2)


def _choose_dtype(
    target: Mixture, proposal: Mixture, stored: torch.dtype | None, asked: torch.dtype | None
) -> torch.dtype:
    if asked is None:
        enough = stored != torch.float64 and suits_float32(target) and suits_float32(proposal)
        return torch.float32 if enough else torch.float64
    if asked not in FLOAT_TYPES:
        raise InputError(f"dtype is {asked}; use torch.float32, torch.float64 or None")
    return asked


def _check_mixtures(target: Mixture, proposal: Mixture) -> None:
    for name, mixture in ("target", target), ("proposal", proposal):
        if not isinstance(mixture, Mixture):
            raise InputError(f"{name} is a {type(mixture).__name__}; pass a Mixture")
        count, dim = mixture.means.shape
        check_range(f"the dimension of {name}", dim, 1, MAX_DIM)
        check_range(f"the number of components of {name}", count, 1, MAX_COMPONENTS)
        if not mixture.diagonal:
            check_range(f"components x dim x dim of {name}", count * dim * dim, 1, MAX_MATRIX_ENTRIES)
    check_same_dimension(target.dim, proposal.dim)


def check_same_dimension(target: int, proposal: int) -> None:
    if target != proposal:
        raise InputError(
            f"target has dimension {target} and proposal has dimension {proposal}; they must agree"
        )
