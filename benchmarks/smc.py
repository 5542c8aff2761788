"""SMC against BlackJAX's and PyMC's, at equal error in the log evidence.

An error falls as the square root of the work, so the measure is time times mean squared error, over many
seeds. The truth comes from importance sampling around the posterior's peaks, in SciPy and PyTorch.
Its own error counts against both sides.
Compiling is left out on both sides. Ours is the whole call, on default settings. BlackJAX runs on the same
device, in the same precision, at the best of several settings. PyMC runs on the cores, on its defaults.
"""

import argparse
import logging
import os
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from scipy import optimize, special, stats

import mixwell as mx

# target_ess, moves at each temperature, and leapfrog steps in a move
BLACKJAX_SETTINGS = [(0.5, 10, 4), (0.9, 3, 4), (0.95, 1, 4)]
LOG_ROOT_2PI = 0.5 * float(np.log(2 * np.pi))


@dataclass(frozen=True)
class Case:
    """Every coordinate has a normal prior. `terms` takes an array library, a position and the data."""

    dim: int
    prior_scale: float
    terms: Callable
    data: dict[str, np.ndarray]
    modes: int = 1  # all alike, and far apart


def cases() -> dict[str, Case]:
    random = np.random.default_rng(0)

    def predictors(rows: int, width: int) -> np.ndarray:
        return random.normal(size=(rows, width)) + 0.7 * random.normal(size=(rows, 1))

    def linear(xp, q, x, y):
        return -0.5 * ((y - x @ q[1:]) * xp.exp(-q[0])) ** 2 - q[0] - LOG_ROOT_2PI

    def logistic(xp, q, x, y):
        return -xp.logaddexp(0 * y, (1 - 2 * y) * (x @ q))

    def mixture(xp, q, y):
        parts = [-0.5 * ((y - q[k]) * xp.exp(-q[3])) ** 2 for k in range(3)]
        return xp.logaddexp(xp.logaddexp(*parts[:2]), parts[2]) - q[3] - (LOG_ROOT_2PI + float(np.log(3)))

    wide, long = predictors(400, 24), predictors(2000, 12)
    successes = (long @ random.normal(0, 0.5, 12) > random.logistic(size=2000)).astype(float)
    return {
        "linear": Case(
            25, 2, linear, {"x": wide, "y": wide @ random.normal(size=24) + random.normal(size=400)}
        ),
        "logistic": Case(12, 3, logistic, {"x": long, "y": successes}),
        "mixture": Case(
            4, 3, mixture, {"y": random.choice([-2.0, 0.5, 3], 200) + 0.6 * random.normal(size=200)}, modes=6
        ),
    }


def true_evidence(case: Case) -> tuple[float, float]:
    """With its standard error."""
    device, draws = ("cuda", 1_000_000) if torch.cuda.is_available() else ("cpu", 200_000)
    data = {name: torch.tensor(x.reshape(len(x), -1), device=device) for name, x in case.data.items()}

    def log_density(q: np.ndarray) -> np.ndarray:
        """Of points in columns."""
        likelihood = case.terms(torch, torch.tensor(q, device=device), **data).sum(0).cpu().numpy()
        return stats.norm.logpdf(q, 0, case.prior_scale).sum(0) + likelihood

    starts = np.random.default_rng(0).normal(size=(case.modes, case.dim))
    peak = min(
        (optimize.minimize(lambda q: -log_density(q[:, None])[0], x) for x in starts), key=lambda x: x.fun
    )
    curvature = torch.autograd.functional.hessian(
        lambda q: -case.terms(torch, q[:, None], **data).sum(), torch.tensor(peak.x, device=device)
    )
    mean, covariance, random = peak.x, curvature.inverse().cpu().numpy(), np.random.default_rng(0)
    for count in draws // 10, draws // 10, draws:  # each round's weighted draws shape the next
        proposal = stats.multivariate_t(mean, covariance, df=50, seed=random)
        points = proposal.rvs(count)
        heights = np.concatenate([log_density(part.T) for part in np.split(points, count // 5000)])
        weights = special.softmax(log_weights := heights - proposal.logpdf(points))
        mean, covariance = weights @ points, np.cov(points.T, aweights=weights)
    return special.logsumexp(log_weights) + np.log(case.modes / draws), np.sqrt(weights @ weights - 1 / draws)


@dataclass(frozen=True)
class Runs:
    label: str
    seconds: float  # of one
    log_evidences: np.ndarray

    @classmethod
    def of(cls, label: str, run: Callable[[int], float], count: int) -> "Runs":
        run(count)  # compiles
        began = time.perf_counter()
        estimates = np.array([run(seed) for seed in range(count)])
        return cls(label, (time.perf_counter() - began) / count, estimates)

    def cost(self, truth: float) -> float:
        """The seconds to an error of 0.01."""
        return self.seconds * np.square(self.log_evidences - truth).mean() / 0.01**2

    def row(self, truth: float) -> str:
        bias, sd = self.log_evidences.mean() - truth, self.log_evidences.std(ddof=1)
        errors = f"bias {bias:7.4f}, sd {sd:.4f}"
        return f"  {self.label:24}{self.seconds:7.3f} s, {errors}: {self.cost(truth):8.2f} s to 0.01"


def run_ours(mw: mx.Connection, case: Case, count: int) -> tuple[Runs, mx.Posterior, np.ndarray]:
    """Also one result, and every stated error."""

    def log_prob(q, **data):
        return {
            "q": torch.distributions.Normal(0, case.prior_scale).log_prob(q),
            "y": case.terms(torch, q, **data),
        }

    model, errors = mx.Model(log_prob, {"q": mx.real(case.dim)}, case.data), []

    def run(seed: int) -> float:
        post = mw.sample(model, sampler=mx.SMC(), seed=seed, progress=False)
        errors.append(post.log_evidence_error)
        return post.log_evidence

    runs = Runs.of("Mixwell", run, count)
    return runs, mw.sample(model, sampler=mx.SMC(), seed=0, progress=False), np.array(errors[1:])


def run_blackjax(case: Case, count: int, particles: int, precision: str) -> Iterator[Runs]:
    """The metric is the particles' covariance, and the step size follows the acceptance rate."""
    import blackjax
    import jax
    import jax.numpy as jnp
    from blackjax.smc import extend_params, resampling

    jax.config.update("jax_enable_x64", precision == "float64")
    jax.config.update("jax_default_matmul_precision", "highest")
    data = {name: jnp.asarray(values) for name, values in case.data.items()}

    def anneal(key, target_ess, moves, steps):
        def temperature(now):
            state, step_size, log_evidence, key = now
            settings = {
                "step_size": step_size,
                "inverse_mass_matrix": jnp.cov(state.particles.T, aweights=state.weights),
                "num_integration_steps": steps,
            }
            smc = blackjax.adaptive_tempered_smc(
                lambda q: -0.5 * jnp.sum((q / case.prior_scale) ** 2),
                lambda q: case.terms(jnp, q, **data).sum(),
                blackjax.hmc.build_kernel(),
                blackjax.hmc.init,
                extend_params(settings),
                resampling.systematic,
                target_ess,
                num_mcmc_steps=moves,
            )
            key, own = jax.random.split(key)
            state, info = smc.step(own, state)
            step_size *= jnp.exp(info.update_info.acceptance_rate.mean() - 0.8)
            return state, step_size, log_evidence + info.log_likelihood_increment, key

        key, own = jax.random.split(key)
        state = blackjax.tempered_smc.init(case.prior_scale * jax.random.normal(own, (particles, case.dim)))
        start = state, jnp.asarray(0.5 * case.dim**-0.25), jnp.zeros(()), key
        return jax.lax.while_loop(lambda now: now[0].tempering_param < 1, temperature, start)[2]

    compiled = jax.jit(anneal, static_argnums=(1, 2, 3))
    for settings in BLACKJAX_SETTINGS:

        def run(seed: int, settings: tuple = settings) -> float:
            return float(compiled(jax.random.key(seed), *settings))

        yield Runs.of(f"BlackJAX {settings}", run, count)


def run_pymc(case: Case, count: int) -> Runs:
    """Its chains are independent runs, made side by side. A tiny run's time stands for its compiling."""
    import pymc as pm
    import pytensor.tensor as pt

    logging.getLogger("pymc").setLevel(logging.ERROR)
    options = {"chains": count, "cores": len(os.sched_getaffinity(0)), "progressbar": False}
    with pm.Model():
        pm.Potential("y", case.terms(pt, pm.Normal("q", 0, case.prior_scale, shape=case.dim), **case.data))
        seconds = []
        for draws in 3 * case.dim, 3 * case.dim, 2000:
            began = time.perf_counter()
            trace = pm.sample_smc(draws, **options, compute_convergence_checks=False, random_seed=1)
            seconds.append(time.perf_counter() - began)
    # Only a chain's last stage has a value. The array's shape depends on the chains' numbers of stages.
    stages = np.hstack(list(trace.sample_stats["log_marginal_likelihood"].values.ravel())).astype(float)
    estimates = stages[np.isfinite(stages)]
    assert len(estimates) == count
    return Runs("pm.sample_smc", (seconds[2] - seconds[1]) / count, estimates)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--models", nargs="+", choices=cases(), default=list(cases()))
    parser.add_argument("--peers", nargs="*", choices=["blackjax", "pymc"], default=["blackjax", "pymc"])
    parser.add_argument("--seeds", type=int, default=50)
    parser.add_argument("--peer-seeds", type=int, default=20)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    with mx.connect(device=options.device) as mw:
        print(mw.info().device)
        for name in options.models:
            case = cases()[name]
            ours, post, errors = run_ours(mw, case, options.seeds)
            truth, error = true_evidence(case)
            covered = (np.abs(ours.log_evidences - truth) < 2 * np.hypot(errors, error)).mean()
            print(
                f"{name}: {truth:.4f} ± {error:.4f}; {post.precision} {post.path}; covered in {covered:.0%}"
            )
            print(ours.row(truth), flush=True)
            peers = []
            if "blackjax" in options.peers:
                particles = post.num_chains * post.num_draws
                peers.append(run_blackjax(case, options.peer_seeds, particles, post.precision))
            if "pymc" in options.peers:
                peers.append([run_pymc(case, options.peer_seeds)])
            for runs in (runs for peer in peers for runs in peer):
                print(f"{runs.row(truth)}, {runs.cost(truth) / ours.cost(truth):.1f}x", flush=True)


if __name__ == "__main__":
    main()
