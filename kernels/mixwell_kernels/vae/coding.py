"""A VAE's encoder and decoder, on any number of rows, a batch at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from mixwell_kernels.checks import check_finite, check_range, check_tensor
from mixwell_kernels.errors import CheckCancelled, InputError
from mixwell_kernels.runtime import Backend, aligned, backend_for
from mixwell_kernels.vae import cublaslt
from mixwell_kernels.vae.draws import MAX_ROWS, reparameterize
from mixwell_kernels.vae.weights import Layer, VaeWeights

# About what a batch's activations take.
GPU_BATCH_BYTES = 512 << 20
CPU_BATCH_BYTES = 16 << 20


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
        logits = two_layers(aligned(z[part].detach()), weights.decoder, weights.output)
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
    return two_layers(x, weights.encoder, weights.heads).add_(weights.heads.bias)


def two_layers(x: Tensor, first: Layer, second: Layer, tf32: bool = False) -> Tensor:
    """With a ReLU between them, and without the second one's bias, which the caller adds."""
    return product(product(x, first.weight, first.bias, tf32), second.weight, None, tf32)


def product(x: Tensor, weight: Tensor, bias: Tensor | None, tf32: bool, out: Tensor | None = None) -> Tensor:
    """x @ weight.T, or with a bias, relu(x @ weight.T + bias)."""
    if x.is_cuda and x.dtype == torch.float32:
        return cublaslt.product(x, weight, bias, tf32, out)
    if out is None:
        out = x.new_empty((len(x), len(weight)))  # naming the output also keeps autocast away
    if bias is None:
        return torch.mm(x, weight.T, out=out)
    return torch.addmm(bias, x, weight.T, out=out).relu_()


def workspace_bytes(backend: Backend, weights: VaeWeights, rows: int) -> int:
    """The device memory that a call needs, its results included."""
    return min(rows, batch_rows(backend, weights)) * _row_bytes(weights) + 3 * rows * weights.dtype.itemsize


def _row_bytes(weights: VaeWeights) -> int:
    input_dim, hidden_dim, latent_dim = weights.sizes
    return (input_dim + 2 * hidden_dim + 3 * latent_dim) * weights.dtype.itemsize


def batch_rows(backend: Backend, weights: VaeWeights) -> int:
    budget = GPU_BATCH_BYTES if backend.gpu else CPU_BATCH_BYTES
    return 16 * max(1, budget // (16 * _row_bytes(weights)))  # so that every batch starts aligned


def batches(weights: VaeWeights, rows: int, check_cancelled: CheckCancelled | None) -> Iterator[slice]:
    backend = backend_for(weights.encoder.weight.device)
    size = batch_rows(backend, weights)
    for first in range(0, rows, size):
        if first and check_cancelled:
            backend.synchronize()
            check_cancelled()
        yield slice(first, first + size)


def check_rows(name: str, weights: VaeWeights, x: Tensor) -> None:
    """Require rows that fit the network, with values in [0, 1]. Waits for the device."""
    check_tensor(name, x, "rows", weights.sizes[0], like=weights.encoder.weight)
    low, high = torch.stack(torch.aminmax(x.detach())).tolist()
    if low >= 0 and high <= 1:
        return
    check_finite(name, x)
    row, column = divmod(int(x.argmax() if high > 1 else x.argmin()), x.shape[1])
    raise InputError(
        f"{name}[{row}, {column}] is {x[row, column].item():.9g}, but the likelihood is Bernoulli; scale "
        f"{name} to [0, 1], for example by dividing 8-bit pixels by 255, or clip any rounding error"
    )


def check_overflow(what: str, values: Tensor) -> None:
    if not torch.stack(torch.aminmax(values)).isfinite().all():
        raise InputError(f"{what} overflows; check that the weights have not diverged, or use float64")
