"""Draws from a prior, and simulation-based calibration, which fits a batch of simulated data sets."""

import contextlib
import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixwell.calibration import Calibration
from mixwell.calls.gmm import GMM
from mixwell.calls.sample_batch import SampleBatchCalls
from mixwell.calls.samplers import Sampler
from mixwell.errors import InvalidArgumentError, MixwellError, MixwellWarning, ModelError
from mixwell.modeling.simulation import Arrays, Fitted, Simulated, Simulator
from mixwell.modeling.simulators import simulator_of
from mixwell.modeling.targets import Mixture, Target
from mixwell.posterior import Posterior
from mixwell.prediction import Simulation
from mixwell.wire.arguments import Seed, as_count, as_seed
from mixwell.wire.keywords import hinting

_FEWEST_SETS = 20
_FEWEST_DRAWS, _MOST_DRAWS = 19, 99  # of each fit, among which the truth is ranked
_ESS_QUANTILE = 0.05
_TIE = 2e-7  # values this close, relatively, differ by float32's rounding


class SimulationCalls(SampleBatchCalls):
    @hinting
    def sample_prior(self, target: Target, draws: int = 1000, seed: Seed = None) -> Simulation:
        """Independent draws of the latent, deterministic and observed variables, made on the client."""
        draws, seed = as_count("draws", draws), as_seed(seed)
        return Simulation(_simulator("target", target).prior(draws, seed), 1, seed)

    @hinting
    def calibrate(
        self,
        target: Target,
        n: int = 200,
        seed: Seed = None,
        *,
        simulate_from: Target | None = None,
        sampler: Sampler | None = None,
        chains: int | None = None,
        draws: int | None = None,
        warmup: int | None = None,
        precision: str = "auto",
        progress: bool | None = None,
    ) -> Calibration:
        """Simulate `n` data sets from the prior, fit them as one batch, and test the ranks of the truths.

        A right sampler on a right model fails at most 1% of the time. `simulate_from` is another model
        with the same variables, to simulate from. The other settings are those of `submit_sample_batch`.
        """
        n, seed = as_count("n", n, _FEWEST_SETS), as_seed(seed)
        random = np.random.default_rng(seed)
        simulator = _simulator("target", target)
        truth = _simulate_sets("target", simulator, n, as_seed(random))
        if simulate_from is not None:
            own, source = truth, _simulator("simulate_from", simulate_from)
            truth = _simulate_sets("simulate_from", source, n, as_seed(random))
            _require_same_variables(own, truth)
        sets = [{name: np.array(x[number]) for name, x in truth.observed.items()} for number in range(n)]
        job = self.submit_sample_batch(
            simulator.with_observations(sets), chains, draws, warmup, sampler, list(truth.latent),
            as_seed(random), precision=precision,
        )  # fmt: skip
        try:
            with warnings.catch_warnings(action="ignore", category=MixwellWarning):  # the result lists them
                results = job.result(progress=progress)
        finally:
            with contextlib.suppress(MixwellError):
                job.delete()
        failures = {number: x for number, x in enumerate(results) if isinstance(x, MixwellError)}
        fits = {number: x for number, x in enumerate(results) if isinstance(x, Posterior)}
        if not fits:
            raise type(failures[0])(f"none of the {n:,} simulated data sets could be fitted: {failures[0]}")
        kept = _draws_to_keep(list(fits.values()))
        masks, each = simulator.masks(), []
        for at, fit in fits.items():
            latent = {name: x[at] for name, x in truth.latent.items()}
            each.append(_ranks(simulator, fit, latent, sets[at], masks, kept, random))
        ranks = {name: np.stack([own[name] for own in each]) for name in each[0]}
        return Calibration(ranks, kept, failures, truth.warnings + _notes(fits, kept), seed)


def _simulator(name: str, target: Target) -> Simulator:
    if isinstance(target, GMM):
        target = Mixture(target.weights, target.means, target.covariances, target.covariance_type)
    if simulator := simulator_of(name, target):
        return simulator
    raise InvalidArgumentError(
        f"{name} is only a log density, which does not say how to draw from its prior or its likelihood; "
        "write the model in PyMC or NumPyro, or as a Regression"
    )


def _simulate_sets(name: str, simulator: Simulator, n: int, seed: int) -> Simulated:
    simulated = simulator.prior(n, seed)
    if not simulated.observed:
        raise InvalidArgumentError(
            f"{name} has no observed variable, so there are no data to simulate; give it observations, "
            "of which only the shape matters"
        )
    if simulated.ignored:
        raise ModelError(
            f"a simulation of {name} ignores {simulated.ignored[0]}, so the fits would be of another model; "
            "write it with distributions alone"
        )
    return simulated


def _require_same_variables(own: Simulated, other: Simulated) -> None:
    for kind in "latent", "observed":
        fitted, simulated = (
            {name: x.shape[1:] for name, x in getattr(s, kind).items()} for s in (own, other)
        )
        if fitted != simulated:
            raise InvalidArgumentError(
                f"simulate_from has the {kind} variables {simulated}, and target has {fitted}; give both "
                "the same names and shapes"
            )


def _draws_to_keep(fits: list[Posterior]) -> int:
    """Ranks are uniform only among independent draws, so nearly all fits need this many effective ones."""
    effective = np.quantile(np.nan_to_num([fit.min_ess for fit in fits]), _ESS_QUANTILE)
    return min(int(np.clip(effective, _FEWEST_DRAWS, _MOST_DRAWS)), fits[0].num_chains * fits[0].num_draws)


def _ranks(
    simulator: Simulator,
    fit: Posterior,
    truth: Arrays,
    observed: Arrays,
    masks: Arrays,
    kept: int,
    random: np.random.Generator,
) -> Arrays:
    """Of each latent, and of each observed variable's distance from a prediction.

    A sampler that ignored the data would rank the latents uniformly. It would not rank that distance so.
    Masked observations are left out of it: the fit never saw them, so they lie nearer to the truth.
    """
    total, pooled = fit.num_chains * fit.num_draws, fit.pooled()
    chosen = np.arange(1, kept + 1) * total // kept - 1
    values = {name: np.concatenate([x[None], pooled[name][chosen]]) for name, x in truth.items()}
    fitted = Fitted({name: x[None] for name, x in values.items()}, 1 + kept, observed)
    for name, x in simulator.predict(fitted, as_seed(random)).observed.items():
        distances = np.abs(np.subtract(x, observed[name], dtype=np.float64))
        distances = np.where(masks.get(name, True), distances, 0)
        values[f"misfit({name})"] = distances.reshape(1 + kept, -1).sum(1)
    return {name: _rank(x[0], x[1:], random) for name, x in values.items()}


def _rank(truth: NDArray[Any], draws: NDArray[Any], random: np.random.Generator) -> NDArray[Any]:
    """The truth takes a random place among the draws that equal it."""
    tied = np.isclose(draws, truth, rtol=_TIE, atol=0)
    return np.asarray(((draws < truth) & ~tied).sum(0) + random.integers(tied.sum(0) + 1))


def _notes(fits: dict[int, Posterior], kept: int) -> list[str]:
    notes = []
    if (slow := sum(not fit.min_ess >= kept for fit in fits.values())) > _ESS_QUANTILE * len(fits) + 1:
        notes.append(
            f"{slow:,} of {len(fits):,} fits have fewer than {kept} effective draws, which alone piles ranks "
            "up at both ends. Raise draws."
        )
    if warned := [number for number, fit in fits.items() if fit.warnings]:
        notes.append(
            f"{len(warned):,} of {len(fits):,} fits list warnings. Set {warned[0]}: "
            f"{fits[warned[0]].warnings[0]}"
        )
    return notes
