"""The evidence lower bound of a variational autoencoder: four matrix products and two kernels."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

import torch

from mixwell_kernels.checks import check_finite, check_float, check_shape, resolve_seed
from mixwell_kernels.errors import InputError
from mixwell_kernels.runtime import Backend, Program, backend_for
from mixwell_kernels.runtime.alignment import aligned
from mixwell_kernels.variational import cublaslt
from mixwell_kernels.variational.rows import RowKernel, RowLayout, faults
from mixwell_kernels.variational.weights import VaeWeights

# Rows go through in batches whose activations take about this much.
GPU_BATCH_BYTES = 512 << 20
CPU_BATCH_BYTES = 16 << 20

Tensor = torch.Tensor


@dataclass(frozen=True)
class Elbo:
    """One-draw estimates in nats, each (rows,), on the device of `x`: elbo = -(recon + kl)."""

    elbo: Tensor
    recon: Tensor
    kl: Tensor
    precision: str  # of the matrix products: "float64", "float32" or "tf32"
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

    `noise` (rows, latent_dim) replaces the random numbers. `tf32` allows tensor cores for float32
    on CUDA; torch's own TF32 flag is neither read nor changed. With `validate=False` the call does
    not wait for the device, and bad values give NaN in place of an error. `between_batches` may
    raise to stop a long call.
    """
    check_float("x", x, weights.encoder.weight)
    check_shape("x", x, "rows", weights.input_dim)
    rows, device = x.shape[0], x.device
    if noise is not None:
        check_float("noise", noise, x)
        check_shape("noise", noise, rows, weights.latent_dim)
    seed, backend = resolve_seed(seed), backend_for(device)
    tf32 = tf32 and x.is_cuda and x.dtype == torch.float32
    fault = faults.word(device) if validate else None
    x = x.detach() if x.requires_grad else x

    terms = x.new_empty(rows), x.new_empty(rows), x.new_empty(rows)
    batch = _batch_rows(backend, weights)
    if rows <= batch:  # slicing would be a tenth of a small call's time
        _run_batch(backend, weights, x, noise, terms, 0, seed, tf32, fault)
    else:
        for first in range(0, rows, batch):
            if first and between_batches:
                backend.synchronize()
                between_batches()
            part = slice(first, first + batch)
            part_noise = None if noise is None else noise[part]
            part_terms = tuple(term[part] for term in terms)
            _run_batch(backend, weights, x[part], part_noise, part_terms, first, seed, tf32, fault)
    if validate and faults.raised(device, terms[0]):
        _explain_fault(x, noise, terms[0])
    return Elbo(*terms, "tf32" if tf32 else str(x.dtype).removeprefix("torch."), seed)


def program(gpu: bool, dtype: torch.dtype, dim: int) -> Program:
    return RowLayout.choose(gpu, dim).program("variational/elbo.cu", dtype)


@functools.lru_cache(256)
def _kernel(backend: Backend, name: str, dtype: torch.dtype, dim: int) -> RowKernel:
    layout = RowLayout.choose(backend.gpu, dim)
    return RowKernel.load(backend, layout, program(backend.gpu, dtype, dim), name, dim)


def _batch_rows(backend: Backend, weights: VaeWeights) -> int:
    values = weights.input_dim + 2 * weights.hidden_dim + 3 * weights.latent_dim
    budget = GPU_BATCH_BYTES if backend.gpu else CPU_BATCH_BYTES
    return max(1, budget // (values * weights.encoder.weight.element_size() * 16)) * 16


def _product(x: Tensor, weight: Tensor, bias: Tensor | None, tf32: bool) -> Tensor:
    """x @ weight.T, or with a bias, relu(x @ weight.T + bias)."""
    if x.is_cuda and x.dtype == torch.float32:
        return cublaslt.product(x, weight, bias, tf32)
    out = x.new_empty((len(x), len(weight)))  # naming the output also keeps autocast away
    if bias is None:
        return torch.mm(x, weight.T, out=out)
    return torch.addmm(bias, x, weight.T, out=out).relu_()


def _run_batch(
    backend: Backend,
    weights: VaeWeights,
    x: Tensor,
    noise: Tensor | None,
    terms: tuple[Tensor, ...],
    first_row: int,
    seed: int,
    tf32: bool,
    fault: Tensor | None,
) -> None:
    x, noise = aligned(x), None if noise is None else aligned(noise)
    (rows, input_dim), latent_dim = x.shape, weights.latent_dim
    bound, recon, kl = terms
    hidden = _product(x, weights.encoder.weight, weights.encoder.bias, tf32)
    heads = _product(hidden, weights.heads.weight, None, tf32)
    z = x.new_empty((rows, latent_dim))
    _kernel(backend, "latent", x.dtype, latent_dim)(
        rows, heads=heads, bias=weights.heads.bias, noise=noise, z=z, kl=kl,
        dim=latent_dim, first_row=first_row, seed=seed,
    )  # fmt: skip
    hidden = _product(z, weights.decoder.weight, weights.decoder.bias, tf32)
    logits = _product(hidden, weights.output.weight, None, tf32)
    _kernel(backend, "reconstruction", x.dtype, input_dim)(
        rows, logits=logits, bias=weights.output.bias, x=x, kl=kl, recon=recon, elbo=bound,
        fault=fault, dim=input_dim,
    )  # fmt: skip


def _explain_fault(x: Tensor, noise: Tensor | None, bound: Tensor) -> NoReturn:
    check_finite("x", x)
    if noise is not None:
        check_finite("noise", noise)
    row = int((~bound.isfinite()).nonzero()[0])
    outside = ((x[row] < 0) | (x[row] > 1)).nonzero()
    if len(outside):
        column = int(outside[0])
        raise InputError(
            f"x[{row}, {column}] is {x[row, column].item():.9g}, but the likelihood is Bernoulli; "
            "scale x to [0, 1], for example by dividing 8-bit pixels by 255"
        )
    raise InputError(
        f"the ELBO of row {row} of x overflows {x.dtype}; check that the weights have not diverged, "
        "or use float64"
    )
