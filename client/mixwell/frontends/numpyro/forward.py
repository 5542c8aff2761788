"""Runs a NumPyro model forward: one compiled function for all draws, and for all data of one shape."""

import contextlib
import functools
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import checkify
from numpyro import distributions, handlers
from numpyro.primitives import Messenger

from mixwell.errors import InvalidArgumentError, ModelError
from mixwell.frontends.numpyro.contexts import WithDraws
from mixwell.frontends.numpyro.sites import Site, base_distribution, is_latent, is_likelihood
from mixwell.modeling.positions import Shape
from mixwell.modeling.refusals import FROM_ZERO
from mixwell.modeling.simulation import NEW_GROUPS, Arrays, Simulated

Bind = Callable[[Arrays], Callable[[], Any]]  # from the arrays among the arguments, to the model
_BLOCK = 4096  # draws in one call, which bounds the memory of intermediate values


@dataclass(frozen=True)
class _Outline:
    parameters: dict[str, Shape]
    discrete: list[str]  # among the parameters
    derived: list[str]
    observed: list[str]
    ignored: list[str]  # by the prior
    ignored_by_predictions: list[str]
    improper: list[str]


class Forward:
    """For arrays of these shapes. Sites that are named in `observed` count as such, even with no value."""

    def __init__(self, bind: Bind, arrays: Arrays, observed: Collection[Hashable]) -> None:
        self._bind = bind
        outlines: list[_Outline] = []
        jax.eval_shape(
            lambda arrays: outlines.append(_outline(_trace_at_zero(bind(arrays)), observed)), arrays
        )
        (self._outline,) = outlines
        self.parameters = self._outline.parameters
        self._many = jax.jit(jax.vmap(self._one, (0, 0, None)))
        self._indexing = jax.jit(checkify.checkify(self._run_at_zero, checkify.index_checks))

    def _run_at_zero(self, arrays: Arrays) -> None:
        _trace_at_zero(self._bind(arrays))

    def _check_indices(self, arrays: Arrays, remedy: str) -> list[str]:
        """JAX would move an index into range, and so predict for another group. Returns any warning."""
        try:
            failure = self._indexing(arrays)[0].get()
        except Exception:  # checkify cannot follow every loop
            return ["JAX could not check this model's indices. Make sure that each is within its array."]
        if failure:
            cause = failure.partition("\n")[0].partition(": ")[2].strip(". ")
            raise InvalidArgumentError(f"in the data of target, {cause}. {remedy}")
        return []

    def _one(self, key: Any, given: Arrays, arrays: Arrays) -> tuple[Arrays, dict[str, Any]]:
        latent_key, observed_key = jax.random.split(jax.random.wrap_key_data(key, impl="threefry2x32"))
        model = WithDraws(_Unobserved(self._bind(arrays), observed_key), given)
        trace = handlers.trace(handlers.seed(model, latent_key)).get_trace()
        outline = self._outline
        names = [
            name for name in (*outline.parameters, *outline.derived, *outline.observed) if name not in given
        ]
        has_nan = {name: _has_nan(trace[name]["fn"]) for name in outline.observed}
        return {name: jnp.asarray(trace[name]["value"]) for name in names}, has_nan

    def __call__(self, given: Arrays | None, arrays: Arrays, count: int, seed: int) -> Simulated:
        """From the prior if `given` is None."""
        outline = self._outline
        if given is None and outline.improper:
            raise ModelError(
                f"the prior of {outline.improper[0]!r} is improper, and has no draws; give it a proper one"
            )
        warnings = self._check_indices(arrays, FROM_ZERO if given is None else NEW_GROUPS)
        keys = np.random.default_rng(seed).integers(2**32, size=(count, 2), dtype=np.uint32)
        values: Arrays = {}
        spoiled: set[str] = set()
        for start in range(0, count, _BLOCK):
            first = max(min(start, count - _BLOCK), 0)  # the last block overlaps, and so has the same shape
            part = slice(first, first + _BLOCK)
            parameters = {
                name: x[part].astype(np.int64 if name in outline.discrete else np.float64)
                for name, x in (given or {}).items()
            }
            block, has_nan = self._many(keys[part], parameters, arrays)
            values = values or {name: np.empty((count, *x.shape[1:]), x.dtype) for name, x in block.items()}
            for name, x in block.items():
                values[name][part] = x
            spoiled |= {name for name, flags in has_nan.items() if np.any(flags)}
        groups = outline.parameters, outline.derived, outline.observed
        latent, derived, observed = ({name: values[name] for name in x if name in values} for x in groups)
        warnings += [
            f"A parameter of the distribution of {name!r} is NaN in places, where its draws mean nothing. "
            "Drop or fill missing values in the data."
            for name in sorted(spoiled)
        ]
        ignored = outline.ignored if given is None else outline.ignored_by_predictions
        return Simulated(latent, derived, observed, ignored, warnings)


def _has_nan(distribution: Any) -> Any:
    flags = [jnp.isnan(x).any() for x in jax.tree.leaves(distribution)]
    return functools.reduce(jnp.logical_or, flags, jnp.array(False))


class _Unobserved(Messenger):
    """Gives each observed site a new draw, in the shape that its density would have. With no key, zeros."""

    def __init__(self, fn: Callable[[], Any], key: Any) -> None:
        super().__init__(fn)
        self._key = key

    def process_message(self, msg: Site) -> None:
        if not is_likelihood(msg):
            return
        fn, shape = msg["fn"], np.shape(msg["value"])
        with contextlib.suppress(ValueError):  # the observations are those of other rows
            fn = fn.expand(np.broadcast_shapes(fn.batch_shape, shape[: max(len(shape) - fn.event_dim, 0)]))
        if self._key is None:
            msg["value"] = _zeros(fn)
        else:
            self._key, key = jax.random.split(self._key)
            msg["value"] = fn.sample(key)


def _zeros(fn: Any, sample_shape: Shape = ()) -> Any:
    return jnp.zeros(sample_shape + fn.shape(), int if fn.support.is_discrete else float)


def _trace_at_zero(model: Callable[[], Any]) -> dict[str, Site]:
    """Within a trace of JAX's. It draws nothing, so it serves for shapes and for what the data decide."""

    def placeholder(site: Site) -> Any:
        return _zeros(site["fn"], site["kwargs"].get("sample_shape", ())) if is_latent(site) else None

    model = handlers.substitute(_Unobserved(model, None), substitute_fn=placeholder)
    return handlers.trace(handlers.seed(model, 0)).get_trace()


def _outline(trace: dict[str, Site], observed: Collection[Hashable]) -> _Outline:
    samples = {name: site for name, site in trace.items() if site["type"] == "sample"}
    outcomes = [name for name, site in samples.items() if is_likelihood(site) or name in observed]
    latents = {name: site for name, site in samples.items() if is_latent(site) and name not in outcomes}
    in_loops = [
        f"what the draws of {name!r} would change later in their loop, which follows the given observations"
        for name in outcomes
        if samples[name]["is_observed"] and samples[name].get("_control_flow_done")
    ]
    ignored = [f"the factor {name!r}" for name in samples if name not in outcomes and name not in latents]
    ignored += [f"the scale of {name!r}" for name, site in samples.items() if site.get("scale") is not None]
    ignored += [
        f"the mask of {name!r}"
        for name, site in latents.items()
        if isinstance(base_distribution(site), distributions.MaskedDistribution)
    ]
    return _Outline(
        parameters={name: jnp.shape(site["value"]) for name, site in latents.items()},
        discrete=[name for name, site in latents.items() if site["fn"].support.is_discrete],
        derived=[name for name, site in trace.items() if site["type"] == "deterministic"],
        observed=outcomes,
        ignored=ignored + in_loops,
        ignored_by_predictions=in_loops,
        improper=[
            name
            for name, site in latents.items()
            if isinstance(base_distribution(site), distributions.ImproperUniform)
        ],
    )
