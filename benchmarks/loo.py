"""Leave-one-out estimates from many draws of a large regression: the time, and the memory above the draws."""

import argparse
import resource
import time

import psutil
import torch

from mixwell_kernels.density.builtin import regression_target
from mixwell_kernels.importance.loo import LooPlan
from mixwell_kernels.runtime import select_device


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--draws", type=int, default=64_000)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--columns", type=int, default=20)
    parser.add_argument(
        "--efficiency", type=float, default=1.0, help="ESS over draws; less means longer tails"
    )
    flags = parser.parse_args()
    device, generator = select_device(flags.device), torch.Generator().manual_seed(0)

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=torch.float64, generator=generator)

    # With unit noise and a flat prior the posterior is normal, and leaving a row out has a closed form.
    x = normal(flags.rows, flags.columns)
    y = x @ normal(flags.columns) + normal(flags.rows)
    covariance = torch.linalg.inv(x.T @ x)
    mean = covariance @ (x.T @ y)
    variances = 1 / (1 - ((x @ covariance) * x).sum(1))
    exact = torch.distributions.Normal(0.0, variances.sqrt()).log_prob((y - x @ mean) * variances).sum()
    beta = mean + normal(flags.draws, flags.columns) @ torch.linalg.cholesky(covariance).T
    positions = torch.cat([beta, beta.new_zeros(flags.draws, 1)], 1).to(
        device, torch.float32
    )  # log sigma is 0

    target = regression_target(x, y, "normal")
    terms = {term.name: term.node for term in target.model.terms if term.role == "likelihood"}
    on_gpu = device.type == "cuda"
    before = torch.cuda.memory_allocated(device) if on_gpu else psutil.Process().memory_info().rss
    for run in "first", "second":
        began = time.perf_counter()
        plan = LooPlan(terms, target.model.interpreter(device), flags.draws, flags.efficiency, device)
        loo = plan.run(positions)
        print(f"{run} run: {time.perf_counter() - began:.2f} s")
    host_peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak = torch.cuda.max_memory_reserved(device) if on_gpu else host_peak
    print(f"{flags.draws:,} draws of {flags.rows:,} rows and {flags.columns} columns on {device}")
    print(f"peak memory above the draws: {(peak - before) / 2**30:.2f} GiB")
    print(f"expected by the server's check: {plan.working_bytes / 2**30:.2f} GiB")
    print(
        f"elpd {loo.elpd:.2f} (exact {exact:.2f}), p_eff {loo.p_eff:.2f}, largest k {loo.pareto_k.max():.2f}"
    )


if __name__ == "__main__":
    main()
