"""Finds a target's simulator. Those of the built-in targets are here, in NumPy."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixwell.errors import InvalidArgumentError
from mixwell.modeling.regression import RegressionGraph
from mixwell.modeling.simulation import Arrays, Fitted, Simulated, Simulator
from mixwell.modeling.targets import Gaussian, Mixture, Regression, Target, as_target
from mixwell.wire.arguments import as_array

_LARGEST_LOG_RATE = 41.0  # NumPy's Poisson sampler stops a little above this


def simulator_of(name: str, target: Target) -> Simulator | None:
    """None for a target that is only a density. `name` is that of the argument."""
    if isinstance(target, Regression):
        return _RegressionSimulator(target)
    if isinstance(target, Gaussian):
        mean = _finite("mean", target.mean, 1)
        cov = np.ones(len(mean)) if target.cov is None else _finite("cov", target.cov)
        return _MixtureSimulator.of(np.ones(1), mean[None], cov[None], "full" if cov.ndim == 2 else "diag")
    if isinstance(target, Mixture):
        weights, means = _finite("weights", target.weights, 1), _finite("means", target.means, 2)
        covariances = _finite("covariances", target.covariances)
        return _MixtureSimulator.of(weights, means, covariances, target.covariance_type)
    return as_target(name, target)._simulator()


def _finite(name: str, value: Any, axes: int | None = None) -> NDArray[np.float64]:
    array = as_array(name, value).astype(np.float64, copy=False)
    if axes not in (None, array.ndim) or not array.size:
        raise InvalidArgumentError(
            f"{name} has shape {array.shape}; it must have {axes or 'some'} axes, and not be empty"
        )
    if not np.isfinite(array).all():
        cell = np.argwhere(~np.isfinite(array))[0].tolist()
        raise InvalidArgumentError(
            f"{name}{cell} is {array[tuple(cell)]:g}; drop or fill values that are not finite"
        )
    return array


class _RegressionSimulator(Simulator):
    """It never reads `y`, so that new rows need only `X`."""

    def __init__(self, target: Regression) -> None:
        self._target, self._x = target, _finite("X", target.X, 2)
        self._family, self._prior_scale, self._sigma_scale = RegressionGraph(target)._settings()

    def prior(self, count: int, seed: int) -> Simulated:
        random = np.random.default_rng(seed)
        latent = {"beta": random.normal(0, self._prior_scale, (count, self._x.shape[1]))}
        if self._family == "normal":
            latent["sigma"] = np.abs(random.normal(0, self._sigma_scale, count))
        y, warnings = self._outcomes(latent, random)
        return Simulated(latent, {}, {"y": y}, warnings=warnings)

    def predict(self, fitted: Fitted, seed: int) -> Simulated:
        if "beta" in fitted.draws and (columns := fitted.draws["beta"].shape[2:]) != self._x.shape[1:]:
            raise InvalidArgumentError(
                f"X has shape {self._x.shape}, but beta was fitted with {columns}; give X the same columns"
            )
        shapes = {"beta": self._x.shape[1:]} | ({"sigma": ()} if self._family == "normal" else {})
        y, warnings = self._outcomes(fitted.parameters(shapes), np.random.default_rng(seed))
        return Simulated({}, {}, {"y": y}, warnings=warnings)

    def _outcomes(self, latent: Arrays, random: np.random.Generator) -> tuple[NDArray[Any], list[str]]:
        predictor = latent["beta"] @ self._x.T
        if self._family == "normal":
            return random.normal(predictor, latent["sigma"][:, None]), []
        if self._family == "bernoulli":
            return (random.logistic(size=predictor.shape) < predictor).astype(np.int64), []
        counts = random.poisson(np.exp(np.minimum(predictor, _LARGEST_LOG_RATE)))
        if not (capped := int((predictor > _LARGEST_LOG_RATE).sum())):
            return counts, []
        return counts, [
            f"{capped:,} Poisson rates were cut to exp({_LARGEST_LOG_RATE:g}), so that their counts fit in "
            "64 bits. Scale the columns of X, or lower prior_scale."
        ]

    def with_observations(self, sets: list[Arrays]) -> list[Any]:
        return [self._target.with_data(y=each["y"]) for each in sets]


@dataclass(frozen=True)
class _MixtureSimulator(Simulator):
    weights: NDArray[np.float64]
    means: NDArray[np.float64]
    scales: NDArray[np.float64]  # for each component, a Cholesky factor or a vector of standard deviations

    @classmethod
    def of(cls, weights: Any, means: Any, covariances: Any, kind: str) -> "_MixtureSimulator":
        k, d = means.shape
        shapes = {"full": (k, d, d), "tied": (d, d), "diag": (k, d), "spherical": (k,)}
        if kind not in shapes:
            raise InvalidArgumentError(f"covariance_type is {kind!r}; use one of {list(shapes)}")
        if weights.shape != (k,) or weights.min() < 0 or not weights.sum():
            raise InvalidArgumentError(f"weights must be {k} numbers, none negative and not all 0")
        if covariances.shape != shapes[kind]:
            raise InvalidArgumentError(
                f"the covariances do not fit {k} means of {d} coordinates; as {kind!r}, give {shapes[kind]}"
            )
        invalid = InvalidArgumentError("a covariance is not symmetric and positive definite; correct it")
        if kind in ("diag", "spherical"):
            if covariances.min() <= 0:
                raise invalid
            return cls(weights, means, np.sqrt(covariances).reshape(k, -1))
        if np.abs(covariances - covariances.swapaxes(-1, -2)).max() > 1e-5 * np.abs(covariances).max():
            raise invalid
        try:
            return cls(weights, means, np.broadcast_to(np.linalg.cholesky(covariances), (k, d, d)))
        except np.linalg.LinAlgError:
            raise invalid from None

    def prior(self, count: int, seed: int) -> Simulated:
        random = np.random.default_rng(seed)
        components = random.choice(len(self.weights), count, p=self.weights / self.weights.sum())
        x = random.standard_normal((count, self.means.shape[1]))
        for component, (mean, scale) in enumerate(zip(self.means, self.scales, strict=True)):
            own = components == component
            x[own] = mean + (x[own] @ scale.T if scale.ndim == 2 else x[own] * scale)
        return Simulated({"x": x}, {}, {})

    def predict(self, fitted: Fitted, seed: int) -> Simulated:
        return Simulated({}, {}, {})

    def with_observations(self, sets: list[Arrays]) -> list[Any]:
        raise InvalidArgumentError("target is a Gaussian or a Mixture, which observes nothing; pass a model")
