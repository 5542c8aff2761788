"""Reparameterised draws and the VAE ELBO against PyTorch, and against the time to move their bytes."""

import contextlib
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.timing import Row, bandwidth, run_rows, wall_seconds
from mixwell_kernels import VaeWeights, elbo, reparameterize

VAE_SIZES = 784, 256, 32


def eager_draws(mu: Tensor, log_var: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    count, _, dim = mu.shape
    chosen = torch.arange(count, device=mu.device), torch.multinomial(logits.softmax(0), count, True)
    scale = (log_var / 2).exp()
    z = torch.addcmul(mu[chosen], scale[chosen], torch.randn(count, dim, device=mu.device))
    terms = (((z[:, None] - mu) / scale).square() + log_var).sum(2)
    return z, (logits.log_softmax(0) - terms / 2).logsumexp(1) - dim / 2 * math.log(2 * math.pi)


def fused_draws(mu: Tensor, log_var: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    draws = reparameterize(mu, log_var, logits)
    return draws.z, draws.log_q


def measure_draws(
    device: torch.device, shape: tuple[int, int, int], rate: float, bar: float | None
) -> Iterator[Row]:
    inputs = [torch.randn(size, device=device) / 2 for size in (shape, shape, shape[1])]
    name = "reparameterize B {:,} K {} D {}".format(*shape)
    seconds = wall_seconds(lambda: fused_draws(*inputs), device)
    moved = sum(tensor.nbytes for tensor in (*inputs, *fused_draws(*inputs)))
    if moved > 1 << 20:
        yield Row(name, seconds, "moving its bytes", moved / rate, bar)
    yield Row(name, seconds, "eager PyTorch", wall_seconds(lambda: eager_draws(*inputs), device, 0.1))

    cotangents = [torch.randn_like(output) for output in fused_draws(*inputs)]
    leaves = [tensor.requires_grad_() for tensor in inputs]

    def with_gradients(draw: Callable[..., tuple[Tensor, Tensor]]) -> float:
        return wall_seconds(lambda: torch.autograd.grad(draw(*leaves), leaves, cotangents), device, 0.1)

    yield Row("  with gradients", with_gradients(fused_draws), "eager PyTorch", with_gradients(eager_draws))


def eager_elbo(state: dict[str, Tensor], x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    def layer(name: str, inputs: Tensor) -> Tensor:
        return functional.linear(inputs, state[f"{name}.weight"], state[f"{name}.bias"])

    hidden = layer("encoder.0", x).relu()
    mean, log_var = layer("fc_mu", hidden), layer("fc_logvar", hidden)
    z = torch.addcmul(mean, (log_var / 2).exp(), torch.randn_like(mean))
    probabilities = layer("decoder.2", layer("decoder.0", z).relu()).sigmoid()
    recon = functional.binary_cross_entropy(probabilities, x, reduction="none").sum(1)
    kl = (mean.square() + log_var.exp() - 1 - log_var).sum(1) / 2
    return -(recon + kl), recon, kl


@contextlib.contextmanager
def torch_tf32(allowed: bool) -> Iterator[None]:
    before, torch.backends.cuda.matmul.allow_tf32 = torch.backends.cuda.matmul.allow_tf32, allowed
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before


def measure_elbo(device: torch.device, count: int, tf32: bool, large: bool) -> Iterator[Row]:
    weights = VaeWeights.initial(*VAE_SIZES, seed=0, device=device)
    state = {key: value.clone() for key, value in weights.state_dict().items()}
    x = torch.rand(count, VAE_SIZES[0], device=device)
    result = elbo(weights, x, tf32=tf32)
    name = "ELBO B {:,} {}-{}-{} {} {}".format(count, *VAE_SIZES, result.precision, result.path)
    seconds = wall_seconds(lambda: elbo(weights, x, tf32=tf32), device)
    with torch_tf32(tf32):
        torch.testing.assert_close(result.kl, eager_elbo(state, x)[2], rtol=2e-3, atol=0)
        eager = wall_seconds(lambda: eager_elbo(state, x), device)
        yield Row(name, seconds, "eager PyTorch", eager, 1.5 if large and tf32 else None)
        if large:
            compiled = torch.compile(eager_elbo, dynamic=False)
            peer = wall_seconds(lambda: compiled(state, x), device)
            yield Row(name, seconds, "torch.compile", peer, 1 if tf32 else 1 / 1.1)


def rows(device: torch.device) -> Iterator[Row]:
    on_gpu, rate = device.type == "cuda", bandwidth(device)
    count = 1 << (18 if on_gpu else 13)
    yield from measure_draws(device, (256, 4, 64), rate, None)
    yield from measure_draws(device, (count, 4, 64), rate, 0.5 if on_gpu else None)
    yield from measure_draws(device, (count + 1, 19, 13), rate, None)
    for small in 128, 512, 2048:
        yield from measure_elbo(device, small, tf32=False, large=False)
    for tf32 in (False, True) if on_gpu else (False,):
        yield from measure_elbo(device, count // 4, tf32, large=on_gpu)


if __name__ == "__main__":
    run_rows(__doc__, rows)
