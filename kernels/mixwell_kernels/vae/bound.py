"""The evidence lower bound of a variational autoencoder."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from mixwell_kernels.checks import check_finite, check_tensor, resolve_seed
from mixwell_kernels.errors import InputError
from mixwell_kernels.runtime import aligned, backend_for, mailbox_for, precision_name
from mixwell_kernels.vae import batched, fused
from mixwell_kernels.vae.weights import VaeWeights

Tensor = torch.Tensor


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
        terms = fused.run(backend, weights, aligned(x), noise, seed, address)
    else:
        path, tf32 = "batched", tf32 and x.is_cuda and dtype == torch.float32
        terms = batched.run(backend, weights, x, noise, seed, address, tf32, between_batches)
    bound, recon, kl = terms
    if validate and mailbox.collect()[0]:
        _raise_if_not_finite(weights, bound, x, noise)
    return Elbo(bound, recon, kl, "tf32" if tf32 else precision_name(dtype), path, seed)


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
