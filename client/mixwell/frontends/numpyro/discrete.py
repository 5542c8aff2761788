"""What a model's discrete latent sites need: their ranges, and the draws that are made after sampling."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.distributions import constraints

from mixwell.frontends.numpyro import equations as eq
from mixwell.frontends.numpyro.contexts import NoKeys, WithDraws, deferred_checks, on_cpu
from mixwell.modeling.afterwards import as_reported
from mixwell.modeling.refusals import refusing
from mixwell.modeling.simulation import Arrays


def _element_support(distribution: Any) -> Any:
    support = distribution.support
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return support


def is_binary(distribution: Any) -> bool:
    return isinstance(_element_support(distribution), type(constraints.boolean))


def checks_its_support(distribution: Any) -> bool:
    """Without NumPyro's validation, `log_prob` may give a finite number for an impossible value."""
    while hasattr(distribution, "base_dist"):
        distribution = distribution.base_dist
    return distribution._validate_args and type(distribution).__module__.startswith("numpyro.")


def range_of(distribution: Any) -> tuple[Any, Any]:
    """The least and the greatest value of a discrete distribution. They are infinite if none is known."""
    if is_binary(distribution):
        return 0, 1
    support = _element_support(distribution)
    if isinstance(support, constraints.multinomial):
        return 0, jnp.max(support.upper_bound)
    return getattr(support, "lower_bound", -math.inf), getattr(support, "upper_bound", math.inf)


class LaterSites:
    """Runs the model at each draw, with its observations as they are. It keeps copies of the data."""

    def __init__(self, model: Callable[[], Any], given: Arrays, names: Sequence[str], double: bool) -> None:
        """`given` has an example of each site that the server reports, and `names` are those to make."""
        self._double, self._names, self._derived = double, names, set[str]()

        def run(bits: Any, *values: Any) -> list[Any]:
            known = WithDraws(NoKeys(model), dict(zip(given, values, strict=True)))
            key = jax.random.wrap_key_data(bits, impl="threefry2x32")
            trace = handlers.trace(handlers.seed(known, key)).get_trace()
            self._derived.update(name for name in names if trace[name]["type"] == "deterministic")
            return [jnp.asarray(trace[name]["value"]) for name in names]

        with deferred_checks():
            jaxpr, constants = eq.opened(jax.make_jaxpr(run)(np.zeros(2, np.uint32), *given.values()))
        self._equations, live = eq.needed(jaxpr.eqns, jaxpr.outvars)
        self._key, self._outputs = jaxpr.invars[0], jaxpr.outvars
        self._inputs = {name: x for name, x in zip(given, jaxpr.invars[1:], strict=True) if x in live}
        self._constants = {x: value.copy() for x, value in constants.items() if x in live}
        self.needs = list(self._inputs)

    def __call__(self, given: Arrays, count: int, seed: int) -> Arrays:
        keys = np.random.default_rng(seed).integers(2**32, size=(count, 2), dtype=np.uint32)
        inputs = [keys, *(given[name].astype(x.aval.dtype) for name, x in self._inputs.items())]
        with on_cpu(self._double), refusing(eq.locate, eq.explain):
            made = map(np.array, jax.lax.map(self._one, inputs))
            pairs = zip(self._names, made, strict=True)
            return {name: as_reported(x) if name in self._derived else x for name, x in pairs}

    def _one(self, inputs: list[Any]) -> list[Any]:
        values = self._constants | dict(zip([self._key, *self._inputs.values()], inputs, strict=True))
        return eq.run(self._equations, values, self._outputs)
