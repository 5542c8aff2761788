"""The evidence lower bound of a variational autoencoder."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from mixwell_kernels.checks import check_finite, check_tensor, resolve_seed
from mixwell_kernels.errors import InputError
from mixwell_kernels.runtime import aligned, backend_for, mailbox_for, precision_name
from mixwell_kernels.vae import fused
from mixwell_kernels.vae.coding import batches, check_rows, two_layers
from mixwell_kernels.vae.rows import row_kernel
from mixwell_kernels.vae.weights import VaeWeights


@dataclass(frozen=True)
class Elbo:
    """One-draw estimates in nats, each (rows,), on the device of `x`: elbo = -(recon + kl)."""

    elbo: Tensor
    recon: Tensor
    kl: Tensor
    precision: str  # of the matrix products: "float64", "float32" or "tf32"
    path: str  # "fused" (one kernel, for a small batch on a GPU) or "batched"
    seed: int


def elbo(
    weights: VaeWeights,
    x: Tensor,
    *,
    seed: int | None = None,
    noise: Tensor | None = None,
    tf32: bool = False,
    validate: bool = True,
    between_batches: Callable[[], None] | None = None,
) -> Elbo:
    """Estimate the ELBO of each row of `x`, whose values lie in [0, 1]. Not differentiable.

    `noise` (rows, latent_dim) replaces the random numbers. `tf32` allows tensor cores for large
    float32 batches on CUDA; torch's own TF32 flag is neither read nor changed. With `validate=False`
    the call does not wait for the device, and bad values give an `elbo` that is not finite in place
    of an error. `between_batches` may raise to stop a long call.
    """
    input_dim, _, latent_dim = weights.sizes
    check_tensor("x", x, "rows", input_dim, like=weights.encoder.weight)
    rows, dtype = x.shape[0], x.dtype
    if noise is not None:
        check_tensor("noise", noise, rows, latent_dim, like=x)
    seed, backend = resolve_seed(seed), backend_for(x.device)
    x = x.detach() if x.requires_grad else x
    mailbox = mailbox_for(backend)
    address = mailbox.address if validate else 0

    if backend.gpu and fused.suits(dtype, weights.sizes, rows):
        path, tf32, noise = "fused", False, None if noise is None else aligned(noise)
        bound, recon, kl = fused.run(backend, weights, aligned(x), noise, seed, address)
    else:
        # Four matrix products and two kernels for each batch.
        path, tf32 = "batched", tf32 and x.is_cuda and dtype == torch.float32
        bound, recon, kl = x.new_empty((3, rows)).unbind()
        latent = row_kernel(backend, "vae/elbo_batched.cu", "latent", dtype, latent_dim)
        reconstruction = row_kernel(backend, "vae/elbo_batched.cu", "reconstruction", dtype, input_dim)
        for part in batches(weights, rows, between_batches):
            inputs, given = aligned(x[part]), None if noise is None else aligned(noise[part])
            z = x.new_empty((len(inputs), latent_dim))
            latent(
                len(z), heads=two_layers(inputs, weights.encoder, weights.heads, tf32), noise=given,
                bias=weights.heads.bias, z=z, kl=kl[part], dim=latent_dim, first_row=part.start, seed=seed,
            )  # fmt: skip
            reconstruction(
                len(z), logits=two_layers(z, weights.decoder, weights.output, tf32), x=inputs, dim=input_dim,
                bias=weights.output.bias, kl=kl[part], recon=recon[part], elbo=bound[part], mailbox=address,
            )  # fmt: skip
    if validate and mailbox.collect()[0]:
        _raise_if_not_finite(weights, bound, x, noise)
    return Elbo(bound, recon, kl, "tf32" if tf32 else precision_name(dtype), path, seed)


def _raise_if_not_finite(weights: VaeWeights, bound: Tensor, x: Tensor, noise: Tensor | None) -> None:
    if bound.isfinite().all():
        return
    check_rows("x", weights, x)
    check_finite("noise", noise)
    row = int((~bound.isfinite()).nonzero()[0])
    raise InputError(
        f"the ELBO of row {row} of x overflows {x.dtype}; check that the weights have not diverged, "
        "or use float64"
    )
