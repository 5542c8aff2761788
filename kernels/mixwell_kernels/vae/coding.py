"""A VAE's encoder and decoder, on any number of rows, a batch at a time."""

from collections.abc import Callable, Iterator

import torch

from mixwell_kernels.checks import check_finite, check_float, check_range, check_shape
from mixwell_kernels.errors import InputError
from mixwell_kernels.runtime import backend_for
from mixwell_kernels.runtime.alignment import aligned
from mixwell_kernels.vae.batched import batch_rows, product
from mixwell_kernels.vae.bound import check_rows
from mixwell_kernels.vae.draws import MAX_ROWS, reparameterize
from mixwell_kernels.vae.weights import VaeWeights

Tensor = torch.Tensor
Pause = Callable[[], None] | None  # called between batches; it may raise to stop the work


def encode(weights: VaeWeights, x: Tensor, between_batches: Pause = None) -> tuple[Tensor, Tensor]:
    """The posterior's mean and log variance, each (rows, latent_dim)."""
    check_rows("x", weights, x)
    heads = x.new_empty((len(x), 2 * weights.sizes[2]))
    for part in _batches(weights, len(x), between_batches):
        heads[part] = posterior(weights, aligned(x[part].detach()))
    check_overflow("the posterior", heads)
    mean, log_var = heads.chunk(2, 1)
    return mean, log_var


def decode(weights: VaeWeights, z: Tensor, between_batches: Pause = None) -> Tensor:
    """The Bernoulli means at latent points, (rows, input_dim)."""
    check_float("z", z, weights.encoder.weight)
    check_shape("z", z, "rows", weights.sizes[2])
    check_finite("z", z)
    means = z.new_empty((len(z), weights.sizes[0]))
    for part in _batches(weights, len(z), between_batches):
        torch.add(
            logits_before_bias(weights, aligned(z[part].detach())), weights.output.bias, out=means[part]
        )
    check_overflow("the decoder's output", means)
    return means.sigmoid_()


def sample(weights: VaeWeights, n: int, seed: int, between_batches: Pause = None) -> Tensor:
    """The Bernoulli means at `n` draws from the prior."""
    check_range("n", n, 1, MAX_ROWS)
    zeros = weights.encoder.weight.new_zeros((n, weights.sizes[2]))
    return decode(weights, reparameterize(zeros, zeros, seed=seed).z, between_batches)


def posterior(weights: VaeWeights, x: Tensor) -> Tensor:
    """One batch's means beside its log variances."""
    hidden = product(x, weights.encoder.weight, weights.encoder.bias, tf32=False)
    return product(hidden, weights.heads.weight, None, tf32=False).add_(weights.heads.bias)


def logits_before_bias(weights: VaeWeights, z: Tensor) -> Tensor:
    hidden = product(z, weights.decoder.weight, weights.decoder.bias, tf32=False)
    return product(hidden, weights.output.weight, None, tf32=False)


def check_overflow(what: str, values: Tensor) -> None:
    if not torch.stack(torch.aminmax(values)).isfinite().all():
        raise InputError(f"{what} overflows; check that the weights have not diverged, or use float64")


def _batches(weights: VaeWeights, rows: int, between_batches: Pause) -> Iterator[slice]:
    backend = backend_for(weights.encoder.weight.device)
    size = batch_rows(backend, weights)
    for first in range(0, rows, size):
        if first and between_batches:
            backend.synchronize()
            between_batches()
        yield slice(first, first + size)
