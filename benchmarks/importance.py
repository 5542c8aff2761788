"""Importance sampling against eager PyTorch, and against the time to read the samples."""

import math
import resource
import time
from collections.abc import Iterator

import torch

from benchmarks.timing import Row, bandwidth, run_rows, wall_seconds
from mixwell_kernels import Mixture, importance
from mixwell_kernels.importance.smoothed import weigh_mixture


def problem(dim: int, count: int, kind: str) -> tuple[Mixture, Mixture]:
    """A mixture target, and one wide Gaussian as its proposal."""
    generator = torch.Generator().manual_seed(0)
    means = 2 * torch.randn(count, dim, generator=generator)
    factors = torch.eye(dim) + 0.3 * torch.randn(count, dim, dim, generator=generator) / dim**0.5
    full = factors @ factors.mT
    covariances = full if kind == "full" else full.diagonal(dim1=1, dim2=2)
    target = Mixture.of(torch.full((count,), 1 / count), means, covariances, kind)
    return target, Mixture.gaussian(torch.zeros(dim), torch.full((dim,), 9.0))


class Eager:
    """The same estimates from torch operations, for diagonal covariances."""

    def __init__(self, target: Mixture, proposal: Mixture, device: torch.device) -> None:
        self._densities = [
            [
                tensor.to(device, torch.float32)
                for tensor in (density.means, density.whiteners, density.log_peaks)
            ]
            for density in (target, proposal)
        ]

    def __call__(self, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        log_p, log_q = (
            (peaks - 0.5 * ((x[:, None] - means) * whiteners).square().sum(2)).logsumexp(1)
            for means, whiteners, peaks in self._densities
        )
        log_weights = log_p - log_q
        log_total = log_weights.logsumexp(0)
        weights = (log_weights - log_total).exp()
        return weights @ x, 1 / (weights @ weights), log_total - math.log(len(x))


def measure(
    device: torch.device, n: int, dim: int, count: int, kind: str, rate: float, bar: float | None
) -> Iterator[Row]:
    target, proposal = problem(dim, count, kind)
    samples = 3 * torch.randn(n, dim, device=device)
    name = f"importance N {n:,} D {dim} K {count} {kind}"
    seconds = wall_seconds(lambda: importance(target, proposal, samples), device)
    if samples.nbytes > 1 << 20:
        yield Row(name, seconds, "moving its bytes", samples.nbytes / rate, bar)
    if kind == "diag":
        eager = Eager(target, proposal, device)
        expected = float(eager(samples)[2])
        assert math.isclose(
            importance(target, proposal, samples).log_evidence, expected, rel_tol=1e-4, abs_tol=1e-3
        )
        yield Row(name, seconds, "eager PyTorch", wall_seconds(lambda: eager(samples), device, 0.1))


def measure_drawn(device: torch.device, n: int) -> Row:
    target, proposal = problem(16, 3, "diag")
    eager = Eager(target, proposal, device)
    ours = wall_seconds(lambda: importance(target, proposal, n=n, device=device), device)
    theirs = wall_seconds(lambda: eager(3 * torch.randn(n, 16, device=device)), device, 0.1)
    return Row(f"importance, {n:,} drawn, D 16 K 3", ours, "eager PyTorch", theirs)


def measure_smoothed(device: torch.device, n: int) -> Row:
    """What the server's default adds to the single pass: variances, errors, k-hat and smoothing."""
    target, proposal = problem(16, 3, "diag")
    samples = 3 * torch.randn(n, 16, device=device)
    eager = Eager(target, proposal, device)
    ours = wall_seconds(lambda: weigh_mixture(target, proposal, samples), device)
    theirs = wall_seconds(lambda: eager(samples), device, 0.1)
    return Row(f"importance N {n:,}, all diagnostics", ours, "eager PyTorch, with none", theirs)


def many_draws(device: torch.device) -> Iterator[str]:
    """Time and peak memory as the number of draws grows, with all diagnostics."""
    target, _ = problem(16, 3, "diag")
    proposal = Mixture.of(target.weights, target.means + 0.1, 1.3 * target.covariances, "diag")
    weigh_mixture(target, proposal, n=10**6, device=device)
    for n in 10**7, 10**8, 10**9:
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
        began = time.perf_counter()
        result = weigh_mixture(target, proposal, n=n, device=device)
        seconds, raw = time.perf_counter() - began, result.raw
        host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
        peak = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else host
        miss = ((raw.mean - target.moments[0]) / raw.mean_error).abs().max()
        yield (
            f"{n:13,} draws from a mixture, D 16: {seconds:7.3f} s, peak memory {peak / 2**20:,.0f} MiB, "
            f"log evidence {raw.log_evidence:.1e} +/- {raw.log_evidence_error:.1e}, "
            f"mean off by {miss:.1f} errors"
        )


def rows(device: torch.device) -> Iterator[Row]:
    on_gpu, rate = device.type == "cuda", bandwidth(device)
    n = 1 << (24 if on_gpu else 17)
    yield from measure(device, 4096, 16, 3, "diag", rate, None)
    yield from measure(device, n, 16, 3, "diag", rate, 0.5 if on_gpu else None)
    yield from measure(device, n, 16, 3, "full", rate, None)
    yield from measure(device, n + 1, 7, 5, "diag", rate, None)
    yield from measure(device, n // 8, 101, 3, "diag", rate, None)
    yield measure_drawn(device, n)
    yield measure_smoothed(device, n)


if __name__ == "__main__":
    run_rows(__doc__, many_draws, rows)
