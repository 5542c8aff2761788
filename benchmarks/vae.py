"""An epoch of VAE training against PyTorch, with the same network, batches, optimiser and precision."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

import mixwell
from benchmarks.timing import Row, run_rows, wall_seconds
from benchmarks.variational import VAE_SIZES, torch_tf32
from mixwell_kernels import VaeWeights
from mixwell_kernels.vae.step import TrainingState
from mixwell_kernels.vae.training import Trainer

BATCH_SIZE = 128


def loss(state: dict[str, Tensor], x: Tensor) -> Tensor:
    def layer(name: str, inputs: Tensor) -> Tensor:
        return functional.linear(inputs, state[f"{name}.weight"], state[f"{name}.bias"])

    hidden = layer("encoder.0", x).relu()
    mean, log_var = layer("fc_mu", hidden), layer("fc_logvar", hidden)
    z = torch.addcmul(mean, (log_var / 2).exp(), torch.randn_like(mean))
    logits = layer("decoder.2", layer("decoder.0", z).relu())
    recon = functional.binary_cross_entropy_with_logits(logits, x, reduction="sum")
    return (recon + (mean.square() + log_var.expm1() - log_var).sum() / 2) / len(x)


def torch_epoch(weights: VaeWeights, x: Tensor, batch_size: int, graphed: bool = False) -> Callable[[], None]:
    """PyTorch at its best without a compiler: the data on the device, fused Adam, and no waiting."""
    state = {key: value.clone().requires_grad_() for key, value in weights.state_dict().items()}
    optimiser = torch.optim.Adam(state.values(), fused=True, capturable=graphed)

    def step(chosen: Tensor) -> None:
        optimiser.zero_grad()
        loss(state, x[chosen]).backward()
        optimiser.step()

    if graphed:
        graph, fixed, side = (
            torch.cuda.CUDAGraph(),
            torch.arange(batch_size).to(x.device),
            torch.cuda.Stream(),
        )
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            step(fixed)
        with torch.cuda.graph(graph, stream=side):
            step(fixed)

    def epoch() -> None:
        for chosen in torch.randperm(len(x), device=x.device).split(batch_size):
            if graphed and len(chosen) == batch_size:
                fixed.copy_(chosen)
                graph.replay()
            elif not graphed:  # the graph's peer is spared the short last batch
                step(chosen)

    return epoch


def our_epoch(weights: VaeWeights, x: Tensor, batch_size: int) -> Trainer:
    """With everything that a call of one epoch costs: checks, buffers and building the graph."""
    trainer = Trainer(TrainingState(weights), x, batch_size=batch_size, seed=0)
    assert sum(trainer.run(1)) == len(x)
    return trainer


def measure(mw: mixwell.Connection, device: torch.device, count: int, batch_size: int) -> Iterator[Row]:
    weights = VaeWeights.initial(*VAE_SIZES, seed=0, device=device)
    x = torch.rand(count, VAE_SIZES[0], device=device) ** 4
    bar = 4 if device.type == "cuda" and batch_size == BATCH_SIZE else None
    name = f"VAE epoch N {count:,} B {batch_size:,} {our_epoch(weights, x, batch_size).path}"
    ours = wall_seconds(lambda: our_epoch(weights, x, batch_size), device, 0.1)
    with torch_tf32(False):
        eager = wall_seconds(torch_epoch(weights, x, batch_size), device, 0.1)
        yield Row(name, ours, "eager PyTorch", eager, bar)
        if device.type == "cuda":
            graphed = wall_seconds(torch_epoch(weights, x, batch_size, graphed=True), device, 0.1)
            yield Row(name, ours, "PyTorch in a CUDA graph", graphed)

    vae, array = mw.create_vae(*VAE_SIZES, weights.state_dict()), x.cpu().numpy()
    data = mw.upload(array)
    for label, rows, row_bar in ("uploaded data", data, bar), ("sending the data too", array, None):
        fit = functools.partial(vae.fit, rows, epochs=1, batch_size=batch_size, progress=False)
        yield Row(
            f"  from a client, {label}", wall_seconds(fit, device, 0.1), "eager PyTorch", eager, row_bar
        )
    vae.delete()
    data.delete()


def rows(device: torch.device) -> Iterator[Row]:
    cases = [(4000, BATCH_SIZE)] + [(60_000, BATCH_SIZE), (60_000, 4096)] * (device.type == "cuda")
    with mixwell.connect(device=str(device)) as mw:
        for count, batch_size in cases:
            yield from measure(mw, device, count, batch_size)


if __name__ == "__main__":
    run_rows(__doc__, rows)
