"""The ELBO of any number of rows: four matrix products and two kernels for each batch of them."""

from collections.abc import Iterator

import torch

from mixwell_kernels.errors import CheckCancelled
from mixwell_kernels.runtime import Backend, aligned, backend_for
from mixwell_kernels.vae import cublaslt
from mixwell_kernels.vae.rows import row_kernel
from mixwell_kernels.vae.weights import VaeWeights

# About what a batch's activations take.
GPU_BATCH_BYTES = 512 << 20
CPU_BATCH_BYTES = 16 << 20

Tensor = torch.Tensor


def workspace_bytes(backend: Backend, weights: VaeWeights, rows: int) -> int:
    """The device memory that a call needs, its results included."""
    return min(rows, batch_rows(backend, weights)) * _row_bytes(weights) + 3 * rows * weights.dtype.itemsize


def run(
    backend: Backend,
    weights: VaeWeights,
    x: Tensor,
    noise: Tensor | None,
    seed: int,
    mailbox: int,
    tf32: bool,
    check_cancelled: CheckCancelled | None,
) -> tuple[Tensor, ...]:
    """Returns elbo, recon and kl."""
    input_dim, _, latent_dim = weights.sizes
    latent = row_kernel(backend, "vae/elbo_batched.cu", "latent", x.dtype, latent_dim)
    reconstruction = row_kernel(backend, "vae/elbo_batched.cu", "reconstruction", x.dtype, input_dim)
    elbo, recon, kl = x.new_empty((3, len(x))).unbind()
    for part in batches(weights, len(x), check_cancelled):
        first, inputs = part.start, aligned(x[part])
        hidden = product(inputs, weights.encoder.weight, weights.encoder.bias, tf32)
        heads = product(hidden, weights.heads.weight, None, tf32)
        z = x.new_empty((len(inputs), latent_dim))
        latent(
            len(inputs), heads=heads, bias=weights.heads.bias, z=z, kl=kl[part],
            noise=None if noise is None else aligned(noise[part]), dim=latent_dim, first_row=first, seed=seed,
        )  # fmt: skip
        hidden = product(z, weights.decoder.weight, weights.decoder.bias, tf32)
        reconstruction(
            len(inputs), logits=product(hidden, weights.output.weight, None, tf32), bias=weights.output.bias,
            x=inputs, kl=kl[part], recon=recon[part], elbo=elbo[part], mailbox=mailbox, dim=input_dim,
        )  # fmt: skip
    return elbo, recon, kl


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


def product(x: Tensor, weight: Tensor, bias: Tensor | None, tf32: bool, out: Tensor | None = None) -> Tensor:
    """x @ weight.T, or with a bias, relu(x @ weight.T + bias)."""
    if x.is_cuda and x.dtype == torch.float32:
        return cublaslt.product(x, weight, bias, tf32, out)
    if out is None:
        out = x.new_empty((len(x), len(weight)))  # naming the output also keeps autocast away
    if bias is None:
        return torch.mm(x, weight.T, out=out)
    return torch.addmm(bias, x, weight.T, out=out).relu_()
