"""EM against scikit-learn and batched PyTorch: iterations, whole batches, the CPU, and scale."""

import argparse
import os
import time
import warnings
from collections.abc import Callable, Iterator

os.environ["SCIPY_ARRAY_API"] = "1"  # scikit-learn needs it before its import, to run on CUDA

import numpy as np
import sklearn
import torch
from sklearn.mixture import BayesianGaussianMixture, GaussianMixture
from threadpoolctl import threadpool_limits

import mixwell as mx
from benchmarks.timing import Row, wall_seconds
from mixwell_kernels import Mixture, em_step
from mixwell_kernels.mixture.engine import Engine, Rule
from mixwell_kernels.mixture.fitting import fit
from mixwell_kernels.mixture.layout import Records
from mixwell_kernels.mixture.options import FitOptions
from mixwell_kernels.mixture.rows import Rows, Stack
from mixwell_kernels.runtime import backend_for, select_device

REG_COVAR = 1e-6


def clusters(
    sets: int, rows: int, dim: int, count: int, device: torch.device, spread: float = 1.0
) -> torch.Tensor:
    """Float32 data sets of unit-variance clusters whose centres are drawn from N(0, spread^2 I)."""
    generator = torch.Generator(device).manual_seed(0)
    centres = spread * torch.randn(sets, count, dim, generator=generator, device=device)
    x = torch.randn(sets, rows, dim, generator=generator, device=device)
    for piece in x.split(1 << 20, 1):
        labels = torch.randint(count, (sets, piece.shape[1], 1), generator=generator, device=device)
        piece += centres.take_along_dim(labels, 1)
    return x


def start(x: torch.Tensor, count: int, kind: str) -> Mixture:
    dim = x.shape[1]
    covariances = torch.eye(dim).repeat(count, 1, 1) if kind == "full" else torch.ones(count, dim)
    return Mixture.of(torch.full((count,), 1 / count), 0.1 * x[:count], covariances, kind)


def once(function: Callable[[], object], device: torch.device) -> float:
    begin = time.perf_counter()
    function()
    backend_for(device).synchronize()
    return time.perf_counter() - begin


def per_iteration(run: Callable[[int], object], device: torch.device, extra: int = 10) -> float:
    """The time that each further iteration adds to a run, which leaves out both sides' set-up."""
    run(1)
    short, long = (min(once(lambda n=n: run(n), device) for _ in range(3)) for n in (1, 1 + extra))
    return (long - short) / extra


def our_iteration(sets: torch.Tensor, mixture: Mixture) -> float:
    stack = Stack.of([Rows(x, None, len(x), len(x)) for x in sets], sets.device)

    def run(iterations: int) -> None:
        records = Records.of(mixture, len(sets), sets.device)
        engine = Engine(records, stack, np.arange(len(sets)), Rule(iterations, 0.0, REG_COVAR))
        engine.run()
        assert not engine.wide.any(), "the peers run in float32"

    return per_iteration(run, sets.device, 20)


def peer_model(x: torch.Tensor, mixture: Mixture, steps: int) -> GaussianMixture:
    """scikit-learn from the same start, whose covariances are identities and so their own inverses."""
    tensors = [tensor.to(x) for tensor in (mixture.weights, mixture.means, mixture.covariances)]
    weights, means, precisions = tensors if x.is_cuda else [tensor.numpy() for tensor in tensors]
    return GaussianMixture(
        mixture.components,
        covariance_type=mixture.covariance_type,
        max_iter=steps,
        tol=0,
        reg_covar=REG_COVAR,
        init_params="random",
        weights_init=weights,
        means_init=means,
        precisions_init=precisions,
    )


def sklearn_iteration(x: torch.Tensor, mixture: Mixture) -> float:
    def run(steps: int) -> None:
        with sklearn.config_context(array_api_dispatch=x.is_cuda):
            peer_model(x, mixture, steps).fit(x if x.is_cuda else x.numpy())

    return per_iteration(run, x.device)


def torch_step(
    x: torch.Tensor, means: torch.Tensor, covariances: torch.Tensor, log_weights: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    """One iteration of a batch of fits in batched matrix products. `x` is (fits, rows, dim)."""
    factors = torch.linalg.cholesky_ex(covariances).L
    identity = torch.eye(x.shape[2], device=x.device)
    whiteners = torch.linalg.solve_triangular(factors, identity.expand_as(factors), upper=False)
    offsets = x[:, None] - means[:, :, None]
    peaks = log_weights + whiteners.diagonal(dim1=2, dim2=3).log().sum(2)
    shares = (peaks[..., None] - 0.5 * (offsets @ whiteners.mT).square().sum(3)).softmax(1)
    counts = shares.sum(2, keepdim=True)
    return shares @ x / counts, (shares[..., None] * offsets).mT @ offsets / counts[..., None], counts.log()


def iterations(device: torch.device) -> Iterator[Row]:
    on_gpu = device.type == "cuda"
    rows, fits = (1_000_000, 4096) if on_gpu else (20_000, 32)
    for dim, count, kind, bar in (16, 32, "full", 20), (64, 16, "full", 8), (64, 64, "diag", 3):
        x = clusters(1, rows, dim, count, device)[0]
        mixture, name = start(x, count, kind), f"N {rows:,} D {dim} K {count} {kind}"
        peer = f"scikit-learn on {device.type}", sklearn_iteration(x, mixture), bar if on_gpu else None
        yield Row(f"EM iteration, {name}", our_iteration(x[None], mixture), *peer)
        if kind == "full":
            tensors = [t.to(x) for t in (mixture.means, mixture.covariances, mixture.weights.log())]
            yield Row(
                f"em_step call, {name}", wall_seconds(lambda t=(x, *tensors): em_step(*t), device), *peer
            )

    sets = clusters(fits, 2048, 8, 5, device)
    mixture = start(sets[0], 5, "full")
    tensors = [t.to(sets) for t in (mixture.means, mixture.covariances, mixture.weights.log())]
    batched = [tensor.expand(fits, *tensor.shape).contiguous() for tensor in tensors]
    yield Row(
        f"EM iteration, {fits:,} x N 2,048 D 8 K 5",
        our_iteration(sets, mixture),
        "batched PyTorch",
        wall_seconds(lambda: torch_step(sets, *batched), device, 0.1),
        15 if on_gpu else None,
    )
    yield Row(
        "em_step call, N 2,048 D 8 K 5",
        wall_seconds(lambda: em_step(sets[0], *tensors), device),
        "eager PyTorch",
        wall_seconds(lambda: torch_step(sets[:1], *(tensor[:1] for tensor in batched)), device),
    )


def batch(device: torch.device, peer_fits: int = 48) -> Iterator[Row | str]:
    """From arrays on the client to fits on the client. The peer's loop is timed on the first few."""
    fits = 4096 if device.type == "cuda" else peer_fits
    sets = list(clusters(fits, 2048, 8, 5, device).cpu().numpy())
    with mx.connect(device=str(device)) as mw:
        mw.submit_gmm_batch(sets, 5, seed=0).result()  # compiles, for the few fits in float64 too
        for label, ours, theirs in (
            ("one start, tol 1e-6", {"n_init": 1, "tol": 1e-6}, {"tol": 1e-6, "max_iter": 1000}),
            ("each side's defaults", {}, {}),
        ):
            begin = time.perf_counter()
            found = mw.submit_gmm_batch(sets, 5, seed=0, **ours).result()
            seconds = time.perf_counter() - begin
            with threadpool_limits(1):
                GaussianMixture(5).fit(sets[0])
                begin = time.perf_counter()
                models = [GaussianMixture(5, random_state=0, **theirs).fit(x) for x in sets[:peer_fits]]
                peer_seconds = (time.perf_counter() - begin) * fits / peer_fits
            bar = (50 if ours else 60) if device.type == "cuda" else 1
            yield Row(f"{fits:,} fits, {label}", seconds, "scikit-learn, one core", peer_seconds, bar)
            gains = [
                f.log_likelihood / len(x) - m.score(x) for f, m, x in zip(found, models, sets, strict=False)
            ]
            yield (
                f"  gain in log-likelihood per row, first {peer_fits} fits: mean {np.mean(gains):+.2e}, "
                f"least {min(gains):+.2e}; {sum(f.converged for f in found):,} converged, "
                f"{sum(f.precision == 'float64' for f in found):,} in float64"
            )


def step_call(device: torch.device) -> Iterator[Row]:
    """`gmm.step` through the client, on rows that were uploaded beforehand."""
    on_gpu = device.type == "cuda"
    x = clusters(1, 1_000_000 if on_gpu else 20_000, 16, 32, device)[0]
    mixture = start(x, 32, "full")
    with mx.connect(device=str(device)) as mw:
        rows, gmm = mw.upload(x.cpu()), mw.create_gmm(mixture.weights, mixture.means, mixture.covariances)
        seconds = wall_seconds(lambda: gmm.step(rows, reg_covar=REG_COVAR), torch.device("cpu"))
    peer = f"scikit-learn on {device.type}", sklearn_iteration(x, mixture), 15 if on_gpu else None
    yield Row(f"gmm.step, N {len(x):,} D 16 K 32", seconds, *peer)


def bayesian(device: torch.device) -> Iterator[Row | str]:
    """Whole fits through the estimators, each with one start of its own and the same number of iterations.

    scikit-learn's Bayesian mixture runs only on the cores.
    """
    on_gpu = device.type == "cuda"
    x = clusters(1, 1_000_000 if on_gpu else 50_000, 8, 10, device, spread=2)[0].cpu().numpy()
    settings = {"n_components": 16, "max_iter": 10, "tol": 0, "n_init": 1, "random_state": 0}
    peer = BayesianGaussianMixture(**settings, init_params="k-means++")
    with mx.connect(device=str(device)) as mw:
        ours = mx.BayesianGaussianMixture(**settings, server=mw).fit(x)  # compiles
        seconds, peer_seconds = (once(lambda model=model: model.fit(x), device) for model in (ours, peer))
        name = f"Bayesian fit, N {len(x):,} D 8 K 16, 10 iterations"
        yield Row(name, seconds, "scikit-learn on the cores", peer_seconds, 30 if on_gpu else None)
        yield f"  mean score {ours.score(x[:50_000]):.3f}; scikit-learn's {peer.score(x[:50_000]):.3f}"


def cpu_fit(device: torch.device, rows: int = 100_000, steps: int = 5) -> Iterator[Row]:
    """Whole fits on all cores, with the same start and the same number of iterations."""
    cpu = torch.device("cpu")
    for dim, count, dtype in (16, 32, torch.float32), (64, 8, torch.float64):
        x = clusters(1, rows, dim, count, cpu)[0].to(dtype)
        mixture = start(x, count, "full")
        options = FitOptions((count,), max_iter=steps, tol=0, reg_covar=REG_COVAR, init=mixture)
        model = peer_model(x, mixture, steps)
        ours = fit(Rows.of(x), options, cpu)
        seconds = once(lambda x=x, options=options: fit(Rows.of(x), options, cpu), cpu)
        peer_seconds = once(lambda x=x, model=model: model.fit(x.numpy()), cpu)
        np.testing.assert_allclose(ours.mixture.weights.sort().values, np.sort(model.weights_), atol=1e-3)
        name = f"CPU fit, N {rows:,} D {dim} K {count} {str(dtype).removeprefix('torch.')}"
        yield Row(name, seconds, f"scikit-learn, {backend_for(cpu).processors} cores", peer_seconds, 2)


def scale(device: torch.device) -> Iterator[str]:
    """Fits of D 16, K 32 from the default starts, with their peak memory."""
    on_gpu = device.type == "cuda"
    everything = clusters(1, 100_000_000 if on_gpu else 100_000, 16, 32, device, spread=2)[0]
    options = FitOptions((32,), max_iter=40)
    fit(Rows.of(everything[:1000]), options, device)  # compiles
    for rows in len(everything) // 100, len(everything) // 10, len(everything):
        x = everything[:rows]
        if on_gpu:
            torch.cuda.reset_peak_memory_stats(device)
        begin = time.perf_counter()
        found = fit(Rows.of(x), options, device)
        line = f"N {rows:,}: fit {time.perf_counter() - begin:.2f} s, {found.iterations} iterations"
        line += "" if found.converged else " (the cap)"
        if on_gpu:
            working = torch.cuda.max_memory_allocated(device) - everything.nbytes
            line += f", peak memory {1 + working / x.nbytes:.3f}x the data"
        stack = Stack.of([Rows.of(x)], device)

        def run(steps: int, stack: Stack = stack, mixture: Mixture = found.mixture) -> None:
            Engine(Records.of(mixture, 1, device), stack, np.arange(1), Rule(steps)).run()

        seconds = per_iteration(run, device, 2)
        yield f"{line}; an iteration takes {seconds * 1e3:.2f} ms, {seconds / rows * 1e9:.3f} ns a row"


PARTS = {
    "iterations": iterations,
    "batch": batch,
    "step": step_call,
    "bayesian": bayesian,
    "cpu": cpu_fit,
    "scale": scale,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    arguments = parser.parse_args()
    device = select_device(arguments.device)
    warnings.simplefilter("ignore")  # runs of a fixed length do not converge
    print(backend_for(device).name, "and scikit-learn", sklearn.__version__)
    for part in arguments.parts:
        for row in PARTS[part](device):
            print(row, flush=True)


if __name__ == "__main__":
    main()
