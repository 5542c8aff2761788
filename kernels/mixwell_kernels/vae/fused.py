"""The ELBO of a small batch in one GPU launch (see elbo_fused.cu)."""

import functools

import torch
from torch import Tensor

from mixwell_kernels.runtime import Backend, Kernel, Program
from mixwell_kernels.vae.rows import RowLayout
from mixwell_kernels.vae.weights import Sizes, VaeWeights

# Every block reads all the weights. Past these sizes, separate matrix products are quicker.
MAX_ROWS = 1024
_MAX_WEIGHT_BYTES = 4 << 20
_MAX_READ_BYTES = 512 << 20
_MAX_SHARED_BYTES = 64 << 10
_BLOCK_ROWS, _THREADS = 2, 512


def program(dtype: torch.dtype, sizes: Sizes) -> Program:
    layout = RowLayout(32, _THREADS, 4, whole=all(size % 4 == 0 for size in sizes))
    shape = dict(zip(("INPUT", "HIDDEN", "LATENT"), sizes, strict=True))
    return layout.program("vae/elbo_fused.cu", dtype, ROWS=_BLOCK_ROWS, **shape)


def suits(dtype: torch.dtype, sizes: Sizes, rows: int) -> bool:
    input_dim, hidden_dim, latent_dim = sizes
    weight_bytes = hidden_dim * (2 * input_dim + 3 * latent_dim) * dtype.itemsize
    return (
        rows <= MAX_ROWS
        and weight_bytes <= _MAX_WEIGHT_BYTES
        and weight_bytes * rows <= _MAX_READ_BYTES * _BLOCK_ROWS
        and _shared_bytes(dtype, sizes) <= _MAX_SHARED_BYTES
    )


def run(
    backend: Backend, weights: VaeWeights, x: Tensor, noise: Tensor | None, seed: int, mailbox: int
) -> tuple[Tensor, ...]:
    """Returns elbo, recon and kl."""
    rows = x.shape[0]
    kernel, shared = _kernel(backend, x.dtype, weights.sizes)
    terms = x.new_empty((3, rows))
    kernel(
        -(-rows // _BLOCK_ROWS), _THREADS, shared, x=x, noise=noise,
        encoder_weight=weights.encoder.weight, encoder_bias=weights.encoder.bias,
        heads_weight=weights.heads.weight, heads_bias=weights.heads.bias,
        decoder_weight=weights.decoder.weight, decoder_bias=weights.decoder.bias,
        output_weight=weights.output.weight, output_bias=weights.output.bias,
        terms=terms, mailbox=mailbox, rows=rows, seed=seed,
    )  # fmt: skip
    return terms.unbind()


def _shared_bytes(dtype: torch.dtype, sizes: Sizes) -> int:
    input_dim, hidden_dim, latent_dim = sizes
    return _BLOCK_ROWS * (input_dim + hidden_dim + 3 * latent_dim) * dtype.itemsize + 64  # with padding


@functools.lru_cache(64)
def _kernel(backend: Backend, dtype: torch.dtype, sizes: Sizes) -> tuple[Kernel, int]:
    return backend.kernel(program(dtype, sizes), "fused"), _shared_bytes(dtype, sizes)
