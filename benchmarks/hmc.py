"""An HMC transition against eager PyTorch, and against the time to move its bytes."""

from collections.abc import Iterator

import torch

from benchmarks.timing import Row, bandwidth, run_rows, wall_seconds
from mixwell_kernels import Mixture, hmc_step

STEP_SIZE, NUM_STEPS = 0.1, 10


def eager_step(
    q: torch.Tensor, mean: torch.Tensor, precision: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    def energy(x: torch.Tensor, p: torch.Tensor) -> torch.Tensor:
        return 0.5 * ((x - mean).square() * precision + p.square()).sum(1)

    x, p = q, torch.randn_like(q)
    before = energy(x, p)
    for step in range(NUM_STEPS):
        p = torch.addcmul(p, mean - x, precision, value=STEP_SIZE / (1 if step else 2))
        x = torch.add(x, p, alpha=STEP_SIZE)
    p = torch.addcmul(p, mean - x, precision, value=STEP_SIZE / 2)
    accepted = torch.rand_like(before).log() < before - energy(x, p)
    return torch.where(accepted[:, None], x, q), accepted


def measure(
    device: torch.device, chains: int, dim: int, rate: float | None, bar: float | None
) -> Iterator[Row]:
    mean, variance = torch.randn(dim, device=device), torch.rand(dim, device=device) + 0.5
    target, q = Mixture.gaussian(mean, variance), mean + torch.randn(chains, dim, device=device)
    name = f"HMC step, {chains:,} chains, D {dim}, {NUM_STEPS} steps"
    seconds = wall_seconds(lambda: hmc_step(q, STEP_SIZE, NUM_STEPS, target), device)
    if rate:
        yield Row(name, seconds, "moving its bytes", (2 * q.nbytes + chains) / rate, bar)
    yield Row(
        name, seconds, "eager PyTorch", wall_seconds(lambda: eager_step(q, mean, 1 / variance), device, 0.1)
    )


def rows(device: torch.device) -> Iterator[Row]:
    on_gpu, rate = device.type == "cuda", bandwidth(device)
    chains = 1 << (20 if on_gpu else 15)
    yield from measure(device, 2048, 64, None, None)
    yield from measure(device, chains, 64, rate, 1 / 3 if on_gpu else None)
    yield from measure(device, chains + 1, 37, rate, None)


if __name__ == "__main__":
    run_rows(__doc__, rows)
