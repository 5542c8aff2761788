"""Reparameterised draws from a diagonal Gaussian or a mixture of them."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mixwell_kernels.checks import (
    check_finite,
    check_float,
    check_range,
    check_shape,
    check_tensor,
    resolve_seed,
)
from mixwell_kernels.errors import InputError
from mixwell_kernels.runtime import Backend, Program, aligned, backend_for, mailbox_for, next_power_of_two
from mixwell_kernels.vae.rows import RowKernel, RowLayout

MAX_ROWS = 2**31 - 1
MAX_COMPONENTS = 1024
MAX_DIM = 2**20  # with MAX_COMPONENTS, keeps offsets within a row in 32 bits


@dataclass(frozen=True)
class LatentDraws:
    """One draw a row, on the device and in the precision of `mu`."""

    z: Tensor  # (rows, dim)
    log_q: Tensor  # (rows,), under the whole mixture
    components: Tensor | None  # (rows,), the component drawn from; None for a single Gaussian
    seed: int


# mu, log_var, logits, noise and components. A named tuple would add a tenth to the time of a small call.
_Inputs = tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None]


def reparameterize(
    mu: Tensor,
    log_var: Tensor,
    logits: Tensor | None = None,
    *,
    seed: int | None = None,
    noise: Tensor | None = None,
    components: Tensor | None = None,
    validate: bool = True,
) -> LatentDraws:
    """Draw z = mu + exp(log_var / 2) * noise for each row, with its log density.

    `mu` and `log_var` are (rows, dim), or (rows, components, dim) for a mixture. Its `logits` are
    (components,) or (rows, components); None means equal weights. `noise` (rows, dim) and
    `components` (rows,) replace the random numbers. Gradients reach `mu`, `log_var` and `logits`,
    with each row's component held fixed.

    With `validate=False` the call does not wait for the device, and bad values give a `log_q` that
    is not finite in place of an error.
    """
    _check_arguments(given := (mu, log_var, logits, noise, components))
    seed, mailbox = resolve_seed(seed), mailbox_for(backend_for(mu.device))
    inputs = [None if x is None else aligned(x) for x in given]
    address = mailbox.address if validate else 0
    wanted = mu.requires_grad or log_var.requires_grad or (logits is not None and logits.requires_grad)
    if wanted and torch.is_grad_enabled():
        z, log_q, chosen = _Differentiable.apply(seed, address, *inputs)
    else:
        z, log_q, chosen = _forward(inputs, seed, address, scores=None)
    if validate and mailbox.collect()[0]:
        _raise_if_not_finite(log_q, given)
    return LatentDraws(z, log_q, chosen, seed)


def design(name: str, gpu: bool, dtype: torch.dtype, count: int, dim: int) -> tuple[RowLayout, Program]:
    """The layout and the program of the kernel "forward" or "backward"."""
    layout = RowLayout.choose(gpu, dim)
    if name == "forward":
        # Each group of components makes the noise again: cheap on the GPU, where registers are not.
        group = min(count - 1, 4) if gpu else 16 * (count > 1)
        return layout, layout.program("vae/reparameterize.cu", dtype, GROUP=group)
    split = 1
    if gpu and dim <= 32:
        pieces = next_power_of_two(-(-dim // 4))
        split = min(32 // pieces, next_power_of_two(count - 1))
        layout = replace(layout, team=pieces * split)
    return layout, layout.program("vae/reparameterize_backward.cu", dtype, SPLIT=split)


@functools.lru_cache(256)
def _kernel(backend: Backend, name: str, dtype: torch.dtype, count: int, dim: int) -> RowKernel:
    return RowKernel(backend, *design(name, backend.gpu, dtype, count, dim), name, count * dim)


def _sizes(mu: Tensor) -> tuple[int, int, int]:
    shape = mu.shape
    return shape[0], shape[1] if len(shape) == 3 else 1, shape[-1]


def _logits_stride(logits: Tensor | None) -> int:
    return logits.shape[1] if logits is not None and logits.ndim == 2 else 0


def _forward(inputs: Sequence[Any], seed: int, mailbox: int, scores: Tensor | None) -> tuple[Any, ...]:
    """Returns z, log_q and the components."""
    mu, log_var, logits, noise, components = inputs
    rows, count, dim = _sizes(mu)
    z, log_q = mu.new_empty((rows, dim)), mu.new_empty(rows)
    chosen = mu.new_empty(rows, dtype=torch.int64) if mu.ndim == 3 else None
    _kernel(backend_for(mu.device), "forward", mu.dtype, count, dim)(
        rows, mu=mu, log_var=log_var, logits=logits, noise=noise, given=components,
        z=z, log_q=log_q, chosen=chosen, scores=scores, mailbox=mailbox,
        count=count, dim=dim, logits_stride=_logits_stride(logits), seed=seed,
    )  # fmt: skip
    return z, log_q, chosen


class _Differentiable(torch.autograd.Function):
    """Saves no noise: the backward kernel makes it again from the seed."""

    @staticmethod
    def forward(ctx: Any, seed: int, mailbox: int, *inputs: Any) -> tuple[Any, ...]:
        mu, log_var, logits, noise, _ = inputs
        rows, count, _ = _sizes(mu)
        scores = mu.new_empty((rows, count)) if count > 1 else None
        z, log_q, chosen = _forward(inputs, seed, mailbox, scores)
        ctx.save_for_backward(mu, log_var, logits, noise, chosen, scores)
        ctx.set_materialize_grads(False)
        ctx.seed = seed
        return z, log_q, chosen

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_z: Tensor | None, grad_log_q: Tensor | None, _: None) -> tuple[Any, ...]:
        mu, log_var, logits, noise, chosen, scores = ctx.saved_tensors
        rows, count, dim = _sizes(mu)
        grad_mu, grad_log_var = torch.empty_like(mu), torch.empty_like(mu)
        grad_logits = mu.new_empty((rows, count)) if ctx.needs_input_grad[4] else None
        _kernel(backend_for(mu.device), "backward", mu.dtype, count, dim)(
            rows, mu=mu, log_var=log_var, logits=logits, noise=noise, chosen=chosen, scores=scores,
            grad_z=None if grad_z is None else aligned(grad_z),
            grad_log_q=None if grad_log_q is None else grad_log_q.contiguous(),
            grad_mu=grad_mu, grad_log_var=grad_log_var, grad_logits=grad_logits,
            count=count, dim=dim, logits_stride=_logits_stride(logits), seed=ctx.seed,
        )  # fmt: skip
        if grad_logits is not None and logits.ndim == 1:
            grad_logits = grad_logits.sum(0)
        return None, None, grad_mu, grad_log_var, grad_logits, None, None


def _check_arguments(inputs: _Inputs) -> None:
    mu, log_var, logits, noise, components = inputs
    check_float("mu", mu)
    check_float("log_var", log_var, mu)
    if mu.ndim not in (2, 3) or mu.numel() == 0:
        raise InputError(
            f"mu has shape {tuple(mu.shape)}; it must have shape (rows, dim), or (rows, components, dim) "
            "for a mixture, with no empty axis"
        )
    if log_var.shape != mu.shape:
        check_shape("log_var", log_var, *mu.shape)
    rows, count, dim = _sizes(mu)
    check_range("the number of rows of mu", rows, 1, MAX_ROWS)
    check_range("the number of components of mu", count, 1, MAX_COMPONENTS)
    check_range("the dimension of mu", dim, 1, MAX_DIM)
    if mu.ndim == 2 and (logits is not None or components is not None):
        raise InputError(
            f"{'components' if logits is None else 'logits'} is for a mixture, but mu has shape "
            f"{tuple(mu.shape)}; leave it out, or give mu and log_var the shape (rows, components, dim)"
        )
    if logits is not None:
        check_tensor("logits", logits, *((rows, count) if logits.ndim > 1 else (count,)), like=mu)
    if noise is not None:
        check_tensor("noise", noise, rows, dim, like=mu)
        if noise.requires_grad:
            raise InputError("noise requires a gradient, which is not computed; pass noise.detach()")
    if components is not None:
        check_shape("components", components, rows)
        if components.dtype != torch.int64 or components.device != mu.device:
            raise InputError(
                f"components is {components.dtype} on {components.device}; "
                f"convert it to torch.int64 on {mu.device}"
            )


def _raise_if_not_finite(log_q: Tensor, inputs: _Inputs) -> None:
    mu, log_var, logits, noise, components = inputs
    if log_q.isfinite().all():
        return
    check_finite("mu", mu)
    check_finite("log_var", log_var)
    check_finite("noise", noise)
    row = int((~log_q.isfinite()).nonzero()[0])
    if logits is not None:
        check_finite("logits", logits.masked_fill(logits.isneginf(), 0))
        if logits.isneginf().all(-1).any():
            raise InputError("logits has a row that is all -inf; give at least one component some weight")
    if components is not None and not 0 <= components[row] < mu.shape[1]:
        raise InputError(
            f"components[{row}] is {int(components[row])}; it must be from 0 to {mu.shape[1] - 1}"
        )
    low, high = log_var[row].detach().aminmax()
    raise InputError(
        f"the draw of row {row} overflows {mu.dtype}: its log_var runs from {low:.4g} to {high:.4g}. "
        "Pass the logarithm of the variance, and rescale or use float64 if it is that extreme"
    )
