"""Ranks models by their leave-one-out estimates."""

import contextlib
import itertools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from mixwell.errors import InvalidArgumentError, MixwellError, emit
from mixwell.loo import Loo
from mixwell.posterior import Posterior
from mixwell.wire.arguments import as_array

if TYPE_CHECKING:
    import pandas

_BARRIERS = np.logspace(0, -9, 10)
_NEWTON_STEPS = 50  # for each barrier, at most
_NEARLY_CERTAIN = 1e-6  # an elpd nearer to 0 than this could round to 0 in a like model
_ROUNDING = 1e-6  # of observations that were held in float32, relative to the largest


def compare(models: Mapping[Any, Posterior | Loo]) -> "pandas.DataFrame":
    """A row for each model, best first. All must have been fitted to the same observations, in one order.

    `elpd_diff` is how far a model falls short of the best, and `diff_se` is the standard error of that.
    `weight` is its share in the mixture of the models that predicts best (stacking). `warning` is True if
    its estimate is in doubt.
    """
    import pandas

    if not isinstance(models, Mapping) or isinstance(models, Posterior) or not models:
        raise InvalidArgumentError(
            "models must be a dict of results by name, as in compare({'a': post_a, 'b': post_b})"
        )
    loos = {name: _loo_of(name, model) for name, model in models.items()}
    pointwise = _aligned(loos)
    _require_same_observed(models)
    _warn_of_masked_rows(list(loos), pointwise)
    emit(f"Model {name!r}: {warning}" for name, loo in loos.items() for warning in loo.warnings)
    order = np.argsort([-loo.elpd for loo in loos.values()], kind="stable")
    observed = pointwise[:, pointwise.any(0) | ~pointwise.any()]  # a row that every model masks is 0 in all
    shortfalls = observed[order[0]] - observed
    columns = {name: [getattr(loo, name) for loo in loos.values()] for name in ("elpd", "se", "p_eff")}
    table = pandas.DataFrame(columns, list(loos)).assign(
        elpd_diff=shortfalls.sum(1),
        diff_se=np.sqrt(observed.shape[1] * shortfalls.var(1)),
        weight=stacking_weights(pointwise),
        warning=[bool(loo.warnings) for loo in loos.values()],
    )
    return table.iloc[order]


def _loo_of(name: Any, model: Any) -> Loo:
    if not isinstance(model, Posterior | Loo):
        raise InvalidArgumentError(
            f"models[{name!r}] is a {type(model).__name__}; pass a Posterior, or the result of its loo()"
        )
    try:
        loo = model if isinstance(model, Loo) else model._loo(())
    except MixwellError as error:
        error.args = (f"models[{name!r}]: {error}",)
        raise
    if not np.isfinite(loo.pointwise).all():
        raise InvalidArgumentError(
            f"models[{name!r}] has an elpd of {loo.elpd}; see the warnings of its loo(), or leave it out"
        )
    return loo


def _aligned(loos: Mapping[Any, Loo]) -> NDArray[np.float64]:
    """(models, observations). Terms are paired by name if the names agree, and otherwise by their order."""
    first_name, first = next(iter(loos.items()))
    rows = []
    for name, loo in loos.items():
        parts, same_names = loo._by_term(), loo.terms.keys() == first.terms.keys()
        order = first.terms if same_names else loo.terms
        paired = same_names or len(loo.terms) == len(first.terms) == 1
        shapes = zip(first.terms.values(), (loo.terms[term] for term in order), strict=False)
        if loo.pointwise.size != first.pointwise.size or (paired and not all(_alike(*x) for x in shapes)):
            raise InvalidArgumentError(
                f"models[{name!r}] has observations shaped {loo.terms}, but models[{first_name!r}] has "
                f"{first.terms}; fit both to the same rows, or pass each one's loo(terms) of those they share"
            )
        rows.append(np.concatenate([parts[term] for term in order]))
    return np.stack(rows)


def _alike(one: tuple[int, ...], other: tuple[int, ...]) -> bool:
    """The same shape but for axes of length 1, or one is the other flattened."""
    one, other = (tuple(length for length in shape if length != 1) for shape in (one, other))
    return one == other or (np.prod(one) == np.prod(other) and 1 in (len(one), len(other)))


def _warn_of_masked_rows(names: list[Any], pointwise: NDArray[np.float64]) -> None:
    """A masked row has an elpd of exactly 0, which is no estimate, and is usually the highest."""
    masked = (pointwise == 0) & (np.abs(pointwise) > _NEARLY_CERTAIN).any(0)
    emit(
        f"Model {name!r} masks {count:,} observations that another model predicts, so their elpds cannot be "
        "compared. Fit every model with the same mask."
        for name, count in zip(names, masked.sum(1).tolist(), strict=True)
        if count
    )


def _observed(post: Posterior) -> dict[str, NDArray[Any]]:
    """By term: what the model's library has told us, or else the data that have the term's name."""
    if post._labels.observed or post._target is None:
        return post._labels.observed
    data, observed = post._target._named_data(), {}
    for term in data.keys() & post._likelihood_shapes.keys():
        with contextlib.suppress(MixwellError):  # they may be on the server
            observed[term] = as_array(term, data[term])
    return observed


def _require_same_observed(models: Mapping[Any, Posterior | Loo]) -> None:
    """Terms of different names may code one outcome in two ways, so those get only a warning."""
    known = {name: _observed(model) for name, model in models.items() if isinstance(model, Posterior)}
    for (first_name, first), (name, observed) in itertools.combinations(known.items(), 2):
        for term in observed:
            if term in first and _differ(first[term], observed[term]):
                raise InvalidArgumentError(
                    f"models[{name!r}] and models[{first_name!r}] observed different values of {term!r}; fit "
                    "both to the same rows in the same order, or pass their loo() to compare them anyway"
                )
        if len(first) == len(observed) == 1 and _differ(*first.values(), *observed.values()):
            emit([
                f"Models {first_name!r} and {name!r} observed different values. Their elpds can be compared "
                "only if those are the same rows, in the same order and on the same scale."
            ])  # fmt: skip


def _differ(one: NDArray[Any], other: NDArray[Any]) -> bool:
    if one.size != other.size:
        return False
    one, other = (x.ravel().astype(np.float64) for x in (one, other))
    rounding = _ROUNDING * np.abs(one[np.isfinite(one)]).max(initial=0)
    return not np.allclose(one, other, rtol=0, atol=rounding, equal_nan=True)


def stacking_weights(pointwise: NDArray[np.float64]) -> NDArray[np.float64]:
    """The mixture with the greatest log density (Yao, Vehtari, Simpson and Gelman 2018).

    Maximising mean(log(w @ p)) - sum(w) over w >= 0 gives weights that sum to 1 by themselves. Newton's
    method does so under a log barrier that shrinks to nothing, and models that agree share their weight.
    """
    densities = np.exp(pointwise - pointwise.max(0))
    count, observations = densities.shape
    weights = np.full(count, 1 / count)
    for barrier in _BARRIERS:
        for _ in range(_NEWTON_STEPS):
            # The gradient, the curvature and the step are all relative to the weights.
            shares = weights[:, None] * densities / (weights @ densities)
            gradient = shares.mean(1) - weights + barrier
            step = np.linalg.solve(shares @ shares.T / observations + barrier * np.eye(count), gradient)
            weights = weights * (1 + step / (1 + (largest := np.abs(step).max())))
            if largest < 1e-3:
                break
    return weights / weights.sum()
