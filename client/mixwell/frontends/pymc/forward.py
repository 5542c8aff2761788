"""Runs a PyMC model forward, with PyTensor's own random operations, for any data."""

import contextlib
import functools
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.type import RandomType

from mixwell.errors import InvalidArgumentError, ModelError
from mixwell.frontends.pymc.contexts import explaining, in_python
from mixwell.frontends.pymc.discrete import has_own_transform
from mixwell.frontends.pymc.program import Data, function_of_data, plain, shared_variables, values_of
from mixwell.frontends.pymc.vectorized import vectorized
from mixwell.modeling.afterwards import as_reported
from mixwell.modeling.simulation import NEW_GROUPS, Arrays, Simulated

_BLOCK = 4096  # draws in one call, which bounds the memory of intermediate values


class Forward:
    """Draws everything if `available` is None. Otherwise it is given the free variables of those names.

    With `later`, it makes only the free variables and deterministics so named, and the observations stay.
    """

    def __init__(self, model: Any, available: Collection[str] | None, later: Collection[str] = ()) -> None:
        self._observed, fixed = list(dict.fromkeys(model.observed_RVs)), {}
        if later:
            fixed, self._observed, self._ignored = (
                {rv: model.rvs_to_values[rv] for rv in self._observed},
                [],
                [],
            )
            self._latent = [rv for rv in model.free_RVs if rv.name in later]
            self._derived = [x for x in model.deterministics if x.name in later]
            sampled = [rv for rv in model.free_RVs if rv.name not in later]
            found = set(ancestors(self._latent + self._derived, blockers=[*sampled, *fixed]))
            self._given = [rv for rv in sampled if rv in found]
            fixed = {rv: x.astype(rv.dtype) for rv, x in fixed.items() if rv in found}
        elif available is None:
            self._latent, self._derived, self._given = list(model.free_RVs), list(model.deterministics), []
            self._ignored = _ignored_by_prior(model)
            _refuse_flat(model)
        else:
            self._latent, self._ignored = [], _potentials(model, of=self._observed)
            self._derived = [
                x for x in model.deterministics if all(rv.name in available for rv in _needs(model, [x]))
            ]
            self._given = _needs(model, self._observed + self._derived)
        self.parameters = [rv.name for rv in self._given]
        self._inputs = [rv.type() for rv in self._given]
        outputs = [plain(x) for x in self._latent + self._derived + self._observed]
        self._outputs = clone_replace(outputs, fixed | dict(zip(self._given, self._inputs, strict=True)))
        shared = shared_variables(self._outputs)
        self.shared = [x for x in shared if not isinstance(x.type, RandomType)]
        self._generators = [x for x in shared if isinstance(x.type, RandomType)]

    def __call__(self, parameters: Arrays, data: Data, count: int, seed: int) -> Simulated:
        arrays = values_of(self.shared, data)
        given = [parameters[rv.name].astype(rv.dtype, copy=False) for rv in self._given]
        with in_python(), explaining("the simulation of the model"):
            try:
                results = self._run(given, arrays, count, seed)
            except IndexError as error:
                if not given:
                    raise
                cause = str(error).partition("\n")[0]
                raise InvalidArgumentError(f"in the data of target, {cause}. {NEW_GROUPS}") from None
            except ValueError as error:
                if "broadcast" not in str(error):
                    raise
                cause = str(error).partition("\n")[0]
                raise InvalidArgumentError(
                    f"the data of target differ in length ({cause}). Give with_data every pm.Data that goes "
                    "by row, with placeholders for the observations, or give the observed variable its shape "
                    "from a predictor, as in shape=x.shape"
                ) from None
        ordered = iter(results)
        groups = self._latent, self._derived, self._observed
        latent, derived, observed = ({x.name: next(ordered) for x in group} for group in groups)
        return Simulated(latent, derived, observed, self._ignored)

    def after_sampling(self, data: Data, draws: Arrays, count: int, seed: int) -> Arrays:
        given = [draws[rv.name].astype(rv.dtype, copy=False) for rv in self._given]
        with in_python(), explaining("the model"):
            results = iter(self._run(given, values_of(self.shared, data), count, seed))
        latent = {rv.name: next(results) for rv in self._latent}
        return latent | {x.name: as_reported(next(results)) for x in self._derived}

    def _run(self, given: list[Any], arrays: list[Any], count: int, seed: int) -> list[Any]:
        # Some operations fail on a further axis only when they run. A fault of the model's recurs below.
        with contextlib.suppress(Exception):
            if self._many:
                return self._in_blocks(given, arrays, count, np.random.default_rng(seed))
        random, one = np.random.default_rng(seed), self._one
        draws = (
            one(*(x[draw] for x in given), *arrays, *random.spawn(len(self._generators)))
            for draw in range(count)
        )
        return [np.stack(x) for x in zip(*([np.array(x) for x in draw] for draw in draws), strict=True)]

    def _in_blocks(
        self, given: list[Any], arrays: list[Any], count: int, random: np.random.Generator
    ) -> list[Any]:
        assert self._many
        (function, generators), results = self._many, list[Any]()
        for first in range(0, count, _BLOCK):
            part = slice(first, min(first + _BLOCK, count))
            block = function(part.stop - first, *(x[part] for x in given), *random.spawn(generators), *arrays)
            results = results or [np.empty((count, *x.shape[1:]), x.dtype) for x in block]
            for whole, x in zip(results, block, strict=True):
                whole[part] = x
        return results

    @functools.cached_property
    def _many(self) -> tuple[Callable[..., Any], int] | None:
        """The function of a block of draws, and how many generators it takes."""
        count = pt.lscalar()
        try:
            inputs = [pt.tensor(dtype=x.dtype, shape=(None, *x.type.shape)) for x in self._inputs]
            given = dict(zip(self._inputs, inputs, strict=True))
            outputs, generators = vectorized(self._outputs, given, count)
            return function_of_data([count, *inputs, *generators], self.shared, outputs), len(generators)
        except Exception:
            return None

    @functools.cached_property
    def _one(self) -> Callable[..., Any]:
        return function_of_data(self._inputs, self.shared + self._generators, self._outputs)


def _needs(model: Any, outputs: list[Any]) -> list[Any]:
    """The free variables that the outputs read directly."""
    found = set(ancestors(outputs, blockers=model.free_RVs))
    return [rv for rv in model.free_RVs if rv in found]


def _potentials(model: Any, of: list[Any] | None = None) -> list[str]:
    """All, or those that read one of the variables `of`."""
    chosen = [x for x in model.potentials if of is None or not set(of).isdisjoint(ancestors([x]))]
    return [f"the Potential {x.name!r}" for x in chosen]


def _ignored_by_prior(model: Any) -> list[str]:
    return _potentials(model) + [
        f"the transform {model.rvs_to_transforms[rv].name!r} of {rv.name!r}"
        for rv in model.free_RVs
        if has_own_transform(model, rv)
    ]


def _refuse_flat(model: Any) -> None:
    for rv in model.free_RVs:
        if type(rv.owner.op).__name__ in ("FlatRV", "HalfFlatRV"):
            raise ModelError(f"the prior of {rv.name!r} is flat, so it has no draws; give it a proper prior")
