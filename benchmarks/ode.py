"""Models with differential equations against CmdStan and NumPyro, in smallest ESS per second.

Mixwell's time runs from the call of `sample` until the draws are in this process, with its whole warm-up.
Compiling is left out on all sides, and all solve with Dormand-Prince to 1e-6.

A peer's whole run would take up to half an hour, so three shortcuts are taken, and each favours it. Its chain
starts in the posterior with a tuned step size and diagonal metric, and has no warm-up. That one chain's
rate is multiplied by the number of cores. If it makes too few draws to judge, all count as independent.
"""

import argparse
import os
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpyro.diagnostics import effective_sample_size
from scipy import optimize, stats

import mixwell as mx
from benchmarks.ode_models import MODELS, simulate
from benchmarks.ode_peer import Chain, Tuned, build_stan, run_cmdstan, run_numpyro

BAR = 100
MANY_CHAINS = {"lotka_volterra": 4096, "sir": 4096}  # that fill a card; the default ones do so for "dosing"
JUDGED_CHAINS = 16  # the ESS of more is scaled up from these
FEWEST_JUDGED_DRAWS = 200
SIDE_BY_SIDE_CORES = 12  # with fewer, the peers take turns, after Mixwell


def least_ess(draws: np.ndarray) -> float:
    """Of draws shaped (chains, draws, dim)."""
    return effective_sample_size(draws[:JUDGED_CHAINS].astype(float)).min() * max(
        1, len(draws) / JUDGED_CHAINS
    )


def sample(
    mw: mx.Connection, target, chains: int | None, **settings
) -> tuple[np.ndarray, float, mx.Posterior]:
    began = time.perf_counter()
    post = mw.sample(target, chains, seed=1, progress=False, **settings)
    parts = [post[name] for name in target.layout]
    seconds = time.perf_counter() - began
    return np.concatenate([x.reshape(*x.shape[:2], -1) for x in parts], 2), seconds, post


def tuned(mw: mx.Connection, target, draws: np.ndarray) -> Tuned:
    """At its step size, 80% of leapfrog paths are accepted under the posterior's mean curvature."""
    points = draws.reshape(-1, draws.shape[2]).astype(float)
    points = points[:: max(1, len(points) // 4000)]
    slopes = mw.log_density(target, points)[1] * points.std(0)
    curvatures = np.linalg.eigvalsh(np.cov(slopes.T))

    def acceptance(step: float) -> float:
        squares = step**2 * curvatures
        return 2 * stats.norm.cdf(-np.sqrt((squares**2 / (64 - 16 * squares)).sum() / 2))

    step_size = optimize.brentq(lambda step: acceptance(step) - 0.8, 0, 1.999 / np.sqrt(curvatures.max()))
    return Tuned(target.layout, points[-1], points.var(0), step_size)


def report_peer(tool: str, chain: Chain, ours: np.ndarray, cores: int) -> float:
    """Returns its rate on all cores. Its means are compared with Mixwell's."""
    count, line = len(chain.draws), f"  {tool:8}"
    ess = least_ess(chain.draws[None]) if count >= FEWEST_JUDGED_DRAWS else count
    line += f"{cores:5} cores   {(rate := cores * ess / chain.seconds):12,.1f}/s  {count:,} draws, "
    line += f"{1e6 * chain.seconds / chain.gradients:,.0f} us a gradient, acceptance {chain.acceptance:.2f}, "
    if count < FEWEST_JUDGED_DRAWS:
        print(line + "all counted as independent")
    else:
        errors = ours.std((0, 1)) * np.sqrt(1 / ess + 1 / least_ess(ours))
        distances = np.abs(chain.draws.mean(0) - ours.mean((0, 1), float)) / errors
        print(line + f"means up to {distances.max():.1f} errors apart")
    return rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--stan", type=Path, default=Path("build/stan"), help="the compiled Stan programs")
    parser.add_argument(
        "--build-stan", type=Path, metavar="CMDSTAN", help="only compile them, with this CmdStan"
    )
    parser.add_argument("--seconds", type=float, default=10, help="for which each peer samples")
    options = parser.parse_args()
    if options.build_stan:
        return build_stan(options.build_stan, options.stan)
    if missing := [name for name in options.models if not (options.stan / name).exists()]:
        parser.error(f"{options.stan} has no program {missing[0]}; make it with --build-stan")
    warnings.simplefilter("ignore", mx.MixwellWarning)
    cores = len(os.sched_getaffinity(0))
    side_by_side = cores >= SIDE_BY_SIDE_CORES
    with mx.connect(device=options.device) as mw, ThreadPoolExecutor(9 if side_by_side else 1) as pool:
        print(device := mw.info().device)
        many = MANY_CHAINS if "NVIDIA" in device else {}
        targets = {name: mx.from_numpyro(MODELS[name], **simulate(name)) for name in options.models}

        def prepare(name: str):
            """Compiles, and starts the peers."""
            settings = tuned(mw, targets[name], sample(mw, targets[name], None, warmup=400, draws=400)[0])
            peers = {
                "cmdstan": pool.submit(run_cmdstan, name, settings, options.seconds, options.stan),
                "numpyro": pool.submit(run_numpyro, name, settings, options.seconds),
            }
            if name in many:
                sample(mw, targets[name], many[name], warmup=100, draws=10)
            return peers

        peers = dict(zip(targets, pool.map(prepare, targets), strict=True))
        if not side_by_side:
            pool.shutdown()
        ours: dict[str, list[float]] = {name: [] for name in targets}
        draws = {}
        for name, target in targets.items():
            for chains in None, *[many.get(name)] * (name in many):
                draws[name], seconds, post = sample(mw, target, chains)
                ours[name].append(least_ess(draws[name]) / seconds)
                print(
                    f"{name:15}{len(draws[name]):5} chains {ours[name][-1]:12,.0f}/s in {seconds:.2f} s, "
                    f"{post.precision}, {post.stats['n_steps'].mean():.0f} steps a draw, {post.divergences} "
                    f"divergences, R-hat {post.summary()['r_hat'].max():.3f}",
                    flush=True,
                )
        for name in targets:
            print(name)
            best = max(report_peer(tool, x.result(), draws[name], cores) for tool, x in peers[name].items())
            for rate, chains in zip(ours[name], ("default", many.get(name)), strict=False):
                verdict = "met" if rate >= BAR * best else "MISSED"
                print(
                    f"  Mixwell with {chains} chains: {rate / best:,.1f}x; bar {BAR}x {verdict}", flush=True
                )


if __name__ == "__main__":
    main()
