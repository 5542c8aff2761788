"""The importance-weighted log-likelihood of a VAE, in memory that does not grow with the draws."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from mixwell_kernels.checks import check_range, resolve_seed
from mixwell_kernels.errors import CheckCancelled
from mixwell_kernels.runtime import Backend, aligned, backend_for
from mixwell_kernels.vae import coding
from mixwell_kernels.vae.rows import row_kernel
from mixwell_kernels.vae.weights import VaeWeights

MAX_DRAWS = 2**32


@dataclass(frozen=True)
class LogLikelihood:
    """Each is (rows,), in float64."""

    values: Tensor  # the log of the mean importance weight, in nats
    ess: Tensor  # the weights' effective sample size
    seed: int


def likelihood_bytes(backend: Backend, weights: VaeWeights, rows: int, n: int) -> int:
    """The device memory that a call needs, its results included."""
    at_once = min(rows * n, coding.batch_rows(backend, weights))
    return coding.workspace_bytes(backend, weights, at_once) + 64 * at_once + 48 * rows


def log_likelihood(
    weights: VaeWeights,
    x: Tensor,
    n: int,
    seed: int | None = None,
    check_cancelled: CheckCancelled | None = None,
) -> LogLikelihood:
    """Estimate log p(x) from `n` draws of each row's posterior. In expectation it is a lower bound."""
    check_range("n", n, 1, MAX_DRAWS)
    coding.check_rows("x", weights, x)
    seed, backend, (input_dim, _, latent_dim) = resolve_seed(seed), backend_for(x.device), weights.sizes
    propose = row_kernel(backend, "vae/likelihood.cu", "propose", x.dtype, latent_dim)
    weigh = row_kernel(backend, "vae/likelihood.cu", "weigh", x.dtype, input_dim)
    room = coding.batch_rows(backend, weights)
    rows_at_once = max(1, room // n)
    # The logs of the sums of the weights and of their squares.
    totals = x.new_full((2, len(x)), -math.inf, dtype=torch.float64)
    for first_row in range(0, len(x), rows_at_once):
        part = slice(first_row, first_row + rows_at_once)
        inputs = aligned(x[part].detach())
        heads = coding.posterior(weights, inputs)
        for first_draw in range(0, n, room):
            if (first_row or first_draw) and check_cancelled:
                backend.synchronize()
                check_cancelled()
            draws = min(room, n - first_draw)
            count = len(inputs) * draws
            z, log_ratio = x.new_empty((count, latent_dim)), x.new_empty(count)
            log_weights = totals.new_empty((len(inputs), draws))
            propose(
                count, heads=heads, z=z, log_ratio=log_ratio, dim=latent_dim, draws=draws,
                first_row=first_row, first_draw=first_draw, seed=seed,
            )  # fmt: skip
            weigh(
                count, logits=coding.two_layers(z, weights.decoder, weights.output), bias=weights.output.bias,
                x=inputs, log_ratio=log_ratio, log_weights=log_weights, dim=input_dim, draws=draws,
            )  # fmt: skip
            sums = torch.stack([log_weights, 2 * log_weights]).logsumexp(2)
            totals[:, part] = torch.logaddexp(totals[:, part], sums)
    coding.check_overflow("the log-likelihood", totals)
    return LogLikelihood(totals[0] - math.log(n), (2 * totals[0] - totals[1]).exp(), seed)
