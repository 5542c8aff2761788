"""A VAE's encoder and decoder, on any number of rows, a batch at a time."""

import torch

from mixwell_kernels.checks import check_finite, check_range, check_tensor
from mixwell_kernels.errors import CheckCancelled, InputError
from mixwell_kernels.runtime import aligned
from mixwell_kernels.vae.batched import batches, product
from mixwell_kernels.vae.bound import check_rows
from mixwell_kernels.vae.draws import MAX_ROWS, reparameterize
from mixwell_kernels.vae.weights import VaeWeights

Tensor = torch.Tensor


def encode(
    weights: VaeWeights, x: Tensor, check_cancelled: CheckCancelled | None = None
) -> tuple[Tensor, Tensor]:
    """The posterior's mean and log variance, each (rows, latent_dim)."""
    check_rows("x", weights, x)
    heads = x.new_empty((len(x), 2 * weights.sizes[2]))
    for part in batches(weights, len(x), check_cancelled):
        heads[part] = posterior(weights, aligned(x[part].detach()))
    check_overflow("the posterior", heads)
    mean, log_var = heads.chunk(2, 1)
    return mean, log_var


def decode(weights: VaeWeights, z: Tensor, check_cancelled: CheckCancelled | None = None) -> Tensor:
    """The Bernoulli means at latent points, (rows, input_dim)."""
    check_tensor("z", z, "rows", weights.sizes[2], like=weights.encoder.weight)
    check_finite("z", z)
    means = z.new_empty((len(z), weights.sizes[0]))
    for part in batches(weights, len(z), check_cancelled):
        logits = logits_before_bias(weights, aligned(z[part].detach()))
        torch.add(logits, weights.output.bias, out=means[part])
    check_overflow("the decoder's output", means)
    return means.sigmoid_()


def sample(weights: VaeWeights, n: int, seed: int, check_cancelled: CheckCancelled | None = None) -> Tensor:
    """The Bernoulli means at `n` draws from the prior."""
    check_range("n", n, 1, MAX_ROWS)
    zeros = weights.encoder.weight.new_zeros((n, weights.sizes[2]))
    return decode(weights, reparameterize(zeros, zeros, seed=seed).z, check_cancelled)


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
